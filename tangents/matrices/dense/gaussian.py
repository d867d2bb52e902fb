"""The density and the KL divergence of Gaussians with dense covariances."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.kinds import Thunk
from tangents.kernels.arrays import matmul
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import fused_rule, half_outer
from tangents.matrices.covariance.density import at_finite_point
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.kernels import gaussian
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dispatch.closed_forms import KLTerms, as_kl, register_closed_form


def _density_pullback(density: gaussian.Density, ct: Array) -> tuple[Any, Any]:
    in_matrix = half_outer(ct, density.solved[:, None]) - ct / 2 * density.precision
    return -ct * density.solved, in_matrix


dense_density_rule = fused_rule(gaussian.log_density, _density_pullback)


@at_finite_point.register
def _(cov: PDMat, offset: Array) -> Array:
    return dense_density_rule(offset, cov.matrix)


def is_dense(A: AbstractMatrix) -> bool:
    """Whether the dense closed form reads it as it is stored."""
    return isinstance(A, PDMat | Cholesky)


def dense_cotangents(
    factors: tuple[bool, bool], gradients: gaussian.Gradients, ct: Array
) -> tuple[Array, Thunk]:
    p, q, scale, whitened, solved = gradients

    def in_q() -> Array:
        if factors[1]:
            return ct * q - jnp.tril(matmul(ct * (scale[:, None] * solved), whitened.T))
        return (ct * q - half_outer(ct, solved)) * (scale[:, None] * scale[None])

    return ct * p, Thunk(in_q)


def _dense_pullback(
    factors: tuple[bool, bool], kl: gaussian.DenseKL, cts: KLTerms
) -> tuple[Any, ...]:
    in_offset = cts.value * (kl.gradients.q_scale * kl.gradients.solved[:, 0])
    return in_offset, *dense_cotangents(factors, kl.gradients, cts.value)


dense_rule = fused_rule(gaussian.divergence, _dense_pullback, as_kl, nondiff_argnums=(3,))


def dense_arguments(*pair: Any) -> tuple[Array, Array, tuple[bool, ...]]:
    """A `PDMat` or `Cholesky` for p and for q, as `gaussian.divergence` takes them."""
    factors = tuple(isinstance(A, Cholesky) for A in pair)
    p, q = (
        A.cholesky().to_dense() if is_factor else A.matrix
        for A, is_factor in zip(pair, factors, strict=True)
    )
    return p, q, factors


@register_closed_form("dense", PDMat | Cholesky, Cost.DENSE)
def dense_kl(offset: Array, P: Any, Q: Any) -> KLTerms:
    return dense_rule(offset, *dense_arguments(P, Q))
