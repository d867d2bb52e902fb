"""Matrices of low rank, with or without a diagonal."""
