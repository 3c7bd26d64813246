"""Where arrays may lie, and the forms in which a call may get them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh

SHAPE = (4, 3)
COLUMN_MAJOR = Layout((1, 0))
# Neighbours differ little: most only in their devices, which a program's text does not name.
PLACES = [
    ["device 0", "device 3"],
    ["split over 0", "split over 3"],
    ["split over 0 1 2 3", "split over 4 5 6 7", "split over 3 2 1 0"],
    ["copied to 0 1 2 3", "copied to 4 5 6 7"],
    ["copied explicitly to 0", "split explicitly over 0"],
    ["copied explicitly to 0 1 2 3", "split explicitly over 0 1 2 3"],
]


def exists(name):
    """Whether this machine has each device whose number is in the name."""
    return all(int(word) < jax.device_count() for word in name.split() if word.isdigit())


ALL_PLACES = [place for group in PLACES for place in group if exists(place)]
DTYPES = ["float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]


@functools.cache
def sharding_of(place, ndim=2):
    words = place.split()
    devices = [jax.devices()[int(word)] for word in words if word.isdigit()]
    if words[0] == "device":
        return jax.device_put(0, devices[0]).sharding
    spec = jax.P("d") if words[0] == "split" and ndim else jax.P()
    axis_type = AxisType.Explicit if "explicitly" in words else AxisType.Auto
    return jax.NamedSharding(Mesh(np.array(devices), ("d",), (axis_type,)), spec)


class Argument(NamedTuple):
    form: str
    place: str
    dtype: str = "float32"
    flaw: float | None = None  # The first entry, which may trip a debugging flag.

    def __str__(self):
        flaw = "" if self.flaw is None else f" with a {self.flaw}"
        return f"{self.form} {self.dtype} ({self.place}){flaw}"

    def make(self, rng, last_result):
        """Quarters, so that sums and products are exact in most dtypes."""
        values = np.reshape([rng.randint(4, 20) / 4 for _ in range(np.prod(SHAPE))], SHAPE)
        if self.flaw is not None and "float" in self.dtype:
            values[0, 0] = self.flaw
        values = values.astype(jnp.dtype(self.dtype))
        if self.form == "fed back" and last_result is not None:
            return last_result
        return FORMS[self.form](values, sharding_of(self.place))


def _uncommitted(values, sharding):
    with jax.default_device(min(sharding.device_set, key=lambda device: device.id)):
        return jax.device_put(values)


def _column_major(values, sharding):
    return jax.device_put(jax.device_put(values, sharding), Format(COLUMN_MAJOR, sharding))


def _in_memory(kind):
    return lambda values, sharding: jax.device_put(values, sharding.with_memory_kind(kind))


def _weak(values, sharding):
    return jax.device_put(jnp.full(SHAPE, values[0, 0].item()), sharding)


def _wide(values, sharding):
    with jax.enable_x64(True):
        return jax.device_put(values.astype("float64"), sharding)


def _deleted(values, sharding):
    array = jax.device_put(values.copy(), sharding)
    array.delete()
    return array


# An argument that changes within this group keeps its type, so the call reuses a trace.
SAME_TYPE = {
    "committed": jax.device_put,
    "uncommitted": _uncommitted,
    "column-major": _column_major,
    "fed back": jax.device_put,
    "NumPy": lambda values, _: values,
}
FORMS = {
    **SAME_TYPE,
    "NumPy in Fortran order": lambda values, _: np.asfortranarray(values),
    "NumPy scalar": lambda values, _: values[0, 0],
    "Python scalar": lambda values, _: values[0, 0].item(),
    "weakly typed": _weak,
    "made under x64": _wide,
    "pinned host": _in_memory("pinned_host"),
    "unpinned host": _in_memory("unpinned_host"),
    "deleted": _deleted,
}


def random_argument(rng, home):
    """Most lie at `home`, with the cells, so that most calls succeed."""
    return Argument(
        rng.choice(list(SAME_TYPE if rng.random() < 0.6 else FORMS)),
        home if rng.random() < 0.85 else rng.choice(ALL_PLACES),
        "float32" if rng.random() < 0.85 else rng.choice(DTYPES),
        None if rng.random() < 0.85 else rng.choice([0.0, np.inf, np.nan]),
    )


def neighbour(rng, place):
    group = next(group for group in PLACES if place in group)
    return rng.choice([other for other in group if other != place and exists(other)] or [place])
