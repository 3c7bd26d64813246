"""Any sequence or array of integers selects arguments as the tuple of them does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cellax as cx

SEQUENCES = {
    "array": np.array,
    "JAX array": jnp.array,
    "list of arrays": lambda numbers: list(map(jnp.int32, numbers)),
    "iterator": iter,
    "set": set,
    "keys": lambda numbers: dict.fromkeys(numbers).keys(),
}


def f(a, b):
    return jnp.sum(a * b * b)


def shapes(derived):
    return jax.eval_shape(lambda: derived(np.ones(1), np.ones(2)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacfwd", "jacrev", "hessian"])
def test_argnums(name):
    ours, theirs = getattr(cx, name), getattr(jax, name)
    assert jax.jit(ours(f, np.array([1, 0])))(2.0, 3.0) == jax.jit(theirs(f, (1, 0)))(2.0, 3.0)
    for numbers in (0,), (0, 1):
        expected = shapes(theirs(f, numbers))
        for sequence in SEQUENCES.values():
            derived = ours(f, sequence(numbers))
            assert shapes(derived) == shapes(derived) == expected
    for one in np.int64(1), np.array(1), jnp.int32(1):
        assert shapes(ours(f, one)) == shapes(theirs(f, 1))


@pytest.mark.parametrize("kind", SEQUENCES)
def test_static_argnums(kind):
    for numbers in (0,), (0, 1):
        decorate = cx.jit(static_argnums=SEQUENCES[kind](numbers))
        for _ in range(2):
            seen = []
            decorate(lambda a, b, seen=seen: seen.extend([type(a) is int, type(b) is int]))(1, 2)
            assert seen == [0 in numbers, 1 in numbers]


def test_an_array_of_static_argnames():
    assert cx.jit(lambda a, b: a + b, static_argnames=np.array(["a", "b"]))("x", "y") == "xy"


@pytest.mark.parametrize("numbers", [np.array([False, True]), np.array([[0, 1]]), np.ones(1)])
def test_other_arrays_are_refused(numbers):
    for make in cx.grad, cx.jacfwd, lambda f, numbers: cx.jit(f, static_argnums=numbers):
        with pytest.raises(TypeError, match="argnums must be an int"):
            make(f, numbers)
