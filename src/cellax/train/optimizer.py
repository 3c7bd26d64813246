"""`Optimizer`: an optax transformation whose state lives in cells."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cellax.core import refs
from cellax.core.cell import Cell, State, type_text
from cellax.core.crossing import run_compiled
from cellax.core.module import Module
from cellax.core.tree import read, write
from cellax.transforms.grad import Objective, trainable


class Optimizer(Module):
    """Holds the state of the optax transformation `tx`, under `state`, for a tree's `Param`s.

    `tx` sees a flat dict keyed like `cells(params, Param)`. A `Stack`'s cells keep their leading
    axis, which changes the result of whatever looks at an array's rank or norm.

    >>> w = cx.Param(1.0)
    >>> opt = cx.Optimizer({"w": w}, optax.sgd(0.25))
    >>> print(opt.minimize(lambda: w[...] ** 2), w[...])
    1.0 0.5
    """

    def __init__(self, params: Any, tx: optax.GradientTransformation) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"tx must be an optax transformation, such as optax.adam(1e-3), not {tx!r}."
            )
        self._params = trainable(params)
        # Not `tx.init`: it holds the first values of injected settings, which members of a
        # Stack may differ in.
        self._update = optax.with_extra_args_support(tx).update
        self.state = jax.tree.map(_slot, tx.init(read(self._params)))

    def _cx_parts(self) -> dict[str, Any]:
        return {name: v for name, v in super()._cx_parts().items() if name != "_params"}

    def update(self, grads: Mapping[str, Any], **extra_args: Any) -> None:
        """Applies gradients that are keyed like `cells(params, Param)`."""
        run_compiled(self._apply, self._checked(grads), **extra_args)

    def minimize(
        self, fn: Callable[..., Any], /, *args: Any, has_aux: bool = False, **kwargs: Any
    ) -> Any:
        """Takes one step down the gradient of `fn(*args, **kwargs)`, and returns what `fn` does."""
        return run_compiled(self._minimize, fn, has_aux, args, kwargs)

    def _minimize(self, fn: Callable[..., Any], has_aux: bool, args: Any, kwargs: Any) -> Any:
        objective = Objective(fn, args, kwargs, self._params, has_aux)
        value_fn = objective.as_function()
        out, grads = objective.value_and_grad()
        # For a complex parameter, the way down is the conjugate of JAX's gradient.
        grads = {path: jnp.conj(g) if jnp.iscomplexobj(g) else g for path, g in grads.items()}
        self._apply(grads, value=out[0] if has_aux else out, grad=grads, value_fn=value_fn)
        return out

    def _apply(self, grads: dict[str, jax.Array], /, **extra_args: Any) -> None:
        params = read(self._params)
        updates, state = self._update(grads, read(self.state), params, **extra_args)
        write((self._params, self.state), (optax.apply_updates(params, updates), state))

    def _checked(self, grads: Mapping[str, Any]) -> dict[str, jax.Array]:
        if not isinstance(grads, Mapping) or grads.keys() != self._params.keys():
            given = set(grads) if isinstance(grads, Mapping) else set()
            raise ValueError(
                "The gradients must be a dict keyed like the optimiser's parameters, as "
                f"cx.grad(fn, wrt=params) gives. Missing: {sorted(self._params.keys() - given)}. "
                f"Unexpected: {sorted(given - self._params.keys())}."
            )
        for path, param in self._params.items():
            if jnp.shape(grads[path]) != param.shape:
                raise ValueError(
                    f"grads['{path}'] has shape {jnp.shape(grads[path])}, but {param._describe()} "
                    f"is {type_text(param)}."
                )
        return {path: param._conform(grads[path]) for path, param in self._params.items()}


def _slot(value: Any) -> Cell:
    # A `State` would cut the gradient that flows from one update to the next.
    return Cell(value) if refs.is_inexact(jax.typeof(value).dtype) else State(value)
