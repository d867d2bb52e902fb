"""The image of a Gaussian under a linear map with noise, and that image's variances."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.distributions.covariance import as_noise, spoiled_unless, warn_if_rank_is_lost
from tangents.distributions.singular import (
    TOO_VAGUE_FOR_ENTRIES,
    may_be_singular,
    refuse_nan,
    rooted,
)
from tangents.kernels import banded, semidefinite
from tangents.kernels.arrays import at_least, matmul, nan_unless, plus, times
from tangents.kernels.chunks import sum_over_columns
from tangents.kernels.indexing import add_at, sum_into, take
from tangents.kernels.semidefinite import Rooted
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Cholesky,
    Kronecker,
    LowRank,
    PDMat,
    ScaledIdentity,
    Semidefinite,
    SparseMatrix,
    SparsePattern,
    SparseSymmetric,
    Symmetric,
    patterns,
)
from tangents.matrices.costs import Cost
from tangents.matrices.definite import definite
from tangents.matrices.guards import require_invertible_map
from tangents.matrices.inputs import as_array, in_common_precision
from tangents.matrices.inverse import holds_inverse, opened
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.operands import as_matrix, as_operand, as_result, as_vectors, operation
from tangents.matrices.pairs import congruent
from tangents.matrices.sparse_algebra import entries_on
from tangents.matrices.sparse_matrix import AbstractSparse, sparse_or_full
from tangents.matrices.table import ADD, BY_DENSE_CLASS, CONGRUENCE, LAST_RESORT


def as_linear_map(A: Any, name: str, n: int) -> Any:
    A = as_operand(A, name)
    if as_matrix(A).matrix_shape[1] != n or jnp.issubdtype(as_matrix(A).dtype, jnp.complexfloating):
        raise TangentError(
            f"{name} must be real, of shape (..., m, {n}) to match the Gaussian, but is "
            f"{as_matrix(A).dtype} of shape {as_matrix(A).shape}."
        )
    return A


def as_offset(b: Any, size: int) -> Array | None:
    if b is None:
        return None
    b = as_array(b, "b")
    return as_vectors(b, "b", size, "A's rows") if b.ndim else b


def affine(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Array, Any]:
    require_one_order({"A's rows": (A, 0), "b": (b, -1)} | both_axes("the noise", noise))
    A = as_linear_map(A, "A", mean.shape[-1])
    m = as_matrix(A).matrix_shape[0]
    b = as_offset(b, m)
    noise = None if noise is None else as_noise(noise, m, "A", allow_zeros=True)
    image, mapped = _image(mean, cov, A, noise)
    require_invertible_map(cov, A, mapped)
    if _is_stored_state(cov, as_matrix(A)):
        refuse_nan(mapped, (cov, A, noise), TOO_VAGUE_FOR_ENTRIES, valid=(cov, noise))
    elif noise is None:
        warn_if_rank_is_lost(cov, mapped)
    elif isinstance(cov, Cholesky):
        message = (
            "The image is singular, because the noise does not fill what A leaves out, and a "
            "Cholesky cannot hold it. Start from a Semidefinite."
        )
        refuse_nan(mapped, (cov, A, noise), message)
    return image if b is None else plus(image, b), mapped


def if_valid(source: Any, mean: Array, cov: Any) -> tuple[Array, Any]:
    """The result, or NaN if `source` is no covariance, since the result need not show that.

    A singular `source`, such as a projection leaves, has no density but does have an image.
    """
    valid = as_matrix(source).semidefiniteness()
    return spoiled_unless(valid, mean, 1), spoiled_unless(valid, cov)


@operation
def _image(mean: Array, cov: Any, A: Any, noise: Any) -> tuple[Array, Any]:
    mean, cov, A, noise = in_common_precision(mean, cov, A, noise)
    cov, A = as_matrix(cov), as_matrix(A)
    image = A.matmul_columns(mean[..., None])[..., 0]
    if noise is None:
        return if_valid(cov, image, _exact_image(cov, A))
    return if_valid(noise, *if_valid(cov, image, _noisy_image(cov, A, as_matrix(noise))))


def _is_stored_state(cov: Any, A: AbstractMatrix) -> bool:
    """Whether this may be a step of a recursion, on a state that is held as its entries."""
    return isinstance(cov, Semidefinite) and A.matrix_shape == cov.matrix_shape


def _dense_image(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix | None) -> Array:
    """A Σ Aᵀ + noise, as an array that rounding has left semidefinite."""
    m = A.matrix_shape[0]
    require_formable((m, m), cov, A)

    def one(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
        with jax.debug_nans(False):
            source = rooted(cov)
            if cov.matrix_traits.definite:
                # An earlier map without full rank may have left it singular. It still has an image.
                spare, failed = semidefinite.pivoted_root(source.matrix)[0], jnp.isnan(source.root)
                source = Rooted.of(
                    source.matrix, jnp.where(failed.any(), spare, source.root), False
                )
        step = source, A.checked_dense(), rooted(noise)
        found = semidefinite.image(*step)
        if _is_stored_state(cov, A):
            return nan_unless(semidefinite.holds_image(*step, found), found.matrix)
        return found.matrix

    noise = LowRank(jnp.zeros((m, 0), cov.dtype)) if noise is None else noise
    return vectorize(one, MATRIX, MATRIX, MATRIX)(cov, A, noise)


def _exact_image(cov: AbstractMatrix, A: AbstractMatrix) -> Any:
    """`congruence`'s result, with a `Semidefinite` for each dense part that may be singular."""
    if isinstance(cov, LowRank) and A.matrix_traits.stores_dense:
        return LowRank(vectorize(semidefinite.mapped_root, 2, 2)(A.to_dense(), cov.factor))
    result, (m, n) = congruent(cov, A), A.matrix_shape
    if isinstance(result, Kronecker) and isinstance(cov, Kronecker) and isinstance(A, Kronecker):
        return Kronecker(*map(_exact_image, cov.matrix_parts, A.matrix_parts))
    may_cancel = not isinstance(A, ScaledIdentity)
    if (
        isinstance(result, Symmetric | SparseSymmetric)
        and may_cancel
        and (m > n or may_be_singular(cov))
    ):
        return Semidefinite(_dense_image(cov, A, None))
    return as_result(result)


def _noisy_image(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    m, n = A.matrix_shape
    if isinstance(cov, Cholesky):

        def factor(cov: Cholesky, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
            with jax.debug_nans(False):  # singular noise is valid here
                lower, is_definite = jnp.tril(cov.factor), jnp.isfinite(definite(noise).logdet())
            return semidefinite.factor_of_image(
                lower, A.checked_dense(), rooted(noise), is_definite
            )

        return Cholesky(vectorize(factor, MATRIX, MATRIX, MATRIX)(cov, A, noise), lower=True)
    if isinstance(cov, Semidefinite):
        return Semidefinite(_dense_image(cov, A, noise))
    cov, noise = opened(cov), opened(noise)
    # An inverse cannot hold a map with a zero on its diagonal, although the sum may be definite.
    # And with singular noise, the parts of a composite could be left singular in definite classes.
    unsafe = holds_inverse(cov) or (may_be_singular(noise) and bool(cov.stored_parts))
    mapped = None if unsafe else CONGRUENCE(cov, A, above=LAST_RESORT)
    if mapped is None and m > n and noise.matrix_traits.diagonal and not may_be_singular(cov):
        mapped = LowRank(A.matmul_columns(definite(cov).smooth_root().checked_dense()))
    total = None if mapped is None else ADD(as_matrix(mapped), noise, above=BY_DENSE_CLASS + 1)
    if total is not None:
        return as_matrix(total)
    if may_be_singular(noise) or may_be_singular(cov):
        dense = _dense_image(cov, A, noise)
        return Semidefinite(dense) if may_be_singular(noise) else PDMat(dense)
    require_formable((m, m), cov, A)
    outer = A.checked_dense()
    return PDMat(plus(matmul(outer, cov.matmul_columns(outer.mT)), noise.checked_dense()))


@operation
def variances(cov: Any, A: Any) -> Array:
    """The diagonal of A Σ Aᵀ."""
    cov, A = map(as_matrix, in_common_precision(cov, A))
    found = at_least(0.0, vectorize(_variances, MATRIX, MATRIX)(cov, A))
    return nan_unless(cov.semidefiniteness()[..., None], found)


def _variances(cov: AbstractMatrix, A: AbstractMatrix) -> Array:
    traits, (m, _) = A.matrix_traits, A.matrix_shape
    if holds_inverse(cov) and not may_be_singular(cov):
        cov = opened(definite(cov))  # its solves then use the operand's Cholesky factor
    if traits.stores_dense:
        return cov.quad_columns(A.to_dense().T)
    if traits.diagonal:
        return A.diagonal() * cov.diagonal() * A.diagonal()
    if traits.half_bandwidth is not None:
        # Row i of A reaches only the coordinates near i, and so only entries near Σ's diagonal.
        width, rows = traits.half_bandwidth, jnp.arange(m)[:, None]
        near = rows + jnp.arange(-width, width + 1)[None]
        inside, near = (near >= 0) & (near < m), jnp.clip(near, 0, m - 1)
        weights = jnp.where(inside, A.entries(jnp.broadcast_to(rows, near.shape), near), 0)
        bands = cov.lower_bands(2 * width)
        blocks = banded.entries(bands, bands, *jnp.broadcast_arrays(near[..., None], near[:, None]))
        return jnp.sum(weights[..., None] * blocks * weights[:, None], axis=(1, 2))
    if isinstance(A, AbstractSparse):
        return _by_pairs(cov, A.as_general())
    if (mapped := CONGRUENCE(cov, A, above=LAST_RESORT)) is not None:
        return as_matrix(mapped).diagonal()
    if isinstance(A, BlockDiagonal) and A.cost_of("entries") is Cost.LINEAR:  # small, dense blocks
        return _by_pairs(cov, sparse_or_full(A))
    return _by_chunks(cov, A)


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
    pairs, index, left, right = patterns.product(across, down, False)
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
