"""`shard_map`: each device runs the function on its own block."""

import math
from collections.abc import Callable, Set
from typing import Any

import jax

from cellax.core import boundary, numerics, placement, refs, scope, views
from cellax.core.boundary import Arrays, Program
from cellax.core.cell import Cell
from cellax.core.crossing import cross
from cellax.core.opaque import Opaque, view_of
from cellax.core.placement import as_type, mesh_axes
from cellax.core.refs import Use
from cellax.core.skeleton import flatten
from cellax.transforms.axes import leaf_axes
from cellax.transforms.members import whole_state
from cellax.transforms.sharing import Rule, SharedWrite
from cellax.transforms.transformed import Transformed
from cellax.trees.copying import substitute
from cellax.trees.stack import Stack
from cellax.trees.tree import cells


def shard_map(
    fn: Callable[..., Any],
    *,
    mesh: Any = None,
    in_specs: Any,
    out_specs: Any,
    axis_names: Set[Any] = frozenset(),
    check_vma: bool = True,
) -> Callable[..., Any]:
    """As `jax.shard_map`. A cell or module with a spec is split by it; all others are shared.

    The devices are replicas: a write that is the same on all of them lands once, and any other
    write to a shared cell needs a `merge`. The gradient of a shared cell is already summed.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     total = cx.State(0.0, merge="sum")
    ...     cx.shard_map(lambda: total.addupdate(1), in_specs=(), out_specs=None)()
    >>> print(total[...])
    8.0
    """
    options = {"mesh": mesh, "axis_names": frozenset(axis_names), "check_vma": check_vma}
    return _ShardMap(fn, in_specs, out_specs, options)


class _ShardMap(Transformed):
    def __init__(
        self, fn: Callable[..., Any], in_specs: Any, out_specs: Any, options: dict[str, Any]
    ) -> None:
        super().__init__(fn)
        self._in_specs, self._out_specs, self._options = in_specs, out_specs, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self._fn, args, kwargs, self._in_specs, self._options)
        program = call.trace()
        # A cell that is only read is the same on all devices, whatever its `merge`.
        only_read = {
            refs.owner_of(view)
            for view, use in zip(program.refs, program.uses, strict=False)
            if not use & Use.CHANGE and placement.varying_axes(jax.typeof(view).inner_aval)
        }
        return call.run(call.trace(frozenset(only_read)) if only_read else program, self._out_specs)


class _Call:
    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, in_specs: Any, options: dict[str, Any]
    ) -> None:
        self.fn, self.kwargs, self.options = fn, kwargs, options
        self.mesh = options["mesh"] or jax.sharding.get_abstract_mesh()
        if self.mesh.empty:
            raise ValueError("shard_map needs a mesh. Pass mesh=, or use jax.set_mesh(mesh).")
        self.axes = tuple(
            a for a in self.mesh.axis_names if a in (options["axis_names"] or self.mesh.axis_names)
        )
        self.leaves, self.structure = flatten(args)
        specs: Any = leaf_axes(
            tuple(in_specs) if isinstance(in_specs, list) else in_specs, args, "in_specs"
        )
        self.array_specs = {
            i: spec or jax.P() for i, spec in enumerate(specs) if numerics.is_array(self.leaves[i])
        }
        self.arrays = [self.leaves[i] for i in self.array_specs]
        self.cell_specs: dict[Cell, Any] = {}
        self.members: set[Cell] = set()  # The cells of stacks, of which a device has one member.
        self.split = [
            i
            for i, spec in enumerate(specs)
            if isinstance(self.leaves[i], Opaque) and mesh_axes(spec)
        ]
        for i in self.split:
            self._add(i, specs[i])

    def _add(self, place: int, spec: Any) -> None:
        tree = view_of(self.leaves[place])
        parts = tree._per_member() if isinstance(tree, Stack) else cells(tree).values()
        if isinstance(tree, Stack):
            if len(tree) != self._size(mesh_axes(spec[0])):
                raise ValueError(
                    f"shard_map hands each device one member, but the Stack has {len(tree)} for "
                    f"{self._size(mesh_axes(spec[0]))} devices along {spec}. For other numbers, "
                    "shard it and use cx.vmap under cx.jit."
                )
            self.members.update(parts)
        if not parts or not all(isinstance(part, Cell) for part in parts):
            raise TypeError(f"in_specs splits a {type(tree).__name__} that holds no cells.")
        self.leaves[place] = tree._tree if isinstance(tree, Stack) else tree
        for cell in parts:
            lengths = [self._size(mesh_axes(entry)) for entry in spec]
            if (
                self.cell_specs.setdefault(cell, spec) != spec
                or len(spec) > cell.ndim
                or any(n % k for n, k in zip(cell.shape, lengths, strict=False))
            ):
                raise ValueError(
                    f"in_specs cannot split {cell._describe()}, of shape {cell.shape}, by {spec}. "
                    "Give it one spec that divides it."
                )

    def _size(self, axes: tuple[Any, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _mapped(
        self, body: Callable[..., Any], specs: list[Any], out_specs: Any
    ) -> Callable[..., Any]:
        def run(*values: Any) -> Any:
            values = tuple(
                self._laid_out(value, spec) for value, spec in zip(values, specs, strict=True)
            )
            return jax.shard_map(body, in_specs=tuple(specs), out_specs=out_specs, **self.options)(
                *values
            )

        return run

    def _laid_out(self, value: Any, spec: Any) -> Any:
        """On explicit axes, JAX moves nothing unasked."""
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

    def trace(self, only_read: frozenset[Cell] = frozenset()) -> Program:
        programs = []

        def call(arrays: list[Any], stand_ins: list[Cell]) -> Any:
            leaves = dict(enumerate(self.leaves)) | dict(zip(self.array_specs, arrays, strict=True))
            lent = dict(zip(map(id, self.cell_specs), stand_ins, strict=True))
            leaves |= dict(
                zip(self.split, substitute([leaves[i] for i in self.split], lent), strict=True)
            )
            return self.fn(*self.structure.unflatten(list(leaves.values())), **self.kwargs)

        def varying(cell: Cell) -> tuple[Any, ...]:
            return (
                self.axes
                if self.options["check_vma"] and cell._may_differ and cell not in only_read
                else ()
            )

        def probe(*blocks: Any) -> None:
            stand_ins = [
                (
                    cell,
                    placement.varying_type(
                        jax.typeof(block[0] if cell in self.members else block), varying(cell)
                    ),
                )
                for cell, block in zip(self.cell_specs, blocks, strict=False)
            ]
            with scope.viewing(varying):
                types = boundary.types_of(blocks[len(stand_ins) :])
                programs.append(boundary.trace(call, types, stand_ins, boundary.name_of(self.fn)))

        # Only JAX knows the types of the blocks, so we trace within a map that computes nothing.
        specs = [*self.cell_specs.values(), *self.array_specs.values()]
        wholes = [jax.typeof(cell._live_ref()).inner_aval for cell in self.cell_specs]
        jax.make_jaxpr(self._mapped(probe, specs, None))(*wholes, *boundary.types_of(self.arrays))
        return programs[0]

    def run(self, program: Program, out_specs: Any) -> Any:
        shared = [views.behind_view(view) for view in program.refs]
        state = whole_state(program, shared, list(self.cell_specs))
        specs = [*[jax.P()] * len(shared), *self.cell_specs.values()]
        one_member = [*[False] * len(shared), *(cell in self.members for cell in self.cell_specs)]
        # A cell is shared along every axis that does not split it.
        across = [tuple(a for a in self.axes if a not in mesh_axes(spec)) for spec in specs]
        writes = {
            i: SharedWrite(
                state[i],
                program.uses[i],
                replicas=True,
                members=f"{self._size(across[i])} devices of this shard_map",
            )
            for i in program.written
            if across[i]
        }
        results = program.outputs.fill(program.output_types)
        pairs = zip(leaf_axes(out_specs, results, "out_specs"), flatten(results)[0], strict=True)
        result_specs = [
            spec or jax.P() for spec, leaf in pairs if isinstance(leaf, jax.core.ShapedArray)
        ]

        def body(*blocks: Any) -> tuple[list[Any], list[Any]]:
            old = [
                block[0] if single else block
                for block, single in zip(blocks, one_member, strict=False)
            ]
            seen = [
                writes[i].seen(x, jax.lax.axis_index(across[i])) if i in writes else x
                for i, x in enumerate(old)
            ]
            seen = [
                as_type(x, ref.inner_aval)
                for x, ref in zip(seen, program.jaxpr.in_avals, strict=False)
            ]
            outputs, new = program(seen, blocks[len(old) :])
            new = [
                self._merged(writes[i], old[i], x, across[i]) if i in writes else x
                for i, x in zip(program.written, new, strict=True)
            ]
            return outputs, [
                x[None] if one_member[i] else x for i, x in zip(program.written, new, strict=True)
            ]

        def pure(values: list[Any], arrays: list[Any]) -> tuple[Any, Arrays]:
            mapped = self._mapped(
                body,
                [*specs, *self.array_specs.values()],
                (result_specs, [specs[i] for i in program.written]),
            )
            outputs, new = mapped(*values, *arrays)
            return outputs, [
                as_type(x, jax.typeof(values[i])) for i, x in zip(program.written, new, strict=True)
            ]

        uses = [writes[i].use if i in writes else use for i, use in enumerate(program.uses)]
        return program.outputs.fill(cross(state, uses, pure, self.arrays, compiled=True))

    def _merged(self, write: SharedWrite, old: Any, new: Any, axes: tuple[Any, ...]) -> Any:
        total = (
            jax.lax.psum(write.share(old, new), axes)
            if write.rule in (Rule.SUM, Rule.MEAN)
            else new
        )
        return write.merged(old, total, self._size(axes))
