"""Loops that are traced once."""
