"""The variances of a Gaussian's image under a linear map, whose covariance is never formed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.kernels.arrays import at_least, matmul, nan_unless, times
from tangents.kernels.chunks import sum_over_columns
from tangents.kernels.indexing import add_at, sum_into, take
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.banded.kernels import banded
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.pairs import product_of, structured_congruence
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.implicit.effects import WithEffects
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.constrained import on_subspace
from tangents.matrices.inverse import holds_inverse, unwrap_inverse
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.operands import (
    as_matrix,
    operation,
)
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.algebra import entries_on, holds_sparse
from tangents.matrices.sparse.matrix import SparseMatrix, sparse_or_full
from tangents.matrices.sparse.patterns import SparsePattern
from tangents.matrices.sparse.selection import split_design


@operation
def variances(cov: Any, A: Any) -> Array:
    """The diagonal of A Σ Aᵀ."""
    cov, A = map(as_matrix, in_common_precision(cov, A))
    found = at_least(0.0, vectorize(unchecked_variances, MATRIX, MATRIX)(cov, A))
    return nan_unless(has_image(cov)[..., None], found)


def unchecked_variances(cov: AbstractMatrix, A: AbstractMatrix) -> Array:
    traits, (m, _) = A.matrix_traits, A.matrix_shape
    if holds_improper(cov, Restricted) and not traits.stores_dense:
        read = on_subspace(cov, A.dtype)
        sizes = unchecked_variances(Diagonal(read.subspace.units[:, 0] ** 2), A)
        return read.variances(unchecked_variances(read.proper.cov, A), A.matmul_columns, sizes)
    if holds_inverse(cov) and not may_be_singular(cov):
        cov = unwrap_inverse(
            factorise(cov, "singular").matrix
        )  # its solves then use the operand's Cholesky factor
    if traits.stores_dense:
        return cov.quad_columns(A.to_dense().T)
    if traits.diagonal:
        return times(A.diagonal(), cov.diagonal()) * A.diagonal()
    if traits.half_bandwidth is not None:
        # Row i of A reaches only the coordinates near i, and so only entries near Σ's diagonal.
        width, rows = traits.half_bandwidth, jnp.arange(m)[:, None]
        near = rows + jnp.arange(-width, width + 1)[None]
        inside, near = (near >= 0) & (near < m), jnp.clip(near, 0, m - 1)
        weights = jnp.where(inside, A.entries(jnp.broadcast_to(rows, near.shape), near), 0)
        bands = cov.lower_bands(2 * width)
        blocks = banded.entries(bands, bands, *jnp.broadcast_arrays(near[..., None], near[:, None]))
        return jnp.sum(weights[..., None] * blocks * weights[:, None], axis=(1, 2))
    if (found := _by_selection(cov, A)) is not None:
        return found
    if holds_sparse(A) and not A.stored_parts:
        return _by_pairs(cov, sparse_or_full(A))
    if (mapped := structured_congruence(cov, A)) is not None:
        return mapped.diagonal()
    if isinstance(A, BlockDiagonal) and A.cost_of("entries") is Cost.LINEAR:  # small, dense blocks
        return _by_pairs(cov, sparse_or_full(A))
    return _by_chunks(cov, A)


def _by_selection(cov: AbstractMatrix, A: AbstractMatrix) -> Array | None:
    """If each row reads one coordinate, beside any dense effects, Σ's diagonal is enough."""
    (m, n), has_effects = A.matrix_shape, isinstance(cov, WithEffects)
    block, rest = (cov.block, cov.parts()[1]) if isinstance(cov, WithEffects) else (range(n), cov)
    if (design := split_design(A, block)) is None:
        return None
    X, Z = design
    # An implicit covariance may need a solve for each entry of its diagonal, so few rows go alone.
    is_dear = isinstance(rest, AbstractImplicit) and m * (1 if iterative_parts(rest) else 8) < n
    if is_dear or (not has_effects and rest.cost_of("diagonal") >= Cost.CHUNKED):
        return None
    found = (
        Z.weights
        * Z.picked(unchecked_variances(rest, ScaledIdentity(jnp.ones((), A.dtype), Z.n)))
        * Z.weights
    )
    if isinstance(cov, WithEffects):
        found += cov.parts()[0].quad_columns((X + Z.times(cov.gain)).T)
    return found


def _by_pairs(cov: AbstractMatrix, A: SparseMatrix) -> Array:
    """Row i of A needs Σ only where two of its own entries meet.

    A long row has so many such pairs that a product with Σ costs less.
    """
    (m, n), rows, columns = A.matrix_shape, A.pattern.rows, A.pattern.columns
    cost, read = entries_on(cov)
    if cost is Cost.CHUNKED:
        return _by_chunks(cov, A)
    is_long = np.bincount(rows, minlength=m) ** 2 > 4 * n
    short, long = np.flatnonzero(~is_long[rows]), np.flatnonzero(is_long[rows])
    across = SparsePattern(columns[short], rows[short], (n, m))
    down = SparsePattern(rows[short], columns[short], (m, n))
    pairs, index, left, right = patterns.of_product(across, down, False)
    terms = times(take(A.values, short[left]), take(read(pairs), index))
    found = sum_into(m, rows[short[left]], times(terms, take(A.values, short[right])))
    if not long.size:
        return found
    chosen, among = np.unique(rows[long], return_inverse=True)
    rest = SparseMatrix(take(A.values, long), SparsePattern(among, columns[long], (len(chosen), n)))
    return add_at(found, chosen, _by_chunks(cov, rest))


def _by_chunks(cov: AbstractMatrix, A: AbstractMatrix) -> Array:
    def chunk(identity: Array, _: Array) -> Array:
        return matmul(identity, cov.quad_columns(A.transpose().matmul_columns(identity))[:, None])

    return sum_over_columns(chunk, A.matrix_shape[0], cov.dtype)[:, 0]


@operation
def group_covariances(cov: Any, A: Any, width: int) -> Array:
    """The blocks `(m, width, width)` on the diagonal of A Σ Aᵀ, from the variances of sums of rows.

    Each row is first scaled to a variance of 1, so that a small one is not lost beside a large one.
    """

    def one(cov: AbstractMatrix, A: AbstractMatrix, own: Array) -> Array:
        (first, second), starts = np.triu_indices(width, 1), np.arange(0, len(own), width)
        units = lax.stop_gradient(jnp.sqrt(jnp.where(own > 0, own, 1)))
        pairs = (starts[:, None, None] + np.stack([first, second], axis=1)).reshape(-1, 2)
        pattern = SparsePattern(np.arange(pairs.size) // 2, pairs.ravel(), (len(pairs), len(own)))
        sums = product_of(SparseMatrix(1 / units[pairs.ravel()], pattern), A)
        crossed = unchecked_variances(cov, sums) - jnp.sum((own / units / units)[pairs], axis=1)
        crossed = (crossed / 2 * jnp.prod(units[pairs], axis=1)).reshape(len(starts), -1)
        places = np.diag(np.arange(width))
        places[first, second] = places[second, first] = width + np.arange(len(first))
        return jnp.hstack([own.reshape(-1, width), crossed])[:, places]

    cov, A = map(as_matrix, in_common_precision(cov, A))
    if width == 1:
        return variances(cov, A)[..., None, None]
    return vectorize(one, MATRIX, MATRIX, 1)(cov, A, variances(cov, A))
