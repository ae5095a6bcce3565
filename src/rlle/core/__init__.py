"""Tensor maths that knows nothing of files or terminals."""
