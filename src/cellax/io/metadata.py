"""The user's metadata in a file: JSON text, which reads back equal to what was given."""

import contextlib
import json
import os
import reprlib
from typing import Any

import jax
import jax.numpy as jnp

from cellax.arguments.files import local_path
from cellax.base import numerics
from cellax.core.cell import Cell
from cellax.io.format import METADATA_KEY
from cellax.io.reading import damaged, open_files


def load_metadata(path: str | os.PathLike[str]) -> Any:
    """What `save` was given as `metadata`, or None. It reads no array.

    For the `index.json` of a set, it is that of the files that have any, which must agree.

    >>> cx.save("model.safetensors", cx.Param(1.0), metadata={"step": 300})
    >>> cx.load_metadata("model.safetensors")
    {'step': 300}
    """
    path = local_path(path, None, "load_metadata")
    with contextlib.ExitStack() as closing:
        files = open_files(path, closing)
    values = {}
    for file in files:
        if METADATA_KEY in file.metadata:
            try:
                value = json.loads(file.metadata[METADATA_KEY])
            except (ValueError, RecursionError) as error:
                raise damaged(file.path, METADATA_KEY, "JSON") from error
            # As text, in which NaN equals NaN.
            values[json.dumps(value, sort_keys=True)] = file.path, value
    if len(values) > 1:
        (first, _), (second, _), *_ = values.values()
        raise ValueError(
            f"{path} lists {first} and {second}, whose metadata differ. Give load_metadata one "
            "of those files."
        )
    return next((value for _, value in values.values()), None)


def metadata_text(metadata: object) -> str:
    try:
        return json.dumps(_plain(metadata, "metadata"))
    except RecursionError:
        raise ValueError(
            "metadata contains itself, or is nested too deeply for JSON. Give a flat copy."
        ) from None


def _plain(value: object, where: str) -> object:
    """`value` in JSON's types. Left to itself, `json` would silently change tuples and keys."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_plain(item, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(
                    f"{where} has the key {reprlib.repr(key)}, but JSON's keys are strings. Use "
                    "str(key), or a list of [key, value] lists."
                )
        return {key: _plain(item, f"{where}[{key!r}]") for key, item in value.items()}
    if numerics.is_array(value) and value.shape == () and _is_real(value):
        return jax.device_get(value).item()
    raise TypeError(
        f"{where} is {reprlib.repr(value)}, of type {type(value).__name__}, which JSON cannot "
        f"give back. {_remedy(value)}"
    )


def _is_real(value: jax.Array) -> bool:
    dtype = value.dtype
    if numerics.is_key(dtype) or dtype.itemsize > 8:
        return False
    return dtype.kind in "biu" or jnp.issubdtype(dtype, jnp.floating)


def _remedy(value: object) -> str:
    if isinstance(value, tuple | set | frozenset | range):
        return "Use list(...)."
    if isinstance(value, Cell):
        return "Use cell[...] for a scalar's value, or put the cell in the tree."
    if numerics.is_array(value):
        return "Use .tolist() for real numbers, or put it in the tree as a cx.State."
    return "Use dicts with string keys, lists, strings, numbers, booleans and None."
