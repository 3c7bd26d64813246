"""Cells: arrays that you can write to."""

import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from cellax.base import numerics
from cellax.base.display import rendered
from cellax.base.messages import check_unmasked
from cellax.base.numerics import loses_its_kind, type_text
from cellax.base.placement import WIDE, keeping, varying_type, without_axes
from cellax.base.types import Aval, DType, Index
from cellax.base.warning import PACKAGE_FOLDER
from cellax.core import indexing, pending, refs
from cellax.core.merges import MERGES, NO_MERGE, Merge
from cellax.core.opaque import Opaque, attributes
from cellax.core.scope import current, serials
from cellax.private_jax import internals

CUSTOM_RULE_REMEDY = (
    "JAX would drop the custom rule or misplace the access. Read the cell outside the function "
    "and pass its value in; write to it outside too. For a model in a solver, give the solver "
    "cx.read(model), taken inside the loss."
)

_NOT_COPIED = ("_ref", "_aval", "_serial", "_ended", "_placeholders", "_originals")


class Cell(Opaque):
    """An array of fixed shape and dtype that you can write to. Gradients flow through it.

    >>> c = cx.Cell(jnp.zeros(3))
    >>> c[1] = 2
    >>> c.addupdate(1)
    >>> print(c[...])
    [1. 3. 1.]
    """

    # Outside `core`, only `protocol` touches these; see its `Traits`. Pickles hold their names.
    _kind: str | None = None
    _merge: Merge = NO_MERGE
    _merges: ClassVar[Mapping[str | None, Merge]] = MERGES  # By name, as pickles hold them.
    _rollback = _saved = _checked = True
    _is_weight = False
    _name: str | None = None
    _member_depths: tuple[int, ...] = ()  # See `protocol.stack_depths`.
    _moved: tuple[tuple[str, tuple[int, ...]], ...] = ()  # Its depths in other stacks, by path.
    _originals: tuple["Cell", ...] = ()  # Of a stand-in: the cell that it is for, and that one's.
    _ref: jax.Ref | None
    _aval: Aval
    _ended: str  # Why `_ref` is None.
    _view_classes: ClassVar[dict[str, Callable[..., "Cell"]]] = {}

    def __init__(self, value: object) -> None:
        self._site = _caller()
        self._bind(refs.create(self._to_array(value, None), self._kind))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._aval.shape

    @property
    def dtype(self) -> DType:
        return self._aval.dtype

    @property
    def ndim(self) -> int:
        return self._aval.ndim

    @property
    def size(self) -> int:
        return self._aval.size

    @property
    def sharding(self) -> jax.sharding.Sharding:
        ref = self._live_ref()
        has_only_a_type = numerics.is_traced(ref) or current.varying
        return jax.typeof(ref).sharding if has_only_a_type else ref.sharding

    def get(self, idx: Index = ...) -> jax.Array:
        """The value at `idx`. Later writes do not change it."""
        ref = self._live_ref()
        if idx is ...:
            return refs.load(ref)
        indexing.check_bounds(idx, self.shape, ref)
        with self._named_in_errors("reading"):
            if not refs.is_direct(ref) or refs.is_on_host(ref):
                return refs.load(ref)[idx]
            with refs.locked([ref]), keeping(self.dtype):
                # Copy only the part: `jnp` may return the array itself for a trivial index.
                if any(isinstance(entry, jax.Array) for entry in jax.tree.leaves(idx)):
                    return refs.held(ref)[idx].copy()
                return refs.from_buffer(ref, lambda value: value[idx].copy())

    def set(self, value: object, idx: Index = ...) -> None:
        """Writes `value` at `idx`, broadcast and cast to the cell's dtype."""
        if idx is ...:
            refs.store(self._live_ref(), self._conform(value))
        else:
            self._update(value, idx, "set")

    def swap(self, value: object, idx: Index = ...) -> jax.Array:
        """Writes `value` at `idx` and returns what was there."""
        with refs.locked([self._live_ref()]):
            old = self.get(idx)
            self.set(value, idx)
        return old

    def addupdate(self, value: object, idx: Index = ...) -> None:
        """Adds `value` at `idx`. An index that repeats gets every one of its values."""
        self._update(self._conform(value) if idx is ... else value, idx, "add")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self._describe()} is a scalar, which has no len().")
        return self.shape[0]

    def __getitem__(self, idx: Index) -> jax.Array:
        return self.get(idx)

    def __setitem__(self, idx: Index, value: object) -> None:
        self.set(value, idx)

    def _update(self, value: object, idx: Index, method: str) -> None:
        ref = self._live_ref()
        indexing.check_bounds(idx, self.shape, ref)
        array = self._to_array(value, self.dtype)
        with self._named_in_errors("writing"), refs.locked([ref]), keeping(self.dtype):
            indexing.update(ref, idx, array, method)

    def _conform(self, value: object) -> jax.Array:
        array = self._broadcast(value)
        refs.check_sharding(self._live_ref(), array)
        return array

    def _broadcast(self, value: object) -> jax.Array:
        """`value` with the cell's shape and dtype."""
        array = self._to_array(value, self.dtype)
        if array.shape == self.shape:
            return array
        try:
            with keeping(self.dtype):
                return jnp.broadcast_to(array, self.shape)
        except ValueError:
            raise ValueError(
                f"Cannot write a value of shape {array.shape} to {self._describe()}, which has "
                f"shape {self.shape}. Write to a part with cell[index] = value, or make a new cell."
            ) from None

    def _to_array(self, value: Any, dtype: DType | None) -> jax.Array:
        """`value` as a strongly typed array that shares no memory with NumPy."""
        if isinstance(value, Cell):
            value._refuse(f"as the value of {self._describe()}")
        if dtype in WIDE and not internals.is_eager():
            refs.check_width(self._live_ref())
        if isinstance(value, np.ndarray | list | tuple):
            check_unmasked(f"The value for {self._describe()}", value)
        kind = type(value).__name__
        try:
            if isinstance(value, jax.Array):
                given = value.dtype
            elif isinstance(value, bool | int | float | complex):
                given = jnp.result_type(value)
            elif any(map(numerics.is_traced, jax.tree.leaves(value))):
                value = jnp.asarray(value)
                given = value.dtype
            else:
                value = np.array(value)
                given = jnp.result_type(value)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self._describe()} holds one array, and cannot take a {kind}. Give it numbers "
                "or an array. For a tree of arrays, use cx.wrap or cx.write."
            ) from error
        dtype = given if dtype is None else dtype
        if given != dtype and loses_its_kind(given, dtype):
            raise TypeError(
                f"Cannot write {given} values to {self._describe()}, which holds {dtype}. "
                "Convert the value first, or create the cell with the dtype that it needs."
            )
        if isinstance(value, jax.Array) and given == dtype and not jax.typeof(value).weak_type:
            return value
        if numerics.would_wrap(value, dtype):
            raise OverflowError(
                f"{self._describe()} holds {dtype}, which is too narrow for values from "
                f"{value.min()} to {value.max()}. Subtract an offset, or use a wider dtype; those "
                "of 64 bits need jax.config.update('jax_enable_x64', True)."
            )
        with self._named_in_errors("converting a value for"), keeping(dtype):
            return jnp.asarray(value, dtype)

    @contextlib.contextmanager
    def _named_in_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"This happened while {action} {self._describe()}.")
            raise

    def _describe(self) -> str:
        return f"{self._name or type(self).__name__} (created at {self._site})"

    def _bind(self, ref: jax.Ref, *, stand_in: bool = False) -> None:
        self._ref, self._aval, self._serial = ref, jax.typeof(ref).inner_aval, next(serials)
        self._placeholders: dict[Hashable, jax.Ref] = {}
        refs.owners[id(ref)] = self
        if current.scope is not None and stand_in:
            current.scope.stand_ins.append(self)
        elif current.scope is not None and numerics.is_traced(ref):
            current.scope.local_cells.add(self)

    def _like(self, ref: jax.Ref, *, stand_in: bool = False) -> Self:
        """A cell of the same class, name and options, around another ref."""
        twin = object.__new__(type(self))
        vars(twin).update(self._options())
        twin._bind(ref, stand_in=stand_in)
        if stand_in:
            twin._originals = self, *self._originals
        lost = max(self.ndim - twin.ndim, 0)
        twin._member_depths = self._member_depths[lost:]
        twin._moved = tuple((path, depths[lost:]) for path, depths in self._moved)
        return twin

    def _holding(self, value: jax.Array, *, stay: bool = False) -> Self:
        return self._like(refs.create(value, self._kind, stay=stay))

    def _view(self, class_name: str, *settings: object) -> "Cell":
        """Unpickling a view calls this on its source."""
        return self._view_classes[class_name](self, *settings)

    def _options(self) -> dict[str, Any]:
        return {name: v for name, v in attributes(self).items() if name not in _NOT_COPIED}

    def _invalidate(self, reason: str) -> None:
        if (ref := self._ref) is None:
            return
        pending.before_write([ref])
        self._ref, self._ended = None, reason
        vars(self).pop("_originals", None)
        for known in (ref, *self._placeholders.values()):
            refs.owners.pop(id(known), None)
        if not (numerics.is_traced(ref) or pending.is_pending(ref)):
            # A trace that JAX has cached must fail too, not write to a forgotten buffer.
            internals.held_array(ref).delete()

    def _live_ref(self) -> jax.Ref:
        if self._ref is None:
            raise RuntimeError(f"{self._describe()} {self._ended}.")
        if current.differentiating:
            raise TypeError(
                f"A custom derivative rule or a callback uses {self._describe()}. "
                f"{CUSTOM_RULE_REMEDY}"
            )
        if current.varying and self._serial < current.mesh_serial:
            return self._placeholder(self._ref, current.varying(self))
        return self._ref

    def _placeholder(self, ref: jax.Ref, varying: tuple[Hashable, ...]) -> jax.Ref:
        """A ref's type holds its mesh, so on another mesh a ref with no value stands in for it."""
        mesh, own = jax.sharding.get_abstract_mesh(), self._aval.sharding
        if not mesh.manual_axes and (mesh.empty or not own.mesh.explicit_axes):
            return ref  # Its type fits here, and a cached trace that holds it may run later.
        if (mesh, varying) not in self._placeholders:  # They last, as cached traces may hold them.
            spec = without_axes(own.spec, set(own.mesh.axis_names) - set(mesh.explicit_axes))
            aval = varying_type(self._aval.update(sharding=jax.NamedSharding(mesh, spec)), varying)
            made = internals.placeholder_ref(jax.ref.AbstractRef(aval, kind=self._kind))
            self._placeholders[mesh, varying], refs.owners[id(made)] = made, self
        return self._placeholders[mesh, varying]

    @property
    def _may_differ(self) -> bool:
        return self._merge is not NO_MERGE

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type_text(self)})"

    def __treescope_repr__(self, path: str | None, renderer: Any) -> Any:
        # Displaying a lazy cell must not initialise it.
        with contextlib.suppress(RuntimeError):  # It has lost its value.
            if internals.is_eager() and not pending.is_pending(self._live_ref()):
                return rendered(type(self), {"value": self.get()}, path, renderer)
        return NotImplemented

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"{self._describe()} never shares its memory. Leave out copy=False.")
        if not internals.is_eager():
            self._refuse("as a NumPy array inside a transform", "Use jax.numpy on cell[...]")
        return np.array(self.get(), dtype)

    def __getstate__(self) -> tuple[Any, Any, dict[str, Any]]:
        value, key_impl = self.get(), None
        if numerics.is_key(self.dtype):
            value, key_impl = jax.random.key_data(value), str(jax.random.key_impl(value))
        options = self._options() | {"_merge": self._merge.name}
        return value if numerics.is_traced(value) else np.asarray(value), key_impl, options

    def __setstate__(self, state: tuple[Any, Any, dict[str, Any]]) -> None:
        value, key_impl, options = state
        vars(self).update(options, _merge=self._merges[options.get("_merge")])
        value = self._to_array(value, value.dtype if numerics.would_wrap(value) else None)
        if key_impl is not None:
            value = jax.random.wrap_key_data(value, impl=key_impl)
        self._bind(refs.create(value, self._kind))

    def __copy__(self) -> Self:
        return self._holding(self.get())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def _refuse(self, how: str, fix: str = "Read it first: cell[...]") -> NoReturn:
        raise TypeError(f"{self._describe()} is a cell, and cannot be used {how}. {fix}")

    def __eq__(self, other: object) -> bool:
        if numerics.is_array(other) or isinstance(other, int | float | complex):
            self._refuse("in a comparison")
        return self is other

    __hash__ = object.__hash__
    __array_ufunc__ = None  # Sends `ndarray @ cell` to our error, not through `__array__`.


def _refusal(how: str, *fix: str) -> Callable[..., NoReturn]:
    return lambda self, *_: self._refuse(how, *fix)


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "neg pos abs invert lt le gt ge bool int float complex iter reversed jax_array"
for _op in _BINARY.split():
    setattr(Cell, f"__{_op}__", _refusal("in arithmetic"))
    setattr(Cell, f"__r{_op}__", _refusal("in arithmetic"))
    _fix = "Write cell.addupdate(x), or cell[...] += x with the operator that you want."
    setattr(Cell, f"__i{_op}__", _refusal("in an augmented assignment", _fix))
for _op in _OTHERS.split():
    setattr(Cell, f"__{_op}__", _refusal("as an array"))


def _caller() -> str:
    """The nearest line outside this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
