"""A Bayesian fit of the Mauna Loa CO2 record, with its posterior samples run in a memory budget.

    python examples/posterior.py --memory 32MiB

The data are weekly measurements by C. D. Keeling and T. P. Whorf, Scripps Institution of
Oceanography, in the public domain, as shipped with statsmodels.

The model is a quadratic trend, a yearly cycle, and a sum of smooth waves for the rest. The length
scale of those waves is uncertain too, so each sample evaluates its own (weeks, waves) matrix.
Doing that for thousands of samples at once is what takes the memory.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from statsmodels.datasets import co2

import cellax as cx

WAVES, HARMONICS, HELD_OUT_FROM = 48, 3, 1997


def features(years: jax.Array, log_length: jax.Array) -> jax.Array:
    """The design matrix in ppm, scaled for weights with a standard normal prior."""
    t = (years - 1980)[:, None]
    trend = jnp.hstack([100 * t**0, 2 * t, 0.05 * t**2])
    cycle = 2 * jnp.pi * t * jnp.arange(1, HARMONICS + 1)[None]
    # Quantiles of a heavy-tailed spectrum, so that there are slow waves and a few quick ones.
    rates = jnp.tan(jnp.pi / 2 * (jnp.arange(WAVES) + 0.5) / WAVES) / jnp.exp(log_length)
    waves = t * rates[None]
    rest = jnp.hstack([jnp.sin(waves), jnp.cos(waves)]) / WAVES**0.5
    return jnp.hstack([trend, 3 * jnp.sin(cycle), 3 * jnp.cos(cycle), rest])


class Posterior(cx.Module):
    """A grid over the length scale. At each point, the weights have an exact normal posterior."""

    def __init__(self, years: jax.Array, ppm: jax.Array, seed: int) -> None:
        self.years, self.ppm, self.rng = years, ppm, cx.Rng(seed)
        self.log_lengths = jnp.linspace(np.log(1.0), np.log(10.0), 24)
        self.log_noise = cx.Param(0.0)

    def given_length(self, log_length: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log evidence, and the weights' mean and the Cholesky factor of their precision."""
        noise = jnp.exp(self.log_noise[...])
        x, y = features(self.years, log_length) / noise, self.ppm / noise
        factor = jnp.linalg.cholesky(x.T @ x + jnp.eye(x.shape[1]))
        mean = jax.scipy.linalg.cho_solve((factor, True), x.T @ y)
        misfit = jnp.sum((y - x @ mean) ** 2) + mean @ mean
        return -misfit / 2 - jnp.log(jnp.diag(factor)).sum() - y.size * jnp.log(noise), mean, factor

    def loss(self) -> jax.Array:
        evidence = cx.smap(self.given_length, batch_size=8, remat=True)(self.log_lengths)[0]
        return -jax.nn.logsumexp(evidence) / self.ppm.size

    def fit_noise(self, steps: int = 12) -> None:
        opt = cx.Optimizer(self, optax.sgd(0.5))
        cx.scan(lambda *_: (None, opt.minimize(self.loss)), None, length=steps)

    @cx.jit(static_argnames="count")
    def sample(self, count: int) -> tuple[jax.Array, jax.Array]:
        evidence, means, factors = cx.smap(self.given_length)(self.log_lengths)

        def draw(point: jax.Array) -> jax.Array:
            white = jax.random.normal(self.rng(), means.shape[1:])  # Each member has its own keys.
            return means[point] + jax.scipy.linalg.solve_triangular(factors[point].T, white)

        points = jax.random.categorical(self.rng(), evidence, shape=(count,))
        return self.log_lengths[points], cx.smap(draw, batch_size=64)(points)

    def predict(self, log_length: jax.Array, weights: jax.Array, years: jax.Array) -> jax.Array:
        noise = jnp.exp(self.log_noise[...]) * jax.random.normal(self.rng(), years.shape)
        return features(years, log_length) @ weights + noise


def plot(path: str, years: Any, ppm: Any, band: Any) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, start in zip(figure.subplots(1, 2), (years[0], HELD_OUT_FROM - 3), strict=True):
        shown = years >= start
        axes.fill_between(years[shown], *band[::2, shown], alpha=0.3, label="95% band")
        axes.plot(years[shown], band[1, shown], linewidth=1, label="median")
        axes.plot(years[shown], ppm[shown], "k.", markersize=2, label="measured")
        axes.axvline(HELD_OUT_FROM, color="grey", linestyle="--", label="held out from here")
        axes.set(xlabel="year", ylabel="CO2 at Mauna Loa (ppm)")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", default="64MiB", help="the budget for temporaries")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="posterior.png", help="where to save the picture")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)  # The normal equations need it.

    record = co2.load_pandas().data["co2"].dropna()
    years, ppm = np.array(record.index.year + record.index.day_of_year / 365.25), record.to_numpy()
    known = years < HELD_OUT_FROM
    posterior = Posterior(jnp.array(years[known]), jnp.array(ppm[known]), args.seed)
    posterior.fit_noise()

    inputs, axes = (*posterior.sample(args.samples), years), (0, 0, None)
    try:
        in_budget = cx.smap(posterior.predict, axes, memory=args.memory)
        used = cx.inspect(in_budget, *inputs).temp_bytes
    except ValueError as error:
        parser.error(str(error))
    needed = cx.inspect(cx.vmap(posterior.predict, axes), *inputs).temp_bytes
    band = np.percentile(in_budget(*inputs), [2.5, 50, 97.5], axis=0)

    plot(args.plot, years, ppm, band)
    error = np.sqrt(np.mean((band[1] - ppm)[~known] ** 2))
    inside = np.mean(((band[0] <= ppm) & (ppm <= band[2]))[~known])
    print(f"Temporaries: smap {used / 2**20:.1f} MiB, vmap {needed / 2**20:.1f} MiB")
    print(f"Held-out years: RMS error {error:.2f} ppm, {inside:.0%} of weeks inside the 95% band")


if __name__ == "__main__":
    main()
