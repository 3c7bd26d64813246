"""What a random program means: a NumPy interpreter that shares no code with cellax.

A program is a list of statements, each of which takes a vector of 3 to another. Only the keys
come from JAX.
"""

import copy

import jax
import numpy as np

FIRST = {"param": 0.3, "cell": -0.2, "state": 0.5, "kept": 0.1, "total": 0.0, "mean": 0.2}
STOPS_GRADIENT = {"state", "kept", "total", "mean"}
ALIASES = {"tied": "cell"}
INDICES = {
    "all": ...,
    "last": -1,
    "reversed": slice(None, None, -2),
    "mask": np.array([True, False, True]),
    "positions": np.array([2, 0]),
    "new axis": None,
    "outside": np.array([5]),
}


class Refused(Exception):
    """The contract says that this program raises."""


class World:
    """The cells' values. With a `tape` to replay, writes that stop the gradient repeat it."""

    def __init__(self, tape=None):
        self.cells = {name: value + np.arange(3) / 10 for name, value in FIRST.items()}
        self.key = jax.random.key(0)
        self.tape, self.replayed = [], tape

    def fork(self):
        twin = copy.copy(self)
        twin.cells = copy.deepcopy(self.cells)
        return twin

    def write(self, name, index, value, adds):
        if name in STOPS_GRADIENT:
            value = self.constant(value)
        if index != "outside":
            old = self.cells[name][INDICES[index]]
            self.cells[name][INDICES[index]] = old + value if adds else value

    def read(self, name, index):
        if index == "outside":  # As in `jnp`, the read clamps and has no gradient.
            return self.constant(self.cells[name][-1])
        return self.cells[name][INDICES[index]].sum()

    def constant(self, value):
        self.tape.append(value if self.replayed is None else self.replayed[len(self.tape)])
        return self.tape[-1]


def effects(program):
    """The (operation, cell) pairs in a program, whether or not their branch is taken."""
    for kind, *details in program:
        if isinstance(details[-1] if details else None, list):
            yield from effects(details[-1])
        elif kind != "get":
            yield kind, ALIASES.get(details[0], details[0]) if details else "rng"


def check_maps(program):
    for kind, *details in program:
        if details and isinstance(details[-1], list):
            check_maps(details[-1])
            for operation, name in effects(details[-1]) if kind in ("vmap", "smap") else ():
                if name not in ("rng", "mean") and (operation, name) != ("add", "total"):
                    raise Refused


def run(program, world, x):
    for kind, *details in program:
        x = STATEMENTS.get(kind, _plain)(kind, world, x, *details)
    return x


def _access(kind, world, x, name, index):
    name = ALIASES.get(name, name)
    old = world.read(name, index)
    if kind != "get":
        world.write(name, index, np.cos(x).mean(), kind == "add")
    return np.sin(x + old) if kind in ("get", "swap") else x


def _spoil(kind, world, x, name):
    world.write(name, "last", np.inf, False)
    return x


def _draw(kind, world, x):
    world.key, key = jax.random.split(world.key)
    return x + np.asarray(jax.random.uniform(key, (3,)))


def _plain(kind, world, x, option, body):
    return run(body, world, x)


def _loop(kind, world, x, option, body):
    for _ in range(1 + option):
        x = run(body, world, x)
    return x


def _cond(kind, world, x, option, body):
    return run(body, world, x) if x[option % 3] > 0.123 else -x


def _atomic(kind, world, x, option, body):
    before = world.fork().cells
    x = run(body, world, x)
    finite = all(np.isfinite(world.cells[n][np.isfinite(old)]).all() for n, old in before.items())
    if not (x[0] > 0.123 if option % 2 else finite):
        world.cells = before | {"kept": world.cells["kept"]}
    return x


def _grad(kind, world, x, option, body):
    start, first = world.fork(), len(world.tape)
    y = run(body, world, x)
    if kind == "aux":
        return y

    def value(x):
        again = start.fork()
        again.tape, again.replayed = [], world.tape[first:]
        return run(body, again, x).sum()

    return y + 0.1 * slopes(value, x)


def _map(kind, world, x, option, body):
    rows = [x, 0.5 * x, -x]
    if kind == "lmap":
        return np.mean([run(body, world, row) for row in rows], 0)
    members, written = [world.fork() for _ in rows], {name for _, name in effects(body)}
    if "rng" in written:
        world.key, fresh = jax.random.split(world.key)
        for i, member in enumerate(members):
            member.key = jax.random.fold_in(fresh, i)
    results = [run(body, member, row) for member, row in zip(members, rows, strict=True)]
    world.cells["total"] += sum(m.cells["total"] - world.cells["total"] for m in members)
    world.cells["mean"] = np.mean([member.cells["mean"] for member in members], 0)
    return np.mean(results, 0)


def slopes(f, x, step=1e-5):
    return np.array([(f(x + step * e) - f(x - step * e)) / (2 * step) for e in np.eye(len(x))])


STATEMENTS = {
    **dict.fromkeys(["get", "set", "add", "swap"], _access),
    **dict.fromkeys(["scan", "lax.scan", "while"], _loop),
    **dict.fromkeys(["vmap", "smap", "lmap"], _map),
    **dict.fromkeys(["grad", "aux"], _grad),
    "spoil": _spoil,
    "draw": _draw,
    "cond": _cond,
    "atomic": _atomic,
}
