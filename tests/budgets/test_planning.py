"""Steps that differ from their bare loop, compilers that refuse, and the reuse of choices."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType
from support import assert_close, compiles, normal

import cellax as cx
from cellax.private_jax import internals

MB = 2**20


def temp(fn, *args):
    return cx.inspect(fn, *args).temp_bytes


def on_mesh(kind=AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((8,), ("d",), (kind,)))


class Block(cx.Module):
    def __init__(self, width=16, hidden=512):
        self.up, self.down = cx.Param(normal(width, hidden)), cx.Param(normal(hidden, width) / 99)

    def __call__(self, x):
        return x + jnp.tanh(x @ self.up[...]) @ self.down[...]


def test_a_map_that_rewrites_a_stack():
    matrices = cx.State(jnp.ones((100, 64, 64)))
    square = cx.smap(lambda m: m.set(m[...] @ m[...]), memory=MB // 4)
    assert 0 < temp(square, matrices) <= MB // 4


def test_a_gradient_that_flows_only_through_a_cell():
    block, hidden = Block(), cx.Cell(jnp.ones((128, 16)))

    def loss():
        cx.scan(lambda *_: (None, hidden.set(block(hidden[...]))), None, length=60, memory=3 * MB)
        return (hidden[...] ** 2).sum()

    assert temp(cx.grad(loss, wrt=block)) <= 3 * MB


def test_a_choice_does_not_pass_to_another_policy():
    block = Block()

    def loss(x, policy):
        last, _ = cx.scan(lambda x, _: (block(x), None), x, length=60, memory=5 * MB, policy=policy)
        return (last**2).sum()

    for policy in None, jax.checkpoint_policies.dots_saveable:
        assert temp(cx.grad(loss, wrt=block), jnp.ones((128, 16)), policy) <= 5 * MB


def test_a_choice_does_not_pass_to_another_unroll():
    f, x = Block(), jnp.ones((999, 16))
    cx.inspect(cx.smap(f, memory=MB // 8), x)
    with compiles() as seen:
        cx.inspect(cx.smap(f, memory=MB // 8, unroll=3), x)
    assert seen


def test_a_repeated_call_lowers_one_trial_and_compiles_none():
    layers, x = cx.LayerScan(Block, 9, memory="1GB"), jnp.ones((4, 16))
    cx.inspect(layers, x)
    with compiles() as seen, mock.patch.object(internals, "lower", wraps=internals.lower) as lower:
        cx.inspect(layers, x)
    assert lower.call_count == 1 and not seen


@pytest.mark.parametrize("spec", [P(), P("d"), P(None, "d")], ids=str)
def test_a_batch_on_automatic_axes_is_never_gathered_whole(spec):
    with on_mesh():
        w, x = normal(64, 64), jax.device_put(normal(16_000, 64), spec)
        mapped = cx.smap(lambda x: x + jnp.tanh(x @ w), memory=MB // 4)
        assert temp(mapped, x) <= MB // 4 < x.nbytes // 8


def test_a_batch_on_explicit_axes_is_planned_for_each_device():
    with on_mesh(AxisType.Explicit):
        f, x = Block(), jax.device_put(normal(8000, 16), P("d"))
        assert temp(cx.smap(f, memory=3 * MB), x) == temp(cx.vmap(f), x) <= 3 * MB


def test_the_gradient_of_unrolled_batches_on_explicit_axes():
    with on_mesh(AxisType.Explicit):
        x = jax.device_put(normal(24), P("d"))
        mapped = cx.smap(jnp.sin, batch_size=2, unroll=2, remat=True)
        assert_close(cx.grad(lambda x: mapped(x).sum())(x), jnp.cos(x))


class Centred(cx.Module):
    def __init__(self):
        self.gain = cx.Param(2.0)

    def __call__(self, x):
        return self.gain[...] * x - jax.lax.pmean(x, "d") + jax.lax.axis_index("d")


def centred_twice(x):
    for _ in range(2):
        x = 2 * x - x.mean(0, keepdims=True) + jnp.arange(8.0)[:, None]
    return x


@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives_inside_shard_map(check_vma):
    mesh = jax.make_mesh((8,), ("d",), (AxisType.Auto,))
    with jax.set_mesh(mesh):
        layers = cx.LayerScan(Centred, 2, memory="1MB")
    mapped = cx.shard_map(layers, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=check_vma)
    assert_close(
        mapped(jax.device_put(normal(8, 3), jax.NamedSharding(mesh, P("d")))),
        centred_twice(normal(8, 3)),
    )


def test_a_shard_map_over_some_of_the_axes():
    with jax.set_mesh(jax.make_mesh((4, 2), ("d", "m"), (AxisType.Auto,) * 2)):
        inner = cx.smap(lambda x: jax.lax.psum(x, "d"), memory="1MB")
        mapped = cx.shard_map(inner, in_specs=P("d"), out_specs=P(), axis_names={"d"})
        assert_close(
            mapped(jax.device_put(normal(8, 2), P("d"))), normal(8, 2).reshape(4, 2, 2).sum(0)
        )


@pytest.mark.parametrize("vmap", [cx.vmap, jax.vmap])
def test_collectives_inside_a_named_vmap(vmap):
    layers = cx.LayerScan(Centred, 2, memory="1MB")
    mapped = vmap(lambda x: layers(x), axis_name="d")
    assert_close(mapped(normal(8, 3)), centred_twice(normal(8, 3)))


def test_values_on_a_mesh_for_cells_that_are_not():
    layers, x = cx.LayerScan(Block, 2, memory="1MB"), normal(8, 16)
    expected, values = layers(x), cx.read(cx.cells(layers))
    with on_mesh():
        values, x = jax.device_put(values, P()), jax.device_put(x, P("d"))
        assert_close(jax.jit(cx.pure(layers, layers))(values, x)[0], expected, 1e-4)


def test_tracing_for_more_devices_than_there_are():
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((16,), ("d",), (AxisType.Auto,))):
        x = jax.ShapeDtypeStruct((32,), jnp.float32)
        assert jax.eval_shape(cx.smap(jnp.sin, memory="1MB"), x).shape == (32,)


def compiler_refuses(monkeypatch, above, message="RESOURCE_EXHAUSTED: the device is too small"):
    real = jax.stages.Lowered.compile

    def compile_if_small(lowered):
        compiled = real(lowered)
        if compiled.memory_analysis().temp_size_in_bytes > above:
            raise jax.errors.JaxRuntimeError(message)
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_if_small)


def test_a_batch_that_the_compiler_refuses_does_not_fit(monkeypatch):
    compiler_refuses(monkeypatch, above=4 * MB)
    mapped, x = cx.smap(Block(), memory=MB), jnp.ones((5000, 16))
    with compiles() as seen:
        cx.inspect(mapped, x)
    assert len(seen) <= 4 and MB // 2 < temp(mapped, x) <= MB


def test_a_level_that_the_compiler_refuses_does_not_fit(monkeypatch):
    compiler_refuses(monkeypatch, above=4 * MB)
    layers = cx.LayerScan(Block, 40, memory="1GB")
    assert temp(cx.grad(lambda x: layers(x).sum(), wrt=layers), jnp.ones((128, 16))) <= 4 * MB


def test_a_compiler_that_refuses_every_setting(monkeypatch):
    compiler_refuses(monkeypatch, above=0)
    with pytest.raises(ValueError, match="At every batch_size, the compiler finds it too large"):
        cx.smap(Block(), memory="1GB")(jnp.ones((7, 16)))


def test_any_other_error_of_the_compiler_is_raised(monkeypatch):
    compiler_refuses(monkeypatch, above=0, message="INTERNAL: a fault")
    with pytest.raises(jax.errors.JaxRuntimeError, match="a fault"):
        cx.smap(Block(), memory="1GB")(jnp.ones((7, 16)))
