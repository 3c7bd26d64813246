"""`replace`: where the new node stands, and whether a warning or an error is due."""

import numpy as np
from support import Bag

import cellax as cx
from life import checks, features, reference, training
from life.chance import NotNow
from life.features import Pair
from life.reference import Setting, Variable

_TIED = {"tied=True": True, "tied=False": False}


def _tied(life):
    return next((tied for name, tied in _TIED.items() if name in life.conditions), None)


def _new_param(chance, lengths, dtype):
    """A function that makes each member's new `Param`, and the variable that they add up to."""
    value = chance.array((*lengths, 4), dtype)
    rows = iter(value.reshape(-1, 4))
    return lambda: cx.Param(next(rows)), Variable("Param", value)


def _has_a_plain_parent(tree, place):
    """Whether the parent stands once, or else in no stack, which would have its own copy of it."""
    parent = reference.parents(tree, place)[-1]
    others = reference.places(tree["model"], ("model",))
    beside = [other for other in others if reference.parents(tree, other)[-1] is parent]
    stands_once = all(other.steps[:-1] == place.steps[:-1] for other in beside)
    return stands_once or not any(other.stacks for other in beside)


def _a_param(life, tied):
    tree = life.tree.expected
    places = reference.places(tree["model"], ("model",))
    found = [p for p in places if p.variable.kind == "Param" and not p.view]
    found = [place for place in found if _has_a_plain_parent(tree, place)]
    if tied:  # Each member makes a node of its own, so none could stand for all of them.
        in_stacks = {place.variable for place in reference.all_places(tree) if place.stacks}
        found = [place for place in found if place.variable not in in_stacks]
    if not found:
        raise NotNow
    return life.chance.choice(found)


def by_a_write(life):
    def negate(old):
        old[...] = -old[...]
        return old

    place = _a_param(life, None)
    place.variable.value = np.asarray(place.variable.value * (-1) ** place.visits)
    _replace(life, place, negate, place.variable, None)


def a_cell(life):
    """By an adapter around it, or by a new one."""
    place = _a_param(life, tied := _tied(life))
    lengths, old = [stack.count for stack in place.stacks], place.variable
    make, new = _new_param(life.chance, lengths, old.value.dtype)
    if life.chance.random() < 0.5:
        life.note("by an adapter")
        _replace(
            life, place, lambda w: {"base": w, "extra": make()}, {"base": old, "extra": new}, tied
        )
    else:
        _replace(life, place, lambda _: make(), new, tied)


def _a_setting(life):
    """One of the model itself, and not of a view."""
    tree = life.tree.expected
    places = reference.settings(tree["model"], ("model",))
    found = [p for p in places if type(reference.parents(tree, p)[-1]) is reference.Module]
    if not found:
        raise NotNow
    return life.chance.choice(found)


def a_module(life):
    """A `features.part`, by an adapter around it or by a new one."""
    setting = _a_setting(life)
    old = reference.parents(life.tree.expected, setting)[-1]
    place = reference.Place(setting.steps[:-1], old)
    if life.chance.random() < 0.5:
        life.note("by an adapter")
        make, extra = _new_param(life.chance, [], np.float32)
        new = reference.Module(base=old, extra=extra)
        _replace(life, place, lambda base: Bag(base=base, extra=make()), new, _tied(life))
    else:
        real, new, _ = features.part(features.Site(life.chance, []))
        _replace(life, place, lambda _: real, new, _tied(life))


def _weights_beside(tree, place):
    return {p.variable for p in training.params_of(reference.parents(tree, place)[-1])}


def a_setting(life):
    place, tied = _a_setting(life), _tied(life)
    expected = _with_node(life.tree.expected, place, Setting(place.leaf.value + 1), False)
    weights = _weights_beside(life.tree.expected, place)
    trees = [expected, *(slow.model for slow in training.slow_copies(expected).values())]
    found = [(tree, other) for tree in trees for other in reference.settings(tree)]
    olds = [_weights_beside(tree, other) for tree, other in found if other.leaf is place.leaf]
    # One that follows none of the module's weights any more is hardly a copy of it.
    is_due = tied is not False and bool(olds) and (any(weights & old for old in olds) or None)
    life.note(place.path)
    with checks.warns(is_due):
        real = cx.replace(life.tree.real, place.path, lambda old: old + 1, tied=tied)
    life.move_to(Pair(real, expected))


def _with_node(tree, target, node, tied):
    """A copy of the reference's tree. With `tied`, a view of a cell becomes a view of the node."""
    twins, old = {}, target.leaf
    parts = [name for name in tree if name not in training.followers(tree)]
    twin = tree | {name: reference.rebuilt(tree[name], twins=twins) for name in parts}
    node = reference.rebuilt(node, twins=twins)
    places = [p for name in parts for p in reference.places(twin[name], (name,))]
    if isinstance(old, Variable):
        places = [p for p in places if p.path == target.path or (tied and p.variable is old)]
    elif tied:
        steps = {
            p.steps[:depth]
            for p in places
            for depth, parent in enumerate(reference.parents(twin, p))
            if parent is twins[id(old)]
        }
        places = [reference.Place(each, old) for each in steps]
    else:
        places = [target]
    new = [v for v in reference.variables(node).values() if v is not old]
    for parent, place in [(reference.parents(twin, place)[-1], place) for place in places]:
        there = dict(node) if type(node) is dict else node  # Only a module is tied as a whole.
        if view := place.view:
            there = reference.viewed(node, view.dtype, view.stops)
        parent[place.names[-1]] = there
        for stack in place.stacks:
            stack.own += new
    return twin


def _replace(life, target, fn, node, tied):
    life.note(target.path)
    expected = _with_node(life.tree.expected, target, node, tied)
    dropped = {v for v in reference.variables(target.leaf).values() if v.kind != "Rng"}
    dropped -= set(reference.variables(node).values())
    used = {place.variable for place in reference.all_places(expected)}
    followers = training.followers(expected).values()
    is_tied = not dropped.isdisjoint(used)
    is_followed = any(follower.uses(variable) for follower in followers for variable in dropped)
    if tied and (is_tied or is_followed):
        with checks.raises():
            cx.replace(life.tree.real, target.path, fn, tied=tied)
        return
    with checks.warns(is_followed or (is_tied and tied is None)):
        real = cx.replace(life.tree.real, target.path, fn, tied=tied)
    listed = set(reference.variables(expected["model"]).values())
    if any(place.variable not in listed for place in reference.all_places(expected["model"])):
        life.note("the original goes on, since the copy has rows without their stack")
        return
    life.move_to(Pair(real, expected))
    # A slow copy shares the keys that the model had.
    has_strays = not listed.issuperset(reference.variables(target.leaf).values())
    if has_strays or life.chance.random() < 0.3:
        life.renew_followers()
