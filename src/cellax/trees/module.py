"""`Module`: a base class for objects that hold cells, frozen once built."""

import abc
import inspect
import types
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cellax.base.display import rendered
from cellax.base.numerics import is_array, type_text
from cellax.base.types import PyTree
from cellax.core.cell import Cell
from cellax.core.kinds import Param
from cellax.core.nodes import join
from cellax.core.opaque import Composite, attributes
from cellax.core.protocol import give_name
from cellax.core.reach import reachable_cells
from cellax.trees import paths
from cellax.trees.calls import annotating_calls, should_annotate
from cellax.trees.copying import refuse_originals
from cellax.trees.frozen import WHY_FROZEN, freeze
from cellax.trees.paths import cells
from cellax.trees.snapshot import Template, take_apart


class _Freezing(abc.ABCMeta):
    """Freezes after the outermost `__init__`, be it inherited or written by `dataclass`."""

    if not TYPE_CHECKING:  # Type checkers should see each class's own `__init__`.

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            module = super().__call__(*args, **kwargs)
            module.__setstate__(attributes(module))
            for name, value in module._cx_parts().items():
                _name_cells(value, join(cls.__name__, name))
            return module

        @property
        def __signature__(cls) -> inspect.Signature:
            signature = inspect.signature(cls.__init__)
            return signature.replace(parameters=list(signature.parameters.values())[1:])


class Module(Composite, metaclass=_Freezing):
    """An optional base class for objects that hold cells. It is frozen once `__init__` returns.

    >>> class Scale(cx.Module):
    ...     def __init__(self, features):
    ...         self.gain = cx.Param(jnp.ones(features))
    ...     def __call__(self, x):
    ...         return x * self.gain[...]
    >>> Scale(3)
    Scale(3 parameters)
      gain: Param float32[3]
    """

    __slots__ = ("_cx_frozen",)
    _cx_frozen: bool
    _cx_unannotated: ClassVar[tuple[str, ...]] = ()  # Methods whose work is not the module's own.
    _cx_phase: ClassVar[str] = "forward"  # What `explain` calls the work of its methods.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `dataclass` leaves alone what a class defines itself.
        if cls.__repr__ is Module.__repr__:
            cls.__repr__ = Module.__repr__  # type: ignore[method-assign]
        for name, value in list(vars(cls).items()):
            if should_annotate(name, value) and name not in cls._cx_unannotated:
                setattr(cls, name, annotating_calls(value))

    def __init__(self) -> None:
        pass  # Without this, `object` would accept any arguments, for we define `__new__`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner, owns = type(self).__name__, "_cx_snapshot" in state
        super().__setstate__({n: freeze(v, f"{owner}.{n}", owns=owns) for n, v in state.items()})
        object.__setattr__(self, "_cx_frozen", True)

    if not TYPE_CHECKING:  # Type checkers should still flag a misspelt attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            self._cx_refuse_if_frozen(name)
            if type(self)._cx_parts is Composite._cx_parts:  # Else not every attribute is a part.
                _name_cells(value, f"{type(self).__name__}.{name}")
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._cx_refuse_if_frozen(name)
        object.__delattr__(self, name)

    def _cx_refuse_if_frozen(self, name: str) -> None:
        if hasattr(self, "_cx_frozen"):
            is_cell = isinstance(attributes(self).get(name), Cell)
            remedy = f"To write to the cell: self.{name}[...] = value." if is_cell else WHY_FROZEN
            raise AttributeError(f"Cannot change {type(self).__name__}.{name}. {remedy}")

    def _cx_arrays(self) -> tuple[list[Any], Template] | None:
        return take_apart(self) if hasattr(self, "_cx_frozen") else None

    def _cx_is_live(self) -> bool:
        return any(reachable_cells(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        refuse_originals(twin, memo)
        # The copy of a `jax.jit` hides that it still calls the original function.
        wrappers = {name: x for name, x in attributes(self).items() if _is_foreign_wrapper(x)}
        refuse_originals(wrappers, memo)
        return twin

    def __treescope_repr__(self, path: str | None, renderer: Any) -> Any:
        parts = {name or "contents": part for name, part in self._cx_parts().items()}
        return rendered(type(self), parts, path, renderer)

    def __repr__(self) -> str:
        if (snapshot := self._cx_arrays()) is not None:
            ids = set(map(id, snapshot[0]))
            leaves = [(path, x) for path, x in paths.leaves(self) if id(x) in ids]
            lines = [f"  {path}: {type_text(x) if is_array(x) else repr(x)}" for path, x in leaves]
            return "\n".join([f"{type(self).__name__}(a snapshot)", *lines])
        own = cells(self)
        count = sum(cell.size for cell in own.values() if isinstance(cell, Param))
        lines = [f"  {path}: {type(c).__name__} {type_text(c)}" for path, c in own.items()]
        return "\n".join([f"{type(self).__name__}({count:,} parameters)", *lines])


def _name_cells(value: PyTree, name: str) -> None:
    """Names each cell after the first attribute that holds it, for errors to use."""
    seen: dict[int, object] = {}  # A cycle is for `freeze` and `cells` to report.

    def stops(_: str, node: object) -> bool:
        is_new = id(node) not in seen
        seen[id(node)] = node
        return isinstance(node, Composite | Cell) or not is_new

    for path, leaf in paths.leaves(value, stops):
        if isinstance(leaf, Cell):
            give_name(leaf, join(name, path))


def _is_foreign_wrapper(value: object) -> bool:
    return hasattr(value, "__wrapped__") and not isinstance(value, Composite | types.MethodType)
