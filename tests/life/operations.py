"""What can happen to a tree. Each operation acts on the cells and on the reference."""

import copy
import functools
import pickle

import jax
import numpy as np
import safetensors
from release.samples import cloudpickled
from support import Bag

import cellax as cx
from life import checks, features, program, reference, replacing, training, writing
from life.chance import NotNow
from life.features import Pair
from life.program import at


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
    landed = {p: v for p, v in reference.saved(life.tree.expected).items() if not v.rollback}
    cells = cx.cells(life.tree.real)
    checks.adopt_close_values(
        Pair({path: cells[path] for path in landed}, landed), _tolerance(life)
    )


def _pickled(node):
    return pickle.loads(pickle.dumps(node))


def copied(expected):
    twin = copy.deepcopy(expected)
    for variable in reference.variables(twin).values():
        variable.placed = None if variable.placed else variable.placed
    return twin


def deep_copy(life):
    twin = Pair(copy.deepcopy(life.tree.real), copied(life.tree.expected))
    if life.chance.random() < 0.7:
        life.move_to(twin)
    else:
        life.note("the original goes on")
        life.left_behind.append(twin)
        life.is_new = True


def _unpickled(life, names, round_trip):
    real = round_trip({name: at(life.tree.real, name) for name in names})
    expected = copied({name: life.tree.expected[name] for name in names})
    for variable in reference.variables(expected).values():
        variable.spec = ()
    life.move_to(Pair(real, expected))


def a_pickle(life):
    """An optimiser holds closures, so the model goes on with a slow copy or with new followers."""
    _unpickled(life, [name for name in life.tree.expected if name != "optimizer"], _pickled)
    if life.chance.random() < 0.5:
        life.renew_followers()


def a_cloudpickle(life):
    """Of the whole tree, in a class that is stored by its code, as one from a script is."""

    class Script(Bag):
        def parts(self):
            return program.children(self)

    def round_trip(parts):
        return pickle.loads(cloudpickled(Script(**parts))).parts()

    _unpickled(life, list(life.tree.expected), round_trip)


def astype(life):
    name, dtype = life.chance.pick(features.FLOATS)
    life.note(name)
    expected = copied(life.tree.expected)
    for place in training.params_of(expected):
        place.variable.value = place.variable.value.astype(dtype)
    life.move_to(Pair(cx.astype(life.tree.real, dtype), expected))


def overflow(life):
    """`astype` warns of a value that does not fit."""
    params = [p for p in training.params_of(life.tree.expected) if p.variable.value.dtype != "f2"]
    if not params:
        raise NotNow
    place = life.chance.choice(params)
    life.note(place.path)
    cell = cx.cells(life.tree.real)[place.path]
    cell[...] = np.full_like(place.variable.value, 2**17)
    with checks.warns(True):
        cx.astype(life.tree.real, np.float16)
    cell[...] = place.variable.value


def fetch_metrics(life):
    found = [v for v in reference.variables(life.tree.expected).values() if v.kind == "Metric"]
    if not found:
        raise NotNow
    checks.metrics(life.tree, reset=True)
    for variable in found:
        variable.value = np.zeros_like(variable.value)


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
        if variable in stack.own and not variable.is_key and variable.kind != "Metric":
            rows = [row for enclosing, row in outer.items() if variable in enclosing.own]
            variable.value = variable.value.copy()
            variable.value[*rows, j] = variable.value[*rows, i]
    life.has_loaded([])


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
    for name, slow in training.slow_copies(life.tree.expected).items():
        _snapshot(life, cx.read(at(life.tree.real, name)), slow.as_read())
    _remember(life, "write", functools.partial(cx.write, values=cx.read(life.tree.real)))


def wrap_again(life):
    """Ties last only within a module, so one is put around the model."""
    expected = copied({"model": life.model.expected})
    places = reference.all_places(expected)
    if any(place.view or place.kept_rows or place.variable.kind == "Metric" for place in places):
        raise NotNow  # In a snapshot, these are plain arrays of their own.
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
    tree = life.tree.expected
    variables = reference.variables(tree)
    types = {p: (v.shape, v.value.dtype, v.spec if is_typed else ()) for p, v in variables.items()}
    if how == "load":
        return how, types
    # A snapshot also has a value for each tie, view and setting, and for all rows.
    first = {variable: path for path, variable in variables.items()}
    shown = {
        p.path: (first[p.variable], p.shown.dtype, p.index) for p in reference.all_places(tree)
    }
    return how, types, shown, [place.path for place in reference.settings(tree)]


def _remember(life, how, bring_back):
    life.memories.append((_layout(life, how), reference.values(life.tree.expected), bring_back))


def _restore(life, how):
    fitting = [memory for layout, *memory in life.memories if layout == _layout(life, how)]
    if not fitting:
        raise NotNow
    values, bring_back = life.chance.choice(fitting)
    bring_back(life.tree.real, **writing.keys_option(life))
    found = (reference.saved if how == "load" else reference.variables)(life.tree.expected)
    written = {p: v for p, v in found.items() if writing.is_written(life, v)}
    for path, variable in written.items():
        variable.value = values[path]


def _saved_values(tree):
    return {path: variable.value for path, variable in reference.saved(tree).items()}


def _unstacked(tree):
    """The model and a slow copy come by members. An optimiser's slots belong to no stack."""
    values, places = _saved_values(tree), reference.first_places({"model": tree["model"]})
    for name, slow in training.slow_copies(tree).items():
        places += reference.first_places({name: slow.model})
    for place in places:
        if (whole := values.pop(place.path, None)) is not None:
            values |= {name: whole[index] for name, index in place.rows().items()}
    return values


def save(life, unstack=False):
    path = life.folder / f"{len(life.history)}.safetensors"
    cx.save(path, life.tree.real, unstack=unstack)
    stored = safetensors.deserialize(path.read_bytes())
    actual = {name: (tuple(entry["shape"]), bytes(entry["data"])) for name, entry in stored}
    values = (_unstacked if unstack else _saved_values)(life.tree.expected)
    checks.assert_equal(actual, {p: (v.shape, v.tobytes()) for p, v in values.items()}, "the file")
    if not (unstack and writing.is_ambiguous(life.model.expected)):
        _remember(life, "load", functools.partial(cx.load, path))


def random_spec(chance, shape, mesh):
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
    specs = {path: random_spec(life.chance, v.shape, mesh) for path, v in variables.items()}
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
            variable.spec = specs[path]
        variable.placed = True


# By name: how often it is drawn, and what it does.
OPERATIONS = {
    "train": (3, train),
    "refuse": (2, refuse),
    "copy": (2, deep_copy),
    "pickle": (1, a_pickle),
    "cloudpickle": (1.5, a_cloudpickle),
    "astype": (1.5, astype),
    "overflow in astype": (0.3, overflow),
    "fetch metrics": (1, fetch_metrics),
    "reset": (1.5, reset),
    "assign a member": (2, assign_a_member),
    "read": (3, read),
    "wrap again": (1, wrap_again),
    "write": (1.5, writing.write),
    "write a wrong shape": (1, writing.write_a_wrong_shape),
    "write through rows": (1.5, writing.write_through_rows),
    "write a snapshot": (3, lambda life: _restore(life, "write")),
    "save": (2, save),
    "save members": (1.5, functools.partial(save, unstack=True)),
    "load": (3, lambda life: _restore(life, "load")),
    "load other values": (1.5, writing.load),
    "load members": (1, writing.load_members),
    "shard": (2, shard),
    "shard slots apart": (1.5, functools.partial(shard, apart=True)),
    "shard the model alone": (0.5, lambda life: shard(life, "model")),
    "shard the optimizer alone": (1, lambda life: shard(life, "optimizer")),
    "shard the slow copy alone": (0.5, lambda life: shard(life, "slow")),
    "replace by a write": (1, replacing.by_a_write),
    "replace a cell": (3, replacing.a_cell),
    "replace a module": (1.5, replacing.a_module),
    "replace a setting": (1.5, replacing.a_setting),
}
