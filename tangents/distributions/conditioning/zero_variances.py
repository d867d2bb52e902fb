"""Priors of a definite type whose values are singular, as an optimiser may leave them.

Conditioning divides by the prior's variances. So it runs on a prior in which each variance of zero
is raised to a floor, far below anything that the data could show. The mean, the evidence and their
derivatives are then their limits, to rounding. The posterior's covariance gets its zeros back, so
that it has no density, and a class that cannot hold them becomes NaN.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_, attrgetter, or_
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.staging import compiled
from tangents.core.trees import flatten, is_traced
from tangents.distributions.conditioning.conditioned import Conditioned
from tangents.distributions.conditioning.posterior import Request
from tangents.distributions.conditioning.weights import column_weights
from tangents.distributions.improper.restricted import Restricted
from tangents.distributions.singular import holds_nan, refuse_nan
from tangents.distributions.validity import may_be_singular, spoiled_unless
from tangents.kernels.arrays import epsilon, promote, with_value
from tangents.kernels.dense.lifted import without_least_direction
from tangents.kernels.xla.lasting import nan_derivative_unless
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Cholesky,
    Inverse,
    Kronecker,
    LowRankPlusDiagonal,
    SparseSymmetric,
)
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.diagonal import AbstractDiagonal, Diagonal
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.equivalents import factorised
from tangents.matrices.inverse import holds_inverse
from tangents.matrices.lifted import LiftedDense
from tangents.matrices.reading.operands import as_matrix

SINGULAR_POSTERIOR = (
    "The prior is singular, so the posterior is too, and its class cannot hold that. Pass the "
    "singular part of the prior as a Semidefinite or a LowRank. Or keep the prior at I, and put a "
    "root of it into H."
)


def _stores_variances(A: Any) -> bool:
    return isinstance(A, AbstractDiagonal | AbstractDenseMatrix) and not may_be_singular(A)


def _map_inner(function: Callable[[AbstractMatrix], AbstractMatrix], A: Any) -> AbstractMatrix:
    """An implicit covariance, with `function` of the one that it is built on."""
    return eqx.tree_at(
        attrgetter("cov" if isinstance(A, Restricted) else "prior"), A, replace_fn=function
    )


def _has_variances(A: Any) -> bool:
    if isinstance(A, Restricted | Conditioned):
        return _has_variances(A.cov if isinstance(A, Restricted) else A.prior)
    is_composite = isinstance(A, BlockDiagonal | Kronecker)
    return any(map(_has_variances, A.stored_parts)) if is_composite else _stores_variances(A)


def _variances(A: AbstractMatrix) -> Array:
    """Those that it stores as such, and a stand-in of 1 for the others."""
    if isinstance(A, Restricted | Conditioned):
        return _variances(A.cov if isinstance(A, Restricted) else A.prior)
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
    if isinstance(A, Restricted | Conditioned):
        return _map_inner(partial(_raised, floor=floor), A)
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
    if isinstance(A, Inverse) and isinstance(A.operand, SparseSymmetric | LowRankPlusDiagonal):
        infinite = Diagonal(jnp.where(is_zero, jnp.inf, 0).astype(A.dtype) + unknown)
        return spoiled_unless(~is_singular, Inverse(sum_of(A.operand, infinite)))
    return spoiled_unless(~jnp.any(is_zero) & ~(is_singular & holds_inverse(A)), A)


def without_floor(
    posterior: AbstractMatrix, cov: AbstractMatrix, request: Request
) -> AbstractMatrix:
    """The posterior of `cov`, from that of the prior which `with_floor` gave to this request."""
    if not _has_variances(cov):
        return posterior
    if isinstance(posterior, Restricted):
        return _map_inner(lambda inner: without_floor(inner, cov, request), posterior)
    variances = _variances(cov).astype(posterior.dtype)
    solved = request.anchored.solved if request.anchored else request.prior
    lifted = [
        ~jnp.all(x.is_definite) for x in innermost_parts(solved) if isinstance(x, LiftedDense)
    ]
    is_zero, is_singular = variances == 0, reduce(or_, lifted, jnp.array(False))
    if isinstance(posterior, Conditioned):
        own = cov.prior if isinstance(cov, Conditioned) else cov
        is_same = flatten(own)[1] == flatten(posterior.prior)[1]
        if is_same:
            return _map_inner(lambda _: spoiled_unless(request.valid, own), posterior)
        return _map_inner(lambda inner: without_floor(inner, cov, request), posterior)
    if isinstance(posterior, Cholesky) and lifted:
        deviations = jnp.sqrt(jnp.maximum(variances, posterior.diagonal()))
        posterior = Cholesky(
            without_least_direction(posterior.factor, deviations, is_singular), lower=True
        )
    unknown = jnp.sum(jnp.where(is_zero, nan_derivative_unless(~is_zero, variances), 0))
    return _lowered(posterior, is_zero, is_singular, unknown)


@compiled
def _is_singular(cov: AbstractMatrix) -> Array:
    """Whether a part is singular by its values, where a floor under its variances does not help."""

    def one(cov: AbstractMatrix) -> Array:
        parts = [] if holds_inverse(cov) else innermost_parts(_raised(cov, jnp.ones((), cov.dtype)))
        found = [
            jnp.all(jnp.isfinite(factorised(x).logdet())) for x in parts if not may_be_singular(x)
        ]
        return ~reduce(and_, found, jnp.array(True))

    return jnp.any(vectorize(one, MATRIX)(cov))


def refuse_singular_prior(posterior: Any, cov: Any, others: Any) -> None:
    if not is_traced((posterior, cov)) and holds_nan(posterior) and _is_singular(as_matrix(cov)):
        refuse_nan(posterior, (cov, others), SINGULAR_POSTERIOR, valid=(cov,))
