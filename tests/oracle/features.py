"""Which features meet in a program. Two meet in a statement that has one, inside the other.

A new kind of statement joins `FEATURES` under the first word of its name.
"""

import itertools

from oracle import reference

FEATURES = [
    *["jit", "checkpoint", "scan", "atomic", "vmap", "smap", "lmap", "shard_map"],
    *["grad", "microbatch", "jvp", "vjp", "hessian", "budget"],
    *["jax.jit", "jax.checkpoint", "jax.grad", "jax.vmap", "lax.scan", "lax.cond", "lax.while"],
    *["stack", "rows", "traced rows", "view", "minimize", "pure", "capture", "patch"],
    *["write", "draw", "log", "custom rule", "pieces", "refusal", "mark"],
]
# The kinds, or their first words, that count as another feature. None counts as no feature.
ALIASES = {
    **dict.fromkeys(reference.WRITES, "write"),
    **dict.fromkeys(reference.VIEWS, "view"),
    **dict.fromkeys(reference.RULES, "custom rule"),
    **{"jacfwd": "jvp", "jacrev": "vjp", "while": "lax.while", "member": "rows"},
    **dict.fromkeys(["get", "attend", "eager", "write NaN"]),
}
CANNOT_MEET = {
    **dict.fromkeys(
        itertools.combinations(["write", "draw", "log", "custom rule", "pieces", "mark"], 2),
        "Each is one statement, which holds no other.",
    ),
}
BACKWARD = {"grad", "microbatch", "vjp", "jacrev", "hessian", "minimize"}  # A budget plans these.


def nests_in(case):
    """For each statement that runs: its features, with those of the blocks around it."""
    if reference.is_refused(case.program):
        return set()
    return set(_nests([(case.outer, 0, case.program)], frozenset(), case.target is not None))


def pairs_in(case):
    return {frozenset(pair) for nest in nests_in(case) for pair in itertools.combinations(nest, 2)}


def of_block(kind):
    return _features_of((kind, 0, [("draw",)]), has_budget=False)


def _nests(program, around, has_budget):
    for statement in program:
        nest = around | _features_of(statement, has_budget)
        if reference.is_block(statement):
            yield from _nests(statement[-1], nest, has_budget)
        else:
            yield nest


def _features_of(statement, has_budget):
    kind, word = statement[0], reference.transform_of(statement[0])
    is_block = reference.is_block(statement)
    index = statement[-1] if not is_block and statement[-1] in reference.ROW_INDICES else ""
    takes_one = kind in ("minimize a row", *reference.ONE_MEMBER)
    holds = {
        ALIASES.get(kind, ALIASES.get(word, word)): True,
        "capture": word == "capture" or kind == "grad captured",
        "stack": kind.endswith("stack"),
        "traced rows": "computed" in kind + index or (takes_one and statement[1] == 1),
        "budget": has_budget and word in BACKWARD,
        "pieces": has_budget and kind == "attend",
        "refusal": kind == "atomic" and statement[-1][-1][0] == "write NaN",
    }
    found = {name for name, is_held in holds.items() if name and is_held}
    return found | {"rows"} if index or takes_one or " rows " in kind else found
