"""`Optimizer`: an optax transformation whose state lives in cells."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cellax.arguments.checks import check_count, check_flag, check_function
from cellax.arguments.training import check_transformation
from cellax.base import numerics
from cellax.base.numerics import widened
from cellax.base.types import Args, Kwargs, PyTree, R
from cellax.base.warning import warn
from cellax.core.cell import Cell
from cellax.core.kinds import Param, State
from cellax.core.nodes import KINDS, LEAF
from cellax.core.opaque import is_opaque
from cellax.core.protocol import conform, describe, type_of
from cellax.program.trace import name_of
from cellax.runtime.run import run_compiled
from cellax.train.guards import is_safe
from cellax.train.loss_scale import LossScale
from cellax.train.metric import Metric
from cellax.train.unstacking import layout_of, restacked, unstacked
from cellax.transforms.atomic.atomic import atomic
from cellax.transforms.autodiff.grad import of_params, trainable
from cellax.trees.frozen import thaw
from cellax.trees.module import Module
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cell_paths, cells, unlisted_views
from cellax.trees.shard import beside, like
from cellax.trees.values import check_like, read, write
from cellax.trees.views import stops_gradient


class Optimizer(Module):
    """Holds the state of the optax transformation `tx`, under `state`, for a tree's `Param`s.

    `tx` sees a flat dict keyed like `cells(params, Param)`. A `Stack`'s cells keep their leading
    axis, which changes the result of whatever looks at an array's rank or norm.
    `unstack=True` shows `tx` each member apart, as a list would, at the cost of compile time.
    `loss_scale=True` scales the loss for float16, and skips an update whose gradient overflows.
    `metrics=True` gives it the metrics `grad_norm`, and `update_norm` for the updates that land.

    >>> w = cx.Param(1.0)
    >>> opt = cx.Optimizer({"w": w}, optax.sgd(0.25))
    >>> print(opt.minimize(lambda: w[...] ** 2), w[...])
    1.0 0.5
    """

    _cx_unviewed = ("_params",)
    _cx_unannotated = ("minimize", "_minimize")
    _cx_phase = "optimiser"
    grad_norm: Metric | None = None
    update_norm: Metric | None = None

    def __init__(
        self,
        params: PyTree,
        tx: optax.GradientTransformation,
        *,
        loss_scale: bool = False,
        unstack: bool = False,
        metrics: bool = False,
    ) -> None:
        check_transformation("tx", tx)
        check_flag("loss_scale", loss_scale, "whether to scale the loss by a factor that adapts")
        check_flag("unstack", unstack, "whether tx sees the members of a Stack apart")
        check_flag("metrics", metrics, "whether to gather the norms of gradients and updates")
        self._params = trainable(params, "params")
        warn_of_hidden_cells(params, "Optimizer", Param)
        _warn_of_stopped_params(params, self._params)
        self._init = _Initializer(tx.init)
        self._update = optax.with_extra_args_support(tx).update
        self._layout = layout_of(self._params) if unstack else {}
        state = tx.init(unstacked(read(self._params), self._layout))
        slots = [_slot(value, param) for value, param in self._with_params(state)]
        self.state = jax.tree.unflatten(jax.tree.structure(state), slots)
        first = next(iter(self._params.values()))
        self.loss_scale = LossScale(first) if loss_scale else None
        if metrics:
            self.grad_norm = Metric._beside(first, rollback=False)
            self.update_norm = Metric._beside(first, rollback=True)

    def _with_params(self, state: optax.OptState) -> list[tuple[Any, Cell]]:
        """Pairs each leaf of `state` with its parameter. A counter gets the first parameter."""
        members = {
            name: self._params[path] for path, (_, names) in self._layout.items() for name in names
        }
        params, first = self._params | members, next(iter(self._params.values()))

        def param_of(keys: tuple[object, ...]) -> Cell:
            names = (getattr(key, "key", None) for key in reversed(keys))
            return next((params[name] for name in names if name in params), first)

        return [
            (leaf, param_of(keys)) for keys, leaf in jax.tree.leaves_with_path(state, is_opaque)
        ]

    def _cx_followers(self) -> list[tuple[Cell, Cell]]:
        return self._with_params((self.state, cells(self.loss_scale)))

    def _cx_reinitialize(self) -> None:
        self._reset()

    def _cx_parts(self) -> dict[str, Any]:
        parts = super()._cx_parts()
        return {name: part for name, part in parts.items() if name not in ("_params", "_init")}

    def reset(self) -> None:
        """Sets the state to `tx.init` of the present parameters.

        It keeps injected hyperparameters and the loss scale.
        """
        run_compiled(self._reset)

    def _reset(self) -> None:
        fresh = jax.tree.leaves(self._init(unstacked(read(self._params), self._layout)))
        slots = jax.tree.leaves_with_path(self.state, is_opaque)
        for (keys, slot), value in zip(slots, fresh, strict=True):
            if jax.tree_util.GetAttrKey("hyperparams") not in keys:
                slot.set(like(slot, jnp.asarray(value)))

    def update(self, grads: Mapping[str, ArrayLike], **extra_args: Any) -> None:
        """Applies gradients that are keyed like `cells(params, Param)`."""
        check_like(grads, self._params, "grads", "that of cx.grad(fn, wrt=params)")
        cast = {path: conform(param, grads[path]) for path, param in self._params.items()}
        run_compiled(self._apply, cast, **extra_args)

    def minimize(
        self,
        fn: Callable[..., R],
        /,
        *args: Any,
        has_aux: bool = False,
        microbatch: int | None = None,
        **kwargs: Any,
    ) -> R:
        """Takes one step down the gradient of `fn(*args, **kwargs)`, and returns what `fn` does."""
        check_function(fn)
        check_flag("has_aux", has_aux, "whether the function returns a pair with aux")
        check_count(microbatch, "microbatch")
        return run_compiled(self._minimize, fn, args, kwargs, has_aux, microbatch)

    def _minimize(
        self,
        fn: Callable[..., R],
        args: Args,
        kwargs: Kwargs,
        has_aux: bool,
        microbatch: int | None,
    ) -> R:
        objective = of_params(
            fn, args, kwargs, self._params, has_aux=has_aux, microbatch=microbatch
        )
        loss_at = objective.as_function()
        scale = 1.0 if self.loss_scale is None else self.loss_scale.scale[...]
        out, flat_grads = objective.value_and_grad(scale)
        if not objective.reads_a_param:
            warn(
                f"{name_of(fn)} reads no Param of this optimiser, such as "
                f"'{next(iter(self._params))}', so their gradients are zero. Call the live model "
                "in the loss, not a snapshot or a copy, and make a new Optimizer after cx.replace."
            )
        if self.loss_scale is not None:
            flat_grads = [(widened(g) / scale).astype(g.dtype) for g in flat_grads]
        # For a complex parameter, descent needs the conjugate of JAX's gradient.
        grads = {
            path: jnp.conj(g) if jnp.iscomplexobj(g) else g
            for path, g in zip(self._params, flat_grads, strict=True)
        }

        def value_fn(members: dict[str, jax.Array]) -> jax.Array:
            params = restacked(members, self._layout)
            return loss_at([params[path] for path in self._params])

        value = out[0] if has_aux else out
        self._apply(grads, value=value, grad=unstacked(grads, self._layout), value_fn=value_fn)
        return out

    def _apply(self, grads: dict[str, jax.Array], /, **extra_args: Any) -> None:
        if self.grad_norm is not None:
            self.grad_norm.add(_norm(grads))
        if self.loss_scale is None:
            self._step(grads, extra_args)
        else:
            fits = is_safe(grads)
            atomic(lambda: self._step(grads, extra_args), check=lambda _: fits)()
            self.loss_scale.adjust(fits, list(grads.values()))

    def _step(self, grads: dict[str, jax.Array], extra_args: dict[str, Any]) -> None:
        params, grads = unstacked(read(self._params), self._layout), unstacked(grads, self._layout)
        slots, structure = jax.tree.flatten(thaw(self.state), is_opaque)
        old = [_like_param(param, slot.get()) for slot, param in self._with_params(self.state)]
        updates, state = self._update(
            grads, jax.tree.unflatten(structure, old), params, **extra_args
        )
        if self.update_norm is not None:
            self.update_norm.add(_norm(updates))
        params = restacked(optax.apply_updates(params, updates), self._layout)
        new = jax.tree.leaves(state)
        if len(new) == len(slots):  # Else `write` says what differs.
            state = jax.tree.unflatten(jax.tree.structure(state), map(_like_slot, slots, new))
        write((self._params, self.state), (params, state))


class _Initializer:
    """`tx.init`, as an object that equals any other. It holds the first injected hyperparameters,
    in which the members of a Stack may differ. That does no harm, since `reset` skips those."""

    def __init__(self, init: optax.TransformInitFn) -> None:
        self.init = init

    def __call__(self, params: optax.Params) -> optax.OptState:
        return self.init(params)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Initializer)

    def __hash__(self) -> int:
        return 0


KINDS[_Initializer] = LEAF


def _norm(tree: PyTree) -> jax.Array:
    return optax.tree.norm(jax.tree.map(widened, tree))


def _like_param(param: Cell, value: jax.Array) -> jax.Array:
    """For the update, a slot with its own sharding from `shard(slots=)` takes its parameter's."""
    if value.shape == param.shape:
        return like(param, value)
    given = jax.typeof(value)
    is_split = any(given.sharding.spec) and not any(type_of(param).sharding.spec)
    return jax.sharding.reshard(value, given.sharding.update(spec=jax.P())) if is_split else value


def _like_slot(slot: Cell, value: ArrayLike) -> ArrayLike:
    return like(slot, value) if isinstance(value, jax.Array) else value


def _warn_of_stopped_params(tree: PyTree, params: Mapping[str, Param]) -> None:
    stopped = {path for path, view in unlisted_views(tree).items() if stops_gradient(view)}
    for cell, names in cell_paths(tree).items() if stopped else ():
        if names[0] in params and stopped.issuperset(names):
            warn(
                f"Optimizer reaches '{names[0]}', which is {describe(cell)}, only through a view "
                "with stop_gradient. Weight decay would still shrink it: give the optimiser only "
                "the part that trains."
            )
            return


def _slot(value: ArrayLike, param: Cell) -> Cell:
    # A `State` would cut the gradient that flows from one update to the next.
    kind = Cell if numerics.is_inexact(jax.typeof(value).dtype) else State
    return kind(beside(param, value))
