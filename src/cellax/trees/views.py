"""The same model in another dtype or mode: `view` shares its cells, and `astype` copies them."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cellax.arguments.checks import check_flag, no_cells_in
from cellax.base import numerics
from cellax.base.messages import refuse
from cellax.base.types import DType, Index, PyTree, T
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.kinds import Param
from cellax.core.nodes import COMPOSITE, join
from cellax.core.opaque import Composite, hides_arrays
from cellax.core.protocol import cell_like, describe, source_of, traits, views_in
from cellax.core.reach import reachable, reachable_cells
from cellax.core.view import View
from cellax.trees import paths
from cellax.trees.ancestors import record_copy
from cellax.trees.copying import Copier, refuse_originals
from cellax.trees.module import Module
from cellax.trees.omissions import warn_of_hidden_cells


class Narrowed(View):
    """Read in the dtype that is its first setting, as a slow copy of a 16-bit weight is."""

    @property
    def dtype(self) -> DType:
        return self._source.dtype if self._settings[0] is None else self._settings[0]

    def _from_source(self, value: jax.Array) -> jax.Array:
        return value if self._settings[0] is None else value.astype(self.dtype)


class Viewed(Narrowed):
    """What `cx.view` makes of a weight. Its second setting says whether to stop the gradient."""

    def __init__(self, source: Cell, dtype: DType | None, stop_gradient: bool) -> None:
        # Of nested views only the outermost casts, so an inner one rounds nothing away.
        super().__init__(source if dtype is None else uncast(source), dtype, stop_gradient)

    def _from_source(self, value: jax.Array) -> jax.Array:
        return super()._from_source(jax.lax.stop_gradient(value) if self._settings[1] else value)

    def set(self, value: object, idx: Index = ...) -> NoReturn:
        raise TypeError(
            f"Cannot write to {self._describe()} through cx.view, which only reads it. Write to "
            "the model that the view was made of."
        )

    addupdate = set


def uncast(cell: Any) -> Any:
    """The same cell as read without the casts of its views. A stopped gradient stays stopped."""
    if not isinstance(cell, View):
        return cell
    source = uncast(cell._source)
    if not isinstance(cell, Narrowed):
        return cell if source is cell._source else cell._over(source)
    stops = isinstance(cell, Viewed) and cell._settings[1]
    return Viewed(source, None, True) if stops else source


def stops_gradient(cell: Cell) -> bool:
    return any(isinstance(view, Viewed) and view._settings[1] for view in views_in(cell))


def view(
    tree: T,
    *,
    dtype: DTypeLike | None = None,
    stop_gradient: bool = False,
    training: bool | None = None,
) -> T:
    """The same structure on the same cells, whose weights are read in `dtype` or without gradient.

    Weights are float `Param`s, and a slow copy's of them. All other cells are as they are, so
    statistics keep their dtype and keys advance. It copies no array, so make it where you need it.

    `training` sets that attribute in each module whose class has it, as `Dropout` does. Of nested
    views, the outermost one that gives it wins.

    >>> layer = cx.nn.Linear(2, 2, rng=cx.Rng(0))
    >>> narrow = cx.view(layer, dtype=jnp.bfloat16)
    >>> print(narrow(jnp.ones(2, jnp.bfloat16)).dtype, cx.cells(narrow) == cx.cells(layer))
    bfloat16 True
    """
    check_flag("stop_gradient", stop_gradient, "whether the weights get no gradient")
    if numerics.is_traced(training):
        refuse("training", training, "a Python bool, as a static argument of jit is")
    check_flag("training", training, "whether the layers train")
    viewer = _Viewer(
        None if dtype is None else _float_dtype(dtype),
        bool(stop_gradient),
        None if training is None else bool(training),
    )
    if isinstance(tree, Composite) and viewer.key in tree._cx_derived.views:
        return tree._cx_derived.views[viewer.key]
    is_only_a_mode = training is not None and dtype is None and not stop_gradient
    if not (is_only_a_mode and isinstance(tree, Module)):  # A snapshot has a mode too.
        _require_cells(tree, "view")
    twin = viewer.copy(tree, "")
    refuse_originals(twin, viewer.originals, viewer.finished)
    if training is not None:
        _refuse_old_modes(twin, viewer)
    # Equal views are one object, so they share their traces. During `__init__` a module may grow.
    for module, its_view in viewer.modules:
        if not isinstance(module, Module) or hasattr(module, "_cx_frozen"):
            module._cx_derived.views[viewer.key] = its_view
    return twin


def viewed_like(cell: Cell, tree: T) -> T:
    """`tree` as seen through the same calls of `view` as `cell` is."""
    for each in reversed(list(views_in(cell))):
        if isinstance(each, Viewed):
            tree = _Viewer(*each._settings).copy(tree, "")
    return tree


class _Viewer(Copier):
    def __init__(
        self, dtype: DType | None, stop_gradient: bool, training: bool | None = None
    ) -> None:
        super().__init__(lambda _, leaf: leaf)
        self.dtype, self.stop_gradient, self.training = dtype, stop_gradient, training
        self.key = (dtype, stop_gradient, training)
        self.modules: list[tuple[Composite, Composite]] = []
        self.originals: set[int] = set()  # The weights and modules that the view shows otherwise.
        self.finished: list[object] = []  # What may hold those themselves.

    def copy(self, node: PyTree, path: str) -> PyTree:
        if isinstance(node, Cell):
            return self.twins.setdefault(id(node), self._viewed(node))
        if isinstance(node, Composite) and self.key in node._cx_derived.views:
            if self.dtype is not None or self.stop_gradient:
                self.originals.update(
                    id(c) for _, c in reachable_cells(node) if traits(c).is_weight
                )
            if self.training is not None:
                self.originals.update(id(x) for _, x, _ in paths.walk(node) if _has_a_mode(x))
            self.finished.append(node._cx_derived.views[self.key])
            return self.finished[-1]
        return super().copy(node, path)

    def _viewed(self, cell: Cell) -> Cell:
        converts = self.dtype is not None and jnp.issubdtype(cell.dtype, jnp.floating)
        stops = self.stop_gradient and numerics.is_inexact(cell.dtype)
        if not (traits(cell).is_weight and (converts or stops)):
            return cell
        self.originals.add(id(source_of(cell)))
        self.finished.append(viewed := Viewed(cell, self.dtype if converts else None, stops))
        return viewed

    def _copy_composite(self, node: Composite, path: str) -> Composite:
        twin = self.twins[id(node)] = Composite.__new__(type(node))
        record_copy(node, twin)
        children = [
            child if name in node._cx_unviewed else self.copy(child, join(path, name))
            for name, child in COMPOSITE.children(node)
        ]
        COMPOSITE.rebuild(node, children, twin)
        if self.training is not None and _has_a_mode(node):
            object.__setattr__(twin, "training", self.training)
            self.originals.add(id(node))
        self.finished += [getattr(twin, name) for name in node._cx_unviewed]
        self.modules.append((node, twin))
        return twin


def _refuse_old_modes(twin: PyTree, viewer: _Viewer) -> None:
    for path, held in reachable(twin, viewer.originals, map(id, viewer.finished)):
        if isinstance(held, Module):
            raise TypeError(
                f"training={viewer.training} would not reach the {type(held).__name__} that "
                f"'{path}' closes over. Use a method, which a view rebinds."
            )


def _has_a_mode(node: object) -> bool:
    if not (isinstance(node, Module) and hasattr(type(node), "training")):
        return False
    if callable(found := type(node).training) or isinstance(found, property):  # type: ignore[attr-defined]
        raise TypeError(
            f"view cannot set {type(node).__name__}.training, which is a method or a property. "
            "Rename that, or make it a plain attribute of the class."
        )
    return True


def astype(tree: T, dtype: DTypeLike) -> T:
    """A copy whose float `Param`s are stored in `dtype`. Kinds, ties, stacks and shardings stay.

    >>> cx.cells(cx.astype(cx.nn.BatchNorm(2), jnp.bfloat16), cx.Param)
    {'weight': Param(bfloat16[2]), 'bias': Param(bfloat16[2])}
    """
    dtype, copies = _float_dtype(dtype), dict[int, Cell]()
    _require_cells(tree, "astype")

    def converted(_: str, leaf: object) -> object:
        if not isinstance(leaf, Cell):
            return leaf
        if id(leaf) not in copies:
            value = leaf.get()
            if isinstance(leaf, Param) and jnp.issubdtype(leaf.dtype, jnp.floating):
                value = _cast(value, dtype, leaf)
            copies[id(leaf)] = cell_like(leaf, value, stay=True)
        return copies[id(leaf)]

    copier = Copier(converted)
    twin = copier.copy(tree, "")
    refuse_originals(twin, copies)
    for module in reversed(copier.twins.values()):  # A module's parts come before it.
        if isinstance(module, Composite):
            module._cx_retype()
    return twin


def _cast(value: jax.Array, dtype: DType, cell: Cell) -> jax.Array:
    narrow = value.astype(dtype)
    can_check = numerics.may_overflow(value.dtype, dtype) and not numerics.is_traced(narrow)
    if can_check and (jnp.isfinite(value) & ~jnp.isfinite(narrow)).any():
        warn(f"{describe(cell)} holds values that overflow in {dtype}. Give astype a wider dtype.")
    return narrow


def _float_dtype(dtype: DTypeLike) -> DType:
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        pass
    refuse("dtype", dtype, "a float dtype, such as jnp.bfloat16")


def _require_cells(tree: PyTree, action: str) -> None:
    warn_of_hidden_cells(tree, action, Param)
    leaves = [leaf for _, leaf in paths.leaves(tree)]
    is_live_module = isinstance(tree, Composite) and hides_arrays(tree)
    if not (is_live_module or any(isinstance(leaf, Cell) for leaf in leaves)):
        raise TypeError(no_cells_in("tree", tree))
