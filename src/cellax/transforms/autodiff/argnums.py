"""The arguments of a call, parted into those to differentiate and the others."""

from collections.abc import Callable, Sequence

from cellax.base.types import Args, Arrays, Kwargs, PyTree
from cellax.core.opaque import Opaque
from cellax.program.skeleton import flatten, is_numeric, split

_USE_WRT = "Pass it as wrt= to cx.grad, or differentiate by its snapshot, cx.read(model)."


class Arguments:
    """`points` are the arrays of the arguments at `argnums`, whose tuple has this `structure`."""

    def __init__(
        self, fn: Callable[..., PyTree], argnums: int | Sequence[int], args: Args, kwargs: Kwargs
    ) -> None:
        numbers = [argnums] if isinstance(argnums, int) else list(argnums)
        if any(not -len(args) <= number < len(args) for number in numbers):
            raise TypeError(
                f"argnums={argnums}, but the call has {len(args)} positional arguments. "
                "For the gradient of parameters, use cx.grad(fn, wrt=model)."
            )
        self._fn, self._numbers = fn, [number % len(args) for number in numbers]
        if len(set(self._numbers)) < len(numbers):
            raise ValueError(f"argnums={argnums} names an argument twice.")
        self.points, self.structure = flatten(tuple(args[number] for number in numbers))
        for point in self.points:
            if not is_numeric(point):
                remedy = _USE_WRT if isinstance(point, Opaque) else "Pass floats there."
                raise TypeError(
                    f"argnums={argnums} asks for the gradient of a {type(point).__name__}. {remedy}"
                )
        rest = [None if i in self._numbers else argument for i, argument in enumerate(args)]
        others, self._skeleton = split((rest, kwargs))
        self.arrays = [*self.points, *others]

    def call(self, arrays: Arrays) -> PyTree:
        """Calls the function with `arrays` in place of `self.arrays`."""
        count = len(self.points)
        args, kwargs = self._skeleton.fill(arrays[count:])
        chosen = self.structure.unflatten(arrays[:count])
        for number, value in zip(self._numbers, chosen, strict=True):
            args[number] = value
        return self._fn(*args, **kwargs)
