"""Runs a random program on cellax, and compares the outcome with the reference's."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

import cellax as cx
from cellax.core.refs import SharedWriteError
from cellax.memory.attempt import Attempt, attempting
from oracle import reference, stepping
from oracle.reference import DIRECTION, MEMBERS, ROW_INDICES, THRESHOLD, ramp, scrambled

START = np.array([0.4, -0.7, 0.9])
# The outermost gradients, with respect to cells, by their place in `reference.BATCHES`.
BATCH_OF = {"microbatch": 1, "grad": 3}
WRAPPERS = {
    "jit": cx.jit,
    "jax.jit": jax.jit,
    "checkpoint": cx.checkpoint,
    "jax.checkpoint": jax.checkpoint,
}
OPTIONS = {"kept": {"rollback": False}, "total": {"merge": "sum"}, "mean": {"merge": "mean"}}
VIEWS = {"stopped": {"stop_gradient": True}, "narrowed": {"dtype": jnp.float32}}
TOY_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.uint32(seed)[None],
    split=lambda key, shape: scrambled(key[None], np.arange(*shape, dtype=np.uint32)[:, None]),
    fold_in=lambda key, number: scrambled(key, number + 2),
    random_bits=None,
)


@functools.cache
def first_stacks():
    """The stack of the shared cells, then one for each depth. To copy is quicker than to stack."""
    first, kinds = reference.World().cells, {"param": cx.Param, "cell": cx.Cell}

    def row(name, i):
        return kinds.get(name, cx.State)(first[name][i], **OPTIONS.get(name, {}))

    shared = cx.Stack.of({name: row(name, i) for name in reference.SHARED} for i in range(MEMBERS))
    return shared, *(
        cx.Stack.of(cx.Cell(first[level, i]) for i in range(MEMBERS))
        for level in range(reference.DEPTH)
    )


class Runner:
    def __init__(self, target=None):
        self.attempt = None if target is None else Attempt(target)
        self.shared, *self.stacks = copy.deepcopy(first_stacks())
        self.cells = cx.cells(self.shared)
        self.rng = cx.Rng(jax.random.key(1, impl=TOY_KEYS))

    def state(self):
        rows = [np.asarray(cx.cells(stack)[""]) for stack in self.stacks]
        own = {(level, i): row for level, whole in enumerate(rows) for i, row in enumerate(whole)}
        return cx.read(self.cells) | own

    def call(self, f, compiled, wrapper, x):
        if self.attempt:
            f = attempting(self.attempt)(f)
        if compiled:
            return wrapper(f)()
        tree = [self.cells, self.stacks, self.rng, x]
        values = cx.read(cx.cells(tree))
        traced, shapes = jax.make_jaxpr(cx.pure(f, tree), return_shape=True)(values)
        results = stepping.run(traced, jax.tree.leaves(values))
        out, new = jax.tree.unflatten(jax.tree.structure(shapes), results)
        cx.write(tree, new)
        return out

    def run(self, program, members, x, member=None):
        """`members` are those of the stacks that the enclosing blocks have opened."""
        members = members if member is None else (*members, member)
        for kind, *details in program:
            if kind == "draw":
                x = x + jax.random.key_data(self.rng())[0].astype(float) / 2**32
            elif kind == "write NaN":
                self.cells[details[0]][-1] = jnp.inf
            elif kind in (*reference.READS, *reference.WRITES):
                own = members[-1] if members else self.cells["cell"]
                x = access(kind, *self.target(kind, *details, own, x), details[1], x)
            else:
                f = functools.partial(self.run, details[1], members)
                stack = None
                if kind.endswith("stack"):
                    stack = rows_of(self.stacks[len(members)], kind, x)
                    kind = kind.partition(" of ")[0]
                x = self.block(kind, details[0], f, x, stack)
        return x

    def target(self, kind, name, index_name, own, x):
        """The cell that an access goes to, and the index into it."""
        view = functools.partial(cx.view, **VIEWS[kind]) if kind in VIEWS else lambda tree: tree
        is_computed = "computed" in index_name
        first, second = reference.indices_of(index_name, shift(x) if is_computed else 0)
        if index_name not in ROW_INDICES:
            return view(own if name == "own" else self.cells[name]), first
        # A view of rows, or rows of a view.
        rows = view(self.shared[first]) if second is ... else view(self.shared)[first]
        return getattr(rows, name) if isinstance(rows, cx.Stack) else rows[name], second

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
        if reference.transform_of(kind) in reference.DERIVATIVES:
            y, along = derivative(reference.transform_of(kind), option, f, x)
            return y if kind.endswith("unused") else y + 0.1 * along
        return mapped(kind, option, f, x, stack)


def shift(x):
    return (x[0] > THRESHOLD).astype(int)


def rows_of(stack, kind, x):
    if "computed" in kind:
        return stack[reference.members_of(kind, shift(x))]
    return stack[::-1][: len(reference.members_of(kind, 0))] if " rows " in kind else stack


def derivative(kind, option, f, x):
    """`f(x)`, and a derivative along `DIRECTION`, both from one call."""

    def twice(x):
        y = f(x)
        return y, y

    def scalar(x):
        y = f(x)
        return y @ DIRECTION, y

    direction = jnp.zeros_like(x) + DIRECTION  # In a `shard_map`, it needs the type of `x`.
    if kind == "jvp":
        y, tangent, *aux = cx.jvp(twice if option else f, (x,), (direction,), has_aux=option > 0)
        return aux[0] if option == 2 else y, tangent
    if kind == "vjp":
        y, pullback, *aux = cx.vjp(twice if option else f, x, has_aux=option > 0)
        # Calling it again must repeat no write.
        cotangents = [pullback(direction)[0] for _ in range(1 + (option == 1))]
        return aux[0] if option == 2 else y, cotangents[-1]
    if kind == "jacfwd":
        jacobian, y = cx.jacfwd(twice, has_aux=True)(x)
        return y, jacobian @ DIRECTION
    if kind == "jacrev":
        jacobian, y = cx.jacrev(twice, has_aux=True)(x)
        return y, DIRECTION @ jacobian
    if kind == "hessian":
        hessian, y = cx.hessian(scalar, has_aux=True)(x)
        return y, hessian @ DIRECTION
    if kind == "microbatch":
        grads, y = in_microbatches(f, option)(x)
        return y, grads
    grads, y = (cx.grad if kind == "grad" else jax.grad)(scalar, has_aux=True)(x)
    return y, grads


def in_microbatches(f, option, wrt=None):
    """The gradient as a function of `x`, and the result as its aux."""
    rows, size = reference.BATCHES[option]

    def loss(x, rows):
        y = f(x[...] * rows.mean())
        return y @ DIRECTION, y

    return lambda x: cx.grad(loss, wrt=wrt, has_aux=True, microbatch=size)(x, rows)


def mapped(kind, option, f, x, stack):
    if kind == "shard_map of replicas":
        return cx.shard_map(f, in_specs=jax.P(), out_specs=jax.P())(x)
    count = MEMBERS if stack is None else len(stack)
    rows = reference.ROWS[:count, None] * x[None]
    if kind.startswith("smap"):
        reduce = {"smap": None, "smap to a sum": "sum", "smap to a mean": "mean"}[kind]
        out = cx.smap(f, batch_size=1 + option, remat=option == 1, reduce=reduce)(rows, stack)
        return out if reduce else ramp((count,)) @ out
    mapper = {"vmap": cx.vmap, "jax.vmap": jax.vmap, "lmap": cx.lmap, "shard_map": on_devices}[kind]
    return ramp((count,)) @ mapper(f)(rows, stack)


def on_devices(f):
    def device(block, member):
        return f(block[0], member)[None]

    return cx.shard_map(device, in_specs=jax.P("members"), out_specs=jax.P("members"))


# Both rules give the derivative of the cosine, so a rule that is dropped shows.
@jax.custom_jvp
def sine_with_jvp(x):
    return jnp.sin(x)


@jax.custom_vjp
def sine_with_vjp(x):
    return jnp.sin(x)


sine_with_jvp.defjvp(lambda xs, ts: (sine_with_jvp(xs[0]), -jnp.sin(xs[0]) * ts[0]))
sine_with_vjp.defvjp(lambda x: (sine_with_vjp(x), x), lambda x, g: (-jnp.sin(x) * g,))
SINES = {"custom_jvp": sine_with_jvp, "custom_vjp": sine_with_vjp}


def access(kind, cell, index, index_name, x):
    first, second = ([0], ...) if index_name == "outside" else reference.indices_of(index_name, 0)
    weights = ramp(np.zeros(reference.SHAPE)[first][second].shape)
    if kind in reference.READS:
        old = cell[index]
        # Its rounding is within the tolerance, so only the dtype tells of a narrowed read.
        assert (old.dtype == np.float32) == (kind == "narrowed" and isinstance(cell, cx.Param))
        return SINES.get(kind, jnp.sin)(x + (old * weights).sum())
    value = jnp.cos(x[1]) * weights
    if kind == "swap":
        return jnp.sin(x + (cell.swap(value, index) * weights).sum())
    (cell.set if kind == "set" else cell.addupdate)(value, index)
    return x


@jax.enable_x64(True)
def check(outer, program, compiled=True, target=None):
    """Raises unless cellax does what the reference does, or refuses what the contract refuses.

    Unless it is `compiled` as a user's would be, it goes through `cx.pure` and is stepped through.
    With a `target`, its gradients recompute as in a budget, and this returns what they report.
    """
    first_stacks()  # Outside any mesh.
    with _mesh_for(program):
        runner, world = Runner(target), reference.World()
        f, x = functools.partial(runner.run, program, ()), cx.Param(START)
        if reference.is_refused(program):
            _check_refusal(cx.jit(f))
        elif outer in BATCH_OF:
            option = BATCH_OF[outer]
            gradient = in_microbatches(f, option, wrt=[x, runner.cells["param"]])
            grads, actual = runner.call(lambda: gradient(x), compiled, cx.jit, x)
            expected, expected_grads = reference.gradient(
                program, world, START, reference.pieces(option)
            )
            _check(actual, expected, "the result")
            _check(np.append(*grads.values()), expected_grads, "the gradient")
        else:
            actual = runner.call(lambda: f(x[...]), compiled, WRAPPERS.get(outer, lambda f: f), x)
            _check(actual, reference.run(program, world, START), "the result")
        _check_state(runner, world)
    return runner.attempt


def needs_a_mesh(program):
    return any(kind.startswith("shard_map") for kind, *_ in reference.statements_of(program))


def _mesh_for(program):
    if not needs_a_mesh(program):
        return contextlib.nullcontext()
    return jax.set_mesh(jax.sharding.Mesh(jax.devices()[:MEMBERS], ("members",)))


def _check_refusal(f):
    try:
        f(START)
    except SharedWriteError:
        return
    raise AssertionError("A write that nothing merges was not refused.")


def _check(actual, expected, what):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=str(what))


def _check_state(runner, world):
    for name, value in runner.state().items():
        _check(value, world.cells[name], name)
    assert jax.random.key_data(runner.rng[...]).tolist() == [world.key]
