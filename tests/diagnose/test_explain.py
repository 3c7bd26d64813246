"""`explain` on faults whose place is known: a comment marks the line of each."""

import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from support import Bag, bytes_of, normal

import cellax as cx

LINES = {
    line.rpartition("# <")[2].rstrip(">"): f"test_explain.py:{number}"
    for number, line in enumerate(Path(__file__).read_text().splitlines(), 1)
    if line.endswith(">")
}
X = jnp.array([4.0, -1.0, 0.0])


def told(found):
    return found.operation, found.source, found.path, found.backward


class Layer(cx.Module):
    def __init__(self, rng):
        self.linear = cx.nn.Linear(2, 2, rng=rng)
        self.shift, self.gate = cx.State(100.0), cx.State(1.0)

    def __call__(self, x):
        h = self.linear(x)  # <linear>
        h += jnp.log(h + self.shift[...])  # <log>
        return x + jnp.sin(jnp.sqrt(h * h * self.gate[...]))  # <sqrt>


class Learner(cx.Module):
    def __init__(self, remat=0, microbatch=None, **options):
        rng, self.microbatch = cx.Rng(0), microbatch
        self.net = cx.LayerScan(lambda: Layer(rng), 7, remat=remat)
        self.opt = cx.Optimizer(self.net, optax.adam(1e-2), **options)

    def loss(self, x, weight):
        return weight * self.net(x).mean()

    @cx.jit
    @cx.atomic
    def train(self, x, weight=1.0):
        return self.opt.minimize(self.loss, x, weight, microbatch=self.microbatch)  # <minimize>


BATCH = normal(6, 2)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("remat", "microbatch"), [(0, None), (1, 4), (2, None), (3, None)])
def test_the_layer_and_the_pass_in_a_scan(remat, microbatch):
    learner = Learner(remat, microbatch)
    assert cx.explain(learner.train, BATCH) is None
    for row in 3, 6:
        layer, path = learner.net[row], f"net.{row}"
        layer.shift[...] = -100.0
        assert told(cx.explain(learner.train, BATCH)) == ("log", LINES["log"], path, False)
        layer.shift[...], layer.gate[...] = 100.0, 0.0
        found = cx.explain(learner.train, BATCH)
        assert told(found) == ("div", LINES["sqrt"], path, True)
        assert f"step {row} of a scan" in str(found)
        assert ("microbatch 0" in str(found)) == bool(microbatch)
        layer.gate[...] = 1.0


def test_a_batch_a_cell_and_the_optimiser_are_told_apart_and_no_cell_changes():
    learner = Learner()
    before = bytes_of(learner)
    found = cx.explain(learner.train, np.asarray(BATCH.at[2, 1].set(jnp.nan)))
    assert told(found) == ("argument", LINES["linear"], "x", False)
    assert "NaN in the argument x at [2, 1]" in str(found)
    found = cx.explain(learner.train, BATCH, 1e30)
    assert told(found)[1:] == (LINES["minimize"], "opt", False)
    assert "(optimiser)" in str(found) and "optax" in str(found)
    assert bytes_of(learner) == before
    learner.net[2].linear.weight[1, 0] = jnp.inf
    found = cx.explain(learner.train, BATCH)
    assert told(found) == ("cell", LINES["linear"], "net.2.linear.weight", False)


def test_a_step_that_the_loss_scale_skips_has_an_origin():
    w = cx.Param(jnp.float32(1))
    opt = cx.Optimizer({"w": w}, optax.sgd(0.1), loss_scale=True)
    found = cx.explain(opt.minimize, lambda: 8 * w[...].astype(jnp.float16))  # <half>
    assert (found.operation, found.source, found.backward) == ("mul", LINES["half"], True)


def test_the_wording():
    net = Bag(mlp=Layer(cx.Rng(0)))
    cx.write(net.mlp.linear, {"weight": jnp.eye(2), "bias": jnp.zeros(2)})
    assert str(cx.explain(net.mlp, jnp.array([[1.0, 2.0], [-100.25, 3.0]]))) == (
        f"NaN from log at {LINES['log']}, in Layer (forward): log(-0.25) at [1, 0].\n"
        "It reaches the result of Layer."
    )


@jax.custom_vjp
def steep(x):
    return x


steep.defvjp(lambda x: (x, x), lambda x, g: (g / x,))  # <bwd>


@jax.custom_jvp
def root(x):
    return jnp.sqrt(x)  # <root>


root.defjvp(lambda x, t: (root(x[0]), t[0] * lax.rsqrt(x[0])))  # <jvp>


def total(f):
    return lambda x: f(x).sum()  # <call>


@pytest.mark.sampled(8)
@pytest.mark.parametrize("grad", [cx.grad, jax.grad, cx.jacfwd])
@pytest.mark.parametrize(
    ("f", "x", "operation", "backward"),
    [
        (jnp.sqrt, -1.0, "sqrt", False),
        (jnp.sqrt, 0.0, "div", True),
        (lambda x: x**0.5, 0.0, "pow", True),
        (lambda x: x**0.5, -1.0, "pow", False),
        (lambda x: jnp.linalg.norm(x[None]), 0.0, "div", True),
        (jax.checkpoint(lambda x: jnp.log(x) ** 2), -1.0, "log", False),
        (jax.checkpoint(lambda x: jnp.sqrt(x) + 1), 0.0, "div", True),
        (root, -1.0, "rsqrt", True),
    ],
)
def test_backward_means_that_the_function_does_not_run_it(grad, f, x, operation, backward):
    found = cx.explain(grad(f), jnp.float32(x))
    if operation == "pow" and not backward:  # Its derivative is NaN too, by a pow of its own.
        assert cx.explain(f, jnp.float32(x)).backward is False
        found = cx.explain(cx.value_and_grad(f), jnp.float32(x))
    assert (found.operation, found.backward) == (operation, backward)


def test_custom_rules():
    for f, operation, rule in (steep, "div", "bwd"), (root, "rsqrt", "jvp"):
        found = cx.explain(cx.grad(total(f)), X**2)
        assert (found.operation, found.backward) == (operation, True)
        assert found.source in (LINES[rule], LINES["call"])  # As this version of JAX records it.
    assert told(cx.explain(root, X)) == ("sqrt", LINES["root"], "", False)


def test_what_is_masked_away_is_not_blamed():
    mask = cx.State(jnp.array([0.0, -jnp.inf, 0.0]))

    def f(x, top):
        harmless = jnp.where(x > 0, jnp.log(x), 0) + jax.nn.softmax(x + mask[...])
        mask.addupdate(1.0)
        both = jnp.concatenate([jnp.sqrt(x), jnp.log(top - x)])  # <both>
        return harmless + jnp.sort(jnp.log(x * x))[1:].sum() + both[jnp.array([0, 3, 5])]

    assert cx.explain(f, X, 5.0) is None
    assert cx.explain(cx.atomic(f), X, 5.0) is None
    assert told(cx.explain(f, X, 3.0)) == ("log", LINES["both"], "", False)


def test_a_mask_that_hides_nothing_from_the_gradient():
    found = cx.explain(cx.value_and_grad(total(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))), X[:2])
    assert (found.operation, found.backward) == ("sqrt", False)
    assert "Mask the operand too" in str(found)


def test_a_nan_outranks_an_inf_and_an_inf_is_the_cause_of_its_nan():
    assert cx.explain(lambda x: jnp.exp(100 * x).sum() + jnp.sqrt(x), X).operation == "sqrt"
    found = cx.explain(lambda x: jax.nn.softmax(jnp.where(x < 0, -jnp.inf, jnp.exp(100 * x))), X)
    assert found.operation == "exp" and "turns into NaN in sub" in str(found)
    found = cx.explain(lambda x: jax.nn.softmax(jnp.where(x > 9, x, -jnp.inf)), X)  # <blind>
    assert told(found)[:2] == ("sub", LINES["blind"]) and "sub(-inf, -inf)" in str(found)


def test_a_cell_that_held_an_inf_is_blamed_once_that_spreads():
    mask, out = cx.State(jnp.array([0.0, -jnp.inf])), cx.State(0.0)
    for wrap in cx.jit, cx.atomic:
        found = cx.explain(wrap(lambda: out.set(mask[...].sum())))
        assert (found.operation, found.path) == ("cell", "mask")


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("f", "operation", "words"),
    [
        (lambda x: lax.cond(x[0] > 0, jnp.sqrt, jnp.log, x), "sqrt", "sqrt(-1) at [1]"),
        (jax.vmap(lambda x: lax.cond(x < 0, jnp.cos, lambda x: 1 / x, x)), "div", "at [2]"),
        (
            lambda x: lax.while_loop(lambda x: x > -9, lambda x: x - 2 + 0 / x, x[0]),
            "div",
            "step 2 of a while_loop",
        ),
        (
            jax.vmap(lambda x: lax.while_loop(lambda x: x > 0, lambda x: jnp.log(x) - 1, x)),
            None,
            "",
        ),
        (lambda x: lax.scan(lambda c, x: (c, 1 / x), 0, x, reverse=True)[1], "div", "step 2 of a"),
        (lambda x: lax.scan(lambda c, x: (c, jnp.log(x)), 0, x)[1][2], "log", "step 2 of a scan"),
        (lambda x: lax.scan(lambda c, x: (c, jnp.log(x)), 0, x[:0])[1], None, ""),
        (lambda x: jnp.take(x, jnp.array([1, 7])), "gather", "out of range"),
        (lambda x: (1e5 * x).astype(jnp.float16), "convert_element_type", "4e+05"),
        (lambda x: (1e30 * x) @ (1e30 * x), "dot_general", "float32[3] from -1e+30 to 4e+30"),
        (lambda x: jnp.log(x.astype(jnp.bfloat16)), "log", "log(-1) at [1]"),
        (lambda x: 1 / (x * 1j), "div", "at [2]"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "cholesky", "NaN"),
        (lambda x: jnp.linalg.solve(jnp.diag(x), x + 1), "triangular_solve", ""),
        (lambda x: x + jnp.nan, "constant", "a constant"),
        (lambda x: jax.new_ref(jnp.log(x))[0], None, ""),
        (lambda x: jax.new_ref(jnp.log(x))[1], "log", "log(-1)"),
    ],
)
def test_kinds_of_operation(f, operation, words):
    found = cx.explain(f, X)
    assert (found and found.operation) == operation
    assert words in str(found)
    assert bool(jnp.isfinite(f(X)).all()) == (found is None)


class Ensemble(cx.Module):
    def __init__(self):
        rng = cx.Rng(0)
        self.members = cx.Stack(lambda: Layer(rng), 5)

    def __call__(self, mapper, x):
        return mapper(lambda member: member(x))(self.members)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "mapper", [cx.vmap, cx.smap, lambda f: cx.smap(f, batch_size=3, remat=True), cx.lmap]
)
def test_the_member_of_a_map(mapper):
    ensemble = Ensemble()
    for row in 1, 3:
        ensemble.members[row].gate[...] = 0.0
        found = cx.explain(cx.grad(lambda x: ensemble(mapper, x).sum()), BATCH)
        assert told(found) == ("div", LINES["sqrt"], f"members.{row}", True)
        ensemble.members[row].gate[...] = 1.0


@pytest.mark.long
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_steps(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        learner, x = Learner(), jax.device_put(BATCH, P("d"))
        learner.net[4].gate[...] = 0.0
        assert told(cx.explain(learner.train, x)) == ("div", LINES["sqrt"], "net.4", True)

        def on_device(x):
            x = lax.cond(x[0] > 0, jnp.log, jnp.abs, x)  # <device>
            return lax.psum(lax.scan(lambda c, x: (c, 2 * x), 0, x)[1], "d")

        mapped = cx.shard_map(on_device, in_specs=P("d"), out_specs=P())
        assert cx.explain(mapped, jax.device_put(jnp.array([-1.0, -2, 3, 4]), P("d"))) is None
        found = cx.explain(mapped, jax.device_put(jnp.array([-1.0, -2, 3, -4]), P("d")))
        assert told(found)[:2] == ("log", LINES["device"])
        assert "log(-4) at [1]" in str(found) and "device [1]" in str(found)


def test_no_debug_callback_fires_and_any_other_fires_once():
    fired = []

    def f(x):
        jax.debug.callback(lambda: fired.append("debug"))
        lax.scan(lambda c, x: (jax.debug.callback(fired.append, x), None), None, x)
        return jax.pure_callback(lambda x: fired.append("pure") or x, x, jnp.log(x))

    assert cx.explain(f, X).operation == "log"
    jax.effects_barrier()
    assert fired == ["pure"]


def test_a_check_is_explained_by_what_it_tested():
    def f(x):
        return jnp.sqrt(x), jnp.log(x + 1)

    assert cx.explain(cx.atomic(f, check=lambda y: (y[1] > -9).all()), X).operation == "log"
    assert cx.explain(cx.atomic(jnp.cos, check=lambda y: y[0] > 2), X).operation == "check"


@pytest.mark.parametrize("setting", [jax.disable_jit, jax.debug_nans])
def test_other_ways_to_debug_do_not_disturb_it(setting):
    with setting(True):
        assert cx.explain(cx.jit(jnp.log), X).operation == "log"


def test_it_needs_no_new_trace_of_a_step():
    step = cx.jit(jnp.log, max_traces=1)
    step(X)
    assert cx.explain(step, X).operation == "log"


def test_it_needs_values():
    with pytest.raises(RuntimeError, match="outside every transform"):
        jax.jit(lambda x: cx.explain(jnp.log, x))(X)


class Gambler(cx.Module):
    """About one call in three fails."""

    def __init__(self, rng):
        self.rng, self.w = rng, cx.Param(0.0)

    def bet(self):
        self.w.addupdate(jnp.log(jax.random.uniform(self.rng()) - 0.3))  # <bet>

    step = cx.jit(cx.atomic(bet))


def refusals(step, count=12):
    """Each verdict that is not ok."""
    verdicts = (step()[1] for _ in range(count))
    return (verdict for verdict in verdicts if not verdict.ok.all())


def test_a_verdict_has_the_keys_of_its_call():
    gambler, seen = Gambler(cx.Rng(0)), set()
    for verdict in refusals(gambler.step):
        twin = pickle.loads(pickle.dumps(verdict))
        answers = verdict.explain(gambler.step), twin.explain(gambler.bet)
        assert {told(found) for found in answers} == {("log", LINES["bet"], "", False)}
        seen |= {str(found).splitlines()[0] for found in answers}
        seen.add(cx.explain(gambler.step) is None)
    assert True in seen and len(seen) > 3


@pytest.mark.long
def test_the_keys_of_members_and_of_devices():
    rng = cx.Rng(0)
    gamblers, shared = cx.Stack(lambda: Gambler(cx.Rng(rng())), 2), Gambler(rng)
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))

    def together():
        draw = jnp.log(jax.random.uniform(shared.rng()) - 0.2)
        shared.w.addupdate(lax.pmean(draw, "d"))

    steps = [
        lambda: cx.vmap(Gambler.step)(gamblers),
        cx.vmap(cx.atomic(together), axis_name="d", axis_size=2, out_axes=None),
        cx.shard_map(cx.atomic(together), mesh=mesh, in_specs=(), out_specs=P()),
    ]
    for i, step in enumerate(map(cx.jit, steps)):
        with jax.set_mesh(mesh if i == 2 else None):
            if i == 2:
                cx.shard(shared, lambda path, cell: P())
            found = [verdict.explain(step).operation for verdict in refusals(step)]
        assert len(found) > 1 and set(found) == {"log"}


def test_a_fault_that_does_not_come_back_is_said_to_be_so():
    w = cx.Param(1.0)
    step = cx.atomic(lambda x: w.set(jnp.log(x)))
    found = step(-1.0)[1].explain(step, 1.0)
    assert found.operation is None and "did not come back" in str(found)
    assert step(1.0)[1].explain(step, 1.0) is None


def test_a_verdict_refuses_a_function_with_other_keys():
    gambler, other = Gambler(cx.Rng(0)), cx.Rng(1)
    with pytest.raises(ValueError, match="draws from other keys"):
        gambler.step()[1].explain(lambda: (gambler.rng(), other()))


def test_culprits_have_paths():
    @dataclasses.dataclass
    class Pair(cx.Module):
        layers: list

        def divide(self):
            for layer in self.layers:
                layer.bias[...] /= 0

        step = cx.jit(cx.atomic(divide))

    pair = Pair([cx.nn.Linear(1, 1, rng=cx.Rng(i)) for i in range(2)])
    for step in pair.step, cx.atomic(pair.divide), cx.atomic(lambda: pair.divide()):
        first, second = step()[1].culprits()
        assert first.startswith("Linear.bias (created at test_explain.py:")
        assert first.endswith(") at layers.0.bias") and second.endswith(") at layers.1.bias")


def test_a_model_of_another_library():
    eqx = pytest.importorskip("equinox")

    class Wrapped(cx.Module):
        def __init__(self):
            mlp = eqx.nn.MLP(3, 1, 4, 1, lambda x: jnp.log(x - 9), key=jax.random.key(0))  # <eqx>
            self.model = cx.wrap(mlp)

        def __call__(self, x):
            return cx.read(self.model)(x)

    assert told(cx.explain(Wrapped(), X)) == ("log", LINES["eqx"], "", False)
