"""Whatever stands for a matrix, in the form that operations take."""

from collections.abc import Callable
from functools import singledispatch, wraps
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core.conversions import to_dense
from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import TangentError, require_formable
from tangents.core.kinds import Natural
from tangents.core.registry import adopted, is_embedded
from tangents.core.staging import compiled
from tangents.core.terms import is_kind
from tangents.kernels.arrays import plus
from tangents.matrices.reading.inputs import as_array, as_field, in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order

F = TypeVar("F", bound=Callable[..., Any])


def as_operand(x: Any, name: str) -> Any:
    """A registered value as it is, and anything else as a floating-point array of matrices."""
    x = adopted(x.value if isinstance(x, Natural) else x)
    if is_embedded(x):
        return x
    return as_field(to_dense(x) if is_kind(x) else x, name, "m, n")


def as_square_operand(A: Any) -> Any:
    """`as_operand`, for an operation that pairs each row with the column in the same place."""
    require_one_order(both_axes("A", A))
    return as_operand(A, "A")


def as_array_or_operand(x: Any, name: str) -> Any:
    x = adopted(x)
    return as_operand(x, name) if is_embedded(x) or is_kind(x) else as_array(x, name)


@singledispatch
def as_matrix(operand: PyTree) -> PyTree:
    """An array or any registered value as an `AbstractMatrix`, so that it answers the protocol.

    The file of each such adapter registers it here. An array's adapter is the dense twin, to which
    the defaults of `AbstractMatrix` hand their work.

    Examples:
        >>> import jax.numpy as jnp
        >>> from tangents.protocol import as_matrix
        >>> as_matrix(jnp.ones((2, 3))).matrix_shape
        (2, 3)
    """
    raise NotImplementedError(f"No adapter is registered for {type(operand).__name__}.")


@singledispatch
def as_result(matrix: PyTree) -> PyTree:
    """A matrix as users should receive it: the adapter of an array becomes the array again.

    Examples:
        >>> import jax.numpy as jnp
        >>> from tangents.protocol import as_matrix, as_result
        >>> as_result(as_matrix(jnp.ones((1, 2))).transpose()).tolist()
        [[1.0], [1.0]]
    """
    return matrix


def in_one_precision(*operands: Any) -> list[Any]:
    return list(map(as_matrix, in_common_precision(*operands)))


def formed(*operands: Any, **remedy: str) -> list[Array]:
    """The matrices as arrays, if they are within the limit. A refusal names them all."""
    for A in operands:
        if not A.matrix_traits.stores_dense:
            require_formable(A.matrix_shape, *operands, **remedy)
    return [A.to_dense() for A in operands]


def formed_sum(A: Any, B: Any) -> Array:
    return plus(*formed(A, B, remedy="Use `add` with dense=False, which keeps the terms apart"))


def shape_of(x: Any) -> tuple[int, ...]:
    return as_matrix(x).shape if is_embedded(x) else x.shape


def operation(function: F) -> F:
    """Compile a function of operands, and apply their constraints to its gradient."""

    @compiled
    @wraps(function)
    def run(*args: Any) -> Any:
        return function(*map(with_constraints, args))

    return run  # type: ignore[return-value]


def require_square(matrix: Any, name: str) -> Any:
    rows, columns = matrix.matrix_shape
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


def as_real_vectors(x: Any, name: str, size: int, against: str) -> Array:
    x = as_vectors(x, name, size, against)
    if jnp.iscomplexobj(x):
        raise TangentError(f"{name} is complex, but MvNormal is real. Pass `{name}.real`.")
    return x


def require_conformable(name: str, left: tuple[int, ...], right: tuple[int, ...]) -> None:
    """Check the inner sizes of a product, where a shape of one axis is a vector's."""
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise TangentError(
            f"{name} needs shapes (..., m, n) and either (n,) or (..., n, k), but got {left} and "
            f"{right}. Give a batch of vectors as columns, `x[..., None]`."
        )
