"""Tells which features a generator of test cases never draws together."""

import itertools


def missing_pairs(features, cases, cannot_meet=()) -> list[tuple[str, str]]:
    """Return the pairs of features that no case holds together.

    Args:
        features: The names of all features.
        cases: For each case, the set of the names that it holds.
        cannot_meet: The pairs that no case can hold, each in any order.

    Raises:
        ValueError: If a case or a pair has a name that is not among the features.
    """
    features = list(features)
    settled = set()
    for names in (*cases, *cannot_meet):
        if unknown := set(names).difference(features):
            raise ValueError(f"{sorted(unknown)} are not among the features.")
        settled.update(itertools.permutations(names, 2))
    return [pair for pair in itertools.combinations(features, 2) if pair not in settled]
