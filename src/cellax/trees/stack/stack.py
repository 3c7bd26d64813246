"""`Stack`: like members, held as one set of cells with a leading axis."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from cellax.arguments.checks import check_callback, check_instance, check_integer, check_iterable
from cellax.base import numerics
from cellax.base.messages import refuse, shown
from cellax.base.types import Index, PyTree
from cellax.base.warning import warn
from cellax.core import protocol, scope
from cellax.core.cell import Cell
from cellax.core.nodes import branches
from cellax.core.opaque import Composite, Opaque, is_opaque, stood_for
from cellax.core.protocol import cell_like, describe, source_of, stack_depths, traits
from cellax.core.scope import serials
from cellax.private_jax import internals
from cellax.trees import paths
from cellax.trees.ancestors import record_copy
from cellax.trees.copying import substitute
from cellax.trees.module import Module
from cellax.trees.paths import cell_paths, cells
from cellax.trees.stack import columns as stacking
from cellax.trees.stack.columns import Columns
from cellax.trees.stack.rows import Choice, Rows, as_index, choice_of, shape_of
from cellax.trees.values import put_all

_MERGED = (
    "was merged into a Stack, and a closure or outside variable still holds it. "
    "Reach it through the member that scan or a map hands you"
)
_MOST_CHOICES_KEPT = 64  # How many slices and lists of rows are cached, beyond the single rows.


class Stack(Module):
    """`[factory() for _ in range(count)]`, held as one set of cells with a leading axis.

    Cells that the factory creates are per member; cells that existed before are shared.
    `stack[i]`, `stack[a:b]`, `stack[ids]` and a loop give members on rows of the same cells.

    >>> rng = cx.Rng(0)
    >>> stack = cx.Stack(lambda: cx.nn.Linear(2, 3, rng=rng), 5)
    >>> cx.cells(stack)
    {'weight': Param(float32[5,3,2]), 'bias': Param(float32[5,3])}
    """

    _tree: PyTree  # A member, but with stacked cells.
    _stacked: tuple[Cell | jax.Array, ...]  # Those cells or, in a snapshot, their arrays.
    _count: int
    _cx_has_members = True

    def __init__(self, factory: Callable[[], PyTree], count: int) -> None:
        check_integer("count", count)
        if isinstance(count, bool) or operator.index(count) < 0:
            raise ValueError(f"A Stack's count must be 0 or more, not {count!r}.")
        if isinstance(factory, Module) or not callable(factory):
            raise TypeError(
                f"A Stack takes a function that makes one member as its factory, not "
                f"{shown(factory)}. For members that exist already, use Stack.of(members)."
            )
        check_callback("factory", factory, "", "member")
        first_serial = next(serials)
        members = [factory() for _ in range(count)] or [stacking.sample_member(factory)]
        if members[0] is None:
            warn("factory returns None, so the Stack holds nothing. Let it return one member.")
        columns = stacking.columns_of(members)
        for first, column in list(columns.items()):
            old = [cell for cell in column if traits(cell).serial < first_serial]
            if _is_shared(column, first_serial):
                del columns[first]
            elif old:
                raise ValueError(
                    f"{describe(old[0])} existed before the Stack, so it would be shared, but "
                    "only one member has it. For members that exist already, use Stack.of(members)."
                )
        self._hold(members, columns, int(count), {}, consume=True)

    @classmethod
    def of(cls, members: Iterable[PyTree]) -> Self:
        """A stack with the values of `members`, which stay as they are.

        A cell that all of two or more members have is shared; the others are copied.
        """
        check_iterable("members", members, "a list of modules")
        if isinstance(members, Mapping):
            refuse("members", members, "a list of modules, such as list(members.values())")
        members = stacking.without_rows(list(members))
        if not members:
            raise ValueError("Stack.of needs a member to tell shapes from. Use Stack(factory, 0).")
        check_instance("members[0]", members[0])
        columns = _own_columns(members, first_serial=0)
        stack = Composite.__new__(cls)
        stack._hold(members, columns, len(members), {}, consume=False)  # type: ignore[attr-defined]
        stack.__setstate__(stack.__getstate__())
        return stack  # type: ignore[return-value]

    def _hold(
        self,
        members: list[PyTree],
        columns: Columns,
        count: int,
        reused: Mapping[int, Cell],
        *,
        consume: bool,
    ) -> None:
        """Stacks each column, unless `reused` has a stacked cell under the id of its first cell."""
        first = members[0]
        for path, leaf in paths.leaves(first):
            if isinstance(leaf, Rows) and source_of(leaf) in columns:
                raise TypeError(
                    f"A member of a Stack keeps rows of its own stack, at '{path}'. Keep the "
                    "index, and take the rows where they are used."
                )
        # A member that cannot be copied must fail before any cell ends.
        substitute(first, dict.fromkeys(map(id, columns), jnp.zeros(())))
        stacked, listed = stacking.traced_arrays(members), cell_paths(first)
        for cell, column in columns.items():
            path = next(iter(listed.get(cell, ())), "")
            depths = (len(paths.parts_of(path)), *stack_depths(cell, path))
            if (whole := reused.get(id(cell))) is not None:
                protocol.set_stack_depths(whole, depths, only_at=path)
            else:
                value = jnp.stack([member_cell.get() for member_cell in column])
                whole = cell_like(cell, value if count else value[:0])
                protocol.set_stack_depths(whole, depths)
            stacked[id(cell)] = whole
            for member_cell in column if consume else ():
                protocol.invalidate(member_cell, _MERGED)
        self._tree = substitute(first, stacked)
        self._stacked, self._count = tuple(stacked.values()), count

    def _changed(self, change: Callable[[Any], Any]) -> Self:
        """A stack of `change(member)`, which shares with this one each cell that it keeps."""
        if self._count == 0:
            raise ValueError("An empty Stack has no member to change.")
        first_serial, wholes = next(serials), self._per_member()
        rows = [[_row(whole, i) for whole in wholes] for i in range(self._count)]
        members = [
            change(substitute(self._tree, dict(zip(map(id, wholes), row, strict=True))))
            for row in rows
        ]
        columns = _own_columns(members, first_serial)
        reused = {
            id(column[0]): whole
            for whole, *column in zip(wholes, *rows, strict=True)
            if isinstance(whole, Cell) and columns.get(column[0]) == column
        }
        twin: Any = Composite.__new__(type(self))
        vars(twin).update(self.__getstate__())
        twin._hold(members, columns, self._count, reused, consume=False)
        twin.__setstate__(twin.__getstate__())
        # As in a list, what `change` writes to a member's cell lands in the original.
        for whole, *column in zip(wholes, *rows, strict=True):
            is_written = (_was_written(whole, i, cell) for i, cell in enumerate(column))
            if isinstance(whole, Cell) and any(is_written):
                whole.set(jnp.stack([cell.get() for cell in column]))
        return twin

    def __len__(self) -> int:
        return self._count

    def unstack(self) -> list[PyTree]:
        """The members as a list of separate copies. Shared cells stay shared."""
        return [
            substitute(self._tree, {id(part): _row(part, i) for part in self._per_member()}, rows=i)
            for i in range(self._count)
        ]

    def _per_member(self) -> list[Cell | jax.Array]:
        """The cells or arrays whose leading axis runs over the members."""
        return [leaf for _, leaf in paths.leaves(self._stacked)]

    def _cx_parts(self) -> dict[str, Any]:
        return {"": self._tree}

    def __getattr__(self, name: str) -> Any:
        """Follows a path: `stack.w` is the stacked cell, and `stack.attention` is a Stack."""
        member = vars(self).get("_tree")
        parts: Mapping[str, Any] = dict(branches(member) or ())
        if isinstance(member, Stack):
            parts = {name: member.__getattr__(name)}
        if name not in parts:
            raise AttributeError(
                f"{type(self).__name__} has no attribute '{name}'. To call a method of each "
                "member, pass the stack to cx.scan as xs; for one, use stack[i]."
            )
        return jax.tree.map(self._part, parts[name], is_leaf=is_opaque)

    def _part(self, part: object) -> Any:
        if not isinstance(part, Module):
            return part
        if id(part) not in self._cx_derived.parts:
            stack = self._cx_derived.parts[id(part)] = Composite.__new__(Stack)
            stack.__setstate__({"_tree": part, "_stacked": self._stacked, "_count": self._count})
        return self._cx_derived.parts[id(part)]

    def __getitem__(self, index: Index) -> Any:
        """A member, or a stack of this class, on rows of the same cells. It may be traced."""
        choice = choice_of(index, self._count)
        # The rows of a snapshot are arrays, which may belong to a trace.
        if numerics.is_traced(choice) or not all(isinstance(x, Cell) for x in self._stacked):
            return self._rows(choice)
        # Equal rows are one object, so that they share their traces. Only the latest are kept,
        # since a loop may pass a new list of rows each time.
        known = self._cx_derived.rows
        known[choice] = known.pop(choice) if choice in known else self._rows(choice)
        if len(known) > self._count + _MOST_CHOICES_KEPT:
            del known[next(iter(known))]
        return known[choice]

    def _rows(self, choice: Choice) -> PyTree:
        rows = {id(part): _rows_of(part, choice) for part in self._per_member()}
        which: object = choice
        if numerics.is_traced(choice):
            which = (None,) * shape_of(choice)[0] if shape_of(choice) else "traced"
        member = substitute(self._tree, rows, rows=which)
        if not shape_of(choice):
            return member
        twin = Composite.__new__(type(self))
        own = {"_tree": member, "_stacked": tuple(rows.values()), "_count": shape_of(choice)[0]}
        twin.__setstate__(self.__getstate__() | own)
        record_copy(self, twin)
        return twin

    def __setitem__(self, index: Index, member: PyTree) -> None:
        """Writes the values of `member` into a row, but for keys, metrics and shared cells."""
        stacked = {source_of(part) for part in self._per_member() if isinstance(part, Cell)}
        if not stacked:
            raise TypeError("This Stack has no cells of its own to write to. Is it a snapshot?")
        given, new = dict(paths.leaves(stood_for(member))), {}
        found = cell_paths(target := self[index])
        listed = {path for names in found.values() for path in names}
        if unlike := (listed - given.keys()) | (cells(stood_for(member)).keys() - listed):
            raise ValueError(f"The member and the Stack do not both have {sorted(unlike)}.")
        views = paths.unlisted_views(target)
        for cell, names in found.items():
            is_the_rows_own = numerics.is_key(cell.dtype) or not traits(cell).saved
            if source_of(cell) in stacked and not is_the_rows_own:
                # In a snapshot, a view may have lost digits that the cell's own path has.
                value = given[min(names, key=views.__contains__)]
                new[cell] = protocol.conform(
                    cell, value.get() if isinstance(value, Cell) else value
                )
        put_all(new)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(self._count))


def _is_shared(column: list[Cell], first_serial: int) -> bool:
    """Whether all members have one cell. For a single member: whether the cell is older than it."""
    return column[1] is column[0] if len(column) > 1 else traits(column[0]).serial < first_serial


def _own_columns(members: list[PyTree], first_serial: int) -> Columns:
    found = stacking.columns_of(members).items()
    return {first: column for first, column in found if not _is_shared(column, first_serial)}


def _rows_of(part: Cell | jax.Array, choice: Choice) -> Cell | jax.Array:
    return Rows(part, choice) if isinstance(part, Cell) else part[as_index(choice)]


class Mapped(NamedTuple):
    """A cell, module or stack, as a loop or map sees it."""

    member: PyTree  # What the function gets, with a slice in place of each of the parts.
    parts: list[Cell | jax.Array]  # The cells to slice or, for a snapshot, the arrays.
    length: int | None  # Only a stack has one.


def unwrap(tree: Opaque) -> Mapped:
    tree = stood_for(tree)
    if isinstance(tree, Stack):
        return Mapped(tree._tree, tree._per_member(), len(tree))
    snapshot = tree._cx_arrays() if isinstance(tree, Opaque) else None
    if snapshot is not None:
        return Mapped(tree, snapshot[0], None)
    # A metric has no axis to cut, unless a stack has given it one.
    found = cells(tree).items()
    return Mapped(tree, [c for at, c in found if stack_depths(c, at) or traits(c).saved], None)


def _was_written(whole: Cell, index: int, row: Cell) -> bool:
    if internals.is_eager():
        return not numerics.same_bits(row.get(), whole[index])
    # Only our own transforms record writes. Under JAX's, assume one: writing back is harmless.
    return scope.current.scope is None or id(protocol.ref_of(row)) in scope.current.scope.written


def _row(part: Cell | jax.Array, index: int) -> Cell | jax.Array:
    return cell_like(part, part[index]) if isinstance(part, Cell) else part[index]
