"""Missing entries. A mask may be traced, so nothing is removed: hidden entries are made inert.

In a covariance, each becomes an independent coordinate of variance 1, at which the value 0 is seen.
That adds only the constant −½ log 2π to a log-density, which is then taken out.
"""

from math import log, pi
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import is_traced, to_numpy
from tangents.kernels.arrays import nan_unless
from tangents.kernels.indexing import take
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.density import log_density
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.pairs import product_of, structured_congruence, structured_sum
from tangents.matrices.inverse import Inverse, held_precision, holds_inverse, unwrap_inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.reading.operands import as_matrix, formed
from tangents.matrices.sparse.algebra import holds_sparse
from tangents.matrices.sparse.matrix import SparseMatrix, as_sparse


def as_mask(observed: Any, size: int, of: str) -> Array:
    """`observed` as booleans of shape `(..., size)`."""
    mask: Any = jnp.asarray(observed) if is_traced(observed) else to_numpy(observed)
    if mask.dtype == object and all(isinstance(x, bool | np.bool_) for x in mask.flat):
        mask = mask.astype(bool)  # as pandas gives its nullable booleans
    if mask.dtype != bool or mask.shape[-1:] != (size,):
        raise TangentError(
            f"observed must be a boolean mask of shape (..., {size}), with True for each entry of "
            f"{of} that was seen, but is {mask.dtype} of shape {mask.shape}. For data with NaN in "
            f"their gaps, pass ~jnp.isnan({of})."
        )
    return jnp.asarray(mask)


def seen_entries(x: Array, observed: Array) -> Array:
    """`x`, with zero in value and derivative wherever it is hidden."""
    rank = max(x.ndim, observed.ndim)
    mask, values = (y[(None,) * (rank - y.ndim)] for y in (observed, x))
    return jnp.where(mask, values, jnp.zeros_like(values))


def hidden_constant(observed: Array, dtype: Any) -> Array:
    """What takes the hidden coordinates' constant out of a log-density."""
    return jnp.sum(~observed).astype(dtype) * (log(2 * pi) / 2)


def scaled_rows(H: AbstractMatrix, scale: Array) -> AbstractMatrix:
    """diag(scale) H, in the structure of one matrix H. A row with a scale of 0 may hold NaN."""

    def scaled(entries: Array, scale: Array) -> Array:
        return jnp.where(scale == 0, 0, entries) * scale

    if H.matrix_traits.diagonal:
        return Diagonal(scaled(H.diagonal(), scale))
    if H.matrix_traits.stores_dense:
        return as_matrix(scaled(H.to_dense(), scale[:, None]))
    if isinstance(H, BlockDiagonal) and not H.has_square_blocks:
        return BlockDiagonal(H.map_blocks(scaled_rows, H.split_by_block(scale, side=0)))
    if holds_sparse(H) and not H.stored_parts and (form := as_sparse(H)) is not None:
        A = form.as_general()
        return SparseMatrix(scaled(A.values, take(scale, A.pattern.rows)), A.pattern)
    return product_of(Diagonal(scale), H)


def masked_covariance(A: AbstractMatrix, observed: Array) -> AbstractMatrix:
    """One matrix, with the identity's rows and columns in place of its hidden ones."""
    A = unwrap_inverse(A)
    traits = A.matrix_traits
    if traits.diagonal:
        return Diagonal(jnp.where(observed, A.diagonal(), 1))
    if isinstance(A, BlockDiagonal):
        return BlockDiagonal(A.map_blocks(masked_covariance, A.split_by_block(observed)))
    if not (holds_inverse(A) or traits.stores_dense):
        # Any type that can be rescaled, and can take a diagonal, keeps its class. One that may be
        # singular must not become a class that may not.
        seen, hidden = (Diagonal(x.astype(A.dtype)) for x in (observed, ~observed))
        whole = structured_sum(structured_congruence(A, seen), hidden)
        if whole is not None and whole.matrix_traits.may_be_singular >= traits.may_be_singular:
            return whole
        if (form := equivalent(A)) is not A:
            return masked_covariance(form, observed)
    (dense,) = formed(
        A, remedy="With gaps it has no structure, so wrap it in Estimated(A, error=…)"
    )
    dense = jnp.where(observed[:, None] & observed[None], dense, jnp.eye(len(dense), dtype=A.dtype))
    return Semidefinite(dense) if traits.may_be_singular else PDMat(dense)


def _from_precision(offset: Array, precision: AbstractMatrix, observed: Array) -> Array:
    """p(seen) = p(x) / p(hidden | seen), at the most likely x. Both have structured precisions."""
    of_hidden = factorise(masked_covariance(precision, ~observed)).matrix
    pull = precision.matmul_columns(jnp.where(jnp.isinf(offset), 0, offset)[:, None])
    filled = -of_hidden.solve_columns(jnp.where(observed[:, None], 0, pull))[:, 0]
    whole = log_density(jnp.where(observed, offset, filled), Inverse(factorise(precision).matrix))
    rest = log_density(jnp.zeros_like(offset), Inverse(of_hidden))
    return whole - rest - hidden_constant(~observed, offset.dtype)


def _from_few_rows(offset: Array, cov: LowRank, observed: Array) -> Array:
    """At rank k, more than k coordinates have no density. So only k rows are ever read."""
    k = cov.factor.shape[1]
    (rows,) = jnp.nonzero(observed, size=k, fill_value=0)
    used, factor = jnp.arange(k) < jnp.sum(observed), cov.factor[rows]
    small = Semidefinite(LowRank(factor).to_dense())
    value = masked_log_density(seen_entries(offset[rows], used), small, used)
    return nan_unless(jnp.sum(observed) <= k, value)


def masked_log_density(offset: Array, cov: AbstractMatrix, observed: Array) -> Array:
    """The log-density of the observed entries, for an `offset` that is zero in the others."""
    cov, valid = unwrap_inverse(cov), has_image(cov)
    if precision := held_precision(cov):
        value = _from_precision(offset, precision, observed)
    elif isinstance(cov, LowRank) and 0 < cov.factor.shape[1] < len(offset):
        value = _from_few_rows(offset, cov, observed)
    else:
        value = log_density(offset, factorise(masked_covariance(cov, observed)).matrix)
        value += hidden_constant(observed, offset.dtype)
    return nan_unless(valid, jnp.where(jnp.any(observed), value, 0))
