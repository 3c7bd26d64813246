"""`keys=False` copies weights between models, and leaves their random streams alone."""

import jax
import jax.numpy as jnp
import pytest
from safetensors.numpy import save_file
from support import Bag, bytes_of, state_of

import cellax as cx


def agent(seed):
    rng = cx.Rng(seed)
    head = Bag(linear=cx.nn.Linear(2, 2, rng=rng), drop=cx.nn.Dropout(0.1, rng=rng))
    return Bag(rng=rng, head=head)


def weights(tree):
    return bytes_of(cx.cells(tree, cx.Param))


def through_a_file(target, source, **options):
    cx.save("file", source)
    assert cx.load("file", target, **options) == ([], [])


COPIES = {
    "snapshot": lambda target, source, **options: cx.write(target, cx.read(source), **options),
    "paths": lambda target, source, **options: cx.write(target, state_of(source), **options),
    "jit": lambda target, source, **options: cx.jit(
        lambda: cx.write(target, cx.read(source), **options)
    )(),
    "file": through_a_file,
}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("keys", [True, False])
def test_only_with_keys_does_a_part_reseed_the_whole(how, keys):
    ours, other = agent(0), agent(1)
    COPIES[how](ours.head, other.head, keys=keys)
    assert weights(ours) == weights(other) and ours.rng() == agent(int(keys)).rng()


@pytest.mark.parametrize("how", COPIES)
def test_no_key_is_missed_or_left_over(how):
    ours, other = agent(0), agent(1)
    COPIES[how](ours.head, cx.SlowModel(other.head), keys=False)
    assert weights(ours) == weights(other)
    slow = cx.SlowModel(agent(2).head)
    COPIES[how](slow, other.head, keys=False)
    assert bytes_of(slow) == weights(other.head)
    assert ours.rng() == agent(0).rng() and slow.drop.rng() == agent(2).rng()


def test_a_list_with_keys_loads_into_a_stack_with_keys_of_its_own():
    seeds = iter(range(5, 7))
    stack, members = cx.Stack(lambda: agent(next(seeds)), 2), [agent(0), agent(1)]
    through_a_file({"all": stack}, {"all": members}, keys=False)
    assert weights(list(stack)) == weights(members) and stack[1].rng() == agent(6).rng()


@pytest.mark.parametrize("how", COPIES)
def test_a_key_in_a_state_is_a_value_like_any_other(how):
    ours, other = (Bag(key=cx.State(jax.random.key(i)), rng=cx.Rng(i)) for i in (0, 1))
    COPIES[how](ours, other, keys=False)
    assert ours.key[...] == other.key[...] and ours.rng() == cx.Rng(0)()


def test_other_cells_are_still_checked():
    head = agent(0).head
    with pytest.raises(ValueError, match=r"no value: \['linear.bias'\]"):
        cx.write(head, {"linear.weight": jnp.eye(2)}, keys=False)
    save_file({"linear.weight": jax.device_get(jnp.eye(2))}, "file")
    assert cx.load("file", head, keys=False, strict=False) == (["linear.bias"], [])
