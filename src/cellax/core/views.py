"""A ref's type holds its mesh, so a trace on another mesh sees a cell through a view."""

from typing import Any

import jax

from cellax.core import placement, private_jax
from cellax.core.refs import Ref, owner_of, owners


def view(cell: Any, varying: tuple[Any, ...]) -> Ref:
    """What stands for a cell's ref on the current mesh. It lasts, as cached traces may keep it."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes and (mesh.empty or not cell._aval.sharding.mesh.explicit_axes):
        return cell._ref  # It fits, and a trace that keeps it may later run for real.
    if (mesh, varying) not in cell._views:
        own = cell._aval.sharding
        spec = placement.without_axes(own.spec, set(own.mesh.axis_names) - set(mesh.explicit_axes))
        aval = cell._aval.update(sharding=jax.NamedSharding(mesh, spec))
        aval = jax.ref.AbstractRef(placement.varying_type(aval, varying), kind=cell._kind)
        ref = cell._views[mesh, varying] = private_jax.placeholder_ref(aval)
        owners[id(ref)] = cell
    return cell._views[mesh, varying]


def behind_view(ref: Ref) -> Ref:
    cell = owner_of(ref)
    return ref if cell is None else cell._live_ref()
