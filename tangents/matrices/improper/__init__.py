"""Gaussians that are flat along some directions, or restricted to a subspace."""
