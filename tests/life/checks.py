"""What is compared after each operation."""

import contextlib
import dataclasses
import warnings

import jax
import numpy as np

import cellax as cx
from life import reference
from life.program import at, is_key


def to_numpy(value):
    return np.asarray(jax.random.key_data(value) if is_key(value) else value)


def bits(array):
    return str(array.dtype), array.shape, array.tobytes()


def assert_equal(actual, expected, what):
    if actual != expected:
        raise AssertionError(f"{what}: expected {expected}, but got {actual}")


def assert_same_array(actual, expected, what):
    if bits(actual) != bits(expected):
        raise AssertionError(f"{what}: expected {expected!r}, but got {actual!r}")


def _matched(tree):
    cells, variables = cx.cells(tree.real), reference.variables(tree.expected)
    assert_equal(sorted(cells - variables.keys()), sorted(variables - cells.keys()), "paths")
    return [(path, cells[path], v) for path, v in reference.saved(tree.expected).items()]


def adopt_close_values(tree, tolerance):
    """Takes over the rounding of a step, so that every other comparison can be exact."""
    for path, cell, variable in _matched(tree):
        actual = to_numpy(cell[...])
        if variable.is_float:
            wide = actual.astype(np.float64), variable.value.astype(np.float64)
            np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=f"the value of {path}")
            variable.value = actual.astype(variable.value.dtype)


def values(tree):
    for path, cell, variable in _matched(tree):
        assert_same_array(to_numpy(cell[...]), variable.value, f"the value of {path}")
        assert_equal(is_key(cell), variable.is_key, f"whether {path} is a key")


def kinds(tree):
    for path, cell, variable in _matched(tree):
        if variable.kind == "slot":
            assert_equal(isinstance(cell, cx.Param), False, f"whether {path} is a Param")
        else:
            assert_equal(type(cell).__name__, variable.kind, f"the kind of {path}")


def attributes(tree):
    """Every path, followed by attributes and items, ends at the cell that `cells` lists."""
    cells = cx.cells(tree.real)
    listed = {v: cells.get(path) for path, v in reference.variables(tree.expected).items()}
    for place in reference.places(tree.expected["model"], ("model",)):
        found = at(tree.real, *place.names)
        if place.view or place.variable.kind == "Metric":
            (found,) = cx.cells(found).values()
        is_tied = found is listed[place.variable]
        assert_equal(is_tied, True, f"whether {place.path} is the listed cell")
    for place in reference.settings(tree.expected):
        assert_equal(at(tree.real, *place.names), place.leaf.value, f"the setting {place.path}")


def _views_and_rows(tree):
    places = reference.all_places(tree.expected)
    return [p for p in places if p.variable.kind != "Metric" and (p.view or p.kept_rows)]


def kept_views(tree):
    """Views and rows show the values that the model has now."""
    for place in _views_and_rows(tree):
        actual = to_numpy(at(tree.real, *place.names)[...])
        assert_same_array(actual, place.shown, f"what {place.path} shows")


def gradients(tree, chance):
    """A read of a view or of rows gives its source a gradient of one, unless that is stopped."""
    cells = cx.cells(tree.real)
    paths = {variable: path for path, variable in reference.variables(tree.expected).items()}
    places = [place for place in _views_and_rows(tree) if place.variable.kind == "Param"]
    beside = [place for place in places if place.names[0] != "model"]  # Each takes a trace.
    for place in [p for p in places if p not in beside] + chance.sample(
        beside, min(len(beside), 2)
    ):
        seen, source = at(tree.real, *place.names), cells[paths[place.variable]]
        actual = cx.grad(lambda seen=seen: seen[...].astype("float32").sum(), wrt={"w": source})()
        wanted = np.zeros(source.shape, np.float32)
        np.add.at(wanted, place.index, place.has_gradient)
        what = f"the gradient through {place.path}"
        assert_same_array(to_numpy(actual["w"]), wanted.astype(source.dtype), what)


def metrics(tree, reset=False):
    actual, expected = cx.metrics(tree.real, reset=reset), reference.metrics(tree.expected)
    assert_equal(sorted(actual), sorted(expected), "the metrics that have entries")
    for path, value in expected.items():
        np.testing.assert_allclose(actual[path], value, 1e-4, 1e-4, err_msg=f"the metric {path}")


def shardings(tree):
    mesh = jax.sharding.get_mesh()
    for path, cell, variable in _matched(tree):
        spec = jax.P(*variable.spec)
        if mesh.empty:
            assert_equal(cell.sharding.device_set, {jax.devices()[0]}, f"the device of {path}")
        elif not cell.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), cell.ndim):
            raise AssertionError(f"the sharding of {path}: expected {spec}, not {cell.sharding}")


CHECKS = {
    "values": values,
    "kinds": kinds,
    "attributes": attributes,
    "kept views": kept_views,
    "metrics": metrics,
    "shardings": shardings,
}


def snapshot(real, expected, without):
    """It is a pytree of the expected arrays, and has each at its path."""

    found = {bits(to_numpy(x)) for x in jax.tree.leaves(real) if isinstance(x, jax.Array)}
    wanted, allowed, tallies = {}, set(), 0
    for place in reference.all_places(expected):
        if place.variable.kind == "Metric":  # It has one array, whose layout is its own affair.
            tallies += 1
            continue
        wanted[place] = bits(place.shown)
        # A stack also holds its cells, and its rows, as they are without any view.
        allowed.add(bits(dataclasses.replace(place, leaf=place.variable).shown))
    missing, surplus = set(wanted.values()) - found, found - allowed - set(wanted.values())
    assert_equal((len(missing), len(surplus) > tallies), (0, False), "missing and surplus leaves")
    for place in () if "attributes" in without else wanted:
        assert_same_array(to_numpy(at(real, *place.names)), place.shown, place.path)


@contextlib.contextmanager
def warns(expected):
    """With None, a `CellWarning` may come or not."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    categories = {warning.category.__name__ for warning in caught}
    messages = [str(warning.message) for warning in caught]
    is_due = bool(caught) if expected is None else expected
    assert_equal(categories, {"CellWarning"} if is_due else set(), f"the warnings {messages}")


@contextlib.contextmanager
def raises():
    try:
        yield
    except (TypeError, ValueError):
        return
    raise AssertionError("expected an error, but the call was accepted")
