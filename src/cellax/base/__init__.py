"""Helpers that know nothing of cells: arrays and shardings, locks, warnings and annotations."""
