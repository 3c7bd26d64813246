"""Random models, and faults that are planted in them at a known line, layer and pass."""

import dataclasses
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cellax as cx

WIDTH, ROWS = 4, 6
KINDS = ["forward", "backward", "batch", "cell", "draw"]
# For each setting of a layer: the kind of fault, its harmless value, and its harmful one.
KNOBS = {
    "shift": ("forward", 100.0, -100.0),
    "floor": ("forward", 1.0, -1e3),
    "heat": ("forward", -1.0, 200.0),
    "scale": ("forward", 1.0, 0.0),
    "gate": ("backward", 1.0, 0.0),
    "length": ("backward", 1.0, 0.0),
    "base": ("backward", 1.0, 0.0),
    "margin": ("draw", 1.0, -0.02),
}
LINES = {
    line.rpartition("# ")[2]: f"planted.py:{number}"
    for number, line in enumerate(Path(__file__).read_text().splitlines(), 1)
}


class Mlp(cx.Module):
    def __init__(self, rng, has_masks):
        self.linear, self.has_masks = cx.nn.Linear(WIDTH, WIDTH, rng=rng), has_masks
        self.knobs = {name: cx.State(harmless) for name, (_, harmless, _) in KNOBS.items()}
        self.mask = cx.State(jnp.array([[0.0, -jnp.inf, 0.0, 0.0]]))

    def __call__(self, x, key):
        h, knob = self.linear(x), jax.lax.stop_gradient(cx.read(self.knobs))
        if self.has_masks:
            h += 0.1 * jnp.where(h > 0.5, jnp.log(h - 0.25), 0) + jax.nn.softmax(h + self.mask[...])
            h += jax.nn.softmax(jnp.where(jnp.arange(WIDTH)[None] < 3, h, -jnp.inf))
        noise = jax.random.uniform(key, h.shape)
        y = jnp.log(h + knob["shift"])  # shift
        y += jnp.sqrt(h * h + knob["floor"])  # floor
        y += jnp.exp((h * h + 1) * knob["heat"])  # heat
        y += h / knob["scale"]  # scale
        y += jnp.sqrt((h * h + 1) * knob["gate"])  # gate
        y += jnp.linalg.norm(h * knob["length"], axis=-1, keepdims=True)  # length
        y += ((h * h + 1) * knob["base"]) ** 0.5  # base
        y += jnp.log(noise + knob["margin"])  # margin
        return jnp.sin(y)


class Block(cx.Module):
    def __init__(self, rng, design):
        self.mlp, self.wrapper = Mlp(rng, design.has_masks), design.wrapper

    def __call__(self, x, key):
        def run(x):
            return x + self.mlp(x, key)

        if self.wrapper == "cond":
            return jax.lax.cond(jax.random.uniform(key) < 2, run, jnp.negative, x)
        return {"none": run, "checkpoint": cx.checkpoint(run), "jit": cx.jit(run)}[self.wrapper](x)


class Net(cx.Module):
    def __init__(self, rng, design):
        self.is_mapped = design.is_mapped
        if design.remat is None:
            self.blocks = [Block(rng, design) for _ in range(design.depth)]
        else:
            self.blocks = cx.LayerScan(lambda: Block(rng, design), design.depth, remat=design.remat)

    def layers(self, x, key):
        for block in self.blocks if isinstance(self.blocks, list) else [self.blocks]:
            x = block(x, key)
        return x

    def __call__(self, x, key):
        if self.is_mapped:
            return (cx.vmap(lambda row: self.layers(row[None], key))(x) ** 2).mean()
        return (self.layers(x, key) ** 2).mean()


@dataclasses.dataclass(frozen=True)
class Design:
    depth: int
    remat: int | None  # None for a list of layers.
    wrapper: str
    is_mapped: bool
    microbatch: int | None
    has_masks: bool  # Whether there are harmless NaNs and infinities.

    @classmethod
    def drawn(cls, seed):
        choose = random.Random(seed).choice
        remat, wrapper = choose([None, 0, 1, 2]), choose(["none", "checkpoint", "cond", "jit"])
        depth = choose([2, 3] if remat is None else [4, 5, 6])
        return cls(depth, remat, wrapper, choose([False, True]), choose([None, 3]), seed % 2 == 0)


class Learner(cx.Module):
    def __init__(self, design):
        self.design, self.rng = design, cx.Rng(0)
        self.net = Net(self.rng, design)
        self.opt = cx.Optimizer(self.net, optax.adam(1e-3))

    @cx.jit
    @cx.atomic
    def train(self, x):
        key = self.rng()
        return self.opt.minimize(lambda x: self.net(x, key), x, microbatch=self.design.microbatch)


@dataclasses.dataclass
class Case:
    x: np.ndarray
    key: jax.Array  # The one that the step drew.
    verdict: cx.Verdict
    expected: tuple | None  # The line or the kind of input, the path, and whether it is backward.


def planted(learner, kind, seed):
    """Draws new weights, plants a fault unless `kind` is None, and takes a step that meets it."""
    numbers, choose = np.random.default_rng(seed), random.Random(seed).choice
    for param in cx.cells(learner.net, cx.Param).values():
        param[...] = numbers.normal(0, 0.5, param.shape).astype(np.float32)
    for block in learner.net.blocks:
        cx.write(block.mlp.knobs, {name: harmless for name, (_, harmless, _) in KNOBS.items()})
    x = numbers.normal(size=(ROWS, WIDTH)).astype(np.float32)
    row = choose(range(learner.design.depth))
    mlp, path = learner.net.blocks[row].mlp, f"net.blocks.{row}.mlp"
    bad, column = choose([np.nan, np.inf, -np.inf]), choose(range(WIDTH))
    expected = None
    if kind == "batch":
        x[choose(range(ROWS)), column], expected = bad, ("argument", "x", False)
    elif kind == "cell":
        mlp.linear.weight[0, column], expected = bad, ("cell", f"{path}.linear.weight", False)
    elif kind is not None:
        name = choose([name for name, knob in KNOBS.items() if knob[0] == kind])
        mlp.knobs[name][...], expected = KNOBS[name][2], (LINES[name], path, kind == "backward")
    for _ in range(1000 if kind == "draw" else 1):
        key = cx.Rng(learner.rng[...])()
        if not (verdict := learner.train(x)[1]):
            break
    return Case(x, key, verdict, expected)


def answer(learner, case):
    """What `explain` says, in the form of `case.expected`."""
    found = case.verdict.explain(learner.train, case.x)
    if found is None:
        return None
    is_input = found.operation in ("argument", "cell")
    return found.operation if is_input else found.source, found.path, found.backward
