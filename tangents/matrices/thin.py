"""A diagonal plus a thin product: the form of `Outer`, and of low rank's roots."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels import general
from tangents.kernels.arrays import diagonal_matrix, matmul
from tangents.matrices.base import AbstractMatrix, per_matrix


@final
class Thin(AbstractMatrix):
    """diag + left rightᵀ. Without `diag` it may be rectangular, and has no inverse."""

    left: Array
    right: Array
    diag: Array | None = None

    leaf_ranks = {"left": 2, "right": 2, "diag": 1}
    _is_builtin = True

    def to_dense(self) -> Array:
        product = matmul(self.left, self.right.T)
        return product if self.diag is None else product + diagonal_matrix(self.diag)

    def matmul_columns(self, x: Array) -> Array:
        product = matmul(self.left, matmul(self.right.T, x))
        return product if self.diag is None else product + self.diag[:, None] * x

    def solve_columns(self, x: Array) -> Array:
        if self.diag is None:
            return super().solve_columns(x)
        return self._inverted().matmul_columns(x)

    def logdet(self) -> Array:
        if self.diag is None:
            return super().logdet()
        return jnp.sum(jnp.log(jnp.abs(self.diag))) + general.logdet(self._capacitance(self.diag))

    def diagonal(self) -> Array:
        n = min(self._size)
        product = jnp.sum(self.left[:n] * self.right[:n], axis=1)
        return product if self.diag is None else product + self.diag

    def entries(self, rows: Array, columns: Array) -> Array:
        product = jnp.sum(self.left[rows] * self.right[columns], axis=-1)
        if self.diag is None:
            return product
        return product + jnp.where(rows == columns, self.diag[rows], 0)

    def transpose(self) -> AbstractMatrix:
        return Thin(self.right, self.left, self.diag)

    @property
    def _size(self) -> tuple[int, int]:
        return self.left.shape[-2], self.right.shape[-2]

    @per_matrix()
    def _inverted(self) -> AbstractMatrix:
        """By Woodbury's identity."""
        if self.diag is None:
            return super()._inverted()
        left, right = self.left / self.diag[:, None], self.right / self.diag[:, None]
        return Thin(
            -matmul(left, general.invert(self._capacitance(self.diag))), right, 1 / self.diag
        )

    def _capacitance(self, diag: Array) -> Array:
        identity = jnp.eye(self.left.shape[1], dtype=diag.dtype)
        return identity + matmul(self.right.T, self.left / diag[:, None])


@final
class ThinWithInverse(AbstractMatrix):
    """A `Thin` whose maker knows its inverse better than Woodbury's identity would."""

    matrix: AbstractMatrix
    inverse: AbstractMatrix
    log_determinant: Array

    leaf_ranks = {"matrix": 2, "inverse": 2, "log_determinant": 0}
    _is_builtin = True

    def to_dense(self) -> Array:
        return self.matrix.to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def solve_columns(self, x: Array) -> Array:
        return self.inverse.matmul_columns(x)

    def logdet(self) -> Array:
        return self.log_determinant.real

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.matrix.entries(rows, columns)

    def transpose(self) -> AbstractMatrix:
        return ThinWithInverse(
            self.matrix.transpose(), self.inverse.transpose(), self.log_determinant
        )

    @property
    def _size(self) -> tuple[int, int]:
        return self.matrix._size

    def _inverted(self) -> AbstractMatrix:
        return ThinWithInverse(self.inverse, self.matrix, -self.log_determinant)
