"""`shard` and `create_sharded`: the only things that decide where a cell lies."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cellax.core import numerics, placement, refs, scope
from cellax.core.cell import Cell
from cellax.core.opaque import Composite
from cellax.core.placeholders import behind_placeholder
from cellax.core.placement import Sharding
from cellax.core.protocol import describe, invalidate, is_valid, rebind, ref_of, traits
from cellax.core.reach import reachable
from cellax.core.types import PyTree
from cellax.private_jax import internals
from cellax.program.trace import name_of, trace
from cellax.trees import paths
from cellax.trees.copying import rebuild
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cells

T = TypeVar("T")
Rule = Callable[[str, Cell], Sharding | jax.P]


_placed = weakref.WeakSet[Cell]()  # The cells that a rule has been asked about.


def shard(tree: T, rule: Rule) -> T:
    """Moves each cell, in place, to `rule(path, cell)`, and returns `tree`.

    The rule gives a `Sharding`, or a `PartitionSpec` on the mesh of `jax.set_mesh`. Optimiser
    slots and slow copies follow their parameter, and the rule is not asked about them, unless that
    is outside `tree` and no rule has placed it.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     w = cx.shard(cx.Param(jnp.ones(16)), lambda path, cell: jax.P("x"))
    >>> w.sharding.shard_shape(w.shape)
    (2,)
    """
    _check_eager("shard")
    warn_of_hidden_cells(tree, "shard")
    _move(_plan(tree, rule))
    return tree


def create_sharded(factory: Callable[[], T], rule: Rule) -> T:
    """Equal in value to `shard(factory(), rule)`, but no cell is ever whole on one device.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     layer = cx.create_sharded(lambda: cx.nn.RMSNorm(16), lambda path, cell: jax.P("x"))
    >>> layer.weight.sharding.shard_shape((16,))
    (2,)
    """
    _check_eager("create_sharded")
    first_serial, made, local, plain = next(scope.serials), [], [], []

    def build(*_: object) -> list[jax.Array]:
        made.append(factory())
        for _path, held in reachable(made[0]):
            if not isinstance(held, Cell):
                plain.append(held)
            elif (
                is_valid(held)
                and traits(held).serial > first_serial
                and numerics.is_traced(ref_of(held))
            ):
                local.append(held)
        values = [cell.get() for cell in local]
        for cell in local:
            invalidate(cell, "is being made by create_sharded, and has no value yet")
        return [*values, *plain]

    # On automatic axes, XLA works out from the results how to split all that leads to them.
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None if mesh.empty else _automatic(mesh)), scope.on_another_mesh():
        program = trace(build, [], name=name_of(factory))
    warn_of_hidden_cells(made[0], "create_sharded")
    plan = _plan(made[0], rule)
    if not plan:
        raise ValueError(
            f"{program.name} returns no cells to shard. For plain arrays, use cx.wrap."
        )
    everywhere = placement.following(next(iter(plan.values())), (0,), ())
    targets = [*(plan.get(cell, everywhere) for cell in local), *[everywhere] * len(plain)]
    outer = [behind_placeholder(ref) for ref in program.refs]

    def pure(state: list[jax.Array], consts: list[jax.Array]) -> PyTree:
        program.consts = consts
        return program(state, [])

    inputs = jax.tree.map(
        lambda x: placement.place(x, _loosened(everywhere)),
        ([refs.load(r) for r in outer], program.consts),
    )
    with jax.set_mesh(None):
        values, new = jax.jit(pure, out_shardings=([*map(_loosened, targets)], None))(*inputs)
    values = [jax.device_put(value, target) for value, target in zip(values, targets, strict=True)]
    refs.store_all([outer[i] for i in program.written], new)
    for cell in local:
        rebind(cell, values.pop(0))
    _move(plan)
    return _with_arrays(made[0], dict(zip(map(id, plain), values, strict=True)))


def beside(cell: Cell, value: ArrayLike) -> jax.Array:
    """`value`, on the devices where a cell that goes with this one belongs."""
    array = jnp.asarray(value)
    if not refs.is_direct(ref_of(cell)):
        return array
    return placement.place(array, placement.following(cell.sharding, cell.shape, array.shape))


def _with_arrays(tree: PyTree, arrays: Mapping[int, jax.Array]) -> PyTree:
    tree = rebuild(tree, lambda _, leaf: arrays.get(id(leaf), leaf)) if arrays else tree
    for path, held in reachable(tree):
        if numerics.is_traced(held):
            raise TypeError(
                f"'{path}' keeps an array in a closure or plain object, where create_sharded "
                "cannot put it. Make it an attribute, or compute it with NumPy."
            )
    return tree


def _automatic(mesh: Any) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    )


def _loosened(sharding: Sharding) -> Sharding:
    return (
        sharding.update(mesh=_automatic(sharding.mesh))
        if isinstance(sharding, jax.NamedSharding)
        else sharding
    )


def _check_eager(name: str) -> None:
    if not internals.is_eager():
        raise RuntimeError(f"{name} moves values, so call it outside every transform.")


def _plan(tree: PyTree, rule: Rule) -> dict[Cell, Sharding]:
    """The new sharding of every cell, checked. Nothing has moved yet."""
    sources, found = dict(_followers(tree)), cells(tree)
    inside = set(found.values())

    def has_placed_source(cell: Cell) -> bool:
        source = sources.get(cell)
        return source is not None and (source in inside or source in _placed)

    plan = {
        cell: _checked(rule(path, cell), path, cell)
        for path, cell in found.items()
        if cell not in sources or (cell.ndim and not has_placed_source(cell))
    }
    for cell in inside - plan.keys() if plan else ():
        if not has_placed_source(cell):  # A counter goes where the other slots go.
            other, sharding = next(iter(plan.items()))
            plan[cell] = placement.following(sharding, other.shape, ())

    def settle(cell: Cell) -> Sharding:
        if cell not in plan and cell in sources:
            source = sources[cell]
            plan[cell] = placement.following(settle(source), source.shape, cell.shape)
        return plan.get(cell) or cell.sharding

    return {cell: settle(cell) for cell in found.values()}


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
    return sharding


def _move(plan: Mapping[Cell, Sharding]) -> None:
    _placed.update(plan)
    moving = {cell: sharding for cell, sharding in plan.items() if cell.sharding != sharding}
    if not moving:
        return
    with refs.locked(ref_of(cell) for cell in moving), jax.set_mesh(None):
        # The sharding is part of a ref's type, so the cell gets a new ref, and every trace that
        # holds the old one must go.
        try:
            for cell, sharding in moving.items():
                rebind(cell, placement.place(cell.get(), sharding))
        finally:
            jax.clear_caches()
