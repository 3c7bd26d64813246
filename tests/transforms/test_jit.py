import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.extend.core import JaxprEqn
from samples import Dense, Noisy, X, build
from support import Bag, assert_close, bytes_of, compiles, normal

import cellax as cx
from cellax.private_jax import direct_call, internals
from cellax.runtime import executable


class Counter(cx.Module):
    def __init__(self):
        self.count = cx.State(0)

    @cx.jit
    def add(self, amount=1):
        self.count.addupdate(amount)
        return self.count[...]


def test_methods_keep_their_instances_apart():
    a, b = Counter(), Counter()
    assert [a.add(), a.add(2), b.add(amount=5), Counter.add(a)] == [1, 3, 5, 4]
    assert Counter.add.__name__ == "add"


def test_a_method_of_a_plain_class():
    class Plain:
        def __init__(self):
            self.count = cx.State(0)

        @cx.jit
        def add(self, amount):
            self.count.addupdate(amount)

    a, b = Plain(), Plain()
    a.add(1), a.add(1), b.add(5)
    assert (a.count[...], b.count[...]) == (2, 5)


def test_written_cells_are_updated_in_place_and_others_left_alone():
    table, fixed = cx.State(jnp.zeros((512, 512))), cx.Param(jnp.ones(512))
    step = cx.jit(lambda i: table.set(fixed[...], i))
    pointers = [c._ref.unsafe_buffer_pointer() for c in (table, fixed)]
    step(3), step(4)
    assert [c._ref.unsafe_buffer_pointer() for c in (table, fixed)] == pointers
    assert table[...].sum() == 1024
    assert cx.inspect(step, 3).temp_bytes < 4096


@pytest.mark.parametrize("jit", [cx.jit, jax.jit])
def test_a_cell_passed_twice_and_closed_over_is_one_cell(jit):
    c = cx.Cell(0)

    def step(a, b):
        a.addupdate(1), b["c"].addupdate(10), c.addupdate(100)
        return a

    assert jit(step)(c, {"c": c}) is c
    assert c[...] == 111


def test_a_step_that_only_overwrites_or_swaps():
    a, b = cx.Cell(1.0), cx.Cell(2.0)
    cx.jit(lambda: a.set(b.swap(a[...])))()
    assert (a[...], b[...]) == (2, 1)
    same = cx.jit(lambda x: (a.set(x), b.set(x)))
    same(5.0), same(6.0), cx.jit(a.addupdate)(1)
    assert (a[...], b[...]) == (7, 6)


def test_a_bare_jax_ref_works_too():
    ref = jax.new_ref(jnp.zeros(2))
    step = cx.jit(lambda r: jax.ref.addupdate(r, 0, jnp.float32(1)))
    step(ref), step(ref)
    assert ref[...].tolist() == [2, 0]


@dataclasses.dataclass(frozen=True)
class Settings:
    value: object


def test_static_arguments_compare_by_value_and_type():
    seen = []
    f = cx.jit(lambda x, mode: seen.append(mode), static_argnames="mode")
    modes = [
        1,
        1.0,
        True,
        (1,),
        (1.0,),
        0.0,
        -0.0,
        Settings(1),
        Settings(True),
        "a",
        None,
        float("nan"),
    ]
    for mode in modes * 2:
        f(0, mode)
    f(0, (int("1"),)), f(0, Settings(1)), f(0, float("nan"))
    assert list(map(repr, seen)) == list(map(repr, modes))


def test_static_arguments_by_position_or_name():
    for options in ({"static_argnums": 1}, {"static_argnames": ["n"]}):
        f = cx.jit(**options)(lambda x, n: jnp.full(n, x))
        assert f(1, 2).shape == (2,) and f(1, n=3).shape == (3,)


def test_bad_arguments_are_named():
    def f(x, mode=None):
        return x

    with pytest.raises(TypeError, match=r"argument x\['b'\] of f is a str.*static_argnames"):
        cx.jit(f)({"a": 1, "b": "text"})
    with pytest.raises(TypeError, match=r"argument mode of f is static, but its list"):
        cx.jit(f, static_argnums=1)(1, [2])
    for options in ({"static_argnames": "typo"}, {"static_argnums": 2}, {"max_traces": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            cx.jit(f, **options)
    with pytest.raises(TypeError, match=r"is the argument train of <lambda>"):
        cx.jit(lambda x, train: x if train else -x)(1, train=True)
    with pytest.raises(TypeError, match="takes a function"):
        cx.jit(3)


def test_max_traces_says_what_changed():
    f = cx.jit(lambda batch, train: batch["x"], static_argnums=1, max_traces=1)
    f({"x": jnp.ones(2)}, True), f({"x": np.zeros(2, np.float32)}, True)
    with pytest.raises(
        RuntimeError, match=r"batch\['x'\] changed from float32\[2\] to float32\[3\]"
    ):
        f({"x": jnp.ones(3)}, True)
    with pytest.raises(RuntimeError, match=r"train changed from True .* to False"):
        f({"x": jnp.ones(2)}, False)


def test_equal_programs_compile_once():
    def scale(factor, x):
        return jnp.tanh(x * factor) + 0.125

    models = [build(Noisy) for _ in range(3)]
    with compiles() as seen:
        for m in models:
            cx.jit(lambda x: jnp.cosh(x) - 0.375)(X)
            cx.jit(functools.partial(scale, 3))(X)
            cx.jit(lambda m, x: m(x) * 0.625)(m, X)
    assert len(seen) == 3
    assert bytes_of(models[0]) == bytes_of(models[2]) != bytes_of(build(Noisy))


def test_a_result_that_is_fed_back_does_not_compile_again():
    gain, x = cx.Param(2.0), jnp.ones(7)
    step = cx.jit(lambda x: x * gain[...])
    with compiles() as seen:
        y = step(step(np.asarray(step(x))))
    assert len(seen) == 1 and y[0] == 8


def test_programs_with_the_same_text_keep_their_own_callbacks():
    logs = [], []
    for log in logs:
        cx.jit(lambda x, log=log: jax.debug.callback(log.append, x))(1.0)
    jax.effects_barrier()
    assert [len(log) for log in logs] == [1, 1]


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
@pytest.mark.parametrize("array", [np.full, jnp.full])
def test_programs_with_the_same_text_keep_their_own_constants(array, inner):
    for fill in (1, 2):
        table = array(4096, fill, np.float32)
        assert cx.jit(inner(lambda x, table=table: (x * table).sum()))(1.0) == 4096 * fill


def test_programs_with_the_same_text_keep_their_own_output_types():
    assert cx.jit(lambda x: {"a": x})(1.0).keys() == {"a"}
    assert cx.jit(lambda x: [x, "label"])(1.0)[1] == "label"
    assert cx.jit(lambda: 1.0)().weak_type and not cx.jit(lambda: np.float32(1))().weak_type
    key = jax.random.key(0)
    assert cx.jit(lambda k: k)(key).dtype == key.dtype
    assert cx.jit(lambda k: k)(jax.random.key_data(key)).dtype == jnp.uint32


def test_jax_settings_are_part_of_the_signature():
    precisions = []
    f = cx.jit(lambda x: (precisions.append(jax.config.jax_default_matmul_precision), x + 0)[1])
    assert f(np.ones(1)).dtype == jnp.float32
    with jax.enable_x64(True):
        assert f(np.ones(1)).dtype == jnp.float64
    with jax.default_matmul_precision("highest"):
        f(np.ones(1))
    assert precisions == [None, None, "highest"]


@pytest.mark.parametrize(
    "outer", [cx.jit, jax.jit, lambda f: lambda: jax.lax.fori_loop(0, 1, lambda *_: f(), None)]
)
def test_concrete_arguments_under_an_outer_trace(outer):
    counter, one = Counter(), jnp.int32(1)
    counter.add(one)
    outer(lambda: (counter.add(one), counter.add(one), None)[2])()
    assert counter.add(one) == 4


def test_a_closure_over_an_outer_tracer_is_not_reused():
    box = []
    inner = cx.jit(lambda: box[-1] * 2)
    assert [jax.jit(lambda x: (box.append(x), inner())[1])(x) for x in (1, 2)] == [2, 4]


def test_debug_nans_does_not_destroy_a_cell():
    c = cx.Cell(1.0)
    step = cx.jit(lambda x: c.set(c[...] * jnp.log(x)))
    step(np.e)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        step(-1.0)
    assert c[...] == pytest.approx(1)


def test_disable_jit_calls_the_function():
    c = cx.Cell(1.0)
    layers = cx.LayerScan(lambda: Dense(cx.Rng(0)), 2)
    with jax.disable_jit():
        assert cx.jit(lambda x: float(c.swap(x)))(2.0) == 1.0
        y = layers(X)
    assert c[...] == 2
    assert_close(y, layers(X))


def test_without_donation_a_failed_call_changes_nothing():
    def fail(x):
        raise OSError("disk")

    c = cx.Cell(jnp.ones(4))
    step = cx.jit(
        lambda: c.set(jax.pure_callback(fail, jax.ShapeDtypeStruct((4,), c.dtype), c[...])),
        donate=False,
    )
    with pytest.raises(Exception, match="disk"):
        step()
    assert c[...].tolist() == [1] * 4


def test_dropped_models_are_freed_without_the_collector():
    step, keeper = cx.jit(lambda keeper, m, w: m(X).sum() * w[...]), Counter()
    m, w, counter = build(Dense), cx.Param(1.0), Counter()
    step(keeper, m, w), counter.add()
    gc.collect()
    refs = [weakref.ref(x) for x in (m, m.linear.weight, w, counter, counter.count)]
    buffers = [weakref.ref(internals.held_array(c._ref)) for c in (m.linear.weight, counter.count)]
    gc.disable()
    try:
        del m, w, counter
        assert [ref() for ref in refs] == [None] * 5
    finally:
        gc.enable()
    gc.collect()
    assert [ref() is None for ref in buffers] == [True, True]
    assert not keeper._cx_derived.traces


def test_a_dropped_function_leaves_no_trace_in_a_model():
    m = build(Dense)
    cx.jit(lambda m: m(X))(m)
    gc.collect()
    assert not m._cx_derived.traces


def test_sharded_data_needs_cells_on_its_mesh():
    mesh = jax.make_mesh((8,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(normal(8), jax.NamedSharding(mesh, jax.P("data")))
    outside = cx.State(jnp.zeros(8))
    with pytest.raises(ValueError, match=r"State \(created at.*cx.shard"):
        cx.jit(outside.addupdate)(x)
    assert not outside[...].any()
    zeros = jnp.zeros(8)
    with jax.set_mesh(mesh):
        inside, rng = cx.State(zeros), cx.Rng(0)
    sharding, step = inside.sharding, cx.jit(lambda x: (inside.addupdate(x), rng()))
    step(x), step(x)
    inside[...] += x
    assert sharding.is_fully_replicated and sharding.num_devices == 8
    assert inside.sharding == sharding
    assert_close(inside[...], 3 * normal(8))


def test_a_cell_stays_on_its_device():
    device = jax.devices()[3]
    c = cx.Cell(jax.device_put(jnp.zeros(2), device))
    for cell in (cx.Cell(jnp.zeros(2)), c):
        cx.jit(cell.addupdate)(1.0)
    c[...] = jax.device_put(c[...] + 1, jax.devices()[0])
    assert c.sharding.device_set == {device} and c[0] == 2


def test_a_static_dataclass_with_its_own_equality():
    class Scaled(Settings):
        def __init__(self, scale):
            vars(self).update(value=0, scale=scale)

        def __eq__(self, other):
            return self.scale == other.scale

        __hash__ = Settings.__hash__

    f = cx.jit(lambda settings: settings.scale, static_argnums=0)
    assert (f(Scaled(2)), f(Scaled(3))) == (2, 3)


def test_an_inner_jax_jit_with_shardings():
    c = cx.Param(2.0)
    assert cx.jit(jax.jit(lambda x: x * c[...], out_shardings=c.sharding))(3.0) == 6


@pytest.mark.parametrize("form", ["another layout", "another device", "NumPy"])
def test_an_argument_that_lies_otherwise_than_at_the_first_call(form):
    total, x = cx.State(jnp.zeros((2, 3))), jnp.arange(6.0).reshape(2, 3)
    with jax.default_device(jax.devices()[1]):
        others = {"another device": jnp.arange(6.0).reshape(2, 3), "NumPy": np.asarray(x)}
    others["another layout"] = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    add = cx.jit(total.addupdate)
    add(x)
    add(others[form])
    assert_close(total[...], 2 * x)


@pytest.mark.parametrize("device", [None, 0])
def test_a_deleted_argument_costs_no_cell(device):
    total = cx.State(0.0)
    x = jax.device_put(np.float32(1), None if device is None else jax.devices()[device])
    add = cx.jit(total.addupdate)
    add(x)
    x.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        add(x)
    assert total[...] == 1


def test_a_plain_step_is_called_directly_and_gives_the_same_if_it_cannot_be(monkeypatch):
    def totals(factor):
        total = cx.State(1.0)
        step = cx.jit(lambda x: total.swap(factor * x + total[...]))
        return [step(jnp.float32(1)) / factor for _ in range(3)]

    calls, run = [], executable.Executable._run_directly
    monkeypatch.setattr(
        executable.Executable, "_run_directly", lambda *a: calls.append(1) or run(*a)
    )
    assert totals(4.0) == [0.25, 1.25, 2.25] and len(calls) == 3
    monkeypatch.setattr(direct_call, "direct_calls_work", lambda: False)
    assert totals(8.0) == [0.125, 1.125, 2.125] and len(calls) == 3


def test_steps_and_dropped_models_leave_no_programs_or_arrays_behind():
    def train(steps):
        layer = cx.nn.Linear(2, 2, rng=cx.Rng(0))
        step = cx.jit(cx.grad(lambda x: layer(x).sum(), wrt=layer))
        for _ in range(steps):
            step(jnp.ones(2))

    def held():
        gc.collect()
        return len(jax.live_arrays()), sum(isinstance(x, JaxprEqn) for x in gc.get_objects())

    train(1)
    before = held()
    for steps in [1000, *[1] * 10]:
        train(steps)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_calls_that_differ_only_in_their_kind_of_argument_keep_apart():
    def add(model, x):
        model.total.addupdate(x)

    step, models = cx.jit(add), [Bag(total=cx.State(0.0)) for _ in range(2)]
    ones = [jnp.ones(()), np.ones((), np.float32), 1.0, jnp.asarray(1.0), jnp.ones((), int)]
    for x in ones * 2:
        step(models[0], x)
        step(models[1], x=2 * x)
        jax.jit(step)(models[1], x)
        with jax.disable_jit():
            step(models[0], x)
    assert [model.total[...] for model in models] == [20, 30]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_argument_means_the_same_in_any_layout(order):
    plain, gain = jnp.asarray(np.arange(6, dtype="f4").reshape(2, 3)), cx.Param(1.0)
    forms = [plain, jax.device_put(plain, Format(Layout((1, 0)), plain.sharding))]
    scale = cx.jit(lambda x: gain[...] * x + order[0] * 0)
    for x in (forms[i] for i in order * 2):
        assert scale(x).tolist() == plain.tolist()
        for cell in cx.State(x), cx.State(plain):
            cell[...] = x
            assert cx.jit(lambda c: c[...] + 0)(cell).tolist() == plain.tolist()
        assert cx.jit(lambda c: c[...] + 0)(cx.State(x)).tolist() == plain.tolist()
