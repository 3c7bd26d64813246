"""Maps over arrays, cells and the members of stacks."""
