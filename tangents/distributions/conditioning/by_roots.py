"""Conditioning a definite Gaussian, with definite noise, by QR factorisations of square roots.

No covariance is ever subtracted from another, and none is formed from its root. So the result
stays positive definite and accurate however vague the prior or precise the observations.

Below, H and the surprise y − H μ are whitened by the noise, so that the mean's shift x minimises
‖H x − surprise‖² + xᵀ Σ⁻¹ x. A QR factorisation solves that, but under a vague prior the
surprise is huge, and its rounding leaks into the directions that were not observed. So each
solution is refined once, from its residual, which is small.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.distributions.conditioning.observations import log_density_by_whitener, stacked_qr
from tangents.distributions.conditioning.posterior import (
    KEEP_IMPLICIT,
    Posterior,
    Request,
    normalising_constant,
    precision_of,
)
from tangents.kernels.arrays import diagonal, matmul, nan_unless
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.dense.triangular import lower_half, solve_triangular
from tangents.kernels.low_rank import woodbury
from tangents.kernels.singularity import rounding_of_root
from tangents.kernels.units import power_of_two, sum_of_logs
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    Inverse,
    LowRank,
    LowRankPlusDiagonal,
)
from tangents.matrices.dispatch.table import (
    BY_THIN_FACTORS,
    LAST_RESORT,
    built_in,
)
from tangents.matrices.inverse import inverted
from tangents.matrices.low_rank_plus_diagonal import thin_parts
from tangents.matrices.reading.operands import as_matrix
from tangents.rules.linalg import balanced_logdet

Prior = TypeVar("Prior")


def with_any_noise(
    update: Callable[[Prior, Array], Posterior],
    prior: Prior,
    H: AbstractMatrix,
    noise: AbstractMatrix,
) -> Posterior:
    """An `update` that is written for standard normal noise, applied to any."""
    root = noise.smooth_root()
    whiten = root.solve_columns
    posterior, shift, evidence = update(prior, whiten(H.checked_dense()))

    def log_evidence(surprise: Array) -> Array:
        assert evidence
        # A dense root gives its pivots for nothing. A structure has a cheaper rule for its own.
        half = root.logdet() if root.matrix_traits.stores_dense else balanced_logdet(noise) / 2
        return evidence(whiten(surprise[:, None])[:, 0]) - half

    return Posterior(posterior, lambda x: shift(whiten(x)), evidence and log_evidence)


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_THIN_FACTORS)
def _on_few_rows(
    cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, request: Request
) -> Any:
    m, n = H.matrix_shape
    if m > n or not (thin := thin_parts(precision_of(cov))):
        return NotImplemented

    def log_evidence(surprise: Array) -> Array:
        """From a root of y's covariance, so that no gradient cancels as a variance vanishes."""
        root = request.prior.smooth_root().transpose().matmul_columns(H.checked_dense().T)
        if noise.matrix_traits.diagonal:
            found = orthonormalise(root, noise.diagonal())
        else:
            found = stacked_qr(root, noise.smooth_root().checked_dense())
        return log_density_by_whitener(found.inverse, surprise)

    return with_any_noise(_with_columns_added, thin, H, noise)._replace(log_evidence=log_evidence)


@built_in("condition", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _densely(
    cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, request: Request
) -> Any:
    remedy = KEEP_IMPLICIT
    if not request.dense:
        remedy = "The covariance of the observations has no structure either. Use fewer of them"
    require_formable(cov.matrix_shape, cov, remedy=remedy)
    if isinstance(cov, Inverse):
        return with_any_noise(_from_precision_root, inverted(request.prior), H, noise)
    return with_any_noise(from_covariance_root, request.prior, H, noise)


def _with_columns_added(thin: tuple[Array, Array], H: Array) -> Posterior:
    """The new precision is the old one plus Hᵀ H, so the rows of H join its low-rank factor."""
    factor, diag = jnp.hstack([thin[0], H.T]), thin[1]

    def shift(surprise: Array) -> Array:
        parts = woodbury.split_for_entries(factor, diag)
        coefficients = jnp.pad(surprise, [(factor.shape[1] - len(H), 0), (0, 0)])
        x = parts.weighted(parts.gain(coefficients))
        pull = parts.regress(parts.weighted(diag[:, None]) * x).solved
        return x + parts.weighted(parts.gain(coefficients - matmul(factor.T, x)) - pull)

    return Posterior(Inverse(LowRankPlusDiagonal(factor, diag)), shift)


def _from_precision_root(precision: AbstractMatrix, H: Array) -> Posterior:
    """The new precision is the Gram matrix of H stacked on the old one's root."""
    balanced = precision.balanced_form()
    scale = power_of_two(-balanced.unit, H.dtype)
    stacked = jnp.vstack([H * scale[None], balanced.matrix.smooth_root().to_dense().T])
    basis, factor, inverse = orthonormalise(stacked, jnp.zeros_like(scale))

    def shift(surprise: Array) -> Array:
        target = jnp.pad(surprise, [(0, len(scale)), (0, 0)])
        x = matmul(inverse, matmul(basis.T, target))
        x += matmul(inverse, matmul(basis.T, target - matmul(stacked, x)))
        return scale[:, None] * x

    unbalanced = power_of_two(balanced.unit, H.dtype)[:, None] * factor
    return Posterior(Inverse(Cholesky(unbalanced)), shift)


def from_covariance_root(cov: AbstractMatrix, H: Array) -> Posterior:
    return _from_updated_factor(H, *_updated_factor(cov.cholesky().to_dense(), H))


@built_in("condition", LowRank, AbstractMatrix)
def _from_thin_root(
    cov: Any, H: AbstractMatrix, noise: AbstractMatrix, request: Request
) -> Posterior:
    """For x = μ + U z, it is enough to condition the k standard normal numbers z."""
    whiten = noise.smooth_root().solve_columns

    def update(_: AbstractMatrix, of_z: Array) -> Posterior:
        identity = jnp.eye(of_z.shape[1], dtype=of_z.dtype)
        root, seen, shrinkage = _updated_factor(identity, of_z)
        latent = _from_updated_factor(of_z, root, seen, shrinkage)
        # U K cancels, and is mended, as L K does in `_updated_factor`. The error is zero in exact
        # arithmetic, so what multiplies it needs no derivative, which would only amplify rounding.
        factor = matmul(cov.factor, shrinkage)
        error = matmul(lax.stop_gradient(seen.T), whiten(H.matmul_columns(factor)) - seen)
        factor -= matmul(lax.stop_gradient(factor), error)
        return Posterior(
            LowRank(factor), lambda x: matmul(cov.factor, latent.shift(x)), latent.log_evidence
        )

    return with_any_noise(update, cov, as_matrix(H.matmul_columns(cov.factor)), noise)


def _from_updated_factor(H: Array, factor: Array, seen: Array, shrinkage: Array) -> Posterior:
    def shift(surprise: Array) -> Array:
        whitened = matmul(seen.T, surprise)
        x, pull = matmul(factor, whitened), matmul(shrinkage.T, matmul(shrinkage, whitened))
        return x + matmul(factor, matmul(seen.T, surprise - matmul(H, x)) - pull)

    def log_evidence(surprise: Array) -> Array:
        # The shift in the prior's own units is K Fᵀ Hᵀ times the surprise, and det K is what the
        # observations take from the prior's volume. Neither needs a solve with the prior.
        column = surprise[:, None]
        residual = column - matmul(H, shift(column))
        moved = matmul(shrinkage, matmul(seen.T, column))
        squares = jnp.sum(residual * residual) + jnp.sum(moved * moved)
        return sum_of_logs(diagonal(shrinkage)) - squares / 2 - normalising_constant(surprise)

    return Posterior(Cholesky(factor), shift, log_evidence)


@lasting_jvp
def _updated_factor(prior: Array, H: Array) -> tuple[Array, Array, Array]:
    """The posterior's factor F = L K, then H F and K, where K Kᵀ = (I + (H L)ᵀ H L)⁻¹."""
    # H L cancels in a vague direction that H does not see. The rounding that is left must be small
    # beside the deviation of the observation, or it would pass for a measurement of that direction.
    mapped, rounding = matmul(H, prior), rounding_of_root(H) * matmul(jnp.abs(H), jnp.abs(prior))
    is_clear = jnp.all(rounding <= jnp.max(jnp.abs(mapped), axis=1, keepdims=True, initial=1))
    # Taking the columns in reverse makes K lower triangular, and so L K too.
    mapped = jnp.flip(nan_unless(is_clear, mapped), 1)
    basis, _, inverse = orthonormalise(mapped, jnp.ones_like(prior[0]))
    seen, shrinkage = jnp.flip(basis, 1), jnp.flip(inverse)
    factor = matmul(prior, shrinkage)
    # Where a vague coordinate is measured well, the sums in F = L K cancel. But the QR gives `seen`
    # = H F to full accuracy, so H `factor` − `seen` shows the error, and the Kalman gain F (H F)ᵀ
    # takes it out. The diagonal of F is a product with no sum, so F⁻¹ times the error is strictly
    # lower. Whole columns are mended, which keeps a vague one that H does not see out of its sight.
    error = jnp.tril(matmul(seen.T, matmul(H, factor) - seen), -1)
    return factor - matmul(factor, error), seen, shrinkage


@_updated_factor.defjvp
def _updated_factor_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    """The derivative of F = L K would cancel as F itself does, so it is not taken that way.

    It comes from the posterior's precision L⁻ᵀ L⁻¹ + Hᵀ H, whose terms are both positive.
    """
    (prior, H), (d_prior, dH) = primals, tangents
    factor, seen, shrinkage = result = _updated_factor(prior, H)
    relative, moved = matmul(solve_triangular(prior, d_prior), shrinkage), matmul(dH, factor)
    half = matmul(shrinkage.T, relative) - matmul(seen.T, moved)
    change = lower_half(half + half.T)  # F⁻¹ dF
    # H F stacked on K is orthonormal, so it moves by a rotation, plus a part orthogonal to itself.
    # That part is a difference of large terms, and a second projection takes out their rounding.
    basis, above = jnp.vstack([seen, shrinkage]), jnp.triu(half, 1)
    away = jnp.vstack([moved, -relative]) + matmul(basis, half)
    d_basis = away + matmul(basis, above.T - above - matmul(basis.T, away))
    return result, (matmul(factor, change), d_basis[: len(H)], d_basis[len(H) :])
