"""The log-density of one Gaussian."""

from math import log, pi
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels import gaussian
from tangents.kernels.arrays import nan_unless
from tangents.matrices import AbstractMatrix, PDMat
from tangents.rules.linalg import invquad_rule, logdet_rule


def _pullback(density: gaussian.Density, ct: Array) -> tuple[Any, Any]:
    return -ct * density.solved, half_outer(ct, density.solved) - ct / 2 * density.precision


dense_density_rule = fused_rule(gaussian.log_density, _pullback)


def log_density(offset: Array, cov: AbstractMatrix) -> Array:
    if isinstance(cov, PDMat):
        return dense_density_rule(offset, cov.matrix)
    logdet = logdet_rule(cov)
    value = -(invquad_rule(cov, offset) + logdet + len(offset) * log(2 * pi)) / 2
    return nan_unless(jnp.isfinite(logdet), value)
