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
    read_as: Any = None  # A slow copy keeps 32 bits, but is read in its source's dtype.
    reduce: str | None = None  # A metric's. Its value holds the total or extreme, and the count.
    spec: tuple = ()  # The mesh axis of each array axis. Empty means replicated.
    placed: bool | None = False  # Whether `shard` has placed it. None for a copy of such a one.

    @property
    def shape(self):
        return self.value.shape[:-1] if self.is_key else self.value.shape

    @property
    def is_float(self):
        return self.value.dtype.kind not in "biu"


@dataclasses.dataclass(eq=False)
class View:
    """A `Param` as a view shows it. With no dtype, it has the variable's."""

    variable: Variable
    dtype: Any
    stops: bool


@dataclasses.dataclass(eq=False)
class Setting:
    """A plain number in a module. Views and slow copies of the module hold this same object."""

    value: float


class Module(dict):
    """Unlike a dict, a module can be tied as a whole."""


class ViewedModule(Module):
    """The copy of a module that a view makes."""


@dataclasses.dataclass(eq=False)
class Stack:
    member: Any
    count: int
    own: list[Variable]  # These have a row for each member. The others are shared.


@dataclasses.dataclass(eq=False)
class Rows:
    """`stack[index]`, where the stack lies in no other. The stack's count is that of the rows."""

    stack: Stack
    index: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """One way from the root to a leaf. Its steps are names and stacks."""

    steps: tuple
    leaf: Variable | View | Setting
    kept_rows: Rows | None = None

    @property
    def view(self):
        return self.leaf if isinstance(self.leaf, View) else None

    @property
    def variable(self):
        return self.leaf.variable if self.view else self.leaf

    @property
    def index(self):
        """The part of the variable that is seen from here."""
        is_part = self.kept_rows and self.variable in self.kept_rows.stack.own
        return self.kept_rows.index if is_part else ...

    @property
    def shown(self):
        """What a read gives. Only the outermost dtype counts, and it is cast from the source."""
        value = self.variable.value
        dtypes = self.view and self.view.dtype, self.variable.read_as, value.dtype
        return np.asarray(value[self.index]).astype(next(d for d in dtypes if d is not None))

    @property
    def has_gradient(self):
        return not (self.view and self.view.stops)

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


def _walk(node, steps, rows=None):
    if isinstance(node, Rows):
        return _walk(node.stack, steps, node)
    if isinstance(node, Stack):
        return _walk(node.member, (*steps, node), rows)
    if isinstance(node, dict):
        return [p for name, child in node.items() for p in _walk(child, (*steps, name), rows)]
    return [Place(steps, node, rows)]


def all_places(node, steps=()):
    """Those of the variables, also by way of kept rows."""
    return [place for place in _walk(node, steps) if not isinstance(place.leaf, Setting)]


def places(node, steps=()):
    return [place for place in all_places(node, steps) if not place.kept_rows]


def settings(node, steps=()):
    return [place for place in _walk(node, steps) if isinstance(place.leaf, Setting)]


def first_places(node):
    found = {}
    for place in places(node):
        found.setdefault(place.variable, place)
    return list(found.values())


def variables(node):
    return {place.path: place.variable for place in first_places(node)}


def values(node):
    return {path: variable.value for path, variable in variables(node).items()}


def saved(node):
    """The variables that go into a file."""
    return {path: v for path, v in variables(node).items() if v.kind != "Metric"}


def metrics(node):
    """What `metrics` should give. A stack's come for each member."""
    found = {}
    for place in first_places(node):
        for path, index in place.rows().items() if place.variable.kind == "Metric" else ():
            total, count = place.variable.value[index]
            if count:
                found[path] = total / count if place.variable.reduce == "mean" else total
    return found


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


def rebuilt(node, change=lambda variable: variable, twins=None):
    """A new structure with `change(variable)` for each variable. Ties stay."""
    twins = {} if twins is None else twins
    if id(node) not in twins:
        if isinstance(node, Variable):
            twin = change(node)
        elif isinstance(node, Setting):
            twin = node
        elif isinstance(node, View):
            twin = View(rebuilt(node.variable, change, twins), node.dtype, node.stops)
        elif isinstance(node, Rows):
            twin = Rows(rebuilt(node.stack, change, twins), node.index)
        elif isinstance(node, Stack):
            member = rebuilt(node.member, change, twins)
            twin = Stack(member, node.count, [twins[id(v)] for v in node.own if id(v) in twins])
        else:
            twin = type(node)({name: rebuilt(child, change, twins) for name, child in node.items()})
        twins[id(node)] = twin
    return twins[id(node)]


def viewed(node, dtype=None, stop_gradient=False):
    """A new structure on the same variables, with a view for each `Param`."""
    if isinstance(node, View):
        return View(node.variable, dtype or node.dtype, stop_gradient or node.stops)
    if isinstance(node, Variable | Setting):
        is_param = isinstance(node, Variable) and node.kind == "Param"
        return View(node, dtype, stop_gradient) if is_param else node
    if isinstance(node, Rows):
        return Rows(viewed(node.stack, dtype, stop_gradient), node.index)
    if isinstance(node, Stack):
        return Stack(viewed(node.member, dtype, stop_gradient), node.count, [*node.own])
    kind = ViewedModule if isinstance(node, Module) else dict
    return kind({name: viewed(child, dtype, stop_gradient) for name, child in node.items()})


def rows_of(stack, index):
    count = np.arange(stack.count)[index].size
    return Rows(dataclasses.replace(rebuilt(stack), count=count), index)


def parents(node, place):
    """The dicts, modules and stacks on the way to `place`."""
    found = []
    for step in place.steps:
        found.append(node)
        node = node.stack if isinstance(node, Rows) else node
        node = node[step] if isinstance(step, str) else node.member
    return found
