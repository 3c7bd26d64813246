"""Optimiser state and slow copies that lie apart from their parameters."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from support import assert_close, normal, state_of

import cellax as cx


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    size = min(4, jax.device_count())
    mesh = jax.make_mesh((size,), ("d",), (getattr(jax.sharding.AxisType, request.param),))
    with jax.set_mesh(mesh):
        yield mesh


class Learner(cx.Module):
    def __init__(self):
        self.net = cx.nn.Linear(8, 8, rng=cx.Rng(0))
        self.opt = cx.Optimizer(
            self.net, optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))
        )
        self.slow = cx.SlowModel(self.net, rate=0.5)

    @cx.jit
    @cx.atomic
    def train(self, x):
        loss = self.opt.minimize(lambda: jnp.mean(self.net(x) ** 2))
        self.slow.update()
        return loss


def trained(learner):
    losses = [learner.train(normal(4, 8, seed=i))[0] for i in range(2)]
    learner.opt.reset()
    return [*losses, learner.train(normal(4, 8))[0]], state_of(learner)


def pieces(cell):
    return cell.sharding.shard_shape(cell.shape)


@pytest.fixture(scope="module")
def on_one_device():
    return jax.device_get(jax.tree.leaves(trained(Learner())))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("build", ["shard", "create_sharded"])
def test_slots_are_split_while_the_weights_are_replicated(on_one_device, mesh, build):
    def slots(path, cell):
        assert cell.ndim and not path.startswith("net")
        return None if path.endswith("bias") else P("d")

    given = Learner() if build == "shard" else Learner
    learner = getattr(cx, build)(given, lambda *_: P(), slots=slots)
    assert_close(jax.tree.leaves(trained(learner)), on_one_device)
    mu = learner.opt.state[1][0].mu
    assert pieces(mu["weight"]) == pieces(learner.slow.weight) == (8 // mesh.size, 8)
    assert (pieces(learner.net.weight), pieces(mu["bias"])) == ((8, 8), (8,))


def test_slots_in_host_memory(on_one_device, mesh):
    def place():
        host = jax.NamedSharding(mesh, P("d"), memory_kind="pinned_host")
        return cx.shard(Learner(), lambda *_: P(), slots=lambda *_: host)

    if jax.__version_info__ < (0, 12):
        with pytest.raises(ValueError, match="no refs in host memory"):
            place()
        return
    learner = place()
    assert_close(jax.tree.leaves(trained(learner)), on_one_device)
    assert learner.opt.state[1][0].mu["weight"].sharding.memory_kind == "pinned_host"
    learner.slow.bias[1] = 0.0
    assert learner.slow(jnp.zeros(8)).sum() == pytest.approx(learner.slow.bias[...].sum())


def test_an_optimiser_alone_goes_by_the_rule_unless_its_parameters_were_placed(mesh):
    learner = Learner()
    cx.shard(learner.opt, lambda path, cell: P("d"))
    assert pieces(learner.opt.state[1][0].mu["weight"]) == (8 // mesh.size, 8)
    cx.shard(learner.net, lambda path, cell: P(*[None] * (cell.ndim - 1), "d"))
    cx.shard(learner.opt, lambda path, cell: pytest.fail("The rule is not asked."))
    assert pieces(learner.opt.state[1][0].mu["weight"]) == (8, 8 // mesh.size)
