"""`shard`: moving cells to where rules say, which nothing else does."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.arguments.checks import check_live, no_cells_in
from cellax.arguments.transforms import check_rules
from cellax.base import numerics, placement
from cellax.base.placement import Sharding
from cellax.base.types import PyTree, T
from cellax.base.warning import warn
from cellax.core import refs
from cellax.core.cell import Cell
from cellax.core.opaque import Composite
from cellax.core.protocol import describe, rebind, ref_of, stack_depths, traits, type_of
from cellax.private_jax import internals
from cellax.trees import paths
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cells
from cellax.trees.stack.rows import refuse_rows

ShardingRule = Callable[[str, Cell], Sharding | jax.P]
SlotRule = Callable[[str, Cell], Sharding | jax.P | None]


_seen_by_a_rule = weakref.WeakSet[Cell]()


def shard(tree: T, rule: ShardingRule, *, slots: SlotRule | None = None) -> T:
    """Moves each cell, in place, to `rule(path, cell)`, and returns `tree`.

    The rule gives a `Sharding`, or a `PartitionSpec` on the mesh of `jax.set_mesh`. Optimiser
    slots and slow copies follow their parameter, and the rule is not asked about them, unless that
    is outside `tree` and no rule has placed it. `slots(path, cell)` places them apart, unless it
    gives None. Scalar slots reach neither rule.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     w = cx.shard(cx.Param(jnp.ones(16)), lambda path, cell: jax.P("x"))
    >>> w.sharding.shard_shape(w.shape)
    (2,)
    """
    check_eager("shard")
    check_rules(rule, slots)
    _warn_of_nothing_to_move(tree)
    warn_of_hidden_cells(tree, "shard")
    move(plan(tree, rule, slots))
    return tree


def beside(cell: Cell, value: ArrayLike) -> jax.Array:
    """Puts `value` on the cell's devices, sharded as an optimiser's slot for that cell would be."""
    array = jnp.asarray(value)
    if not refs.is_direct(ref_of(cell)):
        return array
    return placement.put(array, placement.following(cell.sharding, cell.shape, array.shape))


def like(cell: Cell, value: jax.Array) -> jax.Array:
    """`value` in the cell's explicit sharding, since a slot's may differ from its parameter's."""
    aval, given = type_of(cell), jax.typeof(value)
    if value.shape == aval.shape and tuple(given.sharding.spec) != tuple(aval.sharding.spec):
        value = jax.sharding.reshard(value, aval.sharding)
    return value


def _warn_of_nothing_to_move(tree: PyTree) -> None:
    leaves = [leaf for _, leaf in paths.leaves(tree, lambda _, node: isinstance(node, Composite))]
    if leaves and all(map(numerics.is_array, leaves)):
        warn(no_cells_in("tree", tree))
    else:
        check_live("tree", tree)


def check_eager(name: str) -> None:
    if not internals.is_eager():
        raise RuntimeError(f"{name} moves values, so call it outside every transform.")


def plan(tree: PyTree, rule: ShardingRule, slots: SlotRule | None) -> dict[Cell, Sharding]:
    """The new sharding of every cell, checked. Nothing has moved yet."""
    sources, found = dict(_followers(tree)), cells(tree)
    refuse_rows(found, "shard", "")
    metrics = {path: cell for path, cell in found.items() if not traits(cell).saved}
    found = {path: cell for path, cell in found.items() if path not in metrics}
    inside = set(found.values())
    following = {cell for cell, s in sources.items() if s in inside or s in _seen_by_a_rule}
    shardings = {}
    for path, cell in found.items():
        if cell in sources and not cell.ndim:
            continue
        answer = slots(path, cell) if slots and cell in sources else None
        if answer is not None or cell not in following:
            shardings[cell] = _checked(rule(path, cell) if answer is None else answer, path, cell)
    for cell in inside - shardings.keys() - following if shardings else ():
        # A counter whose parameter has no sharding goes where the other slots go.
        shardings[cell] = placement.everywhere(next(iter(shardings.values())))
    shardings = _completed(shardings, sources, found.values())
    return shardings | {cell: _near(cell, path, found, shardings) for path, cell in metrics.items()}


def _near(
    metric: Cell, path: str, others: Mapping[str, Cell], shardings: Mapping[Cell, Sharding]
) -> Sharding:
    """A metric takes the nearest cell's sharding along a stack's axes, and is else replicated."""
    if not others:
        mesh = jax.sharding.get_mesh()
        return metric.sharding if mesh.empty else jax.NamedSharding(mesh, jax.P())

    def stack_lengths(cell: Cell, at: str) -> tuple[int, ...]:
        return cell.shape[: len(stack_depths(cell, at))]

    def nearness(at: str) -> tuple[int, int]:
        axes = _common_length(stack_lengths(metric, path), stack_lengths(others[at], at))
        return axes, _common_length(paths.parts_of(path), paths.parts_of(at))

    nearest = max(others, key=nearness)
    sharding, stack_axes = shardings[others[nearest]], nearness(nearest)[0]
    if stack_axes and isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=jax.P(*sharding.spec[:stack_axes])).with_memory_kind("device")
    return placement.everywhere(sharding)


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return max(n for n in range(len(a) + 1) if a[:n] == b[:n])


def default_shardings(tree: PyTree, shardings: Mapping[Cell, Sharding]) -> dict[Cell, Sharding]:
    """`shardings`, with slots and slow copies sharded like their parameters."""
    sources = dict(_followers(tree))
    own = {cell: sharding for cell, sharding in shardings.items() if cell not in sources}
    return _completed(own, sources, [*cells(tree).values(), *shardings])


def _completed(
    shardings: dict[Cell, Sharding], sources: Mapping[Cell, Cell], wanted: Iterable[Cell]
) -> dict[Cell, Sharding]:
    def settle(cell: Cell) -> Sharding:
        if cell not in shardings and cell in sources:
            source = sources[cell]
            shardings[cell] = placement.following(settle(source), source.shape, cell.shape)
        return shardings.get(cell) or cell.sharding

    return {cell: settle(cell) for cell in wanted}


def _followers(tree: PyTree) -> Iterator[tuple[Cell, Cell]]:
    for _, node, _ in paths.walk(tree):
        if isinstance(node, Composite):
            yield from node._cx_followers()


def _checked(answer: object, path: str, cell: Cell) -> Sharding:
    subject = f"The rule gives {answer!r} for '{path}', which is {describe(cell)}"
    if not isinstance(answer, Sharding | jax.P):
        raise TypeError(f"{subject}. Give a PartitionSpec or a Sharding; jax.P() replicates.")
    mesh = jax.sharding.get_mesh()
    if isinstance(answer, jax.P) and mesh.empty:
        raise ValueError(
            f"{subject}, but no mesh is set. Use jax.set_mesh(mesh), or give a NamedSharding."
        )
    try:
        sharding = jax.NamedSharding(mesh, answer) if isinstance(answer, jax.P) else answer
        if isinstance(sharding, jax.NamedSharding):
            sharding.check_compatible_aval(cell.shape)
        sharding.shard_shape(cell.shape)
    except Exception as error:
        raise ValueError(
            f"{subject} of shape {cell.shape}, and that does not fit. Name only axes of the mesh, "
            f"each on a length that it divides. JAX says: {error}"
        ) from error
    if sharding.memory_kind not in (None, "device") and not internals.has_host_refs():
        raise ValueError(f"{subject}, but JAX {jax.__version__} has no refs in host memory.")
    return sharding


def move(shardings: Mapping[Cell, Sharding]) -> None:
    _seen_by_a_rule.update(shardings)
    moving = {cell: sharding for cell, sharding in shardings.items() if cell.sharding != sharding}
    if not moving:
        return
    with refs.locked(ref_of(cell) for cell in moving), jax.set_mesh(None):
        # The sharding is part of a ref's type, so the cell gets a new ref, and every trace that
        # holds the old one must go.
        try:
            for cell, sharding in moving.items():
                rebind(cell, placement.put(cell.get(), sharding))
        finally:
            jax.clear_caches()
