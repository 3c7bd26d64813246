"""`shard_map`: each device runs the function on its own block."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import Any, Self

import jax

from cellax.arguments.checks import check_flag, check_iterable, check_type
from cellax.arguments.transforms import check_specs
from cellax.base import numerics, placement
from cellax.base.placement import as_type, mesh_axes
from cellax.base.types import Args, Arrays, Kwargs, P, PyTree, R
from cellax.core import scope
from cellax.core.cell import Cell
from cellax.core.opaque import Opaque
from cellax.core.protocol import behind_placeholder, cell_of, describe, ref_of, traits
from cellax.core.refs import SharedWriteError, Use
from cellax.program.skeleton import flatten
from cellax.program.trace import Program, name_of, trace, types_of
from cellax.runtime.run import run
from cellax.transforms.loops.resolving import on_plain_cells, substitute_at, whole_state
from cellax.transforms.maps.axes import leaf_axes, result_axes
from cellax.transforms.maps.shared_writes import (
    SharedWrite,
    is_copied_whole,
    refuse_reports,
    uses_of_map,
)
from cellax.transforms.transformed import Transformed
from cellax.trees.stack.stack import unwrap

_MESH_OR_NONE = (jax.sharding.Mesh, jax.sharding.AbstractMesh, type(None))


def shard_map(
    fn: Callable[P, R],
    *,
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None = None,
    in_specs: PyTree,
    out_specs: PyTree,
    axis_names: Set[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Callable[P, R]:
    """As `jax.shard_map`. A cell or module with a spec is split by it; all others are shared.

    The devices are replicas: a write that is the same on all of them lands once, and any other
    write to a shared cell needs a `merge`. The gradient of a shared cell is already summed.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     total = cx.State(0.0, merge="sum")
    ...     cx.shard_map(lambda: total.addupdate(1), in_specs=(), out_specs=None)()
    >>> print(total[...])
    8.0
    """
    check_type("mesh", mesh, _MESH_OR_NONE, "None or a Mesh, as jax.make_mesh gives")
    check_specs("in_specs", in_specs)
    check_specs("out_specs", out_specs)
    check_iterable("axis_names", axis_names, "a set of names of the mesh's axes")
    check_flag("check_vma", check_vma, "whether JAX checks what varies between devices")
    options = {"mesh": mesh, "axis_names": frozenset(axis_names), "check_vma": check_vma}
    return _ShardMap(fn, in_specs, out_specs, options)


class _ShardMap(Transformed):
    def __init__(
        self, fn: Callable[..., Any], in_specs: PyTree, out_specs: PyTree, options: dict[str, Any]
    ) -> None:
        super().__init__(fn)
        self._in_specs, self._out_specs, self._options = in_specs, out_specs, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _ShardedCall(self._fn, args, kwargs, self._in_specs, self._options)
        return on_plain_cells(self._run, call, name_of(self._fn))

    def _run(self, call: "_ShardedCall") -> PyTree:
        return call.run(call.best_trace(), self._out_specs)


class _ShardedCall:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        in_specs: PyTree,
        options: dict[str, Any],
    ) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.in_specs, self.options = in_specs, options
        self.mesh = options["mesh"] or jax.sharding.get_abstract_mesh()
        if self.mesh.empty:
            raise ValueError("shard_map needs a mesh. Pass mesh=, or use jax.set_mesh(mesh).")
        if not options["axis_names"] <= set(self.mesh.axis_names):
            raise ValueError(
                f"axis_names must be a set of the mesh's axes, {set(self.mesh.axis_names)}, "
                f"not {set(options['axis_names'])}."
            )
        manual = options["axis_names"] or self.mesh.axis_names
        self.axes = tuple(axis for axis in self.mesh.axis_names if axis in manual)
        self.leaves, self.structure = flatten(args)
        prefix = tuple(in_specs) if isinstance(in_specs, list) else in_specs
        specs = leaf_axes(prefix, args, "in_specs")
        self.array_specs = {
            i: spec or jax.P() for i, spec in enumerate(specs) if numerics.is_array(self.leaves[i])
        }
        self.arrays = [self.leaves[i] for i in self.array_specs]
        self.cell_specs: dict[Cell, jax.P] = {}
        self.members: set[Cell] = set()  # The cells of stacks, of which a device has one member.
        modules = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Opaque)]
        self.split = [i for i in modules if mesh_axes(specs[i])]
        for i in self.split:
            self._add(i, specs[i])

    @property
    def cells(self) -> Iterable[Cell]:
        return self.cell_specs

    def with_cells(self, replacements: Mapping[int, Cell]) -> Self:
        leaves = substitute_at(flatten(self.args)[0], self.split, replacements)
        args = self.structure.unflatten(leaves)
        return type(self)(self.fn, args, self.kwargs, self.in_specs, self.options)

    def _add(self, index: int, spec: jax.P) -> None:
        given = self.leaves[index]
        self.leaves[index], parts, length = unwrap(given)
        found = [part for part in parts if isinstance(part, Cell)]
        if length is not None:
            if length != self._size(mesh_axes(spec[0])):
                raise ValueError(
                    f"shard_map hands each device one member, but the Stack has {length} for "
                    f"{self._size(mesh_axes(spec[0]))} devices along {spec}. For other numbers, "
                    "shard it and use cx.vmap under cx.jit."
                )
            self.members.update(found)
        if not parts or len(found) < len(parts):
            raise TypeError(f"in_specs splits a {type(given).__name__} that holds no cells.")
        for cell in found:
            lengths = [self._size(mesh_axes(entry)) for entry in spec]
            divides = not any(n % k for n, k in zip(cell.shape, lengths, strict=False))
            has_one_spec = self.cell_specs.setdefault(cell, spec) == spec
            if not (has_one_spec and len(spec) <= cell.ndim and divides):
                raise ValueError(
                    f"in_specs cannot split {describe(cell)}, of shape {cell.shape}, by {spec}. "
                    "Give it one spec that divides it."
                )

    def _size(self, axes: tuple[Hashable, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _map(self, body: Any, specs: list[jax.P], out_specs: PyTree, values: Arrays) -> PyTree:
        values = [self._laid_out(value, spec) for value, spec in zip(values, specs, strict=True)]
        mapped = jax.shard_map(body, in_specs=tuple(specs), out_specs=out_specs, **self.options)
        return mapped(*values)

    def _laid_out(self, value: jax.Array, spec: jax.P) -> jax.Array:
        """Reshards `value` to `spec`, since `jax.shard_map` does not do so on explicit axes."""
        sharding = jax.typeof(value).sharding
        if not sharding.mesh.explicit_axes:
            return value
        wanted = placement.without_axes(spec, set(self.axes) - set(sharding.mesh.explicit_axes))
        kept = placement.without_axes(sharding.spec, self.axes)
        entries = [
            (*mesh_axes(wanted[i] if i < len(wanted) else None), *mesh_axes(entry)) or None
            for i, entry in enumerate(kept)
        ]
        return jax.sharding.reshard(value, sharding.update(spec=jax.P(*entries)))

    def best_trace(self) -> Program:
        """Traces so that a cell with a `merge` varies between devices only if they write to it."""
        try:
            program = self.trace(None)
        except (TypeError, ValueError):
            # A cell that is only read may be the cause. So let none vary, then add the written.
            with contextlib.suppress(TypeError, ValueError):
                return self._trace_from(frozenset())
            raise
        differing = _differing(program)
        varying = (r for r in program.refs if placement.varying_axes(jax.typeof(r).inner_aval))
        return program if differing.issuperset(map(cell_of, varying)) else self.trace(differing)

    def _trace_from(self, differing: frozenset[Cell]) -> Program:
        try:
            program = self.trace(differing)
            found = _differing(program)
        except SharedWriteError as error:
            cell = error._cell()
            if cell is None or cell in differing:
                raise
            found = frozenset([cell])
        return program if found <= differing else self._trace_from(differing | found)

    def trace(self, differing: frozenset[Cell] | None) -> Program:
        """Traces with the `differing` cells typed as varying. None stands for all that may be."""
        programs = []

        def call(arrays: list[jax.Array], stand_ins: list[Cell]) -> Any:
            replacements = dict(zip(map(id, self.cell_specs), stand_ins, strict=True))
            leaves = substitute_at(self.leaves, self.split, replacements)
            for i, array in zip(self.array_specs, arrays, strict=True):
                leaves[i] = array
            return self.fn(*self.structure.unflatten(leaves), **self.kwargs)

        def varying(cell: Cell) -> tuple[Hashable, ...]:
            is_chosen = differing is None or cell in differing or cell in self.cell_specs
            may_differ = self.options["check_vma"] and traits(cell).may_differ
            return self.axes if is_chosen and may_differ else ()

        def probe(*blocks: jax.Array) -> None:
            stand_ins = []
            for cell, block in zip(self.cell_specs, blocks, strict=False):
                aval = jax.typeof(block[0] if cell in self.members else block)
                stand_ins.append((cell, placement.varying_type(aval, varying(cell))))
            cache_key = None if differing is None else frozenset(map(id, differing))
            with scope.on_another_mesh(varying, cache_key):
                types = types_of(blocks[len(stand_ins) :])
                programs.append(trace(call, types, stand_ins, name_of(self.fn)))

        # Only JAX knows the types of the blocks, so we trace within a map that computes nothing.
        specs = [*self.cell_specs.values(), *self.array_specs.values()]
        wholes = [jax.typeof(ref_of(cell)).inner_aval for cell in self.cell_specs]
        jax.make_jaxpr(lambda xs: self._map(probe, specs, None, xs))(wholes + types_of(self.arrays))
        return programs[0]

    def run(self, program: Program, out_specs: PyTree) -> Any:
        refuse_reports(program)
        shared = [behind_placeholder(ref) for ref in program.refs]
        state = whole_state(program, shared, list(self.cell_specs))
        specs = [*[jax.P()] * len(shared), *self.cell_specs.values()]
        one_member = [*[False] * len(shared), *(cell in self.members for cell in self.cell_specs)]
        # A cell is shared along every axis that does not split it.
        across = [tuple(a for a in self.axes if a not in mesh_axes(spec)) for spec in specs]
        writes = {}
        for i in program.written:
            if across[i]:
                who = f"{self._size(across[i])} devices of this shard_map"
                writes[i] = SharedWrite(state[i], program.uses[i], replicas=True, members=who)
        result_specs = [spec or jax.P() for spec in result_axes(out_specs, program, "out_specs")]
        all_in_specs = [*specs, *self.array_specs.values()]
        all_out_specs = result_specs, [specs[i] for i in program.written]

        def body(*blocks: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            old = [x[0] if single else x for x, single in zip(blocks, one_member, strict=False)]
            seen = list(old)
            for i, write in writes.items():
                seen[i] = write.seen(old[i], jax.lax.axis_index(across[i]))
            types = (ref.inner_aval for ref in program.jaxpr.in_avals[: len(old)])
            outputs, new = program(list(map(as_type, seen, types)), blocks[len(old) :])
            changes = dict(zip(program.written, new, strict=True))
            for i, write in writes.items():
                total = write.merge.total_across(write.merge.share(seen[i], changes[i]), across[i])
                changes[i] = write.merge.merged(old[i], total, self._size(across[i]))
            return outputs, [x[None] if one_member[i] else x for i, x in changes.items()]

        def pure(values: list[jax.Array], arrays: list[jax.Array]) -> tuple[Any, Arrays]:
            outputs, new = self._map(body, all_in_specs, all_out_specs, [*values, *arrays])
            types = [jax.typeof(values[i]) for i in program.written]
            return outputs, list(map(as_type, new, types))

        uses = uses_of_map(program.uses, writes)
        return program.outputs.fill(run(state, uses, pure, self.arrays, compiled=True))


def _differing(program: Program) -> frozenset[Cell]:
    pairs = zip(program.refs, program.uses, strict=False)
    written = [cell_of(r) for r, use in pairs if use & Use.CHANGE and not is_copied_whole(r, use)]
    return frozenset(cell for cell in written if cell is not None and traits(cell).may_differ)
