"""Lowers one loop on its own, to learn from XLA how much memory it will need inside a step.

As in a step, written cells are donated, inputs are sharded, and enclosing maps have named axes.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from cellax.base import numerics, placement
from cellax.base.placement import Sharding
from cellax.base.types import Arrays, Aval
from cellax.core import refs
from cellax.core.pending import Pending
from cellax.private_jax import internals
from cellax.program.trace import Program, types_of
from cellax.runtime.compiler_options import options_for
from cellax.runtime.run import Pure

Device = Any  # `jax.Device`, whose stubs hide it from type checkers.
MakeLoop = Callable[[Program], Pure]
NewAndOutputs = tuple[list[jax.Array], list[jax.Array]]  # The written cells' values, and the rest.
Flat = Callable[..., NewAndOutputs]  # Takes (*state, *consts, *arrays).


class Variant(NamedTuple):
    """One guess at what a trace hides: how inputs are sharded, and which are differentiated."""

    shardings: tuple[Sharding | None, ...]  # One for each input.
    constant: frozenset[int]  # The inputs that get no gradient, and cells that the loss leaves out.


class Trial:
    """A loop to measure, or with `backward` its gradient.

    `axes` has the loop's axis in each mapped cell and then in each array, with None for a carry.
    """

    def __init__(
        self,
        program: Program,
        state: Sequence[jax.Ref],
        arrays: Arrays,
        axes: Sequence[int | None],
        *,
        backward: bool,
    ) -> None:
        self.program, self.backward = program, backward
        self.state_count, self.first_array = len(state), len(state) + len(program.consts)
        self.types: list[Aval] = [jax.typeof(ref).inner_aval for ref in state]
        self.types += types_of([*program.consts, *arrays])
        indices = [*range(len(program.refs), len(state)), *range(self.first_array, len(self.types))]
        self.axes = dict(zip(indices, axes, strict=True))
        self.frozen = frozenset(
            [i for i, ref in enumerate(state) if not refs.has_gradient(ref)]
            + [i for i, aval in enumerate(self.types) if not numerics.is_inexact(aval.dtype)]
        )

        mesh = jax.sharding.get_abstract_mesh()
        self.manual_axes, self.check_vma = mesh.manual_axes, internals.checks_varying_axes()
        named = internals.named_axes()
        self.vmap_axes = {name: named[name] for name in named if name not in self.manual_axes}
        # Bytes for the scalars and pointers that a loss, or the merges of a `shard_map`, add.
        self.slack = 1024 if backward or self.manual_axes else 0
        # Inside `shard_map`, only its type says what a device holds of a value.
        inputs: list[jax.Ref | jax.Array] = [*state, *program.consts, *arrays]
        known = [None if self.manual_axes else _known_sharding(x) for x in inputs]
        size = max(1, mesh.size, *(t.sharding.mesh.size for t in self.types))
        self.devices = _choose_devices(known, size)
        _check_device_kind(program.name, self.types, self.devices[0])
        # Under `pure`, a cell may be on other devices than the value that is given for it.
        self.known = [s if s and _devices_of(s) == self.devices else None for s in known]
        self.mesh = self._concrete(mesh) if self._has_devices_for(mesh) else None

    def variants(self) -> list[Variant]:
        """A setting fits only if it does in all of these."""
        # A tracer's type hides its sharding on automatic axes, so try the worst cases: replicated,
        # and split along the loop's axis or the last, where parts must come from other devices.
        mapped = [i for i, axis in self.axes.items() if axis is not None]
        layouts = [
            tuple(self._sharding(i, split.get(i)) for i in range(len(self.types)))
            for split in ({}, self.axes, dict.fromkeys(mapped, -1))
        ]
        # A gradient for the weights alone can need more, as XLA also uses results for scratch.
        data = {i for i in mapped if i >= self.first_array or i in self.program.written}
        constants = [self.frozen, self.frozen | data] if self.backward else [self.frozen]
        return list(dict.fromkeys(Variant(s, c) for s in layouts for c in constants))

    def lower(self, loop: MakeLoop, variant: Variant) -> jax.stages.Lowered:
        fn: Flat = functools.partial(self._forward, loop)
        if self.backward:
            fn = functools.partial(self._gradient, fn, variant.constant)
        for name, size in self.vmap_axes.items():
            fn = _as_one_member(fn, name, size)
        if self.manual_axes:
            fn = self._on_each_device(fn)
        inputs = [
            jax.ShapeDtypeStruct(
                self._whole_shape(t), t.dtype, weak_type=t.weak_type, sharding=sharding
            )
            for t, sharding in zip(self.types, variant.shardings, strict=True)
        ]
        jitted = jax.jit(
            fn,
            donate_argnums=self.program.written,
            out_shardings=([variant.shardings[i] for i in self.program.written], None),
            keep_unused=True,
            compiler_options=options_for(self.program.jaxpr, None),
        )
        on_mesh = contextlib.nullcontext if self.mesh is None else lambda: jax.set_mesh(self.mesh)
        with internals.outside_maps(), on_mesh():
            return internals.lower(jitted.trace(*inputs))

    def _forward(self, loop: MakeLoop, *inputs: jax.Array) -> NewAndOutputs:
        program = copy.copy(self.program)
        program.consts = list(inputs[self.state_count : self.first_array])
        state, arrays = inputs[: self.state_count], inputs[self.first_array :]
        outputs, new = loop(program)(list(state), list(arrays))
        return list(new), outputs

    def _gradient(
        self, forward: Flat, constant: frozenset[int], *inputs: jax.Array
    ) -> NewAndOutputs:
        """The gradient of a made-up loss on the loop's results and written cells."""
        written = self.program.written

        def loss(floats: dict[int, jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            new, outputs = forward(*(floats.get(i, x) for i, x in enumerate(inputs)))
            cells = [x for i, x in zip(written, new, strict=True) if i not in constant]
            return _sum_of_squares([*outputs, *cells]), new

        floats = {i: x for i, x in enumerate(inputs) if i not in constant}
        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(floats)
        # In a step, a carry's gradient is a temporary. Reducing it here makes XLA count it as one.
        carried = {*written, *(i for i, axis in self.axes.items() if axis is None)}
        outputs = (_sum_of_squares([g]) if i in carried else g for i, g in grads.items())
        return new, [value, *outputs]

    def _on_each_device(self, fn: Flat) -> Flat:
        """`fn` in a `shard_map` that splits the first axis. A scalar gets an axis to split."""
        specs = tuple(jax.P(self._varying(t) or None) for t in self.types)

        def body(*blocks: jax.Array) -> NewAndOutputs:
            inputs = [x if t.ndim else x[0] for x, t in zip(blocks, self.types, strict=True)]
            return jax.tree.map(lambda x: x if x.ndim else x[None], fn(*inputs))

        return jax.shard_map(
            body,
            in_specs=specs,
            out_specs=([specs[i] for i in self.program.written], jax.P(self.manual_axes)),
            axis_names=set(self.manual_axes),
            check_vma=self.check_vma,
        )

    def _varying(self, aval: Aval) -> tuple[Hashable, ...]:
        return tuple(axis for axis in self.manual_axes if axis in placement.varying_axes(aval))

    def _whole_shape(self, aval: Aval) -> tuple[int, ...]:
        if self.mesh is None or not self.manual_axes:
            return aval.shape
        first, *rest = aval.shape or (1,)
        return (first * math.prod(self.mesh.shape[axis] for axis in self._varying(aval)), *rest)

    def _sharding(self, i: int, split_axis: int | None) -> Sharding | None:
        aval = self.types[i]
        mesh = jax.sharding.get_abstract_mesh() if self.manual_axes else aval.sharding.mesh
        if self.known[i] is not None or not self._has_devices_for(mesh):
            return self.known[i]
        spec = [placement.mesh_axes(entry) for entry in aval.sharding.spec]
        if split_axis is not None:
            for name in mesh.auto_axes:
                names = (*spec[split_axis], name)
                if aval.shape[split_axis] % math.prod(mesh.shape[n] for n in names) == 0:
                    spec[split_axis] = names
        if self.manual_axes:
            first, *rest = spec or [()]
            spec = [(*self._varying(aval), *first), *rest]
        return NamedSharding(self._concrete(mesh), jax.P(*(names or None for names in spec)))

    def _has_devices_for(self, mesh: AbstractMesh) -> bool:
        """A step may be traced for a larger machine than this one."""
        return 0 < mesh.size <= len(self.devices)

    def _concrete(self, mesh: AbstractMesh) -> Mesh:
        """`mesh` on devices, as it is outside any `shard_map`."""
        devices = np.reshape(np.array(self.devices[: mesh.size]), mesh.axis_sizes)
        kinds = tuple(AxisType.Auto if t is AxisType.Manual else t for t in mesh.axis_types)
        return Mesh(devices, mesh.axis_names, kinds)


def _known_sharding(value: jax.Array | jax.Ref) -> Sharding | None:
    """None for a tracer, and for an array that may go to any device."""
    if numerics.is_traced(value):
        return None
    array = internals.held_array(value) if isinstance(value, jax.Ref) else value
    is_placed = isinstance(array, Pending) or (isinstance(array, jax.Array) and array.committed)
    return array.sharding if is_placed else None


def _devices_of(sharding: Sharding) -> list[Device]:
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return list(sharding.mesh.devices.flat)
    return list(sharding.device_set)


def _choose_devices(known: Sequence[Sharding | None], size: int) -> list[Device]:
    """`size` devices: those of the current mesh, or else of an input, or else any."""
    with internals.outside_maps():
        mesh = jax.sharding.get_mesh()
    found = [[] if mesh.empty else list(mesh.devices.flat), *(_devices_of(s) for s in known if s)]
    anywhere = jax.devices()[:size] if size > 1 else jax.local_devices()[:1]
    return next((devices for devices in found if len(devices) == size), anywhere)


def _check_device_kind(name: str, types: Sequence[Aval], device: Device) -> None:
    """Another kind of device has another compiler, whose figures would mislead."""
    for wanted in filter(None, (aval.sharding.mesh.abstract_device for aval in types)):
        if wanted.device_kind != device.device_kind:
            raise ValueError(
                f"The budget of {name} is for {wanted.device_kind} devices, but a trace does not "
                "say which. Call the step under jax.set_mesh(mesh)."
            )


def _as_one_member(fn: Flat, axis_name: Hashable, size: int) -> Flat:
    """Binds the name for collectives. No input is mapped, so the work is that of one member."""
    mapped = jax.vmap(fn, in_axes=None, axis_name=axis_name, axis_size=size)
    return lambda *inputs: jax.tree.map(lambda x: x[0], mapped(*inputs))


def _sum_of_squares(arrays: Arrays) -> jax.Array:
    floats = [x for x in arrays if numerics.is_inexact(x.dtype)]
    return sum(((x.real.astype("float32") ** 2).sum() for x in floats), jnp.float32(0))
