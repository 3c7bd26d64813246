"""What a traced program does not show: JAX's functions that were running as it was made."""

import sys
import traceback
from types import FrameType


def python_depth() -> int:
    return sum(1 for _ in traceback.walk_stack(sys._getframe(1)))


def transforms_since(depth: int) -> set[str]:
    """Which transforms run deeper than `depth`, of those that may leave no sign in a program.

    A gradient puts a custom rule in place of its function, and `vmap` makes a `cond` a select.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return set(filter(None, map(_transform_of, frames[: len(frames) - depth])))


def _transform_of(frame: FrameType) -> str | None:
    module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_qualname
    if not module.startswith("jax._src."):
        return None
    if name.startswith(("custom_jvp", "custom_vjp", "custom_vmap")):
        return "a custom rule"
    if name == "map" and frame.f_locals.get("batch_size") is not None:
        return "lax.map's batches"
    if name.startswith("jacfwd."):
        return "jax.jacfwd"
    return "a cond" if module.endswith(".conditionals") else None
