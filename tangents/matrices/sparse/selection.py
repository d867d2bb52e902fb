"""A sparse design as a few dense columns, beside a block with at most one entry in each row."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.errors import is_formable
from tangents.kernels.indexing import add_at, take, take_or_zero
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.algebra import holds_sparse
from tangents.matrices.sparse.matrix import as_sparse
from tangents.matrices.sparse.patterns import SparsePattern


class Selection(NamedTuple):
    """The matrix Z whose row i is `weights[i]` at `columns[i]`, or is empty if that is n."""

    weights: Array
    columns: np.ndarray
    n: int

    @property
    def _is_square(self) -> bool:
        return np.array_equal(self.columns, np.arange(self.n))

    def picked(self, x: Array) -> Array:
        """The row of x that each row reads."""
        return x if self._is_square else take(x, self.columns, axis=0)

    def summed(self, terms: Array) -> Array:
        """For each coordinate, the sum of the terms of the rows that read it."""
        zeros = jnp.zeros_like(terms, shape=(self.n, *terms.shape[1:]))
        return terms if self._is_square else add_at(zeros, self.columns, terms)

    def times(self, x: Array) -> Array:
        return self.weights[:, None] * self.picked(x)

    def transposed_times(self, y: Array) -> Array:
        return self.summed(self.weights[:, None] * y)

    def is_even(self) -> bool:
        """Whether equally many rows read each coordinate."""
        counts = np.bincount(self.columns, minlength=self.n + 1)[: self.n]
        return bool(counts.min() == counts.max() > 0)


@patterns.cached
def _places(pattern: SparsePattern, block: range) -> tuple[np.ndarray, ...] | None:
    rows, columns, (m, n) = pattern.rows, pattern.columns, pattern.shape
    is_inside = (columns >= block.start) & (columns < block.stop)
    if np.bincount(rows[is_inside], minlength=1).max() > 1 or not is_formable((m, n - len(block))):
        return None
    (inside,), (outside,) = np.nonzero(is_inside), np.nonzero(~is_inside)
    dense = np.full((m, n - len(block)), len(pattern), np.int32)
    dense[rows[outside], columns[outside] - len(block) * (columns[outside] >= block.stop)] = outside
    places, read = np.full(m, len(pattern), np.int32), np.full(m, len(block), np.int32)
    places[rows[inside]], read[rows[inside]] = inside, columns[inside] - block.start
    return dense, places, read


def split_design(H: AbstractMatrix, block: range) -> tuple[Array, Selection] | None:
    """One matrix's columns outside the block, and those within it, if it has that form."""
    if not holds_sparse(H) or H.stored_parts or (form := as_sparse(H)) is None:
        return None
    H = form.as_general()
    if (found := _places(H.pattern, block)) is None:
        return None
    # XLA would take seconds to gather constant values while it compiles.
    values = lax.optimization_barrier(H.values)
    X, weights = (take_or_zero(values, places) for places in found[:2])
    return X, Selection(weights, found[2], len(block))
