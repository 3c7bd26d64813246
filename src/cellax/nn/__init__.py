"""The usual layers, whose cells have PyTorch's names and layouts. Features are the last axis."""

from cellax.nn._attention import MultiheadAttention
from cellax.nn._conv import Conv, ConvTranspose
from cellax.nn._dropout import Dropout
from cellax.nn._identity import Identity
from cellax.nn._linear import Embed, Linear
from cellax.nn._norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from cellax.nn._parametrized import Parametrized, SpectralNorm, WeightNorm
from cellax.nn._pooling import avg_pool, max_pool
from cellax.nn._recurrent import GRUCell, LSTMCell

__all__ = [
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embed",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "Parametrized",
    "RMSNorm",
    "SpectralNorm",
    "WeightNorm",
    "avg_pool",
    "max_pool",
]
