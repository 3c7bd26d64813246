"""Compiles steps for an H100, with no GPU, and checks the promises that the compiler decides."""
