"""`grad` and `value_and_grad`, with respect to arguments or to the `Param`s of a tree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import jax

from cellax.arguments.checks import check_count, check_flag, no_cells_in
from cellax.arguments.transforms import checked_argnums
from cellax.base import numerics
from cellax.base.types import Args, Kwargs, P, PyTree, R
from cellax.core.kinds import Param
from cellax.core.protocol import describe
from cellax.program.skeleton import split
from cellax.program.trace import name_of
from cellax.runtime.as_python import runs_as_python
from cellax.transforms.autodiff.argnums import Arguments
from cellax.transforms.autodiff.member_gradient import MemberObjective, is_of_one_member
from cellax.transforms.autodiff.objective import Objective
from cellax.transforms.autodiff.python_objective import PythonObjective
from cellax.transforms.transformed import Transformed
from cellax.trees.omissions import warn_of_hidden_cells
from cellax.trees.paths import cells
from cellax.trees.stack.rows import refuse_rows

Aux = TypeVar("Aux")


@overload
def value_and_grad(
    fn: Callable[P, R],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: None = None,
    has_aux: bool = False,
    microbatch: int | None = None,
) -> Callable[P, tuple[R, PyTree]]: ...


@overload
def value_and_grad(
    fn: Callable[P, R],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree,
    has_aux: bool = False,
    microbatch: int | None = None,
) -> Callable[P, tuple[R, dict[str, jax.Array]]]: ...


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree = None,
    has_aux: bool = False,
    microbatch: int | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the function returns `(value, gradients)`.

    >>> w = cx.Param(3.0)
    >>> value, grads = cx.value_and_grad(lambda: w[...] ** 2, wrt={"w": w})()
    >>> print(value, grads["w"])
    9.0 6.0
    """
    return _ValueAndGrad(fn, argnums, wrt, has_aux, microbatch)


@overload
def grad(
    fn: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: None = None,
    has_aux: bool = False,
    microbatch: int | None = None,
) -> Callable[P, PyTree]: ...


@overload
def grad(
    fn: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree,
    has_aux: Literal[False] = False,
    microbatch: int | None = None,
) -> Callable[P, dict[str, jax.Array]]: ...


@overload
def grad(
    fn: Callable[P, tuple[Any, Aux]],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree,
    has_aux: Literal[True],
    microbatch: int | None = None,
) -> Callable[P, tuple[dict[str, jax.Array], Aux]]: ...


@overload
def grad(
    fn: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree,
    has_aux: bool,
    microbatch: int | None = None,
) -> Callable[P, PyTree]: ...


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: PyTree = None,
    has_aux: bool = False,
    microbatch: int | None = None,
) -> Callable[..., Any]:
    """The gradient of `fn`, which may read and write any cell. Each write happens once.

    Args:
        fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
        argnums: The arguments to differentiate, unless `wrt` is given.
        wrt: A tree of cells. The gradients are then a dict keyed like `cells(wrt, Param)`.
        has_aux: Whether to return `(gradients, aux)`.
        microbatch: Runs the leading axis of every other array argument in pieces of at most this
            many rows. Loss, aux and gradients are weighted by rows.

    >>> last = cx.State(0.0)
    >>> def square(x):
    ...     last[...] = x
    ...     return x * x
    >>> print(cx.grad(square)(3.0), last[...])
    6.0 3.0
    """
    return _Grad(fn, argnums, wrt, has_aux, microbatch)


class _ValueAndGrad(Transformed):
    def __init__(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int],
        wrt: PyTree,
        has_aux: bool,
        microbatch: int | None,
    ) -> None:
        super().__init__(fn)
        check_flag("has_aux", has_aux, "whether the function returns a pair with aux")
        argnums = checked_argnums(argnums, "an int or a tuple of ints (a model goes in wrt=)")
        if wrt is not None and argnums != 0:
            raise ValueError(
                "Give argnums or wrt, not both. To get both kinds, put the argument in a Param."
            )
        check_count(microbatch, "microbatch")
        warn_of_hidden_cells(wrt, "grad", Param)
        self._argnums, self._wrt = argnums, wrt
        self._options: dict[str, Any] = {"has_aux": has_aux, "microbatch": microbatch}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._wrt is None:
            return self._of_arguments(args, kwargs)
        params = trainable(self._wrt)
        value, grads = of_params(self._fn, args, kwargs, params, **self._options).value_and_grad()
        return value, dict(zip(params, grads, strict=True))

    def _of_arguments(self, args: Args, kwargs: Kwargs) -> tuple[PyTree, PyTree]:
        arguments = Arguments(self._fn, self._argnums, args, kwargs)
        for point in arguments.points:
            if not numerics.is_inexact(dtype := jax.typeof(point).dtype):
                raise TypeError(
                    f"argnums={self._argnums} asks for the gradient of {dtype}. Pass floats there."
                )
        kind = PythonObjective if runs_as_python() else Objective
        options = {"name": name_of(self._fn), "point_count": len(arguments.points), **self._options}
        value, flat_grads = kind(arguments.call, arguments.arrays, **options).value_and_grad()
        grads = arguments.structure.unflatten(flat_grads)
        return value, grads[0] if isinstance(self._argnums, int) else grads


class _Grad(_ValueAndGrad):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, grads = super().__call__(*args, **kwargs)
        return (grads, value[1]) if self._options["has_aux"] else grads


def of_params(
    fn: Callable[..., Any], args: Args, kwargs: Kwargs, params: dict[str, Param], **options: Any
) -> Objective | PythonObjective:
    arrays, skeleton = split((args, kwargs))
    call = functools.partial(skeleton.call, fn)
    listed, options = list(params.values()), {"name": name_of(fn), **options}
    if runs_as_python():
        return PythonObjective(call, arrays, params=listed, **options)
    kind = MemberObjective if all(map(is_of_one_member, listed)) else Objective
    return kind(call, arrays, params=listed, **options)


def trainable(tree: PyTree, name: str = "wrt") -> dict[str, Param]:
    """`cells(tree, Param)`, checked to be something that one can train."""
    params = {} if isinstance(tree, type) else cells(tree, Param)
    if not params:
        raise ValueError(no_cells_in(name, tree, "Param"))
    refuse_rows(params, "A gradient or an optimiser", ", whose other rows then get zeros")
    for param in params.values():
        if not numerics.is_inexact(param.dtype):
            raise TypeError(
                f"{describe(param)} holds {param.dtype}, which has no gradient. Give it a float "
                "value, or make it a State."
            )
    return params
