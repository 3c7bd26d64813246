"""JAX's other derivatives, for functions that use any cell. Each write happens once, forward."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cellax.arguments.checks import check_flag, check_function
from cellax.arguments.transforms import checked_argnums
from cellax.base.annotate import annotated
from cellax.base.messages import refuse, shown
from cellax.base.numerics import is_inexact, is_traced
from cellax.base.types import Args, Arrays, Kwargs, P, PyTree
from cellax.core import scope
from cellax.memory.rewrite import within_budget
from cellax.program.annotations import Directions, Tangents, annotate_arrays
from cellax.program.primitives import has_control_flow
from cellax.program.skeleton import flatten, is_numeric
from cellax.program.trace import name_of, trace, types_of
from cellax.runtime.run import run
from cellax.transforms.autodiff.argnums import Arguments
from cellax.transforms.transformed import Transformed


def jvp(
    fun: Callable[..., PyTree],
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: bool = False,
) -> tuple[PyTree, ...]:
    """As `jax.jvp`: the result of `fun(*primals)` and its tangent, and then any aux.

    >>> last = cx.Cell(0.0)
    >>> print(*cx.jvp(lambda x: last.swap(x) + x * x, (3.0,), (1.0,)), last[...])
    9.0 6.0 3.0
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError(
            "primals and tangents must be tuples, with an entry for each argument, not "
            f"{shown(primals)} and {shown(tangents)}."
        )
    _check_primals(primals, has_aux)

    def forward(f: Callable[..., PyTree], *points: PyTree) -> tuple[PyTree, PyTree]:
        out, tangent, aux = jax.jvp(f, points, tuple(tangents), has_aux=True)
        return (out, _as_derivative(tangent)), aux

    results, aux = _derive(forward, fun, range(len(primals)), has_aux, tuple(primals), {}, False)
    return (*results, *aux)


def vjp(fun: Callable[..., PyTree], *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """As `jax.vjp`: the result, a pullback that uses no cell, and then any aux.

    >>> w = cx.Param(3.0)
    >>> y, pullback = cx.vjp(lambda x: x * w.swap(0.0), 2.0)
    >>> print(y, *pullback(1.0), w[...])
    6.0 3.0 0.0
    """
    _check_primals(primals, has_aux)

    def forward(f: Callable[..., PyTree], *points: PyTree) -> tuple[PyTree, PyTree]:
        out, pullback, aux = jax.vjp(f, *points, has_aux=True)
        return (out, jax.tree_util.Partial(_pull_back, pullback)), aux

    results, aux = _derive(forward, fun, range(len(primals)), has_aux, primals, {}, True)
    return (*results, *aux)


def jacfwd(
    fun: Callable[P, PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[P, PyTree]:
    """As `jax.jacfwd`: the Jacobian, a column at a time.

    >>> calls = cx.State(0)
    >>> print(cx.jacfwd(lambda x: x * calls.swap(1) + x)(jnp.ones(2)).tolist(), calls[...])
    [[1.0, 0.0], [0.0, 1.0]] 1
    """
    return _Jacobian(jax.jacfwd, fun, argnums, has_aux, holomorphic=holomorphic)


def jacrev(
    fun: Callable[P, PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, PyTree]:
    """As `jax.jacrev`: the Jacobian, a row at a time.

    >>> w = cx.Param(jnp.array([2.0, 3.0]))
    >>> print(cx.jacrev(lambda x: x * w.swap(0.0))(1.0), w[...])
    [2. 3.] [0. 0.]
    """
    options = {"holomorphic": holomorphic, "allow_int": allow_int}
    return _Jacobian(jax.jacrev, fun, argnums, has_aux, **options)


def hessian(
    fun: Callable[P, PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[P, PyTree]:
    """As `jax.hessian`.

    >>> gain = cx.State(2.0)
    >>> print(cx.hessian(lambda x: gain.swap(x) * x**3)(1.0), gain[...])
    12.0 1.0
    """
    return _Jacobian(jax.hessian, fun, argnums, has_aux, holomorphic=holomorphic)


class _Jacobian(Transformed):
    def __init__(
        self,
        transform: Callable[..., Callable[..., PyTree]],
        fun: Callable[..., PyTree],
        argnums: int | Sequence[int],
        has_aux: bool,
        **options: bool,
    ) -> None:
        check_function(fun, "fun")
        argnums = checked_argnums(argnums, "an int or a tuple of ints")
        check_flag("has_aux", has_aux, "whether the function returns a pair with aux")
        for name, flag in options.items():
            check_flag(name, flag, "the option of that name in JAX")
        super().__init__(fun)
        self._transform, self._options = transform, options
        self._argnums, self._has_aux = argnums, has_aux

    def __call__(self, /, *args: Any, **kwargs: Any) -> PyTree:
        def jacobian(f: Callable[..., PyTree], *points: PyTree) -> tuple[PyTree, PyTree]:
            numbers = 0 if isinstance(self._argnums, int) else tuple(range(len(points)))
            derived = self._transform(_of_arrays(f), numbers, has_aux=True, **self._options)
            with annotated(None if self._transform is jax.jacrev else Directions()):
                result, aux = derived(*points)
            return _as_derivative(result), aux

        backward = self._transform is not jax.jacfwd
        result, aux = _derive(
            jacobian, self._fn, self._argnums, self._has_aux, args, kwargs, backward
        )
        return (result, *aux) if aux else result


def _derive(
    transform: Callable[..., tuple[PyTree, PyTree]],
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: Args,
    kwargs: Kwargs,
    backward: bool,
) -> tuple[PyTree, list[PyTree]]:
    """`transform(f, *points)` of the pure `f`, and a list of the user's aux, if there is one."""
    check_function(fun, "fun")
    arguments = Arguments(fun, argnums, args, kwargs)
    program = trace(lambda xs, _: arguments.call(xs), types_of(arguments.arrays), name=name_of(fun))
    shape = program.outputs.fill(program.output_types)
    if has_aux and not (isinstance(shape, tuple | list) and len(shape) == 2):
        raise TypeError(f"With has_aux=True, {program.name} must return a pair (result, aux).")
    count = len(arguments.points)

    def pure(state: list[jax.Array], arrays: list[jax.Array]) -> tuple[PyTree, Arrays]:
        def flat(points: Arrays) -> tuple[Arrays, Arrays]:
            return program(state, [*points, *arrays[count:]])

        # The new state leaves as aux, so the cells get plain values.
        def f(*points: PyTree) -> tuple[PyTree, tuple[Arrays, Arrays]]:
            outputs, new = (within_budget(flat) if backward else flat)(jax.tree.leaves(points))
            out = program.outputs.fill(outputs)
            return out[0] if has_aux else out, (outputs, new)

        with scope.differentiating():
            result, (outputs, new) = transform(f, *arguments.structure.unflatten(arrays[:count]))
        return (result, outputs), new

    compiled = has_control_flow(program.jaxpr)
    result, outputs = run(program.refs, program.uses, pure, arguments.arrays, compiled=compiled)
    return result, [program.outputs.fill(outputs)[1]] if has_aux else []


def _as_derivative(tree: PyTree) -> PyTree:
    tangents = [x for x in jax.tree.leaves(tree) if is_traced(x) and is_inexact(x.dtype)]
    annotate_arrays(Tangents(), tangents)
    return tree


def _check_primals(primals: Sequence[PyTree], has_aux: bool) -> None:
    check_flag("has_aux", has_aux, "whether the function returns a pair with aux")
    for leaf in flatten(tuple(primals))[0]:
        if not is_numeric(leaf):
            refuse("primals", leaf, "arrays or trees of them, such as a snapshot, cx.read(model)")


def _of_arrays(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def checked(*points: PyTree) -> tuple[PyTree, PyTree]:
        out, aux = f(*points)
        for leaf in flatten(out)[0] or [out]:
            if not is_numeric(leaf):
                refuse("The result of fun", leaf, "an array or a tree of arrays")
        return out, aux

    return checked


def _pull_back(pullback: Callable[..., Args], *cotangents: PyTree) -> Args:
    with scope.differentiating():
        return pullback(*cotangents)
