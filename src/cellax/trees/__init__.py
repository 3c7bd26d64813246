"""Trees of cells: modules, stacks, their paths and their copies."""
