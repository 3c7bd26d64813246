"""A ref's type holds its mesh, so on another mesh a cell shows a placeholder: a ref of no value."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import jax

from cellax.base import placement
from cellax.core import refs
from cellax.private_jax import internals

if TYPE_CHECKING:
    from cellax.core.cell import Cell


def placeholder(cell: "Cell", ref: jax.Ref, varying: tuple[Hashable, ...]) -> jax.Ref:
    """What stands for the cell's `ref` on the current mesh. It lasts: cached traces may keep it."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes and (mesh.empty or not cell._aval.sharding.mesh.explicit_axes):
        return ref  # It fits, and a trace that keeps it may later run for real.
    if (mesh, varying) not in cell._placeholders:
        own = cell._aval.sharding
        spec = placement.without_axes(own.spec, set(own.mesh.axis_names) - set(mesh.explicit_axes))
        aval = cell._aval.update(sharding=jax.NamedSharding(mesh, spec))
        ref_type = jax.ref.AbstractRef(placement.varying_type(aval, varying), kind=cell._kind)
        made = cell._placeholders[mesh, varying] = internals.placeholder_ref(ref_type)
        refs.owners[id(made)] = cell
    return cell._placeholders[mesh, varying]


def behind_placeholder(ref: jax.Ref) -> jax.Ref:
    cell = refs.owners.get(id(ref))
    return ref if cell is None else cell._live_ref()
