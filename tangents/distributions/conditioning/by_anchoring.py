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
from tangents.distributions.conditioning.weights import column_weights, row_weights
from tangents.distributions.improper.anchoring import Anchored, typical_deviations
from tangents.distributions.improper.restricted import Restricted
from tangents.distributions.improper.subspace import Subspace
from tangents.distributions.validity import may_be_singular
from tangents.kernels.arrays import diagonal, epsilon, matmul
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.dispatch.table import built_in
from tangents.matrices.equivalents import factorised, without_factors
from tangents.matrices.lifted import with_roots
from tangents.matrices.semidefinite import Semidefinite

# With more flat coordinates than this, the posterior's own factorisation must show a collinear one.
MOST_FLAT_COLUMNS = 64


# This comes before users' rules, which are promised a proper prior.
@built_in("condition", AbstractMatrix, AbstractMatrix, float_info.max)
def _improper_prior(cov: AbstractMatrix, H: AbstractMatrix, noise: Any, request: Request) -> Any:
    if (prior := request.anchored) is None:
        return NotImplemented
    request = request._replace(anchored=None)
    weights = row_weights(request.noise)
    information = column_weights(H, weights)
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
    is_formed = request.dense and not len(prior.rows)
    # A posterior that is formed comes from square roots, which lose nothing to a vague prior. Its
    # anchors can then be so weak that taking them out cancels nothing.
    cov, solved, released = prior.tied_down(
        information * epsilon(information) ** (0.75 * is_formed)
    )
    request = request._replace(prior=solved)
    has_densities = not may_be_singular(cov) and request.definite_noise is not None
    if has_densities and (added := added_precision(cov, H, request)):
        proper, apply = added.posterior, added.apply
    else:
        proper = find_posterior(cov, H, request.noise, request)
        apply = with_roots(proper.cov).matmul_columns
    after = Subspace.of(apply, prior.rows, released, typical_deviations(cov, released.dtype))

    null = jnp.vstack([prior.flat_rows(), prior.null])

    def squares(surprise: Array, shift: Array) -> Array:
        """Far from the anchors, other forms of this would cancel. These terms are both positive."""
        residual = surprise[:, None] - H.matmul_columns(shift)
        return prior.squares(solved, shift)[0] + request.definite_noise.invquad_columns(residual)[0]

    def log_evidence(surprise: Array) -> Array:
        assert proper.log_evidence
        volumes = after.correction - prior.subspace(cov, solved, released)[0].correction
        shift, change = after.mean(proper.shift(surprise[:, None]))
        if len(null) == len(released) and not len(prior.rows):
            # The evidence is the same wherever the anchors stand. At the posterior's mean they do
            # not pull, so nothing large is added and then taken out.
            places = lax.stop_gradient(
                matmul(released, shift) / jnp.sum(released * null, 1, keepdims=True)
            )
            surprise -= H.matmul_columns(matmul(null.T, places))[:, 0]
            change = after.mean(proper.shift(surprise[:, None]))[1]
        elif has_densities:
            return (
                proper.log_evidence(jnp.zeros_like(surprise))
                + (volumes - squares(surprise, shift)) / 2
            )
        return proper.log_evidence(surprise) + (volumes - change[0]) / 2

    posterior: AbstractMatrix = Restricted(proper.cov, prior.rows, released)
    if is_formed:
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
