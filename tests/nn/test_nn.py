import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, bytes_of, normal

import cellax as cx

X = np.asarray(normal(2, 5, 3), np.float64) * 3 + 1


def randomised(layer):
    for seed, param in enumerate(cx.cells(layer, cx.Param).values()):
        param[...] = normal(*param.shape, seed=seed)
    return layer, *map(np.asarray, cx.cells(layer, cx.Param).values())


def test_names_and_layouts_are_pytorchs():
    rng = cx.Rng(0)
    layers = [
        cx.nn.Linear(3, 2, rng=rng),
        cx.nn.Embed(7, 3, rng=rng),
        cx.nn.LayerNorm(3),
        cx.nn.RMSNorm(3),
        cx.nn.BatchNorm(3),
    ]
    assert [{p: c.shape for p, c in cx.cells(layer).items()} for layer in layers] == [
        {"weight": (2, 3), "bias": (2,)},
        {"weight": (7, 3)},
        {"weight": (3,), "bias": (3,)},
        {"weight": (3,)},
        {
            "weight": (3,),
            "bias": (3,),
            "running_mean": (3,),
            "running_var": (3,),
            "num_batches_tracked": (),
        },
    ]


def test_linear():
    layer, weight, bias = randomised(cx.nn.Linear(3, 2, rng=cx.Rng(0)))
    assert_close((layer(X), layer(X[0, 0])), (X @ weight.T + bias, weight @ X[0, 0] + bias))
    assert cx.nn.Linear(3, 2, rng=cx.Rng(0), bias=False)(np.zeros(3)).tolist() == [0, 0]
    assert np.std(cx.nn.Linear(400, 100, rng=cx.Rng(0)).weight[...]) == pytest.approx(
        1200**-0.5, rel=0.02
    )
    lecun = cx.nn.Linear(400, 100, rng=cx.Rng(0), weight_init=jax.nn.initializers.lecun_normal())
    assert np.std(lecun.weight[...]) == pytest.approx(400**-0.5, rel=0.02)


def test_embed():
    layer, weight = randomised(cx.nn.Embed(7, 3, rng=cx.Rng(0)))
    assert_close(layer([[1, 6], [0, 1]]), weight[[[1, 6], [0, 1]]])
    assert np.isnan(layer([7, -1])).all()


def test_layer_and_rms_norm():
    layer, weight, bias = randomised(cx.nn.LayerNorm(3))
    assert_close(
        layer(X),
        (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5) * weight + bias,
    )
    layer, weight = randomised(cx.nn.RMSNorm(3, eps=0.1))
    assert_close(layer(X), X / np.sqrt((X**2).mean(-1, keepdims=True) + 0.1) * weight)
    assert not cx.cells(cx.nn.LayerNorm(3, affine=False))


def test_norms_do_not_overflow_in_float16():
    x = jnp.array([[300.0, -300.0], [-300.0, 300.0]], jnp.float16)
    for y in (cx.nn.LayerNorm(2)(x), cx.nn.RMSNorm(2)(x), cx.nn.BatchNorm(2)(x, train=True)):
        assert y.dtype == jnp.float16 and y.tolist() == [[1, -1], [-1, 1]]


def test_batch_norm():
    layer, weight, bias = randomised(cx.nn.BatchNorm(3))
    rows = X.reshape(-1, 3)
    assert_close(
        layer(X, train=True), (X - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5) * weight + bias
    )
    mean, variance, before = 0.1 * rows.mean(0), 0.9 + 0.1 * rows.var(0, ddof=1), bytes_of(layer)
    assert_close(layer(X, train=False), (X - mean) / np.sqrt(variance + 1e-5) * weight + bias)
    assert bytes_of(layer) == before and layer.num_batches_tracked[...] == 1


def test_dropout():
    layer, x = cx.nn.Dropout(0.25, rng=cx.Rng(0)), jnp.ones(10_000)
    a, b = layer(x, train=True), layer(x, train=True)
    assert np.unique(a) == pytest.approx([0, 4 / 3]) and a.mean() == pytest.approx(1, abs=0.03)
    assert (a != b).any()
    before = bytes_of(layer)
    assert (layer(x, train=False) == 1).all() and bytes_of(layer) == before
    assert not cx.grad(lambda x: cx.nn.Dropout(1, rng=cx.Rng(0))(x, train=True).sum())(x).any()


def test_a_sweep_of_dropout_rates():
    rates, x = (0.0, 0.25, 1.0), normal(64)
    stack = cx.Stack.of([cx.nn.Dropout(cx.State(rate), rng=cx.Rng(0)) for rate in rates])
    assert list(cx.cells(stack)) == ["rate", "rng"]

    def with_gradient(layer):
        y, pullback = cx.vjp(lambda x: layer(x, train=True), x)
        return y, *pullback(x)

    plain = [cx.nn.Dropout(rate, rng=cx.Rng(0)) for rate in rates]
    assert list(cx.cells(plain[1])) == ["rng"]
    expected = cx.jit(lambda: jnp.stack([layer(x, train=True) for layer in plain]))()
    assert_close(cx.jit(cx.vmap(with_gradient))(stack), (expected, expected))


def test_a_schedule_of_dropout_rates():
    layer, x = cx.nn.Dropout(cx.State(0.0), rng=cx.Rng(0)), jnp.ones(64, jnp.bfloat16)
    step = cx.jit(layer, static_argnames="train", max_traces=1)
    for rate, values in (0, {1}), (0.5, {0, 2}), (1, {0}), (-0.5, {1}), (1.5, {0}):
        layer.rate[...] = rate
        y = step(x, train=True)
        assert y.dtype == x.dtype and set(y.tolist()) == values


def test_misuse_is_explained():
    rng = cx.Rng(0)
    for call, message in [
        (lambda: cx.nn.Linear(3, 2, rng=jax.random.key(0)), r"cx\.Rng"),
        (lambda: cx.nn.Linear(0, 2, rng=rng), "in_features"),
        (lambda: cx.nn.Linear(4, 2, rng=rng)(X), r"4 features.*\(2, 5, 3\)"),
        (lambda: cx.nn.LayerNorm(1)(X), "1 features"),
        (lambda: cx.nn.Embed(3, 2, rng=rng)(X), "integer ids"),
        (lambda: cx.nn.BatchNorm(3)(X[0, 0], train=True), "two or more rows"),
        (lambda: cx.nn.BatchNorm(3, momentum=2), "momentum"),
        (lambda: cx.nn.Dropout(1.5, rng=rng), "rate"),
        (lambda: cx.nn.Dropout(cx.State(1.5), rng=rng), "rate.*between 0 and 1"),
        (lambda: cx.nn.Dropout(cx.Param(0.5), rng=rng), "rate.*a State that holds one"),
        (lambda: cx.nn.Dropout(cx.State([0.5]), rng=rng), "rate.*a State that holds one"),
        (lambda: cx.jit(cx.nn.Dropout(0.5, rng=rng))(X, train=True), "static_argnames"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_max_pool_keeps_nans_and_integers():
    assert np.isnan(cx.nn.max_pool(np.array([[1, np.nan], [np.nan, 1]]), (2,))).all()
    y = cx.nn.max_pool(np.int8([[-3], [-5]]), (2,), padding=1)
    assert y.dtype == jnp.int8 and y.tolist() == [[-3], [-5]]


def test_same_padding_of_a_transpose_is_the_transpose_of_same_padding():
    options = {"padding": "same", "bias": False, "rng": cx.Rng(0)}
    down, up = cx.nn.Conv(3, 3, (4,), **options), cx.nn.ConvTranspose(3, 3, (4,), **options)
    up.weight[...] = down.weight[...]
    x = normal(5, 3)
    assert_close((up(x),), jax.linear_transpose(cx.read(down), x)(x))


def test_each_wrong_argument_is_named():
    nn, rng = cx.nn, cx.Rng(0)

    def conv(kernel_size=(3,), layer=nn.Conv, **options):
        return layer(3, 3, kernel_size, rng=rng, **options)

    def attend(*args, **options):
        return nn.MultiheadAttention(3, 1, rng=rng)(*args, **options)

    for call, message in [
        (lambda: nn.Linear(3, 2, rng=rng, dtype=int), "dtype must be a float"),
        (lambda: nn.Linear(3, 2, rng=rng, weight_init="he"), "weight_init must be a function"),
        (lambda: nn.Linear(3, 2, rng=rng)(None), "x must be an array"),
        (lambda: nn.Dropout("half", rng=rng), "rate must be a number"),
        (lambda: nn.Dropout(0.5, rng=rng)(X, train=X), "train must be True or False"),
        (lambda: nn.LayerNorm(3, eps=None), "eps must be a number"),
        (lambda: nn.BatchNorm(3, axis_name=["i"]), "axis_name must be"),
        (lambda: nn.BatchNorm(3, axis_name="i")(X, train=True), "only inside a cx.vmap"),
        (lambda: nn.BatchNorm(3)(X, train=True, mask=np.ones(5)), r"mask.*\(2, 5\)"),
        (lambda: nn.GroupNorm(2, 3, rank=1), "groups must divide features"),
        (lambda: nn.GroupNorm(1, 3, rank=-1), "rank must be"),
        (lambda: nn.GroupNorm(1, 3, rank=3)(X), "3 spatial axes"),
        (lambda: conv(3), r"kernel_size.*\(3, 3\)"),
        (lambda: conv(stride=(1, 1)), "stride.*tuple of 1"),
        (lambda: conv(groups=2), "groups must divide in_features"),
        (lambda: conv(padding="CAUSAL"), "padding must be 'same'"),
        (lambda: conv(padding="same", stride=2), r"padding=\(1,\)"),
        (lambda: conv((6,))(X), r"at least \(6,\)"),
        (lambda: conv(layer=nn.ConvTranspose, output_padding=1), "output_padding must be below"),
        (lambda: conv(layer=nn.ConvTranspose, padding=4)(X), r"at least \(7,\)"),
        (lambda: nn.max_pool(X, 2), "window must be a tuple"),
        (lambda: nn.max_pool(X > 0, (2,)), "floats or integers"),
        (lambda: nn.avg_pool(X, (2,), padding=2), "at most half"),
        (lambda: nn.GRUCell(3, 3, rng=rng)(X, X[0]), r"state of shape \(2, 5, 3\)"),
        (lambda: nn.LSTMCell(3, 3, rng=rng)(X, X), r"pair \(h, c\)"),
        (lambda: nn.MultiheadAttention(3, 2, rng=rng), "heads must divide features"),
        (lambda: attend(X[0, 0]), "length, features"),
        (lambda: attend(X[0], X), "leading axes of context"),
        (lambda: attend(X, X[:, :2], causal=True), "of one length"),
        (lambda: attend(X, mask=np.zeros((5, 5))), "mask == 0"),
        (lambda: attend(X, mask=np.ones((2, 1, 5, 5), bool)), "no axis for the heads"),
    ]:
        with pytest.raises((TypeError, ValueError, NameError), match=message):
            jax.eval_shape(call)
