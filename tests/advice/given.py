"""The names that the cases use. Each program of a case gets fresh ones."""

import contextlib
import copy
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from support import Bag

import cellax as cx


class Scale(cx.Module):
    def __init__(self, w=(1.0, 2.0)):
        self.w = cx.Param(w)

    def __call__(self, x):
        return x * self.w[...]

    def loss(self, x):
        return self(x).sum()


class Net(cx.Module):
    def __init__(self, inner):
        self.inner, self.mark = inner, cx.nn.Identity()

    def __call__(self, x, skip=False):
        return self.mark(x if skip else self.inner(x))

    def loss(self, x):
        return self(x).sum()

    def pick(self, i, x):
        return self.inner[i](x)

    def each(self, f):
        return [f(member) for member in self.inner]


class Closing(Scale):
    def __init__(self):
        super().__init__()
        self.run = lambda x: self(x)


class Binding(Scale):
    def __init__(self, transform=lambda f: f):
        super().__init__()
        self.run = transform(self.loss)


class Parent(cx.Module):
    def __init__(self, given):
        self.w = cx.Param(1.0)
        self.child = Bag(held=given(self))


class Plain:
    def __init__(self, held):
        self.held = held


def tied():
    w = cx.Param(1.0)
    return {"a": w, "b": w}


def pair():
    return cx.Stack.of([Scale(), Scale((3.0, 4.0))])


def averaging():
    """One head whose output is the mean of the positions that it sees."""
    layer = cx.nn.MultiheadAttention(1, 1, rng=cx.Rng(0), bias=False)
    cx.write(layer, {"in_proj_weight": [[0.0], [0.0], [1.0]], "out_proj.weight": 1.0})
    return lambda *inputs, **options: cx.jit(lambda: layer(*inputs, **options).ravel())()


def summing(**options):
    layer = cx.nn.Conv(1, 1, (3,), rng=cx.Rng(0), bias=False, **options)
    layer.weight[...] = 1
    return layer


def with_rule(f):
    """`f`, whose derivative by its first argument is said to be 7."""
    ruled = jax.custom_jvp(f)
    ruled.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    return ruled


def under(context, f):
    with context:
        return f()


def mesh(kind="Auto"):
    return jax.make_mesh((2,), ("d",), (jax.sharding.AxisType[kind],), devices=jax.devices()[:2])


def split(kind="Auto"):
    return jax.NamedSharding(mesh(kind), jax.P("d"))


def on_mesh(f, spec="d"):
    return cx.shard_map(f, mesh=mesh(), in_specs=jax.P(spec), out_specs=jax.P("d"))


def replicate(tree):
    cx.shard(tree, lambda *_: jax.NamedSharding(mesh(), jax.P()))
    return tree


def averaged():
    return cx.Stack(lambda: Bag(s=cx.State(0.0, merge="mean")), 2)


def lose(cell):
    """As a call that fails while it runs does."""
    cx.private_jax.internals.held_array(cx.core.protocol.ref_of(cell)).delete()


def stored(name="f"):
    return safetensors.numpy.load_file(name)


def index_of(**files):
    Path("index.json").write_text(json.dumps({"weight_map": files}))
    return "index.json"


def names():
    m = Scale()
    modules = {"contextlib": contextlib, "copy": copy, "lax": jax.lax, "P": jax.P, "nn": cx.nn}
    cells = {"m": m, "w": m.w, "c": cx.Cell(0.0), "s": cx.State(0.0), "rng": cx.Rng(0)}
    x = jnp.asarray(np.float32([3, 4]))
    return globals() | modules | cells | {"x": x, "net": Net(m), "sgd": optax.sgd(1.0)}
