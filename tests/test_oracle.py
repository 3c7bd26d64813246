"""Random programs through cellax, against the NumPy interpreter.

`make soak` runs 10,000 of them.
"""

import collections
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import oracle_reference as reference
import pytest
from hypothesis import strategies as st
from jax import lax

import cellax as cx
from cellax.core import boundary, refs

COUNT = int(os.environ.get("CELLAX_PROGRAMS", "60"))
SEEDS = range(max(2, COUNT // 250))
# Shrinking takes minutes, so only a soak does it.
PHASES = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (COUNT > 1000)]
START = np.array([0.4, -0.7, 0.9])
PLAIN = {
    "jit": cx.jit,
    "jax.jit": jax.jit,
    "checkpoint": cx.checkpoint,
    "jax.checkpoint": jax.checkpoint,
}
BLOCKS = [*PLAIN, "scan", "lax.scan", "while", "cond", "atomic", "grad", "vmap", "smap", "lmap"]


@st.composite
def programs(draw, depth=4, in_grad=False, in_map=False, careless=False):
    statements = []
    for _ in range(draw(st.integers(1, 3))):
        kinds = ["get", "set", "add", "swap", "draw"] * (1 if depth else 3) + (
            BLOCKS if depth else []
        )
        kind = draw(st.sampled_from(kinds))
        if kind == "draw":
            statements.append((kind,))
        elif kind not in BLOCKS:
            names = [*reference.FIRST, "tied"]
            if in_map and kind != "get" and not careless:
                names = ["mean", "total"] if kind == "add" else ["mean"]
            statements.append(
                (kind, draw(st.sampled_from(names)), draw(st.sampled_from(list(reference.INDICES))))
            )
        else:
            # JAX has no reverse mode for `while`, and differences of differences are too rough.
            kind = {"while": "lax.scan", "grad": "aux"}.get(kind, kind) if in_grad else kind
            option = draw(st.integers(0, 2))
            body = draw(
                programs(
                    depth - 1,
                    in_grad or kind == "grad",
                    in_map or kind in ("vmap", "smap"),
                    careless,
                )
            )
            if kind == "atomic" and option == 2:
                body.append(
                    ("spoil", "mean" if in_map else draw(st.sampled_from(["param", "state"])))
                )
            statements.append((kind, option, body))
    return statements


class Runner:
    def __init__(self):
        first = reference.World().cells
        options = {
            "kept": {"rollback": False},
            "total": {"merge": "sum"},
            "mean": {"merge": "mean"},
        }
        kinds = {"param": cx.Param, "cell": cx.Cell}
        self.cells = {n: kinds.get(n, cx.State)(x, **options.get(n, {})) for n, x in first.items()}
        self.cells["tied"], self.rng = self.cells["cell"], cx.Rng(0)

    def run(self, program, x):
        for kind, *details in program:
            if kind == "draw":
                x = x + jax.random.uniform(self.rng(), (3,))
            elif kind == "spoil":
                self.cells[details[0]][-1] = jnp.inf
            elif kind in BLOCKS or kind == "aux":
                x = self.block(kind, details[0], lambda x, body=details[1]: self.run(body, x), x)
            else:
                x = self.access(kind, self.cells[details[0]], reference.INDICES[details[1]], x)
        return x

    def access(self, kind, cell, index, x):
        if kind in ("get", "swap"):
            old = cell[index] if kind == "get" else cell.swap(jnp.cos(x).mean(), index)
            return jnp.sin(x + old.sum())
        (cell.set if kind == "set" else cell.addupdate)(jnp.cos(x).mean(), index)
        return x

    def block(self, kind, option, f, x):
        if kind in PLAIN:
            return PLAIN[kind](f)(x)
        if kind == "scan":
            return cx.scan(lambda x, _: (f(x), None), x, length=1 + option, remat=option)[0]
        if kind == "lax.scan":
            return lax.scan(lambda x, _: (f(x), None), x, length=1 + option)[0]
        if kind == "while":
            return lax.while_loop(lambda c: c[0] <= option, lambda c: (c[0] + 1, f(c[1])), (0, x))[
                1
            ]
        if kind == "cond":
            return lax.cond(x[option] > 0.123, f, jnp.negative, x)
        if kind == "atomic":
            return cx.atomic(f, check=(lambda y: y[0] > 0.123) if option == 1 else None)(x)[0]
        if kind in ("grad", "aux"):
            slope, y = cx.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True)(x)
            return y if kind == "aux" else y + 0.1 * slope
        mapped = {
            "vmap": cx.vmap(f),
            "lmap": cx.lmap(f),
            "smap": cx.smap(f, batch_size=1 + option, remat=option == 1),
        }
        return mapped[kind](jnp.stack([x, 0.5 * x, -x])).mean(0)


def agrees(program, outer):
    """Returns whether the program ran. It is False for a refusal that the contract names."""
    runner, world = Runner(), reference.World()
    try:
        reference.check_maps(program)
    except reference.Refused:
        with pytest.raises(refs.SharedWriteError):
            cx.jit(lambda x: runner.run(program, x))(START)
        return False

    def close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)

    def moved(point):
        again = reference.World(world.tape)
        again.cells["param"] = point[3:]
        return reference.run(program, again, point[:3]).sum()

    expected, x = reference.run(program, world, START), cx.Param(START)
    if outer == "grad":
        gradient = cx.grad(
            lambda: ((y := runner.run(program, x[...])).sum(), y),
            wrt=[x, runner.cells["param"]],
            has_aux=True,
        )
        grads, actual = cx.jit(gradient)()
        close(
            np.concatenate(list(grads.values())),
            reference.slopes(moved, np.concatenate([START, reference.World().cells["param"]])),
        )
    else:
        actual = {"eager": lambda f: f, **PLAIN}[outer](lambda x: runner.run(program, x))(x[...])
    close(actual, expected)
    for name, value in world.cells.items():
        close(runner.cells[name][...], value)
    assert runner.rng[...] == world.key
    return True


def search(seed, count, careless=False):
    outcomes = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=PHASES,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data(), st.sampled_from(["grad", "jit", "jax.jit", "eager"]))
    def check(data, outer):
        program = data.draw(programs(in_grad=outer == "grad", careless=careless))
        with jax.enable_x64(True):
            outcomes[agrees(program, outer)] += 1

    check()
    return outcomes


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    count = COUNT // len(SEEDS)
    # A few programs may write anything in a map, which the contract refuses.
    outcomes = search(seed, count) + search(seed, count // 10, careless=True)
    assert outcomes[False] < outcomes.total() / 10
    jax.clear_caches()


@pytest.mark.parametrize("fault", ["doubled write", "dropped write", "reused key"])
def test_the_oracle_catches_a_fault_in_the_boundary(fault, monkeypatch):
    right = boundary.Program.__call__

    def wrong(program, state, arrays):
        outputs, new = right(program, state, arrays)
        changes = dict(zip(program.written, new, strict=True))
        if fault == "doubled write":
            return outputs, right(
                program, [changes.get(i, x) for i, x in enumerate(state)], arrays
            )[1]
        spared = refs.Use.DRAW if fault == "reused key" else refs.Use.WRITE | refs.Use.ADD
        return outputs, [state[i] if program.uses[i] & spared else x for i, x in changes.items()]

    monkeypatch.setattr(boundary.Program, "__call__", wrong)
    with pytest.raises(AssertionError):
        search(0, 300)
