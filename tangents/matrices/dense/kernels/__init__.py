"""The numerics of dense Gaussians, on plain arrays."""
