"""The warning for a call that works, but almost surely loses something."""

import os
import sys
import warnings

import jax

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The folders of cellax and JAX, whose frames are skipped in a search for the user's line.
LIBRARY_FOLDERS = (PACKAGE_FOLDER, os.path.dirname(jax.__file__) + os.sep)


class CellWarning(UserWarning):
    """A call did what it was told, which almost surely loses something, such as a head's training.

    A correct program sees none, so they can be made errors.

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=cx.CellWarning):
    ...     cx.save("run.safetensors", {"w": cx.Param(1.0), "step": 7})
    Traceback (most recent call last):
    cellax.CellWarning: save leaves out 'step', ...
    """


def warn(message: str) -> None:
    """Warns at the nearest line outside cellax and JAX."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CellWarning, stacklevel=level)
