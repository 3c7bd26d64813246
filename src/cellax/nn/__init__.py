"""Six layers, whose cells have PyTorch's names and layouts. Features are the last axis."""

from cellax.nn._dropout import Dropout
from cellax.nn._linear import Embed, Linear
from cellax.nn._norms import BatchNorm, LayerNorm, RMSNorm

__all__ = ["BatchNorm", "Dropout", "Embed", "LayerNorm", "Linear", "RMSNorm"]
