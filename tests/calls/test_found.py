"""The differences from `jax.jit` that the random calls found, and that they find them again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import with_layout_constraint
from support import compiles

import cellax as cx
from calls.arguments import COLUMN_MAJOR, sharding_of
from calls.running import is_live, run
from calls.settings import configured
from cellax.private_jax import direct_call, internals

VALUES = np.arange(12, dtype="float32").reshape(4, 3)


def on_host(values):
    return jax.device_put(values, sharding_of("device 0").with_memory_kind("pinned_host"))


def test_programs_that_differ_only_in_their_devices():
    for place in map(sharding_of, ["split over 0 1 2 3", "split over 4 5 6 7"]):
        step = cx.jit(lambda x, place=place: jax.lax.with_sharding_constraint(x * 2, place))
        assert step(VALUES).sharding.device_set == place.device_set


def test_programs_that_differ_only_in_a_move_to_where_the_argument_is():
    steps = [cx.jit(lambda x: x), cx.jit(lambda x: jax.device_put(x, jax.memory.Space.Device))]
    for step in steps:
        step(jax.device_put(VALUES, jax.devices()[0]))
    assert [step(VALUES).committed for step in steps] == [False, True]


def test_an_argument_in_host_memory():
    w = cx.Param(VALUES)
    step = cx.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + w[...])
    np.testing.assert_array_equal(step(on_host(VALUES)), 2 * VALUES)


def test_a_result_in_host_memory():
    w = cx.Param(VALUES)
    result = cx.jit(lambda: jax.device_put(w[...] * 2, jax.memory.Space.Host))()
    assert result.sharding.memory_kind == "pinned_host"


def test_a_value_from_host_memory_is_moved_to_the_cell():
    w = cx.Param(VALUES)
    cx.jit(w.set)(on_host(2 * VALUES))
    np.testing.assert_array_equal(w[...] + jnp.asarray(VALUES), 3 * VALUES)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Cells in host memory need JAX 0.12.")
def test_a_cell_in_host_memory_stays_there():
    cell = cx.State(on_host(VALUES))
    step = cx.jit(lambda x: cell.set(jax.device_put(cell[...], jax.memory.Space.Device) + x))
    for _ in range(2):
        step(jnp.asarray(VALUES))
    assert cell.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(cell[...], 3 * VALUES)


def test_scalars_beside_a_cell_that_is_split_over_one_device():
    w = cx.Param(jax.device_put(VALUES, sharding_of("split over 0")))
    assert cx.jit(lambda scale: (scale * w[...]).sum())(2.0) == 2 * VALUES.sum()


def test_a_layout_constraint_does_not_reorder_a_cell():
    w = cx.Param(VALUES)
    step = cx.jit(lambda x: w.set(with_layout_constraint(w[...] + x, COLUMN_MAJOR)))
    for _ in range(2):
        step(jnp.asarray(VALUES))
    np.testing.assert_array_equal(w[...], 3 * VALUES)


@pytest.mark.parametrize("level", ["jax_optimization_level", "jax_memory_fitting_level"])
def test_another_level_of_the_compiler_compiles_again(level):
    w = cx.Param(1.0)

    def scale(x):
        return w[...] * x

    scale.__name__ = level  # So that no other test has compiled it.
    step = cx.jit(scale)
    step(1.0)
    with configured(level, "O1"), compiles() as seen:
        results = [step(2.0), step(2.0), cx.jit(scale)(2.0)]
    assert len(seen) == 1 and results == [2, 2, 2]


def test_a_mesh_of_another_device_is_refused_after_one_that_fits():
    w = cx.Param(1.0)
    step = cx.jit(lambda: w.addupdate(1))
    with jax.set_mesh(sharding_of("split over 0").mesh):
        step()
    with jax.set_mesh(sharding_of("split over 3").mesh), pytest.raises(ValueError, match="devices"):
        step()
    assert w[...] == 2


def search_from(seed):
    """The seed is one that fails at once, which saves time. Any other would do."""
    for later in range(seed, seed + 300):
        run(later)


def test_the_search_finds_a_direct_call_that_ignores_layouts(monkeypatch):
    fitted = direct_call.DirectCall.fitted

    def fits_in_any_layout(self, arrays, first):
        for i, array in enumerate(arrays, first):
            if is_live(array):
                self._layouts[i] = array._pjrt_layout
        return fitted(self, arrays, first)

    monkeypatch.setattr(direct_call.DirectCall, "fitted", fits_in_any_layout)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        search_from(19)


@pytest.mark.long
@pytest.mark.cpu_only("The search needs several devices to find this.")
def test_the_search_finds_an_executable_that_is_shared_between_devices(monkeypatch):
    monkeypatch.setattr(internals, "inner_shardings", lambda traced, lowered: ())
    with pytest.raises(AssertionError, match=r"the result has (parts|committed)"):
        search_from(27)
