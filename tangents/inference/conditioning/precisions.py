"""Conditioning by adding Hᵀ R⁻¹ H to the precision, wherever that sum has a structure.

This file finds the structure. `summed.py` gives the mean and the evidence.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.inference.conditioning.observation import Observation
from tangents.inference.conditioning.summed import Added, summed
from tangents.kernels.arrays import matmul
from tangents.kernels.units import at_one, inverse_root, quotient
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.banded.block_tridiagonal import BlockTridiagonal, as_stack
from tangents.matrices.blocks.filling import filling_block
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.diagonal.matrix import AbstractDiagonal, Diagonal, ScaledIdentity
from tangents.matrices.dispatch.pairs import (
    congruent,
    product_of,
    structured_congruence,
    structured_sum,
    sum_of,
)
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.inverse import (
    Inverse,
    held_precision,
    holds_inverse,
    inverted,
    precision_of,
    unwrap_inverse,
)
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal, thin_parts
from tangents.matrices.sparse.algebra import holds_sparse, lower_triangle
from tangents.matrices.sparse.matrix import as_sparse, sparse_or_full


def add_precisions(prior: Factor, seen: Observation, dense: bool) -> Conditional | None:
    if found := _entry_by_entry(prior, seen):
        return found
    added = summed_precision(prior, seen, dense, may_fill=dense)
    return added.posterior if added else None


def _entry_by_entry(prior: Factor, seen: Observation) -> Conditional | None:
    """Each variance keeps the noise's share of itself, which needs no division by either."""
    cov = prior.cov
    if not (isinstance(cov, AbstractDiagonal) and seen.is_entrywise and seen.curvature is None):
        return None
    if (total := _covariance_of_observations(prior, seen)) is None:
        return None
    variances = cov.diagonal() * quotient(seen.noise.matrix.diagonal(), total.diagonal())
    is_shared = isinstance(total, ScaledIdentity)
    posterior = ScaledIdentity(variances[0], len(variances)) if is_shared else Diagonal(variances)
    return by_covariances(posterior, cov, seen.H, total)


def summed_precision(prior: Factor, seen: Observation, dense: bool, may_fill: bool) -> Added | None:
    """The posterior with its factor, or `None` if the sum has no structure.

    A sparse sum `may_fill` in a structured block, unless the user asked that nothing be dense.
    """
    seen = seen._replace(H=unwrap_inverse(seen.H))
    cov, precision, W = prior.cov, precision_of(prior.cov), seen.curvature
    weights = W or precision_of(
        seen.noise.matrix if may_be_singular(seen.noise.cov) else seen.noise.cov
    )
    if W is not None and not dense and isinstance(precision, LowRankPlusDiagonal):
        return None  # its diagonal could turn negative, and `curvature.py` allows for that
    gained = _gained(precision, seen, weights, dense)
    if structured_sum(precision, gained) is not None:
        added = summed(prior.matrix, seen, precision, gained, structured_sum)
        return added._replace(posterior=_with_best_evidence(prior, seen, added.posterior))
    has_groups = W is not None and not W.matrix_traits.diagonal
    if not (holds_sparse(seen.H) or holds_sparse(cov) or has_groups):
        return None
    if not may_fill and cov.stored_parts and filling_block(cov) is not None:
        return None
    forms: Any = [as_sparse(A) for A in (inverted(cov), seen.H, weights)]
    return None if any(form is None for form in forms) else _in_sparse_form(prior, seen, *forms)


def _gained(precision: AbstractMatrix, seen: Observation, weights: Any, dense: bool) -> Any:
    """Hᵀ R⁻¹ H, or `None` if the posterior is not to keep the structure that adding it leaves.

    With a matrix H, the manual promises a structure only to thin and banded precisions.
    """
    H, traits = seen.H, precision.matrix_traits
    keeps_any = (seen.is_direct or not dense) and not traits.stores_dense
    if keeps_any and isinstance(H, ScaledIdentity) and not weights.matrix_traits.stores_dense:
        return weights if seen.is_direct else structured_congruence(weights, H)
    if H.matrix_traits.diagonal and weights.matrix_traits.diagonal:
        keeps_own = traits.half_bandwidth is not None or thin_parts(precision)
        return congruent(weights, H) if keeps_any or keeps_own else None
    if not isinstance(precision, BlockTridiagonal):
        return None
    design, weights = (as_stack(A, len(precision.blocks)) for A in (H, weights))
    if design is None or weights is None:
        return None
    return BlockDiagonal(Symmetric(matmul(design.mT, matmul(weights, design))))


def _covariance_of_observations(prior: Factor, seen: Observation) -> Any:
    """H Σ Hᵀ + R, or `None` if that has no structure."""
    cov = unwrap_inverse(prior.cov)
    is_precision = (
        held_precision(cov) or holds_inverse(cov) or holds_inverse(unwrap_inverse(prior.matrix))
    )
    mapped = None if is_precision else structured_congruence(cov, seen.H)
    return structured_sum(mapped, unwrap_inverse(seen.noise.cov))


def by_covariances(
    posterior: AbstractMatrix, cov: AbstractMatrix, H: AbstractMatrix, total: AbstractMatrix
) -> Conditional:
    """The mean and the evidence from the covariance of y. Their gradients cancel nowhere."""
    of_y, back = factorise(total), H.transpose()
    return Conditional(
        posterior,
        lambda x: cov.matmul_columns(back.matmul_columns(of_y.solve(x))),
        of_y.log_density,
    )


def _with_best_evidence(prior: Factor, seen: Observation, by_sum: Conditional) -> Conditional:
    """Where the covariance of y has a structure, its own density is cheaper, and cancels less."""
    if (total := _covariance_of_observations(prior, seen)) is None:
        return by_sum
    found, W = by_covariances(by_sum.cov, prior.cov, seen.H, total), seen.curvature
    if W is None:
        return found

    def log_evidence(surprise: Array) -> Array:
        is_concave = jnp.all(W.diagonal() == 1)
        return jnp.where(is_concave, found.log_evidence(surprise), by_sum.log_evidence(surprise))

    return by_sum._replace(log_evidence=log_evidence)


def _in_sparse_form(prior: Factor, seen: Observation, *forms: Any) -> Added:
    """Only the factorisation of the sum is sparse, and not that of a root of it."""
    cov, (precision, design, weights) = prior.cov, forms

    def gained(design: Any) -> AbstractMatrix:
        return congruent(lower_triangle(weights), design.transpose())

    def total(precision: AbstractMatrix, gained: AbstractMatrix) -> AbstractMatrix:
        return sum_of(lower_triangle(sparse_or_full(precision)), gained)

    if isinstance(cov, Inverse):
        return summed(prior.matrix, seen, equivalent(cov.operand), gained(design), total)
    root, inner = _root_and_precision(prior.matrix)
    if (sparse_root := as_sparse(root)) is None:
        return summed(prior.matrix, seen, precision, gained(design), total)
    # As a variance vanishes, the log-determinants of the prior's precision and of the posterior's
    # grow alike, and their gradients cancel. So the work is done on z, where x = μ + root z.
    of_z = seen._replace(H=product_of(design, sparse_root))
    latent, apply, valid = summed(
        factorise(precision_of(inner)).matrix,
        of_z,
        inner,
        gained(of_z.H),
        total,
        is_normalised=True,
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
        return factorise(A, "singular").matrix.cholesky(), identity
    if isinstance(A, AbstractPartwise) and not getattr(A, "is_stacked", False):
        roots, precisions = zip(*map(_root_and_precision, A.matrix_parts), strict=True)
        return A.with_parts(list(roots)), A.with_parts(list(precisions))
    if not isinstance(Q := inverted(A), AbstractFactorised):
        return identity, Q
    scale = at_one(inverse_root(Q.diagonal()))
    return Diagonal(scale), replace(Q, matrix=Q.on_both_sides(Q.matrix, scale))
