"""A low-rank matrix plus a diagonal one.

With D the diagonal, W = D^(-1/2) U and M Mᴴ = I + Wᴴ W, everything costs O(n k²).
"""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import pad
from tangents.core.errors import TangentError
from tangents.kernels.arrays import (
    adjoint,
    at_least,
    cast,
    diagonal,
    matmul,
    squared_magnitude,
    times,
)
from tangents.kernels.triangular import cholesky, invert_triangular, solve_cholesky
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix, per_matrix
from tangents.matrices.inputs import as_field, common_dtype, with_precision
from tangents.matrices.thin import Thin


@final
class LowRankPlusDiagonal(AbstractPDMatrix):
    """U Uᴴ + diag, for a `factor` U of shape `(..., n, k)` and a positive `diag`, `(..., n)`.

    The root for whitening and sampling is D^(1/2) (I + W (I + M)⁻¹ Wᴴ), where D is the
    diagonal, W = D^(-1/2) U, and M is the Cholesky factor of I + Wᴴ W.
    """

    factor: Array
    diag: Array

    leaf_ranks = {"factor": 2, "diag": 1}
    _is_builtin = True

    def __init__(self, factor: Any, diag: Any):
        factor = as_field(factor, "LowRankPlusDiagonal's factor", "n, k")
        diag = as_field(diag, "LowRankPlusDiagonal's diag", "n")
        if factor.shape[-2] != diag.shape[-1]:
            raise TangentError(
                f"LowRankPlusDiagonal needs a factor (..., n, k) and a diag (..., n), but got "
                f"{factor.shape} and {diag.shape}. If the factor is (k, n), transpose it."
            )
        fields = with_precision([factor, diag], common_dtype([factor, diag]))
        self.factor, self.diag = pad(fields, [2, 1])

    @per_matrix()
    def _thin(self) -> Thin:
        return Thin(self.factor, self.factor.conj(), cast(self.diag.real, self.dtype))

    def _whitened(self) -> tuple[Array, Array, Array]:
        """D^(1/2) as a column, W and M."""
        deviation = cast(jnp.sqrt(self.diag.real), self.dtype)[:, None]
        w = self.factor / deviation
        return deviation, w, cholesky(jnp.eye(w.shape[1], dtype=w.dtype) + matmul(adjoint(w), w))

    def _regress(self, x: Array) -> tuple[Array, Array, Array]:
        """D^(1/2), and the residual and coefficients of ridge regression of D^(-1/2) x on W."""
        deviation, w, m = self._whitened()
        target = x / deviation
        coefficients = solve_cholesky(m, matmul(adjoint(w), target))
        return deviation, target - matmul(w, coefficients), coefficients

    def to_dense(self) -> Array:
        return self._thin().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._thin().matmul_columns(x)

    def solve_columns(self, x: Array) -> Array:
        deviation, residual, _ = self._regress(x)
        return residual / deviation

    def quad_columns(self, x: Array) -> Array:
        along = squared_magnitude(matmul(adjoint(self.factor), x))
        return jnp.sum(along, 0) + jnp.sum(self.diag.real[:, None] * squared_magnitude(x), 0)

    def invquad_columns(self, x: Array) -> Array:
        # Woodbury's difference cancels when U dwarfs D. This sum of squares is the same number.
        _, residual, coefficients = self._regress(x)
        return jnp.sum(squared_magnitude(residual), 0) + jnp.sum(squared_magnitude(coefficients), 0)

    def logdet(self) -> Array:
        _, _, m = self._whitened()
        return jnp.sum(jnp.log(self.diag.real)) + 2 * jnp.sum(jnp.log(diagonal(m).real))

    def diagonal(self) -> Array:
        return self._thin().diagonal()

    def inverse_diagonal(self) -> Array:
        # The difference can round below zero, but no entry of A⁻¹ is below the reciprocal of A's.
        floor = 1 / self.diagonal().real
        return cast(at_least(floor, self._inverted().diagonal().real), self.dtype)

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._thin().entries(rows, columns)

    def root(self) -> AbstractMatrix:
        deviation, w, m = self._whitened()
        middle = invert_triangular(m + jnp.eye(len(m), dtype=m.dtype))
        return Thin(matmul(self.factor, middle), w.conj(), deviation[:, 0])

    @property
    def _size(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    @per_matrix()
    def _inverted(self) -> AbstractMatrix:
        deviation, w, m = self._whitened()
        half = matmul(w, adjoint(invert_triangular(m))) / deviation
        return Thin(-half, half.conj(), 1 / deviation[:, 0] ** 2)

    def _scaled(self, factor: Array) -> AbstractMatrix:
        root = jnp.sqrt(factor)[..., None, None]
        return LowRankPlusDiagonal(times(root, self.factor), times(factor[..., None], self.diag))
