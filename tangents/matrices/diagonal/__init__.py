"""Diagonal matrices, and multiples of the identity."""
