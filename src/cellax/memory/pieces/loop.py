"""Runs one loop of a region: slices its inputs, and fills in or adds up the results of its sinks.

Piece i of k holds the rows i, i + k, and so on. So a piece of a sharded axis takes the same share
of each device, and a piece stays a piece when its axis is merged with another.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from cellax.base import numerics
from cellax.base.types import Shape
from cellax.core.merges import MERGES
from cellax.memory.pieces.axes import TOTALS, Cut, Cuts, is_indexed, shape_of
from cellax.memory.pieces.regions import PieceLoop
from cellax.private_jax import internals
from cellax.program.evaluate import context_of
from cellax.program.rules import Values

_COMBINE: dict[str, Any] = {"sum": lax.add, "max": lax.max, "min": lax.min}
_COMBINE |= {"and": lax.bitwise_and, "or": lax.bitwise_or}
_OUT_OF_RANGE = 2**30


class Partition(NamedTuple):
    """`number` pieces of `rows` rows, from row `first` on. They may reach past an array's end."""

    number: int
    rows: int
    first: int

    def shape(self, whole: Shape, cut: Cut) -> Shape:
        return _with(whole, cut.axis, cut.outer(whole) * self.rows * cut.inner)

    def margins(self, cut: Cut) -> tuple[int, int]:
        """How many rows the pieces have before the array's own, and after them."""
        before = cut.offset - self.first
        return before, self.number * self.rows - before - cut.length

    def split(self, x: jax.Array, cut: Cut) -> jax.Array:
        """`x` with its axis as (outer, rows, number, inner)."""
        shape, outer = x.shape, cut.outer(x.shape)
        if any(margins := self.margins(cut)):
            x = _reshape(x, shape, cut, outer, cut.length, cut.inner)
            config = _with([(0, 0, 0)] * x.ndim, cut.axis + 1, (*margins, 0))
            x = lax.pad(x, lax.full_like(x, 0, shape=()), config)
        return _reshape(x, shape, cut, outer, self.rows, self.number, cut.inner)

    def joined(self, x: jax.Array, shape: Shape, cut: Cut) -> jax.Array:
        """The reverse of `split`."""
        before, outer = self.margins(cut)[0], cut.outer(shape)
        if any(self.margins(cut)):
            x = _reshape(x, shape, cut, outer, self.rows * self.number, cut.inner)
            x = lax.slice_in_dim(x, before, before + cut.length, axis=cut.axis + 1)
        return _reshape(x, shape, cut, shape[cut.axis])

    def take(self, x: jax.Array, i: jax.Array, cut: Cut) -> jax.Array:
        """Piece i of `x`. Rows past its ends repeat the nearest, since padding would copy it."""
        shape = x.shape
        if any(self.margins(cut)):
            x = _reshape(x, shape, cut, cut.outer(shape), cut.length, cut.inner)
            rows = i + self.number * jnp.arange(self.rows, dtype=i.dtype) - self.margins(cut)[0]
            at, aval = x.at[(*[slice(None)] * (cut.axis + 1), rows)], jax.typeof(x)
            sharding = aval.sharding if any(aval.sharding.spec) else None
            piece = at.get(mode="clip", wrap_negative_indices=False, out_sharding=sharding)
        else:
            piece = lax.dynamic_slice_in_dim(
                self.split(x, cut), i, 1, cut.axis + 2, allow_negative_indices=False
            )
        return _reshape(piece, shape, cut, self.shape(shape, cut)[cut.axis])

    def put(
        self, x: jax.Array, piece: jax.Array, i: jax.Array, whole: Shape, cut: Cut
    ) -> jax.Array:
        """`x`, which is `split`, with this piece as its piece i."""
        piece = _reshape(piece, whole, cut, cut.outer(whole), self.rows, 1, cut.inner)
        return lax.dynamic_update_slice_in_dim(
            x, piece, i, cut.axis + 2, allow_negative_indices=False
        )

    def positions(self, i: jax.Array, whole: Shape, cut: Cut) -> tuple[jax.Array, jax.Array]:
        """For each entry along piece i: its index in the whole axis, and whether it has one."""
        shape = cut.outer(whole), self.rows, cut.inner
        outer, row, inner = (lax.broadcasted_iota(i.dtype, shape, axis) for axis in range(3))
        row = i + self.number * row - self.margins(cut)[0]
        index = (outer * cut.length + row) * cut.inner + inner
        return index.ravel(), ((row >= 0) & (row < cut.length)).ravel()


def run_loop(loop: PieceLoop, pieces: Partition, inputs: Values) -> Values:
    """The whole results of the loop's sinks."""
    results = [(sink, *pair) for sink in loop.sinks for pair in _results(sink, loop.eqns[sink])]

    def start(sink: JaxprEqn, var: Any, cut: Cut | None) -> jax.Array:
        with _on_mesh_of(var):
            zeros = numerics.zeros_of(var.aval.update(weak_type=False))
            if cut:
                return pieces.split(zeros, cut)
            total = TOTALS[sink.primitive.name]
            return _widened(zeros) if total == "sum" else zeros + _neutral(total, zeros)

    def one_piece(totals: list[jax.Array], i: jax.Array) -> tuple[list[jax.Array], None]:
        known: dict[tuple[Any, Cut | None], jax.Array] = {}
        for (var, cut), x in zip(loop.inputs, inputs, strict=True):
            with _on_mesh_of(var):
                known[var, cut] = pieces.take(jnp.asarray(x), _here(i), cut) if cut else x
        for eqn, cuts in loop.eqns.items():
            pairs = zip(eqn.invars, cuts, strict=False)
            operands = [known[x, cut] if isinstance(x, Var) else x.val for x, cut in pairs]
            with context_of(eqn):
                made = _run_on_pieces(eqn, cuts, operands, pieces, _here(i))
            known.update(zip(_results(eqn, cuts), made, strict=True))
        new = []
        for total, (sink, var, cut) in zip(totals, results, strict=True):
            with _on_mesh_of(var):
                if cut:
                    new.append(pieces.put(total, known[var, cut], _here(i), var.aval.shape, cut))
                else:
                    new.append(_COMBINE[TOTALS[sink.primitive.name]](total, known[var, cut]))
        return new, None

    numbers = jnp.arange(pieces.number, dtype=jnp.int32)
    totals, _ = lax.scan(one_piece, [start(*result) for result in results], numbers)
    wholes = []
    for total, (_, var, cut) in zip(totals, results, strict=True):
        with _on_mesh_of(var):
            aval = var.aval
            wholes.append(
                pieces.joined(total, aval.shape, cut) if cut else total.astype(aval.dtype)
            )
    return wholes


def _results(eqn: JaxprEqn, cuts: Cuts) -> list[tuple[Any, Cut | None]]:
    return list(zip(eqn.outvars, cuts[len(eqn.invars) :], strict=True))


def _run_on_pieces(
    eqn: JaxprEqn, cuts: Cuts, operands: list[Any], pieces: Partition, i: jax.Array
) -> Values:
    name, params, cut = eqn.primitive.name, dict(eqn.params), cuts[-1]
    wholes = [shape_of(x) for x in (*eqn.invars, *eqn.outvars)]

    def masked(x: jax.Array, position: int, other: Any) -> jax.Array:
        """`x` with `other` in the rows that the array at `position` does not have."""
        its_cut = cuts[position]
        if not its_cut or not any(pieces.margins(its_cut)):
            return x
        is_real = pieces.positions(i, wholes[position], its_cut)[1]
        return jnp.where(is_real.reshape(_with([1] * x.ndim, its_cut.axis, -1)), x, other)

    if cuts[0] and is_indexed(eqn, cuts[0].axis):
        return [_look_up(eqn, operands, *pieces.positions(i, wholes[0], cuts[0]), cuts[0].axis, i)]
    if cut is None:
        total = TOTALS[name]
        operands = [masked(x, n, _neutral(total, x)) for n, x in enumerate(operands)]
        if name == "dot_general":
            params["preferred_element_type"] = _wide(eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]
        elif total == "sum":
            operands = [_widened(operands[0])]
        return internals.bind(eqn.replace(params=params), operands)

    shape, axis = pieces.shape(wholes[-1], cut), cut.axis
    if name == "iota" and params["dimension"] == axis:
        index = pieces.positions(i, wholes[-1], cut)[0].astype(params["dtype"])
        return [lax.broadcast_in_dim(index, shape, [axis], out_sharding=params["sharding"])]
    params |= {key: shape for key in ("shape", "new_sizes") if key in params}
    if "slice_sizes" in params and cuts[0] and params["slice_sizes"][cuts[0].axis] > 1:
        params["slice_sizes"] = _with(params["slice_sizes"], cuts[0].axis, shape[axis])
    if name == "slice":
        params["start_indices"] = _with(params["start_indices"], axis, 0)
        params["limit_indices"] = _with(params["limit_indices"], axis, shape[axis])
    if name == "pad":
        params["padding_config"] = _with(params["padding_config"], axis, (0, 0, 0))
        operands[0] = masked(operands[0], 0, operands[1])
    if "indices_are_sorted" in params:  # The rows that repeat break such promises.
        params |= {"indices_are_sorted": False, "unique_indices": False}
    return internals.bind(eqn.replace(params=params), operands)


def _look_up(
    eqn: JaxprEqn, operands: list[Any], index: jax.Array, is_real: jax.Array, axis: int, i: Any
) -> jax.Array:
    """A gather or scatter whose indices run along the cut, as in `logits[arange(n), labels]`.

    Each index belongs to one piece. The first piece also takes those that are out of range.
    """
    (piece, indices, *updates), numbers = operands, eqn.params["dimension_numbers"]
    size, column = shape_of(eqn.invars[0])[axis], numbers[2].index(axis)
    modes, wanted = lax.GatherScatterMode, indices[..., column].astype(index.dtype)
    if eqn.params["mode"] is not modes.FILL_OR_DROP:
        wanted = jnp.clip(wanted, 0, size - 1)
    rows = jnp.arange(len(index), dtype=index.dtype)
    table = jnp.full(size, _OUT_OF_RANGE, index.dtype)
    table = table.at[jnp.where(is_real, index, size)].set(rows, mode="drop")
    local = table.at[wanted].get(mode="fill", fill_value=_OUT_OF_RANGE, wrap_negative_indices=False)
    is_ours = (local != _OUT_OF_RANGE) | ((i == 0) & ((wanted < 0) | (wanted >= size)))
    indices = indices.astype(index.dtype).at[..., column].set(local)
    params = eqn.params | {"indices_are_sorted": False, "unique_indices": False}
    if updates:
        params["mode"] = modes.FILL_OR_DROP
    elif params["mode"] is modes.PROMISE_IN_BOUNDS:
        params["mode"] = modes.CLIP
    (result,) = internals.bind(eqn.replace(params=params), [piece, indices, *updates])
    if updates:
        return result
    return _widened(
        jnp.where(jnp.expand_dims(is_ours, numbers[0]), result, _neutral("sum", result))
    )


def _with(items: Any, index: int, *new: Any) -> tuple[Any, ...]:
    return *items[:index], *new, *items[index + 1 :]


def _reshape(x: jax.Array, whole: Shape, cut: Cut, *sizes: int) -> jax.Array:
    """To the shape `whole` with `sizes` for its cut axis, which `x` may have as several axes."""
    aval, last = jax.typeof(x), cut.axis + x.ndim - len(whole)
    shape = *x.shape[: cut.axis], *sizes, *x.shape[last + 1 :]
    if not any(spec := aval.sharding.spec):
        return lax.reshape(x, shape)
    # The devices share the outermost axis that has any length.
    entries: list[Any] = [None] * len(sizes)
    entries[int(len(sizes) > 1 and sizes[0] == 1)] = next(
        filter(None, spec[cut.axis : last + 1]), None
    )
    spec = jax.P(*spec[: cut.axis], *entries, *spec[last + 1 :])
    return lax.reshape(x, shape, out_sharding=aval.sharding.update(spec=spec))


def _neutral(total: str, x: jax.Array) -> jax.Array:
    """The scalar that leaves such a total as it is."""
    zero = jnp.zeros((), x.dtype)
    if total in ("sum", "or", "and") or x.dtype == bool:
        return ~zero if total in ("and", "min") else zero
    return MERGES[total].empty_total(x.dtype)


def _wide(dtype: Any) -> Any:
    return jnp.dtype("float32") if numerics.is_inexact(dtype) and dtype.itemsize < 4 else dtype


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(_wide(x.dtype))


@contextlib.contextmanager
def _on_mesh_of(var: Any) -> Iterator[None]:
    """A part of a step may have had other types of mesh axes, as under `auto_axes`."""
    mesh = var.aval.sharding.mesh
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        yield


def _here(i: jax.Array) -> jax.Array:
    is_here = jax.typeof(i).sharding.mesh == jax.sharding.get_abstract_mesh()
    return i if is_here else jax.sharding.reshard(i, jax.P())
