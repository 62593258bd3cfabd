"""Compiles the kernels for cards that are not here, and reads their machine code."""
