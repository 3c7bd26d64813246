"""Things to pickle, each with a way to use it. Every release's own code must be able to run this.

The recorded pickles name `Holder` and the functions here, so these keep their names.
"""

import functools
import io
from collections.abc import Callable
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import cellax as cx
from release.every_class import value_for

X = np.array([[0.5, -1.0], [2.0, 0.25], [1.0, 3.0], [-0.75, 1.5]], np.float32)


def call(fn):
    return fn(X)


class Sample(NamedTuple):
    make: Callable
    use: Callable = call
    needs_cloudpickle: bool = False


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj):
        # From an annotation, cloudpickle would copy the class with JAX's private code, and then
        # overwrite the methods of the real one as it loads.
        return (getattr, (jax, "Array")) if obj is jax.Array else super().reducer_override(obj)


def cloudpickled(thing):
    _Pickler(file := io.BytesIO(), protocol=4).dump(thing)
    return file.getvalue()


def small(tree):
    """Gives each weight values below 1 that only its path has."""
    for path, cell in cx.cells(tree, cx.Param).items():
        cell[...] = value_for(path, cell) / np.float32(251)
    return tree


def linear():
    return small(cx.nn.Linear(2, 2, rng=cx.Rng(0)))


class Holder(cx.Module):
    """It holds a transformed layer, and transforms of its own methods."""

    def __init__(self):
        self.layer, self.calls = cx.checkpoint(linear()), cx.State(0, merge="sum")
        self.rows = cx.vmap(self.scaled, in_axes=(0, None))
        self.step = cx.jit(self.__call__)

    def scaled(self, x, gain):
        self.calls.addupdate(1)
        return self.layer(x) * (gain if isinstance(gain, float) else -1)

    def loss(self, x):
        return self.scaled(x, 2.0).mean(), x.sum()

    def __call__(self, x):
        return self.rows(x, 3.0)


def always(*args, **kwargs):
    return True


def never(out):
    return False


def is_first(step):
    return step == 0


def first_trace(params):
    return jax.tree.map(jnp.ones_like, params)


def with_momentum(grads, trace, params=None, **_):
    trace = jax.tree.map(lambda g, t: g + t / 2, grads, trace)
    return jax.tree.map(lambda t: -t / 8, trace), trace


def optimizer(guard=lambda tx: tx, **options):
    """Optax's own transformations would put its private names into the recorded pickles."""
    tx = optax.GradientTransformationExtraArgs(first_trace, with_momentum)
    return (layer := linear()), cx.Optimizer(layer, guard(tx), **options)


def train(pair):
    layer, opt = pair
    return opt.minimize(lambda: layer(X).mean())


def guards(tx):
    return cx.apply_if_finite(cx.conditionally_mask(tx, is_first), 3)


def refusal():
    """The verdict of a map whose axis follows that of the cells' names."""

    def step(cells, x):
        cells["a"].set(x), cells["b"].set(jnp.log(x))

    stack = cx.Stack(lambda: {"a": cx.State(0.0), "b": cx.State(0.0)}, 4)
    return cx.vmap(lambda cells, x: cx.atomic(step)(cells, x)[1], out_axes=-1)(stack, X[:, 0])


def error():
    try:
        cx.vmap(cx.State(0.0).set)(X[0])
    except ValueError as shared_write:
        return shared_write


def on_a_mesh(fn):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))):
        cx.shard(fn, lambda path, cell: P())
        return fn(X)


def gradient(transform):
    holder = Holder()
    return transform(holder.loss, wrt=holder.layer, has_aux=True, microbatch=2)


def script():
    """A class that cloudpickle stores by its code, as it does with one from a script."""

    class Net(cx.nn.LayerNorm):
        @cx.jit
        def twice(self, x):
            return 2 * super().__call__(x)

    return small(Net(2, eps=0.5))


def used_up(fn):
    """A pickle of a step that has run must not count that trace against `max_traces`."""
    fn(X)
    return fn


SINCE_F5D9835 = {
    "jit": Sample(lambda: used_up(cx.jit(linear(), donate=False, max_traces=1))),
    "static": Sample(
        lambda: cx.jit(Holder().scaled, static_argnames="gain"), lambda fn: fn(X, 0.5)
    ),
    "checkpoint": Sample(lambda: cx.checkpoint(linear(), policy=always)),
    "atomic": Sample(lambda: cx.atomic(Holder(), check=always), lambda fn: fn(X)[0]),
    "refused": Sample(lambda: cx.atomic(Holder(), check=never), lambda fn: fn(X)[0]),
    "grad": Sample(lambda: gradient(cx.grad)),
    "value_and_grad": Sample(lambda: gradient(cx.value_and_grad)),
    "pure": Sample(
        lambda: cx.pure(layer := linear(), layer),
        lambda fn: fn({"weight": X[:2], "bias": X[2]}, X),
    ),
    "vmap": Sample(lambda: cx.vmap(linear(), out_axes=1)),
    "smap": Sample(lambda: cx.smap(linear(), batch_size=2, reduce="mean", remat=True, unroll=2)),
    "lmap": Sample(lambda: cx.lmap(linear(), out_axes=1, batch_size=2)),
    "shard_map": Sample(
        lambda: cx.shard_map(Holder(), in_specs=P("d"), out_specs=P(None, "d")), on_a_mesh
    ),
    "holder": Sample(Holder, lambda holder: holder.step(X)),
    "own method": Sample(lambda: Holder().step),
    "partial": Sample(
        lambda: functools.partial(cx.jit, donate=False), lambda jit: jit(linear())(X)
    ),
    "optimizer": Sample(lambda: optimizer(loss_scale=True), train),
    "verdict": Sample(refusal, lambda verdict: (verdict.ok, len(verdict.culprits()))),
    "error": Sample(error, lambda e: isinstance(e, ValueError) and "merge" in str(e)),
    "util": Sample(
        lambda: (cx.util.OrderedSet([2, 1]), cx.util.HashableFunction(int, 1)),
        lambda pair: [*pair[0], pair[1](2.5), pair[1].closure],
    ),
    "guards": Sample(lambda: optimizer(guards), train, needs_cloudpickle=True),
    "bound method": Sample(lambda: cx.jit(linear().__call__), needs_cloudpickle=True),
    "structure": Sample(
        lambda: jax.tree.flatten([linear(), cx.read(linear())]),
        lambda flat: [layer(X) for layer in jax.tree.unflatten(flat[1], flat[0])],
        needs_cloudpickle=True,
    ),
}
# The second release could not store these.
ONLY_IN_F5D9835 = {
    "script": Sample(script, lambda net: net.twice(X), needs_cloudpickle=True),
    "compiled method": Sample(
        lambda: cx.Normalize("meanstd", rate=0.5).update,
        lambda update: (update(X), update.__self__(X, update=False))[1],
        needs_cloudpickle=True,
    ),
}


class Additions(cx.Module):
    """The classes that came with the second release, with options that are not the defaults."""

    def __init__(self):
        rng = cx.Rng(0)
        self.conv = cx.nn.Conv(2, 2, (2,), rng=rng, stride=2, padding=1, dilation=2, groups=2)
        self.up = cx.nn.ConvTranspose(2, 1, (2,), rng=rng, stride=2, output_padding=1, bias=False)
        self.norm = cx.nn.GroupNorm(1, 2, rank=1, eps=0.5)
        self.attention = cx.nn.MultiheadAttention(2, 2, rng=rng)
        self.gru, self.lstm = cx.nn.GRUCell(2, 1, rng=rng), cx.nn.LSTMCell(2, 1, rng=rng)
        self.stack = cx.Stack(lambda: cx.nn.Linear(2, 2, rng=rng), 3)
        self.rows = [self.stack[1], self.stack[1:], self.stack[[2, 0]]]
        self.view = cx.view(self.gru, dtype=jnp.bfloat16, stop_gradient=True)
        self.seen = [cx.Metric(reduce) for reduce in ("mean", "sum", "max", "min")]
        for metric in self.seen:
            metric.add(X[0])

    def __call__(self, x):
        self.rows[0].bias[...] += 1  # The stack and the other rows must see this.
        for metric in self.seen:
            metric.add(x[1:])
        layers = self.conv, self.up, self.norm, self.attention, self.gru, self.lstm
        return [
            [layer(x) for layer in layers],
            [rows.bias[...] for rows in (self.stack, *self.rows)],
            self.view.weight_ih[...].astype(jnp.float32),
            cx.grad(lambda: self.view(x).astype(jnp.float32).sum(), wrt=self.gru)(),
        ]


def view_methods():
    row, view = cx.Stack(linear, 2)[1].bias, cx.view(linear(), dtype=jnp.bfloat16).bias
    return row.get, view.get, view.set


def reset_and_train(pair):
    train(pair), pair[1].reset()
    return cx.metrics(pair[1])


SINCE_3ACD19A = {
    "additions": Sample(
        lambda: small(Additions()), lambda model: (cx.jit(model)(X), cx.metrics(model))
    ),
    "budget": Sample(lambda: cx.jit(linear(), memory="1MiB")),
    "jacfwd": Sample(lambda: cx.jacfwd(Holder().loss, has_aux=True)),
    "jacrev": Sample(lambda: cx.jacrev(linear())),
    "hessian": Sample(lambda: cx.hessian(Holder().loss, has_aux=True)),
    "optimizer's metrics": Sample(lambda: optimizer(metrics=True), reset_and_train),
    "explanation": Sample(
        lambda: cx.explain(jnp.log, X), lambda found: found.operation == "log" in repr(found)
    ),
    "methods of views": Sample(
        view_methods, lambda fns: [fns[0](), fns[1]().astype("float32")], needs_cloudpickle=True
    ),
}
SAMPLES = SINCE_F5D9835 | ONLY_IN_F5D9835 | SINCE_3ACD19A
RECORDED = {"f5d9835": SINCE_F5D9835 | ONLY_IN_F5D9835, "3acd19a": SINCE_F5D9835 | SINCE_3ACD19A}


def outcome(sample, thing):
    """What using it returns, and what its cells then hold, as NumPy arrays."""
    returned = sample.use(thing)
    cells = cx.cells(getattr(thing, "__self__", thing), cx.Cell)
    arrays = [cell[...] for cell in cells.values() if not isinstance(cell, cx.Rng)]
    return [np.asarray(leaf) for leaf in jax.tree.leaves((returned, arrays))]
