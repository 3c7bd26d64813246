"""Functions with one kind of large array each, for the tests of pieces. Their shapes are small."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from support import normal

BATCH, WIDTH, WORDS, HEADS = 2, 2, 160, 2
by_label = optax.softmax_cross_entropy_with_integer_labels


def flat(x):
    return x.reshape(-1, *x.shape[2:])


def masked(z, y):
    is_real = y % 3 > 0
    return jnp.where(is_real, by_label(z, y), 0).sum() / is_real.sum()


def z_loss(z, y):
    z = 3 * jnp.tanh(z / 3)
    total = jax.nn.logsumexp(z, -1)
    return (total - jnp.take_along_axis(z, y[..., None], -1)[..., 0] + 1e-2 * total**2).mean()


def by_fancy_index(z, y):
    rows = jnp.arange(y.size)
    return -jax.nn.log_softmax(flat(z))[rows, y.ravel()].mean()


def by_two_indices(z, y):
    """As in PPO, the gradient depends on the picked entries."""
    batch, time = jnp.ogrid[: y.shape[0], : y.shape[1]]
    return jnp.exp(jax.nn.log_softmax(z)[batch, time, y]).sum()


def with_accuracy(z, y):
    top = lax.top_k(z, 2)[1]
    return by_label(z, y).mean() * (1 + (z.argmax(-1) == y).mean() + (top == y[..., None]).mean())


# Each takes logits (batch, time, words) and labels (batch, time).
LOSSES = {
    "integer labels": lambda z, y: by_label(z, y).mean(),
    "one-hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, WORDS)).mean(),
    "smoothed": lambda z, y: optax.safe_softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(y, WORDS), 0.1)
    ).mean(),
    "masked": masked,
    "capped, with a z-loss": z_loss,
    "flattened": lambda z, y: by_label(flat(z), y.ravel()).mean(),
    "shifted": lambda z, y: by_label(z[:, :-1], y[:, 1:]).mean(),
    "shifted and flattened": lambda z, y: by_label(flat(z[:, 1:]), y[:, :-1].ravel()).mean(),
    "fancy index": by_fancy_index,
    "two indices": by_two_indices,
    "padded words": lambda z, y: by_label(z[..., :-5], y % (WORDS - 5)).mean(),
    "mapped": lambda z, y: jax.vmap(by_label)(z, y).mean(),
    "accuracy": with_accuracy,
    "sigmoid": lambda z, y: optax.sigmoid_binary_cross_entropy(z, jax.nn.one_hot(y, WORDS)).mean(),
}


def language(loss, time):
    labels = jax.random.randint(jax.random.key(0), (BATCH, time), 0, WORDS)

    def fn(table, bias):  # The head is tied.
        return loss(jnp.tanh(table[labels]) @ table.T + bias[None, None], labels)

    return fn, (normal(WORDS, WIDTH), normal(WORDS, seed=1))


def distilled(time):
    def fn(x, student, teacher):
        ours, theirs = (jax.nn.log_softmax(jnp.sin(x) @ w) for w in (student, teacher))
        return optax.losses.kl_divergence_with_log_targets(ours, lax.stop_gradient(theirs)).mean()

    return fn, (normal(BATCH, time, WIDTH), normal(WIDTH, WORDS), normal(WIDTH, WORDS, seed=1))


def soft_labels(time):
    labels = jax.nn.softmax(normal(time, WORDS))

    def fn(x, w):
        return optax.softmax_cross_entropy(jnp.sin(x) @ w, 0.9 * labels + 0.1 / WORDS).mean()

    return fn, (normal(time, WIDTH), normal(WIDTH, WORDS))


def by_hand(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q, k)
    rows = jnp.arange(scores.shape[-1])
    scores -= abs(rows[:, None] - rows[None])[None, None] / 100
    visible = jnp.tril(jnp.ones(scores.shape[-2:], bool))[None, None]
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)


ATTENTIONS = {
    "by hand": by_hand,
    "JAX's": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
    "JAX's, grouped and windowed": lambda q, k, v: jax.nn.dot_product_attention(
        q, k[:, :, :1], v[:, :, :1], local_window_size=(9, 3)
    ),
}


def attention(attend, time):
    def fn(x, w):
        return jnp.sin(jnp.cumsum(attend(x @ w, jnp.cos(x), x), 1)).mean()

    return fn, (normal(1, time, HEADS, WIDTH), normal(WIDTH, WIDTH))


def contrastive(x, y):
    """CLIP's softmax along both axes."""
    scores, rows = x @ y.T, jnp.arange(len(x))
    return by_label(scores, rows).mean() + by_label(scores.T, rows).mean()


PAIRS = {
    "kernel": lambda x, y: jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)).mean(),
    "mapped kernel": lambda x, y: jax.vmap(
        lambda a: jax.vmap(lambda b: jnp.exp(-jnp.dot(a - b, a - b)))(y)
    )(x).mean(),
    "kernel times vector": lambda x, y: jnp.sin(jnp.cos(x @ y.T) @ y[:, 0]).sum(),
    "nearest": lambda x, y: sum(
        jnp.linalg.norm(x[:, None] - y[None], axis=-1).min(axis).mean() for axis in (0, 1)
    ),
    "contrastive": contrastive,
}


def pairs(fn, time):
    return fn, (normal(time, WIDTH), normal(time, WIDTH, seed=1))


# Each takes a length, and gives a scalar function with its arguments.
CASES = {"distilled": distilled, "soft labels": soft_labels}
for make, table in (language, LOSSES), (attention, ATTENTIONS), (pairs, PAIRS):
    CASES |= {name: lambda time, f=fn, make=make: make(f, time) for name, fn in table.items()}
