"""What a random program means: a NumPy interpreter that imports neither cellax nor JAX.

A program is a list of statements, each of which takes a vector of 3 to another. A statement is
`("draw",)`, `("attend",)`, `("write NaN", cell)`, `("log", reduction, "own" or "all")`,
`("mark", "own" or "all")`, `(access, cell, index)` or `(block, option, program)`.

A mark calls an `Identity`, which the `WATCHERS` around it see. Their bodies end in one.

The weight "own" belongs to the innermost member of a stack. Outside any, it is tied to "cell", as
the "own" metrics are to those that "all" share.
The shared cells are those of one more stack, so an index may also choose rows of that.
"""

import collections
import contextlib
import copy
import functools
import itertools
import math
import zlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

SHAPE, MEMBERS, DEPTH = (3, 2), 3, 4
STATES = ["state", "kept", "total", "mean"]
SHARED = ["param", "cell", *STATES]
RULES = ["custom_jvp", "custom_vjp"]  # A read, whose value goes to a function with such a rule.
VIEWS = ["stopped", "narrowed"]  # A read through one more view, which changes only weights.
VIEW_BLOCKS = [f"view {kind}" for kind in [*VIEWS, "widened"]]
REDUCTIONS = ["mean", "sum", "max", "min"]
READS, WRITES = ["get", *RULES, *VIEWS], ["set", "add", "swap"]
WRAPPERS = ["jit", "jax.jit", "checkpoint", "jax.checkpoint"]
OF_ROWS = [f" of {rows} of a stack" for rows in ["rows", "listed rows", "computed rows"]]
MERGING_MAPS = [
    *(
        transform + members
        for transform in ["vmap", "smap", "smap to a sum", "smap to a mean", "shard_map"]
        for members in ["", " of a stack"]
    ),
    *(transform + rows for transform in ["vmap", "smap", "shard_map"] for rows in OF_ROWS),
]
MAPS = [*MERGING_MAPS, "jax.vmap", *(f"lmap{members}" for members in ["", " of a stack", *OF_ROWS])]
SCANS_OF_MEMBERS = [f"scan{members}" for members in [" of a stack", *OF_ROWS]]
ONE_MEMBER = [f"member{members}" for members in [" of a stack", *OF_ROWS]]
MINIMIZED = {"minimize": "own", "minimize a row": "param"}  # The weight that each trains.
FORWARD = ["jvp", "jacfwd"]
DERIVATIVES = [*FORWARD, "grad", "jax.grad", "microbatch", "vjp", "jacrev", "hessian"]
# Differences of differences are rough, so within one derivative only the value of another is used.
UNUSED = [f"{kind} unused" for kind in DERIVATIVES]
WATCHERS = ["capture", "patch", "grad captured"]
INDICES = {
    "all": ...,
    "last": -1,
    "entry": (1, 0),
    "slice": slice(1, None),
    "reversed": slice(None, None, -2),
    "mask": np.array([True, False, True]),
    "positions": np.array([2, 0]),
    "repeated": np.array([1, 1]),  # Not for `set`, which may keep either value.
    "columns": (slice(None), np.array([1])),
    "pairs": (np.array([0, 2]), np.array([1, -2])),
    "new axis": (None, ..., 1),
    "empty": slice(0, 0),
    "outside": np.array([5]),
    "computed": np.array(0),  # Stands for a row that depends on the vector.
}
# What chooses rows of the stack, and then an index into the cell there.
ROW_INDICES = {
    "member": (-2, ...),
    "entry of a member": (2, 1),
    "column of a run": (slice(None, 0, -1), (..., 0)),
    "listed members": ([2, 0], ...),
    "repeated members": ([1, 1], ...),
    "computed member": (np.array(0), ...),
    "positions of a computed member": (np.array(0), np.array([1])),
    "one of computed members": (np.array([0, 2]), 0),
}
THRESHOLD = 0.123
RATE = 0.25  # Of gradient descent.
LEAST_LOGGED = -0.5  # A mask hides smaller entries from a metric.
DIRECTION = np.array([0.5, -1.0, 0.25])  # The tangent or cotangent.
ROWS = np.array([1, 0.5, -1, 0.8])  # Each member of a map, or row of a batch, scales the vector.
# Rows, and the size of a microbatch. The last is the whole batch.
BATCHES = [(ROWS[:2], 1), (ROWS[:3], 2), (ROWS, 2), (ROWS[:1], None)]
# The outermost gradients, with respect to cells, by their place in `BATCHES`.
BATCH_OF = {"microbatch": 1, "grad": 3}


@functools.cache
def ramp(shape):
    """Weights that differ for each entry, so that no mix-up of entries goes unseen."""
    return 1 / (2 + np.arange(np.prod(shape, dtype=int)).reshape(shape))


def scrambled(key, salt):
    """A toy hash on 32 bits, in place of a generator that is slow to compile."""
    return (key ^ (key >> 15) ^ salt) * 1664525 + 1013904223


def next_key(key, salt):
    return scrambled(key, salt) % 2**32


class World:
    """The cells' values. Where a tape is `replayed`, choices and stopped gradients repeat it."""

    def __init__(self):
        names = [*SHARED, *itertools.product(range(DEPTH), range(MEMBERS))]
        self.cells = {name: np.sin(i + ramp(SHAPE)) for i, name in enumerate(names)}
        self.key, self.own, self.stacks_open = 1, "cell", 0
        self.tape, self.replayed = [], None
        self.views, self.replicas = (), 1
        self.log = collections.defaultdict(list)  # The entries of each metric. Forks share it.
        self.watchers = ()  # The outermost comes first.
        self.places = ()  # For each statement and loop around here: what it is, and its number.
        self.earlier = self.fork()

    def fork(self):
        twin = copy.copy(self)
        twin.cells = {name: value.copy() for name, value in self.cells.items()}
        return twin

    def aside(self):
        """A fork that leaves no trace, not even in the metrics."""
        twin = self.fork()
        twin.log = collections.defaultdict(list)
        return twin

    @contextlib.contextmanager
    def setting(self, **values):
        outer = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        yield
        vars(self).update(outer)

    def at(self, what, number):
        """`what` is "line", "lmap" or "loop", or over a stack, how many are open inside it."""
        return self.setting(places=(*self.places, (what, number)))

    def as_member(self, number, body, x):
        with self.setting(own=(self.stacks_open, number), stacks_open=self.stacks_open + 1):
            return run(body, self, x)

    def resolved(self, name):
        return self.own if name == "own" else name

    def metrics(self):
        return {name: getattr(np, name[-1])(found) for name, found in self.log.items() if found}

    def constant(self, value):
        self.tape.append(value if self.replayed is None else self.replayed[len(self.tape)])
        return self.tape[-1]


def run(program, world, x):
    for number, (kind, *details) in enumerate(program):
        is_new = is_block((kind, *details)) and looks_back(details[-1])
        with (
            world.setting(earlier=world.fork() if is_new else world.earlier),
            world.at("line", number),
        ):
            x = STATEMENTS[kind](kind, world, x, *details)
    return x


def looks_back(body):
    """Whether a `pure` in this body takes the values from before the block that holds it."""
    return any(statement[:2] == ("pure", 1) for statement in body)


def finite_differences(f, x, step=1e-5):
    steps = step * np.eye(len(x))
    return np.array([(f(x + e) - f(x - e)) / (2 * step) for e in steps])


def curvature(f, x, step=1e-4):
    """The Hessian times `DIRECTION`."""
    ahead, behind = (finite_differences(f, x + sign * step * DIRECTION, step) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


def recorded(program, world, x, name="param"):
    """Runs the program. Also returns it as a function of its input and of a cell's first value."""
    start, first = world.fork(), len(world.tape)

    def again(x, value=start.cells[name], last_watcher=None):
        twin = start.aside()
        twin.watchers = tuple(watcher._replace(seen={}) for watcher in twin.watchers)
        if last_watcher:
            twin.watchers = (*twin.watchers[:-1], last_watcher)
        twin.cells[name] = value.copy()
        twin.tape, twin.replayed = [], world.tape[first:]
        return run(program, twin, x)

    return run(program, world, x), again


def pieces(option):
    """The weight of each microbatch, and the mean of its rows. Piece i holds rows i, i + k, ..."""
    rows, size = BATCHES[option]
    count = math.ceil(len(rows) / size) if size else 1
    return [(len(rows[i::count]) / len(rows), rows[i::count].mean()) for i in range(count)]


def gradient(program, world, x, parts):
    """The result, and the gradient for the input and then for "param", over weighted parts."""

    def part(scale):
        point = np.append(x, world.cells["param"])
        y, again = recorded(program, world, scale * x)
        return y, finite_differences(
            lambda p: again(scale * p[:3], p[3:].reshape(SHAPE)) @ DIRECTION, point
        )

    return averaged(part, parts)


def averaged(part, parts):
    """The weighted means of the result and of the gradient that `part` gives for each scale."""
    weights = np.array([weight for weight, _ in parts])
    results, gradients = zip(*[part(scale) for _, scale in parts], strict=True)
    return weights @ results, weights @ gradients


@functools.cache
def transform_of(kind):
    """The first word of a block's kind names its transform."""
    return kind.split()[0]


def is_block(statement):
    return isinstance(statement[-1], list)


def statements_of(program):
    for statement in program:
        yield statement
        if is_block(statement):
            yield from statements_of(statement[-1])


def writes(program):
    """The (access, cell) pairs that change something, whether or not their branch is taken."""
    for statement in program:
        kind = statement[0]
        if kind == "draw":
            yield kind, "rng"
        elif kind in ("write NaN", *WRITES):
            yield kind, statement[1]
        elif is_block(statement) and kind != "pure":
            if kind in MINIMIZED:
                yield "set", MINIMIZED[kind]
            for access, name in writes(statement[-1]):
                yield access, "stack" if name == "own" and kind.endswith("stack") else name


def is_refused(program):
    """Whether the members of a map write to a shared cell in a way that nothing merges."""
    for kind, *details in statements_of(program):
        if kind in MERGING_MAPS:
            merged = ["rng", "mean", *["own"] * kind.endswith("stack")]
            if any(w[1] not in merged and w != ("add", "total") for w in writes(details[1])):
                return True
    return False


def indices_of(index_name, shift):
    """An index, and one into its result. A computed one moves by `shift`, or its first row does."""
    first, second = ROW_INDICES.get(index_name) or (INDICES[index_name], ...)
    return first + shift * (first == 0) if "computed" in index_name else first, second


def members_of(kind, shift):
    """The members that a block runs over. Only a `shard_map` needs them all."""
    if " rows " not in kind:
        return list(range(MEMBERS))
    second = shift if "computed" in kind else int("listed" not in kind)
    rows = [2, second, 1 - second]
    return rows if transform_of(kind) == "shard_map" else rows[:2]


def position_of(option, shift):
    """Which one member a block takes out of a stack."""
    return shift if option == 1 else -1 if option == 0 else 0


def is_narrow(views):
    """Whether a weight is read in float32. The last view that has a dtype decides."""
    return [kind for kind in views if kind != "stopped"][-1:] == ["narrowed"]


def loss_of(kind, option, body):
    """The program that is minimized, which must read the weight, and its place in `BATCHES`."""
    index = "all" if kind == "minimize" else "computed member" if option == 1 else "member"
    return [("get", MINIMIZED[kind], index), *body], 1 if option == 2 else 3


def _shift(world, x):
    return int(world.constant(x[0] > THRESHOLD))


def _access(kind, world, x, name, index_name):
    cell = world.cells[world.resolved(name)]
    # Outside, as in `jnp`, the read clamps and has no gradient, and a write does nothing.
    if index_name == "outside":
        old = world.constant(cell[-1:].copy())
    else:
        first, second = indices_of(index_name, _shift(world, x))
        index = tuple(axis[first][second] for axis in np.indices(SHAPE))
        old = np.array(cell[index])
    if kind in READS and world.resolved(name) not in ("cell", *STATES):
        views = (*world.views, kind) if kind in VIEWS else world.views
        if "stopped" in views:
            old = world.constant(old)
        if is_narrow(views):
            old = old + world.constant(old.astype(np.float32) - old)
    if kind in WRITES and index_name != "outside":
        value = np.cos(x[1]) * ramp(old.shape)
        value = world.constant(value) if name in STATES else value
        if kind == "add":
            np.add.at(cell, index, value)
        else:
            cell[index] = value
    seen = x + (old * ramp(old.shape)).sum()
    if kind in RULES:  # The value of the sine, with the derivatives of the cosine.
        return world.constant(np.sin(seen) - np.cos(seen)) + np.cos(seen)
    return np.sin(seen) if kind in ("get", "swap", *VIEWS) else x


def _write_nan(kind, world, x, name):
    world.cells[name][-1] = np.inf
    return x


def _draw(kind, world, x):
    world.key, fresh = next_key(world.key, 0), next_key(world.key, 1)
    return x + fresh / 2**32


def attended(x, xp=np):
    """Attention among 11 numbers. A budget cuts its scores into uneven pieces."""
    u = xp.concatenate([x, xp.sin(x), xp.cos(x), x[:2] / 2])
    weights = xp.exp(xp.sin(u[:, None] * u[None]))
    return x / 2 + ((weights * u[None]).sum(1) / weights.sum(1))[-3:] / 4


def _log(kind, world, x, reduction, whose):
    owner = world.own if whose == "own" and world.stacks_open else ()
    world.log[*owner, reduction] += [*x[x > LEAST_LOGGED]] * world.replicas
    return x


def _replicas(kind, world, x, option, body):
    with world.setting(replicas=MEMBERS):
        return run(body, world, x)


def _view(kind, world, x, option, body):
    with world.setting(views=(*world.views, kind.split()[1])):
        return run(body, world, x)


def _pure(kind, world, x, option, body):
    """Runs on the present values, on earlier ones or on scaled ones, and looks at the new ones."""
    twin = world.aside()
    if option == 1:
        twin.cells |= {name: world.earlier.cells[name].copy() for name in SHARED}
        twin.key = world.earlier.key
    if option == 2:
        twin.cells |= {name: np.cos(x[2]) * twin.cells[name] for name in ("param", "cell")}
    y = run(body, twin, x)
    return y + np.sin(
        (sum(twin.cells[name] for name in SHARED) * ramp(SHAPE)).sum() + twin.key / 2**32
    )


def _minimize(kind, world, x, option, body):
    name, (loss, batch) = world.resolved(MINIMIZED[kind]), loss_of(kind, option, body)
    rows = ... if kind == "minimize" else indices_of(loss[0][2], _shift(world, x))[0]
    trained = np.zeros(SHAPE, bool)
    trained[rows] = True

    def part(scale):
        weight = world.cells[name].copy()
        y, again = recorded(loss, world, scale * x, name)

        def loss_at(entries):
            weight[trained] = entries
            return again(scale * x, weight) @ DIRECTION

        # A derivative may be taken of this one, and a longer step leaves it less rounding error.
        return y, finite_differences(loss_at, weight[trained], step=1e-4)

    y, grads = averaged(part, pieces(batch))
    world.cells[name][trained] -= RATE * grads
    return y


def _one_member(kind, world, x, option, body):
    shift = _shift(world, x)
    return world.as_member(members_of(kind, shift)[position_of(option, shift)], body, x)


def _plain(kind, world, x, option, body):
    return run(body, world, x)


def _loop(kind, world, x, option, body):
    for i in range(1 + option):
        if kind == "while on a cell" and np.sin(7 * world.cells["state"].sum()) > 0.6:
            break
        with world.at("loop", i):
            x = run(body, world, x)
    return x


def _over_members(kind, world, x, option, body):
    for i, number in [*enumerate(members_of(kind, _shift(world, x)))][:: -1 if option == 1 else 1]:
        with world.at(world.stacks_open + 1, i):
            x = world.as_member(number, body, x)
    return x


def _cond(kind, world, x, option, body):
    return run(body, world, x) if world.constant(x[option] > THRESHOLD) else -x


def _atomic(kind, world, x, option, body):
    before = world.fork().cells
    x = run(body, world, x)
    finite = all(np.isfinite(world.cells[n][np.isfinite(old)]).all() for n, old in before.items())
    if not (world.constant(x[0] > THRESHOLD) if option == 1 else finite):
        world.cells = before | {"kept": world.cells["kept"]}
    return x


def _derivative(kind, world, x, option, body):
    y, again = recorded(body, world, x)
    if kind.endswith("unused"):
        return y
    if kind == "hessian":
        return y + 0.1 * curvature(lambda x: again(x) @ DIRECTION, x)
    jacobian = finite_differences(again, x).T
    return y + 0.1 * (jacobian @ DIRECTION if kind in FORWARD else DIRECTION @ jacobian)


def _microbatch(kind, world, x, option, body):
    if kind.endswith("unused"):
        return sum(weight * run(body, world, scale * x) for weight, scale in pieces(option))
    y, grads = gradient(body, world, x, pieces(option))
    return y + 0.1 * grads[:3]


def _map(kind, world, x, option, body):
    numbers = members_of(kind, _shift(world, x))
    weights = ramp((len(numbers),))

    def member(world, i):
        row = ROWS[i] * x
        loop = world.stacks_open + 1 if "stack" in kind else "loop"
        with world.at("lmap" if kind.startswith("lmap") else loop, i):
            if "stack" in kind:
                return world.as_member(numbers[i], body, row)
            return run(body, world, row)

    if kind.startswith("lmap"):
        return weights @ np.array([member(world, i) for i in range(len(numbers))])
    worlds = [world.fork() for _ in numbers]
    if ("draw", "rng") in writes(body):
        world.key, fresh = next_key(world.key, 0), next_key(world.key, 1)
        for i, own in enumerate(worlds):
            own.key = next_key(fresh, i + 2)
    results = [member(own, i) for i, own in enumerate(worlds)]
    world.cells["total"] += sum(own.cells["total"] - world.cells["total"] for own in worlds)
    world.cells["mean"] = np.mean([own.cells["mean"] for own in worlds], 0)
    for i, own in zip(numbers, worlds, strict=True) if "stack" in kind else ():
        world.cells[world.stacks_open, i] = own.cells[world.stacks_open, i]
    if "to a" in kind:
        return np.sum(results, 0) if "sum" in kind else np.mean(results, 0)
    return weights @ np.array(results)


class Watcher(NamedTuple):
    kind: str
    option: int  # With 0 it matches every mark, else those of member 1 and the shared one.
    stacks_open: int
    depth: int  # How many places lie outside it.
    seen: dict  # By path, by place in the source, and by the rows of the loops around that.
    nudges: Mapping = MappingProxyType({})  # What to add to a value, by those three.


def patched(option, x, param, xp=np):
    return xp.cos(x) + x / 2 + (param * ramp(SHAPE)).sum() * (option == 2)


def _mark(kind, world, x, whose):
    for watcher in reversed(world.watchers):
        is_own = whose == "own" and world.stacks_open > 0
        is_listed = is_own and world.stacks_open > watcher.stacks_open
        path = (
            f"stacks.{world.own[0]}.{world.own[1]}"
            if is_listed
            else "member"
            if is_own
            else "all.1"
        )
        if watcher.option and not path.endswith(".1"):
            continue
        # The loop over the mark's own stack is a part of its path.
        places = [
            p for p in world.places[watcher.depth :] if not is_own or p[0] != world.stacks_open
        ]
        site = tuple(place for place in places if place[0] in ("line", "lmap"))
        rows = tuple(number for what, number in places if what not in ("line", "lmap"))
        if watcher.kind == "patch":
            x = patched(watcher.option, x, world.cells["param"])
        else:
            watcher.seen.setdefault(f"{path}.mark", {}).setdefault(site, {})[rows] = x
            x = x + watcher.nudges.get((f"{path}.mark", site, rows), 0)
    return x


def folded(seen, xp=np):
    """A number that tells of each path, of their order, and of each value's place and axes."""
    total = 0
    for i, (path, calls) in enumerate(seen.items()):
        for j, value in enumerate(calls if isinstance(calls, list) else [calls]):
            weight = np.cos(i + 2 * j + value.ndim + zlib.crc32(path.encode()))
            total += weight * (value * ramp(value.shape)).sum()
    return xp.sin(total)


def _watch(kind, world, x, option, body):
    watcher = Watcher(kind, option, world.stacks_open, len(world.places), {})
    with world.setting(watchers=(*world.watchers, watcher)):
        y, again = recorded(body, world, x)

    def kept(where, value):
        def loss(nudge):
            nudged = watcher._replace(seen={}, nudges={where: nudge})
            return again(x, last_watcher=nudged) @ DIRECTION

        value = finite_differences(loss, np.zeros(3)) if kind == "grad captured" else value
        return np.sin(value).sum() if option == 2 else value

    def stacked(path, site, by_rows):
        values = np.array([kept((path, site, rows), by_rows[rows]) for rows in sorted(by_rows)])
        return values.reshape((*np.add(max(by_rows), 1).astype(int), *values.shape[1:]))

    seen = {p: [stacked(p, *call) for call in calls.items()] for p, calls in watcher.seen.items()}
    return y + folded(seen)


STATEMENTS = {
    **dict.fromkeys(WATCHERS, _watch),
    "mark": _mark,
    **dict.fromkeys([*READS, *WRITES], _access),
    **dict.fromkeys(WRAPPERS, _plain),
    **dict.fromkeys(["scan", "lax.scan", "lax.while", "while on a cell"], _loop),
    **dict.fromkeys([*DERIVATIVES, *UNUSED], _derivative),
    **dict.fromkeys(["microbatch", "microbatch unused"], _microbatch),
    **dict.fromkeys(MAPS, _map),
    **dict.fromkeys(SCANS_OF_MEMBERS, _over_members),
    **dict.fromkeys(ONE_MEMBER, _one_member),
    **dict.fromkeys(VIEW_BLOCKS, _view),
    **dict.fromkeys(MINIMIZED, _minimize),
    "shard_map of replicas": _replicas,
    "pure": _pure,
    "log": _log,
    "write NaN": _write_nan,
    "draw": _draw,
    "attend": lambda kind, world, x: attended(x),
    "lax.cond": _cond,
    "atomic": _atomic,
}
