import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from samples import Dense, X
from support import Bag, assert_close, bytes_of, compiles, normal, state_of

import cellax as cx


def loop(layers, x):
    return functools.reduce(lambda x, layer: layer(x), layers, x)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"unroll": 2}, {"unroll": True}])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_on_plain_arrays_it_is_lax_scan(length, options):
    def f(carry, x):
        total = carry["total"] + x[0].sum() * x[1]
        return {"total": total, "steps": carry["steps"] + 1}, (total, None, 2)

    args = {"total": 0, "steps": 0}, (normal(length, 2), np.arange(length))
    ours, theirs = cx.scan(f, *args, **options), jax.lax.scan(f, *args, **options)
    assert_close(ours, theirs)
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, theirs)


@pytest.mark.parametrize("remat", [0, 1])
def test_a_shared_counter_counts_each_layer_once(remat):
    calls = cx.State(0)

    class Layer(Bag):
        def __call__(self, x):
            self.calls.addupdate(1)
            return jnp.sin(x * self.w[...])

    layers = cx.LayerScan(lambda: Layer(calls=calls, w=cx.Param(1.0)), 3, remat=remat)
    cx.grad(layers, wrt=layers)(1.0)
    assert calls[...] == 3 and cx.cells(layers)["calls"] is calls


@pytest.mark.parametrize("grad", [cx.grad, jax.grad])
def test_dropout_in_a_checkpointed_scan_keeps_its_masks(grad):
    drop = cx.nn.Dropout(0.5, rng=cx.Rng(0))

    def loss(xs):
        ys = cx.scan(lambda _, x: (None, drop(x, train=True)), None, xs, remat=1)[1]
        return ys.sum(), ys

    masks = []
    for _ in range(2):
        gradient, ys = grad(loss, has_aux=True)(jnp.ones((3, 64)))
        assert_close(gradient, ys)
        masks += map(tuple, ys.tolist())
    assert len(set(masks)) == 6


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_tuple_carry_extra_arguments_and_a_held_function(count):
    class Layer(cx.Module):
        def __init__(self, rng):
            self.linear, self.act = cx.nn.Linear(3, 3, rng=rng), lambda x: jax.nn.relu(x) + 1

        def __call__(self, pair, shift, *, mode):
            x, total = pair
            return (self.act(self.linear(x)) + shift if mode == "on" else x), total + x.sum()

    ours, theirs = cx.Rng(0), cx.Rng(0)
    layers, expected = cx.LayerScan(lambda: Layer(ours), count), (X, 0.0)
    for layer in [Layer(theirs) for _ in range(count)]:
        expected = layer(expected, X, mode="on")
    assert_close(layers((X, 0.0), X, mode="on"), expected)
    assert_close(cx.read(layers)((X, 0.0), X, mode="on"), expected)
    assert len(layers) == count and layers.linear.weight.shape == (count, 3, 3)
    assert ours() == theirs()


@pytest.mark.parametrize("reverse", [False, True])
def test_per_layer_inputs_outputs_and_writes(reverse):
    stack = cx.Stack.of([Bag(seen=cx.State(0.0), w=cx.Param(w)) for w in (1.0, 2.0, 3.0)])

    def f(x, row):
        layer, shift = row
        layer.seen[...] = x
        return x * layer.w[...] + shift, layer.w[...]

    total, ws = cx.scan(f, 1.0, (stack, jnp.array([10, 20, 30.0])), reverse=reverse)
    assert ws.tolist() == [1, 2, 3]
    assert (total, stack.seen[...].tolist()) == (
        (96, [86, 33, 1]) if reverse else (156, [1, 11, 42])
    )


def test_gradients_equal_those_of_the_list():
    rng = cx.Rng(0)
    layers = [Dense(rng) for _ in range(3)]
    stack = cx.LayerScan.of(layers)
    ours = cx.grad(lambda: stack(X).sum(), wrt=stack)()
    theirs = cx.grad(lambda: loop(layers, X).sum(), wrt=layers)()
    assert_close(
        ours, {path: jnp.stack([theirs[f"{i}.{path}"] for i in range(3)]) for path in ours}
    )


def test_the_body_is_traced_once_and_an_eager_call_compiles_once():
    traced = []

    class Layer(Bag):
        def __call__(self, x):
            traced.append(1)
            return x + self.w[...]

    layers = cx.LayerScan(lambda: Layer(w=cx.Param(1.0)), 50)
    assert layers(X)[0, 0] == pytest.approx(X[0, 0] + 50) and len(traced) == 1
    with compiles() as seen:
        layers(X)
    assert not seen


def test_remat_keeps_only_the_carries():
    def memory(**options):
        rng = cx.Rng(0)
        layers = cx.LayerScan(lambda: Dense(rng), 32, **options)
        return cx.inspect(
            cx.grad(lambda x: layers(x).sum(), wrt=layers), normal(4096, 3)
        ).temp_bytes

    assert memory(remat=1) < 1.5 * 32 * 4096 * 3 * 4 < memory() / 2
    assert memory(remat=1, policy=jax.checkpoint_policies.everything_saveable) > 2 * memory(remat=1)


def test_a_written_stack_is_not_copied():
    caches = cx.Stack(lambda: cx.State(jnp.zeros((1024, 64))), 16)

    def step(i):
        return cx.scan(lambda x, cache: (x + 1, cache.set(x, i)), 0.0, caches)

    assert cx.inspect(step, jnp.int32(3)).temp_bytes <= 1.1 * 1024 * 64 * 4
    cx.jit(step)(3)
    assert cx.cells(caches)[""][:, 3, 0].tolist() == list(range(16))


def test_a_stack_nests_in_itself_and_cached_helpers_keep_no_member():
    stack = cx.Stack.of([Bag(w=cx.Param(w)) for w in (1.0, 2.0)])
    theirs, ours = jax.jit(lambda m: m.w[...]), cx.jit(lambda m: m.w[...])

    def row(_, a):
        return None, cx.scan(lambda _, b: (None, 10 * theirs(a) + ours(b)), None, stack)[1]

    for _ in range(2):
        assert cx.scan(row, None, stack)[1].tolist() == [[11, 12], [21, 22]]


def test_stack_of_and_unstack_copy_but_keep_ties_and_shared_cells():
    shared = cx.State(0)
    members = [Bag(a=(w := cx.Param(float(i))), b=w, shared=shared) for i in range(2)]
    stack = cx.Stack.of(members)
    stack.a[...] = 7
    copies = stack.unstack()
    copies[0].a[...] = 8
    assert (members[1].a[...], stack.b[0], copies[0].b[...], copies[1].a[...]) == (1, 7, 8, 7)
    assert list(cx.cells(stack)) == ["a", "shared"] and copies[1].shared is shared


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda i: Bag(w=cx.Param(jnp.ones(i + 1))), r"'inner.w'.*float32\[1\].*float32\[2\]"),
        (lambda i: Bag(w=(cx.Param, cx.State)[i](1.0)), r"'inner.w'.*Param.*State"),
        (lambda i: Bag(heads=i), r"'inner.heads': member 0 has 0, and member 1 has 1"),
        (lambda i: Bag(heads=(1, 1.0)[i]), r"'inner.heads'.*int.*float"),
        (lambda i: Bag(table=jnp.full(2, i)), r"'inner.table'.*cx.wrap"),
        (lambda i: Bag(f=(jnp.sin, jnp.cos)[i]), r"'inner.f"),
        (lambda i: Bag(f=(lambda x: x + 1, lambda x: x + 2)[i]), r"'inner.f'"),
        (lambda i: Bag(f=lambda x: x + i), r"'inner.f.i'"),
        (lambda i: Bag(ops=dict.fromkeys(("ab", "ba")[i])), r"'inner.ops'"),
        (lambda i: Bag(items=[0] * i), r"'inner.items'"),
        (lambda i: Bag(a=(w := cx.Param(1.0)), b=cx.Param(1.0) if i else w), r"'inner.b'.*tied"),
        (lambda i: Bag(a=(w := cx.Param(1.0)), b=w if i else cx.Param(1.0)), "several places"),
        (
            lambda i: Bag(opt=cx.Optimizer(cx.Param(1.0), optax.adam(0.1 + i))),
            "inner.opt.*inject_hyperparams",
        ),
    ],
)
def test_members_that_differ_are_refused_by_path(make, message):
    with pytest.raises(ValueError, match=message):
        cx.Stack.of([Bag(inner=make(i)) for i in range(2)])


@pytest.mark.parametrize(
    "tx",
    [
        lambda i: optax.adam(1e-2),
        lambda i: optax.inject_hyperparams(optax.adam)(0.1 + i),
        lambda i: optax.adamw(optax.cosine_decay_schedule(1.0, 9)),
    ],
)
def test_members_that_each_made_an_optimiser_stack(tx):
    def agent(i):
        w = cx.Param(1.0 + i)
        return Bag(w=w, opt=cx.Optimizer(w, tx(i)))

    def train(_, member):
        return None, member.opt.minimize(lambda: member.w[...] ** 2)

    numbers = iter(range(3))
    stack, agents = cx.Stack(lambda: agent(next(numbers)), 3), [agent(i) for i in range(3)]
    cx.scan(train, None, stack)
    for member in agents:
        train(None, member)
    assert_close(state_of(stack.unstack()), state_of(agents))


def test_a_kept_original_or_member_raises():
    kept = []
    stack = cx.Stack(lambda: (kept.append(cx.State(0)), kept[-1])[1], 2)
    with pytest.raises(RuntimeError, match="merged into a Stack"):
        kept[0].addupdate(1)
    cx.scan(lambda _, member: (None, kept.append(member)), None, stack)
    with pytest.raises(RuntimeError, match="lasted for one call"):
        kept[-1].addupdate(1)
    with pytest.raises(TypeError, match="of one member"):
        cx.scan(lambda _, member: (None, member), None, stack)


def test_misuse_is_explained_and_changes_nothing():
    stack, old = cx.Stack(lambda: Bag(w=cx.Cell(1.0)), 2), iter([cx.Cell(0), cx.Cell(0)])
    before = bytes_of(stack)
    for call, message in [
        (
            lambda: cx.scan(lambda c, m: (c, m.w.set(stack.w[0])), 0, stack),
            "one member at a time and whole",
        ),
        (
            lambda: cx.scan(lambda c, x: (c, x), 0, (stack, jnp.ones(3))),
            r"xs\[0\] has 2, but xs\[1\] has 3",
        ),
        (lambda: cx.scan(lambda c, x: (c, x), 0, stack, length=3), "has 3, but xs has 2"),
        (lambda: cx.scan(lambda c, x: (c, x), 0), "No argument has an axis"),
        (lambda: cx.scan(lambda c, x: (c, x), 0, [1, 2]), "no axis"),
        (lambda: cx.scan(lambda c, x: (c, x), 0, stack.unstack()), "Stack.of"),
        (lambda: cx.scan(lambda c, m: m.w.swap(2), 0.0, stack), "pair"),
        (
            lambda: cx.scan(lambda c, x: ({"a": X}, None), {"a": 0.0}, stack),
            r"carry\['a'\] as float32\[\].*float32\[4,3\]",
        ),
        (lambda: cx.scan(lambda c, x: ([c], None), 0.0, stack), "must keep its type"),
        (lambda: cx.scan(lambda c, x: ("b", None), "a", stack), "must keep its type"),
        (lambda: cx.LayerScan(Bag, 1, remat=-1), "remat"),
        (lambda: cx.LayerScan(Bag, 1, policy=len), "needs remat"),
        (lambda: cx.Stack(Bag, -1), "count"),
        (lambda: cx.Stack([Bag()], 1), "Stack.of"),
        (lambda: cx.Stack(Dense(cx.Rng(0)), 1), "Stack.of"),
        (lambda: cx.Stack(lambda: next(old), 2), "existed before"),
        (lambda: cx.Stack.of([]), "needs a member"),
        (lambda: stack.step, "cx.scan"),
    ]:
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            call()
    assert bytes_of(stack) == before


@pytest.mark.parametrize(
    ("first", "dtype"), [(0.0, jnp.bfloat16), (0, jnp.uint8), (0, jnp.float16)]
)
def test_a_python_number_in_the_carry_takes_the_dtype_of_the_steps(first, dtype):
    total = cx.scan(lambda c, x: (c + x, None), first, jnp.ones(3, dtype))[0]
    assert total == 3 and total.dtype == dtype


def test_a_list_from_a_module_serves_as_a_carry():
    assert cx.scan(lambda c, _: ([c[0] + 1], None), Bag(first=[0]).first, length=2)[0] == [2]


def test_a_path_into_a_stack_never_gives_a_module_with_stacked_cells():
    stack = cx.Stack(lambda: Bag(parts=[Dense(cx.Rng(0))]), 3)
    assert type(stack.parts[0]) is cx.Stack and stack.parts[0] is stack.parts[0]
