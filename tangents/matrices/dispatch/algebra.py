"""The public operations that give a matrix, each in the tightest class that holds the result."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.kernels.arrays import nan_unless
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, MatrixOrArray
from tangents.matrices.abstract.operators import matrix_product, unchecked_add
from tangents.matrices.covariance.refusals import refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.covariance.validation import nan_unless_symmetric
from tangents.matrices.dispatch.guards import require_holdable, require_invertible_map
from tangents.matrices.dispatch.pairs import congruent, structured_sum, sum_of, trace_of_product
from tangents.matrices.inverse import Inverse, inverted
from tangents.matrices.reading.inputs import ArrayInput, as_field, common_dtype, with_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_operand,
    as_result,
    in_one_precision,
    operation,
    require_conformable,
    require_square,
)
from tangents.matrices.sums.matrix import Sum
from tangents.matrices.sums.structure import as_one_matrix

_ASYMMETRIC_FACTOR = Fault(
    "With dense=False, this sum is read as a covariance, but a factor of it is not symmetric. "
    "For a general matrix, use Sum(A, B)."
)


@operation
def _add_without_forming(A: Any, B: Any) -> Any:
    A, B = in_one_precision(A, B)
    total = Sum(as_result(A), as_result(B))
    if A.matrix_traits.stores_dense or B.matrix_traits.stores_dense:
        return as_result(sum_of(A, B))
    if (found := structured_sum(A, B)) is not None:
        return found
    # A rule for noise reads its operands as symmetric, so any that is not must show it.
    return as_one_matrix(*map(nan_unless_symmetric, (A, B))) or total


def add(A: MatrixLike, B: MatrixLike, *, dense: bool = True) -> MatrixOrArray:
    """A + B, for any two matrices, in the tightest class that holds the result.

    Diagonal and banded terms are taken to keep a positive definite matrix so: a `PDMat` plus a
    `Diagonal` is a `PDMat`. They may be negative, as long as that class can hold the sum.

    With `dense=False`, two structured matrices never give a dense one. The result is then the best
    structure for a sum of covariances, such as a `SumOfKroneckers`, and otherwise a `Sum`.

    Raises:
        NotPositiveDefiniteError: If a negative term breaks that. Traced, such a sum has NaN for
            its solves and its determinant.

    Examples:
        >>> import tangents as tg
        >>> tg.add(tg.Diagonal([1, 2]), tg.ScaledIdentity(10, 2)).diag.tolist()
        [11.0, 12.0]
    """
    for axis, name in enumerate(("rows", "columns")):
        require_one_order({f"A's {name}": (A, -axis), f"B's {name}": (B, -axis)})
    A, B = as_operand(A, "A"), as_operand(B, "B")
    found = (unchecked_add if dense else _add_without_forming)(A, B)
    if not dense:
        refuse_nan(found, (A, B), _ASYMMETRIC_FACTOR)
    return require_holdable(found, {"A": A, "B": B})


def matmul(A: MatrixLike, B: MatrixLike) -> MatrixOrArray:
    """`A @ B`, at full precision on every platform, and with structure where the product has it.

    Unlike `@`, this takes a pair of which neither is a matrix type, such as a `BCOO` and a list.
    As in NumPy, an array with one axis is a vector, and further leading axes are a batch.

    Examples:
        >>> import tangents as tg
        >>> tg.matmul([1, 1], tg.Diagonal([2, 3])).tolist()
        [2.0, 3.0]
    """
    require_one_order({"A's columns": (A, -1), "B's rows": (B, 0)})
    return matrix_product(A, B)


@operation
def _trace_product(A: Any, B: Any) -> Array:
    A, B = in_one_precision(A, B)
    if A.matrix_shape != B.matrix_shape[::-1]:
        raise TangentError(
            f"trace_product needs shapes (..., m, n) and (..., n, m), but got {A.shape} and "
            f"{B.shape}."
        )
    return trace_of_product(A, B)


def trace_product(A: MatrixLike, B: MatrixLike) -> Array:
    """tr(A B), of shape `(...)`, without forming the product, or either matrix if it is structured.

    Examples:
        >>> import tangents as tg
        >>> float(tg.trace_product(tg.Diagonal([1, 2]), [[3, 9], [9, 4]]))
        11.0
    """
    require_one_order({"A's columns": (A, -1), "B's rows": (B, 0)})
    require_one_order({"A's rows": (A, 0), "B's columns": (B, -1)})
    return _trace_product(as_operand(A, "A"), as_operand(B, "B"))


@operation
def _scale(A: Any, s: Array) -> Any:
    A, s = with_precision((A, s), common_dtype((A, s)))
    s = nan_unless(s >= 0, s)
    return as_result(as_matrix(A).positive_multiple(s, jnp.sqrt(s)))


def scale(A: MatrixLike, s: ArrayInput) -> MatrixOrArray:
    """s A, for `s` ≥ 0: a scalar, or one for each member of a batch.

    A type keeps its class if it has a `positive_multiple`, as the built-in ones do. Others give a
    `PDMat` or an array.

    Examples:
        >>> import tangents as tg
        >>> tg.scale(tg.Cholesky([[1, 0], [2, 3]]), 4).factor.tolist()
        [[2.0, 0.0], [4.0, 6.0]]
    """
    s = as_field(s, "s", "")
    if jnp.iscomplexobj(s) or (not is_traced(s) and np.any(np.asarray(s) < 0)):
        raise TangentError(
            "scale needs a positive s, or zero, so that a covariance stays one. For any other "
            "multiple use `s * A` on a linearly stored type, or `s * Natural(A)`."
        )
    return _scale(as_operand(A, "A"), s)


@operation
def unchecked_congruence(A: Any, B: Any) -> Any:
    A, B = in_one_precision(A, B)
    require_conformable("congruence's B @ A", B.shape, require_square(A, "congruence").shape)
    return as_result(congruent(A, B))


def congruence(A: MatrixLike, B: MatrixLike) -> MatrixOrArray:
    """B A Bᴴ, in the tightest class that holds the result if `B` has full rank.

    A diagonal or banded `A` is taken to be positive, and judged by the result, as in `add`.

    Examples:
        >>> import tangents as tg
        >>> tg.congruence(tg.Diagonal([1, 2]), [[1, 1]]).matrix.tolist()
        [[3.0]]
    """
    require_one_order(both_axes("A", A) | {"B's columns": (B, -1)})
    A, B = as_operand(A, "A"), as_operand(B, "B")
    result = unchecked_congruence(A, B)
    require_invertible_map(A, B, result)
    return require_holdable(result, {"A": A})


def inv(A: MatrixLike) -> MatrixOrArray:
    """The inverse: an `Inverse`, unless the type has an `inverse_form`, as the diagonal ones do.

    The inverse of an `Inverse` is its operand. Other composites give an `Inverse`.

    Examples:
        >>> import tangents as tg
        >>> tg.inv(tg.Diagonal([2, 4])).diag.tolist()
        [0.5, 0.25]
    """
    A = as_operand(A, "A")
    if isinstance(A, Inverse):
        return A.operand
    if isinstance(A, AbstractMatrix) and not A.stored_parts:
        return as_result(inverted(with_constraints(A)))
    return Inverse(A)
