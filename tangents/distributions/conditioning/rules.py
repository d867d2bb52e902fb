"""The rules that condition a definite Gaussian on linear observations with definite noise.

No covariance is ever subtracted from another, and none is formed from its root. So the result
stays positive definite and accurate however vague the prior or precise the observations.

Below, H and the surprise y − H μ are whitened by the noise, so that the mean's shift x minimises
‖H x − surprise‖² + xᵀ Σ⁻¹ x. A QR factorisation solves that, but under a vague prior the
surprise is huge, and its rounding leaks into the directions that were not observed. So each
solution is refined once, from its residual, which is small.
"""

from collections.abc import Callable
from functools import partial
from math import log, pi
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.distributions.density import log_density
from tangents.kernels.arrays import diagonal, matmul, nan_unless
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.dense.triangular import lower_half, solve_triangular
from tangents.kernels.low_rank import woodbury
from tangents.kernels.singularity import rounding_of_root
from tangents.kernels.units import power_of_two, sum_of_logs
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Cholesky,
    Inverse,
    Kronecker,
    LowRank,
    LowRankPlusDiagonal,
    ScaledIdentity,
)
from tangents.matrices.abstract.definite import definite
from tangents.matrices.block_tridiagonal import BlockTridiagonal, as_stack
from tangents.matrices.dispatch.pairs import congruent, product_of, sum_of
from tangents.matrices.dispatch.table import (
    BY_CLASS,
    BY_DIAGONAL,
    BY_THIN_FACTORS,
    LAST_RESORT,
    built_in,
)
from tangents.matrices.inverse import holds_inverse, inverted, opened
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sparse_algebra import holds_sparse, lower_triangle
from tangents.matrices.sparse_matrix import as_sparse
from tangents.rules.linalg import balanced_logdet


class Posterior(NamedTuple):
    """What a rule for `"condition"` returns, for one prior and observations y = H x + ε.

    A rule is asked only if the noise is definite. Missing entries reach it as rows of zeros in H.

    Attributes:
        cov: The covariance of x given y.
        shift: From columns `(m, k)` of the surprise y − H μ, to those `(n, k)` by which μ moves.
        log_evidence: Optional. From one surprise `(m,)` to its log-density. By default that is
            found from the densities of the prior, the noise and the posterior.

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
    log_evidence: Callable[[Array], Array] | None = None


def normalising_constant(surprise: Array) -> float:
    return len(surprise) * log(2 * pi) / 2


def precision_of(cov: AbstractMatrix) -> AbstractMatrix:
    return opened(inverted(cov))


def _is_thin(precision: AbstractMatrix) -> bool:
    return precision.matrix_traits.diagonal or isinstance(precision, LowRankPlusDiagonal)


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _entry_by_entry(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    """Each observation is of one coordinate, so a diagonal is added to the precision."""
    precision, H = precision_of(cov), opened(H)
    keeps_structure = _is_thin(precision) or precision.matrix_traits.half_bandwidth is not None
    if not (keeps_structure and all(A.matrix_traits.diagonal for A in (H, opened(noise)))):
        return NotImplemented
    posterior = precision_of(sum_of(precision, congruent(precision_of(noise), H)))
    found = with_shift_by_solve(posterior, H, noise)
    if not precision.matrix_traits.diagonal:
        return found
    predicted = definite(sum_of(congruent(opened(cov), H), opened(noise)))
    return found._replace(log_evidence=partial(log_density, cov=predicted))


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_CLASS)
def _in_sparse_form(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    """The precision gains Hᵀ R⁻¹ H. Only the factorisation of that sum is sparse, not a root's."""
    if not (holds_sparse(H) or holds_sparse(cov)):
        return NotImplemented
    forms: Any = [as_sparse(A) for A in (inverted(cov), H, inverted(noise))]
    if any(form is None for form in forms):
        return NotImplemented
    prior, design, weights = forms
    gained = congruent(lower_triangle(weights), design.transpose())
    posterior = Inverse(sum_of(lower_triangle(prior), gained))
    if not (parts := _root_and_precision(cov)):
        return with_shift_by_solve(posterior, H, noise)
    # As a variance vanishes, the log-determinants of the prior's precision and of the posterior's
    # grow alike, and their gradients cancel. So the work is done on z, where x = μ + root z.
    root, inner, inner_lower = parts
    mapped = product_of(design, root)
    gained = congruent(lower_triangle(weights), mapped.transpose())
    latent = with_shift_by_solve(Inverse(sum_of(inner_lower, gained)), mapped, noise)
    evidence = partial(evidence_by_densities, precision_of(inner), mapped, noise, latent)
    return Posterior(posterior, lambda x: root.matmul_columns(latent.shift(x)), evidence)


def _root_and_precision(cov: AbstractMatrix) -> tuple[Any, Any, Any] | None:
    """R, Q and Q's sparse form, with Σ = R Q⁻¹ Rᵀ. R takes each part that is not a precision."""

    def split(A: AbstractMatrix) -> tuple[AbstractMatrix, AbstractMatrix]:
        identity = ScaledIdentity(jnp.ones((), A.dtype), A.matrix_shape[0])
        if not holds_inverse(A):
            return definite(A).cholesky(), identity
        if isinstance(A, BlockDiagonal | Kronecker) and not getattr(A, "is_stacked", False):
            roots, precisions = zip(*map(split, A.matrix_parts), strict=True)
            return A.with_parts(list(roots)), A.with_parts(list(precisions))
        return identity, inverted(A)

    if isinstance(cov, Inverse):
        return None
    root, precision = split(cov)
    sparse_root, sparse_precision = as_sparse(root), as_sparse(precision)
    if sparse_root is None or sparse_precision is None:
        return None
    return sparse_root, precision, lower_triangle(sparse_precision)


@built_in("condition", Inverse.of_class(BlockTridiagonal), AbstractMatrix, BY_DIAGONAL + 1)
def _state_by_state(cov: Inverse, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    """Each state of a chain has observations of its own, so only the diagonal blocks change."""
    chain = cov.operand
    design, weights = (as_stack(A, len(chain.blocks)) for A in (opened(H), precision_of(noise)))
    if design is None or weights is None:
        return NotImplemented
    gained = matmul(design.mT, matmul(weights, design))
    return with_shift_by_solve(
        Inverse(BlockTridiagonal(chain.blocks + gained, chain.below)), H, noise
    )


def with_shift_by_solve(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    """The posterior with this covariance, whose mean moves by `cov` Hᵀ R⁻¹ times the surprise."""
    solve, back = definite(cov).matmul_columns, H.transpose().matmul_columns
    return Posterior(cov, lambda x: solve(back(noise.solve_columns(x))))


def evidence_by_densities(
    cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, found: Posterior, surprise: Array
) -> Array:
    """p(y) = p(y | x) p(x) / p(x | y) for every x. At the posterior mean, no term is negative."""
    shift = found.shift(surprise[:, None])
    likelihood = log_density(surprise - H.matmul_columns(shift)[:, 0], noise)
    peak = log_density(jnp.zeros_like(shift[:, 0]), definite(found.cov))
    return likelihood + (log_density(shift[:, 0], definite(cov)) - peak)


def with_any_noise(
    update: Callable[[AbstractMatrix, Array], Posterior],
    prior: AbstractMatrix,
    H: AbstractMatrix,
    noise: AbstractMatrix,
) -> Posterior:
    """An `update` that is written for standard normal noise, applied to any."""
    whiten = noise.smooth_root().solve_columns
    posterior, shift, evidence = update(prior, whiten(H.checked_dense()))

    def log_evidence(surprise: Array) -> Array:
        assert evidence
        return evidence(whiten(surprise[:, None])[:, 0]) - balanced_logdet(noise) / 2

    return Posterior(posterior, lambda x: shift(whiten(x)), evidence and log_evidence)


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_THIN_FACTORS)
def _on_few_rows(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    precision, (m, n) = precision_of(cov), H.matrix_shape
    if m > n or not _is_thin(precision):
        return NotImplemented

    def log_evidence(surprise: Array) -> Array:
        """From a root of y's covariance, so that no gradient cancels as a variance vanishes."""
        root = definite(cov).smooth_root().transpose().matmul_columns(H.checked_dense().T)
        if noise.matrix_traits.diagonal:
            factor = orthonormalise(root, noise.diagonal()).factor
        else:
            stacked = jnp.vstack([root, noise.smooth_root().checked_dense().T])
            factor = orthonormalise(stacked, jnp.zeros_like(surprise)).factor
        return log_density(surprise, Cholesky(factor, lower=True))

    return with_any_noise(_with_columns_added, precision, H, noise)._replace(
        log_evidence=log_evidence
    )


@built_in("condition", Inverse, AbstractMatrix, LAST_RESORT)
def _in_precision_form(cov: Inverse, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    require_formable(cov.matrix_shape, cov)
    return with_any_noise(_from_precision_root, definite(cov.operand), H, noise)


@built_in("condition", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _in_covariance_form(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    require_formable(cov.matrix_shape, cov)
    return with_any_noise(from_covariance_root, definite(cov), H, noise)


def _with_columns_added(precision: AbstractMatrix, H: Array) -> Posterior:
    """The new precision is the old one plus Hᵀ H, so the rows of H join its low-rank factor."""
    if isinstance(precision, LowRankPlusDiagonal):
        factor, diag = jnp.hstack([precision.factor, H.T]), precision.diag
    else:
        factor, diag = H.T, precision.diagonal()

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
def _from_thin_root(cov: Any, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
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
