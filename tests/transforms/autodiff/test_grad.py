import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from samples import Noisy, X, build
from support import assert_close, bytes_of, compiles, normal, state_of, temp_bytes

import cellax as cx


@pytest.mark.parametrize("kind", [cx.Cell, cx.State, cx.Param])
@pytest.mark.parametrize("checkpoint", [cx.checkpoint, jax.checkpoint])
def test_a_write_under_a_checkpoint_happens_once(checkpoint, kind):
    r = kind(2.0)

    def f(x):
        r[...] += 1
        return x * x * r[...]

    assert (cx.grad(checkpoint(f))(1.0), r[...]) == (6, 3)


@pytest.mark.parametrize("grad", [cx.grad, jax.grad])
def test_a_state_takes_the_value_and_stops_the_gradient(grad):
    last, total = cx.State(0.0), cx.State(1.0)

    def f(x):
        last[...] = x
        total.addupdate(x)
        return x * x + last[...] + total[...] + cx.State(x)[...]

    assert (grad(f)(3.0), last[...], total[...]) == (6, 3, 4)


def test_a_cell_as_scratch_is_differentiable_both_ways():
    c = cx.Cell(jnp.zeros(2))

    def f(x):
        c[0] = jnp.sin(x)
        c.addupdate(x, 0)
        return c.swap(0.0, 0)

    forward = jax.jvp(lambda x: cx.pure(f, c)(state_of(c), x)[0], (0.5,), (1.0,))[1]
    assert_close([cx.grad(f)(0.5), forward], [np.cos(0.5) + 1] * 2)
    assert_close(cx.grad(cx.grad(f))(0.5), -np.sin(0.5))


def test_a_tied_embedding_gets_the_sum_of_both_uses():
    embed, ids = cx.nn.Embed(5, 3, rng=cx.Rng(0)), jnp.array([1, 4, 1])
    model = {"input": embed, "output": embed.weight}
    grads = cx.grad(lambda: jnp.sin(embed(ids) @ model["output"][...].T).sum(), wrt=model)()
    apart = jax.grad(lambda a, b: jnp.sin(a[ids] @ b.T).sum(), (0, 1))(*[embed.weight[...]] * 2)
    assert_close(grads, {"input.weight": apart[0] + apart[1]})


@pytest.mark.parametrize("argnums", [0, 1, -1, (0, 1), [1]])
@pytest.mark.parametrize("has_aux", [False, True])
def test_on_plain_arrays_it_is_jax_grad(argnums, has_aux):
    def f(a, b, *, scale):
        loss = scale * jnp.sum(a["x"] * b) ** 2
        return (loss, {"b": b}) if has_aux else loss

    args = {"x": normal(3)}, 2.0
    for ours, theirs in ((cx.grad, jax.grad), (cx.value_and_grad, jax.value_and_grad)):
        assert_close(
            ours(f, argnums, has_aux=has_aux)(*args, scale=3),
            theirs(f, argnums, has_aux=has_aux)(*args, scale=3),
        )


def test_wrt_picks_params_in_order_with_zeros_for_unused_ones():
    tree = {"z": cx.Param(2.0), "unused": cx.Param(jnp.ones(2, jnp.bfloat16)), "cell": cx.Cell(3.0)}
    grads = cx.grad(lambda: tree["z"][...] * tree["cell"][...], wrt=tree)()
    assert list(grads) == ["z", "unused"] and grads["z"] == 3
    assert grads["unused"].dtype == jnp.bfloat16 and grads["unused"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "transform", [cx.grad, cx.checkpoint, lambda f: lambda *a, **k: cx.pure(f, [])({}, *a, **k)]
)
def test_arguments_that_are_not_arrays_pass_untraced(transform):
    seen = []
    transform(lambda x, *rest, train: (seen.append((*rest, train)), x)[1])(
        jnp.ones(()), 3, "a", len, train=True
    )
    assert seen == [(3, "a", len, True)] and seen[0][-1] is True


def test_misuse_is_explained():
    w = cx.Param(1.0)
    for call, message in [
        (lambda: cx.grad(lambda m: m[...])(w), "gradient of a Param.*wrt="),
        (lambda: cx.grad(lambda: w[...])(), "0 positional.*wrt="),
        (lambda: cx.grad(lambda x: x * jnp.ones(2))(1.0), r"returns float32\[2\]"),
        (lambda: cx.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: cx.grad(lambda x: x, has_aux=True)(1.0), "pair"),
        (lambda: cx.grad(lambda x: x, 1, wrt=w), "not both"),
        (lambda: cx.grad(lambda x: x, (0, -1))(1.0), "twice"),
        (lambda: cx.grad(lambda: 1.0, wrt={"w": jnp.ones(2)})(), "no Param.*cx.wrap"),
        (lambda: cx.grad(lambda: 1.0, wrt=cx.Param(1))(), "int32, which has no gradient"),
        (lambda: cx.grad(lambda x: (w.addupdate(1), x * 1.0)[1])(1), "int32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert w[...] == 1


def test_an_eager_gradient_sees_a_changed_closure_and_compiles_its_loop_once():
    rng = cx.Rng(0)
    layers, batches = cx.LayerScan(lambda: cx.nn.Linear(3, 3, rng=rng), 2), [X, 2 * X, 3 * X]
    gradient = cx.grad(lambda: layers(batches[-1]).sum(), wrt=layers)
    first = gradient()
    batches.pop()
    with compiles() as seen:
        second = gradient()
    assert not seen
    assert_close(second["weight"][0], first["weight"][0] * 2 / 3)


def test_checkpoint_keeps_less_and_obeys_its_policy():
    w = cx.Param(normal(64, 64))

    def block(x):
        return jnp.sin(jnp.sin(jnp.sin(x @ w[...])))

    def kept(f):
        return sum(x.size for x in jax.tree.leaves(jax.vjp(f, normal(1024, 64))[1]))

    keep_all = cx.checkpoint(block, policy=jax.checkpoint_policies.everything_saveable)
    assert kept(cx.checkpoint(block)) < 1.1 * 1024 * 64 < 2.9 * 1024 * 64 < kept(block)
    assert kept(keep_all) == kept(block)


def test_pure_changes_no_cell_and_serves_jax():
    m, twin = build(Noisy), build(Noisy)
    before, f = bytes_of(m), cx.pure(m, m)
    exported = export.export(jax.jit(f))(state_of(m), X)
    expected = twin(X), state_of(twin)
    assert_close(f(state_of(m), X), expected)
    assert_close(exported.call(state_of(m), X), expected)
    assert bytes_of(m) == before and list(f(state_of(m), X)[1]) == list(cx.cells(m))
    assert temp_bytes(f, state_of(m), X) < 10_000


def test_pure_transposes():
    total = cx.Cell(jnp.zeros(2))
    f = cx.pure(lambda x: total.addupdate(3 * x), {"t": total})
    transposed = jax.linear_transpose(lambda t, x: f({"t": t}, x)[1]["t"], jnp.ones(2), jnp.ones(2))
    assert_close(transposed(jnp.ones(2)), (np.ones(2), np.full(2, 3.0)))


def test_pure_checks_cells_and_values():
    inside, outside = cx.Cell(jnp.zeros(2)), cx.Rng(0)
    with pytest.raises(ValueError, match=r"uses Rng \(created at.*not in the tree"):
        cx.pure(outside, {"a": inside})({"a": jnp.ones(2)})
    f = cx.pure(inside.get, {"a": inside})
    with pytest.raises(ValueError, match=r"Missing: \['a'\]. Unexpected: \['b'\]"):
        f({"b": 1})
    with pytest.raises(ValueError, match=r"values\['a'\] has shape \(3,\)"):
        f({"a": jnp.ones(3)})
