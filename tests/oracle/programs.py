"""Generates the programs that the contract allows, and a few that it refuses."""

import functools
import hashlib
import itertools
import random
from typing import NamedTuple

import jax
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT

from oracle import features, reference
from oracle.reference import is_block, transform_of

OUTERMOST = {"eager": 3, "jit": 3, "jax.jit": 3, "grad": 3, "microbatch": 1}
# How often each block is drawn, where it may stand.
BLOCKS = {
    **dict.fromkeys([*reference.WRAPPERS, "scan", *reference.SCANS_OF_MEMBERS, "lax.scan"], 2),
    **dict.fromkeys(["lax.while", "while on a cell"], 1),
    **dict.fromkeys(["atomic", "lax.cond"], 4),
    **dict.fromkeys([*reference.DERIVATIVES, *reference.UNUSED, *reference.MAPS], 1),
    **dict.fromkeys(["vmap", "vmap of a stack", "grad", "jax.grad", "microbatch"], 2),
    **dict.fromkeys(["shard_map", "shard_map of a stack"], 8),
    **{f"shard_map{rows}": 3 for rows in reference.OF_ROWS},
    "shard_map of replicas": 4,
    **dict.fromkeys(reference.ONE_MEMBER, 1.5),
    **dict.fromkeys(reference.VIEW_BLOCKS, 2),
    "pure": 6,
    **dict.fromkeys(reference.WATCHERS, 5),
    "minimize a row": 5,
    "minimize": 15,  # It stands only in a member.
}
# The other blocks ignore their option. It is 0 there, so that equal programs look equal.
WITH_OPTIONS = [
    *["scan", "lax.scan", "lax.while", "while", "lax.cond", "atomic"],
    *["smap", "jvp", "vjp", "microbatch", "member", "pure", "minimize"],
    *reference.WATCHERS,
]
HIDING = {
    "lax.cond",
    "lax.while",
    "while",
    "microbatch",
    "shard_map",
}  # No capture sees into these.
LAST_MARK = ("mark", "all")
LOOPS = {"scan", "lax.scan", "smap", "microbatch", "minimize"}
VECTORISED = {"vmap", "smap", "jax.vmap"}
MERGED = ("total", "mean", "rng")
DIFFERENTIABLE = ("param", "cell", "own")
EVERY_CELL = (*reference.SHARED, "own", "rng", "metric")
TARGETS = [None, 0, 0, None, 600]  # Bytes for each gradient. With 0 it recomputes all that it can.
# How many times over a block makes JAX trace its body.
REPEATS = dict.fromkeys([*reference.DERIVATIVES, "minimize", "lmap"], 2.5) | {"hessian": 5}
MOST_COST = 100  # The few programs above this would take a quarter of the time.
TRIES = 300  # Programs to draw in search of one pair of features.


class Place(NamedTuple):
    """What the blocks around a statement allow there."""

    has_devices: bool = False  # For a `shard_map`, which uses them all.
    careless: bool = False  # It may write anything in a map.
    favoured: frozenset = frozenset()  # The features whose blocks are drawn more often.
    writable: tuple = EVERY_CELL
    in_member: bool = False
    minds_weights: bool = False  # Inside a view or a `minimize`.
    around: tuple = ()  # The kinds of those blocks, from the outermost transform inwards.
    watchers: frozenset = frozenset()  # The kinds of those around it.
    is_hidden: bool = False  # From one of those.
    knows_member: bool = True  # Whether they can tell the number of the innermost member.

    def inside(self, kind, option=0):
        writable, transform = EVERY_CELL if kind == "pure" else self.writable, transform_of(kind)
        if kind in reference.MERGING_MAPS and not self.careless:
            writable = tuple(name for name in writable if name in (*MERGED, "metric"))
        if kind == "shard_map of replicas":  # These cells would make the devices differ.
            writable = tuple(name for name in writable if name not in MERGED)
        if kind.endswith("stack"):
            writable = (*(n for n in writable if n != "own"), *["own"] * ("cell" in self.writable))
        if transform == "jax.grad":
            writable = tuple(
                name for name in writable if name in (*reference.STATES, "rng", "metric")
            )
        hides = transform in HIDING or (transform, option) == ("minimize", 2)
        takes_gradient = transform in (*reference.DERIVATIVES, "minimize")
        is_traced = (
            "computed" in kind or transform == "shard_map" or (transform, option) == ("member", 1)
        )
        return self._replace(
            watchers=self.watchers | {kind}.intersection(reference.WATCHERS),
            is_hidden=self.is_hidden
            or (hides and bool(self.watchers - {"patch"}))
            or (takes_gradient and "grad captured" in self.watchers),
            knows_member=not (is_traced and self.watchers)
            if "stack" in kind
            else self.knows_member,
            has_devices=self.has_devices and transform != "shard_map",
            writable=() if kind == "jax.vmap" else writable,
            minds_weights=self.minds_weights or transform in ("view", "minimize"),
            in_member=self.in_member or kind.endswith("stack"),
            around=self.around if transform in ("view", "member") else (*self.around, kind),
        )

    def transforms(self):
        return _transforms(self.around)

    def derivatives(self):
        return self.transforms() & {*reference.DERIVATIVES, "minimize"}

    def order(self):
        """How many derivatives are taken here, whether or not they are used."""
        kinds = [kind for kind in map(transform_of, self.around) if kind in self.derivatives()]
        return len(kinds) + kinds.count("hessian")

    def bare(self):
        """JAX's own transforms since the last of ours. They cannot take a cell through a branch."""
        inwards = itertools.takewhile(lambda kind: not is_ours(kind), reversed(self.around))
        return [transform_of(kind) for kind in inwards][::-1]

    def devices_differ(self):
        return "shard_map" in self.transforms() and "shard_map of replicas" not in self.around

    def allows_block(self, kind, option):
        is_while = kind in ("lax.while", "while on a cell")
        transforms = self.transforms()
        if kind.startswith("shard_map"):
            return self.has_devices
        if kind in reference.WATCHERS and self.inside(kind).is_hidden:
            return False
        if transform_of(kind) in reference.DERIVATIVES:
            return kind.endswith("unused") == bool(self.derivatives())
        if kind in reference.MINIMIZED:
            has_weight = kind != "minimize" or self.in_member
            # Devices add up their gradients of a shared weight, but the reference runs each alone.
            is_summed = self.devices_differ() and "pure" in self.around
            is_writable = has_weight and reference.MINIMIZED[kind] in self.writable
            return is_writable and not is_summed and self.order() < 2  # A third is too rough.
        if is_while and self.derivatives() - set(reference.FORWARD):
            return False  # JAX has no reverse `while`.
        if kind == "while on a cell" and not any(map(is_ours, self.around)):
            return False  # Before JAX 0.12, its condition misses the loop's writes.
        if kind == "lax.cond" and "shard_map" in transforms and transforms & VECTORISED:
            return False  # JAX's `vmap` of a `cond` loses track of what varies between devices.
        # A gradient and a verdict are collectives, which devices must not branch around.
        if kind == "lax.cond" and self.devices_differ() and self.derivatives():
            return False
        if kind == "atomic" and self.devices_differ():
            # They share the verdict, but the reference runs each alone, so no `check` may differ.
            return option != 1 and "lax.cond" not in self.around
        if kind == "jax.checkpoint" and {"jax.vmap", "jax.grad"} <= set(self.bare()):
            return False  # With `JAX_REMAT3`, JAX raises if that reads a ref.
        if kind == "jax.checkpoint" and "jax.grad" in self.bare():
            return JAX_DIFFERENTIATES_ITS_CHECKPOINT
        if is_while or kind == "lax.cond":
            return "jax.vmap" not in self.bare() and "jax.grad" not in self.bare()[:-1]
        return True

    def allows_access(self, kind, name="rng", index=None):
        if kind == "attend":
            return True
        if kind == "mark":
            return (
                bool(self.watchers) and not self.is_hidden and (name == "all" or self.knows_member)
            )
        if kind == "log":
            return "metric" in self.writable
        if name == "own" and index in reference.ROW_INDICES:
            return False
        # JAX has no forward `custom_vjp`, and its two modes differ on a read out of range.
        is_forward = self.derivatives() & {*reference.FORWARD, "hessian"}
        if is_forward and (kind == "custom_vjp" or (index == "outside" and name in DIFFERENTIABLE)):
            return False
        if kind == "custom_jvp" and self.order() > 1 and self.transforms() & LOOPS:
            return False  # There the scan of an older JAX drops the rule.
        is_spread = "shard_map" in self.transforms()
        if index == "empty" and is_spread and jax.__version_info__[:2] == (0, 11):
            return False  # Its compiler crashes on an empty read in a `shard_map`.
        if kind in reference.READS:
            return True
        if kind == "write NaN":
            return name in self.writable
        in_map = not self.careless and any(kind in reference.MERGING_MAPS for kind in self.around)
        if name == "mean" and index in reference.ROW_INDICES and "computed" in index:
            return "mean" in self.writable and set(self.around).isdisjoint(reference.MERGING_MAPS)
        only_adds = index in ("repeated", "repeated members") or (name == "total" and in_map)
        return name in self.writable and (kind == "add" or not only_adds)

    def allows(self, program):
        """Whether a program that was not drawn here, but cut down, could stand here."""
        for statement in program:
            kind = statement[0]
            if not is_block(statement):
                ends_atomic = self.around[-1] == "atomic" and statement is program[-1]
                allowed = self.allows_access(*statement) and (kind != "write NaN" or ends_atomic)
            else:
                _, option, body = statement
                allowed = self.allows_block(kind, option) and self.inside(kind, option).allows(body)
                allowed &= kind not in reference.WATCHERS or body[-1:] == [LAST_MARK]
                allowed &= option == 2 or not any(inner[0] == "write NaN" for inner in body)
            if not allowed:
                return False
        return True


@functools.cache
def _transforms(kinds):
    return frozenset(map(transform_of, kinds))


def is_ours(kind):
    return not kind.startswith(("jax.", "lax.", "while", "lmap", "eager"))


class Case(NamedTuple):
    outer: str  # The outermost transform.
    program: list
    compiled: bool = True
    target: int | None = None  # It runs as one trace of a step with a budget.

    def digest(self):
        return hashlib.sha256(repr((self.outer, self.program)).encode()).hexdigest()[:16]

    def cost(self):
        return _cost([(self.outer, reference.BATCH_OF.get(self.outer, 0), self.program)])

    def is_allowed(self):
        careless = reference.is_refused(self.program)
        return Place(self.compiled, careless).inside(self.outer).allows(self.program)


def _cost(program):
    """Roughly how many statements JAX traces, which is where a program's time goes."""
    total = len(program)
    for kind, option, body in filter(is_block, program):
        transform = transform_of(kind)
        is_uneven = (transform, option) in [("microbatch", 1), ("minimize", 2), ("smap", 1)]
        repeats = REPEATS.get(transform, 1) * (2 if is_uneven else 1)
        total += repeats * (_cost(body) + (transform in ("minimize", "pure")))
    return total


def cases(seed, wanted=()):
    """Endless programs, no two alike. One in eight is compiled, and one in forty is refused.

    Until each `wanted` pair of features has met, it prefers programs in which a new one does.
    """
    wanted = set(map(frozenset, wanted))
    rng, seen = random.Random(seed), set()
    for number in itertools.count():
        # A `shard_map` cannot be stepped through.
        compiled, refused = number % 8 == 0, number % 40 == 39
        goal = {pair for pair in wanted if ("shard_map" in pair) == compiled and not refused}
        favoured = frozenset(rng.choice(sorted(map(sorted, goal))) if goal else ())
        drawn = _candidates(rng, Place(compiled, refused, favoured), TARGETS[number % len(TARGETS)])
        fresh = (case for case in drawn if repr(case[:2]) not in seen)
        case = _best(fresh, goal) if goal else next(fresh)
        if wanted:
            wanted -= features.pairs_in(case)
        seen.add(repr(case[:2]))
        yield case


def _best(candidates, goal):
    """Of the first few that hold a pair of the `goal`, the one that holds most for its cost."""
    gains = ((len(goal & features.pairs_in(c)), c) for c in itertools.islice(candidates, TRIES))
    useful = itertools.islice(((gain / c.cost(), c) for gain, c in gains if gain), 3)
    return max(useful, key=lambda pair: pair[0], default=(0, next(candidates)))[1]


def _candidates(rng, place, target):
    while True:
        outer = _weighted(rng, OUTERMOST)
        nesting = rng.choice([1, 2, 2, 3, reference.DEPTH])
        program = _program(rng, place.inside(outer), nesting)
        is_affordable = Case(outer, program).cost() <= MOST_COST
        if is_affordable and reference.is_refused(program) == place.careless:
            kinds = {outer, *(transform_of(kind) for kind, *_ in reference.statements_of(program))}
            is_planned = {"attend", *features.BACKWARD} & kinds
            is_planned = is_planned and (outer != "eager" or not place.has_devices)
            yield Case(outer, program, place.has_devices, target if is_planned else None)


@functools.cache
def _block_weights(favoured):
    """Adds half of all weight for each favoured feature, shared among the blocks that have it."""
    weights, extra = dict(BLOCKS), sum(BLOCKS.values()) / 2
    for name in sorted(favoured):
        kinds = [kind for kind in BLOCKS if name in features.of_block(kind)]
        weights |= {kind: weights[kind] + extra / len(kinds) for kind in kinds}
    return weights


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _program(rng, place, nesting):
    """Accesses around blocks, one of which is nested `nesting` deep."""
    if not nesting:
        return [_access(rng, place) for _ in range(rng.choice([1, 2, 2, 3]))]
    program = [_access(rng, place) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    for depth in [nesting, 1] if rng.random() < 0.15 else [nesting]:
        program.insert(rng.randint(0, len(program)), _block(rng, place, depth))
    return program


def _block(rng, place, nesting):
    while True:
        kind = _weighted(rng, _block_weights(place.favoured))
        option = rng.randrange(3) if {kind, transform_of(kind)} & set(WITH_OPTIONS) else 0
        if place.allows_block(kind, option):
            break
    body = _program(rng, place.inside(kind, option), nesting - 1)
    if kind in reference.WATCHERS:
        body.append(LAST_MARK)
    floats = [name for name in place.writable if name in ("param", "state", "mean")]
    if kind == "atomic" and option == 2 and floats:
        body.append(("write NaN", rng.choice(floats)))
    return kind, option, body


def _access(rng, place):
    rules = reference.RULES if place.derivatives() else []  # Elsewhere a rule is not used.
    indices = [*reference.INDICES, *reference.ROW_INDICES]
    while True:
        kinds = ["draw", "log", "get", *reference.WRITES, *rules, rng.choice(reference.VIEWS)]
        kind = rng.choice(kinds)
        mark = "mark", rng.choice(["all", "own", "own"]) if place.in_member else "all"
        if place.allows_access(*mark) and rng.random() < 0.6:
            return mark
        if rng.random() < 0.1:
            return ("attend",)
        if kind == "log" and place.allows_access(kind):
            whose = rng.choice(["all", "own", "own"]) if place.in_member else "all"
            return kind, rng.choice(reference.REDUCTIONS), whose
        # Views and `minimize` act on weights alone.
        weights = ["param", *["own"] * place.in_member]
        extra = 12 if kind in reference.VIEWS else 3 * place.minds_weights
        names = [*reference.SHARED, "own", *weights * extra]
        # The kind is kept for some tries, as in a map most cells cannot be written.
        for _ in range(8):
            name, index = rng.choice(names), rng.choice(indices)
            access = (kind,) if kind == "draw" else (kind, name, index)
            if place.allows_access(*access):
                return access
