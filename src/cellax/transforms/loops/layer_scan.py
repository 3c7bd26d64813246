"""`LayerScan`: a stack of layers that is called like a loop over them, and traced once."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from cellax.arguments.checks import check_type
from cellax.arguments.transforms import check_remat, check_unroll
from cellax.base.types import Policy, PyTree, T
from cellax.transforms.loops.scan import scan
from cellax.trees.stack.stack import Stack


class LayerScan(Stack):
    """A `Stack` whose call is `for layer in layers: x = layer(x, *args, **kwargs)`.

    `x` is any pytree that keeps its shapes. The options are those of `scan`.

    >>> rng = cx.Rng(0)
    >>> layers = cx.LayerScan(lambda: cx.nn.Linear(4, 4, rng=rng), 12, remat=1)
    >>> layers(jnp.ones((2, 4))).shape
    (2, 4)
    """

    _options: dict[str, Any] = {}  # noqa: RUF012  # Older pickles of `LayerScan.of` lack them.

    def __init__(
        self,
        factory: Callable[[], PyTree],
        count: int,
        *,
        remat: int = 0,
        policy: Policy | None = None,
        memory: int | str | None = None,
        unroll: int | bool = 1,
    ) -> None:
        self._options = _checked(remat, policy, memory, unroll)
        super().__init__(factory, count)

    @classmethod
    def of(
        cls,
        members: Iterable[PyTree],
        *,
        remat: int = 0,
        policy: Policy | None = None,
        memory: int | str | None = None,
        unroll: int | bool = 1,
    ) -> Self:
        """As `Stack.of`, with the options of the constructor."""
        options, layers = _checked(remat, policy, memory, unroll), super().of(members)
        layers.__setstate__({"_options": options})
        return layers

    def __call__(self, x: T, /, *args: Any, **kwargs: Any) -> T:
        def layer(x: T, member: Callable[..., T]) -> tuple[T, None]:
            check_type("Each member of a LayerScan", member, Callable, "a layer to call on x")
            return member(x, *args, **kwargs), None

        return scan(layer, x, self, **self._options)[0]


def _checked(
    remat: int, policy: Policy | None, memory: int | str | None, unroll: int | bool
) -> dict[str, Any]:
    check_unroll(unroll)
    check_remat(remat, policy, memory)
    return {"remat": remat, "policy": policy, "memory": memory, "unroll": unroll}
