"""Draws a loop or map with a budget, and builds the step that a user would write for it."""

import contextlib
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType
from support import Bag, normal

import cellax as cx

POLICIES = [None, "dots_saveable", "everything_saveable", "nothing_saveable"]


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str  # "scan", "layers" or "smap"
    count: int  # Of steps or members.
    rows: int  # Each step or member works on a (rows, width) array,
    width: int
    hidden: int  # and widens it to this on the way.
    shared: str | None  # The cell that every step writes: "sum", "keys" or "cell".
    stacked: str | None  # The cell that each has of its own: "weights", "state" or "cell".
    policy: str | None
    unroll: int
    reverse: bool
    reduce: str | None
    backward: bool  # A scan's gradient, or that of smap(remat=True).
    wrt: str  # "weights", "inputs" or "both"
    with_value: bool
    axes: str | None  # Those of the mesh: "auto", "explicit" or "manual".
    split: str | None  # The axis of the data that is sharded: "loop", "rows" or "width".
    eager: bool
    budget: int


def draw(seed, **fixed):
    """The case of this seed. Fields in `fixed` are not left to chance."""
    rng, fields = random.Random(seed), {}

    def pick(name, *choices):
        return fields.setdefault(name, fixed.get(name, rng.choice(choices)))

    kind = pick("kind", "scan", "layers", "smap", "smap")
    is_map = kind == "smap"
    axes = pick("axes", None, None, "auto", "auto", "explicit", "manual")
    splits = {
        "auto": [None, "loop", "loop", "rows", "width"],
        "explicit": [None, "rows", *["loop"] * is_map],  # JAX cannot scan along an explicit axis.
    }
    split = pick("split", *splits.get(axes, [None]))
    count = pick("count", rng.randint(2, 300 if is_map else 70))
    if split == "loop":
        count = fields["count"] = count + -count % 8
    rows, width = pick("rows", 8, 16, 64), pick("width", 8, 32)
    hidden = pick("hidden", 16, 64, 256)
    pick("shared", None, "sum", "keys", *["cell"] * (not is_map))
    pick("stacked", *[None] * (kind != "layers"), "weights", "state", "cell")
    pick("policy", *([None] if is_map else [None, *POLICIES]))
    pick("unroll", 1, 1, 2, 3)
    pick("reverse", False, kind == "scan")
    pick("reduce", *([None, None, "sum", "mean"] if is_map else [None]))
    backward = pick("backward", True, not is_map)
    pick("wrt", "weights", "weights", "inputs", "both")
    pick("with_value", False, True)
    pick("eager", False, not backward and axes != "manual")
    # From less than one step needs to more than all of them do.
    pick("budget", int(4 * rows * (width + hidden) * (6 * count) ** rng.random()))
    return Case(**fields)


def sibling(case, seed):
    """The same program and budget with other options, which must not inherit the case's plan."""
    rng = random.Random(seed)
    if case.kind == "smap" or rng.random() < 0.25:
        return dataclasses.replace(case, unroll=case.unroll % 3 + 1)
    return dataclasses.replace(case, policy=rng.choice([p for p in POLICIES if p != case.policy]))


def mesh_of(case):
    if case.axes is None:
        return contextlib.nullcontext()
    kind = AxisType.Explicit if case.axes == "explicit" else AxisType.Auto
    return jax.set_mesh(jax.make_mesh((8,), ("d",), (kind,)))


class Layer(cx.Module):
    """One step's work, on its own cell and on the `cells` that all steps share."""

    def __init__(self, case):
        self.case = case
        if case.stacked == "weights":
            self.own = cx.Param(normal(case.width, case.width) / case.width)
        elif case.stacked:
            kind = cx.State if case.stacked == "state" else cx.Cell
            self.own = kind(normal(case.rows, case.width))

    def __call__(self, x, cells):
        case = self.case
        if case.stacked:
            x = x @ self.own[...] if case.stacked == "weights" else x + self.own[...]
        if case.shared == "cell":
            x = x + cells.last[...]
        x = jnp.tanh(x + jnp.tanh(x @ cells.up[...]) @ cells.down[...])
        if case.shared == "keys":
            x = x * jax.random.uniform(cells.rng(), (1, case.width))
        if case.shared == "sum":
            cells.total.addupdate(x.mean(0))
        if case.shared == "cell":
            cells.last[...] = self._same_on_all_devices(x) / 2
        if case.stacked in ("state", "cell"):
            self.own[...] = self._same_on_all_devices(x)
        return x

    def _same_on_all_devices(self, x):
        return jax.lax.pmean(x, "d") if self.case.axes == "manual" else x


class Step:
    """`step(step.inputs)` is the loop or its gradient, on fresh cells. Use it on its mesh."""

    def __init__(self, case, memory):
        self.case, self.memory = case, memory
        self.policy = case.policy and getattr(jax.checkpoint_policies, case.policy)
        rows, width, hidden = case.rows, case.width, case.hidden
        self.cells = Bag(
            up=cx.Param(normal(width, hidden) / width**0.5),
            down=cx.Param(normal(hidden, width) / hidden),
            total=cx.State(np.zeros(width, np.float32), merge="sum"),
            last=cx.Cell(self._placed(normal(rows, width), self._spec(False))),
            rng=cx.Rng(0),
        )
        options = {}
        if case.kind == "layers":
            options = {"unroll": case.unroll, **self._budget()}
        stack = cx.LayerScan if case.kind == "layers" else cx.Stack
        self.stack = stack(lambda: Layer(case), case.count, **options)
        if case.stacked and case.split:
            cx.shard(self.stack, lambda *_: self._spec(True))
        first = [] if case.kind == "smap" else [self._input(rows, width)]
        xs = [] if case.kind == "layers" else [self._input(case.count, rows, width)]
        self.inputs = [*first, *xs]

    def __call__(self, inputs):
        case = self.case
        if not case.backward:
            return self._on_devices(inputs)
        grad = cx.value_and_grad if case.with_value else cx.grad
        weights = [self.cells.up, self.cells.down, *[self.stack] * (case.stacked == "weights")]
        if case.wrt == "inputs":
            return grad(self._loss)(inputs)
        if case.wrt == "weights":
            return grad(self._loss, wrt=weights)(inputs)
        params = [cx.Param(x) for x in inputs]
        return grad(lambda: self._loss([p[...] for p in params]), wrt=[weights, params])()

    def _loss(self, inputs):
        results = self._on_devices(inputs)
        if self.case.shared == "cell":
            results = [*results, self.cells.last[...]]
        return sum((x**2).sum() for x in results)

    def _on_devices(self, inputs):
        if self.case.axes != "manual":
            return self._loop(*inputs)

        def on_one_device(blocks):
            return [y[None] for y in self._loop(*(x[0] for x in blocks))]

        return cx.shard_map(on_one_device, in_specs=P("d"), out_specs=P("d"))(inputs)

    def _loop(self, x, xs=None):
        case = self.case
        if case.kind == "layers":
            return [self.stack(x, self.cells)]
        if case.kind == "smap":
            options = {"unroll": case.unroll, "reduce": case.reduce, "remat": case.backward}
            mapped = cx.smap(Layer.__call__, (0, 0, None), **options, **self._budget())
            return [mapped(self.stack, x, self.cells)]

        def step(carry, member):
            carry = member[0](carry + member[1], self.cells)
            return carry, carry.mean(0)

        options = {"reverse": case.reverse, "unroll": case.unroll, **self._budget()}
        return list(cx.scan(step, x, (self.stack, xs), **options))

    def _input(self, *shape):
        if self.case.axes == "manual":
            return self._placed(normal(8, *shape, seed=1), P("d"))
        return self._placed(normal(*shape, seed=1), self._spec(len(shape) == 3))

    def _budget(self):
        if self.memory is None:
            return {"batch_size": self.case.count} if self.case.kind == "smap" else {}
        return {"memory": self.memory} | ({"policy": self.policy} if self.policy else {})

    def _spec(self, has_loop_axis):
        names = ["loop", "rows", "width"] if has_loop_axis else ["rows", "width"]
        return P(*("d" if name == self.case.split else None for name in names))

    def _placed(self, value, spec):
        return value if self.case.axes is None else jax.device_put(value, spec)
