"""`shard` and `create_sharded`: the only things that decide where a cell lies."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from cellax.core import boundary, numerics, placement, private_jax, refs, scope, views
from cellax.core.cell import Cell
from cellax.core.opaque import Composite
from cellax.core.placement import Sharding
from cellax.core.reach import reachable
from cellax.trees import paths
from cellax.trees.copying import rebuild
from cellax.trees.tree import cells

T = TypeVar("T")
Rule = Callable[[str, Cell], Any]


def shard(tree: T, rule: Rule) -> T:
    """Moves each cell, in place, to `rule(path, cell)`, and returns `tree`.

    The rule gives a `Sharding`, or a `PartitionSpec` on the mesh of `jax.set_mesh`. Optimiser
    slots and slow copies follow their parameter, and the rule is not asked about them.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     w = cx.shard(cx.Param(jnp.ones(16)), lambda path, cell: jax.P("x"))
    >>> w.sharding.shard_shape(w.shape)
    (2,)
    """
    _check_eager("shard")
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
    first_serial, made, born, plain = next(scope.serials), [], [], []

    def build(*_: Any) -> list[Any]:
        made.append(factory())
        for _path, held in reachable(made[0]):
            if not isinstance(held, Cell):
                plain.append(held)
            elif held._serial > first_serial and numerics.is_traced(held._ref):
                born.append(held)
        values = [cell.get() for cell in born]
        for cell in born:
            cell._retire("is being made by create_sharded, and has no value yet")
        return [*values, *plain]

    # On automatic axes, XLA works out from the results how to split all that leads to them.
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None if mesh.empty else _automatic(mesh)), scope.viewing():
        program = boundary.trace(build, [], name=boundary.name_of(factory))
    plan = _plan(made[0], rule)
    if not plan:
        raise ValueError(
            f"{program.name} returns no cells to shard. For plain arrays, use cx.wrap."
        )
    everywhere = placement.following(next(iter(plan.values())), (0,), ())
    targets = [*(plan.get(cell, everywhere) for cell in born), *[everywhere] * len(plain)]
    outer = [views.behind_view(ref) for ref in program.refs]

    def run(state: list[Any], consts: list[Any]) -> Any:
        program.consts = consts
        return program(state, [])

    inputs = jax.tree.map(
        lambda x: placement.place(x, _loosened(everywhere)),
        ([refs.load(r) for r in outer], program.consts),
    )
    with jax.set_mesh(None):
        values, new = jax.jit(run, out_shardings=([*map(_loosened, targets)], None))(*inputs)
    values = [jax.device_put(value, target) for value, target in zip(values, targets, strict=True)]
    refs.store_all([outer[i] for i in program.written], new)
    for cell in born:
        cell._bind(refs.create(values.pop(0), cell._kind, stay=True))
    _move(plan)
    return _with_arrays(made[0], dict(zip(map(id, plain), values, strict=True)))


def _with_arrays(tree: Any, arrays: Mapping[int, jax.Array]) -> Any:
    tree = rebuild(tree, lambda _, leaf: arrays.get(id(leaf), leaf)) if arrays else tree
    for path, held in reachable(tree):
        if numerics.is_traced(held):
            raise TypeError(
                f"'{path}' keeps an array in a closure or plain object, where create_sharded "
                "cannot put it. Make it an attribute, or compute it with NumPy."
            )
    return tree


def _automatic(mesh: Any) -> Any:
    return jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    )


def _loosened(sharding: Any) -> Sharding:
    return (
        sharding.update(mesh=_automatic(sharding.mesh))
        if isinstance(sharding, jax.NamedSharding)
        else sharding
    )


def _check_eager(name: str) -> None:
    if not private_jax.is_eager():
        raise RuntimeError(f"{name} moves values, so call it outside every transform.")


def _plan(tree: Any, rule: Rule) -> dict[Cell, Sharding]:
    """The new sharding of every cell, checked. Nothing has moved yet."""
    leaders = dict(_followers(tree))
    found = cells(tree)
    plan = {
        cell: _checked(rule(path, cell), path, cell)
        for path, cell in found.items()
        if cell not in leaders
    }

    def settle(cell: Cell) -> Sharding:
        if cell not in plan and cell in leaders:
            leader = leaders[cell]
            plan[cell] = placement.following(settle(leader), leader.shape, cell.shape)
        return plan.get(cell) or cell.sharding

    return {cell: settle(cell) for cell in found.values()}


def _followers(node: Any) -> Iterator[tuple[Cell, Cell]]:
    if isinstance(node, Composite):
        yield from node._cx_followers()
    for _, child in paths.branches(node) or ():
        yield from _followers(child)


def _checked(answer: Any, path: str, cell: Cell) -> Sharding:
    subject = f"The rule gives {answer!r} for '{path}', which is {cell._describe()}"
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
    moving = {cell: sharding for cell, sharding in plan.items() if cell.sharding != sharding}
    if not moving:
        return
    with refs.turn(cell._live_ref() for cell in moving), jax.set_mesh(None):
        # The sharding is part of a ref's type, so the cell gets a new ref, and every trace that
        # holds the old one must go.
        refs.generation[0] += 1
        try:
            for cell, sharding in moving.items():
                ref = refs.create(
                    placement.place(refs.load(cell._live_ref()), sharding), cell._kind, stay=True
                )
                cell._retire("is being moved")
                cell._bind(ref)
        finally:
            jax.clear_caches()
