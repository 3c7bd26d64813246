"""A view: a cell that reads and writes through another."""

import copy
from typing import Any

import jax

from cellax.core.cell import Cell
from cellax.core.types import Aval, Index


class View(Cell):
    """Has no value of its own, so a tree lists only its source. A subclass says what it shows.

    Its constructor takes the source and then the `_settings`.
    """

    def __init__(self, source: Cell, *settings: object) -> None:
        self._source, self._settings = source, settings

    def _shown(self, value: jax.Array) -> jax.Array:
        """What a read gives for this value of the source."""
        raise NotImplementedError

    def _over(self, source: Cell | jax.Array) -> Cell | jax.Array:
        """The same view of another cell or, in a snapshot, of an array."""
        if isinstance(source, Cell):
            return type(self)(source, *self._settings)
        return self._shown(source)

    def get(self, idx: Index = ...) -> jax.Array:
        return self._shown(self._source.get(idx))

    def set(self, value: object, idx: Index = ...) -> None:
        self._source.set(value, idx)

    def addupdate(self, value: object, idx: Index = ...) -> None:
        self._source.addupdate(value, idx)

    @property
    def _aval(self) -> Aval:  # type: ignore[override]
        return self._source._aval

    def _live_ref(self) -> jax.Ref:
        return self._source._live_ref()

    def _describe(self) -> str:
        return self._source._describe()

    def __reduce__(self) -> tuple[Any, ...]:
        # By way of a method of the source, so that the pickle names no private module.
        return self._source._view, (type(self).__name__, *self._settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> "View":
        return type(self)(copy.deepcopy(self._source, memo), *self._settings)

    def __copy__(self) -> "View":
        return type(self)(self._source, *self._settings)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Cell._view_classes[cls.__name__] = cls
