"""Patterns of paths, in which a member of a stack has its number as a part, as in a list."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cellax.arguments.checks import check_instance, check_type
from cellax.base.types import PyTree
from cellax.core.cell import Cell
from cellax.core.nodes import join
from cellax.core.opaque import stood_for
from cellax.trees import paths
from cellax.trees.module import Module
from cellax.trees.stack.stack import Stack

ANY_MEMBER = "*"  # In a path, it stands for a member's number where that is not known.
_WILDCARDS = {"*": r"\.[^.]+", "**": r"(\.[^.]+)*"}


class Pattern:
    """A dotted path, in which `*` stands for one part and `**` for any number."""

    def __init__(self, text: str) -> None:
        check_type("A pattern", text, str, "a string such as 'blocks.*.mlp'")
        self.text, parts = text, text.split(".")
        self.has_wildcards = any(part in _WILDCARDS for part in parts)
        exact = [_WILDCARDS.get(part) or re.escape(f".{part}") for part in parts]
        loose = [rf"({x}|\.\*)" if p.isdigit() else x for p, x in zip(parts, exact, strict=True)]
        self._exact, self._loose = re.compile("".join(exact)), re.compile("".join(loose))

    def matches(self, path: str) -> bool:
        return bool(path and self._exact.fullmatch(f".{path}"))

    def picks_a_member(self, path: str) -> bool:
        """Whether it matches only with some number in place of `ANY_MEMBER`."""
        return bool(self._loose.fullmatch(f".{path}")) and not self.matches(path)

    def missed(self, known: Iterable[str]) -> ValueError:
        nearest = difflib.get_close_matches(self.text, list(known), n=5, cutoff=0)
        return ValueError(f"'{self.text}' matches nothing. The nearest paths are {nearest}.")


def modules(tree: PyTree) -> dict[str, Module]:
    """The modules inside `tree`, by the paths that `capture` and `patch` take.

    A member of a stack has its number as a part. A module that stands in two places comes once.

    >>> list(cx.modules({"blocks": cx.Stack(cx.nn.Identity, 2)}))
    ['blocks', 'blocks.0', 'blocks.1']
    """
    check_instance("tree", tree)
    first: dict[int, tuple[str, Module]] = {}
    for path, module in listed_modules(tree, Stack.__getitem__):
        first.setdefault(id(module), (path, module))
    return {path: module for path, module in first.values() if path}


def listed_modules(
    tree: PyTree, member: Callable[[Stack, int], PyTree], path: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each module at each of its paths, with `member(stack, i)` for the members of a stack."""

    def is_leaf(_: str, node: object) -> bool:
        return isinstance(node, Stack) or stood_for(node) is not node

    for at, node, _ in paths.walk(tree, is_leaf, path):
        if stood_for(node) is not node:
            yield from listed_modules(stood_for(node), member, at)
        elif isinstance(node, Module):
            yield at, node
        if isinstance(node, Stack):
            for i in range(len(node)):
                yield from listed_modules(member(node, i), member, join(at, str(i)))


class Listed(NamedTuple):
    numbered: str  # Its path, with `ANY_MEMBER` after each stack.
    path: str  # As `cells` gives them.
    depth: int  # How many parts at the end of `numbered` stand for members.
    node: PyTree


def listed_nodes(
    tree: PyTree, numbered: str = "", path: str = "", depth: int = 0
) -> Iterator[Listed]:
    """Every node, parents first, with one member for all those of a stack."""
    for at, node, _ in paths.walk(tree, lambda _, node: isinstance(node, Stack | Cell)):
        listed = Listed(join(numbered, at), join(path, at), 0 if at else depth, node)
        yield listed
        if isinstance(node, Stack):
            member = join(listed.numbered, ANY_MEMBER)
            yield from listed_nodes(node._tree, member, listed.path, listed.depth + 1)
