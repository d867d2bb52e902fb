"""The log-density of one Gaussian."""

from functools import singledispatch
from math import log, pi
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels.arrays import matmul, nan_unless, with_value
from tangents.kernels.dense import gaussian
from tangents.kernels.indexing import take
from tangents.kernels.low_rank import woodbury
from tangents.matrices import AbstractMatrix, BlockDiagonal, LowRankPlusDiagonal, PDMat
from tangents.rules.linalg import invquad_rule, logdet_rule


def _pullback(density: gaussian.Density, ct: Array) -> tuple[Any, Any]:
    in_matrix = half_outer(ct, density.solved[:, None]) - ct / 2 * density.precision
    return -ct * density.solved, in_matrix


dense_density_rule = fused_rule(gaussian.log_density, _pullback)


def _low_rank_pullback(density: woodbury.Density, ct: Array) -> tuple[Array, Array, Array]:
    pull = ct * density.solved
    in_factor = matmul(pull[:, None], density.latent[None]) - ct * density.gain
    return -pull, in_factor, (pull * density.solved - ct * density.inverse_diagonal) / 2


low_rank_density_rule = fused_rule(woodbury.density_terms, _low_rank_pullback)


@singledispatch
def at_finite_point(cov: AbstractMatrix, offset: Array) -> Array:
    balanced = cov.balanced_form()
    logdet = logdet_rule(balanced.matrix) + balanced.logdet_of_units()
    squares = invquad_rule(balanced.matrix, balanced.divided(offset))
    return nan_unless(jnp.isfinite(logdet), -(squares + logdet + len(offset) * log(2 * pi)) / 2)


@at_finite_point.register
def _(cov: PDMat, offset: Array) -> Array:
    return dense_density_rule(offset, cov.matrix)


@at_finite_point.register
def _(cov: LowRankPlusDiagonal, offset: Array) -> Array:
    balanced: Any = cov.balanced_form()
    A = balanced.matrix
    value = low_rank_density_rule(balanced.divided(offset), A.factor, A.diag)
    return value - (balanced.logdet_of_units() + len(offset) * log(2 * pi)) / 2


@at_finite_point.register
def _(cov: BlockDiagonal, offset: Array) -> Array:
    if found := cov.grouped():
        cov, offset = found[0], take(offset, found[1])
    return at_finite_point.dispatch(AbstractMatrix)(cov, offset)


def unless_infinite(is_infinite: Array, value: Array) -> Array:
    """A log-density that was taken at a finite stand-in, or −∞ if the point `is_infinite`."""
    sign = jnp.where(is_infinite, -jnp.inf, 1).astype(value.dtype)
    return sign * jnp.where(is_infinite, with_value(1.0, value), value)


def log_density(offset: Array, cov: AbstractMatrix) -> Array:
    """log N(offset; 0, cov). At an infinite point it is −∞, with no finite derivative."""
    # A solve would subtract one infinity from another, so it is given a finite point instead.
    infinite = jnp.isinf(offset)
    return unless_infinite(jnp.any(infinite), at_finite_point(cov, jnp.where(infinite, 0, offset)))


def balanced_squares(cov: AbstractMatrix, x: Array) -> Array:
    """xᵀ Σ⁻¹ x, in units in which neither it nor its gradient overflows."""
    balanced = cov.balanced_form()
    return invquad_rule(balanced.matrix, balanced.divided(x))
