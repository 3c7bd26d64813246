"""Checks the arguments of `save`, `load` and `load_metadata`."""

import errno
import os
import re
import reprlib
import stat
from pathlib import Path

from cellax.base.types import PyTree

# A scheme of one letter is a Windows drive. `Path` turns `gs://` into `gs:/`, so match that too.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(gs|gcs|s3|az|abfss?|hdfs|hf|https?|ftp|file):/", re.I)


def local_path(path: object, tree: PyTree, action: str) -> Path:
    """`path` on this machine, with `~` expanded."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        swapped = " The path comes first." if isinstance(tree, str | os.PathLike) else ""
        raise TypeError(
            f"In {action}, path must be a str or a pathlib.Path, not {type(text).__name__}."
            f"{swapped}"
        )
    if not text or "\0" in text:
        raise ValueError(f"path must name a file, such as 'model.safetensors', but is {text!r}.")
    expanded = os.path.expanduser(text)
    # Version 0.1.0 saved to local folders called `~` or `gs:`, and those files must still open.
    if action != "save" and os.path.exists(text):
        return Path(expanded if os.path.exists(expanded) else text)
    if _URL.match(text):
        raise ValueError(
            f"path '{text}' is a URL, but {action} takes a file on this machine. Use a local file "
            "and copy it, or use Orbax on cx.read(cx.cells(tree)), and restore with cx.write."
        )
    return Path(expanded)


def check_regular(path: Path, remedy: str) -> None:
    """Raises if something other than a regular file is at `path`."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"{path} is a folder. {remedy}")
    if not stat.S_ISREG(mode):
        raise OSError(
            errno.EINVAL, f"{path} is a pipe, a device or a socket, not a regular file. {remedy}"
        )


def check_rename_and_convert(rename: object, convert: object, meaning: str) -> None:
    if rename is not None and not callable(rename):
        raise TypeError(
            f"rename must be a function from {meaning} or None, not {reprlib.repr(rename)}. For a "
            "dict, pass rename=lambda name: names.get(name, name)."
        )
    if convert is not None and not callable(convert):
        raise TypeError(
            "convert must be a function from a name and an array to an array or a dict of them, "
            f"not {reprlib.repr(convert)}. For example, convert=lambda name, array: array.T."
        )
