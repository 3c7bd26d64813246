"""The pure function of an atomic call: it reaches the verdict, then picks old values or new.

On a CPU the new values are computed inside a branch, where they update in place. A GPU would make
the host wait for a branch, and fuses a select into the update for free.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from cellax.base import placement
from cellax.base.placement import as_type
from cellax.base.types import Arrays, PyTree
from cellax.base.wide_sums import is_narrow
from cellax.core.protocol import cell_of, known_sharding, runs_on_cpu, traits
from cellax.core.refs import is_on_host
from cellax.diagnose.replay import drawn_from, packed
from cellax.program.annotations import Checked, annotate_arrays
from cellax.program.primitives import Role, lookup
from cellax.program.trace import Program
from cellax.transforms.atomic import finite_check
from cellax.transforms.atomic.deferring import Deferred
from cellax.transforms.atomic.in_turns import InTurns


def all_or_none(
    program: Program,
    checked: list[int],
    names: tuple[str, ...],
    has_check: bool,
    state: list[jax.Array],
    arrays: list[jax.Array],
) -> tuple[PyTree, Arrays]:
    """`checked` has the indices of the cells that the default verdict looks at."""
    undone = [i for i in program.written if _rolls_back(program.refs[i])]
    kept = [i for i in program.written if i not in undone]
    keys = packed([state[i] for i in drawn_from(program)], names)
    on_cpu, on_host = runs_on_cpu(program.refs), {i for i in undone if is_on_host(program.refs[i])}
    uses_branch, takes_turns = on_cpu and not on_host, bool(on_host and checked)

    def pure() -> tuple[Any, list[jax.Array]]:
        outputs, new = program(state, arrays)
        changes = dict(zip(program.written, new, strict=True))
        return (outputs, [changes[i] for i in kept]), [changes[i] for i in undone]

    def may_wait(eqn: JaxprEqn) -> bool:
        # The default verdict needs every new value, so it computes what waits twice.
        return (uses_branch or takes_turns) and (not checked or _is_cheap_and_exact(eqn))

    deferred = Deferred(pure, [state[i] for i in undone], may_wait, on_cpu)
    outputs, kept_values = deferred.early
    logs = {undone[n]: log for n, log in deferred.logs.items()}
    final = dict(zip(kept, kept_values, strict=True))
    unlogged = {i: n for n, i in enumerate(undone) if i not in logs}
    new = dict(final)
    if checked or logs or not uses_branch:
        new.update(zip(undone, deferred.late(range(len(undone))), strict=True))
    rows = {i: log.close(new[i]) for i, log in logs.items()}

    def mask_of(i: int, old: jax.Array, new: jax.Array) -> jax.Array:
        return finite_check.row_mask((old, new), known_sharding(program.refs[i]))

    turns = InTurns(deferred, state, unlogged, on_host) if takes_turns else None
    pairs = {i: rows.get(i, (state[i], new[i])) for i in checked}
    if not checked:
        is_refused, flags = jnp.asarray(False), jnp.zeros(0, bool)
    elif uses_branch:
        is_refused, flags = finite_check.flags_by_bits(list(pairs.values()))
    else:
        masks = turns.map(mask_of, pairs) if turns else {}
        masks |= {i: mask_of(i, *pair) for i, pair in pairs.items() if i not in masks}
        is_refused, flags = finite_check.flags_by_stacks([masks[i] for i in checked])
    flags = _on_any_device(flags) if checked else flags
    ok = ~_on_any_device(~outputs[-1] if has_check else is_refused)
    where = flags[:0]
    annotate_arrays(Checked(names), [ok, flags, where, *(new[i] for i in checked)])

    if uses_branch and unlogged:
        accept = functools.partial(deferred.late, list(unlogged.values()))
        picked = jax.lax.cond(ok, accept, lambda: [state[i] for i in unlogged])
        final.update(zip(unlogged, picked, strict=True))
    elif turns:
        final |= turns.map(lambda _, old, new: jnp.where(ok, new, old), unlogged, after=ok)
    final |= {i: jnp.where(ok, new[i], state[i]) for i in unlogged if i not in final}
    final |= {i: log.settled(ok) for i, log in logs.items()}
    return (outputs, (ok, flags, where, keys)), [final[i] for i in program.written]


def _is_cheap_and_exact(eqn: JaxprEqn) -> bool:
    """XLA may skip the rounding to a narrow float in one copy of an equation, and not the other."""
    types: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    is_cheap = lookup(eqn).role is Role.ELEMENTWISE
    return is_cheap and not any(is_narrow(aval.dtype) for aval in types)


def _rolls_back(ref: jax.Ref) -> bool:
    cell = cell_of(ref)
    return cell is None or traits(cell).rollback


def _on_any_device(flag: jax.Array) -> jax.Array:
    """Inside `shard_map`, the devices share one verdict."""
    axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if not axes:
        return flag
    count = flag.astype(jnp.int32)
    return jax.lax.pmax(as_type(count, placement.varying_type(jax.typeof(count), axes)), axes) > 0
