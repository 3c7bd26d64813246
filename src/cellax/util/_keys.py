"""Cache keys that tell apart values which compare equal but trace differently."""

import dataclasses
import types
from typing import Any

import numpy as np

from cellax.core.opaque import Opaque


def typed_key(value: Any, by_identity: list[Any]) -> Any:
    """A key that tells 1 from 1.0 and True at any depth. Adds what it keys by `id` to the list."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # Tells 0.0 from -0.0, and lets NaN equal itself.
    if isinstance(value, Opaque) or kind.__eq__ is object.__eq__:
        by_identity.append(value)
        return id(value)
    if isinstance(value, tuple):
        return kind, *(typed_key(item, by_identity) for item in value)
    if isinstance(value, frozenset):
        return kind, frozenset(typed_key(item, by_identity) for item in value)
    if isinstance(value, types.MethodType):
        by_identity.append(value.__self__)
        return kind, value.__func__, id(value.__self__)
    if dataclasses.is_dataclass(value) and kind.__hash__ is not None:
        fields = [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        count, keys = len(by_identity), tuple(typed_key(field, by_identity) for field in fields)
        # Its own `__eq__` may see more than the fields, but must not keep a model alive.
        return kind, keys, value if len(by_identity) == count else None
    hash(value)
    return kind, value
