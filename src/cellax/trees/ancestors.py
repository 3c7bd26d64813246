"""What a module is a copy of, so that a view, a snapshot or a member has the original's path."""

import weakref

from cellax.core.opaque import Composite

# We keep several since the original may be gone, but not all since copies can go on for ever.
_MOST_ANCESTORS = 16


class _Token:
    def __init__(self, module: Composite) -> None:
        self.module = weakref.ref(module)


# For each ancestor, and last for the module itself: a token, and the rows of a stack that it took.
Ancestors = tuple[tuple[_Token, object], ...]


def ancestors_of(module: Composite) -> Ancestors:
    derived = module._cx_derived
    derived.ancestors = derived.ancestors or ((_Token(module), None),)
    return derived.ancestors


def record_copy(original: Composite, twin: Composite, rows: object = None) -> None:
    twin._cx_derived.ancestors = (*ancestors_of(original)[-_MOST_ANCESTORS:], (_Token(twin), rows))


def living_ancestor(ancestors: Ancestors) -> Composite | None:
    """The oldest ancestor that is alive. A younger one may be a temporary, not yet collected."""
    modules = (token.module() for token, _ in ancestors)
    return next((module for module in modules if module is not None), None)
