"""Checks of the arguments of `Optimizer`, the guards and `Normalize`."""

import math
import numbers
from typing import Any

from cellax.arguments.checks import check_integers, check_number
from cellax.base.messages import refuse
from cellax.base.numerics import is_traced
from cellax.base.warning import warn


def check_transformation(name: str, tx: object) -> None:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        refuse(name, tx, "an optax transformation, such as optax.adam(1e-3)")


def check_most_errors(most_errors: int | None) -> None:
    if most_errors is not None:
        check_number("max_consecutive_errors", most_errors)
        if not is_traced(most_errors) and most_errors < 0:
            warn(f"max_consecutive_errors={most_errors} refuses nothing. For no limit, pass None.")


def check_normalize(
    impl: object, impls: list[str], shape: object, rate: Any, limit: float, low: float, high: float
) -> None:
    check_integers("shape", shape, "an integer or a tuple of integers", numbers.Integral)
    for name, value in ("limit", limit), ("perclo", low), ("perchi", high):
        check_number(name, value)
    if not isinstance(impl, str) or impl not in impls:
        raise ValueError(f"impl must be one of {impls}, not {impl!r}.")
    if rate is None and impl == "perc":
        raise ValueError(
            "Percentiles of batches do not add up to those of all entries, so 'perc' needs a rate."
        )
    if rate is not None and not (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1):
        raise ValueError(f"rate must be None, or above 0 and at most 1, not {rate!r}.")
    if not 0 <= low <= high <= 100:
        raise ValueError(f"0 <= perclo <= perchi <= 100 must hold, but they are {low} and {high}.")
    if not 0 <= limit < math.inf:
        raise ValueError(f"limit must be finite and not negative, not {limit!r}.")
