"""What a module is a copy of, so that a view, a snapshot or a member has the original's path."""

import weakref

from cellax.core.opaque import Composite

# An original may be gone, and a snapshot may be copied without end.
_MOST_ANCESTORS = 16


class _Token:
    def __init__(self, module: Composite) -> None:
        self.module = weakref.ref(module)


# For each ancestor, and last for the module itself: a token, and the rows of a stack that it took.
Lineage = tuple[tuple[_Token, object], ...]


def lineage_of(module: Composite) -> Lineage:
    return module._cx_memo.setdefault(lineage_of, ((_Token(module), None),))


def note_copy(original: Composite, twin: Composite, rows: object = None) -> None:
    twin._cx_memo[lineage_of] = (*lineage_of(original)[-_MOST_ANCESTORS:], (_Token(twin), rows))


def living_ancestor(lineage: Lineage) -> Composite | None:
    """The oldest that lives, since a passing copy may still wait for the collector."""
    modules = (token.module() for token, _ in lineage)
    return next((module for module in modules if module is not None), None)
