"""`memory=` on a loop: searches for the `batch_size` or `remat` level at which it fits."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax

from cellax.memory.attempt import outside_attempts
from cellax.memory.trial import Trial, Variant
from cellax.private_jax import internals
from cellax.program.trace import Program
from cellax.runtime.cache import ProgramCache
from cellax.runtime.run import Pure

_MOST_SETTINGS = 4  # Each batch size that is tried costs a compile.
_FULL_ENOUGH = 0.7  # A batch that fills this share of the budget is not worth another compile.
_AIM, _AIM_AFTER_A_MISS = 0.97, 0.75  # The share of the budget that the next batch should fill.
_choices = ProgramCache[int](1024)


class LoopSearch:
    """Picks the setting of a loop from XLA's figures for its temporary memory.

    `make(program, setting)` is the pure loop. The choice is cached by the lowered text for one
    setting, so `options` must hold anything that affects other settings but not that text.
    """

    def __init__(
        self, make: Callable[[Program, int], Pure], trial: Trial, budget: int, options: Hashable
    ) -> None:
        self.make, self.trial, self.budget, self.options = make, trial, budget, options
        self.variants = trial.variants()
        self.figures: dict[int, float] = {}  # Infinite where the compiler refuses.
        self.measured: dict[tuple[int, Variant], float] = {}
        self.lowered: dict[tuple[int, Variant], jax.stages.Lowered] = {}

    def batch_size(self, count: int) -> int:
        """A batch size that fills most of the budget."""
        return self._cached(count, lambda: self._search_batches(count))

    def remat_level(self, levels: Sequence[int]) -> int:
        """The first of the levels that fits."""
        # The cache key is level 1's text, since level 0 has no checkpoint to show the policy.
        return self._cached(1, lambda: self._first_that_fits(levels, "remat"))

    def _cached(self, setting: int, search: Callable[[], int]) -> int:
        with outside_attempts():
            key = self.budget, self.options, tuple(self.variants), internals.call_settings()
            return _choices.get(self._lower(setting, self.variants[0]), key, search)

    def _first_that_fits(self, settings: Sequence[int], name: str) -> int:
        for setting in settings:
            if self._figure(setting) <= self.budget:
                return setting
        least = math.inf
        for candidate in sorted(settings, key=self.figures.__getitem__):
            # A figure that is over the budget may have left out variants that need still more.
            if self.figures[candidate] < least and max(self._measure(candidate)) < least:
                least, setting = max(self._measure(candidate)), candidate
        remedy = (
            f"The least that would is memory={least} ({least / 2**20:.3g} MiB), with "
            f"{name}={setting}."
            if least < math.inf
            else f"At every {name}, the compiler finds it too large for the device. Make the "
            "inputs smaller, or shard them."
        )
        raise ValueError(
            f"{self.trial.program.name} does not fit in memory={self.budget} bytes. {remedy}"
        )

    def _search_batches(self, count: int) -> int:
        if self._figure(count) <= self.budget:
            return count
        fits, too_large = 0, count
        for left in reversed(range(_MOST_SETTINGS - 1)):
            used = self.figures.get(fits, 0)
            size = self._guess(fits, too_large)
            # The last try is kept for a batch of one, unless another is known to fit.
            if size <= fits or used > _FULL_ENOUGH * self.budget or not (left or fits):
                break
            if self._figure(size) <= self.budget:
                fits = size
            else:
                too_large = size
        return fits or self._first_that_fits([1, count], "batch_size")

    def _guess(self, fits: int, too_large: int) -> int:
        """The next batch size to try. Memory is close to linear in it, so this interpolates."""
        points = {0: 0} | {size: x for size, x in self.figures.items() if x < math.inf}
        if too_large in points:
            low, high = fits, too_large
        elif fits:  # The compiler rejected `too_large`, so extrapolate from the sizes that fit.
            low, high = max(size for size in points if size < fits), fits
        else:
            return 1
        has_missed = not fits and len(self.figures) > 1
        aim = self.budget * (_AIM_AFTER_A_MISS if has_missed else _AIM)
        bytes_per_row = max(points[high] - points[low], 1) / (high - low)
        size = low + int((aim - points[low]) / bytes_per_row)
        size = size if size < too_large else (fits + too_large) // 2
        # Kernels work in tiles, so a large batch is best a multiple of 16.
        return size - size % 16 if size >= 128 else size

    def _figure(self, setting: int) -> float:
        """The largest of the variants' figures, or else the first that is over the budget."""
        for figure in self._measure(setting):
            self.figures[setting] = max(figure, self.figures.get(setting, 0))
            if figure > self.budget:
                break
        return self.figures[setting]

    def _measure(self, setting: int) -> Iterator[float]:
        for variant in self.variants:
            if (setting, variant) not in self.measured:
                self.measured[setting, variant] = temporaries(self._lower(setting, variant).compile)
            yield self.measured[setting, variant] + self.trial.slack

    def _lower(self, setting: int, variant: Variant) -> jax.stages.Lowered:
        if (setting, variant) not in self.lowered:
            lowered = self.trial.lower(lambda program: self.make(program, setting), variant)
            self.lowered[setting, variant] = lowered
        return self.lowered[setting, variant]


def temporaries(compiled: Callable[[], jax.stages.Compiled]) -> float:
    try:
        analysis = compiled().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf  # A TPU's compiler refuses a program that the device cannot hold.
    if analysis is None:
        raise RuntimeError(
            "This backend gives no memory figures. Pass batch_size or remat, or use cx.checkpoint."
        )
    return analysis.temp_size_in_bytes
