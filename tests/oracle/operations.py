"""JAX's common primitives in NumPy, since XLA would compile each anew for every shape.

Each takes the operands, and the equation's parameters by name. A toy key is one `uint32`.
"""

import functools

import numpy as np
from jax.lax import GatherScatterMode

from oracle.reference import scrambled


def _broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _reshape(x, *, new_sizes, dimensions, **_):
    return np.transpose(x, dimensions or range(x.ndim)).reshape(new_sizes)


def _slice(x, *, start_indices, limit_indices, strides, **_):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(x, starts, sizes):
    starts = np.clip(starts, 0, np.subtract(x.shape, sizes))
    return tuple(map(slice, starts, starts + sizes))


def _dynamic_update_slice(x, update, *starts, **_):
    x = x.copy()
    x[_window(x, starts, update.shape)] = update
    return x


def _dot_general(x, y, *, dimension_numbers, **_):
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip([*y_summed, *y_batch], [*x_summed, *x_batch], strict=True))
    x_free = [axis for axis in range(x.ndim) if axis not in shared.values()]
    y_free = [x.ndim + axis for axis in range(y.ndim) if axis not in shared]
    y_axes = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    return np.einsum(x, range(x.ndim), y, y_axes, [*x_batch, *x_free, *y_free])


def _positions(x, starts, shape, numbers, sizes):
    """Where in `x` each entry of the windows lies, and whether its window had to be moved there.

    `numbers` are the dimension numbers of a gather or a scatter, whose fields correspond.
    """
    window_axes, dropped, indexed, x_batch, starts_batch = numbers
    grid = np.indices(shape)
    batch = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    offsets = (grid[axis] for axis in window_axes)
    positions, moved = [], np.zeros(shape, bool)
    for axis in range(x.ndim):
        start = starts[(*batch, indexed.index(axis))] if axis in indexed else np.zeros(shape, int)
        position = np.clip(start, 0, x.shape[axis] - sizes[axis]).astype(int)
        moved |= position != start
        if axis in x_batch:
            position = batch[starts_batch[x_batch.index(axis)]]
        elif axis not in dropped:
            position = position + next(offsets)
        positions.append(position)
    return np.ravel_multi_index(positions, x.shape), moved


def _gather(x, starts, *, dimension_numbers, slice_sizes, mode, fill_value, **_):
    window_axes, dropped, _, x_batch, _ = dimension_numbers
    window = (size for axis, size in enumerate(slice_sizes) if axis not in dropped + x_batch)
    batch = iter(starts.shape[:-1])
    rank = starts.ndim - 1 + len(window_axes)
    shape = [next(window if axis in window_axes else batch) for axis in range(rank)]
    positions, moved = _positions(x, starts, shape, dimension_numbers, slice_sizes)
    values = x.ravel()[positions]
    return np.where(moved, fill_value, values) if mode is GatherScatterMode.FILL_OR_DROP else values


def _scatter(write, x, starts, updates, *, dimension_numbers, mode, **_):
    window_axes, dropped, _, x_batch, _ = dimension_numbers
    window = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in dropped + x_batch else next(window) for axis in range(x.ndim)]
    positions, moved = _positions(x, starts, updates.shape, dimension_numbers, sizes)
    lands, flat = ~moved | (mode is GatherScatterMode.CLIP), x.flatten()
    write(flat, positions[lands], updates[lands])
    return flat.reshape(x.shape)


def _split_key(key, *, shape, **_):
    return scrambled(key[..., None], np.arange(*shape, dtype=np.uint32))


def _elementwise(function):
    return lambda *operands, **_: function(*operands)


def _reduction(function):
    return lambda x, *, axes, **_: function(x, tuple(axes))


ELEMENTWISE = {
    **dict.fromkeys(["add", "add_any"], np.add),
    **dict.fromkeys(["convert_element_type", "stop_gradient", "copy"], np.asarray),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # The cast to an integer result truncates, as JAX does.
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "exp": np.exp,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *choices: np.choose(which, choices),
    "random_unwrap": lambda key: key[..., None],
    "random_fold_in": lambda key, number: scrambled(key, number + 2),
}
OPERATIONS = {
    **{name: _elementwise(function) for name, function in ELEMENTWISE.items()},
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "reduce_or": _reduction(np.any),
    "reduce_and": _reduction(np.all),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions, **_: np.squeeze(x, tuple(dimensions)),
    "transpose": lambda x, *, permutation, **_: np.transpose(x, permutation),
    "rev": lambda x, *, dimensions, **_: np.flip(x, tuple(dimensions)),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "dynamic_slice": lambda x, *starts, slice_sizes, **_: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _dynamic_update_slice,
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "dot_general": _dot_general,
    "gather": _gather,
    "scatter": functools.partial(_scatter, np.put),
    "scatter-add": functools.partial(_scatter, np.add.at),
    "random_split": _split_key,
}
