"""The signature of a call to `jit`: all that decides whether an earlier trace still serves."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax

from cellax.base.numerics import type_text
from cellax.base.types import Args, Kwargs
from cellax.core.opaque import Opaque, is_opaque
from cellax.private_jax.internals import call_settings
from cellax.program.skeleton import is_numeric


def is_traceable(leaf: object) -> bool:
    """A `ShapeDtypeStruct` stands for an array in `lower`."""
    return is_numeric(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Static:
    """A static argument: a leaf, so that the tree functions pass it whole."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


_token_for = functools.lru_cache(maxsize=256)(lambda _: object())
_latest: tuple[Any, object] = (None, None)


def settings_token() -> object:
    """A token for the JAX settings that a trace depends on, which are slow to hash themselves."""
    global _latest
    now, latest = call_settings(), _latest
    if now != latest[0]:
        latest = _latest = now, _token_for(now)
    return latest[1]


class Parameters:
    """The parameters of a function, and which of them are static."""

    def __init__(
        self, fn: Callable[..., Any], numbers: Iterable[int], names: Iterable[str]
    ) -> None:
        self.numbers, self.names = set(numbers), set(names)
        try:
            listed = list(inspect.signature(fn).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            listed = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
            listed.append(inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD))
        self.positional = [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD]
        kinds = {p.kind for p in listed}
        count = len(self.positional)
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            for number in self.numbers - set(range(-count, count)):
                raise ValueError(
                    f"static_argnums has {number!r}, but the function takes {count} positional "
                    "arguments."
                )
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in self.names - {p.name for p in listed}:
                raise ValueError(
                    f"static_argnames has {name!r}, but the function takes only "
                    f"{[p.name for p in listed]}."
                )
        # An argument is static however it is passed.
        self.numbers |= {i for i, name in enumerate(self.positional) if name in self.names}
        self.names |= {name for i, name in enumerate(self.positional) if i in self.numbers}

    def wrap_static(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        numbers, count = self.numbers, len(args)
        args = tuple(
            [Static(a) if i in numbers or i - count in numbers else a for i, a in enumerate(args)]
        )
        return args, {name: Static(v) if name in self.names else v for name, v in kwargs.items()}

    def is_self(self, leaf: object, args: Args) -> bool:
        return bool(args) and leaf is args[0] and self.positional[:1] in (["self"], ["cls"])

    def named_leaves(
        self, args: Args, kwargs: Kwargs, is_leaf: Callable[[object], bool] = is_opaque
    ) -> dict[str, object]:
        names = [*self.positional, *(f"args[{i}]" for i in range(len(args)))]
        return {
            name + jax.tree_util.keystr(keys): leaf
            for name, argument in (*zip(names, args, strict=False), *kwargs.items())
            for keys, leaf in jax.tree.flatten_with_path(argument, is_leaf)[0]
        }

    def summary(self, args: Args, kwargs: Kwargs, is_leaf: Callable[[Any], bool]) -> dict[str, str]:
        """The signature in words, by argument."""
        leaves = self.named_leaves(args, kwargs, is_leaf)
        return {name: _in_words(leaf) for name, leaf in leaves.items()}


def _in_words(leaf: object) -> str:
    if is_traceable(leaf):
        aval = jax.typeof(leaf)
        return f"weakly typed {type_text(aval)}" if aval.weak_type else aval.str_short()
    if isinstance(leaf, Static) and not isinstance(leaf.value, Opaque):
        return f"{leaf.value!r} (a static {type(leaf.value).__name__})"
    leaf = leaf.value if isinstance(leaf, Static) else leaf
    return f"the {type(leaf).__name__} at {id(leaf):#x}"


def differences(old: dict[str, str], new: dict[str, str]) -> str:
    changes = [
        f"{name} changed from {old.get(name, 'nothing')} to {new.get(name, 'nothing')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    return "; ".join(changes) or (
        "the shapes are the same, so a container, a module, a JAX setting such as x64, or the way "
        "an argument is passed has changed"
    )
