"""Banded matrices: their storage, and each method for their recurrences."""
