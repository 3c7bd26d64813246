import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, bytes_of

import cellax as cx

KINDS = pytest.mark.parametrize("impl", ["meanstd", "perc"])


def reference(impl, batches, rate, debias, limit=1e-8, percents=(5, 95)):
    """The definition, in float64, for one feature."""
    first = second = one = 0.0
    for batch in batches:
        batch = batch[np.isfinite(batch)].astype(np.float64)
        if batch.size:
            a, b = (
                (batch.mean(), (batch**2).mean())
                if impl == "meanstd"
                else np.percentile(batch, percents)
            )
            first, second, one = (
                (1 - rate) * old + rate * new for old, new in ((first, a), (second, b), (one, 1))
            )
    if one == 0:
        return 0.0, max(1, limit)
    first, second = (first / one, second / one) if debias else (first, second)
    return first, max(
        limit, np.sqrt(max(second - first**2, 0)) if impl == "meanstd" else second - first
    )


@pytest.mark.sampled(3)
@KINDS
@pytest.mark.parametrize("debias", [True, False])
@pytest.mark.parametrize("rate", [0.01, 0.4, 1.0])
def test_it_follows_the_definition_per_feature_with_masks(impl, debias, rate):
    random = np.random.default_rng(0)
    norm = cx.Normalize(
        impl, shape=(3,), rate=rate, debias=debias, limit=0.05, perclo=12.5, perchi=80
    )
    batches = random.normal(2, 3, (6, 2, 7, 3)).astype(np.float32)
    batches[random.random(batches.shape) < 0.1] = np.inf
    masks = random.random(batches.shape) < 0.7
    masks[:2, ..., 0] = masks[4, ..., 1] = False
    for count, (batch, mask) in enumerate(zip(batches, masks, strict=True), start=1):
        norm.update(batch, mask)
        seen = np.where(masks, batches, np.nan)[:count]
        expected = [reference(impl, seen[..., i], rate, debias, 0.05, (12.5, 80)) for i in range(3)]
        assert_close(np.stack(norm.stats(), 1), np.array(expected))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("size", [1, 2, 3, 101, 4096])
@pytest.mark.parametrize("percents", [(0, 100), (5, 95), (33.3, 50)])
def test_percentiles_are_numpys(size, percents):
    random = np.random.default_rng(size)
    norm = cx.Normalize("perc", rate=1.0, perclo=percents[0], perchi=percents[1], limit=0)
    for x in (
        random.normal(size=size),
        random.integers(-2, 3, size) * 1.0,
        -random.exponential(50, size),
        np.zeros(size),
    ):
        norm.update(x)
        assert_close(
            [norm.low[...], norm.high[...]],
            list(np.percentile(x.astype(np.float32), percents)),
            1e-4,
        )


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1.0), (100.0, 0.01)])
@pytest.mark.parametrize("options", [{}, {"rate": None}, {"debias": False, "rate": 0.5}])
def test_a_large_mean_does_not_cancel(centre, spread, options):
    norm, x = (
        cx.Normalize("meanstd", **options),
        centre + spread * jnp.tile(jnp.array([-1, 1]), 500),
    )
    cx.scan(lambda *_: (None, norm.update(x)), None, length=200)
    assert norm.stats() == (pytest.approx(centre), pytest.approx(spread, rel=1e-3))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("impl", "expected"), [("meanstd", (2, 0.8165)), ("perc", (1.1, 1.8))])
@pytest.mark.parametrize("bad", [[np.nan], [np.inf, -np.inf], []])
def test_a_batch_with_nothing_left_changes_nothing(impl, expected, bad):
    norm = cx.Normalize(impl)
    for _ in range(2):
        before = bytes_of(norm)
        norm.update(jnp.array(bad))
        assert bytes_of(norm) == before
        for _ in range(50):
            norm.update([1, 2, 3])
        assert_close(norm.stats(), expected, 1e-4)


def test_a_batch_whose_variance_overflows_is_left_out():
    norm = cx.Normalize("meanstd")
    norm.update([1e30, -1e30])
    assert_close(norm([1.0, 3.0], True), (2, 1))


def test_equal_weights_do_not_overflow_a_count():
    norm, batch = cx.Normalize("meanstd", rate=None), 2**19
    for value in (0.0, 2.0):
        cx.scan(
            lambda _, x: (None, norm.update(jnp.full(batch, x))),
            None,
            jnp.full(2**31 // batch, value),
        )
    assert_close(norm.stats(), (1, 1))


def test_equal_weights_still_move_after_many_entries():
    norm = cx.Normalize("meanstd", rate=None)
    norm.update(jnp.ones(2**25))
    cx.scan(lambda *_: (None, norm.update(2.0)), None, length=2**15)
    assert norm.stats()[0] == pytest.approx(1 + 1 / 1025, abs=1e-6)
    assert norm.weight[...] == 2**25 + 2**15


def test_equal_weights_are_those_of_all_entries():
    norm, x = (
        cx.Normalize("meanstd", shape=2, rate=None),
        np.random.default_rng(0).normal(5, 2, (40, 2)),
    )
    for batch in (x[0], x[1:4], x[4:]):
        norm.update(batch)
    assert_close(norm.stats(), (x.mean(0), x.std(0)))


@pytest.mark.parametrize("impl", ["meanstd", "perc", "none"])
def test_before_the_first_update(impl):
    assert cx.Normalize(impl).stats() == (0, 1)
    assert cx.Normalize(impl, limit=3.0)(jnp.ones(2), False) == (0, 1 if impl == "none" else 3)


def test_none_never_changes():
    norm = cx.Normalize("none", shape=(2,))
    assert_close(norm(jnp.full((3, 2), 5.0), True), (np.zeros(2), np.ones(2)))


@KINDS
def test_update_may_be_traced_and_a_mask_may_be_per_row(impl):
    x, norm, twin = (
        jnp.arange(6.0).reshape(3, 2),
        *(cx.Normalize(impl, shape=(2,)) for _ in range(2)),
    )
    step = cx.jit(lambda x, update: norm(x, update))
    assert_close(step(x, False), twin.stats())
    twin.update(x, jnp.array([True, True, False]))
    assert_close(step(x[:2], True), twin.stats())


@KINDS
def test_statistics_are_wide_and_carry_no_gradient(impl):
    norm, x = cx.Normalize(impl), jnp.array([1.0, 2.0, 6.0])
    gradient = cx.grad(lambda x: (norm.update(x.astype(jnp.bfloat16)), norm.normalize(x).sum())[1])(
        x
    )
    assert_close(gradient, jnp.ones(3) / norm.stats()[1])
    assert_close(norm.denormalize(norm.normalize(x)), x)
    assert norm.stats()[0].dtype == jnp.float32
    with jax.enable_x64(True):
        wide = cx.Normalize(impl, perclo=50)
        assert float(wide(np.array([1, 1 + 2e-12]), True)[0]) == pytest.approx(
            1 + 1e-12, abs=1e-15, rel=0
        )


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 0},
        {"rate": -1},
        {"rate": 2},
        {"perclo": 60, "perchi": 40},
        {"perchi": 101},
        {"limit": -1},
        {"rate": None},
        {"impl": "mean"},
    ],
)
def test_bad_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cx.Normalize(**{"impl": "perc", **options})


def test_bad_shapes_raise():
    norm = cx.Normalize("meanstd", shape=(3,))
    for call in (norm.update, norm.normalize):
        with pytest.raises(ValueError, match=r"shape=\(3,\).*\(3, 2\)"):
            call(jnp.ones((3, 2)))
    with pytest.raises(ValueError, match="mask"):
        norm.update(jnp.ones((4, 3)), jnp.ones(5))


@pytest.mark.parametrize(("impl", "expected"), [("meanstd", (2, 0.8165)), ("perc", (1.1, 1.8))])
def test_a_wide_batch_leaves_no_trace_at_rate_one(impl, expected):
    norm = cx.Normalize(impl, rate=1)
    norm.update([-1e6, 3e6])
    assert_close(norm([1, 2, 3], True), expected, 1e-4)
