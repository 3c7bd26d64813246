"""Modes, settings, computed weights and initializers, as they meet the rest of the library."""

import copy
import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from layer_cases import CASES
from support import JAX_DIFFERENTIATES_ITS_CHECKPOINT, Bag, assert_close, bytes_of, normal

import cellax as cx
from cellax import nn

X = normal(6, 4)


class Block(cx.Module):
    def __init__(self, rng):
        self.dense, self.norm = nn.Linear(4, 4, rng=rng), nn.BatchNorm(4)
        self.drop = nn.Dropout(0.5, rng=rng)

    def __call__(self, x, train=None):
        return self.drop(self.norm(self.dense(x), train=train), train=train)


def blocks():
    rng = cx.Rng(0)
    return cx.LayerScan(lambda: Block(rng), 2)


class TestTraining:
    @pytest.mark.parametrize("training", [True, False])
    def test_a_view_does_what_the_keyword_does(self, training):
        model, twin = blocks(), blocks()
        call = cx.jit(lambda model, **options: model(X, **options), static_argnames="train")
        assert_close(call(cx.view(model, training=training)), call(twin, train=training), 0)
        assert bytes_of(model) == bytes_of(twin)
        assert (bytes_of(model) != bytes_of(blocks())) == training
        assert model[0].drop.training is None

    def test_the_call_wins_and_then_the_outermost_view(self):
        drop = nn.Dropout(1.0, rng=cx.Rng(0))
        on = cx.view(drop, training=True)
        assert on is cx.view(drop, training=True) and not on(X).any()
        assert on(X, train=False).all() and cx.view(on, training=False)(X).all()
        assert cx.view(on, dtype="bfloat16").training is True
        assert cx.view(Bag(inner=on), training=False).inner.training is False

    @pytest.mark.parametrize("layer", [nn.BatchNorm(4), nn.Dropout(0.0, rng=cx.Rng(0))])
    def test_with_neither_it_raises(self, layer):
        with pytest.raises(TypeError, match=f"{type(layer).__name__} does not know"):
            layer(X)

    def test_slow_copies_snapshots_and_pickles(self):
        model = Block(cx.Rng(0))
        expected, on = model(X, False), cx.view(model, training=True)
        off = cx.view(on, training=False)
        for twin in (
            cx.view(cx.SlowModel(on), training=False),
            cx.SlowModel(off),
            cx.read(off),
            cx.view(cx.read(on), training=False),
            pickle.loads(pickle.dumps(off)),
        ):
            assert_close(twin(X), expected, 0)

    def test_write_and_files_ignore_it(self, tmp_path):
        model, other = Block(cx.Rng(0)), Block(cx.Rng(1))
        cx.write(model, cx.read(cx.view(other, training=True)))
        assert bytes_of(model) == bytes_of(other) and model.drop.training is None
        cx.save(tmp_path / "f", cx.view(Block(cx.Rng(2)), training=False))
        assert cx.load(tmp_path / "f", model) == ([], [])
        assert bytes_of(model) == bytes_of(Block(cx.Rng(2)))

    def test_only_a_class_with_the_attribute_gets_it(self):
        class Own(cx.Module):
            training = True

        own, other = cx.view([Own(), nn.LayerNorm(2)], training=False)
        assert own.training is False and not hasattr(other, "training")

    def test_a_traced_mode_raises(self):
        with pytest.raises(TypeError, match="training must be a Python bool"):
            cx.jit(lambda flag: cx.view(blocks(), training=flag)(X))(True)


class TestSettings:
    @pytest.mark.parametrize("name", [n for n, c in CASES.items() if c.layer[0].isupper()])
    def test_what_a_layer_shows_builds_the_same_layer(self, name):
        case = dataclasses.replace(CASES[name], weight=())
        layer = cx.lazy(lambda: [case.build(), cx.Cell(0)])[0]
        names = inspect.signature(type(layer)).parameters.keys()
        names -= {"rng", "bias", "affine", "dtype", "weight_init", "bias_init", "implementation"}
        options = case.options | {name: getattr(layer, name) for name in names}
        again = dataclasses.replace(case, args=(), options=options)
        twin = cx.lazy(lambda: [again.build(), cx.Cell(0)])[0]
        assert repr(vars(twin)) == repr(vars(layer))

    def test_numbers_are_shown_for_each_axis(self):
        conv = nn.Conv(2, 4, (3, 2), stride=2, padding=1, rng=cx.Rng(0))
        assert (conv.stride, conv.padding, conv.kernel_size) == ((2, 2), (1, 1), (3, 2))
        assert nn.Conv(2, 4, (2,), padding="SAME", rng=cx.Rng(0)).padding == ((0, 1),)

    def test_a_subclass_may_use_the_names_for_its_own_values(self):
        class Own(nn.BatchNorm):
            def __init__(self, decay):
                self.features = "all"
                super().__init__(4, momentum=1 - decay, eps=0.5)
                self.momentum, self.eps = decay, 0.5

        own, plain = Own(0.75), nn.BatchNorm(4, momentum=0.25, eps=2.0)
        own = cx.replace(own, "eps", lambda eps: 4 * eps)  # This one is the layer's, too.
        assert_close(own(X, train=True), plain(X, train=True), 0)
        assert bytes_of(own) == bytes_of(plain)
        assert (own.features, own.momentum, own.eps) == ("all", 0.75, 2.0)

    def test_a_field_of_a_dataclass_gets_no_default_from_it(self):
        fields = [("features", int), ("eps", float)]
        assert dataclasses.make_dataclass("Own", fields, bases=(nn.RMSNorm,))(1, 2).features == 1

    @pytest.mark.parametrize(
        ("name", "value"), [("eps", 0.5), ("momentum", 1.0), ("axis_name", "batch")]
    )
    def test_replace_gives_the_layer_that_the_constructor_gives(self, name, value):
        old, built = nn.BatchNorm(4), nn.BatchNorm(4, **{name: value})
        new = cx.replace(old, name, lambda _: value)

        def run(norm):
            return cx.vmap(lambda x: norm(x, train=True), axis_name="batch")

        assert_close(run(new)(X.reshape(2, 3, 4)), run(built)(X.reshape(2, 3, 4)), 0)
        assert bytes_of(old) == bytes_of(built)
        assert getattr(new, name) == value != getattr(old, name)

    @pytest.mark.parametrize(
        ("path", "value"),
        [("drop.rate", 2), ("**.eps", -1), ("*.norm.momentum", "a"), ("norm.axis_name", [])],
    )
    def test_replace_has_the_checks_of_the_constructor(self, path, value):
        with pytest.raises((TypeError, ValueError), match=f"{path.split('.')[-1]} must be"):
            cx.replace(blocks(), path, lambda _: value)

    def test_a_rate_becomes_a_state_and_a_number_again(self):
        swept = cx.replace(blocks(), "**.rate", cx.State)
        cx.cells(swept)["drop.rate"][...] = jnp.array([0.0, 1.0])
        assert swept[0](X, True).all() and not swept[1](X, True).any()
        assert cx.replace(swept, "drop.rate", lambda _: 0)(X, True).all()

    def test_a_view_that_keeps_the_old_setting_warns(self):
        model = Block(cx.Rng(0))
        tree = Bag(model=model, frozen=cx.view(model, training=False))
        with pytest.warns(cx.CellWarning, match="at 'frozen.norm.eps'"):
            cx.replace(tree, "model.norm.eps", lambda _: 1.0)
        assert cx.replace(tree, "**.eps", lambda _: 1.0).frozen.norm.eps == 1


def spectral(count=None):
    rng = cx.Rng(0)

    def make():
        return nn.Linear(4, 4, rng=rng)

    model = cx.LayerScan(make, count) if count else make()
    model = cx.replace(model, "weight", lambda w: nn.SpectralNorm(w, rng=rng))
    cell = cx.cells(model)["weight.weight"]
    cell[...] = normal(*cell.shape, seed=3)  # So that u and v are far from settled.
    return cx.view(model, training=True)


def iterated(values, times):
    weight, v = (np.asarray(values[f"weight.{n}"], float) for n in ("weight", "v"))
    for _ in range(times):
        u = weight @ v / np.linalg.norm(weight @ v)
        v = u @ weight / np.linalg.norm(u @ weight)
    return u, v


class TestComputedWeights:
    @pytest.mark.parametrize(
        ("transform", "times"),
        [
            (lambda f: f, 1),
            (cx.vmap, 1),
            (lambda f: cx.smap(f, batch_size=4), 1),
            pytest.param(
                lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum()),
                1,
                marks=pytest.mark.skipif(
                    not JAX_DIFFERENTIATES_ITS_CHECKPOINT, reason="JAX refuses"
                ),
            ),
            (lambda f: lambda x: cx.grad(lambda: cx.checkpoint(f)(x).sum(), wrt=f)(), 1),
            (lambda f: lambda x: cx.scan(lambda _, row: (None, f(row)), None, x), len(X)),
        ],
    )
    def test_each_read_is_one_power_iteration(self, transform, times):
        layer = spectral()
        expected = iterated(cx.read(cx.cells(layer)), times)
        cx.jit(transform(layer))(X)
        assert_close((layer.weight.u[...], layer.weight.v[...]), expected)

    def test_the_first_estimate_is_close_and_evaluation_leaves_it(self):
        weight = nn.SpectralNorm(cx.Param(normal(5, 3)), rng=cx.Rng(0))
        before, value = bytes_of(weight), cx.view(weight, training=False)[...]
        assert np.linalg.norm(value, 2) == pytest.approx(1, abs=1e-3)
        assert bytes_of(weight) == before

    def test_a_snapshot_gives_the_next_value_and_writes_nothing(self):
        layer = spectral()
        before, ahead = bytes_of(layer), cx.read(layer)(X)
        assert bytes_of(layer) == before
        assert_close(ahead, layer(X), 0)

    def test_a_stack_is_its_list(self):
        stack = spectral(2)
        first, second = members = stack.unstack()
        assert_close(cx.jit(stack)(X), second(first(X)))
        assert_close(cx.read(cx.cells(stack)), cx.read(cx.cells(cx.Stack.of(members))))

    def test_a_refused_step_leaves_the_vectors(self):
        layer = spectral()
        opt, before = cx.Optimizer(layer, optax.sgd(0.1)), bytes_of(layer)
        step = cx.jit(cx.atomic(lambda x: opt.minimize(lambda: layer(x).sum())))
        assert not step(X * np.nan)[1].ok and bytes_of(layer) == before
        assert step(X)[1].ok and bytes_of(layer) != before

    def test_a_narrow_view_computes_from_all_the_digits(self):
        layer = spectral()
        wide = copy.deepcopy(layer).weight[...]
        assert_close(cx.view(layer, dtype="bfloat16").weight[...], wide.astype("bfloat16"), 0)
        assert layer.weight.u.dtype == jnp.float32

    @pytest.mark.parametrize("axis", [0, -1])
    def test_weight_norm_starts_as_the_same_layer_and_survives_a_file(self, axis, tmp_path):
        layers = [nn.Conv(4, 2, (3,), rng=cx.Rng(seed)) for seed in (0, 1)]
        first, second = cx.replace(layers, "*.weight", lambda w: nn.WeightNorm(w, axis=axis))
        assert_close(first(X), layers[0](X))
        cx.save(tmp_path / "f", first)
        cx.load(tmp_path / "f", second)
        assert_close(pickle.loads(pickle.dumps(second))(X), first(X), 0)

    def test_parametrized_has_the_shape_of_its_result_and_the_dtype_of_its_first_part(self):
        left, right = cx.Param(normal(3, 2).astype("bfloat16")), cx.Param(normal(2, 4))
        embed = nn.Embed(3, 4, rng=cx.Rng(0))
        embed = cx.replace(embed, "weight", lambda _: nn.Parametrized(jnp.matmul, left, right))
        assert cx.cells(embed) == {"weight.parts.0": left, "weight.parts.1": right}
        assert (embed.count, embed.features, embed.weight.dtype) == (3, 4, jnp.bfloat16)
        assert_close(embed(jnp.arange(3)), (left[...] @ right[...]).astype("bfloat16"), 0)

    @pytest.mark.parametrize(
        ("mistake", "words"),
        [
            (lambda w: nn.Parametrized(w, jnp.tril), "fn must be"),
            (lambda w: nn.Parametrized(jnp.tril), "one or more parts"),
            (lambda w: nn.Parametrized(jnp.add, w, "a"), r"parts\[1\] must be"),
            (lambda w: nn.Parametrized(lambda x: (x, x), w)[...], "one JAX array"),
            (lambda w: nn.WeightNorm(w, axis=2), "axis must be an axis"),
            (lambda w: nn.WeightNorm(nn.LayerNorm(2)), "weight must be a cell"),
            (lambda w: nn.SpectralNorm(cx.Param(X[0]), rng=cx.Rng(0)), "2 or more axes"),
            (lambda w: list(nn.WeightNorm(w)), "not iterable"),
        ],
    )
    def test_mistakes(self, mistake, words):
        with pytest.raises((TypeError, ValueError), match=words):
            mistake(cx.Param(X))


@pytest.mark.parametrize("make", [nn.Conv, nn.ConvTranspose])
def test_an_initializer_sees_the_kernel_as_jax_lays_it_out(make):
    kernel, x = normal(3, 2, 2, 6), normal(1, 5, 4, 4)

    def initializer(key, shape, dtype):
        assert shape == kernel.shape
        return kernel

    options = {"weight_init": initializer, "bias_init": jax.nn.initializers.ones, "groups": 2}
    padding = "VALID" if make is nn.Conv else [(2, 2), (1, 1)]
    layouts = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    expected = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, **layouts) + 1
    assert_close(make(4, 6, (3, 2), rng=cx.Rng(0), **options)(x), expected)


@pytest.mark.parametrize("padding", [((1, 2),), ((1, 2, 3), 0), ((1, -1), 0)])
def test_wrong_pairs_of_padding(padding):
    with pytest.raises(ValueError, match=r"pairs \(before, after\)"):
        nn.Conv(1, 1, (3, 3), padding=padding, rng=cx.Rng(0))


def test_the_gradient_of_a_bias_is_finite_beside_minus_infinity():
    layer = nn.MultiheadAttention(4, 2, rng=cx.Rng(0))
    seen, bias = np.tri(6, k=-1, dtype=bool), normal(2, 6, 6)
    gradient = jax.jit(jax.grad(lambda bias, mask: jnp.sin(layer(X, bias=bias, mask=mask)).sum()))
    by_mask = gradient(bias, seen)
    assert_close(gradient(jnp.where(seen, bias, -jnp.inf), None), by_mask)
    assert by_mask.any()
    for wrong in seen, normal(3, 6, 6):
        with pytest.raises(ValueError, match=r"\(\.\.\., heads, T, S\) = \(2, 6, 6\)"):
            layer(X, bias=wrong)


def test_layer_scan_of_takes_the_options_of_the_constructor():
    def make(rng):
        return lambda: nn.Linear(4, 4, rng=rng)

    built = cx.LayerScan(make(cx.Rng(0)), 4, remat=2, unroll=2)
    programs = [
        cx.jit(cx.grad(lambda layers=layers: layers(X).sum(), wrt=layers)).lower().as_text()
        for options in ({"remat": 2, "unroll": 2}, {})
        for layers in [cx.LayerScan.of(built.unstack(), **options)]
    ]
    expected = cx.jit(cx.grad(lambda: built(X).sum(), wrt=built)).lower().as_text()
    assert programs[0] == expected != programs[1]
    with pytest.raises(ValueError, match="remat"):
        cx.LayerScan.of(built.unstack(), remat=-1)
