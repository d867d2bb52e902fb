"""The numerics of Kronecker products, on plain arrays."""
