"""`Metric`: numbers to log, gathered from anywhere in a step and fetched now and then."""

import collections
import functools
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cellax.arguments.checks import check_array, check_flag, check_live
from cellax.base import numerics, placement
from cellax.base.messages import refuse
from cellax.base.types import Index, PyTree
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.kinds import State
from cellax.core.merges import Extreme, Sum
from cellax.core.protocol import ref_of, traits
from cellax.transforms.jit.jit import jit
from cellax.trees.module import Module
from cellax.trees.paths import cells, member_path
from cellax.trees.shard import beside

# For a sum or mean, row 0 holds the total and the count, and row 1 their rounding errors.
_EMPTY: dict[str, Any] = {"mean": np.zeros((2, 2)), "sum": np.zeros((2, 2))}
_EMPTY |= {"max": np.array(-np.inf), "min": np.array(np.inf)}


class _ExactSum(Sum):
    """The merge of a compensated sum, which keeps its rounding error beside its total."""

    accumulates = True

    def merged(self, old: jax.Array, total: jax.Array, count: int) -> jax.Array:
        return numerics.add_exactly(old, total)

    def add_rows(self, whole: jax.Array, index: Index, changes: jax.Array) -> jax.Array:
        return numerics.add_exactly(whole, super().add_rows(jnp.zeros_like(whole), index, changes))


class Tally(State):
    """All the state of a `Metric` is in one cell, since each buffer adds to a step's dispatch."""

    _saved = _checked = False
    _merges = {  # noqa: RUF012
        m.name: m for m in (_ExactSum(), *(Extreme(n, accumulates=True) for n in ("max", "min")))
    }

    def __init__(self, value: ArrayLike, reduce: str, rollback: bool) -> None:
        super().__init__(value, rollback=rollback, merge="sum" if reduce == "mean" else reduce)
        self.reduce = reduce


class Metric(Module):
    """Gathers the "mean", "sum", "max" or "min" of all that it is given, for `metrics` to fetch.

    It works under every transform, never refuses an `atomic` step, and lands in a refused one.
    `save` leaves it out. On a snapshot or a slow copy, `add` does nothing.

    >>> returns = cx.Metric()
    >>> returns.add(jnp.array([1.0, 3.0, 7.0, jnp.nan]), mask=jnp.array([1, 1, 0, 1]))
    >>> cx.metrics({"returns": returns})
    {'returns': 2.0}
    """

    _is_muted = False

    def __init__(self, reduce: str = "mean") -> None:
        if not (isinstance(reduce, str) and reduce in _EMPTY):
            raise ValueError(f"reduce must be 'mean', 'sum', 'max' or 'min', not {reduce!r}.")
        self._tally = Tally(_EMPTY[reduce], reduce, rollback=False)

    @classmethod
    def _beside(cls, cell: Cell, *, rollback: bool) -> Self:
        """A mean on the devices of `cell`."""
        metric = cls.__new__(cls)
        metric.__setstate__({"_tally": Tally(beside(cell, 0.0) + _EMPTY["mean"], "mean", rollback)})
        return metric

    def _muted(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__() | {"_is_muted": True})
        return twin

    def _cx_parts(self) -> dict[str, Any]:
        return {"": self._tally}

    def add(self, x: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Takes in each finite entry of `x` for which `mask`, broadcast to it, is true.

        It leaves out the masked entries of a NumPy masked array, be that `x` or `mask`.
        """
        tally = self._tally
        if self._is_muted or not isinstance(tally, Tally):
            return
        x = _as_entries("x", x, np.nan)
        counted = None if mask is None else _as_mask(mask, x)
        part = _reduced(x, counted, tally.reduce, tally.dtype)
        with refs.locked([ref := ref_of(tally)]):
            if refs.is_direct(ref):
                part = placement.put(part, placement.everywhere(tally.sharding))
            with refs.annotated_as(refs.Use.NONE):
                old = tally.get()
            with refs.annotated_as(refs.Use.ADD):
                tally.set(_combined(old, part, tally.reduce))


def _as_entries(name: str, given: Any, if_masked: float) -> jax.Array:
    if isinstance(given, Cell):
        refuse(name, given, "an array")
    if not numerics.is_array(given):
        check_array(name, given)
    given = jax.tree.map(functools.partial(_filled, filler=if_masked), given)
    has_tracers = any(map(numerics.is_traced, jax.tree.leaves(given)))
    if not (isinstance(given, jax.Array) or has_tracers):
        given = np.array(given)
        # JAX would wrap integers of 64 bits.
        given = given.astype(float) if given.dtype.kind in "iuO" else given
    entries = jnp.asarray(given)
    if numerics.is_key(entries.dtype) or jnp.iscomplexobj(entries):
        raise TypeError(f"A Metric takes real numbers, but {name} is {entries.dtype}.")
    return entries


def _filled(x: Any, filler: float) -> Any:
    return np.where(x.mask, filler, x.data) if isinstance(x, np.ma.MaskedArray) else x


def _as_mask(given: ArrayLike, x: jax.Array) -> jax.Array:
    mask = _as_entries("mask", given, 0)
    try:
        return jnp.broadcast_to(mask.astype(bool), x.shape)
    except ValueError:
        raise ValueError(
            f"mask has shape {mask.shape}, but x has {x.shape}. Give it one that broadcasts to "
            "that; a mask of rows needs mask[:, None]."
        ) from None


@jax.jit(static_argnums=(2, 3), inline=True)
def _reduced(x: jax.Array, counted: jax.Array | None, reduce: str, dtype: Any) -> jax.Array:
    x = jax.lax.stop_gradient(x).astype(dtype)
    counted = jnp.isfinite(x) if counted is None else jnp.isfinite(x) & counted
    if reduce in ("max", "min"):
        return getattr(jnp, reduce)(x, where=counted, initial=float(_EMPTY[reduce]))
    return jnp.stack([x.sum(where=counted), counted.sum().astype(dtype)])[None]


@jax.jit(static_argnums=2, inline=True)
def _combined(old: jax.Array, part: jax.Array, reduce: str) -> jax.Array:
    if reduce in ("max", "min"):
        return (jnp.maximum if reduce == "max" else jnp.minimum)(old, part)
    return numerics.add_exactly(old, part)


def metrics(tree: PyTree, *, reset: bool = True) -> dict[str, Any]:
    """The value of each `Metric` in `tree` that got entries since its last reset, by path.

    A stack's come for each member, as `members.3.loss`. All come in one transfer, as floats.
    Under `jit` or `scan` it gives an array for every metric, which is NaN if there was no entry.
    Under a map it raises, unless the mapped function made the metrics.

    >>> peak = cx.Metric("max")
    >>> cx.vmap(peak.add)(jnp.array([2.0, 5.0]))
    >>> cx.metrics({"peak": peak}), cx.metrics({"peak": peak})
    ({'peak': 5.0}, {})
    """
    check_flag("reset", reset, "whether the metrics start afresh")
    check_live("tree", tree)
    tallies = cells(tree, Tally)
    return (_fetched if refs.is_direct() else _in_program)(tallies, bool(reset))


def _in_program(tallies: dict[str, Tally], reset: bool) -> dict[str, jax.Array]:
    found: dict[str, jax.Array] = {}
    wholes = _taken(list(tallies.values()), reset)
    for (at, tally), whole in zip(tallies.items(), wholes, strict=True):
        values, has_entries = _values(jnp, whole, tally)
        values = jnp.where(has_entries, values, jnp.nan)
        found |= {member_path(tally, at, i): values[i] for i in np.ndindex(values.shape)}
    return found


def _fetched(tallies: dict[str, Tally], reset: bool) -> dict[str, float]:
    by_devices = collections.defaultdict(list)
    for tally in tallies.values():
        by_devices[placement.everywhere(tally.sharding), tally.dtype].append(tally)
    fetched: dict[Tally, np.ndarray] = {}
    for (everywhere, dtype), group in by_devices.items():
        with jax.set_mesh(getattr(everywhere, "mesh", None)), placement.keeping(dtype):
            flat = np.asarray(placement.put(_taken_flat(group, reset), everywhere), float)
        ends = np.cumsum([tally.size for tally in group])
        fetched.update(zip(group, np.split(flat, ends[:-1]), strict=True))
    found: dict[str, float] = {}
    for at, tally in tallies.items():
        values, has_entries = _values(np, fetched[tally].reshape(tally.shape), tally)
        members = (i for i in np.ndindex(values.shape) if has_entries[i])
        found |= {member_path(tally, at, i): float(values[i]) for i in members}
    return found


def _taken(tallies: list[Tally], reset: bool) -> list[jax.Array]:
    """The value of each tally, whole on each device."""
    with refs.annotated_as(refs.Use.READ | refs.Use.REPORT):
        values = [tally.get() for tally in tallies]
    for tally, value in zip(tallies, values, strict=True):
        if reset:
            tally.set(jnp.full_like(value, _EMPTY[tally.reduce].flat[0]))
    return [jax.reshard(x, jax.P()) if numerics.is_explicit(jax.typeof(x)) else x for x in values]


@jit(static_argnums=1)
def _taken_flat(tallies: list[Tally], reset: bool) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in _taken(tallies, reset)])


def _values(xp: ModuleType, whole: Any, tally: Tally) -> tuple[Any, Any]:
    """For each member, its value and whether it has entries. `xp` is NumPy or `jax.numpy`."""
    if not traits(tally).merge.is_sum:
        return whole, xp.isfinite(whole)
    sums = whole.sum(-2)
    total, count = sums[..., 0], sums[..., 1]
    return total / xp.maximum(count, 1) if tally.reduce == "mean" else total, count > 0
