"""Memory budgets: reading a size, and asking XLA what a program would need without running it."""

import copy
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from cellax.core import numerics, refs
from cellax.core.types import Arrays, Aval
from cellax.private_jax import internals
from cellax.program.trace import Program
from cellax.runtime.cache import ProgramCache
from cellax.runtime.run import Pure

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_MOST_COMPILES = 4
_choices = ProgramCache[int](1024)


def parse_size(size: object) -> int:
    """Bytes, from a number or a string such as "2GiB" or "500 MB"."""
    match = (
        re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w*)\s*", size) if isinstance(size, str) else None
    )
    if match and match[2].lower() in _UNITS:
        return int(float(match[1]) * _UNITS[match[2].lower()])
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= float(size) < 2**80:
        return int(float(size))
    raise ValueError(
        f"Cannot read memory={size!r}. Give a number of bytes that is not negative, or a string "
        "such as '2GiB' or '500 MB', in B, kB, MB, GB, TB, KiB, MiB, GiB or TiB."
    )


class Planner:
    """Picks the setting of a loop from XLA's figures for its temporary memory.

    `make(program, setting)` is the pure loop. With `backward`, the figures are its gradient's.
    """

    def __init__(
        self,
        make: Callable[[Program, int], Pure],
        program: Program,
        state: Sequence[jax.Ref],
        arrays: Arrays,
        *,
        budget: int,
        backward: bool,
    ) -> None:
        self.make, self.program, self.budget, self.backward = make, program, budget, backward
        self.figures: dict[int, int] = {}
        types = (
            [jax.typeof(ref).inner_aval for ref in state],
            *([jax.typeof(x) for x in part] for part in (program.consts, arrays)),
        )
        self.inputs = [[_as_shape(aval) for aval in part] for part in types]
        self.frozen = [jax.typeof(ref).kind == refs.NO_GRADIENT for ref in state]

    def batch_size(self, count: int) -> int:
        """A batch size that fills most of the budget."""
        return self._once(count, self._search_batches)

    def first_that_fits(self, settings: Sequence[int]) -> int:
        return self._once(settings[0], lambda _: self._search(settings, "remat"))

    def _once(self, first: int, search: Callable[[int], int]) -> int:
        return _choices.get(self._lower(first), self.budget, lambda: search(first))

    def _search(self, settings: Iterable[int], name: str) -> int:
        for setting in settings:
            if self._figure(setting) <= self.budget:
                return setting
        least, setting = min((self.figures[setting], setting) for setting in settings)
        raise ValueError(
            f"{self.program.name} does not fit in memory={self.budget} bytes. The least that "
            f"would is memory={least} ({least / 2**20:.3g} MiB), with {name}={setting}."
        )

    def _search_batches(self, count: int) -> int:
        fits, too_large = (0, 0), (count, self._figure(count))
        if too_large[1] <= self.budget:
            return count
        for left in reversed(range(_MOST_COMPILES - 1)):
            # Memory is close to linear in the batch. Aim lower after each miss.
            aim = self.budget * (0.97 if fits[0] or len(self.figures) == 1 else 0.75)
            share = (aim - fits[1]) / (too_large[1] - fits[1])
            size = _rounded(fits[0] + int(share * (too_large[0] - fits[0])))
            if size <= fits[0] or fits[1] > 0.7 * self.budget or not (left or fits[0]):
                break
            if self._figure(size) <= self.budget:
                fits = (size, self.figures[size])
            else:
                too_large = (size, self.figures[size])
        return fits[0] or self._search([1, count], "batch_size")

    def _figure(self, setting: int) -> int:
        if setting not in self.figures:
            analysis = self._lower(setting).compile().memory_analysis()
            if analysis is None:
                raise RuntimeError(
                    "This backend gives no memory figures. Pass batch_size or remat instead."
                )
            self.figures[setting] = analysis.temp_size_in_bytes
        return self.figures[setting]

    def _lower(self, setting: int) -> jax.stages.Lowered:
        def forward(
            state: list[jax.Array], consts: list[jax.Array], arrays: list[jax.Array]
        ) -> Any:
            program = copy.copy(self.program)
            program.consts = consts
            state = [
                jax.lax.stop_gradient(x) if no else x
                for x, no in zip(state, self.frozen, strict=True)
            ]
            return self.make(program, setting)(state, arrays)

        def gradient(*inputs: list[jax.Array]) -> Any:
            def loss(*inputs: list[jax.Array]) -> tuple[Any, Any]:
                results = forward(*inputs)
                floats = [x for x in results[0] if numerics.is_inexact(x.dtype)]
                return sum((abs(x).astype("float32") ** 2).sum() for x in floats) + 0.0, results[1]

            return jax.grad(loss, (0, 1, 2), has_aux=True, allow_int=True)(*inputs)

        fn: Any = gradient if self.backward else forward
        return internals.lower(jax.jit(fn, keep_unused=True).trace(*self.inputs))


def _as_shape(aval: Aval) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=aval.sharding if numerics.is_explicit(aval) else None,
    )


def _rounded(size: int) -> int:
    """Kernels work in tiles, so a large batch is best a multiple of 16."""
    return size - size % 16 if size >= 128 else size
