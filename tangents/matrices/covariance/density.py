"""The log-density of one Gaussian."""

from functools import singledispatch
from math import log, pi

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless, with_value
from tangents.kernels.indexing import take
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.derivatives import logdet_rule
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.forms import invquad_rule


@singledispatch
def at_finite_point(cov: AbstractMatrix, offset: Array) -> Array:
    balanced = cov.balanced_form()
    logdet = logdet_rule(balanced.matrix) + balanced.logdet_of_units()
    squares = invquad_rule(balanced.matrix, balanced.divided(offset))
    return nan_unless(jnp.isfinite(logdet), -(squares + logdet + len(offset) * log(2 * pi)) / 2)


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


def normalising_constant(surprise: Array) -> float:
    return len(surprise) * log(2 * pi) / 2
