"""`jit(memory=)` on a transformer, whose attention is XLA's or cuDNN's, and on a Pallas kernel."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import triton
from kernels import by_blocks, product, without_cudnn

import cellax as cx
from cellax.memory import rewrite
from gpu.compiling import array_on, compiled, gpus

DEPTH, WIDTH, HEADS, TOKENS = 4, 128, 2, 1024
# With no GPU, XLA cannot ask cuDNN for a plan. This leaves its kernels in, but no workspace.
NO_LIBRARIES = {"xla_gpu_experimental_disable_binary_libraries": True}


class Block(cx.Module):
    def __init__(self, implementation, rng):
        self.implementation = implementation
        sizes = (WIDTH, 3 * WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.qkv, self.up, self.down = (cx.nn.Linear(*s, bias=False, rng=rng) for s in sizes)

    def __call__(self, x):
        qkv = jnp.split(self.qkv(x).reshape(*x.shape[:2], 3 * HEADS, -1), 3, 2)
        y = jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=self.implementation)
        x = x + y.reshape(x.shape)
        return x + self.down(jax.nn.gelu(self.up(x)))


def fitted(implementation, scanned, count, share):
    """The gradient as it is compiled with no budget, and in a share of that memory."""

    def build():
        rng = cx.Rng(0)
        if scanned:
            return [cx.LayerScan(lambda: Block(implementation, rng), 3 * DEPTH)]
        return [Block(implementation, rng) for _ in range(DEPTH)]

    def loss(x):
        for block in cx.view(blocks, dtype=jnp.bfloat16):
            x = block(x)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    with jax.set_mesh(gpus(count)), without_cudnn():
        blocks = cx.lazy(build)
        x = array_on(jax.P("d"), 4 * count, TOKENS, WIDTH, dtype="bfloat16")
        gradient = cx.grad(loss, wrt=blocks)
        plain = compiled(gradient, x, flags=NO_LIBRARIES)
        budget = int(share * plain.temporaries)
        made = compiled(gradient, x, flags=NO_LIBRARIES, memory=budget)
    assert made.temporaries <= budget
    return plain, made


def forward_kernels(made):
    return made.text.count('custom_call_target="__cudnn$fmhaSoftmax"')


def check_attention_is_kept(scanned, count, share):
    plain, made = fitted("cudnn", scanned, count, share)
    assert forward_kernels(plain) == (1 if scanned else DEPTH)
    assert forward_kernels(made) == forward_kernels(plain), "Attention is recomputed"


@pytest.mark.parametrize("is_learned", [True, False])
def test_cudnn_takes_a_bias_that_is_shared_and_learned_or_fixed_beside_a_mask(is_learned):
    def build():
        options = {"rng": cx.Rng(0), "dtype": jnp.bfloat16, "implementation": "cudnn"}
        bias = (cx.Param if is_learned else cx.State)(jnp.zeros((HEADS, 128, 128)))
        return cx.nn.MultiheadAttention(WIDTH, HEADS, **options), bias

    def loss(x):
        mask = None if is_learned else x[:, None, :, 0] > 0
        return attention(x, bias=bias[...], mask=mask, causal=True).astype(jnp.float32).sum()

    with jax.set_mesh(gpus()), without_cudnn():
        attention, bias = model = cx.lazy(build)
        x = array_on(jax.P(), 4, 128, WIDTH, dtype="bfloat16")
        made = compiled(cx.grad(loss, wrt=model), x, flags=NO_LIBRARIES)
    assert 'custom_call_target="__cudnn$fmhaScaleBiasSoftmaxBackward"' in made.text


def test_xlas_attention_fits():
    fitted("xla", scanned=True, count=1, share=0.3)


@pytest.mark.parametrize(("scanned", "count", "share"), [(False, 1, 0.6), (True, 2, 0.4)])
def test_cudnns_attention_is_kept_where_the_budget_allows(scanned, count, share):
    check_attention_is_kept(scanned, count, share)


def test_the_harness_catches_a_checkpoint_that_drops_the_residuals_of_a_kernel(monkeypatch):
    monkeypatch.setattr(rewrite, "keep_kernels_too", rewrite.KEEP_NAMED)
    with pytest.raises(AssertionError, match="Attention is recomputed"):
        check_attention_is_kept(scanned=True, count=1, share=0.4)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_a_pallas_kernel_is_counted_and_kept():
    @jax.custom_vjp
    def times(x, w):
        return by_blocks(product, x, w, compiler_params=triton.CompilerParams())[0]

    times.defvjp(lambda x, w: (times(x, w), (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))

    def layer(x, w):
        return times(
            x + jnp.sin(jnp.tile(x, 8) * jnp.arange(512.0)[None]).mean(1)[:, None], w
        ), None

    def total(x, weights):
        return jnp.sum(cx.scan(layer, x, weights)[0] ** 2)

    with jax.set_mesh(gpus()):
        args = array_on(jax.P(), 4096, 64), array_on(jax.P(), 6, 64, 64)
        assert cx.inspect(total, *args).flops == 6 * 2 * 4096 * 64 * 64
        gradient = cx.grad(total, 1)
        budget = compiled(gradient, *args).temporaries // 2
        made = compiled(gradient, *args, memory=budget)
    assert made.temporaries <= budget
    assert sum("xla.gpu.triton" in line for line in made.lines_of("custom-call")) == 1
