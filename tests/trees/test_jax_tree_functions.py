"""JAX's tree functions see nothing in a live model. Those that look for its arrays warn."""

import operator
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import treescope
from jax import lax, tree_util
from jax.flatten_util import ravel_pytree
from support import Bag

import cellax as cx

# Each on one line, which the warning must name.
USES = {
    "leaves": lambda m: jax.tree.leaves(m),
    "tree_leaves": lambda m: tree_util.tree_leaves(tree=m, is_leaf=eqx.is_array),
    "leaves_with_path": lambda m: jax.tree.leaves_with_path(m),
    "tree_leaves_with_path": lambda m: tree_util.tree_leaves_with_path(m),
    "reduce": lambda m: jax.tree.reduce(lambda n, x: n + x.size, m, 0),
    "tree_reduce": lambda m: tree_util.tree_reduce(operator.add, m),
    "all": lambda m: jax.tree.all(m),
    "tree_all": lambda m: tree_util.tree_all(m),
    "stop_gradient": lambda m: lax.stop_gradient(m),
    "ravel_pytree": lambda m: ravel_pytree(m),
    "tree_size": lambda m: optax.tree.size(m),
}


def net():
    return Bag(w=cx.Param(2.0))


LIVE = {
    "module": net,
    "cell": lambda: cx.Param(2.0),
    "view": lambda: cx.view(net(), dtype=jnp.bfloat16),
    "view of a cell": lambda: cx.view(net(), stop_gradient=True).w,
    "stack": lambda: cx.Stack(net, 2),
    "member": lambda: cx.Stack(net, 2)[0],
    "optimiser": lambda: cx.Optimizer(net(), optax.sgd(0.1)),
    "slow copy": lambda: cx.SlowModel(net()),
    "jitted module": lambda: cx.jit(cx.nn.LayerNorm(1)),
}


@pytest.mark.parametrize("kind", LIVE)
def test_each_function_warns_once_at_the_callers_line(kind):
    model = LIVE[kind]()
    for name, use in USES.items():
        advice = rf"^{name} sees none.*cx\.read\(model\).*cx\.view\(model, stop_gradient=True\)"
        with pytest.warns(cx.CellWarning, match=advice) as caught:
            use(model)
        assert [(w.filename, w.lineno) for w in caught] == [(__file__, use.__code__.co_firstlineno)]


def test_it_warns_under_a_trace():
    model = net()
    with pytest.warns(cx.CellWarning, match="stop_gradient sees none"):
        cx.inspect(cx.grad(lambda: lax.stop_gradient(model).w[...], wrt=model))


def test_what_hides_no_cell_does_not_warn():
    model = net()
    for tree in cx.read(model), Bag(size=3), cx.read(Bag(size=3)), cx.jit(lambda: model.w[...]):
        for use in USES.values():
            use(tree)


# Treescope reads all of NumPy's names, the deprecated ones too.
@pytest.mark.filterwarnings("ignore:The chararray class", "ignore:`NBitBase` is deprecated")
def test_correct_uses_of_a_live_model_do_not_warn():
    model, x = net(), jnp.float32(3)
    assert jax.tree.map(lambda leaf: leaf, model) is model
    assert jax.tree.unflatten(*reversed(jax.tree.flatten(model))) is model
    assert jax.tree.leaves(model, lambda node: isinstance(node, cx.Module)) == [model]
    assert lax.stop_gradient((model, x))[1] == 3 and len(jax.tree.leaves({"m": model, "x": x})) == 2
    assert jax.block_until_ready(model) is model and jax.eval_shape(lambda m: m, model) is model
    assert jax.jit(lambda m: m.w[...])(model) == jax.jit(lambda: model.w[...])() == 2
    assert lax.scan(lambda m, _: (m, m.w[...]), model, length=1)[1] == 2
    assert "Bag" in treescope.render_to_text(model) and "Bag" in eqx.tree_pformat(model)


class Holder(eqx.Module):
    gain: jax.Array
    given: Bag
    static: Bag = eqx.field(static=True)
    derived: Bag = eqx.field(init=False)

    def __post_init__(self):
        self.derived = self.given

    def __call__(self):
        return self.gain * self.given.w[...] * self.static.w[...]


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")  # Equinox's own.
def test_equinox_holds_and_passes_a_live_model_without_a_warning():
    model, x = net(), jnp.float32(3)
    holder = Holder(x, model, model)
    assert eqx.filter_jit(lambda m: m.w[...])(model) == 2
    assert (
        eqx.filter_jit(eqx.filter_grad(lambda x, h, m: x * h() * m.w[...]))(x, holder, model) == 24
    )
    assert eqx.combine(*eqx.partition(holder, eqx.is_inexact_array))() == 12
    assert eqx.combine(*eqx.partition(model, eqx.is_array)) is model


@pytest.mark.long
def test_orbax_saves_and_restores_a_models_values_without_a_warning(tmp_path):
    ocp, model, twin = pytest.importorskip("orbax.checkpoint"), net(), Bag(w=cx.Param(0.0))
    with warnings.catch_warnings(action="ignore"), ocp.StandardCheckpointer() as checkpointer:
        warnings.simplefilter("error", cx.CellWarning)
        checkpointer.save(tmp_path / "run", cx.read(cx.cells(model)))
        cx.write(twin, checkpointer.restore(tmp_path / "run", cx.read(cx.cells(twin))))
    assert twin.w[...] == 2
