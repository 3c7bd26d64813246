"""Traced functions: what they do to cells, and the same as pure functions of values."""
