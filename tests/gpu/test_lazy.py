"""What a user can ask of a lazy model on devices that only compile, and the page that shows it."""

import jax
import jax.numpy as jnp
import pytest
from support import GPU_PAGE, ROOT, run_page

import cellax as cx
from gpu.compiling import array_on, gpus, lazy_on, on_gpus


class Model(cx.Module):
    def __init__(self):
        self.w, self.table = cx.Param(jnp.ones((64, 64))), jnp.arange(64.0)[None]

    def __call__(self, x):
        self.w.addupdate(x.T @ jnp.tanh(x @ self.w[...] + self.table))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("by_rule", [False, True])
def test_inspect_lower_and_a_budget_agree(count, by_rule):
    with jax.set_mesh(None if by_rule else gpus(count)):
        model = lazy_on(on_gpus(count), Model) if by_rule else cx.lazy(Model)
        x, step = array_on(on_gpus(count, "d"), 256, 64), cx.jit(model, memory="1GB")
        made = step.lower(x).compile()
        assert "__triton" in made.as_text() or "__cublas" in made.as_text()
        for report in cx.inspect(step, x), cx.inspect(model, x):
            assert report.temp_bytes == made.memory_analysis().temp_size_in_bytes > 0
            assert f"{2 * 2 * 256 * 64 * 64:,}" in report.summary()
        assert "recomputes nothing" in cx.inspect(step, x).plan


@pytest.mark.parametrize("count", [1, 2])
def test_a_value_is_refused_by_name(count):
    model = lazy_on(on_gpus(count), Model)
    with pytest.raises(RuntimeError, match=r"Model\.w .* only compile.*cx\.inspect"):
        model.w[...]


def test_a_loop_is_never_measured_by_the_cpus_compiler():
    model, x = lazy_on(on_gpus(), Model), array_on(on_gpus(), 256, 64)
    assert cx.inspect(cx.smap(lambda row: row * model.w[0], memory="1MB"), x).reads == [model.w]
    with pytest.raises(ValueError, match=r"for NVIDIA H100 devices.*jax\.set_mesh"):
        cx.inspect(cx.smap(jnp.sin, memory="1MB"), x)


def test_the_code_on_the_page_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    run_page(GPU_PAGE)
    assert "× the FLOPs" in capsys.readouterr().out
