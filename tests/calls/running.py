"""Draws a sequence of calls, makes each on both sides, and compares."""

import collections
import contextlib
import functools
import io
import itertools
import random

import jax
import numpy as np
from support import Bag, to_numpy

import cellax as cx
from calls import settings
from calls.arguments import ALL_PLACES, Argument, exists, neighbour, sharding_of
from calls.functions import BODIES
from calls.reference import Reference
from calls.sequences import first_call, next_call

CALLS = 10
_names = (f"step_{number}" for number in itertools.count())


def random_state(rng, place):
    form = rng.choice(["committed", "committed", "column-major"])
    return {
        "w": Argument(form, place).make(rng, None),
        "count": jax.device_put(np.int32(0), sharding_of(place, 0)),
        "key": jax.device_put(jax.random.key(rng.randrange(9)), sharding_of(place, 0)),
    }


class Session:
    """Two models, as cells and as plain arrays, and the jitted functions of both sides."""

    def __init__(self, rng, homes):
        self.states = [random_state(rng, home) for home in homes]
        self.models = [
            Bag(w=cx.Param(s["w"]), count=cx.State(s["count"]), key=cx.State(s["key"]))
            for s in self.states
        ]
        self.offset = 0  # A Python value that traces hold, until the caches are cleared.
        self.reference = Reference(self.run)
        # The name is part of a program, so no sequence runs another's executables.
        self.name = next(_names)
        self.step_for = functools.cache(lambda f: self.jit(lambda model, x: self.run(f, model, x)))
        self.last_result = None
        self.kept = []  # Arguments and results, which no later call may change or donate.

    def run(self, function, model, x):
        return function(model, x), self.offset

    def jit(self, fn):
        fn.__name__ = self.name
        return cx.jit(fn)

    def clear_caches(self):
        jax.clear_caches()
        self.offset += 1

    def call_ours(self, call, x):
        model = self.models[call.model]
        if call.style == "fresh lambda":
            return self.jit(lambda x: self.run(call.function, model, x))(x)
        step = self.step_for(call.function)
        return step(model, x=x) if call.style == "keyword" else step(model, x)

    def check(self, call, x):
        """Makes the call on both sides. Returns whether it succeeded."""
        state = self.states[call.model]
        reference = functools.partial(self.reference.call, call.function, state)
        expected, refusal = attempt(call.flags, reference, x)
        results, error = attempt(call.flags, self.call_ours, call, x)
        if error is None and is_moved_to_the_cells(call, state, refusal):
            moved = jax.device_put(x, *state["w"].devices())
            expected, refusal = attempt(call.flags, reference, moved)
        if is_known_limit(call, state, error):
            refusal = error
        if (refusal is None) != (error is None):
            raise AssertionError(f"JAX raises {refusal!r}, and cellax {error!r}") from error
        if refusal is None:
            for result, wanted in zip(results, expected[0], strict=True):
                compare("the result", result, wanted)
            for name, value in expected[1].items():
                state[name] = placed_like(value, state[name])
            self.last_result = results[0]
            self.kept += [(a, to_numpy(a).copy()) for a in (x, results[0]) if is_live(a)]
        for model, state in zip(self.models, self.states, strict=True):
            for name, value in state.items():
                compare(f"the cell {name}", getattr(model, name)[...], value)
        for array, value in self.kept:
            assert is_live(array), "An earlier argument or result was donated"
            np.testing.assert_array_equal(to_numpy(array), value, "An earlier array has changed")
        return refusal is None


def attempt(flags, fn, *args):
    """The result or the error. `debug_nans` also prints, which would bury the history."""
    with settings.applied(flags), contextlib.redirect_stdout(io.StringIO()):
        try:
            return jax.block_until_ready(fn(*args)), None
        except Exception as error:
            return None, error


def placed_like(value, old):
    """By way of NumPy, so that nothing but the values carries over."""
    is_key = jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key)
    return jax.device_put(value if is_key else np.array(value), old.sharding)


def is_moved_to_the_cells(call, state, refusal):
    """Cells on one device fetch an argument from another, as `in_shardings` does."""
    return lies_on_one_device(call.function, state) and "incompatible devices" in str(refusal)


def is_known_limit(call, state, error):
    """Whether this is one of the two refusals that `jax.jit` does not share."""
    if "Memory kinds passed to jax.jit" in str(error):
        return call.argument.form == "unpinned host" and lies_on_one_device(call.function, state)
    return "NumPy table" in call.function and "Disallowed device-to-device" in str(error)


def trips_a_fault_of_jax(call, home):
    """Eagerly, JAX 0.10 scrambles a column-major array that it moves, and mistypes copied keys."""
    if jax.__version_info__ >= (0, 11) or "disable_jit" not in call.flags:
        return False
    copies_a_key = call.function.body == "draw" and "explicitly" in home
    return copies_a_key or call.argument.form == "column-major"


def lies_on_one_device(function, state):
    return BODIES[function.body].cells and len(state["w"].devices()) == 1


def is_live(x):
    return isinstance(x, jax.Array) and not x.is_deleted()


def traits(x):
    if not isinstance(x, jax.Array):  # Under `disable_jit`, an argument may come back as it is.
        return {"type": type(x)}
    return {
        "shape": x.shape,
        "dtype": x.dtype,
        "weak type": jax.typeof(x).weak_type,
        "memory space": jax.typeof(x).memory_space,
        "committed": x.committed,
        "memory kind": x.sharding.memory_kind,
        "parts": {d.id: part for d, part in x.sharding.devices_indices_map(x.shape).items()},
    }


def compare(what, ours, theirs):
    actual, expected = traits(ours), traits(theirs)
    for trait, wanted in expected.items():
        assert actual.get(trait) == wanted, f"{what} has {trait} {actual.get(trait)}, not {wanted}"
    np.testing.assert_allclose(to_numpy(ours), to_numpy(theirs), rtol=1e-6, err_msg=what)


def run(seed):
    """Raises AssertionError at the first difference. Counts the calls by their outcome."""
    rng = random.Random(seed)
    home = rng.choice([*filter(exists, ["device 0", "device 3"]), rng.choice(ALL_PLACES)])
    homes = home, rng.choice([home, neighbour(rng, home)])
    session, outcomes = Session(rng, homes), collections.Counter()
    history = [f"Seed {seed}. Model 0 lies at {homes[0]}, and model 1 at {homes[1]}."]
    call, good = first_call(rng, home), None
    for _ in range(CALLS):
        call = next_call(rng, call, homes)
        if trips_a_fault_of_jax(call, homes[call.model]):
            continue
        if rng.random() < 0.01:
            history.append("jax.clear_caches()")
            session.clear_caches()
        history.append(str(call))
        try:
            succeeded = session.check(call, call.argument.make(rng, session.last_result))
        except Exception as error:
            raise AssertionError("\n".join([*history, str(error)])) from error
        outcomes["agree" if succeeded else "refused"] += 1
        if succeeded:
            good = call
        else:  # Else one bad choice would spoil the rest of the sequence.
            history[-1] += ": both raise"
            call = good or first_call(rng, home)
    return outcomes
