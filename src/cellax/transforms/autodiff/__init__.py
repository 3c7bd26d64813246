"""Derivatives, and the checkpoints and microbatches that make them fit."""
