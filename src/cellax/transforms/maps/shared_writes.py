"""What happens when the members of a map write to a cell that they share."""

import jax

from cellax.core import refs
from cellax.core.merges import NO_MERGE, SPLIT_KEYS, Merge
from cellax.core.protocol import cell_of, describe, traits
from cellax.core.refs import SharedWriteError, Use


class SharedWrite:
    """One shared cell that the `members` write to, with the merge that serves their `use` of it."""

    def __init__(self, ref: jax.Ref, use: Use, *, replicas: bool, members: str) -> None:
        self._name, self._members, self.member_use = describe(ref), members, use
        self.merge = _merge_of(ref)
        if use & Use.CHANGE == Use.DRAW:
            self.merge = SPLIT_KEYS
        elif replicas and is_copied_whole(ref, use):
            self.merge = NO_MERGE
        elif self.merge.only_adds and use & (Use.WRITE | Use.COPY):
            raise SharedWriteError(
                f'{self._name} has merge="{self.merge.name}", so the {members} may only add to it. '
                "Write cell.addupdate(x), not cell[...] = x or cell[...] += x."
            )
        elif self.merge is NO_MERGE and (use & Use.DRAW or not replicas):
            raise self.refusal("each writes it")
        self.use = self.merge.use_of_map(use)

    def seen(self, old: jax.Array, member: jax.Array) -> jax.Array:
        return self.merge.seen(old, self.member_use, member)

    def refusal(self, what: str) -> SharedWriteError:
        return SharedWriteError(
            f"{self._name} is shared by all {self._members}, and {what}. {refs.MERGE_REMEDY}"
        )


def is_copied_whole(ref: jax.Ref, use: Use) -> bool:
    """Whether it is a sum that is only set to follow another, as in the update of a slow copy."""
    return use & Use.CHANGE == Use.COPY and _merge_of(ref).only_adds


def _merge_of(ref: jax.Ref) -> Merge:
    return NO_MERGE if (cell := cell_of(ref)) is None else traits(cell).merge
