"""The entries of an array that a rule on their places selects, as a vector, and the way back."""

from collections.abc import Callable
from math import log, prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.indexing import add_at, take_or_zero

# Up to this many entries, their places are constants, which compile fastest. Beyond it they are
# computed, since the program would otherwise be as large as the matrix.
CONSTANT_UP_TO = 1024
Mask = Callable[[Any, Any], Any]  # of row and column indices


class Packing(NamedTuple):
    """The entries that are read, in row-major order, with logarithms for the pivots."""

    shape: tuple[int, ...]
    is_read: Mask
    is_pivot: Mask | None = None

    def _indices(self) -> Any:
        if prod(self.shape) <= CONSTANT_UP_TO:
            return np.indices(self.shape, np.int32)
        # The barrier stops XLA from working all this out while it compiles.
        return jnp.broadcast_arrays(
            *lax.optimization_barrier(jnp.indices(self.shape, np.int32, True))
        )

    def _places(self, count: int) -> Any:
        read = self.is_read(*self._indices())
        return (read.cumsum(dtype=np.int32).reshape(self.shape) - 1 - count) * read.astype(
            np.int32
        ) + count

    def _on_pivots(self, function: Callable[[Array], Array], a: Array) -> Array:
        if self.is_pivot is None:
            return a
        is_pivot = self.is_pivot(*self._indices())
        return jnp.where(is_pivot, function(jnp.where(is_pivot, a, 1)), a)

    def pack(self, a: Array) -> Array:
        count = np.count_nonzero(self.is_read(*np.indices(self.shape, sparse=True)))
        zeros = jnp.zeros_like(a, shape=(count,))
        return add_at(zeros, self._places(int(count)), self._on_pivots(jnp.log, a))

    def unpack(self, free: Array) -> Array:
        """The inverse of `pack`, with zeros in the other entries."""
        return self._on_pivots(jnp.exp, take_or_zero(free, self._places(len(free))))

    def log_pivots(self, free: Array) -> Array:
        """That of each column."""
        assert self.is_pivot
        entries = take_or_zero(free, self._places(len(free)))
        return jnp.sum(jnp.where(self.is_pivot(*self._indices()), entries, 0), axis=0)

    def log_volume_of_square(self, log_pivots: Array) -> Array:
        """log |det| of the map from a factor's entries to those of L Lᵀ, if that has no fill.

        The Jacobian is triangular. Entry (i, j) moves with Lᵢⱼ at the rate Lⱼⱼ, or twice that if
        i = j.
        """
        lengths = self.is_read(*self._indices()).sum(axis=0).astype(log_pivots.dtype)
        return jnp.sum(lengths * log_pivots) + len(lengths) * log(2)

    def log_jacobian_of_square(self, free: Array) -> Array:
        """The same, from the packed vector."""
        logs = self.log_pivots(free)
        return jnp.sum(logs) + self.log_volume_of_square(logs)


def lower_triangle(n: int) -> Packing:
    return Packing((n, n), lambda i, j: i >= j)


def lower_factor(n: int) -> Packing:
    return lower_triangle(n)._replace(is_pivot=lambda i, j: i == j)
