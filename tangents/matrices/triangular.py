"""A dense triangular matrix."""

from typing import Any, NoReturn, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.kinds import Natural, ZeroTangent
from tangents.core.registry import register
from tangents.kernels.arrays import diagonal
from tangents.kernels.triangular import solve_triangular
from tangents.kernels.units import reciprocal, sum_of_logs
from tangents.matrices.base import AbstractMatrix, Balanced
from tangents.matrices.diagonal import Diagonal
from tangents.matrices.inputs import as_field
from tangents.matrices.linear import AbstractDenseMatrix


@final
class Triangular(AbstractDenseMatrix):
    """The lower or upper triangle of `matrix`, of shape `(..., n, n)`.

    With `unit_diagonal`, the diagonal is 1, whatever is stored there.
    """

    lower: bool = eqx.field(static=True)
    unit_diagonal: bool = eqx.field(static=True)

    def __init__(self, matrix: Any, lower: bool = True, unit_diagonal: bool = False):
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
    def _is_linear(self) -> bool:
        return not self.unit_diagonal

    def _as_direction(self) -> AbstractMatrix:
        return Triangular(self._stored_triangle(), self.lower)

    def _definite(self) -> NoReturn:
        refuse_factor(self)

    def _balanced(self) -> Balanced:
        return AbstractMatrix._balanced(self)  # substitution is the same in any units

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        if self.unit_diagonal:
            return Triangular(self.to_dense(), self.lower)._scaled(factor, root)
        return super()._scaled(factor, root)

    def _logdet_gradient(self) -> Any:
        # A⁻ᵀ lies in the other triangle, so only its diagonal reaches the fields.
        return ZeroTangent() if self.unit_diagonal else Natural(Diagonal(self.inverse_diagonal()))


def refuse_factor(matrix: AbstractMatrix) -> NoReturn:
    raise TangentError(
        f"A {type(matrix).__name__} is not Hermitian, so it cannot be read as positive definite. "
        "If it is the Cholesky factor L of the matrix you mean, pass Cholesky(L)."
    )


register(Triangular, mask=lambda g: Triangular(g._stored_triangle(), g.lower, g.unit_diagonal))
