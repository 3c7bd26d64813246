"""`jit(memory=)`. `tests/budgets/test_steps.py` has whole training steps, drawn at random."""

import copy
import re

import equinox as eqx
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, compiles, normal

import cellax as cx
from cellax.runtime import lowering

X, AMPLE = normal(256, 4), "1GiB"
WEIGHTS = [(normal(4, 64, seed=i) / 2, normal(64, 4, seed=9 + i) / 8) for i in range(4)]


def layer(x, weights):
    return x + jnp.sin(x @ weights[0]) @ weights[1]


def loss(weights, x=X, layer=layer):
    for each in weights:
        x = layer(x, each)
    return jnp.mean(x**2)


def need(fn, *args):
    step = cx.jit(fn, memory=AMPLE)
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def tight(fn, *args, share=0.7, **options):
    """`fn` in a share of what it needs with nothing recomputed."""
    budget = int(share * need(fn, *args))
    step = cx.jit(fn, memory=budget, **options)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes <= budget
    return step


def test_an_ample_budget_changes_nothing():
    gradient = cx.grad(lambda weights: cx.jit(loss)(weights) * 1.25)
    with compiles() as seen:
        step = cx.jit(gradient, memory=AMPLE)
        step(WEIGHTS)
    assert len(seen) == 1
    assert step.lower(WEIGHTS).as_text() == cx.jit(gradient).lower(WEIGHTS).as_text()
    assert "recomputes nothing" in cx.inspect(step, WEIGHTS).plan
    assert cx.inspect(cx.jit(gradient), WEIGHTS).plan is None


def test_it_chooses_once_for_each_signature_and_says_what():
    gradient = cx.grad(lambda weights, x: loss(weights, x) * 1.5)
    with compiles() as seen:
        step = tight(gradient, WEIGHTS, X, max_traces=1)
        actual = step(WEIGHTS, X)
    assert 1 < len(seen) <= 5
    with compiles() as seen:
        step(WEIGHTS, np.asarray(X))
        seen_inside = cx.inspect(step, WEIGHTS, X)
    assert not seen
    assert_close(actual, jax.jit(jax.grad(lambda weights: loss(weights) * 1.5))(WEIGHTS))
    analysis = step.lower(WEIGHTS, X).compile().memory_analysis()
    assert seen_inside.temp_bytes == analysis.temp_size_in_bytes
    assert re.search(r"× the FLOPs.*\nA gradient: \d checkpoint", seen_inside.plan)
    assert str(seen_inside).startswith("# The step needs")
    with pytest.raises(RuntimeError, match="max_traces=1"):
        step(WEIGHTS, X[:8])


def test_a_refusal_names_a_least_budget_that_holds():
    calls = cx.State(0)

    def gradient(weights):
        calls.addupdate(1)
        return cx.grad(loss)(weights)

    with pytest.raises(
        ValueError, match=r"gradient does not fit in memory=10 .*microbatch="
    ) as info:
        cx.jit(gradient, memory=10)(WEIGHTS)
    assert calls[...] == 0
    least = int(re.search(r"would is memory=(\d+)", str(info.value))[1])
    assert cx.inspect(cx.jit(gradient, memory=least), WEIGHTS).temp_bytes <= least
    with pytest.raises(ValueError, match=r"holds no cx\.grad"):
        cx.jit(jax.grad(loss), memory=least)(WEIGHTS)


def test_a_plan_that_the_compiler_refuses_does_not_fit(monkeypatch):
    gradient, compile_ = cx.grad(loss), lowering.Lowering.compile
    room = int(0.7 * need(gradient, WEIGHTS))

    def on_small_device(self):
        calls = compile_(self)
        if calls.compiled.memory_analysis().temp_size_in_bytes > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: ran out of memory")
        return calls

    monkeypatch.setattr(lowering.Lowering, "compile", on_small_device)
    plan = cx.inspect(cx.jit(gradient, memory=room), WEIGHTS).plan
    assert "would need more than the device has" in plan


def test_the_backward_pass_sees_the_keys_and_cells_of_the_forward_pass():
    rng, count = cx.Rng(0), cx.Cell(1.0)

    def noisy(x, weights):
        count.addupdate(1)
        mask = jax.random.bernoulli(rng(), 0.5, (len(x), 1))
        return x + jnp.sin(x @ weights[0] * mask / count[...]) @ weights[1]

    twin = copy.deepcopy(rng)
    masks = [jax.random.bernoulli(twin(), 0.5, (len(X), 1)) / (2 + i) for i in range(4)]
    by_hand = lambda x, w: x + jnp.sin(x @ w[0][0] * w[1]) @ w[0][1]  # noqa: E731
    expected = jax.jit(jax.grad(lambda w: loss(zip(w, masks, strict=True), X, by_hand)))(WEIGHTS)
    assert_close(tight(cx.grad(lambda w: loss(w, X, noisy)), WEIGHTS)(WEIGHTS), expected)
    assert count[...] == 5
    assert_close(rng(), twin())


def test_callbacks_fire_once_even_from_a_custom_rule():
    heard = []

    def tell(word):
        jax.experimental.io_callback(lambda: heard.append(word), None, ordered=True)

    @jax.custom_vjp
    def marked(x):
        return x

    def forward(x):
        jax.debug.callback(lambda: heard.append("rule"))
        return x, None

    marked.defvjp(forward, lambda _, g: (g,))

    def talking(x, weights):
        tell("before")
        x = layer(marked(x), weights)
        jax.debug.callback(lambda _: heard.append("after"), x, ordered=True)
        return x

    step = tight(cx.grad(lambda w, x: loss(w, x, talking), (0, 1)), WEIGHTS, X)
    assert not heard
    jax.block_until_ready(step(WEIGHTS, X))
    jax.effects_barrier()
    assert [heard.count(word) for word in ("before", "rule", "after")] == [4, 4, 4]


DERIVATIVES = {
    "vjp": lambda ad: lambda w: ad.vjp(loss, w)[1](jnp.float32(2)),
    "jacrev": lambda ad: ad.jacrev(loss),
    "vmap": lambda ad: lambda w: ad.vmap(ad.grad(loss), (None, 0))(w, X.reshape(2, -1, 4)),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_other_backward_passes(name):
    step = tight(DERIVATIVES[name](cx), WEIGHTS)
    assert_close(step(WEIGHTS), jax.jit(DERIVATIVES[name](jax))(WEIGHTS))


@pytest.mark.long
def test_a_wrapped_equinox_model():
    model = eqx.nn.MLP(4, 4, 64, 8, jnp.sin, key=jax.random.key(0))
    cells = cx.wrap(model)
    of_model = lambda model: jnp.mean(jax.vmap(model)(X) ** 2)  # noqa: E731
    actual = tight(cx.grad(lambda: of_model(cx.read(cells)), wrt=cells), share=0.8)()
    expected = eqx.filter_jit(eqx.filter_grad(of_model))(model)
    assert_close(actual["layers.0.weight"], expected.layers[0].weight)


@pytest.mark.long
def test_a_wrapped_flax_model_with_statistics_and_dropout():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    parts = lambda: [nnx.Linear(4, 64, rngs=rngs), jnp.sin, nnx.Linear(64, 4, rngs=rngs)]  # noqa: E731
    middle = nnx.Dropout(0.2, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
    model = nnx.Sequential(*parts(), *parts(), *middle, *parts(), *parts())
    cells = cx.wrap(model, trainable=lambda path: {"mean", "var"}.isdisjoint(path.split(".")))

    def of_cells():
        now = cx.read(cells)
        value = jnp.mean(now(X) ** 2)
        cx.write(cells, now)
        return value

    actual = tight(cx.grad(of_cells, wrt=cells))()
    expected = nnx.jit(nnx.grad(lambda model: jnp.mean(model(X) ** 2)))(model)
    assert_close(next(iter(actual.values())), expected["layers"][0]["bias"][...])
    assert_close(jax.tree.leaves(cx.read(cells)), jax.tree.leaves(model))


def test_a_checkpoint_around_each_layer_of_a_scan_does_not_beat_it():
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs * 3), *WEIGHTS)

    def gradient(remat):
        body = lambda x, weights: (layer(x, weights), None)  # noqa: E731
        return cx.grad(lambda w: jnp.mean(cx.scan(body, X, w, remat=remat)[0] ** 2))

    ours = cx.jit(gradient(0), memory=need(gradient(1), stacked))
    assert cx.inspect(ours, stacked).flops <= cx.inspect(gradient(1), stacked).flops


def test_the_outermost_budget_rules_and_leaves_inner_steps_as_they_were():
    inner, refusing = cx.jit(cx.grad(loss), max_traces=1), cx.jit(cx.grad(loss), memory=10)
    tight(lambda w: inner(w), WEIGHTS)
    assert "remat" not in str(jax.make_jaxpr(inner)(WEIGHTS))
    assert "recomputes nothing" in cx.inspect(cx.jit(refusing, memory=AMPLE), WEIGHTS).plan


def test_a_budget_holds_inside_a_step_that_has_none():
    budget = int(0.7 * need(cx.grad(loss), WEIGHTS))
    inner = cx.jit(cx.grad(loss), memory=budget)
    assert cx.inspect(cx.jit(lambda w: inner(w)), WEIGHTS).temp_bytes <= budget


def test_without_jit_a_budget_has_no_effect():
    step = cx.jit(cx.grad(loss), memory=10)
    with jax.disable_jit():
        assert cx.inspect(step, WEIGHTS[:1]).plan is None
        assert_close(step(WEIGHTS[:1]), jax.grad(loss)(WEIGHTS[:1]))
    with pytest.raises(ValueError, match="does not fit"):
        step(WEIGHTS[:1])


def test_each_sharding_of_the_arguments_has_its_own_plan():
    gradient = cx.grad(loss)
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Auto,))):
        split, whole = (jax.device_put(X, spec) for spec in (jax.P("d"), jax.P()))
        step = cx.jit(gradient, memory=need(gradient, WEIGHTS, split))
        for _ in range(3):
            step(WEIGHTS, split)
        with pytest.raises(ValueError, match="does not fit"):
            step(WEIGHTS, whole)


@pytest.mark.long
def test_explain_finds_the_layer_of_a_scan_that_runs_in_blocks():
    rng = cx.Rng(0)
    layers = cx.LayerScan(lambda: cx.nn.Linear(4, 4, rng=rng), 23)
    layers[13].weight[...] = jnp.full((4, 4), 3e38)
    gradient = cx.grad(lambda x: layers(1e10 * x).sum(), wrt=layers)
    step = tight(gradient, X, share=0.6)
    assert "in blocks" in cx.inspect(step, X).plan
    assert str(cx.explain(step, X)) == str(cx.explain(gradient, X))
    assert cx.explain(step, X).path == "12"  # Its bias sums the huge cotangents from layer 13.


def test_a_small_loop_with_a_barrier_compiles_beside_planned_checkpoints():
    def gradient(weights):
        body = lambda _, x: jax.lax.optimization_barrier(jnp.cos(x)) + x  # noqa: E731
        return cx.grad(loss)(weights), jax.lax.fori_loop(0, 5, body, weights[0][0][0, 0])

    assert_close(tight(gradient, WEIGHTS)(WEIGHTS), cx.jit(gradient)(WEIGHTS))
