"""One life: a random tree, random operations, and the checks after each."""

import collections
import tempfile
import warnings
from pathlib import Path

import jax

from life import features, training
from life.chance import Chance
from life.checks import CHECKS
from life.features import Pair
from life.operations import DETOURS, MEMBERS, OPERATIONS, NotNow
from life.program import STEPS, at

LENGTH = 12
AUTO, EXPLICIT = (jax.sharding.AxisType.Auto,) * 2, (jax.sharding.AxisType.Explicit,) * 2
MESHES = {
    "no mesh": lambda: None,
    "mesh of 1": lambda: jax.make_mesh((1, 1), ("x", "y"), AUTO),
    "mesh of 8": lambda: jax.make_mesh((2, 4), ("x", "y"), AUTO),
    "explicit mesh of 8": lambda: jax.make_mesh((2, 4), ("x", "y"), EXPLICIT),
}
NAMES = {
    *MESHES,
    *features.DTYPES,
    *features.LEAVES,
    *features.BRANCHES,
    *features.FOLLOWERS,
    "unstack",
    *training.TRANSFORMATIONS,
    *STEPS,
    *OPERATIONS,
    *DETOURS,
    *MEMBERS,
    *CHECKS,
}


class Life:
    def __init__(self, chance, folder, history):
        self.chance, self.folder, self.history = chance, folder, history
        self.left_behind = collections.deque(maxlen=2)  # Earlier trees, which are checked too.
        self.memories = []  # Snapshots and files to go back to.
        model = features.random_model(chance)
        self.note(model.text)
        self._follow(model)

    @property
    def model(self):
        return Pair(at(self.tree.real, "model"), self.tree.expected["model"])

    def note(self, text):
        self.history.append(f"    {text}")

    def move_to(self, tree):
        self.left_behind.append(self.tree)
        self.tree = tree

    def renew_followers(self):
        self.check()
        self._follow(self.model)

    def _follow(self, model):
        make, expected, text = features.learner(self.chance, model.expected)
        self.note(text)
        self.tree = Pair(make(model.real), expected)

    def advance(self):
        """Does one operation that applies, and returns its name."""
        table = self.chance.allowed(OPERATIONS)
        while table:
            (name,) = self.chance.choices(list(table), [weight for weight, _ in table.values()])
            self.history.append(name)
            try:
                table.pop(name)[1](self)
            except NotNow:
                self.history.pop()
            else:
                return name
        return "nothing"

    def check(self):
        for tree in self.tree, *self.left_behind:
            for check in self.chance.allowed(CHECKS).values():
                try:
                    check(tree)
                except AssertionError:
                    if tree is not self.tree:
                        self.note("in a tree that was left behind")
                    raise


def run(seed, without=()):
    """Lives one life, and counts its operations. `without` leaves out any of `NAMES`.

    Any difference, error or undue warning raises an AssertionError that tells the history.
    """
    if not set(without) <= NAMES:
        raise ValueError(f"Cannot leave out {set(without) - NAMES}. The names are {sorted(NAMES)}.")
    chance, done = Chance(seed, without), collections.Counter()
    # A 16-bit float loosens the tolerance for the whole tree, and Optax cannot mix the two kinds.
    chance.without |= {"bfloat16", "float16"} - {chance.choice(["bfloat16", "float16", "", "", ""])}
    if jax.device_count() < 8:
        chance.without |= {"mesh of 8", "explicit mesh of 8"}
    where, make_mesh = chance.pick(MESHES)
    history = [f"run({seed}, without={sorted(without)}), on {where}:"]
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(make_mesh()):
        try:
            with warnings.catch_warnings(action="error"):
                life = Life(chance, Path(folder), history)
                life.check()
                for _ in range(LENGTH):
                    done[life.advance()] += 1
                    life.check()
        except Exception as error:
            raise AssertionError(
                "\n".join([*history, f"{type(error).__name__}: {error}"])
            ) from error
    return done
