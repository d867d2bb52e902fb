"""Factorisations, solves and Gaussians for dense arrays."""
