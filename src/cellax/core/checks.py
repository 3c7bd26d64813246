"""Checks of the arguments that many public functions share."""

import numbers
import reprlib

import numpy as np

from cellax.core.warning import warn


def check_function(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"A transform takes a function, not a {type(fn).__name__}.")


def check_count(count: object, name: str) -> None:
    if count is not None and (
        isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1
    ):
        raise ValueError(f"{name} must be None or an integer from 1 up, not {count!r}.")


def check_flag(name: str, value: object, meaning: str) -> None:
    if not (value is None or isinstance(value, int | np.bool_ | np.integer)):
        warn(
            f"{name} takes True or False, for {meaning}. {reprlib.repr(value)} counts as "
            f"{bool(value)}."
        )
