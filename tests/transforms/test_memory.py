"""Budgets, deep checkpoints and microbatches. Memory is XLA's figure for temporaries."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from samples import Deep, Dense, Noisy, X, build
from support import Bag, assert_close, compiles, normal, state_of

import cellax as cx
from cellax.arguments.transforms import parse_size

MB = 2**20


def temp(fn, *args):
    return cx.inspect(fn, *args).temp_bytes


@pytest.fixture(scope="module")
def network():
    first, second = cx.Param(normal(64, 2048) / 8), cx.Param(normal(2048, 64) / 45)
    return (lambda x: jnp.tanh(x @ first[...]) @ second[...]), [first, second], normal(8191, 64)


def test_a_budget_is_met_and_mostly_used_with_few_compiles(network):
    f, _, x = network
    with compiles() as first:
        cx.inspect(cx.smap(f, memory="8MiB"), x)
    with compiles() as again:
        cx.inspect(cx.smap(lambda x: f(x), memory=8 * MB), x)
    assert 1 <= len(first) <= 4 and not again
    assert 4 * MB < temp(cx.smap(f, memory="8MiB"), x) <= 8 * MB < 60 * MB < temp(cx.vmap(f), x)
    assert temp(cx.smap(f, memory="1GB"), x) == temp(cx.vmap(f), x)
    assert_close(cx.smap(f, memory="8MiB")(x), f(x), 1e-4)


def test_the_gradient_of_a_map_with_remat(network):
    f, params, x = network

    def gradient(**options):
        return cx.grad(lambda x: jnp.sum(cx.smap(f, **options)(x) ** 2), wrt=params)

    assert (
        temp(gradient(batch_size=128, remat=True), x)
        <= 12e6
        < 60e6
        < temp(gradient(batch_size=128), x)
    )
    assert temp(gradient(memory="16MiB", remat=True), x) <= 16 * MB


def test_an_inner_axis_is_not_transposed():
    assert temp(cx.smap(jnp.sin, 1, 1), jnp.zeros((2048, 512, 16))) <= 4e6


@pytest.mark.long
def test_the_error_gives_the_least_that_would_fit(network):
    f, _, x = network
    layers = cx.LayerScan.of([build(Dense) for _ in range(20)])
    for run in (
        lambda memory: cx.smap(f, memory=memory)(x),
        lambda memory: cx.scan(lambda x, m: (m(x), None), X, layers, memory=memory),
    ):
        with compiles() as seen, pytest.raises(ValueError, match="The least that would") as caught:
            run(10)
        least = int(re.search(r"would is memory=(\d+)", str(caught.value))[1])
        assert len(seen) <= 4
        run(least)
        with pytest.raises(ValueError, match=f"memory={least}"):
            run(least - 1)


def test_sizes():
    sizes = ["2GiB", "500 MB", " 1.5kib ", "12", "7B", 64, 1e3]
    assert list(map(parse_size, sizes)) == [2**31, 500_000_000, 1536, 12, 7, 64, 1000]


@pytest.mark.parametrize("memory", ["2 bananas", -1, "-1MB", "", "MB", True, float("nan"), [1]])
def test_a_size_that_cannot_be_read(memory):
    for make in (
        lambda: cx.smap(jnp.sin, memory=memory),
        lambda: cx.LayerScan(Bag, 1, memory=memory),
    ):
        with pytest.raises(ValueError, match="such as '2GiB'"):
            make()


def test_options_that_clash_or_make_no_sense():
    for make, message in [
        (lambda: cx.smap(jnp.sin, memory="1MB", batch_size=2), "not both"),
        (lambda: cx.LayerScan(Bag, 1, memory="1MB", remat=1), "not both"),
        (lambda: cx.smap(jnp.sin, batch_size=0), "batch_size"),
        (lambda: cx.lmap(jnp.sin, batch_size=1.5), "batch_size"),
        (lambda: cx.smap(jnp.sin, reduce="max"), "reduce"),
        (lambda: cx.grad(jnp.sin, microbatch=0), "microbatch"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_a_deep_stack_by_level_and_by_budget():
    rng, x = cx.Rng(0), normal(4096, 64)
    stack = cx.Stack(lambda: cx.nn.Linear(64, 64, rng=rng), 61)

    def memory(**options):
        def loss(x):
            return jnp.sum(
                cx.scan(lambda x, m: (jnp.tanh(m(x)), None), x, stack, **options)[0] ** 2
            )

        return temp(cx.grad(loss, wrt=stack), x)

    levels = [memory(remat=level) for level in range(4)]
    assert levels[3] < levels[2] <= 24e6 < 60e6 < levels[1] < levels[0]
    assert [memory(memory=budget) for budget in ("1GB", "80MB", "30MB")] == levels[:3]


def test_deep_checkpoints_do_not_copy_the_weights():
    stack = cx.Stack(lambda: cx.Param(jnp.ones((256, 256))), 61)
    gradient = cx.grad(
        lambda x: cx.scan(lambda x, w: (jnp.tanh(x @ w[...]), None), x, stack, remat=2)[0].sum(),
        wrt=stack,
    )
    assert temp(gradient, normal(256)) < 0.5 * 61 * 256 * 256 * 4


@functools.cache
def scanned(length, reverse, remat):
    rng, calls = cx.Rng(0), cx.State(0)
    stack = cx.Stack(lambda: Noisy(rng), length)

    def step(carry, row):
        calls.addupdate(1)
        return (jnp.tanh(row[0](carry[0]) + row[1]), carry[1] + 1), carry[0].sum() * calls[...]

    def loss(shifts):
        (x, count), ys = cx.scan(step, (X, 0), (stack, shifts), reverse=reverse, remat=remat)
        return x.sum() + jnp.sin(ys / 10).sum(), (count, ys)

    shifts = cx.Param(normal(length))
    return cx.value_and_grad(
        lambda: loss(shifts[...]), wrt=[stack, shifts], has_aux=True
    )(), state_of([stack, calls])


@pytest.mark.parametrize(
    ("length", "reverse", "remat"),
    [
        (7, True, 2),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                (0, False, 2),
                (1, False, 2),
                (4, True, 2),
                (7, False, 2),
                (11, False, 3),
                (11, False, 9),
            ]
        ),
    ],
)
def test_no_result_depends_on_the_remat_level(length, reverse, remat):
    assert_close(scanned(length, reverse, remat), scanned(length, reverse, 0), 1e-3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("microbatch", [1, 3, 4, 7, 50])
def test_microbatches_equal_the_whole_batch(microbatch):
    rng = cx.Rng(0)
    m, batch = cx.LayerScan(lambda: Dense(rng), 2), {"x": normal(7, 3), "y": normal(7, 3, seed=1)}

    def loss(shift, batch, power, *, scale):
        errors = scale * (m(batch["x"] + shift[None]) - batch["y"]) ** power
        return errors.mean(), {"by feature": errors.mean(0), "name": None}

    for options in ({}, {"wrt": m}):
        f = functools.partial(loss, normal(3)) if options else loss
        args = (batch, 2) if options else (normal(3), batch, 2)
        ours, whole = (
            cx.value_and_grad(f, has_aux=True, microbatch=n, **options)(*args, scale=jnp.float32(2))
            for n in (microbatch, None)
        )
        assert_close(ours, whole)


@pytest.mark.long
def test_pieces_are_strided_and_write_in_order():
    m, twin, x = build(Deep), build(Deep), normal(7, 3)
    grads = cx.grad(lambda x: m(x).mean(), wrt=m, microbatch=4)(x)
    parts = [cx.grad(lambda x: twin(x).mean(), wrt=twin)(x[i::2]) for i in range(2)]
    assert_close(grads, jax.tree.map(lambda a, b: (4 * a + 3 * b) / 7, *parts), 1e-4)
    assert_close(state_of(m), state_of(twin))


@pytest.mark.parametrize(
    "tx",
    [optax.sgd(0.1), pytest.param(optax.lbfgs(), marks=pytest.mark.long)],
    ids=["sgd", "lbfgs"],
)
def test_minimize_in_microbatches(tx):
    def trained(microbatch):
        m = build(Dense)
        return cx.Optimizer(m, tx).minimize(
            lambda x: jnp.mean(m(x) ** 2), normal(7, 3), microbatch=microbatch
        ), state_of(m)

    assert_close(trained(4), trained(None), 1e-4)


def test_microbatches_add_up_wide_and_differentiate_again():
    w = cx.Param(jnp.ones((), jnp.bfloat16))
    gradient = cx.grad(lambda x: jnp.mean(w[...] * x), wrt=w, microbatch=1)(jnp.ones(1024))[""]
    assert gradient.dtype == jnp.bfloat16 and gradient == 1
    derivative = cx.grad(lambda a, x: jnp.mean(a**3 * x), microbatch=2)
    assert_close(
        [grad(derivative)(2.0, jnp.arange(5.0)) for grad in (cx.grad, jax.grad)], [24.0, 24.0]
    )


def test_microbatch_misuse_is_explained():
    w = cx.Param(1.0)
    for fn, args, message in [
        (lambda x, y: w[...], (jnp.ones(4), jnp.ones(3)), r"finds \[3, 4\]"),
        (lambda: w[...], (), r"finds \[\]"),
        (lambda x: (w[...], jnp.outer(x, x)), (jnp.ones(4),), "an entry for each row"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cx.grad(fn, wrt=w, microbatch=2, has_aux=len(args) == 1)(*args)


def test_microbatches_of_a_stack_add_in_place():
    stack = cx.Stack(lambda: cx.Param(jnp.ones((1024, 1024))), 8)

    def loss(x):
        return cx.scan(lambda x, w: (jnp.tanh(x @ w[...]), None), x, stack)[0].mean()

    limit = 12e6 if jax.__version_info__ >= (0, 11) else 45e6
    assert temp(cx.grad(loss, wrt=stack, microbatch=16), normal(128, 1024)) <= limit


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.muon(0.1),
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.adamw(
            0.1, weight_decay=0.5, mask=lambda params: {p: x.ndim > 1 for p, x in params.items()}
        ),
    ],
    ids=["muon", "lamb", "adafactor", "adamw"],
)
def test_unstack_gives_the_updates_of_a_list(tx):
    rng, tx = cx.Rng(0), optax.chain(optax.clip_by_global_norm(0.5), tx)
    layers = [Dense(rng) for _ in range(3)]
    models = [Bag(blocks=layers), *(Bag(blocks=cx.LayerScan.of(layers)) for _ in range(2))]
    opts = [
        cx.Optimizer(models[0], tx),
        cx.Optimizer(cx.cells(models[1]), tx, unstack=True),
        cx.Optimizer(models[2], tx),
    ]
    runs = [lambda x: layers[2](layers[1](layers[0](x))), models[1].blocks, models[2].blocks]
    for opt, run in zip(opts, runs, strict=True):
        step = cx.jit(functools.partial(opt.minimize, lambda run=run: jnp.mean((run(X) - X) ** 2)))
        step(), step()
    assert_close(
        (state_of(models[1].blocks.unstack()), state_of(opts[1])),
        (state_of(layers), state_of(opts[0])),
        1e-3,
    )
    with pytest.raises(AssertionError):
        assert_close(state_of(models[2].blocks.unstack()), state_of(layers), 1e-3)


def test_unstack_through_nested_stacks():
    def block():
        return Bag(heads=cx.Stack(lambda: Bag(w=cx.Param(1.0)), 2))

    m = Bag(blocks=cx.Stack(block, 2))
    opt = cx.Optimizer(
        m,
        optax.masked(optax.scale(0.0), lambda p: {k: k != "blocks.1.heads.0.w" for k in p}),
        unstack=True,
    )
    opt.update({"blocks.heads.w": jnp.ones((2, 2))})
    assert cx.cells(m)["blocks.heads.w"][...].tolist() == [[1, 1], [2, 1]]
