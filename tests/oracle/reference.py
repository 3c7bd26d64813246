"""What a random program means: a NumPy interpreter that imports neither cellax nor JAX.

A program is a list of statements, each of which takes a vector of 3 to another. A statement is
`("draw",)`, `("spoil", cell)`, `(access, cell, index)` or `(block, option, program)`.

The cell "own" belongs to the innermost member of a stack. Outside any, it is tied to "cell".
"""

import copy
import itertools

import numpy as np

SHAPE, MEMBERS, DEPTH = (3, 2), 3, 4
STATES = ["state", "kept", "total", "mean"]
SHARED = ["param", "cell", *STATES]
ACCESSES = ["get", "set", "add", "swap"]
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
THRESHOLD = 0.123
DIRECTION = np.array([0.5, -1.0, 0.25])  # The tangent or cotangent.


def ramp(shape):
    """Weights that differ for each entry, so that no mix-up of entries goes unseen."""
    return 1 / (2 + np.arange(np.prod(shape, dtype=int)).reshape(shape))


def scrambled(key, salt):
    """A toy hash on 32 bits, in place of a generator that is slow to compile."""
    return (key ^ (key >> 15) ^ salt) * 1664525 + 1013904223


def next_key(key, salt):
    return scrambled(key, salt) % 2**32


class Refused(Exception):
    """The contract says that this program raises."""


class World:
    """The cells' values. With a `tape` to replay, choices and stopped gradients repeat it."""

    def __init__(self, tape=None):
        names = [*SHARED, *itertools.product(range(DEPTH), range(MEMBERS))]
        self.cells = {name: np.sin(i + ramp(SHAPE)) for i, name in enumerate(names)}
        self.key, self.own, self.stacks_open = 1, "cell", 0
        self.tape, self.replayed = [], tape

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


def slopes(f, x, step=1e-5):
    steps = step * np.eye(len(x))
    return np.array([(f(x + e) - f(x - e)) / (2 * step) for e in steps])


def curvature(f, x, step=1e-4):
    """The Hessian times `DIRECTION`."""
    ahead, behind = (slopes(f, x + sign * step * DIRECTION, step) for sign in (1, -1))
    return (ahead - behind) / (2 * step)


def writes(program):
    """The (access, cell) pairs that change something, whether or not their branch is taken."""
    for kind, *details in program:
        if kind == "draw":
            yield kind, "rng"
        elif kind in ("spoil", "set", "add", "swap"):
            yield kind, details[0]
        elif kind != "get":
            for access, name in writes(details[1]):
                yield access, "stack" if name == "own" and kind.endswith("stack") else name


def check_maps(program):
    for kind, *details in program:
        if kind not in ("draw", "spoil", *ACCESSES):
            check_maps(details[1])
        if kind.split()[0] in ("vmap", "smap"):
            merged = ["rng", "mean", *["own"] * kind.endswith("stack")]
            if any(w[1] not in merged and w != ("add", "total") for w in writes(details[1])):
                raise Refused


def _access(kind, world, x, name, index_name):
    cell = world.cells[world.own if name == "own" else name]
    index = (
        int(world.constant(x[0] > THRESHOLD)) if index_name == "computed" else INDICES[index_name]
    )
    # Outside, as in `jnp`, the read clamps and has no gradient, and a write does nothing.
    old = world.constant(cell[-1:].copy()) if index_name == "outside" else np.array(cell[index])
    if kind != "get" and index_name != "outside":
        value = np.cos(x[1]) * ramp(old.shape)
        value = world.constant(value) if name in STATES else value
        if kind == "add":
            np.add.at(cell, np.index_exp[index], value)
        else:
            cell[index] = value
    return np.sin(x + (old * ramp(old.shape)).sum()) if kind in ("get", "swap") else x


def _spoil(kind, world, x, name):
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
    for number in range(MEMBERS)[:: -1 if option == 1 else 1]:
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
    start, first = world.fork(), len(world.tape)
    y = run(body, world, x)
    if kind.endswith("unused"):
        return y

    def value(x):
        again = start.fork()
        again.tape, again.replayed = [], world.tape[first:]
        return run(body, again, x)

    if kind == "hessian":
        return y + 0.1 * curvature(lambda x: value(x) @ DIRECTION, x)
    jacobian = slopes(value, x).T
    return y + 0.1 * (jacobian @ DIRECTION if kind in FORWARD else DIRECTION @ jacobian)


def _map(kind, world, x, option, body):
    def member(world, number):
        row = [1, 0.5, -1][number] * x
        return world.as_member(number, body, row) if "stack" in kind else run(body, world, row)

    if kind.startswith("lmap"):
        return ramp((MEMBERS,)) @ np.array([member(world, i) for i in range(MEMBERS)])
    worlds = [world.fork() for _ in range(MEMBERS)]
    if ("draw", "rng") in writes(body):
        world.key, fresh = next_key(world.key, 0), next_key(world.key, 1)
        for i, own in enumerate(worlds):
            own.key = next_key(fresh, i + 2)
    results = [member(own, i) for i, own in enumerate(worlds)]
    world.cells["total"] += sum(own.cells["total"] - world.cells["total"] for own in worlds)
    world.cells["mean"] = np.mean([own.cells["mean"] for own in worlds], 0)
    for i, own in enumerate(worlds) if "stack" in kind else ():
        world.cells[world.stacks_open, i] = own.cells[world.stacks_open, i]
    return ramp((MEMBERS,)) @ np.array(results)


MAPS = ["vmap", "smap", "lmap", "vmap of a stack", "smap of a stack", "lmap of a stack", "jax.vmap"]
FORWARD = ["jvp", "jacfwd"]
DERIVATIVES = [*FORWARD, "grad", "jax.grad", "vjp", "jacrev", "hessian"]
# Differences of differences are rough, so within a derivative we keep only the value of another.
UNUSED = [f"{kind} unused" for kind in DERIVATIVES]
STATEMENTS = {
    **dict.fromkeys(ACCESSES, _access),
    **dict.fromkeys(["jit", "jax.jit", "checkpoint", "jax.checkpoint"], _plain),
    **dict.fromkeys(["scan", "lax.scan", "lax.while", "while on a cell"], _loop),
    **dict.fromkeys([*DERIVATIVES, *UNUSED], _derivative),
    **dict.fromkeys(MAPS, _map),
    "scan of a stack": _over_members,
    "spoil": _spoil,
    "draw": _draw,
    "lax.cond": _cond,
    "atomic": _atomic,
}
