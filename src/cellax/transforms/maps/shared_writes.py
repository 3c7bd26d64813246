"""What happens when the members of a map write to a cell that they share."""

from collections.abc import Mapping, Sequence

import jax

from cellax.core import refs
from cellax.core.merges import NO_MERGE, SPLIT_KEYS, Merge
from cellax.core.protocol import cell_of, describe, traits
from cellax.core.refs import SharedWriteError, Use
from cellax.program.trace import Program


class SharedWrite:
    """One shared cell that the `members` write to, with the merge that serves their `use` of it."""

    def __init__(self, ref: jax.Ref, use: Use, *, replicas: bool, members: str) -> None:
        self._name, self._members, self.member_use = describe(ref), members, use
        self.merge, self._remedy = _merge_of(ref), refs.merge_remedy(ref)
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
            f"{self._name} is shared by all {self._members}, and {what}. {self._remedy}"
        )


def refuse_reports(program: Program) -> None:
    if any(use & Use.REPORT for use in program.uses):
        shared = zip(program.refs, program.uses, strict=False)
        name = next((describe(r) for r, use in shared if use & Use.REPORT), "a member's metric")
        raise RuntimeError(
            f"{program.name} calls metrics on {name}, but it runs under a map, whose members do "
            "not see each other's entries. Call metrics after the map."
        )


def uses_of_map(member_uses: Sequence[Use], writes: Mapping[int, SharedWrite]) -> list[Use]:
    return [writes[i].use if i in writes else use for i, use in enumerate(member_uses)]


def is_copied_whole(ref: jax.Ref, use: Use) -> bool:
    """Whether a cell with merge="sum" is only set to a copy of another, as by `SlowModel`."""
    return use & Use.CHANGE == Use.COPY and _merge_of(ref).only_adds


def _merge_of(ref: jax.Ref) -> Merge:
    return NO_MERGE if (cell := cell_of(ref)) is None else traits(cell).merge
