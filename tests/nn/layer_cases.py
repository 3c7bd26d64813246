"""Every layer over its options, for `torch_numbers.py` and the tests that read its file."""

import dataclasses
import functools
import inspect
from pathlib import Path

import jax
import numpy as np

import cellax as cx

NUMBERS = Path(__file__).with_name("torch_numbers.safetensors")


@dataclasses.dataclass
class Case:
    layer: str
    args: tuple
    shapes: list  # Of the inputs.
    options: dict = dataclasses.field(default_factory=dict)
    call: dict = dataclasses.field(default_factory=dict)
    tied: bool = False  # Whether the input has many equal entries.
    weight: tuple = ()  # What stands for `weight`: the name of a class, its axis, and `training`.

    def build(self, **more):
        make = getattr(cx.nn, self.layer)
        if not inspect.isclass(make):
            return functools.partial(make, window=self.args[0], **self.options)
        more["rng"] = cx.Rng(0)
        taken = {k: v for k, v in more.items() if k in inspect.signature(make).parameters}
        layer = make(*self.args, **self.options, **taken)
        if not self.weight:
            return layer
        name, axis, training = self.weight
        computed = {
            "WeightNorm": lambda w: cx.nn.WeightNorm(w, axis=axis),
            "SpectralNorm": lambda w: cx.nn.SpectralNorm(w, axis=axis, rng=more["rng"]),
            "Parametrized": lambda w: cx.nn.Parametrized(jax.nn.softplus, w),
        }
        return cx.view(cx.replace(layer, "weight", computed[name]), training=training)

    def run(self, layer, inputs):
        """The outputs, as a tuple."""
        if self.layer == "LSTMCell":
            return layer(inputs[0], tuple(inputs[1:]) or None)
        return (layer(*inputs, **self.call),)


ROWS = np.array([[1, 1, 0], [0, 1, 1]], bool)
KEYS = np.array([[[1, 1, 0, 1]], [[0, 1, 1, 0]]], bool)
BLIND_ROW = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)
SCORES = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
HIDING = np.where(BLIND_ROW, SCORES, -np.inf)
TRAIN, EVALUATE = {"train": True}, {"train": False}

CASES = {
    "linear": Case("Linear", (3, 2), [(2, 2, 3)]),
    "linear-bare": Case("Linear", (3, 2), [(3,)], {"bias": False}),
    "embed": Case("Embed", (4, 3), [], call={"ids": np.array([[1, 3], [1, 0]])}),
    "dropout-off": Case("Dropout", (0.5,), [(2, 3)], call=EVALUATE),
    "dropout-all": Case("Dropout", (1.0,), [(2, 3)], call=TRAIN),
    "layer-norm": Case("LayerNorm", (4,), [(2, 3, 4)]),
    "layer-norm-no-bias": Case("LayerNorm", (4,), [(4,)], {"bias": False, "eps": 0.1}),
    "layer-norm-bare": Case("LayerNorm", (4,), [(3, 4)], {"affine": False}),
    "rms-norm": Case("RMSNorm", (4,), [(2, 3, 4)]),
    "rms-norm-bare": Case("RMSNorm", (4,), [(3, 4)], {"affine": False, "eps": 0.1}),
    "group-norm": Case("GroupNorm", (2, 6), [(2, 3, 2, 6)], {"rank": 2}),
    "group-norm-no-bias": Case("GroupNorm", (4, 4), [(5, 4)], {"rank": 1, "bias": False}),
    "group-norm-bare": Case(
        "GroupNorm", (2, 6), [(2, 3, 6)], {"rank": 0, "affine": False, "eps": 0.1}
    ),
    "batch-norm": Case("BatchNorm", (4,), [(2, 3, 2, 4)], call=TRAIN),
    "batch-norm-evaluated": Case("BatchNorm", (4,), [(3, 4)], {"bias": False}, EVALUATE),
    "batch-norm-bare": Case(
        "BatchNorm", (4,), [(3, 4)], {"affine": False, "momentum": 0.6, "eps": 0.1}, TRAIN
    ),
    "batch-norm-masked": Case("BatchNorm", (4,), [(2, 3, 4)], call=TRAIN | {"mask": ROWS}),
    "conv-1d": Case("Conv", (2, 3, (3,)), [(2, 2, 7, 2)], {"stride": 2, "padding": "valid"}),
    "conv-2d": Case(
        "Conv",
        (4, 6, (3, 2)),
        [(2, 6, 5, 4)],
        {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2},
    ),
    "conv-3d": Case("Conv", (2, 2, (2, 1, 3)), [(3, 2, 4, 2)], {"bias": False}),
    "conv-same": Case(
        "Conv", (3, 3, (4, 2)), [(1, 5, 6, 3)], {"padding": "same", "dilation": (1, 3), "groups": 3}
    ),
    "conv-small": Case("Conv", (2, 3, (3, 3)), [(2, 2, 2, 2)], {"padding": 1}),
    "transpose-1d": Case(
        "ConvTranspose", (2, 3, (3,)), [(2, 2, 5, 2)], {"stride": 3, "padding": 4}
    ),
    "transpose-2d": Case(
        "ConvTranspose",
        (4, 6, (3, 2)),
        [(2, 3, 4, 4)],
        {"stride": (2, 1), "padding": (1, 0), "output_padding": 1, "dilation": (1, 2), "groups": 2},
    ),
    "transpose-3d": Case("ConvTranspose", (2, 1, (2, 1, 3)), [(2, 2, 2, 2)], {"bias": False}),
    "max-1d": Case("max_pool", ((2,),), [(2, 2, 7, 2)]),
    "max-2d": Case("max_pool", ((3, 3),), [(2, 6, 5, 2)], {"stride": 2, "padding": 1}, tied=True),
    "max-3d": Case("max_pool", ((2, 1, 2),), [(4, 2, 3, 2)], {"stride": (1, 1, 2)}),
    "max-wide": Case("max_pool", ((6, 5),), [(8, 7, 2)], {"stride": 3, "padding": 2}, tied=True),
    "avg-1d": Case("avg_pool", ((2,),), [(2, 2, 7, 2)]),
    "avg-2d": Case("avg_pool", ((3, 2),), [(2, 6, 5, 2)], {"stride": (2, 1), "padding": (1, 0)}),
    "avg-3d": Case("avg_pool", ((2, 2, 2),), [(4, 2, 3, 2)], {"padding": 1}),
    "gru": Case("GRUCell", (3, 4), [(2, 3), (2, 4)]),
    "gru-bare": Case("GRUCell", (3, 4), [(3,)], {"bias": False}),
    "lstm": Case("LSTMCell", (3, 4), [(2, 3), (2, 4), (2, 4)]),
    "lstm-bare": Case("LSTMCell", (3, 4), [(3,)], {"bias": False}),
    "attention": Case("MultiheadAttention", (6, 2), [(2, 3, 6)]),
    "attention-causal": Case(
        "MultiheadAttention", (4, 1), [(3, 4)], {"bias": False}, {"causal": True}
    ),
    "attention-cross": Case(
        "MultiheadAttention", (6, 3), [(2, 3, 6), (2, 4, 6)], call={"mask": KEYS}
    ),
    "attention-shared": Case("MultiheadAttention", (4, 2), [(2, 3, 4), (5, 4)]),
    "attention-blind": Case(
        "MultiheadAttention", (4, 2), [(2, 3, 4)], call={"mask": BLIND_ROW, "causal": True}
    ),
    "attention-bias": Case("MultiheadAttention", (4, 2), [(2, 3, 4)], call={"bias": SCORES}),
    "attention-hiding-bias": Case(
        "MultiheadAttention", (4, 2), [(3, 4)], call={"bias": HIDING, "causal": True}
    ),
    "conv-pairs": Case("Conv", (2, 3, (3, 2)), [(2, 4, 5, 2)], {"padding": ((2, 0), (0, 1))}),
    "parametrized": Case("Linear", (3, 2), [(2, 3)], weight=("Parametrized", None, None)),
    "weight-norm": Case("Linear", (3, 2), [(2, 3)], weight=("WeightNorm", 0, None)),
    "weight-norm-conv": Case("Conv", (2, 3, (3,)), [(2, 5, 2)], weight=("WeightNorm", 2, None)),
    "spectral": Case("Linear", (4, 3), [(2, 4)], weight=("SpectralNorm", 0, True)),
    "spectral-evaluated": Case("Conv", (2, 3, (2,)), [(4, 2)], weight=("SpectralNorm", 0, False)),
    "spectral-transpose": Case(
        "ConvTranspose", (2, 3, (2, 2)), [(2, 3, 3, 2)], weight=("SpectralNorm", 1, True)
    ),
}

# Large enough for the mean and the spread of each cell's first values to be told.
LARGE = {
    "linear": Case("Linear", (200, 600), []),
    "embed": Case("Embed", (100, 50), []),
    "conv": Case("Conv", (8, 600, (3, 2)), [], {"groups": 2}),
    "transpose": Case("ConvTranspose", (8, 600, (3, 2)), [], {"groups": 2}),
    "gru": Case("GRUCell", (20, 200), []),
    "lstm": Case("LSTMCell", (20, 150), []),
    "attention": Case("MultiheadAttention", (64, 2), []),
    "group-norm": Case("GroupNorm", (2, 4), [], {"rank": 1}),
    "batch-norm": Case("BatchNorm", (4,), []),
}


def summary(values):
    values = np.asarray(values, np.float32)
    return np.array([values.mean(), values.std()])
