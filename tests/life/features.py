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


def view(site):
    """A tie that is read as float32, as the loss reads it anyway."""
    real, expected, text = tie(site)
    for place in training.params_of(expected):
        place.variable.is_viewed = True
    twin = reference.rebuilt(expected, lambda variable: variable)
    return Pair(cx.view(real, dtype=jnp.float32), twin, f"view of {text}")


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


def module(site):
    real, expected, text = a_dict(site)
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
        name, real = "Stack.of", cx.Stack.of([factory() for _ in range(count)])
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


def optimizer(chance, model):
    name, tx = chance.pick(training.TRANSFORMATIONS)
    unstack = chance.random() < 0.5 and "unstack" not in chance.without
    params = training.params_of(model)
    is_flat = not unstack and chance.random() < 0.4  # A flat dict does not show its stacks.
    if is_flat:
        params = chance.sample(params, chance.randint(1, len(params)))

    def make(real):
        if is_flat:
            real = {place.path: cx.cells(real)[place.path] for place in params}
        return cx.Optimizer(real, tx, unstack=unstack)

    return Pair(
        make,
        training.Optimizer(params, tx, unstack),
        f"Optimizer({[place.path for place in params]}, {name}, {unstack=})",
    )


def slow_copy(chance, model):
    rate, every = chance.choice([0.25, 1.0]), chance.choice([1, 2])
    return Pair(
        lambda real: cx.SlowModel(real, rate=rate, every=every),
        training.SlowCopy(model, rate, every),
        f"SlowModel({rate=}, {every=})",
    )


def views(chance, model):
    """A view of the model, rows of that view, and views of rows."""
    name, dtype = chance.choice(list(FLOATS.items()))
    rows = {
        names: chance.choice([-1, slice(None, None, -2), [0, stack.count - 1, 0]])
        for names, stack in reference.outermost_stacks(model).items()
    }

    def make(real):
        whole = cx.view(real, dtype=dtype)
        return Bag(
            whole=whole,
            rows=[at(whole, *names)[index] for names, index in rows.items()],
            viewed_rows=[cx.view(at(real, *n)[index], dtype=dtype) for n, index in rows.items()],
        )

    return Pair(make, training.Views(model, dtype, rows), f"views({name}, {rows})")


# What stands beside the model, under these names. A step updates them in this order.
# Each takes the reference's model, and gives a function of the real one in place of a real node.
FOLLOWERS = {"optimizer": optimizer, "slow": slow_copy, "views": views}


def random_model(chance):
    return chance.pick(BRANCHES)[1](Site(chance, []))


def learner(chance, model):
    """A module or dict of `model` and new followers of it. Like those, it is still to be made."""
    pairs = {"model": Pair(lambda real: real, model)}
    for name, make in chance.allowed(FOLLOWERS).items():
        if chance.random() < 0.75:
            pairs[name] = make(chance, model)
    root = chance.choice([Bag, dict])
    return Pair(
        lambda real: root(**{name: pair.real(real) for name, pair in pairs.items()}),
        {name: pair.expected for name, pair in pairs.items()},
        f"{root.__name__} of {', '.join(pair.text or name for name, pair in pairs.items())}",
    )
