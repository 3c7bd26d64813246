"""Random sequences of calls, on which `cx.jit` must do what `jax.jit` does."""
