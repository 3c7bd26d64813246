"""`replace` of a `Param`: where the new node stands, and whether a warning or an error is due."""

import numpy as np

import cellax as cx
from life import checks, reference, training
from life.features import Pair
from life.program import at
from life.reference import Variable


def _new_param(chance, place):
    """A function that makes each member's new `Param`, and the variable that they add up to."""
    lengths = [stack.count for stack in place.stacks]
    value = chance.array((*lengths, 4), place.variable.value.dtype)
    rows = iter(value.reshape(-1, 4))
    return lambda: cx.Param(next(rows)), Variable("Param", value)


def adapter(chance, place):
    make, extra = _new_param(chance, place)
    return lambda old: {"base": old, "extra": make()}, {"base": place.variable, "extra": extra}


def new_cell(chance, place):
    make, variable = _new_param(chance, place)
    return lambda old: make(), variable


def write(chance, place):
    def negate(old):
        old[...] = -old[...]
        return old

    place.variable.value = np.asarray(place.variable.value * (-1) ** place.visits)
    return negate, place.variable


def either(life):
    return life.chance.choice([adapter, new_cell])


def _stands_once(tree, place):
    """Whether no module or stack on the way to `place` is tied."""
    parent = reference.parents(tree, place)[-1]
    others = reference.places(tree["model"], ("model",))
    beside = [other for other in others if reference.parents(tree, other)[-1] is parent]
    return all(other.steps[:-1] == place.steps[:-1] for other in beside)


def targets(tree, change, tied):
    places = reference.places(tree["model"], ("model",))
    found = [p for p in places if p.variable.kind == "Param" and _stands_once(tree, p)]
    if change is write:  # A view refuses that.
        found = [place for place in found if not place.variable.is_viewed]
    if tied:  # Each member makes a node of its own, so none could stand for all of them.
        in_stacks = {place.variable for place in places if place.stacks}
        found = [place for place in found if place.variable not in in_stacks]
    return found


def replace(life, target, change, tied):
    life.note(f"{change.__name__} at {target.path}")
    fn, node = change(life.chance, target)
    old, new = target.variable, list(reference.variables(node).values())
    if "views" in life.tree.expected and (tied or old not in new):  # They would count as ties.
        rest = {name: part for name, part in life.tree.expected.items() if name != "views"}
        life.tree = Pair({name: at(life.tree.real, name) for name in rest}, rest)

    expected = life.tree.expected | {"model": reference.rebuilt(life.model.expected, lambda v: v)}
    for place in reference.places(expected["model"], ("model",)):
        if place.path == target.path or (tied and place.variable is old):
            reference.parents(expected, place)[-1][place.names[-1]] = node
            for stack in place.stacks:
                stack.own += [variable for variable in new if variable is not old]

    is_dropped = old not in new
    is_tied = is_dropped and old in reference.variables(expected["model"]).values()
    is_followed = is_dropped and training.is_followed(expected, old)
    options = {} if tied is None else {"tied": tied}
    if tied and is_followed:
        with checks.raises():
            cx.replace(life.tree.real, target.path, fn, **options)
        return
    with checks.warns(is_followed or (is_tied and tied is None)):
        real = cx.replace(life.tree.real, target.path, fn, **options)
    life.move_to(Pair(real, expected))
    if is_followed or life.chance.random() < 0.3:
        life.renew_followers()
