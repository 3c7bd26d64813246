"""Lets us add a note to an error of JAX's rules for refs.

JAX applies those rules to a traced function after it has returned, when no frame of ours is left.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax._src.interpreters import ad, batching, partial_eval
from jax._src.state.primitives import swap_p
from jax.extend.core import primitives

_RULES: dict[str, list[tuple[Any, Any]]] = {
    "vmap of a write": [(batching.fancy_primitive_batchers, swap_p)],
    "derivative of a write": [(ad.primitive_jvps, swap_p)],
    "vmap of control flow": [
        (batching.fancy_primitive_batchers, primitives.cond_p),
        (batching.fancy_primitive_batchers, primitives.while_p),
    ],
    "derivative of control flow": [
        (partial_eval.custom_partial_eval_rules, primitives.cond_p),
        (partial_eval.custom_partial_eval_rules, primitives.remat_p),
    ],
}

OnError = Callable[[str, Exception, dict[str, Any]], None]


def watch_rules(on_error: OnError) -> None:
    """Calls `on_error(case, error, params)` as one of the rules raises. They act as before."""
    for case, entries in _RULES.items():
        for table, primitive in entries:
            if primitive in table:
                table[primitive] = _watched(table[primitive], case, on_error)


def _watched(rule: Callable[..., Any], case: str, on_error: OnError) -> Callable[..., Any]:
    @functools.wraps(rule)
    def watched(*args: Any, **params: Any) -> Any:
        try:
            return rule(*args, **params)
        except Exception as error:
            on_error(case, error, params)
            raise

    return watched
