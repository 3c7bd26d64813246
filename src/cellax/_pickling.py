"""The names that pickles hold, which stay the same wherever the code moves."""

# ruff: noqa: F401
# These imports are the private things that pickle or cloudpickle can name. Each gets a permanent
# name, such as `cellax._Tally`. After renaming one, import it here `as` its old name.
import sys
import types
from typing import Any, NoReturn

import numpy as np

from cellax.core.opaque import Handle
from cellax.core.refs import SharedWriteError
from cellax.core.view import View
from cellax.diagnose.explanation import Explanation
from cellax.runtime.run import run_compiled
from cellax.runtime.signature import Parameters
from cellax.train.guards import _as_flag, _compiled, _guarded, _update_if_finite
from cellax.train.loss_scale import LossScale
from cellax.train.metric import Tally
from cellax.train.optimizer import _Initializer
from cellax.transforms.atomic.atomic import _Atomic
from cellax.transforms.autodiff.checkpoint import _Checkpoint
from cellax.transforms.autodiff.grad import _Grad, _ValueAndGrad
from cellax.transforms.autodiff.jacobians import _Jacobian
from cellax.transforms.capture.capture import _Capture, _Patch
from cellax.transforms.jit.jit import _Jit
from cellax.transforms.maps.lmap import _Lmap
from cellax.transforms.maps.shard_map import _ShardMap
from cellax.transforms.maps.smap import _Smap
from cellax.transforms.maps.vmap import Map, _Vmap
from cellax.transforms.pure import _Pure
from cellax.trees.calls import call_annotated
from cellax.trees.frozen import FrozenDict, FrozenList
from cellax.trees.module import _Freezing
from cellax.trees.snapshot import Template, _Hole
from cellax.trees.stack.rows import Rows
from cellax.trees.views import Narrowed, Viewed

# Earlier releases wrote the path of the source file. Each entry is such a path, then its names.
_OLD_NAMES = """
    core.cell Cell, core.crossing run_compiled, core.kinds Narrowed Param Rng State, core.rows Rows,
    core.opaque Handle _Handle, core.refs SharedWriteError, core.view View Viewed, faults,
    faults.explanation Explanation, io.load load, io.save save, nn._conv Conv ConvTranspose,
    nn._attention MultiheadAttention, nn._dropout Dropout, nn._linear Embed Linear,
    nn._norms BatchNorm GroupNorm LayerNorm RMSNorm, nn._recurrent GRUCell LSTMCell,
    runtime.run run_compiled, runtime.signature Parameters, train.guards _as_flag _compiled _guarded
    _update_if_finite apply_if_finite conditionally_mask conditionally_transform,
    train.loss_scale LossScale, train.metric Metric Tally, train.normalize Normalize,
    train.optimizer Optimizer _Initializer, train.slow_model SlowModel,
    transforms.atomic Verdict _Atomic atomic, transforms.autodiff.checkpoint _Checkpoint,
    transforms.autodiff.grad _Grad _ValueAndGrad, transforms.autodiff.jacobians _Jacobian,
    transforms.checkpoint _Checkpoint checkpoint, transforms.grad _Grad _ValueAndGrad grad
    value_and_grad, transforms.inspect inspect, transforms.jit _Jit jit, transforms.lmap _Lmap lmap,
    transforms.layer_scan LayerScan, transforms.maps.lmap _Lmap, transforms.maps.smap _Smap,
    transforms.maps.shard_map _ShardMap, transforms.maps.vmap _Vmap, transforms.pure _Pure pure,
    transforms.scan scan, transforms.shard create_sharded shard, transforms.signature Parameters,
    transforms.shard_map _ShardMap shard_map, transforms.smap _Smap smap, trees.replace replace,
    transforms.verdict Verdict, transforms.vmap _Vmap vmap, trees.frozen FrozenDict FrozenList,
    trees.module Module _Freezing, trees.snapshot Template _Hole, trees.stack Stack,
    trees.tree cells read wrap write, util._caching HashableFunction, util._graphs OrderedSet"""


def keep_names(cellax: Any) -> None:
    """Makes new pickles name only the public modules, and lets old ones find what they name."""
    kept = {}
    for module in cellax, cellax.nn, cellax.util:
        for name in set(module.__all__) - {"nn", "util"}:
            kept[name] = _rename(getattr(module, name), module.__name__, name)
    for name, value in globals().items():
        if getattr(value, "__module__", __name__) != __name__ and "cellax." in value.__module__:
            name = "_" + name.lstrip("_")
            vars(cellax)[name] = kept[name] = _rename(value, "cellax", name)
    for path, *names in map(str.split, _OLD_NAMES.split(",")):
        module = sys.modules.setdefault(f"cellax.{path}", types.ModuleType(f"cellax.{path}"))
        for name in names:
            value = kept.get(name) or kept["_" + name.lstrip("_")]
            if isinstance(found := vars(module).setdefault(name, value), types.ModuleType):
                # `transforms.jit.jit` was the function. It is now a file, so that must be callable.
                methods = {"__call__": staticmethod(value)}
                found.__class__ = type("module", (types.ModuleType,), methods)
    # What the pickles of the first release lack.
    cellax._Jit._compiler_options, cellax.Optimizer._init = {}, _refuse_to_reset
    cellax.Verdict.__setstate__ = _restore_verdict


def _rename(value: Any, module: str, name: str) -> Any:
    # Cloudpickle stores a bound method by the name of its function, so methods move too.
    for member, method in vars(value).items():
        is_own = getattr(method, "__qualname__", None) == f"{value.__qualname__}.{member}"
        if is_own and callable(method):
            method.__module__, method.__qualname__ = module, f"{name}.{member}"
    value.__module__, value.__qualname__ = module, name
    return value


def _refuse_to_reset(*_: object) -> NoReturn:
    raise TypeError("This Optimizer's pickle is too old to hold tx.init. Make a new Optimizer.")


def _restore_verdict(verdict: Any, state: dict[str, Any]) -> None:
    if "_where" not in state:  # The axis of the cells' names is the one that `ok` lacks.
        shape, lead = state["_spoiled"].shape, state["ok"].shape
        axis = max(i for i in range(len(shape)) if shape[:i] + shape[i + 1 :] == lead)
        state["_where"] = np.zeros((*shape[:axis], 0, *shape[axis + 1 :]), bool)
    vars(verdict).update(state)
