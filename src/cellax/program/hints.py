"""Notes for errors that JAX raises about a ref while we trace: which cell, and what to do."""

import contextlib
import re
from collections.abc import Iterator

import jax

from cellax.core.protocol import cell_of, describe
from cellax.core.scope import Scope


@contextlib.contextmanager
def hinting(traced: Scope) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = next((h for pattern, h in _HINTS if re.search(pattern, str(error))), None)
        # Only the innermost trace adds a note, since it knows which cell was used last.
        if hint and not hasattr(error, "cellax_hint") and (note := hint(traced)):
            error.add_note(note)
            vars(error)["cellax_hint"] = note
        raise


def _meshes(traced: Scope) -> str | None:
    by_mesh = {jax.typeof(ref).sharding.mesh: ref for ref in reversed(traced.accessed.values())}
    found = [f"{describe(ref)} is on {mesh}" for mesh, ref in by_mesh.items()]
    return f"{', and '.join(found)}. Move them to one mesh with cx.shard." if found else None


def _shard_map(traced: Scope) -> str | None:
    return f"jax.shard_map cannot use {_last_used(traced)}. Use cx.shard_map."


def _solver(traced: Scope) -> str | None:
    if not traced.accessed:
        return None
    return (
        f"This may be because a solver or another transform of JAX uses {_last_used(traced)}. "
        "Give it values in place of cells: cx.read(model), taken inside the loss."
    )


def _vmap(traced: Scope) -> str | None:
    # Inside a `jax.jit` that was traced earlier, we do not see the write.
    written = "a cell" if traced.last_written is None else describe(traced.last_written)
    return (
        f"jax.vmap cannot write to {written}, and nor can jax.jacfwd and jax.hessian, which build "
        "on it. Use cx.vmap, cx.jacfwd or cx.hessian."
    )


def _last_used(traced: Scope) -> str:
    cells = [ref for ref in traced.accessed.values() if cell_of(ref) is not None]
    return describe(cells[-1]) if cells else "a cell"


_HINTS = [
    (r"(?i)mesh.* should (match|be equal)", _meshes),
    (r"unbatched array reference", _vmap),
    (r"'AbstractRef' object has no attribute 'nospec'", _shard_map),
    # JAX 0.12 fails with the last of these as it prints the one before.
    (r"(?s)^(?!Leaked).*(Ref\{|AbstractRef|core\.Ref|JaxprInputEffect|'Fake' object)", _solver),
]
