"""The KL divergence of Gaussians with diagonal covariances."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.custom_vjp import rule
from tangents.kernels.scalar import relative_difference, variance_divergence
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.dispatch.closed_forms import CLOSED_FORMS, KLForm, KLTerms
from tangents.matrices.dispatch.table import BY_DIAGONAL


@rule
def diagonal_rule(offset: Array, p: Array, q: Array) -> Array:
    return _diagonal_forward(offset, p, q)[0]


def _diagonal_forward(offset: Array, p: Array, q: Array) -> tuple[Array, Any]:
    terms, difference = variance_divergence(p, q)
    solved = offset / q
    return jnp.sum(terms + solved * offset / 2), (offset, solved, difference, p, q)


def _diagonal_pullback(residuals: Any, ct: Array) -> tuple[Array, Array, Array]:
    """Written with (p − q) / q, so that the gradients do not cancel near p = q."""
    offset, solved, difference, p, q = residuals
    in_q = -(difference + solved * offset) / q / 2
    return ct * solved, ct * (difference / p / 2), ct * in_q


diagonal_rule.defvjp(_diagonal_forward, _diagonal_pullback)


def diagonal_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> KLTerms:
    p, q = P.diagonal(), Q.diagonal()
    excess = jnp.sum(relative_difference(*lax.stop_gradient((p, q, q))))
    return KLTerms(diagonal_rule(offset, p, q), excess)


@CLOSED_FORMS.built_in(AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _(P: AbstractMatrix, Q: AbstractMatrix) -> Any:
    """It serves every type that says that it is diagonal."""
    if not (P.matrix_traits.diagonal and Q.matrix_traits.diagonal):
        return NotImplemented
    return KLForm("diagonal closed form", Cost.LINEAR, partial(diagonal_kl, P=P, Q=Q))
