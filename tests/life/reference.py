"""What a tree should hold, as nested dicts of NumPy arrays. It does not import cellax."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np


@dataclasses.dataclass(eq=False)
class Variable:
    """Stands for a cell. A tie is one variable in two places."""

    kind: str
    value: np.ndarray
    is_key: bool = False  # Then the value is the key's data.
    rollback: bool = True
    is_viewed: bool = False  # Whether some place of the model reads it as float32.
    spec: tuple = ()  # The mesh axis of each array axis. Empty means replicated.
    placed: bool | None = False  # Whether `shard` has placed it. None for a copy of such a one.

    @property
    def shape(self):
        return self.value.shape[:-1] if self.is_key else self.value.shape

    @property
    def is_float(self):
        return self.value.dtype.kind not in "biu"


class Module(dict):
    """Unlike a dict, a module can be tied as a whole."""


@dataclasses.dataclass(eq=False)
class Stack:
    member: Any
    count: int
    own: list[Variable]  # These have a row for each member. The others are shared.


@dataclasses.dataclass(frozen=True)
class Place:
    """One way from the root to a variable. Its steps are names and stacks."""

    steps: tuple
    variable: Variable

    @property
    def names(self):
        return [step for step in self.steps if isinstance(step, str)]

    @property
    def path(self):
        return ".".join(self.names)

    @property
    def stacks(self):
        return [step for step in self.steps if isinstance(step, Stack)]

    @property
    def lengths(self):
        return tuple(stack.count for stack in self.stacks if self.variable in stack.own)

    @property
    def visits(self):
        """How often a loop over all members meets each entry."""
        return math.prod(stack.count for stack in self.stacks if self.variable not in stack.own)

    def rows(self):
        """The index of each row, by the path that it would have if its stacks were lists."""
        steps = [s for s in self.steps if isinstance(s, str) or self.variable in s.own]
        pattern = ".".join(step if isinstance(step, str) else "{}" for step in steps)
        indices = itertools.product(*map(range, self.lengths))
        return {pattern.format(*index): index for index in indices}


def places(node, steps=()):
    if isinstance(node, Variable):
        return [Place(steps, node)]
    if isinstance(node, Stack):
        return places(node.member, (*steps, node))
    return [place for name, child in node.items() for place in places(child, (*steps, name))]


def first_places(node):
    found = {}
    for place in places(node):
        found.setdefault(place.variable, place)
    return list(found.values())


def variables(node):
    return {place.path: place.variable for place in first_places(node)}


def values(node):
    return {path: variable.value for path, variable in variables(node).items()}


def outermost_stacks(node):
    """Each stack that lies in no other, with the names that lead to it."""
    return {
        place.steps[: place.steps.index(place.stacks[0])]: place.stacks[0]
        for place in places(node)
        if place.stacks
    }


def stacked(members, shared):
    """The stack of like `members`, in which the variables `shared` get no new axis."""
    own = []
    for first, *others in zip(*(variables(member).values() for member in members), strict=True):
        if first not in shared:
            first.value = np.stack([first.value, *(other.value for other in others)])
            own.append(first)
    return Stack(members[0], len(members), own)


def rebuilt(node, change, twins=None):
    """A new structure with `change(variable)` for each variable. Ties stay."""
    twins = {} if twins is None else twins
    if id(node) not in twins:
        if isinstance(node, Variable):
            twin = change(node)
        elif isinstance(node, Stack):
            member = rebuilt(node.member, change, twins)
            twin = Stack(member, node.count, [twins[id(v)] for v in node.own if id(v) in twins])
        else:
            twin = type(node)({name: rebuilt(child, change, twins) for name, child in node.items()})
        twins[id(node)] = twin
    return twins[id(node)]


def parents(node, place):
    """The dicts, modules and stacks on the way to `place`."""
    found = []
    for step in place.steps:
        found.append(node)
        node = node[step] if isinstance(step, str) else node.member
    return found
