"""`jit`: finding the trace for a call, and what `lower` returns."""
