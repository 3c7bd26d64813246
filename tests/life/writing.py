"""Gives a tree new values: by `write`, from files, and through rows."""

import jax
import numpy as np
import safetensors.numpy

import cellax as cx
from life import checks, features, reference, training
from life.chance import NotNow
from life.program import at


def keys_option(life):
    return {"keys": False} if "keys=False" in life.conditions else {}


def is_written(life, variable):
    return variable.kind != "Rng" or "keys=False" not in life.conditions


def _new_values(life, node):
    """For each variable but the metrics: a value, under any one of its paths."""
    places = [place for place in reference.places(node) if place.variable.kind != "Metric"]
    life.chance.shuffle(places)
    chosen = {place.variable: place for place in places}
    return {p: life.chance.array(v.value.shape, v.value.dtype) for v, p in chosen.items()}


def _some_values(life):
    """For some variables of the model and of its slow copies, under their first paths."""
    tree = {"model": life.model.expected, **training.slow_copies(life.tree.expected)}
    places = [p for p in reference.first_places(tree) if p.variable.kind not in ("Metric", "Rng")]
    places = [p for p in places if "_phase" not in p.path]
    odds = {place: 0.6 if place.names[0] == "model" else 0.15 for place in places}
    chosen = [place for place in places if life.chance.random() < odds[place]] or places[:1]
    life.note(f"only {[place.path for place in chosen]}")
    return {p: life.chance.array(p.variable.value.shape, p.variable.value.dtype) for p in chosen}


def _by_path(life, new):
    """Where the keys are left alone, they are either not given or given in vain."""
    has_keys = life.chance.random() < 0.5
    return {
        place.path: jax.random.wrap_key_data(value) if place.variable.is_key else value
        for place, value in new.items()
        if has_keys or is_written(life, place.variable)
    }


def _adopt(life, new):
    written = {p.variable: value for p, value in new.items() if is_written(life, p.variable)}
    for variable, value in written.items():
        variable.value = value
    life.has_loaded(written)


def _metrics_as_they_are(life):
    cells, saved = cx.cells(life.model.real), reference.saved(life.model.expected)
    return {path: cell[...] for path, cell in cells.items() if path not in saved}


def write(life, is_partial=False):
    if is_partial:
        given, cells = _by_path(life, new := _some_values(life)), cx.cells(life.tree.real)
        cx.write({path: cells[path] for path in given}, given)
    else:
        given = _by_path(life, new := _new_values(life, life.model.expected))
        cx.write(life.model.real, given | _metrics_as_they_are(life), **keys_option(life))
    _adopt(life, new)


def write_a_wrong_shape(life):
    given = _by_path(life, new := _new_values(life, life.model.expected))
    path = life.chance.choice([place.path for place in new if not place.variable.is_key])
    life.note(f"wrong shape at {path}")
    given |= _metrics_as_they_are(life) | {path: np.zeros(7, given[path].dtype)}
    with checks.raises():
        cx.write(life.model.real, given)


def load(life, is_partial=False):
    """From a file of ours, which then needs keys."""
    path = life.folder / "other.safetensors"
    new = _some_values(life) if is_partial else _new_values(life, life.model.expected)
    cx.save(path, cx.wrap(_by_path(life, new)))
    if is_partial:
        _, unexpected = cx.load(path, life.tree.real, strict=False)
        checks.assert_equal(unexpected, [], "what no cell took")
    else:
        report = cx.load(path, life.model.real, **keys_option(life))
        checks.assert_equal(report, ([], []), "what load left out")
    _adopt(life, new)


def is_ambiguous(model):
    """Whether a member's name is another cell's path, so that `load` may refuse the file."""
    places = reference.places(model)
    members = {name for place in places if place.lengths for name in place.rows()}
    return any(place.path in members for place in places)


def load_members(life):
    """From another program's file, which has lists for our stacks, and no keys."""
    new = {p: x for p, x in _new_values(life, life.model.expected).items() if not p.variable.is_key}
    arrays = {
        name: np.array(value[index])
        for place, value in new.items()
        for name, index in place.rows().items()
    }
    life.note(f"{list(arrays)}")
    safetensors.numpy.save_file(arrays, path := life.folder / "foreign.safetensors")
    variables = reference.variables(life.model.expected)
    missing = [name for name, v in variables.items() if v.is_key and v.kind != "Rng"]
    try:
        report = cx.load(path, life.model.real, strict=not missing)
    except ValueError:
        if is_ambiguous(life.model.expected):
            return
        raise
    checks.assert_equal(tuple(map(sorted, report)), (sorted(missing), []), "what load left out")
    _adopt(life, new)


def _writable_rows(life):
    """Each cell of the rows that the tree keeps, and of new ones, with its place."""
    real, expected = {"tree": life.tree.real}, {"tree": life.tree.expected}
    for names, stack in reference.outermost_stacks({"model": life.model.expected}).items():
        index = features.index_into(life.chance, stack, repeats=life.chance.random() < 0.5)
        name = f"{'.'.join(names)}[{index}]"
        real[name] = at(life.tree.real, *names)[index]
        expected[name] = reference.rows_of(stack, index)
    return [
        (at(real, *p.names), p)
        for p in reference.all_places(expected)
        if not (p.index is ... or p.view or p.variable.is_key or p.variable.kind == "Metric")
    ]


def write_through_rows(life):
    if not (found := _writable_rows(life)):
        raise NotNow
    cell, place = life.chance.choice(found)
    variable, index = place.variable, place.index
    value = life.chance.array(cell.shape, cell.dtype)
    how = life.chance.choice(["set", "write", *["addupdate"] * (value.dtype != bool)])
    life.note(f"{how} at {place.path}")
    act = getattr(cell, how, None) or (lambda value: cx.write({"rows": cell}, {"rows": value}))
    if isinstance(index, list) and len(set(index)) < len(index):
        if how != "addupdate":
            with checks.raises():
                act(value)
            return
        value = np.zeros_like(value) if variable.is_float else value  # The order would round.
        value[0] = 1
    act(value)
    variable.value = variable.value.copy()
    if how == "addupdate":
        np.add.at(variable.value, index, value)
    else:
        variable.value[index] = value
    if how == "write":
        life.has_loaded([variable])
