import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import cellax as cx

MASK = np.array([True, False, True])
INDICES = [
    1,
    -3,
    (),
    ...,
    None,
    slice(None, None, -1),
    slice(1, 99),
    MASK,
    (slice(None), np.array([3, 0])),
    (..., -1),
    (None, 2, None),
    (MASK, 1),
    (0, slice(None, None, -2)),
    (np.array([0, 2]), np.array([1, 1])),
    np.arange(12).reshape(3, 4) % 2 == 0,
    np.int64(2),
    (slice(None), [0, 1]),
    True,
]
RUNNERS = pytest.mark.parametrize(
    "runner", [lambda f: f, cx.jit, jax.jit], ids=["eager", "jit", "jax.jit"]
)


@pytest.mark.sampled(9)
@RUNNERS
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_indexing_is_that_of_jnp(index, runner):
    start = normal(3, 4)
    a, b, c = cx.Cell(start), cx.State(start), cx.Param(start)
    value = normal(*start[index].shape, seed=1)

    def access():
        a[index] = value
        b.addupdate(value, index)
        return c[index], c.swap(7, index)

    assert_close(runner(access)(), (start[index], start[index]))
    expected = start.at[index].set(value), start.at[index].add(value), start.at[index].set(7)
    assert_close((a[...], b[...], c[...]), expected)


@RUNNERS
def test_an_array_index_out_of_range_drops_the_write_and_clamps_the_read(runner):
    c = cx.Cell(jnp.arange(3.0))

    def access(i):
        c[i] = 9
        c.addupdate(9, i)
        return c[i]

    assert runner(access)(jnp.int32(5)) == 2
    assert c[...].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "index", [3, -4, (0, 4), (..., 4), (None, 3), (MASK, 4), np.int32(3)], ids=str
)
def test_a_python_integer_out_of_range_raises(index):
    c = cx.Cell(jnp.zeros((3, 4)))
    for access in (lambda: c[index], lambda: c.set(1, index), lambda: c.addupdate(1, index)):
        with pytest.raises(IndexError, match=r"out of range.*test_cells.py:\d+"):
            access()
    assert not c[...].any()


@pytest.mark.parametrize("index", [1.0, jnp.ones(2), "a", (0, 0, 0)], ids=str)
def test_a_bad_index_raises_as_in_jnp_and_names_the_cell(index):
    c = cx.Cell(jnp.zeros((3, 4)))
    with pytest.raises((TypeError, IndexError)) as expected:
        jnp.zeros((3, 4))[index]
    for access in (lambda: c[index], lambda: c.set(1, index)):
        with pytest.raises(expected.type, match="created at"):
            access()
    assert not c[...].any()


def test_repeated_positions_all_add():
    c = cx.State(jnp.zeros(2, int))
    c.addupdate(1, np.array([0, 0, 1, 0]))
    assert c[...].tolist() == [3, 1]


@RUNNERS
def test_a_write_is_broadcast_and_cast(runner):
    c = cx.Cell(jnp.zeros((2, 2), jnp.bfloat16))
    runner(lambda: c.set([1, 2]))()
    assert (c.shape, c.dtype, c.ndim, c.size) == ((2, 2), jnp.bfloat16, 2, 4)
    assert c[...].dtype == jnp.bfloat16 and c[...].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("start", "value"),
    [
        (0, 1.5),
        (0, jnp.ones(())),
        (0.0, 1j),
        (False, 0.5),
        (0, jax.random.key(0)),
        (jax.random.key(0), 1),
    ],
)
def test_a_write_that_would_lose_its_kind_raises(start, value):
    c = cx.Cell(start)
    for write in (c.set, c.addupdate, c.swap, lambda v: c.set(v, None)):
        with pytest.raises(TypeError, match=r"Cannot write .* Cell \(created at"):
            write(value)
    assert_close(c[...], start)


def test_a_wrong_shape_or_type_of_value_raises():
    c = cx.Param(jnp.zeros(3))
    with pytest.raises(ValueError, match=r"shape \(2, 3\) to Param.*shape \(3,\)"):
        c[...] = jnp.ones((2, 3))
    with pytest.raises(ValueError, match="writing Param"):
        c[0] = jnp.ones(2)
    for value in ({"a": 1}, "text", None):
        with pytest.raises(TypeError, match="one array"):
            cx.Cell(value)
    with pytest.raises(TypeError, match=r"cell\[\.\.\.\]"):
        c.set(cx.Cell(1.0))
    assert not c[...].any()


@RUNNERS
def test_cells_are_never_weakly_typed(runner):
    c = cx.Cell(0.0)

    def access():
        c[...] = 2.0
        return c[...] * jnp.ones((), jnp.bfloat16), cx.Cell(jnp.asarray(1.0))[...]

    product, inner = runner(access)()
    assert product.dtype == jnp.float32
    assert not inner.weak_type and not c[...].weak_type


@pytest.mark.parametrize(
    "misuse",
    [
        lambda c: jnp.ones(2) @ c,
        lambda c: np.ones(2) @ c,
        lambda c: c * 2,
        lambda c: 1 - c,
        lambda c: -c,
        bool,
        list,
        float,
        lambda c: c < 1,
        lambda c: c == 0,
        jnp.sin,
        lambda c: jnp.dot(jnp.ones(2), c),
        lambda c: cx.jit(lambda: np.asarray(c))(),
    ],
)
def test_using_a_cell_as_an_array_shows_the_fix(misuse):
    with pytest.raises(TypeError, match=r"cell\[\.\.\.\]"):
        misuse(cx.Param(jnp.ones(2)))


def test_augmented_assignment_shows_the_fix():
    c = cx.State(0)
    with pytest.raises(TypeError, match="addupdate"):
        c += 1
    c[...] += 1
    assert c[...] == 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_copies_go_by_value(clone):
    param, rng = cx.Param(jnp.ones(2, jnp.bfloat16)), cx.Rng(jax.random.key(3, impl="rbg"))
    param_twin, rng_twin = clone(param), clone(rng)
    cx.jit(lambda: param_twin.addupdate(1))()
    assert type(param_twin) is cx.Param and param_twin.dtype == jnp.bfloat16
    assert (param[0], param_twin[0]) == (1, 2)
    assert rng() == rng_twin()


def test_a_cell_shares_no_memory_with_numpy():
    source = np.ones(2**22, np.float32)
    c = cx.Cell(source)
    source[:] = 2
    assert c[...].max() == 1
    c.set(source)
    source[:] = 3
    np.asarray(c)[:] = 4
    assert np.asarray(c).max() == 2


def test_two_params_from_one_array_are_separate():
    a = jnp.ones(2)
    p, q = cx.Param(a), cx.Param(a)
    cx.jit(lambda: (p.addupdate(1), q.addupdate(2)))()
    assert (p[0], q[0], a[0]) == (2, 3, 1)


@pytest.mark.parametrize("jit", [cx.jit, jax.jit])
def test_arrays_handed_in_or_out_survive_later_steps(jit):
    c, given = cx.Cell(jnp.zeros(2)), jnp.ones(2)
    step = jit(lambda: (c.addupdate(1), c[...])[1])
    c[...] = given
    held = [given, c[...], c[:], c[()], c.swap(1), cx.read(c), step()]
    jit(c.set)(given)
    step()
    c[0] = 5
    assert [x.tolist() for x in held] == [[1, 1]] * 6 + [[2, 2]]


def test_an_eager_write_to_a_row_keeps_the_buffer():
    c = cx.State(jnp.zeros((1000, 8)))
    before = c._ref.unsafe_buffer_pointer()
    c[3] = 1
    c[jnp.array([4, 5]), :] = 2
    assert c._ref.unsafe_buffer_pointer() == before
    assert c[...].sum() == 40


@pytest.mark.parametrize(
    "seed", [7, np.int64(7), jnp.int32(7), jax.random.key(7), jax.random.PRNGKey(7)]
)
def test_an_rng_splits_its_key(seed):
    rng, key = cx.Rng(seed), jax.random.key(7)
    for draw in (rng, cx.jit(rng), jax.jit(lambda: rng())):
        key, expected = jax.random.split(key)
        assert draw() == expected


@pytest.mark.parametrize(
    "seed", [0.5, "0", None, jnp.zeros(2), jax.random.split(jax.random.key(0))]
)
def test_an_rng_refuses_what_is_no_seed(seed):
    with pytest.raises(TypeError, match="one integer seed or one key"):
        cx.Rng(seed)


def test_an_error_names_the_attribute_and_the_line():
    class Block(cx.Module):
        def __init__(self):
            self.mean = cx.State(0)

    line = Block.__init__.__code__.co_firstlineno + 1
    with pytest.raises(TypeError, match=rf"Block.mean \(created at test_cells.py:{line}\)"):
        Block().mean[...] = 0.5
