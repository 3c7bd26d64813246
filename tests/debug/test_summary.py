"""`flops`, `summary()` and abstract arguments, against arithmetic, and Treescope's display."""

import jax
import jax.numpy as jnp
import optax
import pytest
import treescope

import cellax as cx
from cellax.core import pending

BATCH = jax.ShapeDtypeStruct((5, 4), jnp.float32)
NUMPY_WARNS_OF_TREESCOPE = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Block(cx.Module):
    def __init__(self, rng):
        self.up, self.down = cx.nn.Linear(8, 16, rng=rng), cx.nn.Linear(16, 8, rng=rng)

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


class Net(cx.Module):
    def __init__(self):
        rng = cx.Rng(0)
        self.stem = cx.nn.Linear(4, 8, rng=rng)
        self.blocks = cx.LayerScan(lambda: Block(rng), 3)
        self.again, self.idle = self.stem, cx.nn.BatchNorm(8)

    def __call__(self, x):
        return self.blocks(self.stem(x))


def rows_of(inspection):
    lines = [line.split() for line in inspection.summary().splitlines()[1:]]
    return {(*words[:-3],): [int(x.replace(",", "")) for x in words[-3:]] for words in lines}


STEM, UP = 2 * 5 * 4 * 8, 3 * 2 * 5 * 8 * 16


@pytest.mark.parametrize("make", [Net, lambda: cx.lazy(Net)], ids=["built", "lazy"])
def test_a_row_for_each_module(make):
    found = cx.inspect(make(), BATCH)
    blocks, count = 3 * (144 + 136), 40 + 3 * (144 + 136) + 16
    whole = [count, 4 * (count + 17), STEM + 2 * UP]
    assert found.flops == STEM + 2 * UP
    assert rows_of(found) == {
        ("(root)", "Net"): whole,
        ("stem", "Linear"): [40, 160, STEM],
        ("blocks", "LayerScan"): [blocks, 4 * blocks, 2 * UP],
        ("blocks", "Block"): [blocks, 4 * blocks, 2 * UP],
        ("blocks.up", "Linear"): [3 * 144, 12 * 144, UP],
        ("blocks.down", "Linear"): [3 * 136, 12 * 136, UP],
        ("idle", "BatchNorm"): [16, 4 * 33, 0],
        ("Total",): whole,
    }


def test_a_step_counts_the_backward_pass_of_a_view_and_names_its_modules():
    net = Net()
    opt = cx.Optimizer(net, optax.adam(1e-3))

    @cx.jit
    @cx.atomic
    def step(x):
        return opt.minimize(lambda: cx.view(net, dtype=jnp.bfloat16)(x).sum())

    rows = rows_of(cx.inspect(step, BATCH))
    assert rows["net.stem", "Linear"] == [40, 160, 2 * STEM]  # The batch needs no gradient.
    assert rows["net.blocks.up", "Linear"][2] == 3 * UP
    assert rows["opt", "Optimizer"] == [0, 8 * rows["net", "Net"][0] + 4, 0]


LAYER = cx.nn.Linear(4, 2, rng=cx.Rng(0))


def helper(x):
    return LAYER(x)


def test_a_module_that_no_variable_shows_and_work_outside_modules():
    rows = rows_of(cx.inspect(lambda x: helper(x).T @ x, BATCH))
    assert rows == {("(root)", "Linear"): [10, 40, 80], ("Total",): [10, 40, 160]}
    assert rows_of(cx.inspect(lambda x: x.T @ x, BATCH)) == {("Total",): [0, 0, 160]}


def test_abstract_arguments_give_what_arrays_give():
    loss = cx.grad(lambda x, scale: scale * Net()(x["rows"]).sum())
    abstract, real = (cx.inspect(loss, {"rows": x}, 2) for x in (BATCH, jnp.ones((5, 4))))
    assert (abstract.temp_bytes, abstract.flops) == (real.temp_bytes, real.flops)


@NUMPY_WARNS_OF_TREESCOPE
def test_treescope_shows_attributes_and_values():
    layer = cx.nn.Linear(2, 1, rng=cx.Rng(0))
    layer.bias[...] = 7.25
    slow, wrapped = cx.SlowModel(layer, rate=0.1), cx.wrap({"w": jnp.array([3.5])})
    for tree in (layer, cx.read(layer), cx.view(layer, dtype=jnp.bfloat16), slow):
        text = treescope.render_to_text(tree)
        assert "bias" in text and "7.25" in text
    assert "3.5" in treescope.render_to_text(wrapped)
    assert "running_mean" in treescope.render_to_html(Net(), compressed=False)


@NUMPY_WARNS_OF_TREESCOPE
def test_treescope_leaves_a_lazy_model_empty():
    net = cx.lazy(Net)
    assert "float32[8, 4]" in treescope.render_to_text(net).replace("8,4", "8, 4")
    assert pending.is_pending(net.stem.weight._ref)
