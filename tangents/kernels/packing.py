"""The entries of an array that a static mask selects, as a vector, and the way back."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.kernels.indexing import take, take_or_zero


def pack(a: Array, read: np.ndarray, positive: np.ndarray | None = None) -> Array:
    """The entries that are `read`, in row-major order, with logarithms for the `positive` ones."""
    entries = take(a.ravel(), np.flatnonzero(read))
    if positive is None:
        return entries
    return jnp.where(positive[read], jnp.log(jnp.where(positive[read], entries, 1)), entries)


def unpack(free: Array, read: np.ndarray, positive: np.ndarray | None = None) -> Array:
    """The inverse of `pack`, with zeros in the other entries."""
    if positive is not None:
        free = jnp.where(positive[read], jnp.exp(jnp.where(positive[read], free, 0)), free)
    return take_or_zero(free, np.where(read, np.cumsum(read).reshape(read.shape) - 1, len(free)))


def lower_factor(n: int) -> tuple[np.ndarray, np.ndarray]:
    """`read` and `positive` for a dense Cholesky factor."""
    return np.tri(n, dtype=bool), np.eye(n, dtype=bool)


def log_pivots(free: Array, read: np.ndarray, positive: np.ndarray) -> Array:
    return take(free, np.flatnonzero(positive[read]))


def log_volume_of_square(log_pivots: Array, column_lengths: np.ndarray) -> Array:
    """log |det| of the map from a factor's entries to those of L Lᵀ, if that has no fill.

    The Jacobian is triangular. Entry (i, j) moves with Lᵢⱼ at the rate Lⱼⱼ, or twice that if i = j.
    """
    lengths = column_lengths.astype(log_pivots.dtype)
    return jnp.sum(lengths * log_pivots) + len(lengths) * float(np.log(2))
