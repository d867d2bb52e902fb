"""Krylov methods, for any function that multiplies by a definite matrix."""
