"""Computes the largest arrays of a step in pieces, so that they never exist whole."""
