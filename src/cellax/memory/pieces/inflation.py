"""Finds the inflated arrays: those that are far larger than what they are computed from.

Logits, attention scores and pairwise distances are such. They are the ones worth cutting, since
what goes into the loop and comes out of it is small.
"""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn, Var

from cellax.memory.pieces.axes import KEEP_VALUES, has_rule, is_pointwise, shape_of
from cellax.program.primitives import Role, lookup

RATIO = 8  # An inflated array has at least so many times the entries of its origin.
_LIGHT_PRODUCT = 32  # One that sums over no more entries than this is as cheap as elementwise work.
_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_CASTS = ("convert_element_type", "stop_gradient", *KEEP_VALUES)


def entries(atom: Any) -> int:
    return math.prod(shape_of(atom))


def is_costly(eqn: JaxprEqn) -> bool:
    count = lookup(eqn).multiply_adds
    return bool(count and count(eqn) > _LIGHT_PRODUCT * max(map(entries, eqn.invars + eqn.outvars)))


class Inflation:
    """What is known of a program's variables, after `add` has seen their equations in order."""

    def __init__(self, inputs: Iterable[Var], eqns: Iterable[JaxprEqn] = ()) -> None:
        self.origins: dict[Var, int] = {}  # Of each inflated array: the entries that it comes from.
        self.repeats: set[Var] = set()  # Those that only repeat or count, and take no memory.
        self.products: set[Var] = set()  # Those that need a product to be computed again.
        self.stored = set(inputs)  # The inputs, also after a cast or a move, as weights are used.
        self.from_inputs = set(self.stored)  # Also after other elementwise work.
        for eqn in eqns:
            self.add(eqn)

    def add(self, eqn: JaxprEqn) -> None:
        if not (has_rule(eqn) or lookup(eqn).role is Role.CUSTOM_RULE) or not eqn.outvars:
            return
        operands = [x for x in eqn.invars if isinstance(x, Var)]
        name, size = eqn.primitive.name, entries(eqn.outvars[0])
        large = [x for x in operands if RATIO * entries(x) > size and x not in self.repeats]
        is_move = name in _MOVES or name in _CASTS
        if is_move and operands and self.stored.issuperset(operands):
            self.stored.update(eqn.outvars)
        if (is_move or is_pointwise(eqn)) and large and self.from_inputs.issuperset(large):
            self.from_inputs.update(eqn.outvars)
        origin = max(1, self._origin(eqn, operands))
        if size < RATIO * origin:
            return
        self.origins.update(dict.fromkeys(eqn.outvars, origin))
        if name == "iota" or (is_move and not large):
            self.repeats.update(eqn.outvars)
        if name == "dot_general" or not self.products.isdisjoint(operands):
            self.products.update(eqn.outvars)

    def _origin(self, eqn: JaxprEqn, operands: list[Var]) -> int:
        goes_on = any(x in self.origins and x not in self.repeats for x in operands)
        if eqn.primitive.name == "dot_general" and (is_costly(eqn) or not goes_on):
            # Weights are in memory anyway, so only the activations count, if we can tell which.
            computed = [x for x in operands if x not in self.stored]
            sizes = list(map(entries, eqn.invars))
            return entries(computed[0]) if len(computed) == 1 else max(min(sizes), max(sizes) // 4)
        if eqn.primitive.name == "gather" and not goes_on:  # An embedding is no inflated array.
            return entries(eqn.outvars[0])
        if goes_on:  # A mask or an input may be as large, and it is still worth cutting the rest.
            operands = [x for x in operands if x in self.origins or not self._is_free(x)]
        return max((self.origins.get(x, entries(x)) for x in operands), default=1)

    def _is_free(self, var: Any) -> bool:
        return var in self.from_inputs or var.aval.dtype == bool
