"""Conditioning a definite Gaussian, with definite noise, by QR factorisations of square roots.

No covariance is ever subtracted from another, and none is formed from its root. So the result
stays positive definite and accurate however vague the prior or precise the observations.

This file finds the covariance. The mean and the evidence come from `latent.py`.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.inference.conditioning.latent import Latent, Shrunk, latent_posterior
from tangents.inference.conditioning.observation import KEEP_IMPLICIT, Observation
from tangents.inference.conditioning.precisions import by_covariances
from tangents.kernels.arrays import diagonal, epsilon, matmul, nan_unless
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.triangular import lower_half, solve_triangular
from tangents.kernels.singularity import rounding_of_root
from tangents.kernels.units import inverse_root, quotient
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.factor import Factor
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.dispatch.table import built_in
from tangents.matrices.inverse import Inverse, inverted, precision_of, unwrap_inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal, thin_parts
from tangents.matrices.reading.operands import as_matrix

UNSEEN = Fault(
    "Rounding would decide the posterior: the Gaussian is so vague in a direction that H does not "
    "see that its rounding outweighs the noise. Tighten the prior, or use float64."
)


def _with_latent(cov: AbstractMatrix, root: AbstractMatrix, latent: Latent) -> Conditional:
    return Conditional(cov, lambda x: root.matmul_columns(latent.shift(x)), latent.log_evidence)


def shrink_low_rank(prior: Factor, seen: Observation, dense: bool) -> Conditional | None:
    """Given z, the coordinates of x = U z + √d ε are independent, and each is shrunk by itself."""
    cov, keeps_class = prior.cov, seen.is_direct or not dense
    if not (isinstance(cov, LowRankPlusDiagonal) and seen.is_entrywise and keeps_class):
        return None
    h, r = seen.H.diagonal(), unwrap_inverse(seen.noise.matrix).diagonal()
    spread = r + h * h * cov.diag
    whitened, kept = (h * inverse_root(spread))[:, None] * cov.factor, quotient(r, spread)
    latent = orthonormalise(whitened, jnp.ones_like(cov.factor[0]))
    factor = kept[:, None] * matmul(cov.factor, latent.inverse)
    total = LowRankPlusDiagonal(h[:, None] * cov.factor, spread)
    return by_covariances(LowRankPlusDiagonal(factor, kept * cov.diag), cov, seen.H, total)


def widen_low_rank_precision(prior: Factor, seen: Observation) -> Conditional | None:
    """The new precision is the old one plus Hᵀ H, so a few rows of H join its low-rank factor."""
    (m, n), noise = seen.H.matrix_shape, seen.noise
    if m > n or not (thin := thin_parts(precision_of(prior.cov))):
        return None
    rows, root, noise_root = seen.H.checked_dense(), prior.root(), noise.root()
    factor = jnp.hstack([thin[0], noise_root.solve_columns(rows).T])
    latent = latent_posterior(
        lambda x: root.transpose().matmul_columns(x.T).T, rows, noise.matrix, noise_root
    )
    return _with_latent(Inverse(LowRankPlusDiagonal(factor, thin[1])), root, latent)


def from_dense_roots(prior: Factor, seen: Observation, dense: bool) -> Conditional:
    """The last resort. A prior that is stored as a precision gives a posterior that is."""
    too_many = "The covariance of the observations has no structure either. Use fewer of them"
    require_formable(prior.cov.matrix_shape, prior.cov, remedy=KEEP_IMPLICIT if dense else too_many)
    return rotate_roots(prior, seen, as_precision=isinstance(prior.cov, Inverse))


def rotate_roots(prior: Factor, seen: Observation, as_precision: bool = False) -> Conditional:
    """The posterior as a `Cholesky`, or as the inverse of one."""
    rows, noise_root, root = seen.H.checked_dense(), seen.noise.root(), prior.root().checked_dense()
    whitened = noise_root.solve_columns(rows)
    cov: AbstractMatrix
    if as_precision:
        factor = _updated_precision(inverted(prior.matrix), whitened)
        cov = Inverse(Cholesky(factor, lower=True))
    else:
        factor = _updated_factor(prior.matrix.cholesky().to_dense(), whitened)[0]
        cov = Cholesky(factor, lower=True)
    # A search needs the covariance's own factorisation at each step, and its mean can share that.
    is_search = seen.curvature is not None
    latent = latent_posterior(
        lambda x: _mapped(x, root), rows, seen.noise.matrix, noise_root, by_precisions=is_search
    )
    status = UNSEEN.when(jnp.any(jnp.isnan(factor)))
    return _with_latent(cov, as_matrix(root), latent)._replace(status=status)


@built_in("condition", LowRank, AbstractMatrix)
def _from_thin_root(cov: Any, H: AbstractMatrix, noise: AbstractMatrix) -> Conditional:
    """For x = μ + U z, it is enough to condition the k standard normal numbers z."""
    noise_root = noise.smooth_root()
    whiten, of_z = noise_root.solve_columns, H.matmul_columns(cov.factor)
    _, seen, shrinkage = _updated_factor(jnp.eye(of_z.shape[1], dtype=of_z.dtype), whiten(of_z))
    # U K cancels, and is corrected, as L K does in `_updated_factor`. The error is zero in exact
    # arithmetic, so what multiplies it needs no derivative, which would only amplify rounding.
    factor = matmul(cov.factor, shrinkage)
    error = matmul(lax.stop_gradient(seen.T), whiten(H.matmul_columns(factor)) - seen)
    factor -= matmul(lax.stop_gradient(factor), error)
    latent = latent_posterior(lambda x: x, of_z, noise, noise_root)
    return _with_latent(LowRank(factor), cov.root(), latent)


def _updated_precision(precision: AbstractMatrix, H: Array) -> Array:
    """The new precision is the Gram matrix of H stacked on the old one's root."""
    balanced = precision.balanced_form()
    scale = power_of_two(-balanced.unit, H.dtype)
    stacked = jnp.vstack([H * scale[None], balanced.matrix.smooth_root().to_dense().T])
    return orthonormalise(stacked, jnp.zeros_like(scale)).factor / scale[:, None]


def _mapped(H: Array, root: Array) -> Array:
    """H times the prior's root, for an H that is whitened by the noise.

    The product cancels in a vague direction that H does not see. The rounding that is left must be
    small beside the deviation of the observation, or it would pass for a measurement.
    """
    mapped, rounding = matmul(H, root), rounding_of_root(H) * matmul(jnp.abs(H), jnp.abs(root))
    return nan_unless(
        jnp.all(rounding <= jnp.max(jnp.abs(mapped), axis=1, keepdims=True, initial=1)), mapped
    )


@lasting_jvp
def _updated_factor(prior: Array, H: Array) -> tuple[Array, Array, Array]:
    """The posterior's factor F = L K, then H F and K, where K Kᵀ = (I + (H L)ᵀ H L)⁻¹."""
    _, seen, shrinkage = Shrunk.of(_mapped(H, prior))
    factor = matmul(prior, shrinkage)
    # Where a coordinate of high variance is measured well, the sums in F = L K cancel. But the QR
    # gives `seen` = H F to full accuracy, so H `factor` − `seen` shows the error, and the Kalman
    # gain F (H F)ᵀ takes it out. The diagonal of F is a product with no sum, so F⁻¹ times the error
    # is strictly lower. Whole columns are corrected, so that H times an unobserved column of high
    # variance stays zero.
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
    # A singular L cannot be solved with. So its vanishing pivots are raised, and the part of dL
    # that this leaves out is taken `direct`, by the product rule.
    pivots, sizes = lax.stop_gradient((diagonal(prior), jnp.max(jnp.abs(prior), axis=1)))
    vanishes = jnp.any(pivots == 0) & (jnp.abs(pivots) <= epsilon(H) ** 0.5 * sizes)
    raised = jnp.where(vanishes, jnp.where(sizes > 0, sizes, 1), 0)
    relative = matmul(solve_triangular(prior + jnp.diag(raised), d_prior), shrinkage)
    direct = raised[:, None] * relative
    moved = matmul(dH, factor) + matmul(H, direct)
    half = matmul(shrinkage.T, relative) - matmul(seen.T, moved)
    change = lower_half(half + half.T)  # F⁻¹ dF
    # H F stacked on K is orthonormal, so it moves by a rotation, plus a part orthogonal to itself.
    # That part is a difference of large terms, and a second projection takes out their rounding.
    basis, above = jnp.vstack([seen, shrinkage]), jnp.triu(half, 1)
    away = jnp.vstack([moved, -relative]) + matmul(basis, half)
    d_basis = away + matmul(basis, above.T - above - matmul(basis.T, away))
    return result, (matmul(factor, change) + direct, d_basis[: len(H)], d_basis[len(H) :])
