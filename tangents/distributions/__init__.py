"""Gaussians with structured covariances, and divergences between them."""
