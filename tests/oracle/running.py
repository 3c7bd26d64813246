"""Runs a random program on cellax, and compares the outcome with the reference's."""

import contextlib
import copy
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.extend.random import define_prng_impl

import cellax as cx
from cellax.core.refs import SharedWriteError
from cellax.memory.attempt import Attempt, attempting
from cellax.memory.pieces.cutting import Cutter
from oracle import reference, stepping
from oracle.reference import BATCH_OF, DIRECTION, MEMBERS, ROW_INDICES, THRESHOLD, ramp, scrambled

START = np.array([0.4, -0.7, 0.9])
SCORES = 11 * 11 * 4  # The bytes of those of `reference.attended`.
WRAPPERS = {
    "jit": cx.jit,
    "jax.jit": jax.jit,
    "checkpoint": cx.checkpoint,
    "jax.checkpoint": jax.checkpoint,
}
OPTIONS = {"kept": {"rollback": False}, "total": {"merge": "sum"}, "mean": {"merge": "mean"}}
VIEWS = {
    "stopped": {"stop_gradient": True},
    "narrowed": {"dtype": jnp.float32},
    "widened": {"dtype": jnp.float64},
}
SGD = optax.sgd(reference.RATE)
TOY_KEYS = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.uint32(seed)[None],
    split=lambda key, shape: scrambled(key[None], np.arange(*shape, dtype=np.uint32)[:, None]),
    fold_in=lambda key, number: scrambled(key, number + 2),
    random_bits=None,
)


class Member(cx.Module):
    def __init__(self, value, reductions):
        self.own = cx.Param(value)
        self.opt = cx.Optimizer(self.own, SGD)
        self.metrics = {name: cx.Metric(name) for name in reductions}
        self.mark = cx.nn.Identity()


class Root(cx.Module):
    """It holds all that a watcher's body may call, so the paths start here."""

    def __init__(self, shared_mark, member, stacks):
        self.all, self.member, self.stacks = [None, {"mark": shared_mark}], member, stacks

    def run(self, f, x):
        return f(x)


@functools.cache
def first_shared():
    """The stack of the shared cells. To copy it is quicker than to stack."""
    first, kinds = reference.World().cells, {"param": cx.Param, "cell": cx.Cell}

    def member(i):
        row = {
            n: kinds.get(n, cx.State)(first[n][i], **OPTIONS.get(n, {})) for n in reference.SHARED
        }
        return row | {"opt": cx.Optimizer(row["param"], SGD)}

    return cx.Stack.of(map(member, range(MEMBERS)))


@functools.cache
def first_stack(level, reductions):
    first = reference.World().cells
    return cx.Stack.of(Member(first[level, i], reductions) for i in range(MEMBERS))


def first_model(program):
    """Only the stacks and metrics that the program can reach, since each cell takes time."""
    logs = [s for s in reference.statements_of(program) if s[0] == "log"]
    own = tuple(sorted({reduction for _, reduction, whose in logs if whose == "own"}))
    stacks = [first_stack(level, own) for level in range(_stack_depth(program))]
    return first_shared(), stacks, {reduction: cx.Metric(reduction) for _, reduction, _ in logs}


def _stack_depth(program):
    blocks = filter(reference.is_block, program)
    return max((kind.endswith("stack") + _stack_depth(body) for kind, _, body in blocks), default=0)


class Scope(NamedTuple):
    """What the enclosing blocks hand to a statement."""

    earlier: dict | None = None  # Values for `pure`.
    views: tuple = ()
    level: int = 0  # How many stacks are open.
    member: Member | None = None  # Of the innermost one.
    whole: cx.Stack | None = None  # That stack, if the member is only a row of its cells.

    def viewed(self, tree):
        return functools.reduce(view, self.views, tree)


def view(tree, kind):
    return cx.view(tree, **VIEWS[kind])


class Runner:
    def __init__(self, model, target=None, cuts=False):
        self.attempt = (
            None if target is None else Attempt(target, smallest_cut=SCORES if cuts else np.inf)
        )
        self.cutter = Cutter(SCORES, piece=SCORES / 3) if self.attempt and cuts else None
        self.shared, self.stacks, self.metrics = copy.deepcopy(model)
        self.cells = cx.cells(self.shared)
        self.rng = cx.Rng(jax.random.key(1, impl=TOY_KEYS))
        self.mark = cx.nn.Identity()

    def state(self):
        rows = [np.asarray(stack.own) for stack in self.stacks]
        own = {(level, i): row for level, whole in enumerate(rows) for i, row in enumerate(whole)}
        return cx.read(self.cells) | own

    def logged(self):
        """The metrics, under the reference's names: any stack's level and member, and reduction."""
        tree = {"all": self.metrics, "own": self.stacks}
        found = cx.metrics(tree, reset=False) if self.metrics else {}
        if found:  # A program must report the same, with NaN for the others.
            traced = self.call(lambda: cx.metrics(tree), False, cx.jit, None)
            traced = {path: float(x) for path, x in traced.items() if not np.isnan(x)}
            assert traced == pytest.approx(found, 1e-5, 1e-6)
        paths = [path.split(".") for path in found]
        names = [(*map(int, filter(str.isdigit, path)), path[-1]) for path in paths]
        return dict(zip(names, found.values(), strict=True))

    def before(self, body, scope):
        """The scope of a block with this body, which is about to run."""
        if not reference.looks_back(body):
            return scope
        return scope._replace(earlier=cx.read(self.cells | {"rng": self.rng}))

    def call(self, f, compiled, wrapper, x):
        if self.attempt:
            f = attempting(self.attempt)(f)
        if compiled and not self.cutter:
            return wrapper(f)()
        tree = [self.cells, self.stacks, self.metrics, self.rng, x]
        values = cx.read(cx.cells(tree))
        traced, shapes = jax.make_jaxpr(cx.pure(f, tree), return_shape=True)(values)
        traced = self.cutter.cut(traced) if self.cutter else traced
        if compiled:
            results = jax.jit(jaxpr_as_fun(traced))(*jax.tree.leaves(values))
        else:
            results = stepping.run(traced, jax.tree.leaves(values))
        out, new = jax.tree.unflatten(jax.tree.structure(shapes), results)
        cx.write(tree, new)
        return out

    def run(self, program, scope, x, member=None):
        if member is not None:
            scope = scope._replace(level=scope.level + 1, member=member)
        for kind, *details in program:
            if kind == "draw":
                x = x + fraction(self.rng())
            elif kind == "attend":
                x = reference.attended(x, jnp)
            elif kind == "write NaN":
                self.cells[details[0]][-1] = jnp.inf
            elif kind == "mark":
                x = (scope.member if details[0] == "own" and scope.level else self).mark(x)
            elif kind == "log":
                owner = scope.member if details[1] == "own" and scope.level else self
                owner.metrics[details[0]].add(x, mask=x > reference.LEAST_LOGGED)
            elif kind in (*reference.READS, *reference.WRITES):
                x = self.access(kind, *details, scope, x)
            else:
                x = self.enter(kind, *details, self.before(details[1], scope), x)
        return x

    def access(self, kind, name, index_name, scope, x):
        cell, index = self.target(kind, name, index_name, scope, x)
        views = (*scope.views, *{kind} & set(VIEWS)) if isinstance(cell, cx.Param) else ()
        # Its rounding is within the tolerance, so only the dtype tells of a narrowed read.
        dtype = np.float32 if reference.is_narrow(views) else np.float64
        if kind in reference.READS:
            old = cell[index]
            assert old.dtype == dtype, f"{name} is read as {old.dtype}."
            return SINES.get(kind, jnp.sin)(x + (old * weights_for(index_name)).sum())
        if views:
            with pytest.raises(TypeError, match=r"through cx\.view"):
                write(kind, cell, index, index_name, x)
            if kind == "set" and index is ...:
                cx.write({"weight": cell}, {"weight": jnp.cos(x[1]) * weights_for(index_name)})
                return x
            source = self.target(kind, name, index_name, scope._replace(views=()), x)[0]
            cell = cx.cells(scope.member)["own"] if name == "own" else source
        return write(kind, cell, index, index_name, x)

    def target(self, kind, name, index_name, scope, x):
        """The cell that an access goes to, and the index into it."""
        last_view = functools.partial(view, kind=kind) if kind in VIEWS else lambda tree: tree
        is_computed = "computed" in index_name
        first, second = reference.indices_of(index_name, shift(x) if is_computed else 0)
        if name == "own":
            return last_view(scope.member.own if scope.level else self.cells["cell"]), first
        shared = scope.viewed(self.shared)
        if index_name not in ROW_INDICES:
            return last_view(getattr(shared, name)), first
        # A view of rows, or rows of a view.
        rows = last_view(shared[first]) if second is ... else last_view(shared)[first]
        return getattr(rows, name) if isinstance(rows, cx.Stack) else rows[name], second

    def enter(self, kind, option, body, scope, x):
        if kind in reference.VIEW_BLOCKS:
            name = kind.split()[1]
            member = view(scope.member, name) if scope.level else None
            return self.run(body, scope._replace(views=(*scope.views, name), member=member), x)
        if kind in reference.MINIMIZED:
            return self.minimize(kind, option, body, scope, x)
        if kind in reference.WATCHERS:
            return self.watch(kind, option, functools.partial(self.run, body, scope), scope, x)
        if kind == "pure":
            return self.pure(option, functools.partial(self.run, body, scope), scope, x)
        if not kind.endswith("stack"):
            return self.block(kind, option, functools.partial(self.run, body, scope), x, None)
        whole = self.stacks[scope.level]
        stack = rows_of(scope.viewed(whole), kind, x)
        if kind in reference.ONE_MEMBER:
            member = stack[reference.position_of(option, shift(x))]
            return self.run(body, scope._replace(whole=whole), x, member)
        f = functools.partial(self.run, body, scope._replace(whole=None))
        return self.block(kind.partition(" of ")[0], option, f, x, stack)

    def watch(self, kind, option, f, scope, x):
        root = Root(self.mark, scope.member, dict(list(enumerate(self.stacks))[scope.level :]))
        f, pattern = functools.partial(root.run, f), "**.1.mark" if option else "**.mark"
        if kind == "patch":
            param = self.cells["param"]
            return cx.patch(f, {pattern: lambda y: reference.patched(option, y, param[...], jnp)})(
                x
            )
        reduce = (lambda y: jnp.sin(y).sum()) if option == 2 else None
        run = f if kind == "capture" else lambda x: derivative("grad", 0, f, x)[0]
        y, seen = cx.capture(run, pattern, reduce=reduce, gradients=kind != "capture")(x)
        return y + reference.folded(seen, jnp)

    def minimize(self, kind, option, body, scope, x):
        program, batch = reference.loss_of(kind, option, body)
        rows, size = reference.BATCHES[batch]
        if kind == "minimize":
            opt = scope.member.opt
        else:
            row = reference.indices_of(program[0][2], shift(x))[0]
            opt = scope.viewed(self.shared)[row]["opt"]

        def loss(rows):
            y = self.run(program, scope, x * rows.mean())
            return y @ DIRECTION, y

        return opt.minimize(loss, rows, has_aux=True, microbatch=size)[1]

    def pure(self, option, f, scope, x):
        # A map refuses to share a stack whose members it writes, so the open ones are left out.
        member = scope.member if scope.whole is None else scope.whole
        rest = [member, self.stacks[scope.level :], self.metrics]
        tree = self.cells | {"rng": self.rng, "rest": rest}
        values = cx.read(cx.cells(tree)) | (scope.earlier if option == 1 else {})
        if option == 2:
            values |= {name: jnp.cos(x[2]) * values[name] for name in ("param", "cell")}
        y, new = cx.pure(f, tree)(values, x)
        total = sum(new[name] for name in reference.SHARED)
        return y + jnp.sin((total * ramp(reference.SHAPE)).sum() + fraction(new["rng"]))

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


def fraction(key):
    return jax.random.key_data(key)[0].astype(float) / 2**32


def rows_of(stack, kind, x):
    if "listed" in kind:
        return stack[reference.members_of(kind, 0)]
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


def weights_for(index_name):
    first, second = ([0], ...) if index_name == "outside" else reference.indices_of(index_name, 0)
    return ramp(np.zeros(reference.SHAPE)[first][second].shape)


def write(kind, cell, index, index_name, x):
    weights = weights_for(index_name)
    value = jnp.cos(x[1]) * weights
    if kind == "swap":
        return jnp.sin(x + (cell.swap(value, index) * weights).sum())
    (cell.set if kind == "set" else cell.addupdate)(value, index)
    return x


@jax.enable_x64(True)
def check(outer, program, compiled=True, target=None):
    """Raises unless cellax does what the reference does, or refuses what the contract refuses.

    Unless it is `compiled` as a user's would be, it goes through `cx.pure` and is stepped through.
    With a `target`, its gradients recompute and its scores are cut, as in a budget.
    """
    model = first_model(program)  # Outside any mesh.
    with _mesh_for(program):
        cuts = ("attend",) in reference.statements_of(program)
        runner, world = Runner(model, target, cuts), reference.World()
        f = functools.partial(runner.run, program, runner.before(program, Scope()))
        x = cx.Param(START)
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
    return runner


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
    logged, expected = runner.logged(), world.metrics()
    assert logged.keys() == expected.keys(), f"The metrics are {logged}, not {expected}."
    for name, value in logged.items():
        _check(value, expected[name], f"the metric {name}")
