"""The warning for a live model that is given whole to a JAX function that looks for its arrays."""

import os
import warnings
from types import FrameType
from typing import Any

import jax
from jax.flatten_util import ravel_pytree

from cellax.base.warning import LIBRARY_FOLDERS, CellWarning

# `reduce` and `all` call the first. Correct programs call `map` and `flatten` on a model.
_SEEK_ARRAYS = [
    function.__code__
    for function in (
        jax.tree_util.tree_leaves,
        jax.tree_util.tree_leaves_with_path,
        jax.lax.stop_gradient,
        ravel_pytree,
    )
]
TREE_FILES = {code.co_filename for code in (*_SEEK_ARRAYS, jax.tree.leaves.__code__)}
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def warn_if_given_whole(node: Any, frame: FrameType) -> None:
    """`frame` is that of the function which flattens `node`, two levels above this one."""
    level, is_whole = 3, False
    while frame.f_back and (frame.f_code.co_filename in TREE_FILES or _is_in_optax(frame)):
        code = frame.f_code
        is_whole |= code in _SEEK_ARRAYS and frame.f_locals[code.co_varnames[0]] is node
        frame, level = frame.f_back, level + 1
    # Libraries such as Equinox list the leaves of any field or argument, only to check them.
    caller = frame.f_code.co_filename
    is_library = caller.startswith(LIBRARY_FOLDERS) or any(part in caller for part in _INSTALLED)
    if is_whole and not is_library and node._cx_is_live():
        message = (
            f"{code.co_name} sees none of the arrays in a live {type(node).__name__}. Give it "
            "cx.read(model), or cx.read(cx.cells(model, cx.Param)) for the weights alone. For a "
            "live model whose Params get no gradient, use cx.view(model, stop_gradient=True)."
        )
        warnings.warn(message, CellWarning, stacklevel=level)


def _is_in_optax(frame: FrameType) -> bool:
    """Optax's helpers, such as `tree.size`, look for arrays just as JAX's do."""
    return frame.f_globals.get("__name__", "").startswith("optax.")
