"""What is compared after each operation."""

import contextlib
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
    return [(path, cells[path], variable) for path, variable in variables.items()]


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
    listed = {variable: cell for _, cell, variable in _matched(tree)}
    for place in reference.places(tree.expected["model"], ("model",)):
        found = at(tree.real, *place.names)
        if place.variable.is_viewed:
            (found,) = cx.cells(found).values()
        is_tied = found is listed[place.variable]
        assert_equal(is_tied, True, f"whether {place.path} is the listed cell")


def kept_views(tree):
    """They show the values that the model has now."""
    if "views" not in tree.expected:
        return
    real, expected = at(tree.real, "views"), tree.expected["views"]
    for place in reference.places(expected.source):
        value, path = expected.shown(place.variable), place.path
        assert_same_array(to_numpy(at(real.whole, *place.names)[...]), value, f"the view of {path}")
        for number, (names, index) in enumerate(expected.rows.items()):
            if place.steps[: len(names)] != names:
                continue
            wanted = np.asarray(value[index]) if place.variable in place.stacks[0].own else value
            for rows in real.rows[number], real.viewed_rows[number]:
                found = at(rows, *place.names[len(names) :])
                assert_same_array(to_numpy(found[...]), wanted, f"the rows {index} of {path}")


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
    "shardings": shardings,
}


def snapshot(real, expected, without):
    """It is a pytree of the expected arrays, and has each at its path."""
    leaves = jax.tree.leaves(real)
    found = {bits(to_numpy(leaf)) for leaf in leaves if isinstance(leaf, jax.Array)}
    wanted = {bits(value) for value in reference.values(expected).values()}
    viewed = [v.value for v in reference.variables(expected).values() if v.is_viewed]
    narrow = {bits(value.astype(np.float32)): bits(value) for value in viewed}
    found = {narrow.get(leaf, leaf) for leaf in found} | (found & wanted)
    assert_equal((len(wanted - found), len(found - wanted)), (0, 0), "missing and surplus leaves")
    for place in () if "attributes" in without else reference.places(expected):
        actual, value = to_numpy(at(real, *place.names)), place.variable.value
        is_widened = place.variable.is_viewed and actual.dtype == np.float32
        assert_same_array(actual, value.astype(np.float32) if is_widened else value, place.path)


@contextlib.contextmanager
def warns(expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    categories = {warning.category.__name__ for warning in caught}
    messages = [str(warning.message) for warning in caught]
    assert_equal(categories, {"CellWarning"} if expected else set(), f"the warnings {messages}")


@contextlib.contextmanager
def raises():
    try:
        yield
    except (TypeError, ValueError):
        return
    raise AssertionError("expected an error, but the call was accepted")
