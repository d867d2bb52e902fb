"""Banded and block-tridiagonal matrices."""
