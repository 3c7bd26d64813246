"""`jit(memory=)`: recomputing inside gradients, just enough for a step to fit."""
