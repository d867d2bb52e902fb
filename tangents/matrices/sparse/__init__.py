"""Sparse matrices with a static pattern."""
