"""Each public name, given a wrong argument, says which one, what it got and what would do."""

import functools
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cellax as cx

WARNS = cx.CellWarning

# For each name: a call, what it raises or warns, and a pattern in which "…" stands for any text.
# fmt: off
ROWS = {
    "view": [
        ("cx.view(m, dtype='half a float')", TypeError, "dtype must be a float dtype"),
        ("cx.view(cx.read(m), dtype='float16')", TypeError, "snapshot…live model"),
        ("cx.view(m, stop_gradient='no')", WARNS, "stop_gradient takes True or False"),
    ],
    "astype": [
        ("cx.astype(m, int)", TypeError, "dtype must be a float dtype"),
        ("cx.astype(jnp.bfloat16, m)", TypeError, "dtype must be a float dtype"),
    ],
    "lazy": [
        ("cx.lazy(m)", TypeError, "factory must be a function that builds"),
        ("cx.lazy(lambda rng: m)", TypeError, "factory must be a function ()"),
        ("cx.lazy(Scale, jax.P())", TypeError, "rule must be a function (path, cell)"),
        ("cx.lazy(Scale, lambda *_: jax.P(), slots=1)", TypeError, "slots must be a function"),
    ],
    "Cell": [
        ("cx.Cell(None)", TypeError, "cannot take a NoneType. Give it numbers"),
        ("m.w.set('1')", TypeError, "Scale.w…cannot take a str"),
        ("m.w.swap(m)", TypeError, "Scale.w…cannot take a Scale"),
        ("m.w.addupdate(None)", TypeError, "Scale.w…cannot take a NoneType"),
        ("m.w.get(calls)", TypeError, "index of Scale.w…such as cell[...], not a State"),
        ("m.w.set(0.0, (calls,))", TypeError, "index of Scale.w…not a State"),
        ("m.w.get(2)", IndexError, "Index 2…Scale.w"),
    ],
    "Param": [("cx.Param({'w': x})", TypeError, "cannot take a dict…cx.wrap")],
    "State": [
        ("cx.State(None)", TypeError, "cannot take a NoneType"),
        ("cx.State(0, merge=sum)", ValueError, "merge must be None, 'sum', 'mean', 'max'"),
        ("cx.State(0, rollback='no')", WARNS, "rollback takes True or False…'no' counts as True"),
        ("cx.State(0, rollback=x)", TypeError, "rollback must be True or False…float32[2]"),
    ],
    "Rng": [
        ("cx.Rng(0.5)", TypeError, "integer seed or one key, not 0.5"),
        ("cx.Rng(2**63)", ValueError, "seed of 64 bits"),
    ],
    "Module": [("cx.Module(3)", TypeError, "Module.__init__() takes 1 positional argument")],
    "Stack": [
        ("cx.Stack(Scale, 2.0)", TypeError, "count must be an integer, not 2.0"),
        ("cx.Stack(2, Scale)", TypeError, "count must be an integer, not the class Scale"),
        ("cx.Stack(Scale, -1)", ValueError, "count must be 0 or more, not -1"),
        ("cx.Stack(m, 2)", TypeError, "factory, not a Scale…Stack.of"),
        ("cx.Stack(lambda i: m, 2)", TypeError, "factory must be a function () -> …takes (i)"),
        ("cx.Stack(cx.nn.Linear, 2)", TypeError, "factory…the class Linear takes (in_"),
        ("cx.Stack(lambda: None, 2)", WARNS, "factory returns None"),
        ("cx.Stack.of(m)", TypeError, "members must be a list of modules, not a Scale"),
        ("cx.Stack.of({'a': m, 'b': m})", TypeError, "members must be a list…not a dict"),
        ("cx.Stack.of([Scale, Scale])", WARNS, "members[0], the class Scale…Scale(...)"),
    ],
    "LayerScan": [
        ("cx.LayerScan(Scale, None)", TypeError, "count must be an integer, not None"),
        ("cx.LayerScan(Scale, 2, unroll=None)", TypeError, "unroll must be True…not None"),
        ("cx.LayerScan(Scale, 2, remat='all')", ValueError, "remat must be…not 'all'"),
        ("cx.LayerScan(lambda: {'w': m.w}, 2)(x)", TypeError, "member…a layer…not a dict"),
    ],
    "Metric": [
        ("cx.Metric(max)", ValueError, "reduce must be 'mean', 'sum', 'max' or 'min', not <built"),
        ("cx.Metric().add({'loss': x})", TypeError, "x must be an array, not a dict"),
        ("cx.Metric().add(calls)", TypeError, "x must be an array, not a State"),
        ("cx.Metric().add('1.0')", TypeError, "x must be an array, not '1.0'"),
        ("cx.Metric().add(1j)", TypeError, "real numbers, but x is complex64"),
        ("cx.Metric().add(x, 'valid')", TypeError, "mask must be an array, not 'valid'"),
    ],
    "metrics": [
        ("cx.metrics(snapshot)", WARNS, "snapshot"),
        ("cx.metrics(m, reset='no')", WARNS, "reset takes True or False"),
    ],
    "Normalize": [
        ("cx.Normalize(['perc'])", ValueError, "impl must be one of…not ['perc']"),
        ("cx.Normalize('perc', shape=None)", TypeError, "shape must be an integer or…not None"),
        ("cx.Normalize('perc', shape=(2.0,))", TypeError, "shape must be…(2.0,)"),
        ("cx.Normalize('perc', shape=-1)", ValueError, "shape must have sizes from 0 up, not -1"),
        ("cx.Normalize('perc', rate='0.1')", ValueError, "rate must be…not '0.1'"),
        ("cx.Normalize('perc', limit='1e-8')", TypeError, "limit must be a number, not '1e-8'"),
        ("cx.Normalize('perc', perclo=None)", TypeError, "perclo must be a number, not None"),
        ("cx.Normalize('perc', perchi=[95])", TypeError, "perchi must be a number, not the list"),
        ("cx.Normalize('none', debias='no')", WARNS, "debias takes True or False"),
        ("norm.update({'obs': x})", TypeError, "x must be an array, not a dict"),
        ("norm.update(x, 'valid')", WARNS, "mask takes an array of bools. It got 'valid'"),
        ("norm.normalize(None)", TypeError, "x must be an array, not None"),
        ("norm.denormalize(m)", TypeError, "y must be an array, not a Scale"),
        ("norm(x, 'eval')", WARNS, "update takes True or False…'eval' counts as True"),
        ("norm(x, np.ones(2, bool))", TypeError, "update must be True or False…bool[2]"),
    ],
    "Optimizer": [
        ("cx.Optimizer(m, optax.adam)", TypeError, "tx…adam(1e-3), not the function adam"),
        ("cx.Optimizer(sgd, m)", TypeError, "tx must be an optax…not a Scale"),
        ("cx.Optimizer(m, optax.GradientTransformation)", TypeError, "tx…not the class"),
        ("cx.Optimizer(Scale, sgd)", ValueError, "params, the class Scale…Scale(...)"),
        ("cx.Optimizer(snapshot, sgd)", ValueError, "params, a snapshot…the live model"),
        ("cx.Optimizer({'w': x}, sgd)", ValueError, "params, a dict, holds no Param…cx.wrap"),
        ("cx.Optimizer(m, sgd, loss_scale=1024.)", WARNS, "loss_scale…1024.0 counts as True"),
        ("cx.Optimizer(m, sgd, loss_scale=1024)", WARNS, "loss_scale…1024 counts as True"),
        ("cx.Optimizer(m, sgd, unstack='no')", WARNS, "unstack takes True or False"),
        ("cx.Optimizer(m, sgd, metrics='no')", WARNS, "metrics takes True or False"),
        ("opt.minimize(x)", TypeError, "fn takes a function…itself, not its result"),
        ("opt.minimize(f, x, has_aux=x)", TypeError, "has_aux must be True or False"),
        ("opt.minimize(f, x, microbatch=0.5)", ValueError, "microbatch must be…not 0.5"),
        ("opt.update((1.0, {'w': x}))", ValueError, "grads must be a dict…it is the tuple"),
        ("opt.update({0: x, 'b': x})", ValueError, "Missing: ['w']. Unexpected: [0, 'b']"),
        ("opt.update({'w': None})", TypeError, "grads['w'] must be an array, not None"),
    ],
    "SlowModel": [
        ("cx.SlowModel(snapshot)", ValueError, "source, a snapshot…the live model"),
        ("cx.SlowModel(m.__call__)", ValueError, "source, the function __call__…Pass a module"),
        ("cx.SlowModel(m, rate=None)", ValueError, "rate must be…not None"),
        ("cx.SlowModel(m, every=2.0)", ValueError, "every must be an integer…not 2.0"),
    ],
    "apply_if_finite": [
        ("cx.apply_if_finite(optax.adam)", TypeError, "inner must be…not the function adam"),
        ("cx.apply_if_finite(opt)", TypeError, "inner must be…not an Optimizer"),
        ("cx.apply_if_finite(sgd, '5')", TypeError, "max_consecutive_errors must be a number"),
        ("cx.apply_if_finite(sgd, -1)", WARNS, "max_consecutive_errors=-1…pass None"),
    ],
    "conditionally_mask": [
        ("cx.conditionally_mask(f, sgd)", TypeError, "inner must be…not the function f"),
        ("cx.conditionally_mask(sgd, lambda: True)", TypeError, "should_transform_fn…(step)"),
        ("cx.conditionally_mask(sgd, f, 'no')", WARNS, "forward_extra_args takes True or False"),
    ],
    "conditionally_transform": [
        ("cx.conditionally_transform(sgd, True)", TypeError, "should_transform_fn…not True"),
        ("cx.conditionally_transform(sgd, None, True)", TypeError, "should_transform_fn…not None"),
        ("step(cx.conditionally_transform(sgd, lambda _: x))", TypeError, "result of should_"),
    ],
    "atomic": [
        ("cx.atomic(x)", TypeError, "fn takes a function, not an array"),
        ("cx.atomic(f, check=True)", TypeError, "check must be a function…not True"),
        ("cx.atomic(f, check=lambda: True)", TypeError, "check must be a function (result)"),
        ("cx.atomic(f, check=lambda y: y)(x)", TypeError, "check must return one bool"),
    ],
    "cells": [
        ("cx.cells(m, 'Param')", TypeError, "kind must be a class of cell…not 'Param'"),
        ("cx.cells(m, [cx.Param])", TypeError, "kind must be…a tuple of those, not the list"),
        ("cx.cells(m, Scale)", WARNS, "kind takes a class of cell…No cell is a Scale"),
        ("cx.cells(Scale)", WARNS, "tree, the class Scale, holds no cells"),
    ],
    "read": [("cx.read(Scale)", WARNS, "tree, the class Scale, holds no cells")],
    "write": [
        ("cx.write(snapshot, m)", WARNS, "tree, a snapshot…cx.write(tree, values)"),
        ("cx.write(None, snapshot)", ValueError, "tree, None, holds no cells. Pass a module"),
        ("cx.write(m, None)", ValueError, "Cells with no value: ['w']"),
    ],
    "wrap": [
        ("cx.wrap({'w': x}, trainable=False)", TypeError, "trainable…(path) -> bool, not False"),
        ("cx.wrap({'w': x}, trainable=lambda p, v: True)", TypeError, "trainable…takes (p, v)"),
        ("cx.wrap(Scale)", WARNS, "pytree, the class Scale"),
    ],
    "replace": [
        ("cx.replace(m, m.w, f)", TypeError, "path must be a string…not a Param"),
        ("cx.replace([m], 0, f)", TypeError, "path must be a string…not 0"),
        ("cx.replace(m, 'w', calls)", TypeError, "fn must be a function (old_node)…not a State"),
        ("cx.replace(m, 'w', lambda w: w, tied='no')", WARNS, "tied takes True or False"),
    ],
    "modules": [("cx.modules(Scale)", WARNS, "tree, the class Scale")],
    "capture": [
        ("cx.capture(m)", TypeError, "needs a pattern"),
        ("cx.capture(x, '*')", TypeError, "takes a function"),
        ("cx.capture(m, ['a', 'b'])", TypeError, "pattern must be a string…not the list"),
        ("cx.capture(m, '*', reduce='mean')", TypeError, "reduce must be a function (value)"),
        ("cx.capture(m, '*', gradients='no')", WARNS, "gradients takes True or False"),
    ],
    "patch": [
        ("cx.patch(m, 'w')", TypeError, "patches must be a dict…not 'w'"),
        ("cx.patch(m, {0: f})", TypeError, "pattern must be a string…not 0"),
        ("cx.patch(m, {'*': x})", TypeError, "patch of '*' must be a function (value)"),
    ],
    "shard": [
        ("cx.shard(m, jax.P())", TypeError, "rule must be a function (path, cell)"),
        ("cx.shard(m, lambda cell: jax.P())", TypeError, "rule must be…takes (cell)"),
        ("cx.shard(m, lambda path, cell: None)", TypeError, "rule gives None for 'w'"),
        ("cx.shard(snapshot, rule)", WARNS, "tree, a snapshot…the live model"),
        ("cx.shard({'w': x}, rule)", WARNS, "tree, a dict, holds no cells…cx.wrap"),
        ("cx.shard(Scale, rule)", WARNS, "tree, the class Scale"),
    ],
    "create_sharded": [
        ("cx.create_sharded(m, rule)", TypeError, "factory must be a function that builds…a Scale"),
        ("cx.create_sharded(Scale, mesh)", TypeError, "rule must be a function (path, cell)"),
    ],
    "checkpoint": [
        ("cx.checkpoint(None)", TypeError, "fn takes a function, not None"),
        ("cx.grad(cx.checkpoint(f, policy='dots'))(x)", TypeError, "policy must be…not 'dots'"),
        ("cx.grad(cx.checkpoint(f, policy=by_names))(x)", TypeError, "policy…not the function"),
    ],
    "grad": [
        ("cx.grad(f, m)", TypeError, "argnums must be an int…wrt=), not a Scale"),
        ("cx.grad(f, [0.0])", TypeError, "argnums must be an int…not the list [0.0]"),
        ("cx.grad(f, wrt=snapshot)(x)", ValueError, "wrt, a snapshot…the live model"),
        ("cx.grad(f, has_aux='no')", WARNS, "has_aux takes True or False"),
        ("cx.grad(m)(x)", TypeError, "real float scalar, but Scale returns float32[2]"),
    ],
    "value_and_grad": [
        ("cx.value_and_grad(x)", TypeError, "fn takes a function…not its result"),
        ("cx.value_and_grad(f, None)", TypeError, "argnums must be an int…not None"),
        ("cx.value_and_grad(f, microbatch=-1)", ValueError, "microbatch must be…not -1"),
    ],
    "jvp": [
        ("cx.jvp(f, x, (x,))", TypeError, "primals and tangents must be tuples…not an array"),
        ("cx.jvp(x, (x,), (x,))", TypeError, "fun takes a function"),
        ("cx.jvp(f, (x,), (x,), x)", TypeError, "has_aux must be True or False"),
    ],
    "vjp": [("cx.vjp(f, m)", TypeError, "primals must be arrays…cx.read(model), not a Scale")],
    "jacfwd": [
        ("cx.jacfwd(f, 'x')", TypeError, "argnums must be an int…not 'x'"),
        ("cx.jacfwd(f, holomorphic='no')", WARNS, "holomorphic takes True or False"),
    ],
    "jacrev": [
        ("cx.jacrev(lambda x: None)(x)", TypeError, "result of fun must be an array…not None"),
        ("cx.jacrev(lambda x: m.w)(x)", TypeError, "result of fun must be an array…not a Param"),
    ],
    "hessian": [("cx.hessian(None)", TypeError, "fun takes a function, not None")],
    "explain": [("cx.explain(x)", TypeError, "fn takes a function…not its result")],
    "Verdict": [
        ("cx.atomic(jnp.sin)(x)[1].explain(x)", TypeError, "fn takes a function…not its result"),
        ("cx.jit(lambda: cx.atomic(f)(x)[1].explain(f))()", TypeError, "explain…needs values"),
    ],
    "inspect": [("cx.inspect(x)", TypeError, "fn takes a function…not its result")],
    "jit": [
        ("cx.jit(x)", TypeError, "fn takes a function"),
        ("cx.jit(f, static_argnums=1.0)", TypeError, "static_argnums must be an int…not 1.0"),
        ("cx.jit(f, static_argnums=np.int64(0))", WARNS, "makes no argument static"),
        ("cx.jit(static_argnames=1)", TypeError, "static_argnames must be a name…not 1"),
        ("cx.jit(f, donate=(0,))", WARNS, "donate takes True or False…(0,) counts as True"),
        ("cx.jit(f, memory='lots')", ValueError, "memory='lots'…'2GiB'"),
        ("cx.jit(f, memory=-1)", ValueError, "memory=-1…not negative"),
        ("cx.jit(f, max_traces='1')", ValueError, "max_traces must be…not '1'"),
    ],
    "pure": [
        ("cx.pure({'m': m}, f)", TypeError, "fn takes a function, not a dict"),
        ("cx.pure(m, f)", WARNS, "tree, the function f, holds no cells"),
        ("cx.pure(m, m)(snapshot, x)", ValueError, "values must be a dict…it is a snapshot"),
    ],
    "scan": [
        ("cx.scan(0.0, body, x)", TypeError, "f must be a function (carry, x)…not 0.0"),
        ("cx.scan(m, 0.0, x)", TypeError, "f must be…but a Scale takes (x)"),
        ("cx.scan(lambda c, x: c, 0.0, x)", TypeError, "a pair (carry, y), not an array"),
        ("cx.scan(body, 0.0, length=jnp.int32(2))", TypeError, "length must be…Python integer"),
        ("cx.scan(body, 0.0, length=2.5)", WARNS, "length takes a whole number…not 2.5"),
        ("cx.scan(body, 0.0, x, reverse='no')", WARNS, "reverse takes True or False"),
        ("cx.scan(body, 0.0, x, unroll=2.0)", TypeError, "unroll must be…not 2.0"),
        ("cx.scan(body, 0.0, x, unroll=-1)", ValueError, "unroll must be…not -1"),
        ("cx.scan(body, 0.0, x, memory='lots')", ValueError, "memory='lots'…'2GiB'"),
        ("jax.grad(lambda c: cx.scan(body, c, x, remat=1, policy=True)[0])(1.0)", TypeError,
         "policy must be one of jax.checkpoint_policies…not True"),
    ],
    "vmap": [
        ("cx.vmap(x)", TypeError, "fun takes a function"),
        ("cx.vmap(f, 0.0)", TypeError, "in_axes must be an integer…0.0"),
        ("cx.vmap(f, axis_name=['i'])", TypeError, "axis_name must be a string…not the list"),
        ("cx.vmap(f, axis_size=(2,))", TypeError, "axis_size must be…not the tuple (2,)"),
        ("cx.vmap(f, axis_size=-1)", WARNS, "axis_size takes a whole number…not -1"),
    ],
    "smap": [
        ("cx.smap(f, unroll='2')", TypeError, "unroll must be…not '2'"),
        ("cx.smap(f, batch_size=2.0)", ValueError, "batch_size must be…not 2.0"),
        ("cx.smap(f, reduce=jnp.sum)", ValueError, "reduce must be None, 'sum' or 'mean'"),
        ("cx.smap(f, remat='no')", WARNS, "remat takes True or False"),
    ],
    "lmap": [
        ("cx.lmap(f, out_axes='0')", TypeError, "out_axes must be an integer…'0'"),
        ("cx.lmap(f, progress='off')", WARNS, "progress takes True or False"),
    ],
    "shard_map": [
        ("on_mesh(mesh=jax.devices())", TypeError, "mesh must be None or a Mesh…not the list"),
        ("on_mesh(in_specs='data')", TypeError, "in_specs must be a PartitionSpec…not 'data'"),
        ("on_mesh(in_specs=0)", WARNS, "in_specs takes PartitionSpecs…no split"),
        ("on_mesh(out_specs=rule('', x))", TypeError, "out_specs…not a NamedSharding"),
        ("on_mesh(axis_names=None)", TypeError, "axis_names must be a set…not None"),
        ("on_mesh(axis_names='data')(x)", ValueError, "axis_names must be a set…{'data'}"),
        ("on_mesh(check_vma='no')", WARNS, "check_vma takes True or False"),
    ],
    "HashableFunction": [
        ("u.HashableFunction(1, f)", TypeError, "f takes a function, not 1"),
        ("u.HashableFunction(f, [1])", TypeError, "closure must be hashable…not the list [1]"),
    ],
    "as_hashable_function": [("u.as_hashable_function(x)(f)", TypeError, "closure…an array")],
    "cache": [
        ("u.cache(1e3)", TypeError, "max_size must be None or an int, not 1000.0"),
        ("u.cache()(f)(x=[1])", TypeError, "Argument x of a cached function must be hashable"),
    ],
    "memoize": [("u.memoize(128)", TypeError, "f takes a function, not 128")],
    "curry": [("u.curry(None)", TypeError, "f takes a function, not None")],
    "wraps": [
        ("u.wraps(f, body)", TypeError, "namestr must be None or a string…the function body"),
        ("u.wraps(f, docstr='{name}')", ValueError, "docstr may use only the fields ['fun', "),
    ],
    "OrderedSet": [
        ("u.OrderedSet(1)", TypeError, "items must be a list…not 1"),
        ("u.OrderedSet().update(None)", TypeError, "items must be a list…not None"),
        ("u.OrderedSet().add([1])", TypeError, "value must be hashable…not the list [1]"),
        ("u.OrderedSet().discard(x)", TypeError, "value must be hashable…not an array"),
    ],
    "toposort": [
        ("u.toposort(m)", TypeError, "end_nodes must be a list of nodes, not a Scale"),
        ("u.toposort([1])", TypeError, "an object with .parents, not 1"),
    ],
    "canonicalize_axis": [
        ("u.canonicalize_axis(None, 2)", TypeError, "axis must be an integer, not None"),
        ("u.canonicalize_axis(0, (2, 3))", TypeError, "ndim must be a number, not the tuple"),
    ],
    "ceil_of_ratio": [
        ("u.ceil_of_ratio('7', 2)", TypeError, "x must be a number, not '7'"),
        ("u.ceil_of_ratio(7, 0)", ZeroDivisionError, "y must be a number other than 0"),
    ],
    "partition_list": [("u.partition_list(f, [1])", TypeError, "flags must be a list…function")],
    "safe_map": [("u.safe_map([1], f)", TypeError, "f takes a function, not the list [1]")],
    "safe_zip": [("u.safe_zip([1], None)", TypeError, "iterables must be a list…not None")],
    "split_dict": [("u.split_dict(['a'], {'a': 1})", TypeError, "mapping must be a dict")],
    "split_list": [
        ("u.split_list([1, 2], 1)", TypeError, "sizes must be a list…not 1"),
        ("u.split_list([1, 2], [1.0])", TypeError, "sizes must be a list of integers…[1.0]"),
    ],
    "split_merge": [("u.split_merge([True], [1])", TypeError, "predicate takes a function")],
    "subvals": [
        ("u.subvals([1], {0: 2})", TypeError, "Each of replacements must be a tuple of 2, not 0"),
        ("u.subvals([1], [('a', 2)])", TypeError, "index of replacements must be an integer"),
    ],
    "tuple_delete": [("u.tuple_delete(0, (1,))", TypeError, "items must be a tuple, not 0")],
    "tuple_insert": [("u.tuple_insert((1,), 1.0, 2)", TypeError, "index must be an integer")],
    "unzip2": [("u.unzip2([(1, 2, 3)])", ValueError, "Each of pairs must have 2 items, not 3")],
    "unzip3": [("u.unzip3(None)", TypeError, "triples must be a list…not None")],
}
# fmt: on

# Unusual, but right: no check may refuse these or warn of them.
ACCEPTED = [
    "cx.State(0, rollback=np.False_), cx.jit(f, donate=0), cx.grad(f, has_aux=jnp.array(False))",
    "cx.cells(m, (cx.Param, cx.State)), cx.cells(m, cx.Param | cx.State), cx.cells(None)",
    "cx.Stack(Scale, jnp.int32(2)), cx.Stack.of(Scale() for _ in range(2))",
    "cx.Stack(with_size(lambda size: cx.Param(jnp.ones(size))), 2)",
    "cx.Stack(Configured, 2), cx.Stack(functools.partial(Configured), 2)",
    "cx.scan(body, 0.0, length=2.0), cx.scan(cx.jit(body), 0.0, x, unroll=np.int64(2))",
    "cx.smap(jnp.sin, unroll=2.0)(x), cx.checkpoint(f, policy='dots')(x)",
    "cx.grad(f, np.array([0]))(x), cx.grad(f, range(1))(x), cx.jit(f, static_argnums=None)",
    "cx.Normalize('none', shape=[np.int64(2)], limit=jnp.float32(1)).normalize([1.0, 2.0])",
    "step(cx.apply_if_finite(sgd, 1e3)), step(cx.conditionally_mask(sgd, lambda n: n % 2))",
    "cx.shard(cx.Module(), rule), cx.write({}, {}), on_mesh(axis_names=['data'], in_specs=None)",
    "u.ceil_of_ratio(x, 2.0), u.subvals([1], []), u.unzip2(iter([])), u.safe_zip(x, 'ab')",
]

# These take no argument that could be wrong, or have their rows beside their own tests.
WITHOUT_ROWS = {"CellWarning", "load", "load_metadata", "nn", "save", "util"}


class Scale(cx.Module):
    def __init__(self):
        self.w = cx.Param(jnp.ones(2))

    def __call__(self, x):
        return x * self.w[...]


def with_size(fn):
    return functools.wraps(fn)(lambda *args: fn(*args, size=2))


class Configured(cx.Module):
    @with_size
    def __init__(self, size):
        self.w = cx.Param(jnp.ones(size))


@pytest.fixture
def given():
    m, calls, x, sgd = Scale(), cx.State(0), jnp.ones(2), optax.sgd(0.1)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def f(x):
        calls.addupdate(1)
        return jnp.sin(m(x)).sum()

    def body(carry, x):
        calls.addupdate(1)
        return jnp.sin(carry), x

    return types.SimpleNamespace(
        m=m,
        calls=calls,
        x=x,
        sgd=sgd,
        mesh=mesh,
        f=f,
        body=body,
        u=cx.util,
        snapshot=cx.read(m),
        opt=cx.Optimizer(m, sgd),
        norm=cx.Normalize("none"),
        by_names=jax.checkpoint_policies.save_only_these_names,
        rule=lambda path, cell: jax.NamedSharding(mesh, jax.P()),
        step=lambda tx: tx.update(x, tx.init(x)),
        on_mesh=functools.partial(
            cx.shard_map, jnp.sin, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
        ),
    )


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [pytest.param(*row, id=row[0]) for rows in ROWS.values() for row in rows],
)
def test_a_wrong_argument_is_named(call, kind, words, given):
    pattern = ".*".join(map(re.escape, words.split("…")))
    with (pytest.warns if kind is WARNS else pytest.raises)(kind, match=pattern):
        eval(call, globals() | vars(given))
    if kind is not WARNS:
        assert given.calls[...] == 0
        np.testing.assert_array_equal(given.m.w[...], [1, 1])


@pytest.mark.parametrize("calls", ACCEPTED)
def test_an_unusual_argument_passes_quietly(calls, given):
    with warnings.catch_warnings(record=True, action="always") as caught:
        eval(calls, globals() | vars(given))
    assert not caught


def test_every_public_name_has_a_row():
    assert set(ROWS) == {*cx.__all__, *cx.util.__all__} - WITHOUT_ROWS
