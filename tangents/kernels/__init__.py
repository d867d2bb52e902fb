"""Numerics on plain arrays. Nothing here knows a tangent kind or a matrix type."""
