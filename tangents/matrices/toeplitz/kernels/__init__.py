"""Numerics of Toeplitz matrices, on plain arrays."""
