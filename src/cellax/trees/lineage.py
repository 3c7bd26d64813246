"""What a module is a copy of, so that a view, a snapshot or a member has the original's path."""

from cellax.core.opaque import Composite

# An original may be gone, and a snapshot may be copied without end.
_MOST_ANCESTORS = 16

# For each ancestor, and last for the module itself: a token, and the rows of a stack that it took.
Lineage = tuple[tuple[object, object], ...]


def lineage_of(module: Composite) -> Lineage:
    return module._cx_memo.setdefault(lineage_of, ((object(), None),))


def note_copy(original: Composite, twin: Composite, rows: object = None) -> None:
    twin._cx_memo[lineage_of] = (*lineage_of(original)[-_MOST_ANCESTORS:], (object(), rows))
