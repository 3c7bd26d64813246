"""The kinds of cell."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cellax.base import numerics
from cellax.base.messages import check_flag
from cellax.base.numerics import type_text
from cellax.core import refs
from cellax.core.cell import Cell


class Param(Cell):
    """A cell that `grad(wrt=)` and `Optimizer` pick up.

    >>> w = cx.Param(3.0)
    >>> print(cx.grad(lambda: w[...] ** 2, wrt={"w": w})()["w"])
    6.0
    """

    _is_weight = True


class State(Cell):
    """A cell for statistics, counters and caches. Its first value and writes stop the gradient.

    Args:
        value: The first value.
        rollback: If False, its writes land even when `atomic` refuses the step.
        merge: How the writes of a map's members combine: "sum", "mean", "max" or "min".
            Without it they raise.

    >>> seen = cx.State(0, merge="sum")
    >>> cx.vmap(lambda row: seen.addupdate(1))(jnp.ones((4, 2)))
    >>> print(seen[...])
    4
    """

    _kind = refs.NO_GRADIENT

    def __init__(self, value: object, *, rollback: bool = True, merge: str | None = None) -> None:
        check_flag("rollback", rollback, "whether atomic undoes its writes")
        if not isinstance(merge, str | None) or merge not in self._merges:
            *others, last = map(repr, self._merges)
            raise ValueError(f"merge must be {', '.join(others)} or {last}, not {merge!r}.")
        super().__init__(value)
        self._rollback, self._merge = bool(rollback), self._merges[merge]
        self._merge.check(self.dtype, self._describe())


class Rng(Cell):
    """A stream of random keys: each call returns a fresh one.

    >>> rng = cx.Rng(0)
    >>> bool(rng() == rng())
    False
    """

    _kind = refs.NO_GRADIENT
    _rollback = False  # Otherwise a refused step would get the same keys, and fail, for ever.
    _may_differ = True

    def __init__(self, seed_or_key: int | ArrayLike) -> None:
        super().__init__(_to_key(seed_or_key))

    def __call__(self) -> jax.Array:
        with refs.locked([self._live_ref()]):
            kept, fresh = _split(self.get())
            with refs.annotated_as(refs.Use.DRAW):
                self.set(kept)
        return fresh


@jax.jit
def _split(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    kept, fresh = jax.random.split(key)
    return kept, fresh


def _to_key(seed: Any) -> jax.Array:
    if isinstance(seed, int) and not -(2**63) <= seed < 2**63:
        raise ValueError(f"Rng takes a seed of 64 bits, not {seed}. Pass seed % 2**63.")
    if isinstance(seed, int):
        return jax.random.key(seed)
    ndim = seed.ndim if numerics.is_array(seed) else None
    if ndim == 0 and numerics.is_key(seed.dtype):
        return seed
    if ndim == 0 and seed.dtype.kind in "iu":
        return jax.random.key(seed)
    if ndim == 1 and seed.dtype == np.uint32:
        return jax.random.wrap_key_data(seed)
    given = repr(seed) if ndim is None else type_text(seed)
    raise TypeError(f"Rng takes one integer seed or one key, not {given}. To fork: cx.Rng(rng()).")
