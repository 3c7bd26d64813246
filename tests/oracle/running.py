"""Runs a random program on cellax, and compares the outcome with the reference's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import define_prng_impl

import cellax as cx
from cellax.core.refs import SharedWriteError
from oracle import reference, stepping
from oracle.reference import DIRECTION, INDICES, MEMBERS, THRESHOLD, ramp, scrambled

START = np.array([0.4, -0.7, 0.9])
WRAPPERS = {
    "jit": cx.jit,
    "jax.jit": jax.jit,
    "checkpoint": cx.checkpoint,
    "jax.checkpoint": jax.checkpoint,
}
OPTIONS = {"kept": {"rollback": False}, "total": {"merge": "sum"}, "mean": {"merge": "mean"}}
TOY_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.uint32(seed)[None],
    split=lambda key, shape: scrambled(key[None], np.arange(*shape, dtype=np.uint32)[:, None]),
    fold_in=lambda key, number: scrambled(key, number + 2),
    random_bits=None,
)


class Runner:
    def __init__(self):
        first, kinds = reference.World().cells, {"param": cx.Param, "cell": cx.Cell}
        self.cells = {
            name: kinds.get(name, cx.State)(first[name], **OPTIONS.get(name, {}))
            for name in reference.SHARED
        }
        self.stacks = [
            cx.Stack.of(cx.Cell(first[level, i]) for i in range(MEMBERS))
            for level in range(reference.DEPTH)
        ]
        self.rng = cx.Rng(jax.random.key(1, impl=TOY_KEYS))

    def state(self):
        rows = [np.asarray(cx.cells(stack)[""]) for stack in self.stacks]
        own = {(level, i): row for level, whole in enumerate(rows) for i, row in enumerate(whole)}
        return cx.read(self.cells) | own

    def call(self, f, compiled, wrapper, x):
        if compiled:
            return wrapper(f)()
        tree = [self.cells, self.stacks, self.rng, x]
        values = cx.read(cx.cells(tree))
        traced, shapes = jax.make_jaxpr(cx.pure(f, tree), return_shape=True)(values)
        results = stepping.evaluate(traced, jax.tree.leaves(values))
        out, new = jax.tree.unflatten(jax.tree.structure(shapes), results)
        cx.write(tree, new)
        return out

    def run(self, program, members, x, member=None):
        """`members` are those of the stacks that the enclosing blocks have opened."""
        members = members if member is None else (*members, member)
        for kind, *details in program:
            if kind == "draw":
                x = x + jax.random.key_data(self.rng())[0].astype(float) / 2**32
            elif kind == "spoil":
                self.cells[details[0]][-1] = jnp.inf
            elif kind in reference.ACCESSES:
                cells = self.cells | {"own": members[-1] if members else self.cells["cell"]}
                x = access(kind, cells[details[0]], details[1], x)
            else:
                f = functools.partial(self.run, details[1], members)
                stack = self.stacks[len(members)] if kind.endswith("stack") else None
                x = self.block(kind.removesuffix(" of a stack"), details[0], f, x, stack)
        return x

    def block(self, kind, option, f, x, stack):
        def step(x, member):
            return f(x, member), None

        def goes_on(carry):
            halts = kind != "lax.while" and jnp.sin(7 * self.cells["state"][...].sum()) > 0.6
            return (carry[0] <= option) & jnp.logical_not(halts)

        if kind in WRAPPERS:
            return WRAPPERS[kind](f)(x)
        if kind == "scan" and stack is not None:
            return cx.scan(step, x, stack, reverse=option == 1, remat=option)[0]
        if kind == "scan":
            return cx.scan(step, x, length=1 + option, remat=option)[0]
        if kind == "lax.scan":
            return lax.scan(step, x, length=1 + option)[0]
        if "while" in kind:
            return lax.while_loop(goes_on, lambda carry: (carry[0] + 1, f(carry[1])), (0, x))[1]
        if kind == "lax.cond":
            return lax.cond(x[option] > THRESHOLD, f, jnp.negative, x)
        if kind == "atomic":
            return cx.atomic(f, check=(lambda y: y[0] > THRESHOLD) if option == 1 else None)(x)[0]
        if kind.split()[0] in reference.DERIVATIVES:
            y, slope = derivative(kind.split()[0], option, f, x)
            return y if kind.endswith("unused") else y + 0.1 * slope
        smap = functools.partial(cx.smap, batch_size=1 + option, remat=option == 1)
        mapper = {"vmap": cx.vmap, "jax.vmap": jax.vmap, "lmap": cx.lmap, "smap": smap}[kind]
        return ramp((MEMBERS,)) @ mapper(f)(np.array([[1], [0.5], [-1]]) * x[None], stack)


def derivative(kind, option, f, x):
    """`f(x)`, and a derivative along `DIRECTION`, both from one call."""

    def twice(x):
        y = f(x)
        return y, y

    def scalar(x):
        y = f(x)
        return y @ DIRECTION, y

    if kind == "jvp":
        y, slope, *aux = cx.jvp(twice if option else f, (x,), (DIRECTION,), has_aux=option > 0)
        return aux[0] if option == 2 else y, slope
    if kind == "vjp":
        y, pullback, *aux = cx.vjp(twice if option else f, x, has_aux=option > 0)
        # Calling it again must repeat no write.
        slopes = [pullback(DIRECTION)[0] for _ in range(1 + (option == 1))]
        return aux[0] if option == 2 else y, slopes[-1]
    if kind == "jacfwd":
        jacobian, y = cx.jacfwd(twice, has_aux=True)(x)
        return y, jacobian @ DIRECTION
    if kind == "jacrev":
        jacobian, y = cx.jacrev(twice, has_aux=True)(x)
        return y, DIRECTION @ jacobian
    if kind == "hessian":
        hessian, y = cx.hessian(scalar, has_aux=True)(x)
        return y, hessian @ DIRECTION
    slope, y = (cx.grad if kind == "grad" else jax.grad)(scalar, has_aux=True)(x)
    return y, slope


def access(kind, cell, index_name, x):
    index = (x[0] > THRESHOLD).astype(int) if index_name == "computed" else INDICES[index_name]
    weights = ramp(
        np.zeros(reference.SHAPE)[[0] if index_name == "outside" else INDICES[index_name]].shape
    )
    if kind == "get":
        return jnp.sin(x + (cell[index] * weights).sum())
    value = jnp.cos(x[1]) * weights
    if kind == "swap":
        return jnp.sin(x + (cell.swap(value, index) * weights).sum())
    (cell.set if kind == "set" else cell.addupdate)(value, index)
    return x


@jax.enable_x64(True)
def agrees(outer, program, compiled=True):
    """Returns whether the program ran. It is False for a refusal that the contract names.

    Unless it is `compiled` as a user's would be, it goes through `cx.pure` and is stepped through.
    """
    runner, world = Runner(), reference.World()
    f, x = functools.partial(runner.run, program, ()), cx.Param(START)
    try:
        reference.check_maps(program)
    except reference.Refused:
        with pytest.raises(SharedWriteError):
            cx.jit(f)(START)
        _check_state(runner, world)
        return False

    def moved(point):
        again = reference.World(world.tape)
        again.cells["param"] = point[3:].reshape(reference.SHAPE)
        return reference.run(program, again, point[:3]).sum()

    point = np.append(START, world.cells["param"])
    expected = reference.run(program, world, START)
    if outer == "grad":
        params = [x, runner.cells["param"]]
        gradient = cx.grad(lambda: ((y := f(x[...])).sum(), y), wrt=params, has_aux=True)
        grads, actual = runner.call(gradient, compiled, cx.jit, x)
        _check(np.append(*grads.values()), reference.slopes(moved, point), "the gradient")
    else:
        actual = runner.call(lambda: f(x[...]), compiled, WRAPPERS.get(outer, lambda f: f), x)
    _check(actual, expected, "the result")
    _check_state(runner, world)
    return True


def _check(actual, expected, what):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=str(what))


def _check_state(runner, world):
    for name, value in runner.state().items():
        _check(value, world.cells[name], name)
    assert jax.random.key_data(runner.rng[...]).tolist() == [world.key]
