"""How a cut along one axis of an array passes through an operation, by labels as in an einsum."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from cellax.base.types import Shape
from cellax.program.primitives import lookup

# For each operand and then each result, a label for each axis. None marks one that must stay whole.
Labels = Sequence[Sequence[Hashable]]
# How the pieces of a result combine, if it lacks the axis that is cut.
TOTALS = {"dot_general": "sum", "gather": "sum"}
TOTALS |= {f"reduce_{name}": name for name in ("sum", "max", "min", "and", "or")}


class Cut(NamedTuple):
    """Where the rows of a loop lie in an array.

    A reshape may have merged them with other axes, so `axis` is read as (outer, `length`, `inner`).
    The array's first row is the loop's row `offset`, which a slice or a pad may have shifted.
    """

    axis: int
    length: int
    inner: int = 1
    offset: int = 0

    def outer(self, shape: Shape) -> int:
        return shape[self.axis] // (self.length * self.inner)


Cuts = list[Cut | None]  # For each operand and then each result. None for one that is used whole.


def has_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _RULES or eqn.primitive.name == "reshape" or is_pointwise(eqn)


def is_pointwise(eqn: JaxprEqn) -> bool:
    return lookup(eqn).is_pointwise or eqn.primitive.name in KEEP_VALUES


def follow(eqn: JaxprEqn, position: int, cut: Cut) -> Cuts | None:
    """The cuts that follow from one of an operand or result. None if the operation allows none."""
    name, shapes = eqn.primitive.name, _shapes(eqn)
    if name == "reshape":
        moved = [_reshaped(cut, shapes[position], shape) for shape in shapes]
        return moved if all(moved) and eqn.params["dimensions"] is None else None
    if not has_rule(eqn):
        return None
    labels = _RULES.get(name, _pointwise)(eqn, shapes)
    if (label := labels[position][cut.axis]) is None:
        return None
    cuts = [cut._replace(axis=each.index(label)) if label in each else None for each in labels]
    if name in ("slice", "pad") and (shift := _shift(eqn, shapes, cut.axis)) is not None:
        if cut.length != shapes[position][cut.axis] or 0 in shapes[-1]:
            return None
        offset = cut.offset - shift if position else cut.offset
        cuts[0] = Cut(cut.axis, shapes[0][cut.axis], 1, offset)
        cuts[-1] = Cut(cut.axis, shapes[-1][cut.axis], 1, offset + shift)
    return cuts if all(cuts[len(eqn.invars) :]) or name in TOTALS else None


def is_indexed(eqn: JaxprEqn, axis: int) -> bool:
    """Whether the equation is a gather or a scatter whose indices run along this axis."""
    rule = _RULES.get(eqn.primitive.name)
    return rule in (_gather, _scatter) and rule(eqn, _shapes(eqn))[0][axis] == f"indexed {axis}"


def shape_of(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def _shapes(eqn: JaxprEqn) -> list[Shape]:
    return [shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)]


def _reshaped(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    stride = cut.inner * math.prod(old[cut.axis + 1 :])
    for axis, size in enumerate(new):
        inner, rest = divmod(stride, math.prod(new[axis + 1 :]))
        if not rest and size > 1 < cut.length and size % (cut.length * inner) == 0:
            return cut._replace(axis=axis, inner=inner)
    return None


def _shift(eqn: JaxprEqn, shapes: list[Shape], axis: int) -> int | None:
    """The operand's row at which a slice or a pad starts, if it changes this axis at all."""
    starts = eqn.params.get("start_indices") or [-low for low, *_ in eqn.params["padding_config"]]
    return starts[axis] if starts[axis] or shapes[0][axis] != shapes[-1][axis] else None


def _pointwise(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    """Also for any operation that leaves alone each axis whose length it keeps."""
    most = shapes[-1]
    return [[i if most[i : i + 1] == (n,) else None for i, n in enumerate(s)] for s in shapes]


def _except(axes_of: Callable[[dict[str, Any]], Any]) -> Callable[..., Labels]:
    """For an operation that works along some axes, and treats the others as a batch."""

    def rule(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
        axes = axes_of(eqn.params)
        return [[None if i in axes else i for i in range(len(shape))] for shape in shapes]

    return rule


def _dynamic(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    """An axis that a dynamic slice or update covers in full has no choice of where to start."""
    arrays = [shape for shape in shapes if shape]
    same = [
        i if len(set(sizes)) == 1 else None for i, sizes in enumerate(zip(*arrays, strict=True))
    ]
    return [same if shape else () for shape in shapes]


def _stacking(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    """Some of its arrays have one more axis than the others."""
    rank, axis = min(map(len, shapes)), eqn.params.get("axis")
    longer = [*range(rank), None] if axis is None else [*range(axis), None, *range(axis, rank)]
    return [longer if len(shape) > rank else range(rank) for shape in shapes]


def _broadcast(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    old, new = shapes
    pairs = zip(eqn.params["broadcast_dimensions"], old, strict=True)
    return [[axis if new[axis] == size else None for axis, size in pairs], range(len(new))]


def _reduce(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    axes, every = (
        eqn.params["axes" if "axes" in eqn.params else "dimensions"],
        range(len(shapes[0])),
    )
    return [every, [axis for axis in every if axis not in axes]]


def _product(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    summed, batch = eqn.params["dimension_numbers"]
    labels, free = [], []
    for side in 0, 1:
        shared = {axis: n for n, axis in enumerate((*batch[side], *summed[side]))}
        labels.append([shared.get(axis, f"{side} {axis}") for axis in range(len(shapes[side]))])
        free += [label for label in labels[side] if isinstance(label, str)]
    return [*labels, [*range(len(batch[0])), *free]]


def _looked_up(numbers: Any, whole: Shape, indices: Shape, part: Shape) -> Labels:
    """A gather and a scatter list their dimension numbers in the same order."""
    window, dropped, indexed, batch, indices_batch = numbers
    rows = iter(range(len(indices) - 1))
    of_whole: list[Hashable] = [f"indexed {i}" if i in indexed else None for i in range(len(whole))]
    for axis, row in zip(batch, indices_batch, strict=True):
        of_whole[axis] = row
    of_part: list[Hashable] = [None if i in window else next(rows) for i in range(len(part))]
    kept = [axis for axis in range(len(whole)) if axis not in (*dropped, *batch)]
    for axis, at in zip(kept, window, strict=True):
        if part[at] == whole[axis]:
            of_whole[axis] = of_part[at] = f"window {axis}"
        elif part[at] > 1:
            of_whole[axis] = None
    return [of_whole, [*range(len(indices) - 1), None], of_part]


def _gather(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    return _looked_up(eqn.params["dimension_numbers"], *shapes)


def _scatter(eqn: JaxprEqn, shapes: list[Shape]) -> Labels:
    labels = _looked_up(eqn.params["dimension_numbers"], *shapes[:3])
    return [*labels, labels[0]]


KEEP_VALUES = ("name", "pvary", "reshard", "sharding_constraint")
_CUMULATIVE = "cumlogsumexp cummax cummin cumprod cumsum"
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_RULES: dict[str, Callable[[JaxprEqn, list[Shape]], Labels]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": lambda eqn, shapes: [range(len(shapes[0])), eqn.params["permutation"]],
    "iota": _pointwise,
    "dot_general": _product,
    "gather": _gather,
    "rev": _except(lambda params: params["dimensions"]),
    "pad": _except(lambda params: [i for i, p in enumerate(params["padding_config"]) if p[2]]),
    "slice": _except(lambda params: [i for i, n in enumerate(params["strides"] or ()) if n > 1]),
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice"], _dynamic),
    **dict.fromkeys(["bitcast_convert_type", "stack", "unstack"], _stacking),
    **dict.fromkeys(["scatter", "scatter-add"], _scatter),
    **dict.fromkeys([*_REDUCTIONS.split(), "squeeze"], _reduce),
    **dict.fromkeys(["concatenate", "sort"], _except(lambda params: [params["dimension"]])),
    **dict.fromkeys([*_CUMULATIVE.split(), "split", "top_k"], _except(lambda p: [p["axis"]])),
}
