"""The seeded choices of one life."""

import random

import numpy as np


class NotNow(Exception):
    """The operation does not apply to this tree, and has changed nothing."""


class Chance(random.Random):
    """Picks from tables, but for the names in `without`. Arrays come from a stream of their own.

    `holds` names what each tree must have, as the life's plan says.
    """

    def __init__(self, seed, without, holds=()):
        super().__init__(seed)
        self.holds = set(holds)
        self.without, self.numbers = set(without), np.random.default_rng(seed)

    def allowed(self, table):
        return {name: entry for name, entry in table.items() if name not in self.without}

    def pick(self, table):
        return self.choice(list(self.allowed(table).items()))

    def repeated(self, seed):
        """Those of one seed make the same choices but other arrays, as a stack's members must."""
        twin = Chance(seed, self.without, self.holds)
        twin.numbers = self.numbers
        return twin

    def array(self, shape, dtype):
        if np.dtype(dtype).kind in "biu":
            return np.asarray(
                self.numbers.integers(0, 2 if dtype == np.bool_ else 100, shape), dtype
            )
        return np.asarray(self.numbers.normal(size=shape), dtype)
