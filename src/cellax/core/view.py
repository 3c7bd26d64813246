"""A view: a cell that reads and writes through another."""

import copy
import functools
from typing import Any, ClassVar, Self, cast

import jax

from cellax.base.types import Aval, Index
from cellax.core.cell import Cell
from cellax.core.refs import Use


class View(Cell):
    """Has no value of its own, and is of its source's kind. A subclass defines the reads."""

    _family: ClassVar[type["View"]]  # Such as `Rows`, for the class `RowsParam`.
    _kind_class: ClassVar[type[Cell]]  # Such as `Param`.
    # Whether it covers only a part of its source. If not, a tree lists the source in its place.
    _is_part = False

    def __new__(cls, source: Cell, *settings: object) -> Self:
        kind: Any = source._kind_class if isinstance(source, View) else type(source)
        return object.__new__(_of_kind(cast(Any, cls), kind))

    def __init__(self, source: Cell, *settings: Any) -> None:
        self._source, self._settings = source, settings

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_family" not in vars(cls):
            Cell._view_classes[cls.__name__] = cls

    def _from_source(self, value: jax.Array) -> jax.Array:
        """What a read gives for this value of the source."""
        raise NotImplementedError

    def _into_source(self, whole: jax.Array, part: jax.Array, use: Use) -> jax.Array:
        """For a view of a part: the source's value with this `part`, after this `use` of it."""
        raise NotImplementedError

    def _over(self, source: Cell | jax.Array) -> Cell | jax.Array:
        """The same view of another cell or, in a snapshot, of an array."""
        if isinstance(source, Cell):
            return self._family(source, *self._settings)
        return self._from_source(source)

    def get(self, idx: Index = ...) -> jax.Array:
        return self._from_source(self._source.get(idx))

    def set(self, value: object, idx: Index = ...) -> None:
        self._source.set(value, idx)

    def addupdate(self, value: object, idx: Index = ...) -> None:
        self._source.addupdate(value, idx)

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return self._source.sharding

    @property
    def _aval(self) -> Aval:  # type: ignore[override]
        return self._source._aval

    def _live_ref(self) -> jax.Ref:
        return self._source._live_ref()

    def _describe(self) -> str:
        return self._source._describe()

    def _conform(self, value: object) -> jax.Array:
        return self._source._conform(value)

    def __getattr__(self, name: str) -> Any:
        """The attributes that a user's kind of cell adds."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # By way of a method of the source, so that the pickle names no private module.
        return self._source._view, (self._family.__name__, *self._settings)

    def __copy__(self) -> "View":
        return self._family(self._source, *self._settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "View":
        return self._family(copy.deepcopy(self._source, memo), *self._settings)


@functools.cache
def _of_kind(family: type, kind: type) -> Any:
    members = {"_family": family, "_kind_class": kind, "__module__": family.__module__}
    return type(f"{family.__name__}{kind.__name__}", (family, kind), members)
