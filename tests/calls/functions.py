"""The functions that are called. They run on cells, and on the reference's boxes, alike."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import with_layout_constraint

from calls.arguments import COLUMN_MAJOR, SHAPE, sharding_of

TABLE = np.arange(12, dtype="float32").reshape(SHAPE)


def _at(place, x):
    return sharding_of(place, jnp.ndim(x))


def _watched(x, _):
    jax.debug.callback(lambda _: None, x)
    return x


def _to_pinned_host(x, place):
    return jax.device_put(x, _at(place, x).with_memory_kind("pinned_host"))


# What happens to the argument first, and to the result last.
PLACED_STAGES = {
    "constraint": lambda x, place: jax.lax.with_sharding_constraint(x, _at(place, x)),
    "device_put": lambda x, place: jax.device_put(x, _at(place, x)),
    "inner jit": lambda x, place: jax.jit(jnp.negative, out_shardings=_at(place, x))(x),
    "to pinned host": _to_pinned_host,
}
STAGES = {
    **PLACED_STAGES,
    "nothing": lambda x, _: x,
    "to host space": lambda x, _: jax.device_put(x, jax.memory.Space.Host),
    "to device space": lambda x, _: jax.device_put(x, jax.memory.Space.Device),
    "reciprocal": lambda x, _: 1 / x,
    "NumPy table": lambda x, _: x + TABLE,
    "callback": _watched,
}
if jax.__version_info__ >= (0, 11):  # Before, `jax.jit` mislabels the layouts of other results.
    STAGES["column-major"] = lambda x, _: with_layout_constraint(x, COLUMN_MAJOR)


class Body(NamedTuple):
    """`run(model, x)` gives the result, and the new values of cells by name."""

    run: object
    cells: tuple[str, ...] = ()  # All that it reads or writes.


def _accumulate(model, x):
    new = model.w[...] / 2 + x
    return new, {"w": new, "count": model.count[...] + 1}


BODIES = {
    "identity": Body(lambda m, x: (x, {})),
    "double": Body(lambda m, x: (2 * x, {})),
    "read": Body(lambda m, x: (m.w[...] * x, {}), ("w",)),
    "return the cell": Body(lambda m, x: (m.w[...], {}), ("w",)),
    "matmul": Body(lambda m, x: (m.w[...] @ (m.w[...].T / 7) @ x, {}), ("w",)),
    "count": Body(lambda m, x: (x, {"count": m.count[...] + 1}), ("count",)),
    "overwrite": Body(lambda m, x: (x, {"w": x}), ("w",)),
    "swap": Body(lambda m, x: (m.w[...], {"w": x}), ("w",)),
    "accumulate": Body(_accumulate, ("w", "count")),
    "draw": Body(lambda m, x: (x, {"key": jax.random.fold_in(m.key[...], 1)}), ("key",)),
}


class Function(NamedTuple):
    first: str
    body: str
    last: str
    place: str

    def __str__(self):
        return f"{self.first}, {self.body}, {self.last} ({self.place})"

    def names_its_place(self):
        return self.first in PLACED_STAGES or self.last in PLACED_STAGES

    def __call__(self, model, x):
        result, writes = BODIES[self.body].run(model, STAGES[self.first](x, self.place))
        result = STAGES[self.last](result, self.place)
        for name, value in writes.items():
            getattr(model, name)[...] = value
        return result


def random_stage(rng):
    return rng.choice(rng.choice([["nothing"], ["nothing"], list(PLACED_STAGES), list(STAGES)]))


def random_function(rng, home):
    body = rng.choice(["identity", "double"] if rng.random() < 0.2 else list(BODIES))
    return Function(random_stage(rng), body, random_stage(rng), home)
