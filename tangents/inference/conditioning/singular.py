"""Rotating square roots where the prior or the noise may be singular, and a smoother's step.

`matrices/dense/kernels/joseph.py` holds the method.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.inference.conditioning.observation import KEEP_IMPLICIT, Observation
from tangents.inference.conditioning.roots import rotate_roots
from tangents.kernels.arrays import epsilon, matmul, nan_unless
from tangents.kernels.linalg.rank import is_singular, mapped_root, without_rounding
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.covariance.density import normalising_constant
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.refusals import TOO_VAGUE_FOR_ENTRIES
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.covariance.validity import is_covariance, nan_unless_valid
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.kernels.images import WithRoot
from tangents.matrices.dense.kernels.joseph import (
    Regression,
    least_norm_regression,
    magnifies_rounding,
    regress,
)
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.low_rank.gram import LowRank

REDUNDANT = Fault(
    "The exact observations are redundant: some follow from the others, or from what the Gaussian "
    "already fixes, so their covariance is singular. Drop those, hide them with `observed`, or "
    "give them noise. If the Gaussian is a very vague Semidefinite, start from a Cholesky."
)
_UNSTABLE = Fault(
    "A smoother that took this step would magnify its rounding without bound: some direction of "
    "the state is nearly known, and gets almost no new noise. Use `StateSpace.smooth`, which is "
    "stable at every state."
)
_RANK_IN_DOUBT = Fault(
    "Rounding would decide the rank of the covariance of A x + ε, and so the gain: some of its "
    "coordinates follow from the others almost exactly. Add noise to them, drop them, or use "
    "float64. To smooth a series, use `StateSpace.smooth`, which needs no such gain."
)


def _log_evidence(found: Regression, surprise: Array) -> Array:
    return found.log_evidence(surprise) - normalising_constant(surprise)


def from_singular_roots(prior: Factor, seen: Observation) -> Conditional:
    """The posterior as a `Semidefinite`."""
    traits, status = prior.cov.matrix_traits, Status()
    if not traits.stores_dense:
        require_formable(prior.cov.matrix_shape, prior.cov, remedy=KEEP_IMPLICIT)
    found = regress(prior.dense_with_root(), seen.H.checked_dense(), seen.noise.dense_with_root())
    if not seen.noise.is_definite:  # definite noise keeps observations apart, however alike
        if traits.may_be_singular:
            status += REDUNDANT.when(is_singular(found.predicted.matrix))
        else:
            status += REDUNDANT.unless(found.has_independent_entries())
    if traits.may_be_singular and traits.stores_dense:
        status += TOO_VAGUE_FOR_ENTRIES.unless(found.outlasts_rounding)
    posterior = Conditional(Semidefinite(found.cov), found.shift, partial(_log_evidence, found))
    return posterior.requiring(status)


def exactly_on_low_rank(prior: Factor, seen: Observation) -> Conditional | None:
    """x = μ + U z. Exact observations project z, and a projection is its own root."""
    if not (seen.is_exact and isinstance(prior.cov, LowRank)):
        return None
    U = prior.cov.factor
    of_z, identity = mapped_root(seen.H.checked_dense(), U), jnp.eye(U.shape[1], dtype=U.dtype)
    found = regress(WithRoot(identity, identity, identity), of_z, seen.noise.dense_with_root())
    sizes = jnp.linalg.norm(lax.stop_gradient(U), axis=1, keepdims=True)
    cov = LowRank(without_rounding(matmul(U, found.cov), sizes))
    posterior = Conditional(cov, lambda x: matmul(U, found.shift(x)), partial(_log_evidence, found))
    return posterior.requiring(REDUNDANT.when(is_singular(found.predicted.matrix)))


def reversed_map(
    cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix
) -> tuple[Array, AbstractMatrix, Status]:
    """The gain, the covariance of x given A x + noise, and whether a smoother can take the step."""
    valid, (m, n), status = is_covariance(cov) & is_covariance(noise), A.matrix_shape, Status()
    state, shocks = (factorise(x, "singular").dense_with_root() for x in (cov, noise))
    step = state, A.checked_dense(), shocks
    rest: AbstractMatrix
    if may_be_singular(cov) or may_be_singular(noise):
        gain, matrix = least_norm_regression(*step)
        rest, status = Semidefinite(matrix), _RANK_IN_DOUBT.when(jnp.any(jnp.isnan(gain)))
    else:
        posterior = rotate_roots(factorise(cov), Observation(A, factorise(noise)))
        gain, rest = posterior.shift(jnp.eye(m, dtype=cov.dtype)), posterior.cov
    if m == n:
        # A state that is held as its entries rounds a variance, and a root rounds a deviation.
        least = epsilon(gain) ** (1 if isinstance(cov, Cholesky) else 0.6)
        status = _UNSTABLE.when(magnifies_rounding(*step, gain, least)) + status
    valid &= status.ok
    return nan_unless(valid, gain), nan_unless_valid(valid, rest), status
