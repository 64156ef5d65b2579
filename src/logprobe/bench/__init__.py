"""Measures servers from outside, and kernels from inside."""
