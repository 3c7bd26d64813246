"""`Verdict`: what became of an atomic call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cellax.base import numerics
from cellax.diagnose.explain import explain_again
from cellax.diagnose.explanation import Explanation
from cellax.diagnose.replay import Replay, along_names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """Whether an atomic call's writes landed. `ok` is a bool array, per member under a map.

    >>> w = cx.Param(-1.0)
    >>> step = cx.atomic(lambda: w.set(jnp.log(w[...])))
    >>> _, verdict = step()
    >>> print(isinstance(verdict, cx.Verdict), verdict.ok, verdict.explain(step).operation)
    True False log
    """

    ok: jax.Array
    _spoiled: jax.Array  # For each name, whether it turned non-finite. Pickles hold this name.
    _where: jax.Array  # Empty along the axis of the names, wherever a map puts its own.
    _names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _keys: jax.Array | None = None  # The bits of those that the call drew from, along that axis.

    def culprits(self) -> list[str]:
        """The cells in which a finite entry would have turned non-finite, in any member or step."""
        self._check_values("culprits")
        flags = along_names(self._spoiled, self._where)
        return [name for i, name in enumerate(self._names) if flags[..., i].any()]

    def explain(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation | None:
        """As `cx.explain`, with the keys that the call drew from. Give it that call again.

        For a refused call it is never None: if the fault does not come back, it says so.
        """
        self._check_values("explain")
        keys = None if self._keys is None else along_names(self._keys, self._where)
        replay = Replay(self._names, keys, is_refused=not np.all(self.ok))
        return explain_again(replay, fn, args, kwargs)

    def _check_values(self, method: str) -> None:
        if numerics.is_traced(self._spoiled):
            raise TypeError(f"{method}() needs values. Return the verdict, and ask it outside.")

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __repr__(self) -> str:
        return f"Verdict(ok={self.ok})"
