"""Our matrices as Lineax operators, and back."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents._extras import require
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import compiled, eagerly_if_known
from tangents.core.trees import is_traced
from tangents.kernels.arrays import cast, promote
from tangents.matrices.abstract.base import MatrixLike, MatrixOrArray
from tangents.matrices.abstract.linear import is_symmetric
from tangents.matrices.abstract.operators import unchecked_add
from tangents.matrices.dense.pdmat import hermitian_result
from tangents.matrices.dispatch.algebra import add
from tangents.matrices.low_rank.signed import SignedLowRank
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result
from tangents.rules.linalg import diag, solve

require("lineax", extra="lineax")

import lineax as lx

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal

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

    It sees through tags, multiples and products of operators, and takes pytrees as vectors.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx, tangents as tg
        >>> from tangents.interop.lineax import StructuredSolver, to_lineax
        >>> operator = to_lineax(tg.Diagonal([2, 4]))
        >>> lx.linear_solve(operator, jnp.ones(2), StructuredSolver()).value.tolist()
        [0.5, 0.25]
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> "_Product":
        if operator.in_size() != operator.out_size():
            raise TangentError(
                f"StructuredSolver needs a square operator, but this one is {operator.out_size()} "
                f"× {operator.in_size()}. For least squares, use `lineax.QR` or `lineax.LSMR`."
            )
        sides = (
            tuple(jax.tree.flatten(x)) for x in (operator.in_structure(), operator.out_structure())
        )
        return _Product(_factors(operator), *((tuple(leaves), tree) for leaves, tree in sides))

    def compute(self, state: "_Product", vector: PyTree, options: dict[str, Any]) -> Any:
        x: Any = jnp.concatenate(promote(*map(jnp.ravel, jax.tree.leaves(vector))))
        for factor in state.factors:
            x = solve(factor, x)
        shapes, structure = state.inputs
        pieces = jax.lax.split(x, [shape.size for shape in shapes])
        leaves = (cast(y.reshape(s.shape), s.dtype) for y, s in zip(pieces, shapes, strict=True))
        return structure.unflatten(leaves), lx.RESULTS.successful, {}

    def transpose(self, state: "_Product", options: dict[str, Any]) -> Any:
        factors = [factor.transpose() for factor in reversed(state.factors)]
        return _Product(factors, state.outputs, state.inputs), options

    def conj(self, state: "_Product", options: dict[str, Any]) -> Any:
        factors = [factor.conjugate_form() for factor in state.factors]
        return _Product(factors, state.inputs, state.outputs), options

    def assume_full_rank(self) -> bool:
        return True


class _Product(eqx.Module):
    """An operator as a product of square matrices, with the shapes and trees of its vectors."""

    factors: list[AbstractMatrix]
    inputs: Any = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)


def _holds_structure(operator: lx.AbstractLinearOperator) -> bool:
    def is_ours(x: Any) -> bool:
        return isinstance(x, StructuredOperator)

    return any(map(is_ours, jax.tree.leaves(operator, is_leaf=is_ours)))


def _factors(operator: lx.AbstractLinearOperator) -> list[AbstractMatrix]:
    """Matrices whose product is the operator. A multiple stays apart, as it may be negative."""
    n = operator.in_size()
    if isinstance(operator, lx.TaggedLinearOperator) and _holds_structure(operator):
        return _factors(operator.operator)
    if isinstance(operator, lx.ComposedLinearOperator) and operator.operator1.in_size() == n:
        return _factors(operator.operator1) + _factors(operator.operator2)
    if isinstance(operator, lx.MulLinearOperator | lx.DivLinearOperator):
        scalar = (
            operator.scalar if isinstance(operator, lx.MulLinearOperator) else 1 / operator.scalar
        )
        return [ScaledIdentity(scalar, n), *_factors(operator.operator)]
    if isinstance(operator, lx.NegLinearOperator):
        return [ScaledIdentity(-1, n), *_factors(operator.operator)]
    return [as_matrix(from_lineax(operator))]


def _without_claims(A: Any) -> Any:
    """The same matrix, with each dense or low-rank part in a class that need not be definite."""

    def plain(x: Any) -> Any:
        if isinstance(x, LowRankPlusDiagonal):
            return SignedLowRank(x.factor, x.diag)
        return hermitian_result(x.matrix, definite=False) if isinstance(x, PDMat) else x

    return jax.tree.map(plain, A, is_leaf=lambda x: isinstance(x, PDMat | LowRankPlusDiagonal))


def _sum_of_any_sign(A: Any, B: Any) -> Any:
    """`add` takes a diagonal term to be positive, but Lineax promises that only by its tags."""
    terms = [
        LowRankPlusDiagonal(x.factor, x.diag) if isinstance(x, SignedLowRank) else x for x in (A, B)
    ]
    total = unchecked_add(*(_without_claims(x) if isinstance(x, PDMat) else x for x in terms))
    with eagerly_if_known(total):
        is_known_valid = not is_traced(total) and not _claims_too_much(as_matrix(total))
        if not is_known_valid and _claims_too_much(as_matrix(total := _without_claims(total))):
            return hermitian_result(total.checked_dense(), definite=False)
    return total


def _claims_too_much(A: AbstractMatrix) -> bool:
    """Whether a concrete matrix has a semidefinite class and other values, as `-PDMat(a)` has."""
    return not is_traced(A) and _is_semidefinite(A) and not _has_no_negative_direction(A)


_has_no_negative_direction = compiled(lambda A: A.semidefiniteness())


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
    with eagerly_if_known(matrix):
        if _claims_too_much(matrix) and _claims_too_much(matrix := _without_claims(matrix)):
            raise NotPositiveDefiniteError(
                f"This {type(matrix).__name__} is not positive semidefinite, though its class says "
                "so, and Lineax would trust that. Pass Symmetric(to_dense(A))."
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
        terms = from_lineax(operator.operator1), from_lineax(operator.operator2)
        return add(*terms) if lx.is_positive_semidefinite(operator) else _sum_of_any_sign(*terms)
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


def _is_semidefinite(A: AbstractMatrix) -> bool:
    return A.matrix_traits.definite or (A.matrix_traits.may_be_singular and not A.stored_parts)


def _tridiagonal(A: AbstractMatrix) -> tuple[Array, Array, Array]:
    return diag(A), A.lower_bands(1)[1, :-1], A.transpose().lower_bands(1)[1, :-1]


_ANSWERS: dict[Any, Any] = {
    lx.linearise: StructuredOperator,
    lx.materialise: StructuredOperator,
    lx.conj: lambda A: StructuredOperator(A.conjugate_form()),
    lx.diagonal: diag,
    lx.tridiagonal: _tridiagonal,
    lx.is_symmetric: is_symmetric,
    lx.is_diagonal: lambda A: A.matrix_traits.diagonal,
    lx.is_tridiagonal: lambda A: A.matrix_traits.half_bandwidth in (0, 1),
    lx.has_unit_diagonal: lambda A: A.matrix_traits.unit_diagonal,
    lx.is_lower_triangular: lambda A: A.matrix_traits.triangle == "lower",
    lx.is_upper_triangular: lambda A: A.matrix_traits.triangle == "upper",
    lx.is_positive_semidefinite: _is_semidefinite,
    lx.is_negative_semidefinite: lambda A: False,
}
for _question, _answer in _ANSWERS.items():
    _question.register(StructuredOperator, lambda operator, answer=_answer: answer(operator.matrix))
