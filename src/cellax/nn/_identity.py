"""`Identity`: a name for a value."""

from cellax.base.types import T
from cellax.trees.module import Module


class Identity(Module):
    """Returns its argument. It gives a value inside a method a path, for `capture` and `patch`.

    >>> cx.nn.Identity()({"a": 1})
    {'a': 1}
    """

    def __call__(self, x: T) -> T:
        return x
