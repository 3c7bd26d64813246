"""Counts the planted faults that `explain`, `jax_debug_nans` and checkify find. Times nothing."""

import argparse
import collections
import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import checkify

import cellax as cx
from benchmarks import ROOT

sys.path.append(str(ROOT / "tests/diagnose"))
from planted import KINDS, Case, Design, Learner, answer, planted

CASES = 200


def peers() -> dict[str, Callable[..., str | None]]:
    """JAX's own tools. Each runs the gradient of a snapshot, and returns its report or None."""
    gradient = jax.value_and_grad(lambda net, x, key: net(x, key))
    plain, checked = jax.jit(gradient), jax.jit(checkify.checkify(gradient, checkify.float_checks))

    def with_debug_nans(*args: Any) -> str | None:
        try:
            with jax.debug_nans(True), contextlib.redirect_stdout(None):
                jax.block_until_ready(plain(*args))
        except FloatingPointError as error:
            return "".join(traceback.format_exception(error))
        return None

    def with_checkify(*args: Any) -> str | None:
        error = checked(*args)[0].get_exception()
        return error and "".join(traceback.format_tb(error.traceback_info.as_python_traceback()))

    return {"jax_debug_nans": with_debug_nans, "checkify": with_checkify}


def score(counts: collections.Counter[str], case: Case, alarms: bool, has_line: bool) -> None:
    counts["faults noticed" if case.expected else "false alarms"] += alarms
    counts["right line"] += has_line


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=int, default=10, choices=[10, 20, 40, 100, 200])
    designs = parser.parse_args().designs
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for seed in range(designs):
        learner, others = Learner(Design.drawn(seed)), peers()
        numbers = range(seed * CASES // designs, (seed + 1) * CASES // designs)
        for number, kind in [(n, k) for n in numbers for k in (KINDS[n % len(KINDS)], None)]:
            case = planted(learner, kind, 2 * number + (kind is None))
            line = case.expected[0] if kind in ("forward", "backward", "draw") else None
            said = answer(learner, case)
            score(counts["explain"], case, said is not None, said is not None and said[0] == line)
            counts["explain"]["right in all"] += kind is not None and said == case.expected
            if said != case.expected:
                print(f"Case {number} of {learner.design}: {said}, not {case.expected}")
            for name, peer in others.items():
                text = peer(cx.read(learner.net), case.x, case.key)
                wanted = line and line.replace(":", '", line ') + ","
                score(
                    counts[name], case, text is not None, bool(text and wanted and wanted in text)
                )
        print(f"After {seed + 1} of {designs} designs: {dict(counts['explain'])}", file=sys.stderr)
    print(f"{CASES} faults, of which {CASES * 3 // 5} have a line, and {CASES} clean steps:")
    for name, found in counts.items():
        print(name, dict(found))
    return int(counts["explain"]["right in all"] < CASES or counts["explain"]["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())
