"""Conditioning by adding Hᵀ R⁻¹ H to the precision, wherever that sum has a structure."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.conditioning.posterior import (
    Posterior,
    Request,
    precision_of,
)
from tangents.distributions.conditioning.summed import Added, summed
from tangents.distributions.density import log_density
from tangents.distributions.validity import may_be_singular
from tangents.kernels.arrays import matmul
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.units import at_one, inverse_root, quotient
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    BlockTridiagonal,
    Inverse,
    Kronecker,
    LowRankPlusDiagonal,
    ScaledIdentity,
    Symmetric,
)
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.block_tridiagonal import as_stack
from tangents.matrices.diagonal import AbstractDiagonal, Diagonal
from tangents.matrices.dispatch.pairs import (
    congruent,
    product_of,
    structured_congruence,
    structured_sum,
    sum_of,
)
from tangents.matrices.dispatch.table import (
    BY_DIAGONAL,
    built_in,
)
from tangents.matrices.equivalents import equivalent, factorised
from tangents.matrices.inverse import held_precision, holds_inverse, inverted, opened
from tangents.matrices.lifted import with_roots
from tangents.matrices.low_rank_plus_diagonal import thin_parts
from tangents.matrices.sparse_algebra import holds_sparse, lower_triangle
from tangents.matrices.sparse_matrix import as_sparse, sparse_or_full


@built_in("condition", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _by_adding(
    cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, request: Request
) -> Any:
    added = added_precision(cov, H, request)
    return added.posterior if added else NotImplemented


def added_precision(cov: AbstractMatrix, H: AbstractMatrix, request: Request) -> Added | None:
    precision, H, W = precision_of(cov), opened(H), request.curvature
    # Noise that may be singular has been read as definite.
    noise = request.definite_noise if may_be_singular(request.noise) else request.noise
    weights = precision_of(noise) if W is None else W
    if W is not None and not request.dense and isinstance(precision, LowRankPlusDiagonal):
        return None  # its diagonal could turn negative, and `curvature.implicitly` allows for that
    gained = _gained(precision, H, weights, request)
    if structured_sum(precision, gained) is not None:
        added = summed(request.prior, H, request, precision, gained, structured_sum)
        return _with_best_evidence(cov, H, request, added)
    has_groups = W is not None and not W.matrix_traits.diagonal
    if not (holds_sparse(H) or holds_sparse(cov) or has_groups):
        return None
    forms: Any = [as_sparse(A) for A in (inverted(cov), H, weights)]
    return None if any(form is None for form in forms) else _in_sparse_form(cov, H, request, *forms)


def _gained(precision: AbstractMatrix, H: AbstractMatrix, weights: Any, request: Request) -> Any:
    """Hᵀ R⁻¹ H, or `None` if the posterior is not to keep the structure that adding it leaves.

    With a matrix H, the manual promises a structure only to thin and banded precisions.
    """
    traits = precision.matrix_traits
    keeps_any = (request.direct or not request.dense) and not traits.stores_dense
    if keeps_any and isinstance(H, ScaledIdentity) and not weights.matrix_traits.stores_dense:
        return weights if request.direct else structured_congruence(weights, H)
    if H.matrix_traits.diagonal and weights.matrix_traits.diagonal:
        keeps_own = traits.half_bandwidth is not None or thin_parts(precision)
        return congruent(weights, H) if keeps_any or keeps_own else None
    if not isinstance(precision, BlockTridiagonal):
        return None
    design, weights = (as_stack(A, len(precision.blocks)) for A in (H, weights))
    if design is None or weights is None:
        return None
    return BlockDiagonal(Symmetric(matmul(design.mT, matmul(weights, design))))


def _covariance_of_observations(cov: AbstractMatrix, H: AbstractMatrix, request: Request) -> Any:
    """H Σ Hᵀ + R, or `None` if that has no structure."""
    cov = opened(cov)
    is_precision = held_precision(cov) or holds_inverse(cov) or holds_inverse(opened(request.prior))
    mapped = None if is_precision else structured_congruence(cov, H)
    return structured_sum(mapped, opened(request.noise))


def _by_covariances(
    posterior: AbstractMatrix, cov: AbstractMatrix, H: AbstractMatrix, total: Any
) -> Posterior:
    """The mean and the evidence from the covariance of y. Their gradients cancel nowhere."""
    total, back = factorised(total), H.transpose()
    return Posterior(
        posterior,
        lambda x: cov.matmul_columns(back.matmul_columns(total.solve_columns(x))),
        partial(log_density, cov=total),
    )


def _with_best_evidence(
    cov: AbstractMatrix, H: AbstractMatrix, request: Request, added: Added
) -> Added:
    """Where the covariance of y has a structure, its own density is cheaper, and cancels less."""
    if (total := _covariance_of_observations(cov, H, request)) is None:
        return added
    by_densities: Any = added.posterior
    found: Any = _by_covariances(by_densities.cov, cov, H, total)
    if request.curvature is None:
        return added._replace(posterior=found)

    def log_evidence(surprise: Array) -> Array:
        is_concave = jnp.all(request.curvature.diagonal() == 1)
        return jnp.where(
            is_concave, found.log_evidence(surprise), by_densities.log_evidence(surprise)
        )

    return added._replace(posterior=by_densities._replace(log_evidence=log_evidence))


@built_in("condition", AbstractDiagonal, AbstractMatrix, BY_DIAGONAL + 1)
def _entry_by_entry(cov: Any, H: AbstractMatrix, noise: AbstractMatrix, request: Request) -> Any:
    """Each variance keeps the noise's share of itself, which needs no division by either."""
    is_entrywise = opened(H).matrix_traits.diagonal and opened(noise).matrix_traits.diagonal
    if not is_entrywise or request.curvature is not None:
        return NotImplemented
    total = _covariance_of_observations(cov, H, request)
    if total is None:
        return NotImplemented
    posterior: AbstractMatrix = Diagonal(
        cov.diagonal() * quotient(noise.diagonal(), total.diagonal())
    )
    if isinstance(total, ScaledIdentity):
        posterior = ScaledIdentity(posterior.diagonal()[0], total.n)
    return _by_covariances(posterior, cov, H, total)


@built_in("condition", LowRankPlusDiagonal, AbstractMatrix)
def _by_shrinking(cov: Any, H: AbstractMatrix, noise: AbstractMatrix, request: Request) -> Any:
    """Given z, the coordinates of x = U z + √d ε are independent, and each is shrunk by itself."""
    is_entrywise = H.matrix_traits.diagonal and opened(noise).matrix_traits.diagonal
    if not is_entrywise or (request.dense and not request.direct):
        return NotImplemented
    h, r = H.diagonal(), opened(noise).diagonal()
    spread = r + h * h * cov.diag
    seen, kept = (h * inverse_root(spread))[:, None] * cov.factor, quotient(r, spread)
    latent = orthonormalise(seen, jnp.ones_like(cov.factor[0]))
    factor = kept[:, None] * matmul(cov.factor, latent.inverse)
    posterior = LowRankPlusDiagonal(factor, kept * cov.diag)
    return _by_covariances(posterior, cov, H, LowRankPlusDiagonal(h[:, None] * cov.factor, spread))


def _in_sparse_form(cov: AbstractMatrix, H: AbstractMatrix, request: Request, *forms: Any) -> Added:
    """Only the factorisation of the sum is sparse, and not that of a root of it."""
    precision, design, weights = forms

    def gained(design: Any) -> AbstractMatrix:
        return congruent(lower_triangle(weights), design.transpose())

    def total(precision: AbstractMatrix, gained: AbstractMatrix) -> AbstractMatrix:
        return sum_of(lower_triangle(sparse_or_full(precision)), gained)

    root, inner = _root_and_precision(request.prior)
    if isinstance(cov, Inverse) or (sparse_root := as_sparse(root)) is None:
        own = equivalent(cov.operand) if isinstance(cov, Inverse) else precision
        return summed(request.prior, H, request, own, gained(design), total)
    # As a variance vanishes, the log-determinants of the prior's precision and of the posterior's
    # grow alike, and their gradients cancel. So the work is done on z, where x = μ + root z.
    mapped, of_z = product_of(design, sparse_root), factorised(precision_of(inner))
    latent, apply, valid = summed(
        of_z, mapped, request, inner, gained(mapped), total, is_normalised=True
    )
    forward, back = sparse_root.matmul_columns, sparse_root.transpose().matmul_columns
    posterior = latent._replace(
        cov=Inverse(total(precision, gained(design))), shift=lambda x: forward(latent.shift(x))
    )
    return Added(posterior, lambda x: forward(apply(back(x))), valid)


def _root_and_precision(A: AbstractMatrix) -> tuple[AbstractMatrix, AbstractMatrix]:
    """R and Q with A = R Q⁻¹ Rᵀ, where R takes each part that is not a precision.

    Of a precision, it takes only the derivatives of its scale.
    """
    identity = ScaledIdentity(jnp.ones((), A.dtype), A.matrix_shape[0])
    if not holds_inverse(A):
        return with_roots(A).cholesky(), identity
    if isinstance(A, BlockDiagonal | Kronecker) and not getattr(A, "is_stacked", False):
        roots, precisions = zip(*map(_root_and_precision, A.matrix_parts), strict=True)
        return A.with_parts(list(roots)), A.with_parts(list(precisions))
    if not isinstance(Q := inverted(A), AbstractFactorised):
        return identity, Q
    scale = at_one(inverse_root(Q.diagonal()))
    return Diagonal(scale), replace(Q, matrix=Q.on_both_sides(Q.matrix, scale))
