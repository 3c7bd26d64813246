"""The file format: safetensors, with a version and the dtypes that it lacks in the metadata."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cellax.core import numerics
from cellax.private_jax import internals

VERSION = 1
VERSION_KEY, DTYPES_KEY = "cellax.format", "cellax.dtypes"

DTYPES: dict[str, Any] = {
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
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_KEY = "key:"


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How one array lies in a file. With a `note`, the last axis holds one entry's raw parts."""

    code: str
    shape: tuple[int, ...]
    note: str | None = None

    @classmethod
    def of(cls, value: jax.Array) -> "Encoding":
        if numerics.is_key(value.dtype):
            return cls(
                "U32", internals.buffer_of(value).shape, _KEY + str(jax.random.key_impl(value))
            )
        if value.dtype in _CODES:
            return cls(_CODES[value.dtype], value.shape)
        return cls("U8", (*value.shape, value.dtype.itemsize), value.dtype.name)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * DTYPES[self.code].itemsize

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.note else self.shape

    @property
    def value_dtype(self) -> Any:
        if self.note and self.note.startswith(_KEY):
            return jax.eval_shape(lambda: jax.random.key(0, impl=self._key_impl)).dtype
        return jnp.dtype(self.note) if self.note else DTYPES[self.code]

    @property
    def _key_impl(self) -> str:
        return str(self.note).removeprefix(_KEY)

    def decode(self, stored: np.ndarray) -> Any:
        if self.note and self.note.startswith(_KEY):
            return jax.random.wrap_key_data(jnp.asarray(stored), impl=self._key_impl)
        return stored.view(self.value_dtype)[..., 0] if self.note else stored
