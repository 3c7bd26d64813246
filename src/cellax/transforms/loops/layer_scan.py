"""`LayerScan`: a stack of layers that is called like a loop over them, and traced once."""

from collections.abc import Callable
from typing import Any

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

    _options: dict[str, Any] = {}  # noqa: RUF012  # The defaults, for `LayerScan.of`.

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
        check_unroll(unroll)
        check_remat(remat, policy, memory)
        self._options = {"remat": remat, "policy": policy, "memory": memory, "unroll": unroll}
        super().__init__(factory, count)

    def __call__(self, x: T, /, *args: Any, **kwargs: Any) -> T:
        def layer(x: T, member: Callable[..., T]) -> tuple[T, None]:
            check_type("Each member of a LayerScan", member, Callable, "a layer to call on x")
            return member(x, *args, **kwargs), None

        return scan(layer, x, self, **self._options)[0]
