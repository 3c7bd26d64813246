"""The file format: safetensors, with a version and the dtypes that it lacks in the metadata."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.types import DType

VERSION = 1
VERSION_KEY, DTYPES_KEY, METADATA_KEY = "cellax.format", "cellax.dtypes", "cellax.metadata"

_WRITTEN: dict[str, Any] = {
    code: jnp.dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "C64": "complex64",
    }.items()
}
_CODES = {dtype: code for code, dtype in _WRITTEN.items()}
# Not every reader of format 1 knows these codes, so we write their arrays as bytes with a note.
DTYPES: dict[str, Any] = _WRITTEN | {
    "F8_E8M0": jnp.dtype("float8_e8m0fnu"),
    "F8_E4M3FNUZ": jnp.dtype("float8_e4m3fnuz"),
    "F8_E5M2FNUZ": jnp.dtype("float8_e5m2fnuz"),
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_KEY = "key:"


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How one array is stored. A dtype that safetensors lacks is named in a `note`, and each entry
    is stored as bytes, or as a key's data, along an extra last axis."""

    code: str
    shape: tuple[int, ...]
    note: str | None = None

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: DType) -> "Encoding":
        if not numerics.is_key(dtype) and dtype in _CODES:
            return cls(_CODES[dtype], shape)
        code, last_axis, note = _raw_layout(dtype)
        return cls(code, (*shape, *last_axis), note)

    @property
    def nbytes(self) -> int:
        if self.code not in DTYPES:
            return math.prod(self.shape) * _PACKED_BITS.get(self.code, 0) // 8
        return math.prod(self.shape) * DTYPES[self.code].itemsize

    @property
    def problem(self) -> str | None:
        """Why the array cannot be read, if it cannot. Other arrays of its file still can."""
        if self.code in _PACKED_BITS:
            return (
                f"has the dtype {self.code}, packed into {_PACKED_BITS[self.code]} bits a value, "
                "which load does not unpack; convert it to 8 bits or more in the program that "
                "wrote it"
            )
        if self.code not in DTYPES:
            return f"has the unsupported dtype {self.code}; upgrade cellax, or convert it"
        if self.note is None:
            return None
        if (dtype := _dtype_named(self.note)) is None:
            return f"has the unknown dtype '{self.note}': the file is damaged, or needs a newer JAX"
        if (self.code, self.shape[-1:]) != _raw_layout(dtype)[:2]:
            return f"is damaged: {self.code}{list(self.shape)} cannot hold '{self.note}'"
        return None

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.note else self.shape

    @property
    def value_dtype(self) -> Any:
        dtype = _dtype_named(self.note) if self.note else None
        return DTYPES[self.code] if dtype is None else dtype

    def decode(self, stored: np.ndarray) -> Any:
        if self.note and self.note.startswith(_KEY):
            # An explicit transfer, which `jax.transfer_guard` allows.
            bits = jax.device_put(stored)
            return jax.random.wrap_key_data(bits, impl=self.note.removeprefix(_KEY))
        return stored.view(self.value_dtype)[..., 0] if self.note else stored


@functools.lru_cache(maxsize=64)
def _raw_layout(dtype: DType) -> tuple[str, tuple[int, ...], str]:
    """The code, the extra last axis and the note for a dtype that safetensors lacks."""
    if not numerics.is_key(dtype):
        return "U8", (dtype.itemsize,), dtype.name
    # JAX tells a key's implementation only of an array, so we trace one.
    bits = jax.eval_shape(
        lambda key: {_KEY + str(jax.random.key_impl(key)): jax.random.key_data(key)},
        jax.ShapeDtypeStruct((), dtype),
    )
    ((note, data),) = bits.items()
    return "U32", data.shape, note


@functools.lru_cache(maxsize=64)
def _dtype_named(note: str) -> DType | None:
    if note.startswith(_KEY):
        try:
            return jax.eval_shape(lambda: jax.random.key(0, impl=note.removeprefix(_KEY))).dtype
        except ValueError:
            return None
    # Not `np.dtype(note)`, which would also accept objects, records and swapped bytes.
    dtype = getattr(vars(jnp).get(note), "dtype", None)
    return dtype if isinstance(dtype, np.dtype) and dtype.name == note else None
