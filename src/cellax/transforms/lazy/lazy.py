"""`lazy` and `create_sharded`: building a model from a trace of its factory."""

import contextlib
from collections.abc import Callable, Mapping

import jax
import numpy as np

from cellax.arguments.checks import check_callback
from cellax.arguments.transforms import check_rules
from cellax.base import placement
from cellax.base.messages import refuse
from cellax.base.numerics import is_traced
from cellax.base.placement import Sharding
from cellax.base.types import Aval, T
from cellax.core import pending, refs, scope
from cellax.core.cell import Cell
from cellax.core.protocol import (
    behind_placeholder,
    invalidate,
    is_valid,
    leave_pending,
    ref_of,
    traits,
)
from cellax.core.reach import reachable, reachable_cells
from cellax.private_jax import internals
from cellax.program.trace import Program, name_of, trace
from cellax.transforms.lazy.first_values import FirstValues
from cellax.transforms.lazy.followers import reinitializers
from cellax.transforms.lazy.recipe import Recipe
from cellax.trees.copying import rebuild
from cellax.trees.module import Module
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cells
from cellax.trees.shard import ShardingRule, SlotRule, check_eager, default_shardings, move, plan


def lazy(
    factory: Callable[[], T], rule: ShardingRule | None = None, *, slots: SlotRule | None = None
) -> T:
    """What `factory()` gives, but no cell has its value yet. It traces `factory`.

    `load` and `write` give values, straight on the devices that the rules name, as in `shard`. At
    its first use, a cell that got none has what `factory` would have given it. Optimiser state and
    slow copies are then made from their parameters as loaded.

    >>> cx.save("layer.safetensors", cx.nn.RMSNorm(2))
    >>> layer = cx.lazy(lambda: cx.nn.RMSNorm(2))
    >>> cx.load("layer.safetensors", layer)
    ([], [])
    """
    if slots is not None and rule is None:
        raise TypeError("slots needs a rule for the parameters too, such as lambda *_: jax.P().")
    return _build(factory, rule, slots, "lazy")


def create_sharded(
    factory: Callable[[], T], rule: ShardingRule, *, slots: SlotRule | None = None
) -> T:
    """Equal in value to `shard(factory(), rule)`, but no cell is ever whole on one device.

    >>> with jax.set_mesh(jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))):
    ...     layer = cx.create_sharded(lambda: cx.nn.RMSNorm(16), lambda path, cell: jax.P("x"))
    >>> layer.weight.sharding.shard_shape((16,))
    (2,)
    """
    check_rules(rule, slots)
    tree = _build(factory, rule, slots, "create_sharded")
    pending.before_use(ref_of(cell) for _, cell in reachable_cells(tree) if is_valid(cell))
    return tree


def _build(
    factory: Callable[[], T], rule: ShardingRule | None, slots: SlotRule | None, action: str
) -> T:
    check_eager(action)
    if isinstance(factory, Module):
        refuse("factory", factory, "a function that builds the model, such as lambda: Net(rng)")
    check_callback("factory", factory, "", "model")
    if rule is not None:
        check_rules(rule, slots)
    mesh = None if jax.sharding.get_mesh().empty else jax.sharding.get_mesh()
    with jax.set_mesh(placement.automatic_mesh(mesh) if mesh and rule else mesh):
        program, tree, made, plain = _trace(factory, action, on_own_mesh=rule is not None)
    warn_of_hidden_cells(tree, action)
    if not cells(tree):
        raise ValueError(f"{program.name} returns no cells. For plain arrays, use cx.wrap.")

    types = dict(zip(made, program.output_types, strict=False))
    if rule is None:
        defaults = {cell: _by_default(aval, mesh) for cell, aval in types.items()}
        shardings = default_shardings(tree, defaults)
    else:
        shardings = plan(tree, rule, slots)
    everywhere = placement.everywhere(next(iter(shardings.values())))

    # Compute now what cannot be lazy: plain arrays, and writes to cells that existed before.
    # Devices that only compile can hold none of these, so then they stay on the default device.
    target = None if internals.only_compiles(everywhere) else everywhere
    recipe = Recipe(program, mesh if target and not rule else None)
    outer = [behind_placeholder(ref) for ref in program.refs]
    if action == "lazy":
        recipe.own_constants()
    recipe.run_callbacks(lambda i: refs.load(outer[i]))
    now = range(len(made), len(made) + len(plain) + len(program.written))
    results = recipe.compute(now, lambda i: refs.load(outer[i]), [target] * len(now))
    needed = recipe.needed_state(range(len(made))) if outer else []
    origin = FirstValues(recipe, made, {i: refs.load(outer[i]) for i in needed})
    if target and (mesh or rule):
        results[: len(plain)] = [placement.put(x, everywhere) for x in results[: len(plain)]]
    tree = _with_arrays(tree, dict(zip(map(id, plain), results, strict=False)), action)
    refs.store_all([outer[i] for i in program.written], results[len(plain) :])

    for cell, aval in types.items():
        leave_pending(cell, aval, shardings.get(cell, everywhere), origin)
    if rule is not None:
        move(shardings)
    for reinit in reinitializers(tree, types) if action == "lazy" else ():
        origin.add_reinitializer(trace(reinit, []), mesh)
    return tree


def _trace(
    factory: Callable[[], T], action: str, *, on_own_mesh: bool
) -> tuple[Program, T, list[Cell], list[jax.Array]]:
    """The program gives the values of the cells that it made, then the tree's plain arrays."""
    first_serial, trees, made, plain = next(scope.serials), [], [], []

    def build(*_: object) -> list[jax.Array]:
        trees.append(factory())
        for _path, held in reachable(trees[0]):
            if not isinstance(held, Cell):
                plain.append(held)
            elif is_valid(held) and traits(held).serial > first_serial and is_traced(ref_of(held)):
                made.append(held)
        values = [cell.get() for cell in made]
        for cell in made:
            invalidate(cell, f"is being made by {action}, and has no value yet")
        return [*values, *plain]

    # We keep the tracers of plain arrays on purpose, to find them in the tree afterwards.
    other_mesh = scope.on_another_mesh() if on_own_mesh else contextlib.nullcontext()
    with other_mesh, jax.check_tracer_leaks(False):
        return trace(build, [], name=name_of(factory)), trees[0], made, plain


def _by_default(aval: Aval, mesh: jax.sharding.Mesh | None) -> Sharding:
    if mesh is not None:
        return jax.NamedSharding(mesh, aval.sharding.spec if any(aval.sharding.spec) else jax.P())
    return jax.device_put(np.False_).sharding


def _with_arrays(tree: T, arrays: Mapping[int, jax.Array], action: str) -> T:
    tree = rebuild(tree, lambda _, leaf: arrays.get(id(leaf), leaf)) if arrays else tree
    for path, held in reachable(tree) if arrays else ():
        if is_traced(held):
            raise TypeError(
                f"'{path}' keeps an array in a closure or plain object, where {action} cannot put "
                "it. Make it an attribute, or compute it with NumPy."
            )
    return tree
