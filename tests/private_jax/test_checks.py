"""Each case changes a private part of JAX itself, as a later version might."""

import jax
import pytest
from jax._src import core
from jax._src.interpreters import pxla
from jax._src.state import types

import cellax as cx
from cellax.private_jax import direct_call, verify


class Renamed:
    """Keeps a ref's array where we do not look."""

    def __init__(self, aval, buffer):
        self._aval, self._buffer = aval, buffer


def without_callbacks_field(self, *args, init=pxla.MeshComputation.__init__, **kwargs):
    init(self, *args, **kwargs)
    del self.compile_args["host_callbacks"]


CHANGES = {
    "swapping an array's buffer": (core, "ArrayRefImpl", Renamed),
    "the equations of a traced program": (types, "WriteEffect", type("Unused", (), {})),
    "the fields of a lowered program": (pxla.MeshComputation, "__init__", without_callbacks_field),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_changed_private_part_of_jax_is_reported_at_first_use(monkeypatch, part):
    verify._verify_parts.cache_clear()
    monkeypatch.setattr(*CHANGES[part])
    with pytest.raises(RuntimeError, match=rf"relies on {part}.*tested with: 0\.10\.2"):
        cx.State(0)


def test_steps_go_through_jit_if_the_direct_call_has_changed(monkeypatch):
    assert direct_call.direct_calls_work()
    direct_call.direct_calls_work.cache_clear()
    total = cx.State(1.0)
    with monkeypatch.context() as patch:
        patch.delattr(pxla.MeshExecutable, "unsafe_call")
        assert not direct_call.direct_calls_work()
    try:
        step = cx.jit(lambda x: total.swap(x + 17 * total[...]))
        assert [step(jax.numpy.float32(1)) for _ in range(2)] == [1, 18]
    finally:
        direct_call.direct_calls_work.cache_clear()
