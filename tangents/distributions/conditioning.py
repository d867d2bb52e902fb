"""The posterior of a Gaussian, given linear observations with Gaussian noise.

No covariance is ever subtracted from another, so the result stays positive definite however
precise the observations are.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.distributions.covariance import as_covariance, definite, eagerly_if_known, validated
from tangents.distributions.transforms import as_linear_map
from tangents.kernels.arrays import matmul, plus
from tangents.kernels.triangular import gram_cholesky, solve_cholesky, solve_triangular
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    Inverse,
    LowRankPlusDiagonal,
    SymmetricBanded,
)
from tangents.matrices.algebra import congruent, sum_of
from tangents.matrices.coupling import opened
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.inputs import promote
from tangents.matrices.operands import as_matrix, as_vectors, operation


def condition(mean: Array, cov: Any, H: Any, y: Any, noise: Any) -> tuple[Array, Any]:
    H = as_linear_map(H, "H", mean.shape[-1])
    m = as_matrix(H)._size[0]
    with eagerly_if_known(noise):
        noise = validated(as_covariance(noise, "The noise"), None, "The noise")
    if as_matrix(noise)._size[0] != m:
        raise TangentError(
            f"The noise must be {m} × {m}, as H has {m} rows, but has shape "
            f"{as_matrix(noise).shape}."
        )
    return _condition(mean, cov, H, as_vectors(y, "y", m, "H's rows"), noise)


@operation
def _condition(mean: Array, cov: Any, H: Any, y: Array, noise: Any) -> tuple[Array, Any]:
    mean, cov, H, y, noise = promote(mean, as_matrix(cov), as_matrix(H), y, as_matrix(noise))
    surprise = vectorize(
        lambda mean, H, y: y[:, None] - H.matmul_columns(mean[:, None]), 1, MATRIX, 1
    )
    # Apart, so that a batch of observations shares one posterior covariance.
    posterior = vectorize(_posterior, MATRIX, MATRIX, MATRIX)(cov, H, noise)
    shift = vectorize(_shift, MATRIX, MATRIX, MATRIX, 2)(cov, H, noise, surprise(mean, H, y))
    return plus(mean, shift), posterior


def _precision(cov: AbstractMatrix) -> AbstractMatrix:
    return opened(Inverse(cov))


def _adds_diagonal(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> bool:
    """Whether each observation is of one coordinate, and the prior's precision can absorb it."""
    absorbs = isinstance(_precision(cov), AbstractDiagonal | LowRankPlusDiagonal | SymmetricBanded)
    return absorbs and all(isinstance(opened(A), AbstractDiagonal) for A in (H, noise))


def _adds_low_rank(cov: AbstractMatrix, H: AbstractMatrix) -> bool:
    m, n = H._size
    return m <= n and isinstance(_precision(cov), AbstractDiagonal | LowRankPlusDiagonal)


def _whitened(H: AbstractMatrix, noise: AbstractMatrix) -> Array:
    return definite(noise).root().solve_columns(H._dense())


def _posterior(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    precision = _precision(cov)
    if _adds_diagonal(cov, H, noise):
        gained = congruent(_precision(definite(noise)), opened(H))
        return _precision(sum_of(precision, gained))
    if _adds_low_rank(cov, H):
        factor = _whitened(H, noise).T
        if isinstance(precision, LowRankPlusDiagonal):
            return Inverse(
                LowRankPlusDiagonal(jnp.hstack([precision.factor, factor]), precision.diag)
            )
        return Inverse(LowRankPlusDiagonal(factor, precision.diagonal()))
    require_formable(cov._size, cov)
    if isinstance(cov, Inverse):
        root = definite(cov.operand).root().to_dense()
        return Inverse(Cholesky(gram_cholesky(jnp.vstack([_whitened(H, noise), root.T]))))
    # With B = R⁻¹ H L, the posterior is L (I + BᵀB)⁻¹ Lᵀ. Factorising I + BᵀB from its last
    # row up, as T Tᵀ with T upper triangular, makes L T⁻ᵀ lower triangular.
    prior = definite(cov).cholesky().to_dense()
    seen = matmul(_whitened(H, noise), prior)
    stacked = jnp.vstack([seen, jnp.eye(len(prior), dtype=prior.dtype)])
    upper = jnp.flip(gram_cholesky(jnp.flip(stacked, axis=1)))
    return Cholesky(solve_triangular(upper, prior.T, lower=False).T)


def _shift(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, surprise: Array) -> Array:
    """How far the mean moves, by ridge regression in whitened coordinates."""
    if _adds_diagonal(cov, H, noise):
        pull = H.matmul_columns(definite(noise).solve_columns(surprise))
        return definite(_posterior(cov, H, noise)).matmul_columns(pull)[:, 0]
    root = definite(cov).root()
    seen = root.transpose().matmul_columns(_whitened(H, noise).T).T
    target = definite(noise).root().solve_columns(surprise)
    m, n = seen.shape

    def solve_gram(tall: Array, b: Array) -> Array:
        identity = jnp.eye(tall.shape[1], dtype=tall.dtype)
        return solve_cholesky(gram_cholesky(jnp.vstack([tall, identity])), b)

    # Of the two equal forms, the one with the smaller system is also the one that does not cancel.
    if m <= n:
        return root.matmul_columns(matmul(seen.T, solve_gram(seen.T, target)))[:, 0]
    return root.matmul_columns(solve_gram(seen, matmul(seen.T, target)))[:, 0]
