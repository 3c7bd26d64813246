"""Checks of the options of transforms."""

import numbers
import operator
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from cellax.arguments.checks import check_callback, check_integers, is_iterable
from cellax.base.messages import is_index, refuse, shown
from cellax.base.numerics import is_array
from cellax.base.types import Policy, PyTree
from cellax.base.warning import warn
from cellax.core.opaque import hides_arrays

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(\w*)\s*")
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_POLICY_MAKERS = [
    maker
    for name, maker in vars(jax.checkpoint_policies).items()
    if name.startswith(("save_", "offload_"))
]


def checked_policy(policy: Policy | None) -> Policy | None:
    """A wrong policy raises only when a gradient calls it, since a forward pass never does."""
    if not policy or (callable(policy) and policy not in _POLICY_MAKERS):
        return policy
    wanted = "one of jax.checkpoint_policies, such as dots_saveable or save_only_these_names('h')"
    return lambda *_, **__: refuse("policy", policy, wanted)


def checked_argnums(value: Any, wanted: str) -> int | tuple[int, ...]:
    """One integer of any type as an int, and any sequence or array of them as a tuple."""
    if is_index(value):
        return operator.index(value)
    value = tuple(value) if isinstance(value, Iterator) else value
    check_integers("argnums", value, wanted)
    return tuple(map(operator.index, value))


def checked_static(name: str, value: Any, single: type, wanted: str) -> tuple[Any, ...]:
    """The positions or names of the static arguments. `single` is the type of one."""
    if isinstance(value, single):
        return (value,)
    if is_iterable(value):
        if single is int and is_array(value):
            check_integers(name, value, wanted)
        return tuple(operator.index(x) if is_index(x) else x for x in value)
    if value:
        refuse(name, value, wanted)
    if value is not False and value is not None:
        warn(f"{name} takes {wanted}, not {shown(value)}, which makes no argument static.")
    return ()


def check_length(name: str, length: Any) -> None:
    if length is None or jax.export.is_symbolic_dim(length):
        return
    is_digits = isinstance(length, str) and length.isdigit()
    if not (is_digits or isinstance(length, numbers.Real)):
        refuse(name, length, "None or a Python integer")
    if is_digits or length < 0 or length % 1:
        warn(f"{name} takes a whole number from 0 up, not {shown(length)}.")


def check_unroll(unroll: Any, kind: Any = numbers.Integral) -> None:
    wanted = "True, False or an integer from 0 up"
    if not isinstance(unroll, kind | np.bool_) or unroll % 1:
        refuse("unroll", unroll, wanted)
    if unroll < 0:
        raise ValueError(f"unroll must be {wanted}, not {unroll}.")


def check_specs(name: str, specs: PyTree) -> None:
    for spec in jax.tree.leaves(specs, hides_arrays):
        if isinstance(spec, int) and spec == 0:
            warn(f"{name} takes PartitionSpecs, such as jax.P('x'). 0 counts as jax.P(), no split.")
        elif not isinstance(spec, jax.P):
            refuse(name, spec, "a PartitionSpec such as jax.P('x'), None, or a tree of those")


def check_axes(axes: PyTree, name: str) -> None:
    for axis in jax.tree.leaves(axes):
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(
                f"{name} must be an integer, None, or a tree of those, but it holds {axis!r}."
            )


def check_remat(remat: int, policy: Policy | None, memory: int | str | None) -> int | None:
    """Returns the budget in bytes, if there is one."""
    if not isinstance(remat, numbers.Integral) or remat < 0:
        raise ValueError(f"remat must be a number of levels, 0 or more, not {remat!r}.")
    if memory is not None and remat:
        raise ValueError("memory picks the remat level, so give memory or remat, not both.")
    if policy is not None and not remat and memory is None:
        raise ValueError("A policy says what a checkpoint may keep, so it needs remat or memory.")
    return None if memory is None else parse_size(memory)


def parse_size(size: object) -> int:
    """Bytes, from a number or a string such as "2GiB" or "500 MB"."""
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match and match[2].lower() in _UNITS:
        return int(float(match[1]) * _UNITS[match[2].lower()])
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < 2**80:
        return int(float(size))
    raise ValueError(
        f"Cannot read memory={size!r}. Give a number of bytes that is not negative, or a string "
        "such as '2GiB' or '500 MB', in B, kB, MB, GB, TB, KiB, MiB, GiB or TiB."
    )


def check_rules(rule: object, slots: object) -> None:
    check_callback("rule", rule, "path, cell", "PartitionSpec or Sharding")
    if slots is not None:
        check_callback("slots", slots, "path, cell", "PartitionSpec, Sharding or None")
