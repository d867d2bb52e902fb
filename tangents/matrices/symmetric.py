"""Dense symmetric and Hermitian matrices, which need not be definite."""

from typing import Any, final

import jax
from jaxtyping import Array

from tangents.core.registry import register
from tangents.kernels.arrays import hermitian_part, symmetric_part
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.inputs import as_field
from tangents.matrices.linear import AbstractDenseMatrix


@final
class Symmetric(AbstractDenseMatrix):
    """The symmetric part of `matrix`, of shape `(..., n, n)`. No conjugate is taken."""

    def __init__(self, matrix: Any):
        self.matrix = as_field(matrix, "Symmetric's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return symmetric_part(self.matrix)

    def transpose(self) -> AbstractMatrix:
        return self

    @property
    def _is_hermitian(self) -> bool:
        return self._is_real


@final
class Hermitian(AbstractDenseMatrix):
    """The Hermitian part of `matrix`, of shape `(..., n, n)`."""

    def __init__(self, matrix: Any):
        self.matrix = as_field(matrix, "Hermitian's matrix", "n, n", square=True)

    def to_dense(self) -> Array:
        return hermitian_part(self.matrix)

    @property
    def _is_hermitian(self) -> bool:
        return True


register(Symmetric, mask=lambda g: jax.tree.map(symmetric_part, g))
register(Hermitian, mask=lambda g: jax.tree.map(hermitian_part, g))
