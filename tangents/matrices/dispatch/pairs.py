"""Each operation on two matrices: it checks their sizes, asks the table, and checks the answer."""

from typing import Any

from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.matrices.dispatch import table
from tangents.matrices.reading.operands import as_matrix, as_operand, formed


def _answer(
    rules: table.Rules, A: Any, B: Any, shape: tuple[int, int], structured: bool = False
) -> Any:
    result = rules(A, B, structured=structured)
    if result is None:
        return None
    result = as_matrix(as_operand(result, f"The result of a rule for {rules.name}"))
    if result.matrix_shape != shape:
        raise TangentError(
            f"The rule for {rules.name} of a {type(A).__name__} and a {type(B).__name__} must give "
            f"a matrix of shape {shape}, but gave {result.matrix_shape}."
        )
    return result


def sum_of(A: Any, B: Any) -> Any:
    if A.matrix_shape != B.matrix_shape:
        raise TangentError(
            f"Only matrices of one size can be added, but got {A.shape} and {B.shape}."
        )
    batch_shape([A, B])
    return _answer(table.ADD, A, B, A.matrix_shape)


def congruent(A: Any, B: Any) -> Any:
    """B A Bᴴ."""
    return _answer(table.CONGRUENCE, A, B, (B.matrix_shape[0],) * 2)


def structured_sum(A: Any, B: Any) -> Any:
    """A + B, or `None` if no rule knows it a structure, or if either is itself `None`."""
    return None if A is None or B is None else _answer(table.ADD, A, B, A.matrix_shape, True)


def structured_congruence(A: Any, B: Any) -> Any:
    """B A Bᴴ, or `None` if no rule knows it a structure."""
    return _answer(table.CONGRUENCE, A, B, (B.matrix_shape[0],) * 2, True)


def structured_product(A: Any, B: Any) -> Any:
    """A B, or `None` if no rule knows it a structure."""
    return _answer(table.MATMUL, A, B, (A.matrix_shape[0], B.matrix_shape[1]))


def structured_solve(A: Any, B: Any) -> Any:
    """A⁻¹ B, or `None` if no rule knows it a structure."""
    return _answer(table.SOLVE, A, B, B.matrix_shape)


def dense_operand(A: Any, B: Any) -> Array:
    """`B` as columns for `A` to act on, if it and the result are within the limit."""
    if not (A.matrix_traits.stores_dense or B.matrix_traits.stores_dense):
        require_formable((A.matrix_shape[0], B.matrix_shape[1]), A, B)
        require_formable(B.matrix_shape, A, B)
    return formed(B)[0]


def product_of(A: Any, B: Any) -> Any:
    product = structured_product(A, B)
    return as_matrix(A.matmul_columns(dense_operand(A, B))) if product is None else product


def trace_of_product(A: Any, B: Any) -> Array:
    """tr(A B), for each member of the batch."""
    return vectorize(lambda A, B: table.TRACE_PRODUCT(A, B).run(), MATRIX, MATRIX)(A, B)
