"""Refs that have no value yet, as `cx.lazy` makes them."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import jax

from cellax.base.types import DType, Shape
from cellax.private_jax import internals


class LazyOrigin(Protocol):
    """Can compute the initial values of some refs."""

    def fill(self, targets: list[jax.Ref]) -> None: ...

    def before_write(self, ref: jax.Ref, *, is_loading: bool) -> None: ...


class Pending(NamedTuple):
    """What a ref holds until it gets its buffer. It has the type of that buffer."""

    shape: Shape
    dtype: DType
    sharding: jax.sharding.Sharding
    origin: LazyOrigin


# By the id of a ref, for as long as an origin has any ref left to fill.
origins: weakref.WeakValueDictionary[int, LazyOrigin] = weakref.WeakValueDictionary()


def is_pending(ref: jax.Ref) -> bool:
    return type(ref) is internals.ConcreteRef and type(internals.held_array(ref)) is Pending


def before_use(targets: Iterable[jax.Ref]) -> None:
    """Initialises each of these refs that has no value yet."""
    by_origin: dict[LazyOrigin, list[jax.Ref]] = {}
    for ref in filter(is_pending, targets):
        by_origin.setdefault(origins[id(ref)], []).append(ref)
    for origin, its_refs in by_origin.items():
        origin.fill(its_refs)


def before_write(targets: Iterable[jax.Ref], *, is_loading: bool = False) -> None:
    """Warns the origins, since other refs may still need the old values to be initialised."""
    for ref in targets if origins else ():
        if (origin := origins.get(id(ref))) is not None:
            origin.before_write(ref, is_loading=is_loading)
