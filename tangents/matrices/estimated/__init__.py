"""Matrices that are known by their products, and whose determinants are estimated."""
