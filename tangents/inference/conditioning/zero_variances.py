"""Priors of a definite type whose values are singular, as an optimiser may leave them.

Conditioning divides by the prior's variances. So it runs on a prior in which each variance of zero
is raised to a floor, far below anything that the data could show. The mean, the evidence and their
derivatives are then their limits, to rounding. The posterior's covariance gets its zeros back, so
that it has no density, and a class that cannot hold them becomes NaN.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_traced
from tangents.inference.conditioning.observation import column_weights
from tangents.kernels.arrays import epsilon, promote, with_value
from tangents.kernels.xla.lasting import nan_derivative_unless
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import (
    SINGULAR_PRIOR,
    Factor,
    factorise,
    holds_zero_as_infinity,
)
from tangents.matrices.covariance.refusals import holds_nan, refuse_nan
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.factor import FactorisedDense
from tangents.matrices.dense.kernels.lifted import without_least_direction
from tangents.matrices.diagonal.matrix import AbstractDiagonal, Diagonal
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.implicit.effects import WithEffects, split_around
from tangents.matrices.inverse import Inverse, holds_inverse, inverted
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.reading.operands import as_matrix


def _stores_variances(A: Any) -> bool:
    return isinstance(A, AbstractDiagonal | AbstractDenseMatrix) and not may_be_singular(A)


def _has_variances(A: Any) -> bool:
    if isinstance(A, AbstractImplicit):
        return not isinstance(A, WithEffects) and _has_variances(A.base)
    if isinstance(A, AbstractPartwise):
        return any(map(_has_variances, A.stored_parts))
    return _stores_variances(A)


def _variances(A: AbstractMatrix) -> Array:
    """Those that it stores as such, and a stand-in of 1 for the others."""
    if isinstance(A, AbstractImplicit):
        return _variances(A.base)
    if isinstance(A, BlockDiagonal):
        return A.join_blocks(A.map_blocks(_variances))
    if isinstance(A, Kronecker):
        return jnp.kron(*promote(*map(_variances, A.matrix_parts)))
    return A.diagonal() if _stores_variances(A) else jnp.ones(A.matrix_shape[0], A.dtype)


def _replaced(A: AbstractMatrix, change: Callable[[Array], Array]) -> AbstractMatrix:
    """A diagonal or dense matrix, with `change` of its variances."""
    if isinstance(A, AbstractDiagonal):
        return jax.tree.map(change, A)
    return jax.tree.map(lambda a: jnp.where(jnp.eye(len(a), dtype=bool), change(a), a), A)


def _raised(A: AbstractMatrix, floor: Array) -> AbstractMatrix:
    if not _has_variances(A):
        return A
    if isinstance(A, AbstractImplicit):
        return A.with_base(_raised(A.base, floor))
    if isinstance(A, BlockDiagonal):
        return BlockDiagonal(A.map_blocks(partial(_raised, floor=floor)))
    if isinstance(A, Kronecker):
        a, b = A.matrix_parts
        of_a, of_b = (lax.stop_gradient(jnp.max(_variances(x))) for x in (a, b))
        floors = (jnp.where(x > 0, floor / x, jnp.sqrt(floor)) for x in (of_b, of_a))
        return Kronecker(*map(_raised, (a, b), floors))
    return _replaced(A, lambda x: jnp.where(x == 0, x + floor, x))


def with_floor(cov: AbstractMatrix, H: AbstractMatrix, weights: Array) -> AbstractMatrix:
    """The prior with no variance of zero, for observations of H x with about these precisions."""
    if not _has_variances(cov):
        return cov
    most = lax.stop_gradient(jnp.max(column_weights(H, weights), initial=0))
    floor = epsilon(most) ** 1.75 / jnp.where(most > 0, most, 1)
    return _raised(cov, jnp.maximum(floor, jnp.finfo(floor.dtype).tiny ** 0.9))


def _lowered(
    A: AbstractMatrix, is_zero: Array, is_singular: Array, unknown: Array
) -> AbstractMatrix:
    """`unknown` is zero, with a derivative of NaN in each variance that is zero.

    A root or a precision moves infinitely fast as a variance leaves zero, so it gets that.
    """
    if isinstance(A, BlockDiagonal):
        lower = partial(_lowered, is_singular=is_singular, unknown=unknown)
        return BlockDiagonal(A.map_blocks(lower, A.split_by_block(is_zero)))
    if isinstance(A, WithEffects):
        lower = partial(_lowered, is_singular=is_singular, unknown=unknown)
        effects, rest = map(lower, A.parts(), split_around(is_zero, A.block))
        return WithEffects(effects, A.gain, rest, A.start)
    if isinstance(A, AbstractDiagonal):
        return jax.tree.map(
            lambda x: jnp.where(is_zero if x.ndim else jnp.all(is_zero), with_value(0.0, x), x), A
        )
    if isinstance(A, AbstractDenseMatrix):
        is_zero = is_zero[:, None] | is_zero[None]
        return jax.tree.map(lambda a: jnp.where(is_zero, with_value(0.0, a), a), A)
    if isinstance(A, Cholesky):
        return Cholesky(
            jnp.where(is_zero[:, None], 0, A.factor) + jnp.tril(unknown * jnp.ones_like(A.factor)),
            lower=True,
        )
    if holds_zero_as_infinity(A):
        infinite = Diagonal(jnp.where(is_zero, jnp.inf, 0).astype(A.dtype) + unknown)
        return nan_unless_valid(~is_singular, Inverse(sum_of(inverted(A), infinite)))
    return nan_unless_valid(~jnp.any(is_zero) & ~(is_singular & holds_inverse(A)), A)


def without_floor(posterior: AbstractMatrix, cov: AbstractMatrix, prior: Factor) -> AbstractMatrix:
    """The posterior of `cov`, from that of the `prior` which `with_floor` made of it."""
    if not _has_variances(cov):
        return posterior
    if isinstance(posterior, AbstractImplicit) and not isinstance(posterior, WithEffects):
        # A `Conditioned` holds the prior itself, unless an earlier route has already updated it.
        own = cov.base if isinstance(cov, type(posterior)) else cov
        if not holds_improper(posterior) and flatten(own)[1] == flatten(posterior.base)[1]:
            return posterior.with_base(nan_unless_valid(prior.status.ok, own))
        return posterior.with_base(without_floor(posterior.base, cov, prior))
    variances, parts = _variances(cov).astype(posterior.dtype), innermost_parts(prior.matrix)
    lifted = [~jnp.all(x.is_definite) for x in parts if isinstance(x, FactorisedDense)]
    is_zero, is_singular = variances == 0, reduce(or_, lifted, jnp.array(False))
    if isinstance(posterior, Cholesky) and lifted:
        deviations = jnp.sqrt(jnp.maximum(variances, posterior.diagonal()))
        factor = without_least_direction(posterior.factor, deviations, is_singular)
        posterior = Cholesky(factor, lower=True)
    unknown = jnp.sum(jnp.where(is_zero, nan_derivative_unless(~is_zero, variances), 0))
    return _lowered(posterior, is_zero, is_singular, unknown)


@compiled
def _is_singular(cov: AbstractMatrix) -> Array:
    """Whether a part is singular by its values, where a floor under its variances does not help."""

    def one(cov: AbstractMatrix) -> Array:
        parts = [] if holds_inverse(cov) else innermost_parts(_raised(cov, jnp.ones((), cov.dtype)))
        found = [jnp.all(factorise(x).status.ok) for x in parts if not may_be_singular(x)]
        return ~reduce(and_, found, jnp.array(True))

    return jnp.any(vectorize(one, MATRIX)(cov))


def refuse_singular_prior(posterior: Any, cov: Any, others: Any) -> None:
    """Name a singular prior as the cause of a failure, which a route would blame on rounding.

    Telling that a prior is singular takes one more factorisation, so it waits for a failure.
    """
    if not is_traced((posterior, cov)) and holds_nan(posterior) and _is_singular(as_matrix(cov)):
        refuse_nan(posterior, (cov, others), SINGULAR_PRIOR, valid=(cov,))
