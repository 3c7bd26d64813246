"""Rows of a stack, against a list of separate members."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from safetensors.numpy import save_file
from samples import Noisy, X
from support import Bag, assert_close, bytes_of, normal, state_of

import cellax as cx


def noisy(count=6, kind=cx.LayerScan):
    seeds = iter(range(count))
    return kind(lambda: Noisy(cx.Rng(next(seeds))), count)


def linears(count=6):
    rng = cx.Rng(0)
    return cx.LayerScan(lambda: cx.nn.Linear(3, 3, rng=rng), count)


def counters(count=4, **options):
    return cx.Stack(lambda: {"n": cx.State(jnp.zeros(2), **options)}, count)


@pytest.mark.parametrize("how", ["eager", "jit", "traced"])
def test_a_member_reads_writes_and_draws_as_in_a_list(how):
    stack = noisy(3)
    members = stack.unstack()
    call = {
        "eager": lambda i: stack[i](X),
        "jit": lambda i: cx.jit(lambda member: member(X))(stack[i]),
        "traced": cx.jit(lambda i: stack[i](X)),
    }[how]
    for i in 1, -1, 1:
        assert_close(call(i), members[i](X))
    assert type(stack[0]) is Noisy and len(list(stack)) == 3
    assert_close(state_of(stack.unstack()), state_of(members))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("index", [slice(2), slice(None, None, -2), [4, 0], slice(0, 0)])
def test_a_stack_of_rows_runs_and_has_gradients_as_a_list(index):
    stack = noisy()
    members = stack.unstack()
    chosen = members[index] if isinstance(index, slice) else [members[i] for i in index]

    def by_loop(x):
        for member in chosen:
            x = member(x)
        return jnp.sin(x).sum()

    assert type(stack[index]) is cx.LayerScan and len(stack[index]) == len(chosen)
    grads = cx.jit(cx.grad(lambda: jnp.sin(stack[index](X)).sum(), wrt=stack))()
    expected = cx.jit(cx.grad(by_loop, wrt=members))(X)
    for path, rows in grads.items():
        assert_close(rows, jnp.stack([expected[f"{i}.{path}"] for i in range(6)]), 1e-4)
    assert_close(state_of(stack.unstack()), state_of(members))


def test_a_map_over_an_index_adds_up_the_gradients_of_a_row_that_repeats():
    ensemble, ids, x = linears(), jnp.array([4, 1, 4]), normal(3)
    members = ensemble.unstack()
    run = cx.vmap(lambda i: ensemble[i](x))
    assert_close(run(ids), jnp.stack([members[i](x) for i in ids]))
    grads = cx.grad(lambda: run(ids).sum(), wrt=ensemble)()
    assert grads["bias"][:, 0].tolist() == [0, 1, 0, 0, 2, 0]


def split_over_two(fn):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    return cx.shard_map(fn, mesh=mesh, in_specs=P("d"), out_specs=None)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("mapper", [cx.vmap, cx.smap, cx.lmap, split_over_two])
@pytest.mark.parametrize("traced", [False, True])
def test_the_maps_write_to_rows(mapper, traced):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))):
        stack = counters()

        def add(ids):
            mapper(lambda member, x: member["n"].addupdate(x.sum()))(stack[ids], jnp.arange(1.0, 3))

        (cx.jit(add) if traced else add)(np.array([3, 0]))
    assert np.asarray(stack.n)[:, 0].tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("mapper", [cx.vmap, cx.smap])
def test_a_write_through_an_index_that_differs_needs_a_sum(mapper):
    def count(stack, ids, axis=0):
        mapper(lambda i, _: stack[i]["n"].addupdate(1), (axis, 0))(ids, jnp.ones(3))
        return stack.n[:, 0].tolist()

    assert count(counters(merge="sum"), jnp.array([3, 1, 3])) == [0, 1, 0, 2]
    assert count(counters(merge="mean"), jnp.int32(2), None) == [0, 0, 1, 0]
    for merge in None, "mean":
        with pytest.raises(ValueError, match=r"Stack\.n \(created"):
            count(stack := counters(merge=merge), jnp.array([3, 1, 3]))
        assert not stack.n[...].any()


def test_the_same_traced_index_for_all_members_may_write_a_mean():
    stack = counters(merge="mean")
    cx.jit(lambda i: cx.vmap(stack[i]["n"].set)(jnp.array([1.0, 3.0])))(1)
    assert stack.n[:, 0].tolist() == [0, 2, 0, 0]


INDICES = [0, (slice(None), 1), (np.array([1, 1]), slice(None)), np.array([True, False]), ...]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("idx", INDICES)
@pytest.mark.parametrize("choice", [1, slice(1, 3), [2, 0]])
def test_an_index_into_rows_is_numpys(choice, idx):
    expected = np.arange(12.0, dtype="f4").reshape(3, 2, 2)
    stack = cx.Stack.of(map(cx.Cell, expected))
    rows, part = cx.cells(stack[choice])[""], expected[choice].copy()
    assert_close(rows[idx], jnp.asarray(part[idx]))
    rows.addupdate(10.0, idx), np.add.at(part, np.index_exp[idx], 10.0)
    assert_close(rows[...], jnp.asarray(part))
    rows[idx] = part[idx] = -1.0
    expected[choice] = part
    assert_close(cx.cells(stack)[""][...], jnp.asarray(expected))


def test_rows_of_rows_of_views_of_a_stack_of_stacks():
    rng = cx.Rng(0)
    grid = cx.Stack(lambda: cx.LayerScan(lambda: cx.nn.Linear(3, 3, rng=rng), 3), 4)
    narrow = jnp.bfloat16
    expected = grid.weight[2, 1].astype(narrow)
    assert_close(cx.view(grid, dtype=narrow)[1:][1][1].weight[...], expected, 0)
    assert_close(cx.view(grid[2], dtype=narrow)[1].weight[...], expected, 0)
    assert_close(grid[2][:2](X), grid.unstack()[2][1](grid.unstack()[2][0](X)))


def test_assigning_a_member_copies_its_values_but_not_its_keys():
    population = noisy(3, cx.Stack)
    keys = population.drop.rng[...]
    population[2] = population[0]
    population[1] = cx.read(population[0])
    assert (population.linear.weight[...] == population.linear.weight[0][None]).all()
    assert (population.drop.rng[...] == keys).all() and (population[2](X) != population[0](X)).any()
    before = bytes_of(population)
    with pytest.raises(ValueError, match=r"do not both have \['bias'"):
        population[0] = cx.nn.Linear(3, 3, rng=cx.Rng(0))
    assert bytes_of(population) == before


LOSSES = {
    "its rows": lambda member, _: jnp.mean(member.net(X) ** 2),
    "jitted": lambda member, _: jnp.mean(cx.jit(lambda net: net(X))(member.net) ** 2),
    "also by the stack": lambda member, bias: jnp.mean(member.net(X) ** 2) + bias()[0] ** 2,
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_member_with_an_optimiser_trains_its_own_row(loss):
    def learner(rng):
        net = cx.nn.Linear(3, 1, rng=rng)
        search = optax.scale_by_backtracking_linesearch(5)
        return Bag(net=net, opt=cx.Optimizer(net, optax.chain(optax.sgd(2.0, 0.9), search)))

    def train(member, bias):
        return member.opt.minimize(lambda: LOSSES[loss](member, bias))

    rng = cx.Rng(0)
    population = cx.Stack(lambda: learner(rng), 2)
    members = population.unstack()
    actual = train(population[1], lambda: population.net.bias[1])
    assert_close(actual, train(members[1], members[1].net.bias.get))
    assert_close(state_of(population.unstack()), state_of(members), 1e-4)


def test_the_step_of_a_member_needs_no_room_for_the_gradient_of_the_stack():
    def learner():
        w = cx.Param(jnp.ones((64, 64)))
        return Bag(w=w, opt=cx.Optimizer(w, optax.adam(0.1)))

    def step(i):
        member = population[i]
        return member.opt.minimize(lambda: jnp.sum(jnp.tanh(member.w[...]) ** 2))

    population = cx.Stack(learner, 50)
    assert cx.inspect(step, jnp.int32(3)).temp_bytes < 10 * 4 * 64 * 64


def test_rows_are_read_written_and_saved_and_not_listed_twice(tmp_path):
    stack, fresh = linears(), cx.nn.Linear(3, 3, rng=cx.Rng(9))
    assert list(cx.cells(Bag(first=stack[0], all=stack))) == ["all.weight", "all.bias"]
    assert list(cx.cells(stack[:2], cx.Param)) == ["weight", "bias"]
    cx.write(stack[1], cx.read(fresh))
    cx.save(tmp_path / "row", stack[1])
    cx.load(tmp_path / "row", stack[4])
    assert bytes_of(stack.unstack()[4]) == bytes_of(fresh) != bytes_of(stack[3])
    both = Bag(first=stack[0], all=stack)
    cx.write(both, cx.read(both))
    assert bytes_of(cx.Stack.of([stack[4], stack[1]])[1]) == bytes_of(fresh)


def test_equal_rows_share_a_trace_and_a_step_copies_no_stack():
    stack = cx.Stack(lambda: {"w": cx.Param(jnp.ones((64, 64)))}, 100)

    def step(member):
        member["w"][...] = jnp.tanh(member["w"][...] @ member["w"][...])

    once = cx.jit(step, max_traces=1)
    for index in 99, -1, np.int64(99), jnp.int32(99):
        once(stack[index])
    assert cx.inspect(lambda i: step(stack[i]), jnp.int32(3)).temp_bytes < 4 * 4 * 64 * 64


def test_what_rows_cannot_do_is_explained():
    stack = linears()
    for call in [
        lambda rows: cx.Optimizer(rows, optax.sgd(0.1)),
        lambda rows: cx.grad(lambda: 0.0, wrt=rows)(),
        lambda rows: cx.shard(rows, lambda *_: P()),
        lambda rows: cx.pure(rows, rows),
        cx.SlowModel,
    ]:
        with pytest.raises(TypeError, match=r"'weight' is only rows of Linear\.weight.*unstack"):
            call(stack[1])
    before = bytes_of(stack)
    for error, words, call in [
        (IndexError, "6 is out of range", lambda: stack[6]),
        (IndexError, "-7 is out of range", lambda: stack[[0, -7]]),
        (TypeError, "integer, a slice", lambda: stack["weight"]),
        (TypeError, "known bounds", lambda: cx.jit(lambda i: stack[:i])(2)),
        (ValueError, "repeat", lambda: cx.vmap(lambda m: m.bias.addupdate(1))(stack[[1, 1]])),
        (ValueError, "whole", lambda: cx.vmap(lambda m: m.bias.set(stack.bias[0]))(stack[:2])),
        (TypeError, "its own stack", lambda: cx.Stack(lambda: [s := linears(), s[0]], 2)),
        (TypeError, "scalar", lambda: len(cx.State(0))),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert bytes_of(stack) == before


def test_assigning_a_snapshot_loses_no_digits_through_a_kept_view():
    def member():
        w = cx.Param(1.001)
        return Bag(narrow=cx.view(w, dtype=jnp.bfloat16), w=w)

    stack = cx.Stack(member, 2)
    stack.w[1] = 2.002
    stack[0] = cx.read(stack[1])
    assert (stack.w[...] == np.float32(2.002)).all()


@pytest.mark.parametrize("loop", [cx.vmap, lambda f: lambda xs: cx.scan(f, None, xs)])
def test_each_addition_lands_in_a_traced_row_that_repeats(loop):
    def add(*arguments):
        arguments[-1]["n"].addupdate(1.0)
        return None, None

    stack = counters(merge="sum")
    stack.n[0] = jnp.inf
    cx.jit(lambda ids: loop(add)(stack[ids]))(jnp.array([1, 3, 1, 0, -3]))
    assert stack.n[:, 0].tolist() == [np.inf, 3, 0, 1]


def test_rows_of_a_snapshot_do_not_outlive_their_trace():
    snapshot = cx.read(linears())
    traced = jax.jit(lambda: snapshot[1](X))()
    assert_close(snapshot[1](X), traced)


def scalar_learner():
    w = cx.Param(1.0)
    return Bag(w=w, opt=cx.Optimizer(w, optax.sgd(0.1)))


def test_the_gradient_of_a_member_does_not_pass_through_values_given_to_pure():
    stack = cx.Stack(scalar_learner, 2)
    member, old = stack[0], state_of(stack)
    target = cx.pure(lambda: 3 * member.w[...], stack)
    member.opt.minimize(lambda: member.w[...] * (1 + target(old)[0]))
    assert_close(stack.w[...], jnp.array([0.6, 1.0]))


def test_the_steps_of_a_member_reuse_an_inner_trace():
    member, square = cx.Stack(scalar_learner, 3)[0], cx.jit(lambda x: x * x, max_traces=2)
    for _ in range(3):
        member.opt.minimize(lambda: square(member.w[...]))
    assert_close(member.w[...], jnp.float32(0.8**3))


def scanned(fn):
    return cx.scan(lambda total, x: (total + x * fn(), None), 0.0, jnp.arange(3.0))[0]


# Uses of a member's weight `w`, of another member's, and of the weights of all.
USES = {
    "parts": lambda w, other, everyone: w[1, 2] * w[::2, 1:].sum() + w[jnp.int32(-1)].sum(),
    "another member": lambda w, other, everyone: jnp.sum(w[...] * other[...] ** 2),
    "a scan": lambda w, other, everyone: scanned(lambda: jnp.sum(w[...] ** 2)),
    "a checkpoint": lambda w, other, everyone: cx.checkpoint(lambda: jnp.sum(w[...] ** 3))(),
    "a branch": lambda w, other, _: jax.lax.cond(w[0, 0] > 0, lambda: w[0, 1], lambda: w[1, 0]),
    "all members": lambda w, other, everyone: jnp.sum(jnp.sin(everyone()).prod(0)) * w[0, 0],
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_a_member_is_that_in_a_list(use):
    def learner():
        w = cx.Param(jax.random.normal(rng(), (16, 16)))
        return Bag(w=w, opt=cx.Optimizer(w, optax.sgd(0.5)))

    def step(member, other, everyone):
        member.opt.minimize(lambda: USES[use](member.w, other.w, everyone))

    def stacked_step(i):
        step(grid[1][i], grid[1][0], lambda: grid.w[1, :3])

    rng = cx.Rng(0)
    grid = cx.Stack(lambda: cx.Stack(learner, 20), 2)
    members = grid.unstack()[1].unstack()[:3]
    cx.jit(stacked_step)(2)
    step(members[2], members[0], lambda: jnp.stack([member.w[...] for member in members]))
    assert_close(grid.w[1, :3], jnp.stack([member.w[...] for member in members]))
    if use != "all members":
        assert cx.inspect(stacked_step, jnp.int32(2)).temp_bytes < 20 * 4 * 16 * 16


@pytest.mark.parametrize("static", [0, ()], ids=["known", "traced"])
def test_a_member_that_loops_over_its_own_stack_needs_no_gradient_of_all(static):
    def learner():
        layers = cx.Stack(lambda: {"w": cx.Param(jax.random.normal(rng(), (16, 16)))}, 2)
        return Bag(layers=layers, opt=cx.Optimizer(layers, optax.sgd(0.5)))

    def step(member):
        member.opt.minimize(
            lambda: jnp.prod(jnp.stack([x["w"][...] for x in member.layers]), 0).sum()
        )

    rng = cx.Rng(0)
    population = cx.Stack(learner, 12)
    first, second = population.layers.w[3]
    train = cx.jit(lambda i: step(population[i]), static_argnums=static)
    train(3)
    assert_close(population.layers.w[3], jnp.stack([first - second / 2, second - first / 2]))
    made = re.findall(r"stablehlo\.(\w+).* tensor<12x2x16x16xf32>$", train.lower(3).as_text(), re.M)
    assert not {"broadcast_in_dim", "pad", "add"} & set(made)


OVERLAPS = {
    "whole and row": lambda s: {"a": s, "b": s[1]},
    "slices": lambda s: {"a": s[:2], "b": s[1:]},
    "rows of rows": lambda s: {"a": s[[3, 1]], "b": s[1:][0]},
}


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("how", ["write", "jit", "load"])
def test_a_row_takes_one_value(overlap, how, tmp_path):
    stack = counters()
    tree = OVERLAPS[overlap](stack)

    def put(a, b):
        shapes = {name: jax.tree.leaves(cx.read(part))[0].shape for name, part in tree.items()}
        values = {"a.n": np.full(shapes["a"], a, "f4"), "b.n": np.full(shapes["b"], b, "f4")}
        if how == "load":
            save_file(values, tmp_path / "file")
            return cx.load(tmp_path / "file", tree)
        return (cx.jit if how == "jit" else lambda f: f)(lambda: cx.write(tree, values))()

    with pytest.raises(ValueError, match=r"'[ab]\.n' and '[ab]\.n' share rows"):
        put(7, 0)
    assert not stack.n[...].any()
    put(7, 7)
    assert (stack.n[1] == 7).all()


def test_a_snapshot_with_kept_rows_goes_back_also_under_jit():
    stack = noisy(2)
    tree = Bag(stack=stack, first=stack[0], narrow=cx.view(stack[1], dtype=jnp.bfloat16))
    before = bytes_of(tree)
    cx.write(tree, cx.read(tree))
    cx.jit(lambda: cx.write(tree, cx.read(tree)))()
    cx.jit(lambda: cx.write(list(stack), state_of(list(stack))))()
    assert bytes_of(tree) == before


DRAWS = {
    "scan": lambda rows, draw: cx.scan(lambda _, member: (None, draw(member)), None, rows)[1],
    "vmap": lambda rows, draw: cx.vmap(draw)(rows),
    "smap": lambda rows, draw: cx.smap(draw)(rows),
    "lmap": lambda rows, draw: cx.lmap(draw)(rows),
    "for": lambda rows, draw: jnp.stack([draw(member) for member in rows]),
}


@pytest.mark.parametrize("loop", DRAWS)
def test_traced_rows_that_repeat_never_repeat_a_key(loop):
    members = [{"rng": cx.Rng(seed)} for seed in range(3)]
    stack, draw = cx.Stack.of(members), lambda member: jax.random.bits(member["rng"]())
    step = cx.jit(lambda ids: DRAWS[loop](stack[ids], draw))
    assert step(jnp.array([2, 0, 1])).tolist() == [int(draw(members[i])) for i in (2, 0, 1)]
    drawn = [step(jnp.array(ids)) for ids in ([0, 0, 0], [0, -3, 1], [2, 1, 2], [0, 1, 2])]
    assert len(set(jnp.concatenate(drawn).tolist())) == 12


def test_a_write_to_one_of_two_equal_traced_rows_lands():
    stack = counters()
    cx.jit(lambda ids: stack[ids][0]["n"].set(5.0))(jnp.array([1, 1, 2]))
    assert stack.n[:, 0].tolist() == [0, 5, 0, 0]
