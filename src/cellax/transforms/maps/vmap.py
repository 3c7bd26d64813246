"""`vmap`: run all members at once."""

from collections.abc import Callable, Hashable
from typing import Any

from cellax.arguments.checks import check_function, check_hashable
from cellax.arguments.transforms import check_axes, check_length
from cellax.base.types import P, PyTree, R
from cellax.program.primitives import has_control_flow
from cellax.program.trace import name_of
from cellax.transforms.loops.members import Members
from cellax.transforms.loops.resolving import on_plain_cells
from cellax.transforms.maps.axes import members_of_call
from cellax.transforms.maps.mapped_call import MappedCall, trace_member
from cellax.transforms.transformed import Transformed


def vmap(
    fun: Callable[P, R],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
) -> Callable[P, R]:
    """As `jax.vmap`, on arrays, cells, modules and stacks.

    A cell that is given an axis is mapped along it. Every other cell is shared: a write to it needs
    a `merge`, and an `Rng` gives each member its own keys. With an `axis_name` the members are
    replicas, and a write that is the same for all of them lands once.

    >>> counts, total = cx.State(jnp.zeros(2)), cx.State(0.0, merge="sum")
    >>> def add(count, x):
    ...     count.addupdate(x)
    ...     total.addupdate(x)
    >>> cx.vmap(add)(counts, jnp.array([1.0, 2.0]))
    >>> print(counts[...], total[...])
    [1. 2.] 3.0
    """
    check_hashable("axis_name", axis_name, "a string or other hashable name")
    check_length("axis_size", axis_size)
    return _Vmap(fun, in_axes, out_axes, axis_name, axis_size)


class Map(Transformed):
    _axis_size: int | None = None

    def __init__(self, fun: Callable[..., Any], in_axes: PyTree, out_axes: PyTree) -> None:
        check_function(fun, "fun")
        super().__init__(fun)
        check_axes(in_axes, "in_axes")
        check_axes(out_axes, "out_axes")
        self._in_axes, self._out_axes = in_axes, out_axes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        members = members_of_call(self._in_axes, args, kwargs, self._axis_size)
        return on_plain_cells(self._run, members, name_of(self._fn))

    def _run(self, members: Members) -> PyTree:
        raise NotImplementedError


class _Vmap(Map):
    def __init__(
        self,
        fun: Callable[..., Any],
        in_axes: PyTree,
        out_axes: PyTree,
        axis_name: Hashable,
        axis_size: int | None,
    ) -> None:
        super().__init__(fun, in_axes, out_axes)
        self._axis_name, self._axis_size = axis_name, axis_size

    def _run(self, members: Members) -> PyTree:
        program = trace_member(self._fn, members, self._axis_name)
        call = MappedCall(program, members, self._out_axes, "vmap", self._axis_name)
        return call.run_at_once(compiled=has_control_flow(program.jaxpr))
