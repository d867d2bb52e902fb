"""A matrix in other units, which need not keep its structure."""

from typing import final

from jaxtyping import Array

from tangents.kernels import banded
from tangents.matrices.base import AbstractMatrix


@final
class Rescaled(AbstractMatrix):
    """diag(scale) A diag(scale). Used inside the library only, to answer a trace's questions."""

    matrix: AbstractMatrix
    scale: Array

    leaf_ranks = {"matrix": 2, "scale": 1}
    _is_builtin = True

    def to_dense(self) -> Array:
        return self.scale[:, None] * self.matrix._dense() * self.scale[None]

    def matmul_columns(self, x: Array) -> Array:
        return self.scale[:, None] * self.matrix.matmul_columns(self.scale[:, None] * x)

    def quad_columns(self, x: Array) -> Array:
        return self.matrix.quad_columns(self.scale[:, None] * x)

    def diagonal(self) -> Array:
        return self.scale * self.matrix.diagonal() * self.scale

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.scale[rows] * self.matrix.entries(rows, columns) * self.scale[columns]

    def lower_bands(self, width: int) -> Array:
        return banded.scaled_on_both_sides(self.matrix.lower_bands(width), self.scale)

    def transpose(self) -> AbstractMatrix:
        return Rescaled(self.matrix.transpose(), self.scale)

    @property
    def _size(self) -> tuple[int, int]:
        return self.matrix._size

    @property
    def _is_hermitian(self) -> bool:
        return self.matrix._is_hermitian

    @property
    def _stores_dense(self) -> bool:
        return self.matrix._stores_dense
