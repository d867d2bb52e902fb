"""Conditioning a prior that is flat along some directions, or restricted to a subspace.

If the precisions have a structured sum and there is no restriction, they are simply added.
Otherwise the prior is anchored and updated as a proper one, as `improper/subspace.py` explains.
"""

from sys import float_info
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.core.trees import held_fixed
from tangents.distributions.conditioning.by_precisions import added_precision
from tangents.distributions.conditioning.posterior import (
    KEEP_IMPLICIT,
    Posterior,
    Request,
    find_posterior,
    spoiled,
)
from tangents.distributions.improper.anchoring import Anchored, typical_variances
from tangents.distributions.improper.restricted import Restricted
from tangents.distributions.improper.subspace import Subspace
from tangents.distributions.validity import factorised_if_definite, may_be_singular
from tangents.kernels.arrays import diagonal, matmul
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.indexing import sum_into, take
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.dispatch.table import built_in
from tangents.matrices.equivalents import factorised, without_factors
from tangents.matrices.semidefinite import Semidefinite
from tangents.matrices.sparse_matrix import as_sparse

# With more flat coordinates than this, the posterior's own factorisation must show a collinear one.
MOST_FLAT_COLUMNS = 64


# This comes before users' rules, which are promised a proper prior.
@built_in("condition", AbstractMatrix, AbstractMatrix, float_info.max)
def _improper_prior(cov: AbstractMatrix, H: AbstractMatrix, noise: Any, request: Request) -> Any:
    if (prior := request.anchored) is None:
        return NotImplemented
    request = request._replace(anchored=None)
    weights = _row_weights(request.noise)
    information = _column_weights(H, weights)
    added = None
    if prior.whole is not None and request.definite_noise is not None:
        added = added_precision(
            without_factors(prior.whole), H, request._replace(prior=prior.whole, dense=False)
        )
    found = (
        spoiled(added.valid, added.posterior)
        if added
        else _through_anchors(prior, H, noise, request, information)
    )
    if request.is_search:
        return found
    is_many = bool(added) and prior.is_flat.sum() > MOST_FLAT_COLUMNS
    null = prior.null if is_many else jnp.vstack([prior.flat_rows(), prior.null])
    return spoiled(_fixes_every_direction(prior, null, H, weights, information), found)


def _row_weights(noise: AbstractMatrix) -> Array:
    """About the precision of each observation. An exact one counts as one of the others."""
    variances = typical_variances(held_fixed(noise))
    return 1 / jnp.where(
        variances > 0, variances, jnp.where(jnp.any(variances > 0), jnp.mean(variances), 1)
    )


def _column_weights(H: AbstractMatrix, weights: Array) -> Array:
    """The diagonal of Hᵀ diag(weights) H."""
    if (H := held_fixed(H)).matrix_traits.diagonal:
        return weights * H.diagonal() ** 2
    if (form := as_sparse(H)) is None:
        return jnp.sum(weights[:, None] * H.checked_dense() ** 2, axis=0)
    A = form.as_general()
    return sum_into(
        H.matrix_shape[1], A.pattern.columns, take(weights, A.pattern.rows) * A.values**2
    )


def _fixes_every_direction(
    prior: Anchored, null: Array, H: AbstractMatrix, weights: Array, information: Array
) -> Array:
    """Whether the observations and the restrictions together see each flat direction.

    A factorisation of the precision has too much rounding to tell, since it squares H.
    """
    if not len(null):
        return jnp.array(True)
    null, rows = lax.stop_gradient((null, prior.rows))
    seen = jnp.sqrt(weights)[:, None] * held_fixed(H).matmul_columns(null.T)
    if len(rows):
        of_rows = prior.restriction_weights(information)
        rows *= jnp.sqrt(jnp.where(of_rows > 0, of_rows, 1))[:, None]
        seen, information = (
            jnp.vstack([seen, matmul(rows, null.T)]),
            information + jnp.sum(rows * rows, axis=0),
        )
    pivots = diagonal(orthonormalise(seen, jnp.zeros_like(null[:, 0])).factor)
    return jnp.all(
        pivots**2 > least_nonzero_eigenvalue(null) * jnp.sum(information[None] * null**2, axis=1)
    )


def _through_anchors(
    prior: Anchored, H: AbstractMatrix, noise: AbstractMatrix, request: Request, information: Array
) -> Posterior:
    cov, solved, released = prior.tied_down(information)
    request = request._replace(prior=solved)
    has_densities = not may_be_singular(cov) and request.definite_noise is not None
    if has_densities and (added := added_precision(cov, H, request)):
        proper, apply = added.posterior, added.apply
    else:
        proper = find_posterior(cov, H, request.noise, request)
        apply = factorised_if_definite(proper.cov).matmul_columns
    after = Subspace.of(apply, prior.rows, released)

    def log_evidence(surprise: Array) -> Array:
        assert proper.log_evidence
        volumes = after.correction - prior.subspace(solved, released)[0].correction
        shift, change = after.mean(proper.shift(surprise[:, None]))
        if not has_densities:
            return proper.log_evidence(surprise) + (volumes - change[0]) / 2
        # Far from the anchors, those two terms would be large and cancel. These are both positive.
        residual, own = (
            surprise[:, None] - H.matmul_columns(shift),
            jnp.where(prior.flat_mask()[:, None], 0, shift),
        )
        squares = solved.invquad_columns(own)[0] - jnp.sum(matmul(prior.released, own) ** 2)
        squares += request.definite_noise.invquad_columns(residual)[0]
        return proper.log_evidence(jnp.zeros_like(surprise)) + (volumes - squares) / 2

    posterior: AbstractMatrix = Restricted(proper.cov, prior.rows, released)
    if request.dense and not len(prior.rows):
        posterior = _formed(proper.cov, after.added)
    found = proper._replace(
        cov=posterior, shift=lambda x: after.mean(proper.shift(x))[0], log_evidence=log_evidence
    )
    return spoiled(after.valid, found)


def _formed(cov: AbstractMatrix, added: Array) -> AbstractMatrix:
    """`cov` plus Z Zᵀ, as a dense matrix."""
    require_formable(cov.matrix_shape, cov, remedy=KEEP_IMPLICIT)
    if may_be_singular(cov):
        return Semidefinite(cov.checked_dense() + matmul(added, added.T))
    root = jnp.hstack([factorised(cov).smooth_root().checked_dense(), added])
    return Cholesky(orthonormalise(root.T, jnp.zeros_like(root[:, 0])).factor, lower=True)
