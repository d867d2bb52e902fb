"""Conditioning where the prior or the noise may be singular, and the backward step of a smoother.

`kernels/dense/semidefinite.py` explains the method.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.distributions.conditioning.by_roots import from_dense_root
from tangents.distributions.conditioning.posterior import (
    KEEP_IMPLICIT,
    Posterior,
    Request,
    normalising_constant,
    spoiled,
)
from tangents.distributions.conditioning.staying_implicit import implicit_posterior
from tangents.distributions.singular import rooted
from tangents.distributions.validity import is_covariance, may_be_singular, spoiled_unless
from tangents.kernels.arrays import epsilon, matmul, nan_unless
from tangents.kernels.dense.semidefinite import (
    Regression,
    Rooted,
    is_singular,
    least_norm_regression,
    magnifies_rounding,
    mapped_root,
    regress,
    without_rounding,
)
from tangents.matrices import (
    AbstractMatrix,
    LowRank,
    Semidefinite,
)
from tangents.matrices.abstract.definite import definite
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.dispatch.table import (
    built_in,
)


def _as_posterior(
    cov: AbstractMatrix, shift: Callable[[Array], Array], found: Regression, valid: Array
) -> Posterior:
    def log_evidence(surprise: Array) -> Array:
        return found.log_evidence(surprise) - normalising_constant(surprise)

    return spoiled(valid, Posterior(cov, shift, log_evidence))


# This comes before users' rules too, which are promised definite noise.
@built_in("condition", AbstractMatrix, AbstractMatrix, inf)
def _singular_noise(cov: AbstractMatrix, H: AbstractMatrix, noise: Any, request: Request) -> Any:
    if not may_be_singular(noise) or request.anchored:
        return NotImplemented
    if request.exact and isinstance(cov, LowRank):
        return _exactly_in_latent_space(cov, H, noise)
    return implicit_posterior(cov, H, noise, request) or _by_joseph(cov, H, noise)


@built_in("condition", AbstractMatrix, AbstractMatrix)
def _singular_prior(cov: AbstractMatrix, H: AbstractMatrix, noise: Any, request: Request) -> Any:
    if not may_be_singular(cov):
        return NotImplemented
    return implicit_posterior(cov, H, noise, request) or _by_joseph(cov, H, noise)


def _by_joseph(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Posterior:
    if not cov.matrix_traits.stores_dense:
        require_formable(cov.matrix_shape, cov, remedy=KEEP_IMPLICIT)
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


def reversed_map(
    cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix
) -> tuple[Array, AbstractMatrix, Array]:
    """The gain, the covariance of x given A x + noise, and whether a smoother can take the step."""
    valid, (m, n) = is_covariance(cov) & is_covariance(noise), A.matrix_shape
    step = rooted(cov), A.checked_dense(), rooted(noise)
    rest: AbstractMatrix
    if may_be_singular(cov) or may_be_singular(noise):
        gain, matrix = least_norm_regression(*step)
        rest = Semidefinite(matrix)
    else:
        posterior = from_dense_root(definite(cov), A, definite(noise))
        gain, rest = posterior.shift(jnp.eye(m, dtype=cov.dtype)), posterior.cov
    # A state that is held as its entries rounds a variance, and one that is a root, a deviation.
    least = epsilon(gain) ** (1 if isinstance(cov, Cholesky) else 0.6)
    is_stable = ~magnifies_rounding(*step, gain, least) if m == n else jnp.array(True)
    return nan_unless(valid & is_stable, gain), spoiled_unless(valid & is_stable, rest), is_stable
