"""Cells, and the boundary that turns code over cells into pure programs."""
