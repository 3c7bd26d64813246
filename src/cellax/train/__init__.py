"""Pieces of a training step, built from cells and transforms."""
