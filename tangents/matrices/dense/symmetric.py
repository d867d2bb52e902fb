"""Dense symmetric and Hermitian matrices, which need not be definite."""

from dataclasses import replace
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import hermitian_part, symmetric_part
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.linear import AbstractDenseMatrix, is_real
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dispatch.table import BY_DENSE_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field
from tangents.matrices.reading.operands import formed_sum


class AbstractMirrored(AbstractDenseMatrix):
    """Outside a covariance, the free parameters are the lower triangle as it stands."""

    def to_free(self) -> Array:
        return packing.lower_triangle(self.matrix_shape[0]).pack(self.to_dense())

    def from_free(self, free: Array) -> Self:
        lower = packing.lower_triangle(self.matrix_shape[0]).unpack(free)
        return jax.tree.map(lambda _: lower + jnp.tril(lower, -1).T, self)

    def free_log_jacobian(self, free: Array) -> Array:
        return jnp.zeros((), free.dtype)


class Symmetric(AbstractMirrored):
    """The symmetric part of `matrix`, of shape `(..., n, n)`. No conjugate is taken.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.Symmetric([[1, 4], [0, -1]])).tolist()
        [[1.0, 2.0], [2.0, -1.0]]
    """

    def __init__(self, matrix: ArrayInput):
        self.matrix = as_field(matrix, "Symmetric's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return symmetric_part(self.matrix)

    @property
    def matrix_traits(self) -> Traits:
        return replace(super().matrix_traits, symmetric=True, hermitian=is_real(self))


@final
class Hermitian(AbstractMirrored):
    """The Hermitian part of `matrix`, of shape `(..., n, n)`.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.Hermitian([[1, 4j], [0, 1]])).imag.tolist()
        [[0.0, 2.0], [-2.0, 0.0]]
    """

    def __init__(self, matrix: ArrayInput):
        self.matrix = as_field(matrix, "Hermitian's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return hermitian_part(self.matrix)

    @property
    def matrix_traits(self) -> Traits:
        return replace(super().matrix_traits, hermitian=True)


@built_in("add", Symmetric, AbstractMatrix, BY_DENSE_CLASS)
def _add_to_symmetric(A: Symmetric, B: AbstractMatrix) -> Any:
    both = A.matrix_traits.symmetric and B.matrix_traits.symmetric
    return Symmetric(formed_sum(A, B)) if both else NotImplemented


@built_in("add", Hermitian, AbstractMatrix, BY_DENSE_CLASS)
def _add_to_hermitian(A: Hermitian, B: AbstractMatrix) -> Any:
    return Hermitian(formed_sum(A, B)) if B.matrix_traits.hermitian else NotImplemented


register(Symmetric, mask=lambda g: jax.tree.map(symmetric_part, g))
register(Hermitian, mask=lambda g: jax.tree.map(hermitian_part, g))
