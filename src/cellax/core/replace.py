"""`replace`: a copy of a tree with one node changed, sharing every other cell."""

from collections.abc import Callable
from typing import Any

from cellax.core import paths
from cellax.core.copying import Copier
from cellax.core.opaque import Composite
from cellax.core.stack import Stack


def replace(tree: Any, path: str, fn: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `fn(node)` in place of the node at `path`. Other cells are shared.

    Through a `Stack`, `fn` runs once for each member. This is how adapters go into a model.

    >>> stack = cx.Stack(lambda: {"w": cx.Param(1.0)}, 3)
    >>> adapted = cx.replace(stack, "w", lambda w: {"base": w, "extra": cx.Param(0.0)})
    >>> cx.cells(adapted)
    {'w.base': Param(float32[3]), 'w.extra': Param(float32[3])}
    >>> cx.cells(adapted)["w.base"] is stack.w
    True
    """
    return _Replacer(path, fn).run(tree)


class _Replacer(Copier):
    def __init__(self, target: str, fn: Callable[[Any], Any]) -> None:
        super().__init__(lambda _, leaf: leaf)
        self.target, self.fn = target, fn
        self.made: list[Any] = []
        self.nearest: tuple[str, Any] = ("", None)
        self.outdated: set[int] = set()

    def run(self, tree: Any) -> Any:
        twin = self.copy(tree, "")
        if not self.made:
            path, node = self.nearest
            names = [paths.join(path, name) for name, _ in paths.branches(node) or ()]
            raise ValueError(f"There is no node at '{self.target}'. Nearby are {names[:20]}.")
        skipped = {id(node) for node in self.made}
        for path, held in paths.reachable(twin, self.outdated, skipped):
            if id(held) in self.outdated:
                raise TypeError(
                    f"The copy would go on using the original {type(held).__name__}, through "
                    f"'{path}': a function that closes over it. Use a method, which a copy "
                    "rebinds."
                )
        return twin

    def copy(self, node: Any, path: str) -> Any:
        is_above = not path or self.target.startswith(path + ".")
        if self.made or not (is_above or path == self.target) or id(node) in self.twins:
            # What leads nowhere near the target is shared, unless it holds a copied parent.
            return (
                node
                if isinstance(node, Composite) and not self._rebinds(node)
                else super().copy(node, path)
            )
        if path == self.target:
            self.made.append(self.fn(node))
        elif isinstance(node, Stack):
            rest = self.target.removeprefix(path + ".") if path else self.target
            self.made.append(node._changed(lambda member: replace(member, rest, self.fn)))
        else:
            self.nearest = (path, node)
            self.outdated.update([id(node)] * isinstance(node, Composite))
            return super().copy(node, path)
        return self.made[0]

    def _rebinds(self, node: Composite) -> bool:
        return id(node) in self.twins or hasattr(node, "__wrapped__")
