"""The posterior of a Gaussian, given linear observations with Gaussian noise.

No covariance is ever subtracted from another, and none is formed from its root. So the result
stays positive definite and accurate however vague the prior or precise the observations.

Below, H and the surprise y − H μ are whitened by the noise, so that the mean's shift x minimises
‖H x − surprise‖² + xᵀ Σ⁻¹ x. A QR factorisation solves that, but under a vague prior the
surprise is huge, and its rounding leaks into the directions that were not observed. So each
solution is refined once, from its residual, which is small.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.core.staging import eagerly_if_known
from tangents.distributions.covariance import as_covariance, spoiled_unless, validated
from tangents.distributions.transforms import as_linear_map
from tangents.kernels import low_rank
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.kernels.orthonormal import orthonormalise
from tangents.kernels.triangular import lower_half, solve_triangular
from tangents.kernels.units import power_of_two
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    Inverse,
    LowRankPlusDiagonal,
)
from tangents.matrices.definite import definite
from tangents.matrices.inputs import promote
from tangents.matrices.inverse import inverted, opened
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.operands import as_matrix, as_vectors, operation
from tangents.matrices.pairs import congruent, sum_of
from tangents.matrices.table import BY_DIAGONAL, BY_THIN_FACTORS, CONDITION, LAST_RESORT, built_in


def condition(mean: Array, cov: Any, H: Any, y: Any, noise: Any) -> tuple[Array, Any]:
    require_one_order({"H's rows": (H, 0), "y": (y, -1)} | both_axes("the noise", noise))
    H = as_linear_map(H, "H", mean.shape[-1])
    m = as_matrix(H).matrix_shape[0]
    with eagerly_if_known(noise):
        noise = validated(as_covariance(noise, "The noise"), None, "The noise")
    if as_matrix(noise).matrix_shape[0] != m:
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
    )(mean, H, y)
    # The covariance does not depend on y. Mapping it separately lets a batch of y share one.
    posterior = vectorize(lambda *model: _posterior(*model).cov, MATRIX, MATRIX, MATRIX)
    shift = vectorize(lambda x, *model: _posterior(*model).shift(x), 2, MATRIX, MATRIX, MATRIX)
    return plus(mean, shift(surprise, cov, H, noise)[..., 0]), posterior(cov, H, noise)


class Posterior(NamedTuple):
    """What a rule for `"condition"` returns, for one prior and observations y = H x + ε.

    Attributes:
        cov: The covariance of x given y.
        shift: From columns `(m, k)` of the surprise y − H μ, to those `(n, k)` by which μ moves.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.protocol import Posterior
        >>> class Variance(tg.AbstractPDMatrix):
        ...     value: jax.Array
        ...     def to_dense(self):
        ...         return self.value[None, None]
        >>> @tg.register_pair("condition", Variance, tg.AbstractMatrix)
        ... def _(cov, H, noise):
        ...     gain = noise.solve_columns(H.to_dense())
        ...     value = 1 / (1 / cov.value + jnp.sum(gain * H.to_dense()))
        ...     return Posterior(Variance(value), lambda surprise: value * gain.T @ surprise)
        >>> p = tg.MvNormal(0, Variance(jnp.ones(()))).condition([[1]], [4], [[1]])
        >>> p.mean.tolist(), float(p.cov.value)
        ([2.0], 0.5)
    """

    cov: AbstractMatrix
    shift: Callable[[Array], Array]


def _posterior(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    noise = definite(noise)
    # Observations can outweigh a negative precision, so the result would not show that fault.
    valid = jnp.isfinite(definite(cov).logdet() + noise.logdet())
    posterior, shift = CONDITION(cov, H, noise)
    return Posterior(spoiled_unless(valid, posterior), lambda x: nan_unless(valid, shift(x)))


def _precision(cov: AbstractMatrix) -> AbstractMatrix:
    return opened(inverted(cov))


def _is_thin(precision: AbstractMatrix) -> bool:
    return precision.matrix_traits.diagonal or isinstance(precision, LowRankPlusDiagonal)


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _entry_by_entry(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    """Each observation is of one coordinate, so a diagonal is added to the precision."""
    precision, H = _precision(cov), opened(H)
    keeps_structure = _is_thin(precision) or precision.matrix_traits.half_bandwidth is not None
    if not (keeps_structure and all(A.matrix_traits.diagonal for A in (H, opened(noise)))):
        return NotImplemented
    posterior = _precision(sum_of(precision, congruent(_precision(noise), H)))
    solve = definite(posterior).matmul_columns
    return Posterior(posterior, lambda x: solve(H.matmul_columns(noise.solve_columns(x))))


def _whitened(
    update: Callable[[AbstractMatrix, Array], Posterior],
    prior: AbstractMatrix,
    H: AbstractMatrix,
    noise: AbstractMatrix,
) -> Posterior:
    """An `update` that is written for standard normal noise, applied to any."""
    whiten = noise.smooth_root().solve_columns
    posterior, shift = update(prior, whiten(H.checked_dense()))
    return Posterior(posterior, lambda surprise: shift(whiten(surprise)))


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_THIN_FACTORS)
def _on_few_rows(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    precision, (m, n) = _precision(cov), H.matrix_shape
    if m > n or not _is_thin(precision):
        return NotImplemented
    return _whitened(_with_columns_added, precision, H, noise)


@built_in("condition", Inverse, AbstractMatrix, LAST_RESORT)
def _in_precision_form(cov: Inverse, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    require_formable(cov.matrix_shape, cov)
    return _whitened(_from_precision_root, definite(cov.operand), H, noise)


@built_in("condition", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _in_covariance_form(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    require_formable(cov.matrix_shape, cov)
    return _whitened(_from_covariance_root, definite(cov), H, noise)


def _with_columns_added(precision: AbstractMatrix, H: Array) -> Posterior:
    """The new precision is the old one plus Hᵀ H, so the rows of H join its low-rank factor."""
    if isinstance(precision, LowRankPlusDiagonal):
        factor, diag = jnp.hstack([precision.factor, H.T]), precision.diag
    else:
        factor, diag = H.T, precision.diagonal()

    def shift(surprise: Array) -> Array:
        parts = low_rank.split_for_entries(factor, diag)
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


def _from_covariance_root(cov: AbstractMatrix, H: Array) -> Posterior:
    factor, seen, shrinkage = _updated_factor(cov.cholesky().to_dense(), H)

    def shift(surprise: Array) -> Array:
        whitened = matmul(seen.T, surprise)
        x, pull = matmul(factor, whitened), matmul(shrinkage.T, matmul(shrinkage, whitened))
        return x + matmul(factor, matmul(seen.T, surprise - matmul(H, x)) - pull)

    return Posterior(Cholesky(factor), shift)


@jax.custom_jvp
def _updated_factor(prior: Array, H: Array) -> tuple[Array, Array, Array]:
    """The posterior's factor F = L K, then H F and K, where K Kᵀ = (I + (H L)ᵀ H L)⁻¹."""
    # Taking the columns in reverse makes K lower triangular, and so L K too.
    basis, _, inverse = orthonormalise(jnp.flip(matmul(H, prior), 1), jnp.ones_like(prior[0]))
    seen, shrinkage = jnp.flip(basis, 1), jnp.flip(inverse)
    factor = matmul(prior, shrinkage)
    # Where a vague coordinate is measured well, the sums in F = L K cancel. But the QR gives `seen`
    # = H F to full accuracy, so H `factor` − `seen` shows the error, and the Kalman gain F (H F)ᵀ
    # takes it out. The diagonal of F is a product with no sum, so it is left alone.
    error = matmul(seen.T, matmul(H, factor) - seen)
    return factor - jnp.tril(matmul(factor, error), -1), seen, shrinkage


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
    return result, (
        matmul(factor, change),
        moved + matmul(seen, change),
        matmul(shrinkage, change) - relative,
    )
