"""The evidence of a posterior whose own rule gives none, and the gradient that it can lose."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.inference.conditioning.observation import Observation
from tangents.inference.variances import unchecked_variances
from tangents.kernels.arrays import nan_unless, varying_like
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.diagonal.matrix import ScaledIdentity


def evidence_by_densities(prior: Factor, seen: Observation, found: Any, surprise: Array) -> Array:
    """p(y) = p(y | x) p(x) / p(x | y) for every x. At the posterior mean, no term is negative."""
    shift, posterior = found.shift(surprise[:, None]), factorise(found.cov)
    likelihood = seen.noise.log_density(surprise - seen.H.matmul_columns(shift)[:, 0])
    log_ratio = prior.log_density(shift[:, 0]) - posterior.log_density(jnp.zeros_like(shift[:, 0]))
    return (
        likelihood + log_ratio + zero_unless_cancelled(posterior.matrix, seen.H, seen.noise.matrix)
    )


def zero_unless_cancelled(
    posterior: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix
) -> Array:
    """Zero, whose gradient in the noise is NaN if that of an evidence by densities has no digit.

    For each row, that gradient is (1 − h) / r, where r is the row's noise, and h r is the posterior
    variance of what it sees. It is found as a difference, with an error of a few u / r.
    """
    zero, (m, n) = jnp.zeros((), noise.dtype), H.matrix_shape
    if m > n and isinstance(noise, ScaledIdentity):  # the h add up to at most n
        return zero

    def moving(noise: AbstractMatrix, posterior: AbstractMatrix, H: AbstractMatrix) -> Array:
        r = lax.stop_gradient(noise.diagonal())
        weights, left = jnp.min(r) / r, 1 - unchecked_variances(posterior, H) / r
        has_digits = jnp.linalg.norm(weights * left) > least_nonzero_eigenvalue(
            r
        ) * jnp.linalg.norm(weights)
        return 0 * nan_unless(has_digits, jnp.sum(noise.diagonal()))

    return with_derivatives_of(
        moving, varying_like(zero, noise.diagonal()), noise, *held_fixed((posterior, H))
    )
