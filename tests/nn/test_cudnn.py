"""`implementation="cudnn"`, against the default. With no GPU, JAX's own kernel stands in."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, normal

import cellax as cx

HAS_GPU = jax.default_backend() == "gpu"
F, T, S = 32, 16, 24
KEYS = (np.arange(S) < np.array([[9], [S]]))[:, None, :]
BLIND_ROWS = np.random.default_rng(0).random((2, T, T)) < np.arange(T)[:, None] % 4 / 3
DISTANCES = -np.abs(np.arange(T)[:, None] - np.arange(T)) * np.array([0.5, 0.1])[:, None, None]
FIRST_KEY_HIDDEN = np.where((np.arange(T) == 0) & (DISTANCES < -0.2), -np.inf, DISTANCES)
FIRST_KEY_HIDDEN[0, 0, 0] = -np.inf  # With causal, that row of one head sees nothing.

# The shapes of x and context, and the call's options.
CASES = {
    "plain": ([(2, T, F)], {}),
    "causal": ([(2, T, F)], {"causal": True}),
    "no-batch": ([(T, F)], {"causal": True}),
    "padded-keys": ([(2, T, F), (2, S, F)], {"mask": KEYS}),
    "blind-rows": ([(2, T, F)], {"mask": BLIND_ROWS, "causal": True}),
    "one-mask": ([(2, T, F), (2, S, F)], {"mask": np.tri(T, S, S - T, dtype=bool)}),
    "bias": ([(2, T, F)], {"bias": FIRST_KEY_HIDDEN, "causal": True}),
    "bias-and-mask": ([(2, T, F)], {"bias": DISTANCES[0], "mask": BLIND_ROWS}),
    "shared-context": ([(2, 2, T, F), (S, F)], {"mask": KEYS}),
}


def attention(implementation=None, heads=2):
    layer = cx.nn.MultiheadAttention(F, heads, rng=cx.Rng(0), implementation=implementation)
    layer.in_proj_bias[...], layer.out_proj.bias[...] = normal(3 * F) / 4, normal(F)
    return layer


def results_of(name, implementation, dtype, sharded=False):
    (shapes, options), layer = CASES[name], attention(implementation)
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    if sharded:
        cx.shard(layer, lambda *_: P("data"))
        inputs = [jax.device_put(x, P("data") if x.ndim > 2 else P()) for x in inputs]

    def step(inputs):
        points = {str(i): cx.Param(x) for i, x in enumerate(inputs)}

        def loss():
            narrow = [point[...].astype(dtype) for point in points.values()]
            y = cx.view(layer, dtype=dtype)(*narrow, **options).astype(jnp.float32)
            return jnp.sin(y).sum(), y

        grads, y = cx.grad(loss, wrt=cx.cells(layer, cx.Param) | points, has_aux=True)()
        return {"y": y, **grads}

    return cx.jit(step)(inputs)


def assert_alike(actual, expected):
    for path, wanted in expected.items():
        error = np.abs(np.asarray(actual[path]) - wanted).max() / np.abs(wanted).max()
        assert error < 0.03, path


def check(name, dtype, sharded):
    expected = jax.device_get(results_of(name, None, "float32"))
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("data",))
    with jax.set_mesh(mesh) if sharded else contextlib.nullcontext():
        assert_alike(results_of(name, "cudnn", dtype, sharded), expected)


def check_decoding():
    """One query at a time, on a cache whose later rows are masked."""
    x, cache = normal(2, T, F), cx.State(jnp.zeros((2, T, F), "bfloat16"))
    fused = cx.view(attention("cudnn"), dtype="bfloat16")

    def step(_, i):
        cache[:, i] = x[:, i]
        return None, fused(cache[:, i][:, None], cache[...], mask=jnp.arange(T) <= i)[:, 0]

    y = cx.jit(lambda: cx.scan(step, None, jnp.arange(T))[1])()
    assert_alike({"y": y.swapaxes(0, 1).astype("float32")}, {"y": attention()(x, causal=True)})


@pytest.mark.skipif(not HAS_GPU, reason="cuDNN needs a GPU")
class TestOnAGpu:
    @pytest.mark.parametrize("sharded", [False, True])
    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    @pytest.mark.parametrize("name", CASES)
    def test_values_and_gradients(self, name, dtype, sharded):
        check(name, dtype, sharded)

    def test_decoding_with_a_cache(self):
        check_decoding()

    def test_the_fused_kernel_runs(self):
        layer, x = cx.view(attention("cudnn"), dtype="bfloat16"), jnp.ones((2, T, F), "bfloat16")
        assert "__cudnn$fmha" in cx.jit(layer).lower(x).compile().as_text()


@pytest.fixture
def calls(monkeypatch):
    """Runs JAX's own attention in place of cuDNN's, on operands that cuDNN would take."""
    made, real = [], jax.nn.dot_product_attention

    def stand_in(query, key, value, bias, mask, *, is_causal, implementation):
        assert implementation == "cudnn" and query.ndim == 4 and len(key) == len(query)
        last = 1 if bias is None else query.shape[2], query.shape[1], key.shape[1]
        assert mask is None or mask.shape in [(1, *last), (len(query), *last)]
        assert bias is None or (bias.shape, bias.dtype) == (mask.shape, query.dtype)
        made.append((mask is not None, is_causal))
        return real(query, key, value, bias, mask, is_causal=is_causal)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    cx.nn._cudnn.fused_attention.clear_cache()
    yield made
    cx.nn._cudnn.fused_attention.clear_cache()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_what_is_handed_to_the_kernel(name, sharded, calls):
    check(name, "bfloat16", sharded)
    options = CASES[name][1]
    assert set(calls) == {("mask" in options or "bias" in options, "causal" in options)}


def test_a_bias_has_a_gradient_only_if_the_whole_batch_shares_it(calls):
    x = normal(2, T, F)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def gradient(implementation, stops, mask=None):
        layer = cx.view(attention(implementation), dtype="bfloat16")
        use = jax.lax.stop_gradient if stops else jnp.asarray

        def loss(b):
            return jnp.sin(layer(x.astype("bfloat16"), bias=use(b), mask=mask)).sum()

        return {"bias": jax.grad(lambda b: loss(b).astype(float))(DISTANCES)}

    assert_alike(gradient("cudnn", False), gradient(None, False))
    with pytest.raises(TypeError, match="same for the whole batch"):
        gradient("cudnn", False, BLIND_ROWS)
    assert not gradient("cudnn", True, BLIND_ROWS)["bias"].any()


@pytest.mark.long
def test_decoding_with_a_cache(calls):
    check_decoding()
    assert set(calls) == {(True, False)}


def test_xla_is_the_default_and_a_pickle_keeps_the_choice():
    x = normal(T, F)
    assert_close(attention("xla")(x), attention()(x), 0)
    with pytest.raises(TypeError, match=r"cudnn.*queries are float32.*cx\.view"):
        pickle.loads(pickle.dumps(attention("cudnn")))(x)


def test_wrong_options_are_explained():
    for wrong in "flash", True, ["cudnn"]:
        with pytest.raises(ValueError, match="implementation must be None, 'xla' or 'cudnn'"):
            attention(wrong)
    with pytest.raises(ValueError, match="multiple of 8, but it is 4"):
        attention("cudnn", heads=8)


@pytest.mark.skipif(HAS_GPU, reason="cuDNN is there")
def test_without_a_gpu_the_error_names_the_option():
    layer = cx.view(attention("cudnn"), dtype="bfloat16")
    with pytest.raises(RuntimeError, match="implementation='cudnn', which needs an NVIDIA GPU"):
        layer(jnp.ones((T, F), "bfloat16"))
