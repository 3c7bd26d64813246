"""A loop outside `jit` is traced on each call. A trace seen before is not lowered again."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from cellax.base.types import Arrays, PyTree
from cellax.core import refs
from cellax.core.refs import Use
from cellax.program.fingerprint import fingerprint
from cellax.program.trace import Program, trace_call, types_of
from cellax.runtime.cache import RecentCache
from cellax.runtime.executable import Executable
from cellax.runtime.lowering import Calls, jit_on_buffers
from cellax.runtime.run import Pure, as_array, may_compile, run
from cellax.runtime.signature import settings_token


class _CachedLoop(NamedTuple):
    """The whole loop, without the refs and constants of the call that made it."""

    program: Program
    calls: Calls
    ref_indices: list[int]
    const_indices: list[int]


_recent = RecentCache[_CachedLoop](256)


def run_loop(
    body: Program,
    settings: Hashable,
    state: Sequence[jax.Ref],
    uses: Sequence[Use],
    pure: Pure,
    arrays: Arrays,
) -> PyTree:
    """`run(..., compiled=True)`, for a `pure` that follows from `body` and `settings` alone and
    takes no derivative."""
    traced = fingerprint(body.jaxpr) if may_compile() else None
    if traced is None:
        return run(state, uses, pure, arrays, compiled=True)
    arrays = list(map(as_array, arrays))
    index_of = {id(ref): i for i, ref in enumerate(state)}
    buffers = map(getattr, *refs.slots_of(state))
    cells = [(index_of[id(r)], r.aval, b.sharding) for r, b in zip(state, buffers, strict=True)]
    consts = {id(const): i for i, const in enumerate(body.consts)}
    key = traced, settings, settings_token(), *uses, *body.uses, *cells, *types_of(arrays)

    if (known := _recent.find(key)) is not None:
        program = dataclasses.replace(
            known.program,
            refs=[state[i] for i in known.ref_indices],
            consts=[body.consts[i] for i in known.const_indices],
        )
        return program.outputs.fill(Executable(program, known.calls, arrays)(arrays))

    program, arrays = trace_call(lambda *given: run(state, uses, pure, given), tuple(arrays), {})
    executable = Executable(program, jit_on_buffers(program, donate=False), arrays)
    if consts.keys() == set(map(id, program.consts)):
        ref_indices = [index_of[id(ref)] for ref in program.refs]
        const_indices = [consts[id(const)] for const in program.consts]
        bare = dataclasses.replace(program, refs=[], consts=[])
        _recent.keep(key, _CachedLoop(bare, executable.calls, ref_indices, const_indices))
    return program.outputs.fill(executable(arrays))
