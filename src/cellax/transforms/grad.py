"""`grad` and `value_and_grad`, with respect to arguments or to the `Param`s of a tree."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cellax.core import boundary, jaxprs, refs, scope
from cellax.core.boundary import Arrays, Program
from cellax.core.cell import Param, type_text
from cellax.core.crossing import cross
from cellax.core.opaque import Opaque
from cellax.core.refs import Use
from cellax.core.skeleton import flatten, is_numeric, split
from cellax.core.tree import cells
from cellax.transforms.transformed import Transformed


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: Any = None,
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the function returns `(value, gradients)`.

    >>> w = cx.Param(3.0)
    >>> value, grads = cx.value_and_grad(lambda: w[...] ** 2, wrt={"w": w})()
    >>> print(value, grads["w"])
    9.0 6.0
    """
    return _ValueAndGrad(fn, argnums, wrt, has_aux)


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    wrt: Any = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """The gradient of `fn`, which may read and write any cell. Each write happens once.

    Args:
        fn: Returns a scalar, or `(scalar, aux)` with `has_aux`.
        argnums: The arguments to differentiate, unless `wrt` is given.
        wrt: A tree of cells. The gradients are then a dict keyed like `cells(wrt, Param)`.
        has_aux: Whether to return `(gradients, aux)`.

    >>> last = cx.State(0.0)
    >>> def square(x):
    ...     last[...] = x
    ...     return x * x
    >>> print(cx.grad(square)(3.0), last[...])
    6.0 3.0
    """
    return _Grad(fn, argnums, wrt, has_aux)


class _ValueAndGrad(Transformed):
    def __init__(
        self, fn: Callable[..., Any], argnums: int | Sequence[int], wrt: Any, has_aux: bool
    ) -> None:
        super().__init__(fn)
        if wrt is not None and argnums != 0:
            raise ValueError(
                "Give argnums or wrt, not both. To get both kinds, put the argument in a Param."
            )
        self._argnums, self._wrt, self._has_aux = argnums, wrt, has_aux

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._wrt is None:
            return self._of_arguments(args, kwargs)
        return Objective(
            self._fn, args, kwargs, trainable(self._wrt), self._has_aux
        ).value_and_grad()

    def _of_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        single = isinstance(self._argnums, int)
        numbers: Any = [self._argnums] if single else list(self._argnums)  # type: ignore[arg-type]
        if any(not -len(args) <= number < len(args) for number in numbers):
            raise TypeError(
                f"argnums={self._argnums}, but the call has {len(args)} positional arguments. "
                "For the gradient of parameters, pass wrt=model."
            )
        numbers = [number % len(args) for number in numbers]
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"argnums={self._argnums} names an argument twice.")
        points, structure = flatten(tuple(args[number] for number in numbers))
        for point in points:
            if not is_numeric(point):
                remedy = (
                    "Pass it as wrt=." if isinstance(point, Opaque) else "Pass only arrays there."
                )
                raise TypeError(
                    f"argnums={self._argnums} asks for the gradient of a {type(point).__name__}. "
                    f"{remedy}"
                )
        others, skeleton = split(
            ([None if i in numbers else a for i, a in enumerate(args)], kwargs)
        )

        def call(traced: list[Any], _: Any) -> Any:
            traced_args, traced_kwargs = skeleton.fill(traced[len(points) :])
            for number, value in zip(
                numbers, structure.unflatten(traced[: len(points)]), strict=True
            ):
                traced_args[number] = value
            return self._fn(*traced_args, **traced_kwargs)

        arrays = [*points, *others]
        program = boundary.trace(call, boundary.types_of(arrays), name=boundary.name_of(self._fn))
        _check_output(program, self._has_aux)
        first = len(program.refs)
        value, grads = _differentiate(program, arrays, range(first, first + len(points)))
        grads = structure.unflatten(grads)
        return value, grads[0] if single else grads


class _Grad(_ValueAndGrad):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, grads = super().__call__(*args, **kwargs)
        return (grads, value[1]) if self._has_aux else grads


class Objective:
    """One traced call of a loss, as a function of some `Param`s."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: dict[str, Param],
        has_aux: bool,
    ) -> None:
        self.params = params
        self.program, self.arrays = boundary.trace_call(fn, args, kwargs)
        _check_output(self.program, has_aux)
        numbers = {id(ref): i for i, ref in enumerate(self.program.refs)}
        live = {path: id(param._live_ref()) for path, param in params.items()}
        self.positions = {path: numbers[ref] for path, ref in live.items() if ref in numbers}

    def value_and_grad(self) -> tuple[Any, dict[str, jax.Array]]:
        value, grads = _differentiate(self.program, self.arrays, list(self.positions.values()))
        used = dict(zip(self.positions, grads, strict=True))
        return value, {
            path: used[path] if path in used else refs.zeros_like(p._live_ref())
            for path, p in self.params.items()
        }

    def as_function(self) -> Callable[[dict[str, jax.Array]], jax.Array]:
        """The loss at other parameters, from the other cells as they are now. Writes nothing."""
        with refs.marked(Use.NONE):  # It reads no more than the loss itself does.
            state = [refs.load(ref) for ref in self.program.refs]

        def value_fn(params: dict[str, jax.Array]) -> jax.Array:
            changes = {position: params[path] for path, position in self.positions.items()}
            return self.program([changes.get(i, old) for i, old in enumerate(state)], self.arrays)[
                0
            ][0]

        return value_fn


def trainable(tree: Any) -> dict[str, Param]:
    """`cells(tree, Param)`, checked to be something that one can train."""
    params = cells(tree, Param)
    if not params:
        raise ValueError(
            f"This {type(tree).__name__} holds no Param. Turn arrays into cells with cx.wrap, "
            "and let a class that holds cells inherit from cx.Module."
        )
    for param in params.values():
        if not refs.is_inexact(param.dtype):
            raise TypeError(
                f"{param._describe()} holds {param.dtype}, which has no gradient. Give it a float "
                "value, or make it a State."
            )
    return params


def _check_output(program: Program, has_aux: bool) -> None:
    out = program.outputs.fill(program.output_types)
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"With has_aux=True, {program.name} must return a pair (loss, aux).")
    loss = out[0] if has_aux else out
    is_array = isinstance(loss, jax.core.ShapedArray)
    if not is_array or loss.shape != ():
        raise TypeError(
            f"A gradient needs a scalar, but {program.name} returns "
            f"{type_text(loss) if is_array else f'a {type(loss).__name__}'}. Reduce it with sum or "
            "mean; to return more beside it, pass has_aux=True."
        )


def _differentiate(
    program: Program, arrays: Arrays, chosen: Sequence[int]
) -> tuple[Any, list[Any]]:
    """The result and the gradients. `chosen` counts through the state, then through `arrays`."""
    state_count = len(program.refs)

    def pure(state: list[Any], arrays: list[Any]) -> tuple[Any, Arrays]:
        inputs = [*state, *arrays]

        def loss(points: list[Any]) -> tuple[Any, Any]:
            changes = dict(zip(chosen, points, strict=True))
            moved = [changes.get(i, old) for i, old in enumerate(inputs)]
            outputs, new = program(moved[:state_count], moved[state_count:])
            return outputs[0], (outputs, new)

        with scope.differentiating():
            grads, (outputs, new) = jax.grad(loss, has_aux=True)([inputs[i] for i in chosen])
        return (outputs, grads), new

    compiled = jaxprs.has_control_flow(program.jaxpr)
    outputs, grads = cross(program.refs, program.uses, pure, arrays, compiled=compiled)
    return program.outputs.fill(outputs), grads
