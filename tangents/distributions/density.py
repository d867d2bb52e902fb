"""The log-density of one Gaussian."""

from math import log, pi
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels import gaussian
from tangents.kernels.arrays import matmul, nan_unless
from tangents.matrices import AbstractMatrix, PDMat
from tangents.rules.linalg import invquad_rule, logdet_rule, rule


def half_outer(ct: Array, solved: Array) -> Array:
    """ct a aᵀ / 2, as a product, so that a batch that shares a covariance sums it in one."""
    return matmul((ct / 2 * solved)[:, None], solved[None])


@rule
def dense_density_rule(offset: Array, covariance: Array) -> Array:
    return gaussian.log_density(offset, covariance).value


def _forward(offset: Array, covariance: Array) -> tuple[Array, gaussian.Density]:
    density = gaussian.log_density(offset, covariance)
    return density.value, density


def _pullback(density: gaussian.Density, ct: Array) -> tuple[Any, Any]:
    return -ct * density.solved, half_outer(ct, density.solved) - ct / 2 * density.precision


dense_density_rule.defvjp(_forward, _pullback)


def log_density(offset: Array, cov: AbstractMatrix) -> Array:
    if isinstance(cov, PDMat):
        return dense_density_rule(offset, cov.matrix)
    logdet = logdet_rule(cov)
    value = -(invquad_rule(cov, offset) + logdet + len(offset) * log(2 * pi)) / 2
    return nan_unless(jnp.isfinite(logdet), value)
