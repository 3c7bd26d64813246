"""What `atomic` costs on an H100, against the same step with no guard, and what it checks."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax._src.interpreters import pxla

import cellax as cx
from gpu.compiling import CUBLAS, array_on, compiled, lazy_on, on_gpus

LAYERS, WIDTH = 12, 1024
GRADIENTS = 4 * LAYERS * WIDTH * (WIDTH + 1)  # Bytes. Adam's slots take twice as many.


class Learner(cx.Module):
    def __init__(self, scanned, **options):
        rng = cx.Rng(0)
        layer = functools.partial(cx.nn.Linear, WIDTH, WIDTH, rng=rng)
        self.net = [cx.LayerScan(layer, LAYERS)] if scanned else [layer() for _ in range(LAYERS)]
        self.opt = cx.Optimizer(self.net, optax.adam(1e-3), **options)

    def loss(self, x):
        return functools.reduce(lambda x, layer: jnp.tanh(layer(x)), self.net, x).mean()

    def train(self, x):
        return self.opt.minimize(self.loss, x)


class OnHost(jax.NamedSharding):
    """Devices that only compile list no memories, so JAX would drop this kind."""

    memory_kind = "pinned_host"

    def __eq__(self, other):
        return isinstance(other, OnHost) and super().__eq__(other)

    def __hash__(self):
        return hash(self.spec)


@pytest.fixture(autouse=True)
def _results_may_lie_on_the_host(monkeypatch):
    monkeypatch.setattr(pxla, "_maybe_get_and_check_out_shardings", lambda _, given, *__: given)


GUARDS = {
    "none": lambda step: step,
    "check": functools.partial(cx.atomic, check=jnp.isfinite),
    "default": cx.atomic,
}


@functools.cache
def made(guard, *traits):
    scanned, sharded = "scanned" in traits, "sharded" in traits
    whole = on_gpus(2 if sharded else 1)
    split = whole.update(spec=jax.P(*[None] * scanned, "d")) if sharded else whole
    slots = OnHost(split.mesh, split.spec) if "host slots" in traits else None
    learner = cx.lazy(
        lambda: Learner(scanned),
        lambda _, cell: split if cell.ndim else whole,
        slots=lambda *_: slots,
    )
    x = array_on(whole.update(spec=jax.P("d")), 64, WIDTH)
    return compiled(GUARDS[guard](learner.train), x, flags=CUBLAS)


MODELS = [(), ("scanned",), ("sharded",), ("scanned", "sharded"), ("host slots",)]


@pytest.mark.parametrize("traits", MODELS, ids=str)
def test_a_check_is_free(traits):
    plain, guarded = made("none", *traits), made("check", *traits)
    assert guarded.temporaries <= 1.1 * plain.temporaries
    assert guarded.kernels <= 1.1 * plain.kernels
    assert (guarded.host_waits, guarded.donated) == (0, plain.donated)


@pytest.mark.parametrize("traits", MODELS, ids=str)
def test_the_default_verdict_needs_one_copy_of_the_gradients(traits):
    plain, guarded = made("none", *traits), made("default", *traits)
    assert guarded.temporaries <= plain.temporaries + GRADIENTS
    assert guarded.kernels <= 1.4 * plain.kernels
    assert (guarded.host_waits, guarded.donated) == (0, plain.donated)
    assert guarded.collectives.total() <= plain.collectives.total() + ("sharded" in traits)


def test_slots_in_host_memory_stay_there_under_the_default_verdict():
    def on_device(step):
        return step.memory.argument_size_in_bytes + step.temporaries

    assert on_device(made("default", "host slots")) <= on_device(made("default")) - GRADIENTS


def test_a_scaled_loss_does_not_make_the_host_wait():
    learner = lazy_on(on_gpus(), lambda: Learner(True, loss_scale=True))
    assert compiled(learner.train, array_on(on_gpus(), 64, WIDTH), flags=CUBLAS).host_waits == 0


def formulas(text):
    """Each operation that the program runs, as its name and the formulas of its operands.

    A formula reaches back to the program's parameters, through fusions and past changes of layout.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*\n((?:  .*\n)+)", text, re.MULTILINE))
    found = []

    def walk(body, inputs):
        known = {}
        pattern = r"(%\S+) = (\(.*?\)|\w+)\S* ([\w-]+)\((.*?)\)(.*)"
        for name, dtype, operation, inside, rest in re.findall(pattern, body):
            operands = [known[x] for x in re.findall(r"%[\w.-]+", inside)]
            if operation == "parameter" and inputs:
                known[name] = inputs[int(inside)]
            elif operation == "fusion":
                known[name] = walk(bodies[re.search(r"calls=(%[\w.-]+)", rest)[1]], operands)
            elif operation == "get-tuple-element":
                known[name] = operands[0][2 + int(re.search(r"index=(\d+)", rest)[1])]
            elif operation in ("bitcast", "copy") and operands[0][1] == dtype:
                known[name] = operands[0]
            else:
                known[name] = (operation, dtype, *(operands or [inside]))
                found.append(known[name])
        return known[name]

    walk(bodies[re.search(r"^ENTRY (%\S+)", text, re.MULTILINE)[1]], None)
    return found


def through_float16(cell, x):
    h = x.astype("float16")
    cell[...] += h.astype("float32")
    return h


def checks_what_it_stores(dtype, step):
    cell = lazy_on(on_gpus(), lambda: cx.State(jnp.zeros(4096, dtype)))
    found = formulas(compiled(cx.atomic(step), cell, array_on(on_gpus(), 4096)).text)
    (stored,) = {f[3] for f in found if f[0] == "select"}
    tested = {f[2] for f in found if f[0] in ("is-finite", "bitcast", "bitcast-convert")}
    return stored in tested


STEPS = [
    ("float32", through_float16),
    *((dtype, lambda cell, x: cell.set(2 * x)) for dtype in ("bfloat16", "float16")),
    *((dtype, lambda cell, x: cell.set(2 * x)) for dtype in ("float8_e4m3fn", "float8_e5m2")),
]


@pytest.mark.parametrize(("dtype", "step"), STEPS)
def test_the_verdict_checks_the_bits_that_it_stores(dtype, step):
    assert checks_what_it_stores(dtype, step)


def test_a_check_of_the_wide_value_would_show(monkeypatch):
    monkeypatch.setattr("cellax.transforms.atomic.finite_check._is_finite", jnp.isfinite)
    assert not checks_what_it_stores(*STEPS[-2])
