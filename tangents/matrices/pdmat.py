"""A dense positive definite matrix."""

from typing import Any, final

import jax
from jaxtyping import Array

from tangents.core.registry import register
from tangents.kernels.arrays import hermitian_part
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix
from tangents.matrices.inputs import as_field
from tangents.matrices.linear import AbstractDenseMatrix
from tangents.matrices.symmetric import Hermitian


@final
class PDMat(AbstractDenseMatrix, AbstractPDMatrix):
    """The Hermitian part of `matrix`, of shape `(..., n, n)`, taken to be positive definite.

    No factor is cached: to factorise once for many calls, hold a `Cholesky`. A cotangent may
    name the lower factor, as an array, through the view `Structural(chol=...)`.
    """

    def __init__(self, matrix: Any):
        self.matrix = as_field(matrix, "PDMat's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return hermitian_part(self.matrix)

    def _as_direction(self) -> AbstractMatrix:
        return Hermitian(self.matrix)


register(
    PDMat,
    mask=lambda g: jax.tree.map(hermitian_part, g),
    views={"chol": lambda A: A.cholesky().to_dense()},
)
