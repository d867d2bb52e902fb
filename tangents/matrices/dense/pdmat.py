"""A dense positive definite matrix."""

from dataclasses import replace
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import hermitian_part, matmul
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dense.symmetric import Hermitian, Symmetric
from tangents.matrices.reading.inputs import ArrayInput, as_field


@final
class PDMat(AbstractDenseMatrix, AbstractPDMatrix):
    """The Hermitian part of `matrix`, of shape `(..., n, n)`, taken to be positive definite.

    No factor is cached: to factorise once for many calls, hold a `Cholesky`. A cotangent may
    name the lower factor, as an array, through the view `Structural(chol=...)`.

    Examples:
        >>> import tangents as tg
        >>> tg.cholesky(tg.PDMat([[4, 2], [2, 5]])).matrix.tolist()
        [[2.0, 0.0], [1.0, 2.0]]
    """

    def __init__(self, matrix: ArrayInput):
        self.matrix = as_field(matrix, "PDMat's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return hermitian_part(self.matrix)

    @property
    def matrix_traits(self) -> Traits:
        return replace(super().matrix_traits, definite=True)

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        return self

    def to_free(self) -> Array:
        """The lower triangle of the Cholesky factor, with logarithms on its diagonal."""
        return packing.lower_factor(self.matrix_shape[0]).pack(self.cholesky().to_dense())

    def from_free(self, free: Array) -> "PDMat":
        factor = packing.lower_factor(self.matrix_shape[0]).unpack(free)
        return PDMat(hermitian_part(matmul(factor, factor.T)))

    def free_log_jacobian(self, free: Array) -> Array:
        return packing.lower_factor(self.matrix_shape[0]).log_jacobian_of_square(free)

    def as_direction(self) -> AbstractMatrix:
        return Hermitian(self.matrix)


def hermitian_result(dense: Array, definite: bool) -> AbstractMatrix:
    if definite:
        return PDMat(dense)
    return Hermitian(dense) if jnp.iscomplexobj(dense) else Symmetric(dense)


register(
    PDMat,
    mask=lambda g: jax.tree.map(hermitian_part, g),
    views={"chol": lambda A: A.cholesky().to_dense()},
)
