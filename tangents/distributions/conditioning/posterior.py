"""The choice of a posterior's method, and the methods that the definite rules do not cover.

Those are for singular priors and exact observations, which `kernels/dense/semidefinite.py`
explains, and for observations of the coordinates themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.distributions.conditioning.rules import (
    Posterior,
    evidence_by_densities,
    from_covariance_root,
    normalising_constant,
    precision_of,
    with_any_noise,
    with_shift_by_solve,
)
from tangents.distributions.density import log_density
from tangents.distributions.singular import rooted
from tangents.distributions.validity import is_covariance, may_be_singular, spoiled_unless
from tangents.kernels.arrays import matmul, nan_unless
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.dense.semidefinite import (
    Regression,
    Rooted,
    is_singular,
    least_norm_regression,
    mapped_root,
    regress,
    without_rounding,
)
from tangents.kernels.units import inverse_root, quotient
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    LowRank,
    LowRankPlusDiagonal,
    ScaledIdentity,
    Semidefinite,
)
from tangents.matrices.abstract.definite import definite
from tangents.matrices.dispatch.pairs import congruent
from tangents.matrices.dispatch.table import (
    ADD,
    BUILT_IN,
    BY_DENSE_CLASS,
    CONDITION,
    CONGRUENCE,
    LAST_RESORT,
    built_in,
)
from tangents.matrices.inverse import holds_inverse, opened
from tangents.matrices.reading.operands import as_matrix


def find_posterior(
    cov: AbstractMatrix,
    H: AbstractMatrix,
    noise: AbstractMatrix,
    *,
    direct: bool = False,
    exact: bool = False,
) -> Posterior:
    """The posterior by the best rule, with its evidence, and NaN throughout if it is not valid.

    `direct` says that the user gave no H, and `exact` that they gave no noise.
    """
    # Observations can outweigh a negative precision, so the result would not show that fault.
    valid = is_covariance(cov)
    found: Any
    if may_be_singular(noise) and (exact or not isinstance(cov, Cholesky)):
        valid &= noise.semidefiniteness()
        thin = exact and isinstance(cov, LowRank)
        found = (_exactly_in_latent_space if thin else _by_joseph)(cov, H, noise)
    else:
        as_given, noise = noise, definite(noise)
        valid &= jnp.isfinite(noise.logdet())
        found = CONDITION(cov, H, noise, above=BUILT_IN)
        found = found or (direct and _keeping_more_structure(cov, H, as_given))
        found = found or CONDITION(cov, H, noise, at_most=BUILT_IN)
    evidence = found.log_evidence or partial(evidence_by_densities, cov, H, noise, found)
    return Posterior(
        spoiled_unless(valid, as_matrix(found.cov)),
        lambda surprise: nan_unless(valid, found.shift(surprise)),
        lambda surprise: nan_unless(valid, evidence(surprise)),
    )


def _as_posterior(
    cov: AbstractMatrix, shift: Callable[[Array], Array], found: Regression, valid: Array
) -> Posterior:
    return Posterior(
        spoiled_unless(valid, cov),
        lambda surprise: nan_unless(valid, shift(surprise)),
        lambda surprise: nan_unless(
            valid, found.log_evidence(surprise) - normalising_constant(surprise)
        ),
    )


@built_in("condition", AbstractMatrix, AbstractMatrix)
def _singular_prior(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    return _by_joseph(cov, H, noise) if may_be_singular(cov) else NotImplemented


def _by_joseph(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    found = regress(rooted(cov), H.checked_dense(), rooted(noise))
    valid = jnp.array(True)  # definite noise keeps observations apart, however alike they are
    if may_be_singular(noise):
        singular = may_be_singular(cov)
        valid = (
            ~is_singular(found.predicted.matrix) if singular else found.has_independent_entries()
        )
    if may_be_singular(cov) and cov.matrix_traits.stores_dense:
        valid &= found.outlasts_rounding
    return _as_posterior(Semidefinite(found.cov), found.shift, found, valid)


def _exactly_in_latent_space(cov: Any, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    """x = μ + U z. Exact observations project z, and a projection is its own root."""
    seen = mapped_root(H.checked_dense(), cov.factor)
    identity = jnp.eye(seen.shape[1], dtype=seen.dtype)
    found = regress(Rooted(identity, identity, identity), seen, rooted(noise))
    sizes = jnp.linalg.norm(lax.stop_gradient(cov.factor), axis=1, keepdims=True)
    factor = without_rounding(matmul(cov.factor, found.cov), sizes)
    valid = ~is_singular(found.predicted.matrix)
    return _as_posterior(
        LowRank(factor), lambda x: matmul(cov.factor, found.shift(x)), found, valid
    )


def _keeping_more_structure(
    cov: AbstractMatrix, H: AbstractMatrix, as_given: AbstractMatrix
) -> Posterior | None:
    """With no H, results may have tighter classes than the released ones for a diagonal H."""
    traits, noise = cov.matrix_traits, definite(as_given)
    if traits.stores_dense or traits.may_be_singular or noise.matrix_traits.stores_dense:
        return None
    if isinstance(cov, LowRankPlusDiagonal) and opened(noise).matrix_traits.diagonal:
        # Given z, the coordinates of x = U z + √d ε are independent, and each is shrunk by itself.
        h, r = H.diagonal(), opened(noise).diagonal()
        spread = r + h * h * cov.diag
        latent = orthonormalise(
            (h * inverse_root(spread))[:, None] * cov.factor, jnp.ones_like(cov.factor[0])
        )
        kept = quotient(r, spread)
        posterior: AbstractMatrix = LowRankPlusDiagonal(
            kept[:, None] * matmul(cov.factor, latent.inverse), kept * cov.diag
        )
    else:
        added: Any = precision_of(as_given)
        # A mask puts zeros in H, and an inverse cannot hold those.
        if not isinstance(H, ScaledIdentity):
            added = congruent(added, H) if added.matrix_traits.diagonal else None
        total = added and ADD(precision_of(cov), as_matrix(added), above=BY_DENSE_CLASS + 1)
        if total is None:
            return None
        posterior = precision_of(as_matrix(total))
    found = with_shift_by_solve(posterior, H, noise)
    # Where the covariance of y has a structure, its own density is cheaper, and cancels less.
    cov, as_given = opened(cov), opened(as_given)
    mapped: Any = None if holds_inverse(cov) else CONGRUENCE(cov, H, above=LAST_RESORT)
    total = mapped and ADD(as_matrix(mapped), as_given, above=BY_DENSE_CLASS + 1)
    return found._replace(log_evidence=total and partial(log_density, cov=definite(total)))


def reversed_map(
    cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix
) -> tuple[Array, AbstractMatrix]:
    """The gain, and the covariance of x, given A x + noise."""
    valid = is_covariance(cov) & is_covariance(noise)
    if may_be_singular(cov) or may_be_singular(noise):
        gain, rest = least_norm_regression(rooted(cov), A.checked_dense(), rooted(noise))
        return nan_unless(valid, gain), Semidefinite(nan_unless(valid, rest))
    posterior = with_any_noise(from_covariance_root, definite(cov), A, definite(noise))
    gain = posterior.shift(jnp.eye(A.matrix_shape[0], dtype=cov.dtype))
    return nan_unless(valid, gain), spoiled_unless(valid, posterior.cov)
