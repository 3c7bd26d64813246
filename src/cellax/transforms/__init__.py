"""Transforms: each crosses the boundary, applies JAX's own to the pure program, and writes back."""
