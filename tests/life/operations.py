"""What can happen to a tree. Each operation acts on the cells and on the reference."""

import copy
import functools
import pickle

import jax
import numpy as np
import safetensors
import safetensors.numpy
from support import Bag

import cellax as cx
from life import checks, features, program, reference, replacing, training
from life.features import Pair
from life.program import at


class NotNow(Exception):
    """The operation does not apply to this tree, and has changed nothing."""


def _tolerance(life):
    floats = [v for v in reference.variables(life.tree.expected).values() if v.is_float]
    return 2e-5 if all(v.value.itemsize == 4 for v in floats) else 4e-2


def train(life):
    name, step = life.chance.pick(program.STEPS)
    for x in life.chance.array((2,), np.float32):
        life.note(f"{name} on {x}")
        loss, _ = training.step(life.tree.expected, x)
        np.testing.assert_allclose(step(life.tree.real, x), loss, rtol=1e-4, err_msg="the loss")
        checks.adopt_close_values(life.tree, _tolerance(life))


def refuse(life):
    if "optimizer" not in life.tree.expected:
        raise NotNow
    _, ok = training.step(life.tree.expected, np.float32("nan"))
    _, verdict = program.atomic_step(life.tree.real, np.float32("nan"))
    checks.assert_equal(bool(verdict.ok), ok, "the verdict")
    landed = {p: v for p, v in reference.variables(life.tree.expected).items() if not v.rollback}
    cells = cx.cells(life.tree.real)
    checks.adopt_close_values(
        Pair({path: cells[path] for path in landed}, landed), _tolerance(life)
    )


def _pickled(node):
    return pickle.loads(pickle.dumps(node))


def _copied(expected):
    twin = copy.deepcopy(expected)
    for variable in reference.variables(twin).values():
        variable.placed = None if variable.placed else variable.placed
    return twin


def deep_copy(life):
    twin = Pair(copy.deepcopy(life.tree.real), _copied(life.tree.expected))
    if life.chance.random() < 0.7:
        life.move_to(twin)
    else:
        life.note("the original goes on")
        life.left_behind.append(twin)


def a_pickle(life):
    """An optimiser holds closures, so the model goes on with a slow copy or with new followers."""
    names = [name for name in life.tree.expected if name != "optimizer"]
    real = _pickled({name: at(life.tree.real, name) for name in names})
    expected = _copied({name: life.tree.expected[name] for name in names})
    for variable in reference.variables(expected).values():
        variable.spec = ()
    life.move_to(Pair(real, expected))
    if life.chance.random() < 0.5:
        life.renew_followers()


def astype(life):
    name, dtype = life.chance.pick(features.FLOATS)
    life.note(name)
    expected = _copied(life.tree.expected)
    for place in training.params_of(expected):
        place.variable.value = place.variable.value.astype(dtype)
    life.move_to(Pair(cx.astype(life.tree.real, dtype), expected))


def rebuild_lazily(life):
    """The model as it is, with new followers. Mostly, other values come before the first use."""
    mesh, pickled = jax.sharding.get_mesh(), pickle.dumps(life.model.real)
    how, path = life.chance.choice(["load", "write", "nothing"]), life.folder / "lazy.safetensors"
    if how == "write" and mesh.explicit_axes:
        how = "load"  # There a value that is split in another way has another type.
    if how != "nothing":
        write(life)
    model = _copied(life.model.expected)
    specs = {}
    for name, variable in reference.variables({"model": model}).items():
        specs[name] = variable.spec = _random_spec(life.chance, variable.shape, mesh)
        variable.placed = not mesh.empty
    make, expected, text = features.learner(life.chance, model)
    life.note(f"{text}, then {how}, with { {p: spec for p, spec in specs.items() if any(spec)} }")
    rule = None if mesh.empty else lambda path, cell: jax.P(*specs[path])
    real = cx.lazy(lambda: make(pickle.loads(pickled)), rule)
    if how == "load":
        cx.save(path, life.model.real, unstack=life.chance.random() < 0.5)
        cx.load(path, at(real, "model"))
    elif how == "write":
        cx.write(at(real, "model"), cx.read(life.model.real))
    life.move_to(Pair(real, expected))


def reset(life):
    if "optimizer" not in life.tree.expected:
        raise NotNow
    at(life.tree.real, "optimizer").reset()
    life.tree.expected["optimizer"].reset()


MEMBERS = {
    "rows": lambda stack, i: stack[i],
    "a view": lambda stack, i: cx.view(stack, dtype=np.float32)[i],
    "a snapshot": lambda stack, i: cx.read(stack[i]),
    "a copy": lambda stack, i: stack.unstack()[i],
}


def assign_a_member(life):
    """`stack[j] = stack[i]`. A stack within others is reached through a member of each."""
    places = [place for place in reference.places(life.model.expected) if place.lengths]
    if not places:
        raise NotNow
    place = life.chance.choice(places)
    stack = life.chance.choice([s for s in place.stacks if place.variable in s.own])
    real, outer = life.model.real, {}
    for step in place.steps[: place.steps.index(stack)]:
        if isinstance(step, str):
            real = at(real, step)
        else:
            outer[step] = life.chance.randrange(step.count)
            real = real[outer[step]]
    i, j = (life.chance.randrange(stack.count) for _ in "ij")
    name, member = life.chance.pick(MEMBERS)
    life.note(f"{name} of {i} to {j}, in {list(outer.values())} on the way to {place.path}")
    real[j] = member(real, i)
    for variable in reference.variables(stack).values():
        if variable in stack.own and not variable.is_key:
            rows = [row for enclosing, row in outer.items() if variable in enclosing.own]
            variable.value = variable.value.copy()
            variable.value[*rows, j] = variable.value[*rows, i]


# What may happen to a snapshot before it is used.
DETOURS = {
    "snapshot as it is": lambda snapshot: snapshot,
    "snapshot through JAX": lambda snapshot: jax.tree.map(lambda leaf: leaf, snapshot),
    "copied snapshot": copy.deepcopy,
    "pickled snapshot": _pickled,
}


def _snapshot(life, real, expected):
    name, detour = life.chance.pick(DETOURS)
    life.note(name)
    snapshot = detour(real)
    checks.snapshot(snapshot, expected, life.chance.without)
    return name, snapshot


def read(life):
    _snapshot(life, cx.read(life.model.real), life.model.expected)
    if "slow" in life.tree.expected:
        _snapshot(life, cx.read(at(life.tree.real, "slow")), life.tree.expected["slow"].as_read())
    _remember(life, "write", functools.partial(cx.write, values=cx.read(life.tree.real)))


def wrap_again(life):
    """Ties last only within a module, so one is put around the model."""
    expected = _copied({"model": life.model.expected})
    if any(variable.is_viewed for variable in reference.variables(expected).values()):
        raise NotNow  # In a snapshot, a view is an array of its own.
    name, snapshot = _snapshot(life, cx.read(Bag(model=life.model.real)), expected)
    for variable in reference.variables(expected).values():
        variable.kind, variable.rollback = "Param" if variable.kind == "Param" else "State", True
        variable.spec = () if name == "pickled snapshot" else variable.spec
    trained = {p.path for p in reference.places(expected) if p.variable.kind == "Param"}
    life.move_to(Pair(cx.wrap(snapshot, trainable=trained.__contains__), expected))
    life.renew_followers()


def _layout(life, how):
    """What must be as it was for old values to fit. An explicit sharding is part of a type."""
    is_typed = how == "write" and jax.sharding.get_mesh().explicit_axes
    variables = reference.variables(life.tree.expected).items()
    return how, {p: (v.shape, v.value.dtype, v.spec if is_typed else ()) for p, v in variables}


def _remember(life, how, bring_back):
    life.memories.append((_layout(life, how), reference.values(life.tree.expected), bring_back))


def _restore(life, how):
    fitting = [memory for layout, *memory in life.memories if layout == _layout(life, how)]
    if not fitting:
        raise NotNow
    values, bring_back = life.chance.choice(fitting)
    bring_back(life.tree.real)
    for path, variable in reference.variables(life.tree.expected).items():
        variable.value = values[path]


def _new_values(life):
    """For each variable of the model but the keys: a value, under any one of its paths."""
    places = [p for p in reference.places(life.model.expected) if not p.variable.is_key]
    life.chance.shuffle(places)
    chosen = {place.variable: place for place in places}
    return {place: life.chance.array(v.shape, v.value.dtype) for v, place in chosen.items()}


def write(life, wrong_shape=False):
    new = _new_values(life)
    keys = {path: cell[...] for path, cell in cx.cells(life.model.real).items()}
    keys = {path: value for path, value in keys.items() if program.is_key(value)}
    given = keys | {place.path: value for place, value in new.items()}
    if wrong_shape:
        path = life.chance.choice(list(new)).path
        life.note(f"wrong shape at {path}")
        with checks.raises():
            cx.write(life.model.real, given | {path: np.zeros(7, given[path].dtype)})
        return
    cx.write(life.model.real, given)
    for place, value in new.items():
        place.variable.value = value


def _unstacked(tree):
    """The model and a slow copy come by members. An optimiser's slots belong to no stack."""
    values, places = reference.values(tree), reference.first_places({"model": tree["model"]})
    if "slow" in tree:
        places += reference.first_places({"slow": tree["slow"].source})
    for place in places:
        if (whole := values.pop(place.path, None)) is not None:
            values |= {name: whole[index] for name, index in place.rows().items()}
    return values


def save(life, unstack=False):
    path = life.folder / f"{len(life.history)}.safetensors"
    cx.save(path, life.tree.real, unstack=unstack)
    stored = safetensors.deserialize(path.read_bytes())
    actual = {name: (tuple(entry["shape"]), bytes(entry["data"])) for name, entry in stored}
    values = (_unstacked if unstack else reference.values)(life.tree.expected)
    checks.assert_equal(actual, {p: (v.shape, v.tobytes()) for p, v in values.items()}, "the file")
    _remember(life, "load", functools.partial(cx.load, path))


def load_members(life):
    """From another program's file, which has lists for our stacks."""
    new, path = _new_values(life), life.folder / "foreign.safetensors"
    arrays = {
        name: np.array(value[index])
        for place, value in new.items()
        for name, index in place.rows().items()
    }
    life.note(f"{list(arrays)}")
    safetensors.numpy.save_file(arrays, path)
    variables = reference.variables(life.model.expected)
    missing = [name for name, v in variables.items() if v.is_key and v.kind != "Rng"]
    report = cx.load(path, life.model.real, strict=not missing)
    checks.assert_equal(tuple(map(sorted, report)), (sorted(missing), []), "what load left out")
    for place, value in new.items():
        place.variable.value = value


def _random_spec(chance, shape, mesh):
    spec = [None] * len(shape)
    for name, size in mesh.shape.items():
        axes = [i for i, length in enumerate(shape) if length % size == 0 and spec[i] is None]
        if mesh.explicit_axes:  # JAX cannot scan or index such an axis, and no stack has 4 members.
            axes = [i for i in axes if shape[i] == 4]
        if axes and chance.random() < 0.7:
            spec[chance.choice(axes)] = name
    return tuple(spec)


def shard(life, *names, apart=False):
    """Slots follow a parameter that is, or has been, placed, unless they are placed `apart`."""
    mesh, leaders = jax.sharding.get_mesh(), training.leaders(life.tree.expected)
    if mesh.empty or not life.tree.expected.keys() >= set(names):
        raise NotNow
    if names and mesh.explicit_axes:
        raise NotNow  # There a slot that is split unlike its parameter has another type.
    variables = reference.variables(life.tree.expected[names[0]] if names else life.tree.expected)
    outside = {leaders[v] for v in variables.values() if v in leaders} - set(variables.values())
    if any(leader.placed is None for leader in outside):
        raise NotNow  # The contract does not say whether a copy counts as placed.
    specs = {path: _random_spec(life.chance, v.shape, mesh) for path, v in variables.items()}
    life.note(f"{ {path: spec for path, spec in specs.items() if any(spec)} }")
    own = [p for p, v in variables.items() if apart and v in leaders and life.chance.random() < 0.7]
    life.note(f"apart: {own}")

    def slots(path, cell):
        return jax.P(*specs[path]) if path in own else None

    real = at(life.tree.real, *names)
    cx.shard(real, lambda path, cell: jax.P(*specs[path]), slots=slots if apart else None)
    for path, variable in variables.items():
        if variable in leaders and leaders[variable].placed and path not in own:
            training.follow(variable, leaders[variable])
        else:
            variable.spec, variable.placed = specs[path], True


def replace(life, change, tied=None):
    targets = replacing.targets(life.tree.expected, change, tied)
    if not targets:
        raise NotNow
    replacing.replace(life, life.chance.choice(targets), change, tied)


# By name: how often it is drawn, and what it does.
OPERATIONS = {
    "train": (3, train),
    "refuse": (2, refuse),
    "copy": (2, deep_copy),
    "pickle": (1, a_pickle),
    "astype": (1.5, astype),
    "rebuild lazily": (1.5, rebuild_lazily),
    "reset": (1.5, reset),
    "assign a member": (2, assign_a_member),
    "read": (3, read),
    "wrap again": (1, wrap_again),
    "write": (1, write),
    "write a wrong shape": (1, functools.partial(write, wrong_shape=True)),
    "write a snapshot": (3, lambda life: _restore(life, "write")),
    "save": (2, save),
    "save members": (1.5, functools.partial(save, unstack=True)),
    "load": (3, lambda life: _restore(life, "load")),
    "load members": (1, load_members),
    "shard": (2, shard),
    "shard slots apart": (1.5, functools.partial(shard, apart=True)),
    "shard the model alone": (0.5, lambda life: shard(life, "model")),
    "shard the optimizer alone": (1, lambda life: shard(life, "optimizer")),
    "shard the slow copy alone": (0.5, lambda life: shard(life, "slow")),
    "replace by an adapter": (1, lambda life: replace(life, replacing.adapter)),
    "replace by a write": (1, lambda life: replace(life, replacing.write)),
    "replace by a new cell": (1, lambda life: replace(life, replacing.new_cell)),
    "replace with tied=True": (1, lambda life: replace(life, replacing.either(life), True)),
    "replace with tied=False": (1, lambda life: replace(life, replacing.either(life), False)),
}
