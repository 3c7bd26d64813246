"""One life: a random tree, random operations, and the checks after each."""

import collections
import contextlib
import tempfile
import warnings
from pathlib import Path

import jax

from life import checks, features, laziness, plans, training
from life.chance import Chance, NotNow
from life.checks import CHECKS
from life.features import Pair
from life.operations import DETOURS, MEMBERS, OPERATIONS
from life.program import STEPS, at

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
    "gradients",
    "part",
    *plans.FEATURES,
}


class Life:
    def __init__(self, chance, folder, history):
        self.chance, self.folder, self.history = chance, folder, history
        self.left_behind = collections.deque(maxlen=2)  # Earlier trees, which are checked too.
        self.memories = []  # Snapshots and files to go back to.
        self.conditions = set()  # Those of the present turn.
        self.loaded = None  # While the tree is lazy and unused: the variables that got a value.
        self.is_new = False  # Whether an operation has made a tree since the last check.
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
        self.tree, self.is_new = tree, True

    def has_loaded(self, variables):
        """After a `write` or a `load`. Followers that have no value yet start from its values."""
        if self.loaded is not None:
            self.loaded.update(variables)
            for follower in training.followers(self.tree.expected).values():
                follower.restart(self.loaded)

    def renew_followers(self):
        self.check()
        self._follow(self.model)

    def _follow(self, model):
        make, expected, text = features.learner(self.chance, model.expected)
        self.note(text)
        self.tree = Pair(make(model.real), expected)

    def advance(self, turn):
        """Does the turn's operation, or else another that applies, and returns its name."""
        self.conditions = turn.conditions
        if "lazy" in turn.conditions:
            self.history.append("lazy")
            laziness.rebuild(self)
        if lacking := self.chance.holds - plans.held_by(self.tree.expected):
            raise AssertionError(f"The plan counts on {lacking}, which the tree lacks.")
        table, name = self.chance.allowed(OPERATIONS), turn.operation
        while True:
            self.history.append(", ".join([name, *sorted(turn.conditions)]))
            try:
                with self.as_the_turn_says():
                    table.pop(name)[1](self)
                return name
            except NotNow:
                if "part" in self.chance.holds and name in plans.FEATURES:
                    raise AssertionError("The plan counts on this, but it declined.") from None
                self.history.pop()
            if not table:
                return "nothing"
            (name,) = self.chance.choices(list(table), [weight for weight, _ in table.values()])

    def as_the_turn_says(self):
        return jax.disable_jit() if "disable_jit" in self.conditions else contextlib.nullcontext()

    def check(self):
        self.loaded = None
        with jax.disable_jit(False):  # An operation may call this.
            self._compare()
            if self.is_new and "gradients" not in self.chance.without:
                checks.gradients(self.tree, self.chance)
        self.is_new = False

    def _compare(self):
        for tree in self.tree, *self.left_behind:
            for check in self.chance.allowed(CHECKS).values():
                # Views take long to read. Those of an old tree are checked once, as it is left.
                was_just_left = self.is_new and tree is self.left_behind[-1]
                if check is checks.kept_views and not (tree is self.tree or was_just_left):
                    continue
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
    plan, done = plans.draw(seed, without), collections.Counter()
    chance = Chance(seed, without, plan.holds)
    # Optax cannot mix the two kinds of 16-bit float. Either loosens the tolerance for the whole
    # tree, so most models have none until `astype`.
    narrow, other = chance.sample(["bfloat16", "float16"], 2)
    chance.without |= {other, narrow} if chance.random() < 0.6 else {other}
    if jax.device_count() < 8:
        chance.without |= {"mesh of 8", "explicit mesh of 8"}
    where, make_mesh = chance.pick(MESHES)
    history = [f"run({seed}, without={sorted(without)}), on {where}:"]
    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(make_mesh()):
        try:
            with warnings.catch_warnings(action="error"):
                life = Life(chance, Path(folder), history)
                chance.without -= {narrow} - set(without)
                life.check()
                for turn in plan.turns:
                    done[life.advance(turn)] += 1
                    life.check()
        except Exception as error:
            raise AssertionError(
                "\n".join([*history, f"{type(error).__name__}: {error}"])
            ) from error
    return done
