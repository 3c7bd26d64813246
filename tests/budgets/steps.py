"""Draws a whole training step for `jit(memory=)`: its model, what it writes, and its mesh."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import optax
from jax import P
from support import normal

import cellax as cx

ROWS, WIDTH, HIDDEN, WORDS = 256, 8, 64, 4096
MODELS = ["unrolled", "layers", "jitted", "jax.jit", "checkpointed", "branching", "recurrent"]

COMPUTED = {
    "WeightNorm": lambda w, _: cx.nn.WeightNorm(w),
    "SpectralNorm": lambda w, rng: cx.nn.SpectralNorm(w, rng=rng),
    "Parametrized": lambda w, _: cx.nn.Parametrized(jnp.tanh, w),
}


@dataclasses.dataclass(frozen=True)
class StepCase:
    model: str
    depth: int
    dropout: bool
    norm: bool
    callback: str | None  # What each layer calls: "debug", "io" or "pure".
    view: bool
    microbatch: int | None
    atomic: bool
    gradients: int
    axes: str | None  # Those of the mesh: "auto", "explicit" or "manual".
    donate: bool
    large: str | None  # An array that only pieces make smaller: "logits" or "scores".
    share: float  # The budget, as a share of what the step needs with nothing recomputed.
    weight: str | None  # The class that computes one weight of each layer.
    mode: str  # What says that the layers train: each "call", or a "view".


def draw_step(seed, **fixed):
    """The case of this seed. Fields in `fixed` are not left to chance."""
    rng, fields = random.Random(seed), {}

    def pick(name, *choices):
        return fields.setdefault(name, fixed.get(name, rng.choice(choices)))

    model = pick("model", *MODELS)
    pick("depth", rng.randint(3, 30 if model in ("layers", "recurrent") else 6))
    axes = pick("axes", None, None, None, "auto", "explicit", "manual")
    pick("dropout", False, True)
    pick("norm", False, True)
    pick("callback", None, *([] if axes else [None, "debug", "io", "pure"]))
    pick("view", False, True)
    pick("microbatch", None, None, ROWS // 2)
    pick("atomic", False, True)
    pick("gradients", 1, 1, 2)
    pick("donate", True, True, False)
    pick("share", rng.random())
    # Only on one device does every row see every other.
    pick("large", None, None, "logits", "logits" if axes else "scores")
    weight = pick("weight", None, None, None, "WeightNorm", "SpectralNorm", "Parametrized")
    pick("mode", "view", "view" if weight == "SpectralNorm" else "call")
    return StepCase(**fields)


class Layer(cx.Module):
    def __init__(self, case, rng, heard):
        self.case, self.heard = case, heard
        self.up = cx.nn.Linear(WIDTH, HIDDEN, rng=rng)
        if case.weight:
            self.up = cx.replace(self.up, "weight", lambda w: COMPUTED[case.weight](w, rng))
        self.down = cx.nn.Linear(HIDDEN, WIDTH, rng=rng)
        self.norm = cx.nn.BatchNorm(HIDDEN) if case.norm else None
        self.dropout = cx.nn.Dropout(0.25, rng=rng) if case.dropout else None
        self.calls = cx.State(0, merge="sum")
        self.attention = (
            cx.nn.MultiheadAttention(WIDTH, 4, rng=rng) if case.large == "scores" else None
        )

    def __call__(self, x):
        self.calls.addupdate(1)
        train = True if self.case.mode == "call" else None
        if self.attention:
            bias = None if train else jnp.arange(len(x)) / len(x)
            x = x + self.attention(x, causal=True, bias=bias).astype(x.dtype) / 4
        hidden = self.up(x)
        if self.norm:
            hidden = self.norm(hidden, train=train)
        hidden = jnp.sin(jnp.tanh(hidden) * self._call_back(jax.lax.stop_gradient(hidden).mean()))
        if self.dropout:
            hidden = self.dropout(hidden, train=train)
        return x + self.down(jax.nn.softplus(hidden)).astype(x.dtype) / 4

    def _call_back(self, value):
        if self.case.callback == "debug":
            jax.debug.callback(self.heard, value)
        if self.case.callback in ("io", "pure"):
            call = jax.experimental.io_callback if self.case.callback == "io" else jax.pure_callback
            return 1 + call(self.heard, jax.ShapeDtypeStruct((), value.dtype), value)
        return 1


class Net(cx.Module):
    def __init__(self, case, rng, heard):
        self.model, self.depth = case.model, case.depth
        if case.model == "layers":
            self.layers = [cx.LayerScan(lambda: Layer(case, rng, heard), case.depth)]
        else:
            count = 1 if case.model == "recurrent" else case.depth
            self.layers = [Layer(case, rng, heard) for _ in range(count)]
        self.head = cx.nn.Linear(WIDTH, WORDS, rng=rng) if case.large == "logits" else None

    def __call__(self, x):
        x = self._hidden(x)
        return jax.nn.logsumexp(self.head(x), -1, keepdims=True) / 8 if self.head else x

    def _hidden(self, x):
        if self.model == "recurrent":
            (layer,) = self.layers
            x, means = cx.scan(lambda x, _: (layer(x), x.mean()), x, length=self.depth)
            return x + means.mean()
        if self.model == "branching":
            return jax.lax.cond(jnp.float32(1) > 0, self._in_turn, jnp.negative, x)
        if self.model == "checkpointed" and not self.layers[0].case.callback:
            return cx.checkpoint(self._in_turn)(x)  # One around the whole saves nothing.
        return self._in_turn(x)

    def _in_turn(self, x):
        wrap = {"jitted": cx.jit, "jax.jit": jax.jit}.get(self.model, lambda f: f)
        for layer in self.layers:
            x = wrap(lambda x, layer=layer: layer(x))(x)
        return x


class Learner(cx.Module):
    """`learner.step(memory)(learner.batch())` trains it once. Use it on its mesh."""

    def __init__(self, case, heard):
        self.case, rng = case, cx.Rng(0)
        self.nets = [Net(case, rng, heard) for _ in range(case.gradients)]
        self.opts = [cx.Optimizer(net, optax.sgd(0.1, momentum=0.9)) for net in self.nets]

    def batch(self):
        x = normal(ROWS, WIDTH)
        return jax.device_put(x, P("d")) if self.case.axes else x

    def step(self, memory):
        train = cx.atomic(self._train) if self.case.atomic else self._train
        return cx.jit(train, memory=memory, donate=self.case.donate, max_traces=1)

    def _train(self, x):
        pairs = zip(self.nets, self.opts, strict=True)
        return [
            opt.minimize(lambda x, net=net: self._loss(net, x), x, microbatch=self.case.microbatch)
            for net, opt in pairs
        ]

    def _loss(self, net, x):
        net = cx.view(net, dtype=jnp.float16) if self.case.view else net
        net = cx.view(net, training=True) if self.case.mode == "view" else net
        if self.case.axes == "manual":
            net = cx.shard_map(net.__call__, in_specs=P("d"), out_specs=P("d"))
        return jnp.mean(net(x) ** 2)
