"""Notes for errors that JAX raises about a ref while we trace: which cell, and what to do."""

import contextlib
import re
from collections.abc import Iterator

import jax

from cellax.core.jax_errors import add_hint
from cellax.core.protocol import cell_of, describe
from cellax.core.scope import Scope


@contextlib.contextmanager
def hinting(traced: Scope) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = next((h for pattern, h in _HINTS if re.search(pattern, str(error))), None)
        if hint and (note := hint(traced)):
            add_hint(error, note)
        raise


def _meshes(traced: Scope) -> str | None:
    by_mesh = {jax.typeof(ref).sharding.mesh: ref for ref in reversed(traced.accessed.values())}
    found = [f"{describe(ref)} is on {mesh}" for mesh, ref in by_mesh.items()]
    return f"{', and '.join(found)}. Move them to one mesh with cx.shard." if found else None


def _solver(traced: Scope) -> str | None:
    if not traced.accessed:
        return None
    return (
        f"This may be because a solver or another transform of JAX uses {_last_used(traced)}. "
        "Give it values in place of cells: cx.read(model), taken inside the loss."
    )


def _last_used(traced: Scope) -> str:
    cells = [ref for ref in traced.accessed.values() if cell_of(ref) is not None]
    return describe(cells[-1]) if cells else "a cell"


_HINTS = [
    (r"(?i)mesh.* should (match|be equal)", _meshes),
    # JAX 0.12 fails with the last of these as it prints the one before.
    (r"(?s)^(?!Leaked).*(Ref\{|AbstractRef|core\.Ref|JaxprInputEffect|'Fake' object)", _solver),
]
