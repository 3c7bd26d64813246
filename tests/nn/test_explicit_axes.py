"""Every layer on the default axes of `jax.make_mesh`, against the same layer on one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from layer_cases import Case
from support import assert_close, normal, state_of

import cellax as cx

TRAIN = {"train": True}
IDS = np.arange(24).reshape(4, 6) % 7
ROWS = IDS % 3 > 0
PAIRS = np.arange(4 * 6 * 6).reshape(4, 6, 6) % 5 > 0
IMAGES, TOKENS = (4, 6, 6, 4), (4, 6, 4)

# An input or an array in `call` is sharded if its first axis has length 4.
CASES = {
    "linear": Case("Linear", (4, 8), [TOKENS]),
    "embed": Case("Embed", (8, 4), [], call={"ids": IDS}),
    "dropout": Case("Dropout", (0.5,), [TOKENS], call=TRAIN),
    "layer-norm": Case("LayerNorm", (4,), [TOKENS]),
    "rms-norm": Case("RMSNorm", (4,), [TOKENS]),
    "group-norm": Case("GroupNorm", (2, 4), [IMAGES], {"rank": 2}),
    "batch-norm": Case("BatchNorm", (4,), [IMAGES], call=TRAIN),
    "batch-norm-masked": Case("BatchNorm", (4,), [TOKENS], call=TRAIN | {"mask": ROWS}),
    "batch-norm-one-mask": Case("BatchNorm", (4,), [TOKENS], call=TRAIN | {"mask": ROWS[:1]}),
    "batch-norm-evaluated": Case("BatchNorm", (4,), [TOKENS], call={"train": False}),
    "conv": Case("Conv", (4, 8, (3, 3)), [IMAGES], {"stride": 2, "padding": 1}),
    "conv-groups": Case("Conv", (4, 8, (3,)), [IMAGES], {"groups": 2}),
    "transpose": Case("ConvTranspose", (4, 8, (3, 3)), [IMAGES], {"stride": 2}),
    "transpose-groups": Case("ConvTranspose", (4, 8, (3,)), [IMAGES], {"groups": 2}),
    "max": Case("max_pool", ((3, 3),), [IMAGES], {"stride": 2, "padding": 1}),
    "max-wide": Case("max_pool", ((6, 5),), [IMAGES], {"stride": 2, "padding": 2}),
    "avg": Case("avg_pool", ((2, 2),), [IMAGES], {"padding": 1}),
    "gru": Case("GRUCell", (4, 8), [(4, 4), (4, 8)]),
    "gru-first": Case("GRUCell", (4, 8), [(4, 4)]),
    "lstm": Case("LSTMCell", (4, 8), [(4, 4), (4, 8), (4, 8)]),
    "lstm-first": Case("LSTMCell", (4, 8), [(4, 4)]),
    "attention": Case("MultiheadAttention", (4, 2), [TOKENS], call={"causal": True}),
    "attention-masked": Case("MultiheadAttention", (4, 2), [TOKENS] * 2, call={"mask": PAIRS}),
    "attention-shared": Case("MultiheadAttention", (4, 2), [TOKENS, (5, 4)]),
    "attention-bias": Case(
        "MultiheadAttention",
        (4, 2),
        [TOKENS],
        call={"bias": np.where(PAIRS, 0.5, -np.inf)[:, None]},
    ),
    "parametrized": Case("Linear", (4, 8), [TOKENS], weight=("Parametrized", None, None)),
    "weight-norm": Case("Conv", (4, 8, (2,)), [TOKENS], weight=("WeightNorm", 0, None)),
    "spectral": Case("Linear", (4, 8), [TOKENS], weight=("SpectralNorm", 0, True)),
    "spectral-conv": Case("Conv", (4, 8, (2,)), [TOKENS], weight=("SpectralNorm", 1, True)),
}


def along(axis):
    def rule(path, cell):
        if cell.ndim == 0 or axis is None or cell.shape[min(axis, cell.ndim - 1)] == 1:
            return P()
        return P(*[None] * min(axis, cell.ndim - 1), "data")

    return rule


def mesh_of(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes))


def results_of(case, layer, place):
    """The outputs, the gradients of weights and inputs, and the state afterwards."""
    inputs = [place(normal(*shape, seed=seed)) for seed, shape in enumerate(case.shapes)]
    arrays = {name: place(x) for name, x in case.call.items() if np.ndim(x)}
    params = cx.cells(layer, cx.Param)

    def step(inputs, arrays):
        points = {str(i): cx.Param(x) for i, x in enumerate(inputs)}
        call = Case(case.layer, (), [], call=case.call | arrays)

        def loss():
            outputs = call.run(layer, [point[...] for point in points.values()])
            return sum(jnp.sin(y).sum() for y in outputs), outputs

        grads, outputs = cx.grad(loss, wrt=params | points, has_aux=True)()
        return outputs, dict(grads)

    return *cx.jit(step)(inputs, arrays), state_of(layer)


def spec_of(x):
    return tuple(jax.typeof(x).sharding.spec)


def check(name, axis):
    case = CASES[name]
    expected = results_of(case, case.build(), jnp.asarray)
    with jax.set_mesh(mesh_of(data=2)):
        layer = case.build()
        if cx.cells(layer):
            cx.shard(layer, along(axis))
        before = state_of(layer)
        outputs, grads, state = results_of(
            case, layer, lambda x: jax.device_put(x, P("data") if len(x) == 4 else P())
        )
    assert_close((outputs, grads, state), expected, 1e-4)
    assert all(spec_of(y) == ("data", *[None] * (y.ndim - 1)) for y in outputs)
    for path, old in before.items():
        assert spec_of(state[path]) == spec_of(grads.get(path, old)) == spec_of(old), path


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_weights_that_are_sharded_like_the_batch(name):
    check(name, 0)


@pytest.mark.long
@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("name", CASES)
def test_weights_that_are_whole_or_sharded_along_their_second_axis(name, axis):
    check(name, axis)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", CASES)
def test_eager_calls_with_no_current_mesh(name):
    case, mesh = CASES[name], mesh_of(data=2)
    layer, inputs = case.build(), [normal(*shape) for shape in case.shapes]
    expected = case.run(case.build(), inputs)
    if cx.cells(layer):
        cx.shard(layer, lambda *args: jax.NamedSharding(mesh, along(0)(*args)))

    def place(x):
        spec = P("data") if np.ndim(x) and len(x) == 4 else P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec)) if np.ndim(x) else x

    placed = Case(case.layer, (), [], call=jax.tree.map(place, case.call))
    assert_close(placed.run(layer, list(map(place, inputs))), expected, 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["linear", "conv-groups", "gru-first", "attention", "avg"])
def test_a_batch_that_is_the_second_axis(name):
    case = CASES[name]
    x, layer = normal(3, *case.shapes[0]), case.build()
    expected = case.run(layer, [x])
    with jax.set_mesh(mesh_of(data=2)):
        if cx.cells(layer):
            cx.shard(layer, along(0))
        (y,) = cx.jit(lambda x: case.run(layer, [x]))(jax.device_put(x, P(None, "data")))
    assert_close((y,), expected, 1e-4)
    assert spec_of(y)[:2] == (None, "data")


def test_a_first_state_need_not_be_sharded():
    gru, x, h = CASES["gru"].build(), normal(4, 4), normal(4, 8)
    expected = gru(x, h)
    with jax.set_mesh(mesh_of(data=2)):
        cx.shard(gru, along(0))
        assert_close(cx.jit(gru)(jax.device_put(x, P("data")), np.asarray(h)), expected)


def test_tensor_parallel_layers_keep_their_axis_and_take_out_sharding():
    def run(context):
        with context:
            rng = cx.Rng(0)
            net = [cx.nn.Embed(8, 4, rng=rng), *(cx.nn.Linear(4, 4, rng=rng) for _ in range(2))]
            ids, whole = IDS, None
            if not jax.sharding.get_abstract_mesh().empty:
                specs = {"0.weight": P("model"), "1.weight": P("model", "data")}
                specs["2.weight"] = P(None, "model")
                cx.shard(net, lambda path, _: specs.get(path, P("model")))
                ids, whole = jax.device_put(IDS, P("data")), P("data")

            def loss(ids):
                hidden = net[1](net[0](ids))
                y = net[2](hidden, out_sharding=whole)
                return jnp.sin(y).sum(), (hidden, y)

            return cx.jit(cx.grad(loss, wrt=net, has_aux=True))(ids)

    grads, (hidden, y) = actual = run(jax.set_mesh(mesh_of(data=2, model=2)))
    assert_close(actual, run(contextlib.nullcontext()), 1e-4)
    assert (spec_of(hidden), spec_of(y)) == (("data", None, "model"), ("data", None, None))
    assert spec_of(grads["1.weight"]) == ("model", "data")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("table", [P(), P("data"), P(None, "data")])
def test_embed_takes_out_sharding_and_whole_ids(table):
    embed, mesh = CASES["embed"].build(), mesh_of(data=2)
    expected = np.asarray(embed.weight)[IDS]
    with jax.set_mesh(mesh):
        cx.shard(embed, lambda *_: table)
        rows = embed(IDS, out_sharding=jax.NamedSharding(mesh, P(None, "data")))
        assert_close((rows, embed(IDS)), (expected, expected))
        assert np.isnan(np.asarray(embed(jax.device_put(np.array([8, -1]), P("data"))))).all()
    assert spec_of(rows) == (None, "data", None)


def test_a_fully_sharded_stack_trains_through_a_view():
    def trained(place, shard):
        rng = cx.Rng(0)
        net = [cx.nn.Embed(8, 4, rng=rng), cx.LayerScan(lambda: cx.nn.Linear(4, 4, rng=rng), 3)]
        shard(net)
        opt, narrow = cx.Optimizer(net, optax.sgd(0.1)), cx.view(net, dtype=jnp.bfloat16)

        def loss(ids):
            return narrow[1](narrow[0](ids)).astype(jnp.float32).mean()

        return cx.jit(lambda ids: opt.minimize(loss, ids, microbatch=2))(place(IDS)), state_of(net)

    expected = trained(jnp.asarray, lambda _: None)
    with jax.set_mesh(mesh_of(data=2)):
        actual = trained(lambda x: jax.device_put(x, P("data")), lambda t: cx.shard(t, along(1)))
    assert_close(actual, expected, 2e-3)


def test_a_wrong_out_sharding_is_named():
    for name, x in ("linear", normal(4)), ("embed", IDS):
        with pytest.raises(TypeError, match="out_sharding must be a PartitionSpec"):
            CASES[name].build()(x, out_sharding="data")
