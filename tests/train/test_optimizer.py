import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Bag, assert_close, bytes_of, compiles, normal, state_of

import cellax as cx

START = {"net.w": normal(3, 2), "net.b": normal(2, seed=1)}
OPTIMISERS = {
    "sgd": optax.sgd(0.1),
    "chain": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1), optax.ema(0.5)),
    "schedule": optax.adam(optax.linear_schedule(0.2, 0.0, 5)),
    "masked": optax.masked(optax.sgd(0.1, 0.9), {"net.w": True, "net.b": False}),
    "multi_transform": optax.multi_transform(
        {"train": optax.adam(0.1), "keep": optax.set_to_zero()},
        lambda params: {path: "train" if path.endswith("w") else "keep" for path in params},
    ),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(
        optax.linear_schedule(0.2, 0, 5), b1=0.5
    ),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(
        optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)
    ),
    "polyak": optax.polyak_sgd(0.5),
    "noise": optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
    "apply_if_finite": optax.apply_if_finite(optax.lamb(0.1), 3),
}


def model():
    return Bag(
        net={"w": cx.Param(START["net.w"]), "b": cx.Param(START["net.b"])}, calls=cx.State(0)
    )


def plain_loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["net.w"] + params["net.b"][None]) - 0.3) ** 2)


def loss(m, x):
    m.calls.addupdate(1)
    return plain_loss(cx.read(cx.cells(m, cx.Param)), x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPTIMISERS)
def test_steps_equal_the_plain_optax_loop(name):
    tx, m = OPTIMISERS[name], model()
    opt = cx.Optimizer(m, tx)

    @jax.jit
    def by_hand(params, state, x):
        value, grads = jax.value_and_grad(plain_loss)(params, x)
        extra = {"value": value, "grad": grads, "value_fn": lambda p: plain_loss(p, x)}
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    params, state, step = START, tx.init(START), cx.jit(lambda x: opt.minimize(loss, m, x))
    for i in range(4):
        x = normal(8, 3, seed=i)
        params, state, value = by_hand(params, state, x)
        assert_close(opt.minimize(loss, m, x) if i == 0 else step(x), value, 1e-4)
    assert_close((cx.read(cx.cells(m, cx.Param)), cx.read(opt.state)), (params, state), 1e-4)
    assert m.calls[...] == 4


def test_a_line_search_sees_the_keys_that_the_gradient_saw():
    w, rng, values = cx.Param(1.0), cx.Rng(0), []

    def update(grads, state, params, *, value, value_fn, **_):
        jax.debug.callback(lambda *pair: values.append(pair), value, value_fn(params))
        return grads, state

    opt = cx.Optimizer(w, optax.GradientTransformationExtraArgs(lambda _: (), update))
    opt.minimize(lambda: w[...] * jax.random.normal(rng()))
    jax.effects_barrier()
    twin = cx.Rng(0)
    assert_close(list(values[0]), [jax.random.normal(twin())] * 2)
    assert rng() == twin()


def test_minimize_returns_aux_and_passes_other_arguments_untraced():
    w = cx.Param(1.0)
    opt = cx.Optimizer(w, optax.sgd(0.25))
    out = opt.minimize(
        lambda n, *, train: (w[...] ** n if train else 0.0, {"n": "two"}),
        2,
        train=True,
        has_aux=True,
    )
    assert out == (1, {"n": "two"}) and w[...] == 0.5


def test_update_casts_and_forwards_extra_arguments():
    w = cx.Param(jnp.ones(2, jnp.bfloat16))
    opt = cx.Optimizer({"w": w}, optax.polyak_sgd())
    opt.update({"w": np.full(2, 2.0)}, value=1.0)
    assert w[...].dtype == jnp.bfloat16 and w[...].tolist() == [0.75, 0.75]


def test_eager_steps_compile_once():
    m = model()
    opt, batches = cx.Optimizer(m, optax.MultiSteps(optax.adam(0.1), 2)), list(normal(3, 8, 3))
    opt.minimize(loss, m, batches[0]), opt.update(START)
    with compiles() as seen:
        for x in batches:
            opt.minimize(loss, m, x), opt.update(START)
    assert not seen


def test_cells_lists_only_its_own_state_and_ties_get_one_slot():
    w = cx.Param(1.0)
    opt = cx.Optimizer({"a": w, "b": w, "steps": cx.State(0)}, optax.adam(0.1))
    assert {p: type(c) for p, c in cx.cells(opt).items()} == {
        "state.0.count": cx.State,
        "state.0.mu.a": cx.Cell,
        "state.0.nu.a": cx.Cell,
    }


def test_a_filtered_dict_trains_a_part_and_a_rate_can_be_set():
    m = model()
    opt = cx.Optimizer({"w": m.net["w"]}, optax.inject_hyperparams(optax.sgd)(0.1))
    step = cx.jit(lambda: opt.minimize(lambda: m.net["w"][...].sum() + m.net["b"][...].sum()))
    step()
    opt.state.hyperparams["learning_rate"][...] = 1.0
    step()
    assert_close(cx.read(m.net), {"w": START["net.w"] - 1.1, "b": START["net.b"]})


def test_gradients_flow_through_momentum():
    def by_hand(target):
        w = momentum = 0.0
        for _ in range(3):
            momentum = 0.9 * momentum + 2 * (w - target)
            w = w - 0.1 * momentum
        return w

    w = cx.Param(0.0)
    opt = cx.Optimizer(w, optax.sgd(0.1, momentum=0.9))

    def train(target):
        for _ in range(3):
            opt.minimize(lambda: (w[...] - target) ** 2)
        return w[...]

    assert_close(cx.grad(train)(1.0), jax.grad(by_hand)(1.0))
    assert_close(w[...], by_hand(1.0))


def test_a_complex_parameter_goes_downhill():
    z = cx.Param(1 + 1j)
    cx.Optimizer(z, optax.sgd(0.25)).minimize(lambda: jnp.abs(z[...]) ** 2)
    assert_close(z[...], 0.5 + 0.5j)


def test_misuse_is_explained_and_changes_nothing():
    m = model()
    opt = cx.Optimizer(m, optax.adam(0.1))
    before = bytes_of([m, opt])
    broken = optax.GradientTransformation(lambda _: (), lambda *_: 1 / 0)
    for call, message in [
        (
            lambda: opt.update({"net.w": START["net.w"], "b": 0}),
            r"Missing: \['net.b'\]. Unexpected: \['b'\]",
        ),
        (lambda: opt.update({**START, "net.b": 0.0}), r"grads\['net.b'\] has shape \(\)"),
        (lambda: cx.Optimizer(m, optax.adam), "optax transformation"),
        (lambda: cx.Optimizer(state_of(m), optax.adam(0.1)), "no Param"),
        (lambda: cx.Optimizer(m, broken).minimize(loss, m, normal(8, 3)), "division"),
    ]:
        with pytest.raises((TypeError, ValueError, ZeroDivisionError), match=message):
            call()
    assert bytes_of([m, opt]) == before


def test_reset_starts_anew_but_keeps_injected_settings_and_the_loss_scale():
    def make(value):
        w = cx.Param(value)
        tx = optax.inject_hyperparams(optax.contrib.schedule_free_adamw)(0.1)
        return w, cx.Optimizer({"w": w}, tx, loss_scale=True)

    w, opt = make(jnp.ones(2))
    opt.state.hyperparams["learning_rate"][...], opt.loss_scale.scale[...] = 0.5, 8.0
    opt.minimize(lambda: jnp.sum(w[...] ** 2))
    opt.reset()
    kept = {"state.hyperparams.learning_rate": 0.5, "loss_scale.scale": 8.0}
    expected = state_of(make(w[...])[1]) | kept | {"loss_scale.good_steps": 1}
    assert_close(state_of(opt), expected)


def test_the_members_of_a_stack_reset_to_their_own_rates():
    def member(rate):
        w = cx.Param(1.0)
        return {"w": w, "opt": cx.Optimizer(w, optax.inject_hyperparams(optax.sgd)(rate, 0.9))}

    def train(m):
        m["opt"].minimize(lambda: m["w"][...])

    stack = cx.Stack.of([member(0.1), member(0.2)])
    cx.vmap(train)(stack), cx.vmap(lambda m: m["opt"].reset())(stack), cx.vmap(train)(stack)
    assert_close(stack.w[...], jnp.array([0.8, 0.6]))


def test_a_member_may_have_the_path_of_another_stacked_cell():
    def member():  # Member 1 of "0" is "1.0" too.
        return {"1": [cx.Param(jnp.ones(3))], "0": cx.Param(1.0)}

    stack = cx.Stack(member, 2)
    opt = cx.Optimizer(stack, optax.sgd(0.5, momentum=0.5), unstack=True)
    opt.minimize(lambda: sum(cell[...].sum() for cell in cx.cells(stack).values()))
    assert all((value == 0.5).all() for value in cx.read(cx.cells(stack)).values())
