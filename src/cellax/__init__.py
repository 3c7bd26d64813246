"""Mutable state for JAX training code. Only the names here, in `nn` and in `util` are public."""

import sys as _sys

from cellax import _pickling, nn, util
from cellax.base.warning import CellWarning
from cellax.core.cell import Cell
from cellax.core.kinds import Param, Rng, State
from cellax.debug.inspect import inspect
from cellax.diagnose.explain import explain
from cellax.io.load import load
from cellax.io.metadata import load_metadata
from cellax.io.save import save
from cellax.train.guards import apply_if_finite, conditionally_mask, conditionally_transform
from cellax.train.metric import Metric, metrics
from cellax.train.normalize import Normalize
from cellax.train.optimizer import Optimizer
from cellax.train.slow_model import SlowModel
from cellax.transforms.atomic.atomic import atomic
from cellax.transforms.atomic.verdict import Verdict
from cellax.transforms.autodiff.checkpoint import checkpoint
from cellax.transforms.autodiff.grad import grad, value_and_grad
from cellax.transforms.autodiff.jacobians import hessian, jacfwd, jacrev, jvp, vjp
from cellax.transforms.capture.capture import capture, patch
from cellax.transforms.jit.jit import jit
from cellax.transforms.lazy.lazy import create_sharded, lazy
from cellax.transforms.loops.layer_scan import LayerScan
from cellax.transforms.loops.scan import scan
from cellax.transforms.maps.lmap import lmap
from cellax.transforms.maps.shard_map import shard_map
from cellax.transforms.maps.smap import smap
from cellax.transforms.maps.vmap import vmap
from cellax.transforms.pure import pure
from cellax.trees.module import Module
from cellax.trees.paths import cells
from cellax.trees.patterns import modules
from cellax.trees.replace import replace
from cellax.trees.shard import shard
from cellax.trees.stack.stack import Stack
from cellax.trees.values import read, write
from cellax.trees.views import astype, view
from cellax.trees.wrap import wrap

__all__ = [
    "Cell",
    "CellWarning",
    "LayerScan",
    "Metric",
    "Module",
    "Normalize",
    "Optimizer",
    "Param",
    "Rng",
    "SlowModel",
    "Stack",
    "State",
    "Verdict",
    "apply_if_finite",
    "astype",
    "atomic",
    "capture",
    "cells",
    "checkpoint",
    "conditionally_mask",
    "conditionally_transform",
    "create_sharded",
    "explain",
    "grad",
    "hessian",
    "inspect",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "lazy",
    "lmap",
    "load",
    "load_metadata",
    "metrics",
    "modules",
    "nn",
    "patch",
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
    "view",
    "vjp",
    "vmap",
    "wrap",
    "write",
]

_pickling.keep_names(_sys.modules[__name__])
