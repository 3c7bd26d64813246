"""A plugin of pytest that skips the tests which this machine's devices cannot run."""

import math

import jax
import pytest

_devices, _make_mesh = jax.devices, jax.make_mesh


def _need(count):
    if count > jax.device_count():
        pytest.skip(f"It needs several devices, and {jax.default_backend()} has too few.")


class Devices(list):
    """Skips the test that asks for a device which is not in the list."""

    def __getitem__(self, index):
        _need((index.stop or 0) if isinstance(index, slice) else index + 1)
        return super().__getitem__(index)


def _mesh_or_skip(shape, *args, **kwargs):
    _need(math.prod(shape))
    return _make_mesh(shape, *args, **kwargs)


@pytest.fixture(autouse=True)
def _skip_what_cannot_run(request, monkeypatch):
    """On the CPU, which has 8 virtual devices, nothing is skipped."""
    if jax.default_backend() == "cpu":
        return
    if marker := request.node.get_closest_marker("cpu_only"):
        pytest.skip(*marker.args)
    monkeypatch.setattr(jax, "devices", lambda *args, **kwargs: Devices(_devices(*args, **kwargs)))
    monkeypatch.setattr(jax, "make_mesh", _mesh_or_skip)
