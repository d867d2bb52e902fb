"""A dense triangular matrix."""

from dataclasses import replace
from typing import Any, NoReturn, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core.errors import TangentError
from tangents.core.kinds import Natural, ZeroTangent
from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import diagonal
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.kernels.units import reciprocal, sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.table import BY_DENSE_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field
from tangents.matrices.reading.operands import formed_sum


@final
class Triangular(AbstractDenseMatrix):
    """The lower or upper triangle of `matrix`, of shape `(..., n, n)`.

    With `unit_diagonal`, the diagonal is 1, whatever is stored there.

    Examples:
        >>> import tangents as tg
        >>> tg.solve(tg.Triangular([[2, 9], [1, 1]]), [2, 3]).tolist()
        [1.0, 2.0]
    """

    lower: bool = eqx.field(static=True)
    unit_diagonal: bool = eqx.field(static=True)

    def __init__(self, matrix: ArrayInput, lower: bool = True, unit_diagonal: bool = False):
        self.matrix = as_field(matrix, "Triangular's matrix", "n, n", square=True)
        self.lower, self.unit_diagonal = bool(lower), bool(unit_diagonal)

    def _stored_triangle(self) -> Array:
        skip = int(self.unit_diagonal)
        return jnp.tril(self.matrix, -skip) if self.lower else jnp.triu(self.matrix, skip)

    def to_dense(self) -> Array:
        if self.unit_diagonal:
            return self._stored_triangle() + jnp.eye(len(self.matrix), dtype=self.dtype)
        return self._stored_triangle()

    def solve_columns(self, x: Array) -> Array:
        return solve_triangular(self.to_dense(), x, lower=self.lower)

    def logdet(self) -> Array:
        return sum_of_logs(self.diagonal())

    def diagonal(self) -> Array:
        stored = diagonal(self.matrix)
        return jnp.ones_like(stored) if self.unit_diagonal else stored

    def inverse_diagonal(self) -> Array:
        return reciprocal(self.diagonal())

    def transpose(self) -> AbstractMatrix:
        return Triangular(self.matrix.mT, not self.lower, self.unit_diagonal)

    @property
    def matrix_traits(self) -> Traits:
        return replace(
            super().matrix_traits,
            triangle="lower" if self.lower else "upper",
            unit_diagonal=self.unit_diagonal,
            linear=not self.unit_diagonal,
        )

    def _packing(self) -> packing.Packing:
        side, gap = 1 if self.lower else -1, int(self.unit_diagonal)
        return packing.Packing(self.matrix_shape, lambda i, j: side * (i - j) >= gap)

    def to_free(self) -> Array:
        return self._packing().pack(self.matrix)

    def from_free(self, free: Array) -> "Triangular":
        return Triangular(self._packing().unpack(free), self.lower, self.unit_diagonal)

    def free_log_jacobian(self, free: Array) -> Array:
        return jnp.zeros((), free.dtype)

    def as_direction(self) -> AbstractMatrix:
        return Triangular(self._stored_triangle(), self.lower)

    @whole_batch()
    def covariance_form(self) -> NoReturn:
        refuse_factor(self)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        return AbstractMatrix.balanced_form(self)  # substitution is the same in any units

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        if self.unit_diagonal:
            return Triangular(self.to_dense(), self.lower).positive_multiple(factor, root)
        return super().positive_multiple(factor, root)

    @whole_batch()
    def logdet_cotangent(self) -> PyTree:
        # A⁻ᵀ lies in the other triangle, so only its diagonal reaches the fields.
        return ZeroTangent() if self.unit_diagonal else Natural(Diagonal(self.inverse_diagonal()))


def refuse_factor(matrix: AbstractMatrix) -> NoReturn:
    raise TangentError(
        f"A {type(matrix).__name__} is not Hermitian, so it cannot be read as positive definite. "
        "If it is the Cholesky factor L of the matrix you mean, pass Cholesky(L)."
    )


def fits_in_triangle(A: AbstractMatrix, lower: bool) -> bool:
    traits = A.matrix_traits
    return traits.diagonal or traits.triangle == ("lower" if lower else "upper")


@built_in("add", Triangular, AbstractMatrix, BY_DENSE_CLASS)
def _add_to_triangle(A: Triangular, B: AbstractMatrix) -> Any:
    if not fits_in_triangle(B, A.lower):
        return NotImplemented
    return Triangular(formed_sum(A, B), A.lower)


@built_in("matmul", AbstractMatrix, AbstractMatrix, BY_DENSE_CLASS)
def _multiply_triangles(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    if all(X.matrix_traits.stores_dense or X.matrix_traits.diagonal for X in (A, B)):
        for lower in (True, False):
            if fits_in_triangle(A, lower) and fits_in_triangle(B, lower):
                return Triangular(A.matmul_columns(B.to_dense()), lower)
    return NotImplemented


register(Triangular, mask=lambda g: Triangular(g._stored_triangle(), g.lower, g.unit_diagonal))
