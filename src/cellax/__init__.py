"""Mutable state for JAX training code. Only the names here, in `nn` and in `util` are public."""

from cellax import nn, util
from cellax.core.cell import Cell
from cellax.core.kinds import Param, Rng, State
from cellax.io.load import load
from cellax.io.save import save
from cellax.train.guards import apply_if_finite, conditionally_mask, conditionally_transform
from cellax.train.normalize import Normalize
from cellax.train.optimizer import Optimizer
from cellax.train.slow_model import SlowModel
from cellax.transforms.atomic import atomic
from cellax.transforms.checkpoint import checkpoint
from cellax.transforms.grad import grad, value_and_grad
from cellax.transforms.inspect import inspect
from cellax.transforms.jit import jit
from cellax.transforms.layer_scan import LayerScan
from cellax.transforms.lmap import lmap
from cellax.transforms.pure import pure
from cellax.transforms.scan import scan
from cellax.transforms.shard import create_sharded, shard
from cellax.transforms.shard_map import shard_map
from cellax.transforms.smap import smap
from cellax.transforms.vmap import vmap
from cellax.trees.module import Module
from cellax.trees.replace import replace
from cellax.trees.stack import Stack
from cellax.trees.tree import cells, read, wrap, write

__all__ = [
    "Cell",
    "LayerScan",
    "Module",
    "Normalize",
    "Optimizer",
    "Param",
    "Rng",
    "SlowModel",
    "Stack",
    "State",
    "apply_if_finite",
    "atomic",
    "cells",
    "checkpoint",
    "conditionally_mask",
    "conditionally_transform",
    "create_sharded",
    "grad",
    "inspect",
    "jit",
    "lmap",
    "load",
    "nn",
    "pure",
    "read",
    "replace",
    "save",
    "scan",
    "shard",
    "shard_map",
    "smap",
    "util",
    "value_and_grad",
    "vmap",
    "wrap",
    "write",
]
