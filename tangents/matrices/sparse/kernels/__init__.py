"""Sparse Cholesky factorisation: its order, its symbolic part and its numeric part."""
