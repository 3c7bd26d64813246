"""Refs that have no value yet, as `cx.lazy` makes them."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import jax

from cellax.base.types import DType, Shape
from cellax.private_jax import internals


class Origin(Protocol):
    """What knows the first values of some refs."""

    def fill(self, targets: list[jax.Ref]) -> None: ...

    def before_write(self, ref: jax.Ref, *, is_loading: bool) -> None: ...


class Pending(NamedTuple):
    """Lies in a ref in place of its buffer, and has that buffer's type."""

    shape: Shape
    dtype: DType
    sharding: jax.sharding.Sharding
    origin: Origin


# By the id of a ref, for as long as an origin has any ref left to fill.
origins: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()


def is_pending(ref: jax.Ref) -> bool:
    return type(ref) is internals.ConcreteRef and type(internals.held_array(ref)) is Pending


def before_use(targets: Iterable[jax.Ref]) -> None:
    """Gives each ref that has no value its first."""
    by_origin: dict[Origin, list[jax.Ref]] = {}
    for ref in filter(is_pending, targets):
        by_origin.setdefault(origins[id(ref)], []).append(ref)
    for origin, its_refs in by_origin.items():
        origin.fill(its_refs)


def before_write(targets: Iterable[jax.Ref], *, is_loading: bool = False) -> None:
    """Other refs may still need these values for their first."""
    for ref in targets if origins else ():
        if (origin := origins.get(id(ref))) is not None:
            origin.before_write(ref, is_loading=is_loading)
