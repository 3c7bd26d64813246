"""`lazy`. The reference is built at once, and `Life.has_loaded` holds the one difference."""

import gc
import pickle

import jax
import optax

import cellax as cx
from life import features, program, reference, writing
from life.features import Pair
from life.operations import copied, random_spec


def _spare(model):
    """A head that is thrown away, with followers that also follow the model."""
    both = {"head": cx.Param(1.0), "model": cx.cells(model)}
    slow = cx.SlowModel(cx.SlowModel(both))
    return [both["head"], cx.Optimizer(both, optax.sgd(1.0, momentum=0.5)), slow]


def _drop(life):
    """Lets go of the spare head, and perhaps of a follower that the plan does not count on."""
    needed = {"model", "slower"}
    if "slower" in life.tree.expected and not jax.sharding.get_mesh().empty:
        needed.add("slow")
    name = life.chance.choice([*sorted(life.tree.expected.keys() - needed), "nothing else"])
    life.note(f"drops a spare head and {name}")
    rest = {other: node for other, node in life.tree.expected.items() if other != name}
    life.tree = Pair({other: life.tree.real[other] for other in rest}, rest)
    gc.collect(1)


def _load_a_part(life):
    life.chance.choice([writing.write, writing.load])(life, is_partial=True)


def rebuild(life):
    """The model as it is, with new followers. Nothing reads it until the turn's operation."""
    mesh, pickled = jax.sharding.get_mesh(), pickle.dumps(life.model.real)
    model, specs = copied(life.model.expected), {}
    for path, variable in reference.saved({"model": model}).items():
        specs[path] = variable.spec = random_spec(life.chance, variable.shape, mesh)
    make, expected, text = features.learner(life.chance, model)
    for variable in reference.variables(expected).values():
        variable.placed = not mesh.empty
    life.note(f"{text}, with { {path: spec for path, spec in specs.items() if any(spec)} }")

    def factory():
        tree = make(real := pickle.loads(pickled))
        drops = "dropped part" in life.conditions
        return program.children(tree) | {"spare": _spare(real)} if drops else tree

    rule = None if mesh.empty else lambda path, cell: jax.P(*specs.get(path, ()))
    events = [_drop] * ("dropped part" in life.conditions)
    events += [_load_a_part] * ("partial load" in life.conditions) * life.chance.randint(1, 2)
    life.chance.shuffle(events)
    life.left_behind.append(life.tree)
    with life.as_the_turn_says():
        life.tree, life.loaded = Pair(cx.lazy(factory, rule), expected), set()
        for event in events:
            event(life)
