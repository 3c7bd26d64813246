"""The plan of a life: what its trees hold, and each turn's operation. It needs no compiling."""

import itertools
import random
from typing import NamedTuple

from life import reference
from life.operations import OPERATIONS

LENGTH = 12

# What a model may hold from birth to death, and how to tell from the reference's tree.
HOLDINGS = {
    "kept view": lambda tree: any(p.view for p in reference.places(tree["model"])),
    "kept rows": lambda tree: any(p.kept_rows for p in reference.all_places(tree["model"])),
    "Metric": lambda tree: reference.variables(tree) != reference.saved(tree),
    "slow copy of a slow copy": lambda tree: "slower" in tree,
}
# What may come before an operation, or around it. The first two happen only to a lazy tree.
CONDITIONS = ["partial load", "dropped part", "lazy", "disable_jit"]
# An operation gets one of its options. An empty name is the default.
_TIED, _KEYS = ["tied=None", "tied=True", "tied=False"], ["", "keys=False"]
OPTIONS = {
    **dict.fromkeys(["replace a cell", "replace a module", "replace a setting"], _TIED),
    **dict.fromkeys(["write", "load other values", "write a snapshot", "load"], _KEYS),
}
# These apply to every model that has a `features.part`, so a plan can count on them.
CROSSED = [
    "train",
    "astype",
    "cloudpickle",
    "write",
    "load other values",
    "write through rows",
    "replace a cell",
    "replace a module",
    "replace a setting",
]
_OPTION_NAMES = sorted({option for name in CROSSED for option in OPTIONS.get(name, ())} - {""})

# Each pair of these must meet in a life that CI runs. A name joins by any of the tables above.
FEATURES = [*HOLDINGS, *CONDITIONS, *CROSSED, *_OPTION_NAMES]
CANNOT_MEET = {
    **dict.fromkeys(itertools.combinations(_OPTION_NAMES, 2), "A call gets one option."),
    **{
        (name, option): "The operation has no such option."
        for name, option in itertools.product(CROSSED, _OPTION_NAMES)
        if option not in OPTIONS.get(name, ())
    },
}


class Turn(NamedTuple):
    operation: str
    conditions: set[str]  # With the operation's option.


class Plan(NamedTuple):
    holds: set[str]
    turns: list[Turn]

    def cases(self):
        """The sets of features that meet: those of each turn, and the operations of the life."""
        if "part" not in self.holds:
            return []
        cases = [{*self.holds, turn.operation, *turn.conditions} for turn in self.turns]
        cases.append({turn.operation for turn in self.turns})
        return [case.intersection(FEATURES) for case in cases]


def held_by(tree):
    found = {name for name, is_in in HOLDINGS.items() if is_in(tree)}
    return found | {"part"} if reference.settings(tree["model"]) else found


def draw(seed, without=()):
    chance, without = random.Random(f"plan {seed}"), set(without)
    holds = {name for name in HOLDINGS if chance.random() < 0.6}
    # A model with no part may be of any kind, such as a bare stack.
    has_part = chance.random() < 0.7 and "part" not in without
    holds = holds | {"part"} if has_part else holds & {"slow copy of a slow copy"}
    if "slower" in without:
        without.add("slow copy of a slow copy")
    # A lazy tree has new followers. So in most lives it is rare, and lets those grow old.
    odds = dict.fromkeys(CONDITIONS, 0.7)
    odds["lazy"], odds["disable_jit"] = (0.6, 0.4) if seed % 4 == 2 else (0.1, 0.05)
    table = {name: weight for name, (weight, _) in OPERATIONS.items() if name not in without}
    turns = []
    for name in chance.choices(list(table), list(table.values()), k=LENGTH):
        conditions = {c for c in CONDITIONS if chance.random() < odds[c]} - without
        if "lazy" not in conditions:
            conditions -= {"partial load", "dropped part"}
        conditions.add(chance.choice(OPTIONS.get(name, [""])))
        turns.append(Turn(name, conditions - without - {""}))
    return Plan(holds - without, turns)


def best_seeds(count, without, known=()):
    """Seeds whose plans bring together the most pairs that the `known` plans do not."""

    def pairs(plan):
        return {pair for case in plan.cases() for pair in itertools.combinations(sorted(case), 2)}

    met, seeds = set().union(*map(pairs, known)), []
    candidates = {seed: pairs(draw(seed, without)) for seed in range(300)}
    for _ in range(count):
        seeds.append(max(candidates, key=lambda seed: len(candidates[seed] - met)))
        met |= candidates.pop(seeds[-1])
    return seeds
