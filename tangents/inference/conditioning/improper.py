"""Conditioning a prior that is flat along some directions, or restricted to a subspace.

If the precisions have a structured sum and there is no restriction, they are simply added.
Otherwise the prior is anchored and updated as a proper one, as `improper/subspace.py` explains.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.core.trees import held_fixed
from tangents.inference.conditioning.observation import (
    KEEP_IMPLICIT,
    Observation,
    Solver,
    column_weights,
    row_weights,
)
from tangents.inference.conditioning.precisions import summed_precision
from tangents.inference.conditioning.roots import UNSEEN
from tangents.inference.conditioning.summed import TOO_VAGUE
from tangents.kernels.arrays import diagonal, epsilon, matmul
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.covariance.equivalents import without_factors
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.directions import Directions, typical_deviations
from tangents.matrices.improper.subspace import Subspace

LEFT_FLAT = Fault(
    "The observations leave the posterior flat along some direction, or too nearly so for this "
    "precision. Drop fixed effects that are collinear or never observed. If an intercept stands "
    "beside an intrinsic field, `restrict` the field to sum to zero. If the model is sound, centre "
    "its regressors, or use float64."
)
# With more flat coordinates than this, the posterior's own factorisation must show a collinear one.
MOST_FLAT_COLUMNS = 64


def from_improper_prior(
    prior: Factor, seen: Observation, dense: bool, solve: Solver
) -> Conditional:
    flat, weights = prior.directions, row_weights(seen.noise.cov)
    assert flat is not None
    information, added = column_weights(seen.H, weights), None
    if flat.whole is not None and seen.noise.is_definite:
        whole = Factor(without_factors(flat.whole), flat.whole, True)
        added = summed_precision(whole, seen, dense=False, may_fill=dense)
    if added:
        found = added.posterior._replace(status=Status()).requiring(LEFT_FLAT.unless(added.valid))
    else:
        found = _through_anchors(prior, flat, seen, dense, information, solve)

    def check() -> Status:
        is_many = bool(added) and flat.is_flat.sum() > MOST_FLAT_COLUMNS
        null = flat.null if is_many else flat.every_flat_row()
        return LEFT_FLAT.unless(_fixes_every_direction(flat, null, seen.H, weights, information))

    return found._replace(checks=(*found.checks, check))


def _fixes_every_direction(
    flat: Directions, null: Array, H: AbstractMatrix, weights: Array, information: Array
) -> Array:
    """Whether the observations and the restrictions together see each flat direction.

    A factorisation of the precision has too much rounding to tell, since it squares H.
    """
    if not len(null):
        return jnp.array(True)
    null, rows = lax.stop_gradient((null, flat.rows))
    seen = jnp.sqrt(weights)[:, None] * held_fixed(H).matmul_columns(null.T)
    if len(rows):
        of_rows = flat.restriction_weights(information)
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
    prior: Factor,
    flat: Directions,
    seen: Observation,
    dense: bool,
    information: Array,
    solve: Solver,
) -> Conditional:
    H, is_formed = seen.H, dense and not len(flat.rows)
    # A posterior that is formed comes from square roots, which lose nothing to a vague prior. Its
    # anchors can then be so weak that taking them out cancels nothing.
    tied, released = prior.tied_down(information * epsilon(information) ** (0.75 * is_formed))
    has_densities = not may_be_singular(tied.cov) and seen.noise.is_definite
    if has_densities and (added := summed_precision(tied, seen, dense, may_fill=dense)):
        proper, apply = added.posterior, added.apply
    else:
        proper = solve(tied, seen, dense)
        apply = factorise(proper.cov, "singular").apply
    after = Subspace.of(apply, flat.rows, released, typical_deviations(tied.cov, released.dtype))
    null = flat.every_flat_row()

    def squares(surprise: Array, shift: Array) -> Array:
        """Far from the anchors, other forms of this would cancel. These terms are both positive."""
        residual = surprise[:, None] - H.matmul_columns(shift)
        return flat.squares(tied.matrix, shift)[0] + seen.noise.matrix.invquad_columns(residual)[0]

    def log_evidence(surprise: Array) -> Array:
        volumes = after.correction - flat.subspace(tied.cov, tied.matrix, released)[0].correction
        shift, change = after.mean(proper.shift(surprise[:, None]))
        if len(null) == len(released) and not len(flat.rows):
            # The evidence is the same wherever the anchors stand. At the posterior's mean they do
            # not pull, so nothing large is added and then taken out.
            places = matmul(released, shift) / jnp.sum(released * null, 1, keepdims=True)
            surprise -= H.matmul_columns(matmul(null.T, lax.stop_gradient(places)))[:, 0]
            change = after.mean(proper.shift(surprise[:, None]))[1]
        elif has_densities:
            at_zero = proper.log_evidence(jnp.zeros_like(surprise))
            return at_zero + (volumes - squares(surprise, shift)) / 2
        return proper.log_evidence(surprise) + (volumes - change[0]) / 2

    found = proper._replace(
        cov=_formed(proper.cov, after.added)
        if is_formed
        else Restricted(proper.cov, flat.rows, released),
        shift=lambda x: after.mean(proper.shift(x))[0],
        log_evidence=log_evidence,
    )
    # The anchors are the library's own, so a proper update that they leave too vague is left flat.
    status = proper.status.reworded(TOO_VAGUE, LEFT_FLAT).reworded(UNSEEN, LEFT_FLAT)
    return found._replace(status=status).requiring(LEFT_FLAT.unless(after.valid))


def _formed(cov: AbstractMatrix, added: Array) -> AbstractMatrix:
    """`cov` plus Z Zᵀ, as a dense matrix."""
    require_formable(cov.matrix_shape, cov, remedy=KEEP_IMPLICIT)
    if may_be_singular(cov):
        return Semidefinite(cov.checked_dense() + matmul(added, added.T))
    root = jnp.hstack([factorise(cov).root().checked_dense(), added])
    return Cholesky(orthonormalise(root.T, jnp.zeros_like(root[:, 0])).factor, lower=True)
