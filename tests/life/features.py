"""Random trees. Each feature makes a node twice: of cells, and as the reference holds it."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support import Bag

import cellax as cx
from life import reference, training
from life.chance import Chance
from life.program import at
from life.reference import Variable

SHAPES = [(), (4,), (2, 4)]
FLOATS = {"float32": np.float32, "bfloat16": jnp.bfloat16, "float16": np.float16}
DTYPES = FLOATS | {"int32": np.int32, "uint8": np.uint8, "bool": np.bool_}
Foreign = collections.namedtuple("Foreign", ["kernel", "mean"])


class Pair(NamedTuple):
    real: Any
    expected: Any
    text: str = ""


@dataclasses.dataclass
class Site:
    """Where a node is made. `earlier` has what it may be tied to."""

    chance: Chance
    earlier: list[Pair]
    depth: int = 0
    stacks: int = 0

    def array(self, dtypes):
        return self.chance.array(self.chance.choice(SHAPES), self.chance.pick(dtypes)[1])

    def keep(self, pair):
        self.earlier.append(pair._replace(text=f"tie to {pair.text}"))
        return pair


def _cell(site, kind, value, **options):
    text = f"{kind.__name__}({value.dtype}{list(value.shape)}{options or ''})"
    return site.keep(Pair(kind(value, **options), Variable(kind.__name__, value, **options), text))


def param(site):
    return _cell(site, cx.Param, site.array(FLOATS))


def rng(site):
    data = site.chance.array((2,), np.uint32)
    expected = Variable("Rng", data, is_key=True, rollback=False)
    return site.keep(Pair(cx.Rng(jax.random.wrap_key_data(data)), expected, "Rng"))


def tie(site):
    return site.chance.choice(site.earlier) if site.earlier else param(site)


def metric(site):
    reduce = site.chance.choice(["mean", "sum", "max", "min"])
    expected = Variable("Metric", np.zeros(2, np.float32), rollback=False, reduce=reduce)
    return site.keep(Pair(cx.Metric(reduce), expected, f"Metric({reduce})"))


def _nested(view, node, layers):
    """`view` is that of cellax or of the reference. `layers` are its options, innermost first."""
    for dtype, stops in layers:
        node = view(node, dtype=FLOATS.get(dtype), stop_gradient=stops)
    return node


def view(site, source=None):
    """A tie that is read with all its digits, so that the loss is as exact as without it."""
    real, expected, text = source or tie(site)
    layers = [("float32", False)]
    if "kept view" in site.chance.holds:
        inner = site.chance.choice([[], [("bfloat16", False)], [("float16", True)]])
        stop = [(None, True)]
        layers = site.chance.choice([stop, stop, inner + layers, inner + layers + stop])
    return Pair(
        _nested(cx.view, real, layers),
        _nested(reference.viewed, expected, layers),
        f"view{layers} of {text}",
    )


def wrapped(site):
    kernel, mean = site.array(FLOATS), site.array(DTYPES)
    real = cx.wrap(Foreign(kernel, mean), trainable=lambda path: path == "kernel")
    expected = {"kernel": Variable("Param", kernel), "mean": Variable("State", mean)}
    return Pair(real, expected, f"wrap(kernel={kernel.dtype}, mean={mean.dtype})")


def _children(site, names):
    """The first is a `Param` or a branch, so that every tree has something to train."""
    inner = dataclasses.replace(site, depth=site.depth + 1)
    pairs = {}
    for name in names[: site.chance.randint(1, 3)]:
        if site.chance.random() < 0.6 - 0.2 * site.depth:
            pairs[name] = site.chance.pick(BRANCHES)[1](inner)
        else:
            pairs[name] = site.chance.pick(LEAVES)[1](inner) if pairs else param(inner)
    if "Metric" in site.chance.holds and site.chance.random() < 0.4:
        pairs[str(len(pairs))] = metric(inner)
    return _joined(pairs)


def _joined(pairs):
    return Pair(
        {name: pair.real for name, pair in pairs.items()},
        {name: pair.expected for name, pair in pairs.items()},
        "{" + ", ".join(f"{name}: {pair.text}" for name, pair in pairs.items()) + "}",
    )


def a_dict(site):
    return _children(site, site.chance.sample("abc", 3))


def a_list(site):
    real, expected, text = _children(site, "012")
    return Pair(list(real.values()), expected, f"list{text}")


def module(site, attributes=None):
    real, expected, text = attributes or a_dict(site)
    return site.keep(Pair(Bag(**real), reference.Module(expected), f"Module{text}"))


def stack(site, member=None):
    if site.stacks >= (1 if "stack of stacks" in site.chance.without else 2):
        return module(site)
    member = member or site.chance.choice([a_dict, a_list, module])
    count, seed = site.chance.choice([1, 2, 2, 3]), site.chance.getrandbits(32)
    shared = [v for pair in site.earlier for v in reference.variables(pair.expected).values()]
    members = []

    def factory():
        inner = Site(site.chance.repeated(seed), [*site.earlier], site.depth, site.stacks + 1)
        members.append(member(inner))
        return members[-1].real

    # Of a single member, `Stack.of` cannot tell which cells are shared.
    if count > 1 and site.chance.random() < 0.3:
        given = [factory() for _ in range(count)]
        real = cx.LayerScan.of(given, remat=1) if seed % 2 else cx.Stack.of(given)
        name = f"{type(real).__name__}.of"
    else:
        kind = site.chance.choice([cx.Stack, cx.LayerScan])
        name, real = kind.__name__, kind(factory, count)
    expected = reference.stacked([pair.expected for pair in members], shared)
    return site.keep(Pair(real, expected, f"{name}({count} x {members[0].text})"))


LEAVES = {
    "Param": param,
    "Cell": lambda site: _cell(site, cx.Cell, site.array(FLOATS)),
    "State": lambda site: _cell(site, cx.State, site.array(DTYPES)),
    "State without rollback": lambda s: _cell(s, cx.State, s.array(DTYPES), rollback=False),
    "Rng": rng,
    "tie": tie,
    "another tie": tie,
    "view": view,
}
BRANCHES = {
    "dict": a_dict,
    "list": a_list,
    "module": module,
    "wrapped": wrapped,
    "stack": stack,
    "stack of stacks": lambda site: stack(site, stack),
}


def part(site):
    """A module with a setting. Each operation on keys, modules or settings finds one here."""
    scale = site.chance.randint(1, 99) / 8
    pairs = {"w": param(site), "rng": rng(site)}
    pairs["scale"] = Pair(scale, reference.Setting(scale), str(scale))
    if "Metric" in site.chance.holds:
        pairs["metric"] = metric(site)
    return module(site, _joined(pairs))


def index_into(chance, stack, *, repeats):
    last = stack.count - 1
    return chance.choice(
        [-1, slice(None, None, -2), [0, last, 0] if repeats else [*{last, 0}][::-1]]
    )


def _furnished(site):
    """A random model, and beside it all that the plan asks for."""
    chance = site.chance
    pairs = {"body": chance.pick(BRANCHES)[1](dataclasses.replace(site, depth=2))}
    if not any(place.lengths for place in reference.places(pairs["body"].expected)):
        pairs["stack"] = stack(dataclasses.replace(site, depth=2))
    real, expected, _ = _joined(pairs)
    site = Site(chance, [])  # No stack shares a cell of the part, so each can be replaced.
    pairs["part"] = part(site)
    if chance.random() < 0.6:
        pairs["tie"] = chance.choice([site.earlier[0], site.earlier[-1]])
    if "kept view" in chance.holds:
        pairs["view"] = view(site, chance.choice([site.earlier[0], site.earlier[-1]]))
    if "kept rows" in chance.holds:
        names, whole = chance.choice(list(reference.outermost_stacks(expected).items()))
        index = index_into(chance, whole, repeats=False)
        rows = reference.rows_of(whole, index)
        pairs["rows"] = Pair(at(real, *names)[index], rows, f"{'.'.join(names)}[{index}]")
    return module(site, _joined(pairs)) if chance.random() < 0.5 else _joined(pairs)


def optimizer(chance, tree):
    model = tree["model"]
    name, tx = chance.pick(training.TRANSFORMATIONS)
    if "part" in chance.holds and chance.random() < 0.25:
        name, tx = "anchored", training.ANCHORED
    unstack = chance.random() < 0.5 and "unstack" not in chance.without
    params = training.params_of(model)
    is_flat = not unstack and chance.random() < 0.4  # A flat dict does not show its stacks.
    if is_flat:
        params = chance.sample(params, chance.randint(1, len(params)))
    trained = {place.variable for place in reference.places(model) if place.has_gradient}
    if any(place.variable not in trained for place in params):  # An optimiser would warn of it.
        is_flat, unstack = True, False

    def make(parts):
        real = parts["model"]
        if is_flat:
            real = {place.path: cx.cells(real)[place.path] for place in params}
        return cx.Optimizer(real, tx, unstack=unstack)

    return Pair(
        make,
        training.Optimizer(params, tx, unstack),
        f"Optimizer({[place.path for place in params]}, {name}, {unstack=})",
    )


def slow_copy(chance, tree):
    rate, every = chance.choice([0.25, 1.0]), chance.choice([1, 2])
    return Pair(
        lambda parts: cx.SlowModel(parts["model"], rate=rate, every=every),
        training.SlowCopy(tree["model"], rate, every),
        f"SlowModel({rate=}, {every=})",
    )


def slower_copy(chance, tree):
    """A slow copy of the tree's slow copy, or else of one that nothing else holds."""
    inner = slow_copy(chance, tree)
    if "slow" in tree:
        inner = Pair(lambda parts: parts["slow"], tree["slow"], "slow")
    every = chance.choice([1, 2]) if inner.expected.every == 1 else 1  # Only one can have a phase.
    return Pair(
        lambda parts: cx.SlowModel(inner.real(parts), rate=0.5, every=every),
        training.SlowCopy(inner.expected, 0.5, every),
        f"SlowModel({inner.text}, {every=})",
    )


def views(chance, tree):
    """A view of the model, rows of that view, and views of rows."""
    layers = [(chance.choice(list(FLOATS)), False)]
    stacks = reference.outermost_stacks(tree["model"])
    rows = {names: index_into(chance, stack, repeats=True) for names, stack in stacks.items()}
    if "kept view" in chance.holds:
        options = [(dtype, stops) for dtype in FLOATS for stops in (False, True)]
        layers = chance.choices([*options, (None, True), (None, True)], k=chance.randint(1, 2))

    def make(parts):
        whole = _nested(cx.view, real := parts["model"], layers)
        whole = cx.view(whole, training=False)  # It must change nothing that the checks see.
        return Bag(
            whole=whole,
            rows=[at(whole, *names)[index] for names, index in rows.items()],
            viewed_rows=[_nested(cx.view, at(real, *n)[i], layers) for n, i in rows.items()],
        )

    plain = {str(n): reference.rows_of(stacks[names], rows[names]) for n, names in enumerate(rows)}
    expected = reference.Module(whole=tree["model"], rows=plain, viewed_rows=plain)
    return Pair(make, _nested(reference.viewed, expected, layers), f"views({layers}, {rows})")


# What stands beside the model, under these names. A step updates them in this order.
# Each takes the reference's tree so far. In place of a real node, it gives a function of the real
# parts so far.
FOLLOWERS = {"optimizer": optimizer, "slow": slow_copy, "slower": slower_copy, "views": views}


def random_model(chance):
    site = Site(chance, [])
    return _furnished(site) if "part" in chance.holds else chance.pick(BRANCHES)[1](site)


def _has(chance, name):
    has_slower = "slow copy of a slow copy" in chance.holds
    if name == "slower":
        return has_slower
    if name == "slow" and has_slower and not jax.sharding.get_mesh().empty:
        return True  # No rule could place a slow copy that has no path.
    return chance.random() < 0.75


def learner(chance, model):
    """A module or dict of `model` and new followers of it. Like those, it is still to be made."""
    pairs, expected = {}, {"model": model}
    for name, follower in chance.allowed(FOLLOWERS).items():
        if _has(chance, name):
            pairs[name] = follower(chance, expected)
            expected[name] = pairs[name].expected
    root = chance.choice([Bag, dict])

    def make(real):
        parts = {"model": real}
        for name, pair in pairs.items():
            parts[name] = pair.real(parts)
        return root(**parts)

    texts = ["model", *(pair.text for pair in pairs.values())]
    return Pair(make, expected, f"{root.__name__} of {', '.join(texts)}")
