"""Finds the optimisers and slow copies of a lazy model, whose state follows what is loaded."""

from collections.abc import Callable, Container, Iterator

from cellax.base.types import PyTree
from cellax.core.cell import Cell
from cellax.core.nodes import branches
from cellax.core.opaque import Composite, stood_for
from cellax.transforms.maps.vmap import vmap
from cellax.trees.copying import substitute
from cellax.trees.stack.stack import Stack


def reinitializers(tree: PyTree, made: Container[Cell]) -> Iterator[Callable[..., None]]:
    """For each optimiser and slow copy among the cells `made`: a function that resets it."""
    seen: set[Cell] = set()
    for module, stacks in _with_followers(tree, ()):
        first = module._cx_followers()[0][0]
        if first in seen or first not in made:
            continue
        seen.add(first)
        reinit, whole = _reinitialize, module
        for stack in reversed(stacks):
            if any(part is first for part in stack._per_member()):  # Else the members share it.
                reinit, whole = vmap(reinit), stack._part(whole)
        yield lambda *_, f=reinit, x=whole: f(x)


def _with_followers(
    node: PyTree, stacks: tuple[Stack, ...]
) -> Iterator[tuple[Composite, tuple[Stack, ...]]]:
    """Each such module, with the stacks around it."""
    if isinstance(node, Composite) and node._cx_followers():
        yield node, stacks
    children = [child for _, child in branches(node) or ()]
    if stood_for(node) is not node and any(_with_followers(node._cx_stands_for(), stacks)):
        # The source of a slow copy may be a slow copy that is in no tree, so we build it again.
        sources = {id(own): source for own, source in node._cx_followers()}
        children.append(substitute(node._cx_stands_for(), sources))
    for child in children:
        yield from _with_followers(child, (*stacks, node) if isinstance(node, Stack) else stacks)


def _reinitialize(module: Composite) -> None:
    module._cx_reinitialize()
