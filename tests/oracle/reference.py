"""What a random program means: a NumPy interpreter that imports neither cellax nor JAX.

A program is a list of statements, each of which takes a vector of 3 to another. A statement is
`("draw",)`, `("write NaN", cell)`, `(access, cell, index)` or `(block, option, program)`.

The cell "own" belongs to the innermost member of a stack. Outside any, it is tied to "cell".
The shared cells are those of one more stack, so an index may also choose rows of that.
"""

import copy
import functools
import itertools
import math

import numpy as np

SHAPE, MEMBERS, DEPTH = (3, 2), 3, 4
STATES = ["state", "kept", "total", "mean"]
SHARED = ["param", "cell", *STATES]
RULES = ["custom_jvp", "custom_vjp"]  # A read, whose value goes to a function with such a rule.
VIEWS = ["stopped", "narrowed"]  # A read through a view, which changes only that of "param".
READS, WRITES = ["get", *RULES, *VIEWS], ["set", "add", "swap"]
WRAPPERS = ["jit", "jax.jit", "checkpoint", "jax.checkpoint"]
OF_ROWS = [" of rows of a stack", " of computed rows of a stack"]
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
FORWARD = ["jvp", "jacfwd"]
DERIVATIVES = [*FORWARD, "grad", "jax.grad", "microbatch", "vjp", "jacrev", "hessian"]
# Differences of differences are rough, so within one derivative only the value of another is used.
UNUSED = [f"{kind} unused" for kind in DERIVATIVES]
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
    "repeated members": ([1, 1], ...),
    "computed member": (np.array(0), ...),
    "positions of a computed member": (np.array(0), np.array([1])),
    "one of computed members": (np.array([0, 2]), 0),
}
THRESHOLD = 0.123
DIRECTION = np.array([0.5, -1.0, 0.25])  # The tangent or cotangent.
ROWS = np.array([1, 0.5, -1, 0.8])  # Each member of a map, or row of a batch, scales the vector.
# Rows, and the size of a microbatch. The last is the whole batch.
BATCHES = [(ROWS[:2], 1), (ROWS[:3], 2), (ROWS, 2), (ROWS[:1], None)]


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

    def fork(self):
        twin = copy.copy(self)
        twin.cells = {name: value.copy() for name, value in self.cells.items()}
        return twin

    def as_member(self, number, body, x):
        outer, self.own = self.own, (self.stacks_open, number)
        self.stacks_open += 1
        x = run(body, self, x)
        self.own, self.stacks_open = outer, self.stacks_open - 1
        return x

    def constant(self, value):
        self.tape.append(value if self.replayed is None else self.replayed[len(self.tape)])
        return self.tape[-1]


def run(program, world, x):
    for kind, *details in program:
        x = STATEMENTS[kind](kind, world, x, *details)
    return x


def finite_differences(f, x, step=1e-5):
    steps = step * np.eye(len(x))
    return np.array([(f(x + e) - f(x - e)) / (2 * step) for e in steps])


def curvature(f, x, step=1e-4):
    """The Hessian times `DIRECTION`."""
    ahead, behind = (finite_differences(f, x + sign * step * DIRECTION, step) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


def recorded(program, world, x):
    """Runs the program. Also returns it as a function of its input and of the first "param"."""
    start, first = world.fork(), len(world.tape)

    def again(x, param=start.cells["param"]):
        twin = start.fork()
        twin.cells["param"] = param.copy()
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

    weights = np.array([weight for weight, _ in parts])
    results, gradients = zip(*[part(scale) for _, scale in parts], strict=True)
    return weights @ results, weights @ gradients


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
        elif is_block(statement):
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
    rows = [2, shift, 1 - shift] if "computed" in kind else [2, 1, 0]
    return rows if transform_of(kind) == "shard_map" else rows[:2]


def _shift(world, x):
    return int(world.constant(x[0] > THRESHOLD))


def _access(kind, world, x, name, index_name):
    cell = world.cells[world.own if name == "own" else name]
    # Outside, as in `jnp`, the read clamps and has no gradient, and a write does nothing.
    if index_name == "outside":
        old = world.constant(cell[-1:].copy())
    else:
        first, second = indices_of(index_name, _shift(world, x))
        index = tuple(axis[first][second] for axis in np.indices(SHAPE))
        old = np.array(cell[index])
    if kind == "stopped" and name == "param":
        old = world.constant(old)
    if kind == "narrowed" and name == "param":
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


def _plain(kind, world, x, option, body):
    return run(body, world, x)


def _loop(kind, world, x, option, body):
    for _ in range(1 + option):
        if kind == "while on a cell" and np.sin(7 * world.cells["state"].sum()) > 0.6:
            break
        x = run(body, world, x)
    return x


def _over_members(kind, world, x, option, body):
    for number in members_of(kind, _shift(world, x))[:: -1 if option == 1 else 1]:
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
        return world.as_member(numbers[i], body, row) if "stack" in kind else run(body, world, row)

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


STATEMENTS = {
    **dict.fromkeys([*READS, *WRITES], _access),
    **dict.fromkeys([*WRAPPERS, "shard_map of replicas"], _plain),
    **dict.fromkeys(["scan", "lax.scan", "lax.while", "while on a cell"], _loop),
    **dict.fromkeys([*DERIVATIVES, *UNUSED], _derivative),
    **dict.fromkeys(["microbatch", "microbatch unused"], _microbatch),
    **dict.fromkeys(MAPS, _map),
    **dict.fromkeys(SCANS_OF_MEMBERS, _over_members),
    "write NaN": _write_nan,
    "draw": _draw,
    "lax.cond": _cond,
    "atomic": _atomic,
}
