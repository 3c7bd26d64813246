"""Whole reads and writes of a `jax.Ref`, which is all that cellax ever does to one."""

import contextlib
import enum
import functools
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from cellax.base import placement
from cellax.base.locks import call_locked, exhaust, lock
from cellax.base.numerics import is_inexact, is_traced
from cellax.base.types import Arrays
from cellax.core import pending, scope
from cellax.core.jax_errors import accessing
from cellax.private_jax import internals
from cellax.private_jax.verify import verify

# With the default kind, JAX repeats a write when it rematerialises.
NO_GRADIENT = "no_grad_no_remat"
LOST_REMEDY = (
    "Its memory was donated to a call that failed. Bring it back with cx.load or cx.write; "
    "cx.jit(fn, donate=False) rules this out."
)
_MANUAL_REMEDY = (
    "Use cx.shard_map, with the cells on its mesh (cx.shard), or pass in values: cx.read(model)."
)


# The cell around each ref, by the id of the ref.
owners = weakref.WeakValueDictionary[int, Any]()


class SharedWriteError(ValueError):
    """The members of a map write to one cell, and nothing says how their writes combine."""

    # In a `shard_map`: the cell and any that it stands in for, and the axes along which it differs.
    _written: tuple[Any, ...] = ()
    _axes: frozenset[Hashable] = frozenset()

    def _cell(self) -> Any:
        """The first of those that has outlived the trace which raised this, if any."""
        return next((cell for cell in self._written if cell._ref is not None), None)


class Use(enum.Flag):
    """What a program does to a ref."""

    NONE = 0
    READ = enum.auto()
    WRITE = enum.auto()
    ADD = enum.auto()
    DRAW = enum.auto()  # A key is taken from an `Rng`.
    COPY = enum.auto()  # A write that follows another cell, so it is the same for all replicas.
    CHECK = enum.auto()  # A verdict asks whether the value is finite.
    REPORT = enum.auto()  # A read of all that was written so far, which no member of a map can see.
    CHANGE = WRITE | ADD | DRAW | COPY


_NEW_CELL = "cellax_new_cell"
_USE = re.compile(r"cellax_use(\d+)")


def annotated_as(use: Use) -> contextlib.AbstractContextManager[None]:
    """Annotates the accesses inside with their `use`, which a whole read or write does not tell."""
    return jax.named_scope(f"cellax_use{use.value}")


def annotated_use(eqn: JaxprEqn) -> Use | None:
    match = _USE.search(str(eqn.source_info.name_stack))
    return Use(int(match[1])) if match else None


def makes_a_cell(eqn: JaxprEqn) -> bool:
    """Whether the ref that `eqn` makes is a cell's."""
    return _NEW_CELL in str(eqn.source_info.name_stack)


def describe(ref: jax.Ref) -> str:
    cell = owners.get(id(ref))
    return f"a ref of {ref.dtype}{list(ref.shape)}" if cell is None else cell._describe()


class Mode:
    """How refs are made, read and written. The base class uses JAX's operations, for tracing."""

    def create(self, value: jax.Array, kind: str | None, stay: bool) -> jax.Ref:
        with jax.named_scope(_NEW_CELL):
            return jax.new_ref(value, kind=kind)

    def load(self, ref: jax.Ref) -> jax.Array:
        self._record(ref, writes=False)
        with _naming(ref):
            return ref[...]

    def store(self, ref: jax.Ref, value: jax.Array) -> None:
        self._record(ref, writes=True)
        value = as_stored(ref, value)
        with _naming(ref):
            ref[...] = value

    def before_buffer_use(self) -> None:
        """Raises in a mode that must see every access."""

    def _record(self, ref: jax.Ref, *, writes: bool) -> None:
        _refuse_jax_shard_map(ref)
        if (traced := scope.current.scope) is None:  # JAX will take the buffer itself.
            pending.before_use([ref])
            pending.before_write([ref] if writes else [])
            return
        traced.accessed[id(ref)] = ref
        if writes:
            traced.written.add(id(ref))


def _naming(ref: jax.Ref) -> contextlib.AbstractContextManager[object]:
    if (cell := owners.get(id(ref))) is None:
        return contextlib.nullcontext()
    return accessing(cell._describe(), cell._kind != NO_GRADIENT)


def _refuse_jax_shard_map(ref: jax.Ref) -> None:
    """JAX would fail with a bare assertion, or after the function has returned."""
    axes, traced = jax.sharding.get_abstract_mesh().manual_axes, scope.current.scope
    has_begun_since = axes and axes != (traced and traced.manual_axes)
    if has_begun_since and id(ref) in owners and not jax.typeof(ref).sharding.mesh.manual_axes:
        raise TypeError(f"jax.pmap and jax.shard_map cannot use {describe(ref)}. {_MANUAL_REMEDY}")


class _Eager(Mode):
    """Works on the ref's buffer, since JAX's own eager access donates that, even to read it."""

    def create(self, value: jax.Array, kind: str | None, stay: bool) -> jax.Ref:
        mesh = jax.sharding.get_mesh()
        if not (stay or mesh.empty or isinstance(value.sharding, jax.NamedSharding)):
            value = placement.put(value, jax.NamedSharding(mesh, jax.P()))
        elif not value.committed:
            # A step's results are committed. If its inputs were not, it would compile twice.
            value = placement.put(value, value.sharding)
        with _keeping_type(value):
            return jax.new_ref(value, kind=kind)

    def load(self, ref: jax.Ref) -> jax.Array:
        return call_locked(frozenset([id(ref)]), _copy_out, ref)

    def store(self, ref: jax.Ref, value: jax.Array) -> None:
        adopt([ref], [copy_for(ref, value)])


TRACED, EAGER = Mode(), _Eager()


def mode_for(ref: jax.Ref | None = None) -> Mode:
    """Eager, traced, or the journal that `jax.disable_jit()` has made a transform open."""
    return scope.current.mode or (EAGER if internals.is_eager() and not is_traced(ref) else TRACED)


def is_direct(ref: jax.Ref | None = None) -> bool:
    """Whether we may work on buffers here."""
    return mode_for(ref) is EAGER


def create(value: jax.Array, kind: str | None, *, stay: bool = False) -> jax.Ref:
    """A new ref. It moves to the current mesh, unless the value is on a mesh or `stay` is set."""
    verify()
    return mode_for().create(_stop_gradient(value) if kind == NO_GRADIENT else value, kind, stay)


def load(ref: jax.Ref) -> jax.Array:
    return mode_for(ref).load(ref)


def store(ref: jax.Ref, value: jax.Array) -> None:
    """Writes a value that has the ref's shape and dtype."""
    mode_for(ref).store(ref, value)


def as_stored(ref: jax.Ref, value: jax.Array) -> jax.Array:
    """Under a trace: `value` with the ref's whole type, and no gradient unless the ref has one."""
    check_sharding(ref, value)
    value = placement.as_type(value, jax.typeof(ref).inner_aval)
    return value if has_gradient(ref) else _stop_gradient(value)


def _keeping_type(value: jax.Array) -> contextlib.AbstractContextManager[object]:
    """A context in which a copy keeps its sharding and dtype, whatever mesh or x64 is set."""
    if jax.sharding.get_abstract_mesh().empty:
        return placement.keeping(value.dtype)
    settings = contextlib.ExitStack()
    settings.enter_context(jax.set_mesh(None))
    settings.enter_context(placement.keeping(value.dtype))
    return settings


def locked(targets: Iterable[jax.Ref]) -> contextlib.AbstractContextManager[None]:
    """Sole use of the refs' buffers. Under a trace there is nothing to guard."""
    if not internals.is_eager():
        return contextlib.nullcontext()
    return lock(frozenset(map(id, targets)))


def held(ref: jax.Ref) -> jax.Array:
    """The array inside a concrete ref, for use while it is locked."""
    mode_for(ref).before_buffer_use()
    if pending.is_pending(ref):
        pending.before_use([ref])
    value = internals.held_array(ref)
    if value.is_deleted():
        raise RuntimeError(f"{describe(ref)} has no value. {LOST_REMEDY}")
    return value


def has_gradient(ref: jax.Ref) -> bool:
    # Some versions of JAX turn the name of a kind into an object, so a new type tells which.
    aval = jax.typeof(ref)
    return aval.kind != jax.ref.AbstractRef(aval.inner_aval, kind=NO_GRADIENT).kind


def merge_remedy(ref: jax.Ref) -> str:
    """What to do about a cell that the members of a map share and write."""
    if has_gradient(ref) and is_inexact(ref.dtype):
        return (
            "Return the value as an output and combine it outside, or pass it through an "
            "nn.Identity and collect it with cx.capture, or use scan to apply the writes in order. "
            'A State(..., merge="sum") or merge="mean" would combine them too, but it stops the '
            "gradient, so it cannot carry a loss."
        )
    return (
        'Declare how the writes combine, with State(..., merge="mean") or merge="sum", "max" or '
        '"min", or use scan to apply them in order.'
    )


def is_on_host(ref: jax.Ref) -> bool:
    return ref.aval.memory_space is jax.memory.Space.Host


def _copy_out(ref: jax.Ref) -> jax.Array:
    def copy(value: jax.Array) -> jax.Array:
        # As in a trace, a cell in host memory is read onto its devices.
        sharding = value.sharding.with_memory_kind("device") if is_on_host(ref) else value.sharding
        with _keeping_type(value):
            return _copier(sharding)(value)

    return from_buffer(ref, copy)


def from_buffer(ref: jax.Ref, read: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """`read` of a locked ref's buffer. If each process has all of it, none involves the others."""
    value = held(ref)
    if value.is_fully_addressable or not value.is_fully_replicated:
        return read(value)
    with _keeping_type(value):
        parts = [read(shard.data) for shard in value.addressable_shards]
        whole = placement.everywhere(value.sharding)
        return jax.make_array_from_single_device_arrays(parts[0].shape, whole, parts)


def check_width(ref: jax.Ref) -> None:
    if ref.dtype in placement.WIDE and not jax.enable_x64.value:
        raise TypeError(
            f"{describe(ref)} holds {ref.dtype}, which JAX would cut to 32 bits in this trace. "
            "Call it under jax.enable_x64(True)."
        )


def check_sharding(ref: jax.Ref, value: jax.Array) -> None:
    """Raises if the value is sharded, or varies, along a mesh axis where the ref does not."""
    aval, given = jax.typeof(ref).inner_aval, jax.typeof(value)
    if extra := placement.varying_axes(given) - placement.varying_axes(aval):
        remedy = merge_remedy(ref) if scope.current.varying else _MANUAL_REMEDY
        error = SharedWriteError(
            f"{describe(ref)} is shared by the devices of this shard_map, and they write "
            f"different values along {sorted(extra, key=str)}, as without a pmean. {remedy}"
        )
        if (cell := owners.get(id(ref))) is not None:
            error._written, error._axes = (cell, *cell._originals), extra
        raise error
    specs = zip(aval.sharding.spec, given.sharding.spec, strict=True)
    if any(ours != theirs and theirs is not None for ours, theirs in specs):
        raise ValueError(
            f"Writing a {given.str_short(True)} would change the sharding of {describe(ref)}, a "
            f"{aval.str_short(True)}. Use jax.sharding.reshard on the value, or cx.shard on the "
            "cell."
        )


def store_all(targets: Sequence[jax.Ref], values: Arrays, *, is_loading: bool = False) -> None:
    """Writes every value or, if one cannot be placed, none."""
    if targets and all(map(is_direct, targets)):
        adopt(targets, list(map(copy_for, targets, values)), is_loading=is_loading)
    else:
        for ref, value in zip(targets, values, strict=True):
            store(ref, value)


def zeros_like(ref: jax.Ref) -> jax.Array:
    with annotated_as(Use.NONE):
        return jnp.zeros_like(load(ref))


def copy_for(ref: jax.Ref, value: jax.Array) -> jax.Array:
    """A copy of `value` with the ref's sharding."""
    sharding = internals.held_array(ref).sharding
    with _keeping_type(value):
        if not isinstance(value, jax.Array) or value.sharding != sharding:
            value = placement.put(value, sharding)
        copy = _copier(sharding)(value)
        return copy if copy.committed else jax.device_put(copy, sharding)  # Under `disable_jit`.


def adopt(targets: Sequence[jax.Ref], values: Arrays, *, is_loading: bool = False) -> None:
    """Makes the values, which nobody else may hold, the refs' buffers."""
    mode_for().before_buffer_use()
    pending.before_write(targets, is_loading=is_loading)
    with locked(targets):
        pairs = zip(targets, values, strict=True)
        buffers = [x if pending.is_pending(ref) else internals.buffer_of(x) for ref, x in pairs]
        exhaust(map(setattr, *slots_of(targets), buffers))


def slots_of(targets: Iterable[jax.Ref]) -> tuple[list[object], list[str]]:
    """The objects and attribute names to map `getattr` or `setattr` over."""
    slots = [internals.buffer_slot(ref) for ref in targets]
    return [holder for holder, _ in slots], [name for _, name in slots]


def _stop_gradient(value: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(value) if is_traced(value) and is_inexact(value.dtype) else value


@functools.lru_cache(maxsize=256)
def _copier(sharding: jax.sharding.Sharding) -> Callable[[jax.Array], jax.Array]:
    def copy_cell(value: jax.Array) -> jax.Array:
        return value.copy()

    return jax.jit(copy_cell, out_shardings=sharding)
