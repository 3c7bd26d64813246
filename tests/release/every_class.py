"""Every class of ours. `format_1.safetensors` holds `filled(Everything())`, for good."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cellax as cx


class Everything(cx.Module):
    def __init__(self):
        self.rng = rng = cx.Rng(0)
        self.embed, self.drop = cx.nn.Embed(3, 2, rng=rng), cx.nn.Dropout(0.5, rng=rng)
        self.tied = self.embed.weight
        self.norms = [cx.nn.LayerNorm(2), cx.nn.RMSNorm(2, dtype=jnp.bfloat16), cx.nn.BatchNorm(2)]
        self.layers = cx.LayerScan(lambda: cx.nn.Linear(2, 2, rng=rng), 2)
        self.stack = cx.Stack(lambda: {"cell": cx.Cell(0.0), "rng": cx.Rng(1)}, 2)
        self.slow = cx.SlowModel([self.layers, self.norms[1]], rate=0.5, every=3)
        self.moments, self.range = cx.Normalize("meanstd", shape=2), cx.Normalize("perc")
        self.opt = cx.Optimizer(self.layers, cx.apply_if_finite(optax.adam(0.1)), loss_scale=True)
        self.apart = cx.Optimizer(self.layers, optax.sgd(0.1, 0.9), unstack=True)
        self.odd = cx.wrap(
            {"empty": jnp.zeros((0, 2)), "z": jnp.zeros(2, complex), "i4": jnp.zeros(2, jnp.int4)}
        )


def value_for(path, cell):
    """A value that only this path has."""
    seed = zlib.crc32(path.encode())
    if jax.dtypes.issubdtype(cell.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(np.full((*cell.shape, 2), seed, np.uint32))
    digits = (seed + np.arange(cell.size).reshape(cell.shape)) % (
        7 if cell.dtype == jnp.int4 else 251
    )
    return np.asarray(digits).astype(cell.dtype)


def filled(tree):
    cx.write(tree, {path: value_for(path, cell) for path, cell in cx.cells(tree).items()})
    return tree


def picklable():
    """All but the optimisers, which hold closures. `pickled.pickle` holds this, for good."""
    tree = {name: part for name, part in vars(Everything()).items() if name not in ("opt", "apart")}
    tree["cells"] = [cx.Cell(0.0), cx.Param(0.0), cx.State(0, rollback=False, merge="sum")]
    tree["levels"] = cx.LayerScan(lambda: cx.nn.LayerNorm(2), 3, remat=1)
    return filled(tree)
