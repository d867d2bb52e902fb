"""Our matrices as Lineax operators, and back."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents._extras import require
from tangents.core.errors import TangentError
from tangents.matrices import (
    AbstractMatrix,
    Diagonal,
    PDMat,
    ScaledIdentity,
    Symmetric,
    SymmetricBanded,
    Triangular,
)
from tangents.matrices.algebra import add
from tangents.matrices.base import MatrixLike, MatrixOrArray
from tangents.matrices.linear import is_real
from tangents.matrices.operands import as_matrix, as_operand, as_result
from tangents.rules.linalg import diag, solve

require("lineax", extra="lineax")

import lineax as lx

__all__ = ["StructuredSolver", "from_lineax", "to_lineax"]


class StructuredOperator(lx.AbstractLinearOperator):
    matrix: AbstractMatrix

    def mv(self, vector: Array) -> Array:
        return self.matrix @ vector

    def as_matrix(self) -> Array:
        return self.matrix.checked_dense()

    def transpose(self) -> "StructuredOperator":
        return StructuredOperator(self.matrix.transpose())

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.matrix_shape[1:], self.matrix.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.matrix_shape[:1], self.matrix.dtype)


class StructuredSolver(lx.AbstractLinearSolver):
    """A Lineax solver that calls `tangents.solve`. Lineax's own direct solvers form the matrix.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx, tangents as tg
        >>> from tangents.interop.lineax import StructuredSolver, to_lineax
        >>> operator = to_lineax(tg.Diagonal([2, 4]))
        >>> lx.linear_solve(operator, jnp.ones(2), StructuredSolver()).value.tolist()
        [0.5, 0.25]
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> AbstractMatrix:
        return as_matrix(from_lineax(operator))

    def compute(self, state: AbstractMatrix, vector: Array, options: dict[str, Any]) -> Any:
        return solve(state, vector), lx.RESULTS.successful, {}

    def transpose(self, state: AbstractMatrix, options: dict[str, Any]) -> Any:
        return state.transpose(), options

    def conj(self, state: AbstractMatrix, options: dict[str, Any]) -> Any:
        return state.conjugate_form(), options

    def assume_full_rank(self) -> bool:
        return True


def to_lineax(A: MatrixLike) -> lx.AbstractLinearOperator:
    """One matrix as a Lineax operator, whose products and tags come from its type.

    Examples:
        >>> import lineax as lx, tangents as tg
        >>> from tangents.interop.lineax import to_lineax
        >>> lx.is_diagonal(to_lineax(tg.Diagonal([1, 2])))
        True
    """
    matrix = as_matrix(as_operand(A, "A"))
    if len(matrix.shape) != 2:
        raise TangentError(
            f"A Lineax operator is one matrix, but this has shape {matrix.shape}. Use `jax.vmap`."
        )
    return StructuredOperator(matrix)


def from_lineax(operator: lx.AbstractLinearOperator) -> MatrixOrArray:
    """The matrix type that a Lineax operator's class and tags imply, or else its dense array.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx
        >>> from tangents.interop.lineax import from_lineax
        >>> from_lineax(lx.DiagonalLinearOperator(jnp.array([1.0, 2.0]))).diag.tolist()
        [1.0, 2.0]
    """
    if isinstance(operator, StructuredOperator):
        return as_result(operator.matrix)
    n, dtype = operator.in_size(), jax.tree.leaves(operator.in_structure())[0].dtype
    if n != operator.out_size():
        return operator.as_matrix()
    if isinstance(operator, lx.IdentityLinearOperator):
        return ScaledIdentity(jnp.ones((), dtype), n)
    if isinstance(operator, lx.AddLinearOperator):
        return add(from_lineax(operator.operator1), from_lineax(operator.operator2))
    if lx.is_diagonal(operator):
        return Diagonal(lx.diagonal(operator))
    if lx.is_tridiagonal(operator) and lx.is_symmetric(operator):
        middle, below, above = lx.tridiagonal(operator)
        return SymmetricBanded(jnp.stack([middle, jnp.pad((below + above) / 2, (0, 1))]))
    dense = operator.as_matrix()
    if lx.is_lower_triangular(operator) or lx.is_upper_triangular(operator):
        return Triangular(dense, lx.is_lower_triangular(operator), lx.has_unit_diagonal(operator))
    if lx.is_positive_semidefinite(operator):
        return PDMat(dense)
    return Symmetric(dense) if lx.is_symmetric(operator) else dense


def _is_symmetric(A: AbstractMatrix) -> bool:
    return A.matrix_traits.symmetric or (is_real(A) and A.matrix_traits.hermitian)


def _tridiagonal(A: AbstractMatrix) -> tuple[Array, Array, Array]:
    return diag(A), A.lower_bands(1)[1, :-1], A.transpose().lower_bands(1)[1, :-1]


_ANSWERS: dict[Any, Any] = {
    lx.linearise: StructuredOperator,
    lx.materialise: StructuredOperator,
    lx.conj: lambda A: StructuredOperator(A.conjugate_form()),
    lx.diagonal: diag,
    lx.tridiagonal: _tridiagonal,
    lx.is_symmetric: _is_symmetric,
    lx.is_diagonal: lambda A: A.matrix_traits.diagonal,
    lx.is_tridiagonal: lambda A: A.matrix_traits.half_bandwidth == 1,
    lx.has_unit_diagonal: lambda A: A.matrix_traits.unit_diagonal,
    lx.is_lower_triangular: lambda A: A.matrix_traits.triangle == "lower",
    lx.is_upper_triangular: lambda A: A.matrix_traits.triangle == "upper",
    lx.is_positive_semidefinite: lambda A: A.matrix_traits.definite,
    lx.is_negative_semidefinite: lambda A: False,
}
for _question, _answer in _ANSWERS.items():
    _question.register(StructuredOperator, lambda operator, answer=_answer: answer(operator.matrix))
