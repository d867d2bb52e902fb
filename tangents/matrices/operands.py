"""Whatever stands for a matrix, in the form that operations take."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from jaxtyping import Array

from tangents.core.conversions import to_dense
from tangents.core.custom_vjp import constrained
from tangents.core.errors import TangentError
from tangents.core.kinds import Natural, Outer
from tangents.core.registry import is_embedded
from tangents.core.staging import compiled
from tangents.core.terms import Term, densify, is_kind
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.general import General
from tangents.matrices.inputs import as_array, as_field
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.sparse import Sparse, is_sparse_matrix
from tangents.matrices.thin import Thin

F = TypeVar("F", bound=Callable[..., Any])


def as_operand(x: Any, name: str) -> Any:
    """A registered value as it is, and anything else as a floating-point array of matrices."""
    x = x.value if isinstance(x, Natural) else x
    if is_embedded(x):
        return x
    return as_field(to_dense(x) if is_kind(x) else x, name, "m, n")


def as_square_operand(A: Any) -> Any:
    """`as_operand`, for an operation that pairs each row with the column in the same place."""
    require_one_order(both_axes("A", A))
    return as_operand(A, "A")


def as_matrix(operand: Any) -> AbstractMatrix:
    if isinstance(operand, AbstractMatrix):
        return operand
    if isinstance(operand, Outer):
        return Thin(operand.left, operand.right)
    operand = constrained(operand)
    return Sparse.of(operand) if is_sparse_matrix(operand) else General(densify(Term(operand)))


def as_result(matrix: AbstractMatrix) -> Any:
    """The inverse of `as_matrix`, as far as users should see it."""
    return matrix.matrix if isinstance(matrix, General) else matrix


def operation(function: F) -> F:
    """Compile a function of operands, and apply their constraints to its gradient."""

    @compiled
    @wraps(function)
    def run(*args: Any) -> Any:
        return function(*map(constrained, args))

    return run  # type: ignore[return-value]


def require_square(matrix: AbstractMatrix, name: str) -> AbstractMatrix:
    rows, columns = matrix._size
    if rows != columns:
        raise TangentError(f"{name} needs a square matrix, but got shape {matrix.shape}.")
    return matrix


def as_vectors(x: Any, name: str, size: int, against: str) -> Array:
    """`x` as an array of shape `(..., size)`."""
    x = as_array(x, name)
    if x.ndim == 0 or x.shape[-1] != size:
        raise TangentError(
            f"{name} must have shape (..., {size}) to match {against}, but has shape {x.shape}. "
            "Vectors lie along the last axis, and a size of 1 is not broadcast there."
        )
    return x


def require_conformable(name: str, left: tuple[int, ...], right: tuple[int, ...]) -> None:
    """Check the inner sizes of a product, where a shape of one axis is a vector's."""
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise TangentError(
            f"{name} needs shapes (..., m, n) and either (n,) or (..., n, k), but got {left} and "
            f"{right}. Give a batch of vectors as columns, `x[..., None]`."
        )
