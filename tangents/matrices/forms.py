"""The derivative rules of xᴴ A x and xᴴ A⁻¹ x, for one matrix of any type."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.custom_vjp import rule
from tangents.core.kinds import Outer, Thunk
from tangents.core.structural import Structural
from tangents.kernels.arrays import cast, plus, times
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.inverse import Inverse


@rule
def quad_rule(A: AbstractMatrix, x: Array) -> Array:
    return _as_common(A.quad_columns(x[:, None])[0], x)


def _quad_pullback(residuals: Any, ct: Array) -> tuple[Any, Any]:
    A, x = residuals

    def in_x() -> Array:
        image, coimage = _images(A, x)
        return plus(times(ct, coimage), times(ct, image).conj())

    return ct * Outer(x.conj(), x), Thunk(in_x)


quad_rule.defvjp(lambda A, x: (quad_rule(A, x), (A, x)), _quad_pullback)


@rule
def invquad_rule(A: AbstractMatrix, x: Array) -> Array:
    return _as_common(A.invquad_columns(x[:, None])[0], x)


def _invquad_pullback(residuals: Any, ct: Array) -> tuple[Any, Any]:
    """d(A⁻¹) = −A⁻¹ dA A⁻¹, so A's cotangent has rank one."""
    A, x = residuals
    image, coimage = _images(Inverse(A), x)
    in_x = plus(times(ct, coimage), times(ct, image).conj())
    if isinstance(A, Inverse):
        return Structural(operand=ct * Outer(x.conj(), x)), in_x
    return -ct * Outer(coimage, image), in_x


invquad_rule.defvjp(lambda A, x: (invquad_rule(A, x), (A, x)), _invquad_pullback)


def _as_common(value: Array, x: Array) -> Array:
    return value if jnp.iscomplexobj(value) else cast(value, x.dtype)


def _images(M: AbstractMatrix, x: Array) -> tuple[Array, Array]:
    """M x and Mᵀ x̄: the two halves of the derivative of xᴴ M x."""
    image = M.matmul_columns(x[:, None])[:, 0]
    if M.matrix_traits.hermitian:
        return image, image.conj()
    return image, M.transpose().matmul_columns(x.conj()[:, None])[:, 0]


def balanced_squares(cov: AbstractMatrix, x: Array) -> Array:
    """xᵀ Σ⁻¹ x, in units in which neither it nor its gradient overflows."""
    balanced = cov.balanced_form()
    return invquad_rule(balanced.matrix, balanced.divided(x))


def mean_term(offset: Array, Q: Balanced) -> Array:
    """½ offsetᵀ Q⁻¹ offset."""
    return invquad_rule(Q.matrix, Q.divided(offset)) / 2
