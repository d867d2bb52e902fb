"""Determinants, solves, traces, quadratic forms and roots.

Each rule is written for one matrix of any type, and returns whichever kind of cotangent is
cheapest. The public function checks its input and maps the rule over the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.custom_vjp import custom_vjp, rule
from tangents.core.kinds import Natural, Outer
from tangents.core.registry import is_embedded
from tangents.core.structural import Structural
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, MatrixOrArray
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.covariance.refusals import refuse_own_faults, refuse_unsolved
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.guards import require_solvable
from tangents.matrices.dispatch.pairs import dense_operand, structured_solve
from tangents.matrices.forms import invquad_rule, quad_rule
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.inputs import ArrayInput, as_array, in_common_dtype
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_array_or_operand,
    as_matrix,
    as_operand,
    as_result,
    as_square_operand,
    as_vectors,
    in_one_precision,
    operation,
    require_conformable,
    require_square,
    shape_of,
)


@rule
def trace_rule(A: AbstractMatrix) -> Array:
    return A.trace()


trace_rule.defvjp(
    lambda A: (trace_rule(A), A.matrix_shape[0]),
    lambda n, ct: (ct * Natural(ScaledIdentity(jnp.ones((), ct.real.dtype), n)),),
)


@rule
def solve_rule(A: AbstractMatrix, b: Array) -> Array:
    return A.solve_columns(b)


def _solve_forward(A: AbstractMatrix, b: Array) -> tuple[Array, Any]:
    x = solve_rule(A, b)
    return x, (A, b, x)


def _solve_pullback(residuals: Any, ct: Array) -> tuple[Any, Array]:
    """dx = A⁻¹ (db − dA x)."""
    A, b, x = residuals
    transposed = A.transpose()
    # A user's solver may iterate. Declared as a linear solve, any solver can be transposed.
    # Under `shard_map`, JAX mistakes the types of the solver's constants, unless `jit` holds them.
    back = lax.custom_linear_solve(
        transposed.matmul_columns,
        ct,
        solve=lambda _, b: jax.jit(lambda b: transposed.solve_columns(b))(b),
        transpose_solve=lambda _, b: jax.jit(lambda b: A.solve_columns(b))(b),
    )
    if isinstance(A, Inverse):  # x is then a product, and need not pass through the inverse twice
        return Structural(operand=Outer.from_factors(ct, b)), back
    return Outer.from_factors(-back, x), back


solve_rule.defvjp(_solve_forward, _solve_pullback)


@rule
def cholesky_rule(A: PDMat) -> Any:
    return A.cholesky()


cholesky_rule.defvjp(
    lambda A: (cholesky_rule(A), None), lambda _, ct: (Structural(chol=ct.matrix),)
)


def _square(A: Any, name: str) -> AbstractMatrix:
    return require_square(as_matrix(A), name)


def _matrix_and_vectors(A: Any, x: Any) -> tuple[Any, Array]:
    require_one_order(both_axes("A", A) | {"x": (x, -1)})
    return as_operand(A, "A"), as_array(x, "x")


def _solved(solver: Callable[[Any, Any], Any], A: Any, b: Any) -> Any:
    found = solver(A, b)
    refuse_unsolved(found, (A, b))
    return require_solvable(found, A)


@operation
def _logdet(A: Any) -> Array:
    return vectorize(balanced_logdet, MATRIX)(*in_common_dtype(_square(A, "logdet")))


def logdet(A: MatrixLike) -> Array:
    """log |det A|, of shape `(...)`. It is NaN for a positive definite type that is not so.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.logdet([[2, 1], [1, 2]])), 4)  # log 3
        1.0986
    """
    A = as_operand(A, "A")
    found = _logdet(A)
    if iterative_parts(A):
        refuse_own_faults(found, A)
    return require_solvable(found, A)


@operation
def _trace(A: Any) -> Array:
    return vectorize(trace_rule, MATRIX)(*in_common_dtype(_square(A, "trace")))


def trace(A: MatrixLike) -> Array:
    """The sum of the diagonal, of shape `(...)`.

    Examples:
        >>> import tangents as tg
        >>> float(tg.trace(tg.Cholesky([[1, 0], [2, 3]])))
        14.0
    """
    return _trace(as_square_operand(A))


@operation
def _diag(A: Any) -> Array:
    return as_matrix(A).diagonal()


def diag(A: MatrixLike) -> Array:
    """The diagonal, of shape `(..., n)`.

    Examples:
        >>> import tangents as tg
        >>> tg.diag(tg.Cholesky([[1, 0], [2, 3]])).tolist()
        [1.0, 13.0]
    """
    return _diag(as_square_operand(A))


@operation
def _solve(A: Any, b: Any) -> Any:
    require_conformable("solve", _square(A, "solve").shape, shape_of(b))
    if is_embedded(b):
        A, b = in_one_precision(A, b)
        if (product := structured_solve(A, b)) is not None:
            return as_result(product)
        b = dense_operand(A, b)
    A, b = in_common_dtype(as_matrix(A), b)
    columns = partial(vectorize(solve_rule, MATRIX, 2), A)
    return columns(b[:, None])[..., 0] if b.ndim == 1 else columns(b)


def solve(A: MatrixLike, b: MatrixLike) -> MatrixOrArray:
    """A⁻¹ b. As in NumPy, `b` is one vector `(n,)`, or matrices `(..., n, k)`.

    `b` may be a matrix type. Two diagonal matrices give a diagonal one, and matching blocks or
    Kronecker factors keep that structure.

    Examples:
        >>> import tangents as tg
        >>> tg.solve([[2, 0], [2, 4]], [2, 4]).tolist()
        [1.0, 0.5]
    """
    require_one_order({"A's rows": (A, 0), "b's rows": (b, 0)})
    A = as_operand(A, "A")
    return _solved(_solve, A, as_array_or_operand(b, "b"))


@operation
def _form(form_rule: custom_vjp, A: Any, x: Array) -> Array:
    A = _square(A, "A quadratic form")
    x = as_vectors(x, "x", A.matrix_shape[1], "the matrix")
    value = vectorize(form_rule, MATRIX, 1)(*in_common_dtype(A, x))
    return value.real if A.matrix_traits.hermitian else value


def quad(A: MatrixLike, x: ArrayInput) -> Array:
    """xᴴ A x, for x of shape `(..., n)`. It is real if the type of `A` is Hermitian.

    Examples:
        >>> import tangents as tg
        >>> float(tg.quad(tg.Diagonal([2, 4]), [1, 2]))
        18.0
    """
    return _form(quad_rule, *_matrix_and_vectors(A, x))


def invquad(A: MatrixLike, x: ArrayInput) -> Array:
    """xᴴ A⁻¹ x, for x of shape `(..., n)`. It is real if the type of `A` is Hermitian.

    Examples:
        >>> import tangents as tg
        >>> float(tg.invquad(tg.Diagonal([2, 4]), [1, 2]))
        1.5
    """
    return _solved(partial(_form, invquad_rule), *_matrix_and_vectors(A, x))


@operation
def _cholesky(A: Any) -> Any:
    A = definite(_square(A, "cholesky"))
    return vectorize(cholesky_rule, MATRIX)(A) if isinstance(A, PDMat) else A.cholesky()


def cholesky(A: MatrixLike) -> AbstractMatrix:
    """The lower factor L with L Lᴴ = A and a positive diagonal, in the structure of `A`.

    It is NaN if `A` is not positive definite. For low rank and `Inverse` it is a dense
    `Triangular`; at scale, use `whiten` and `unwhiten`.

    Examples:
        >>> import tangents as tg
        >>> tg.cholesky(tg.Diagonal([4, 9])).diag.tolist()
        [2.0, 3.0]
    """
    return _cholesky(as_square_operand(A))


@operation
def _with_root(A: Any, x: Array, inverse: bool) -> Array:
    A = definite(in_common_dtype(_square(A, "Whitening"), x)[0])
    column = as_vectors(x, "x", A.matrix_shape[1], "the matrix")[..., None]
    root = in_common_dtype(A, x)[0].root()
    return (root.solve_columns(column) if inverse else root.matmul_columns(column))[..., 0]


def _by_root(A: Any, x: Array, inverse: bool) -> Array:
    found = _with_root(A, x, inverse)
    refuse_unsolved(found, (A, x))
    return found


def whiten(A: MatrixLike, x: ArrayInput) -> Array:
    """R⁻¹ x, for x of shape `(..., n)` and the root R Rᴴ = A that the type of `A` documents.

    Unless it says otherwise, R is the Cholesky factor.

    Examples:
        >>> import tangents as tg
        >>> tg.whiten([[4, 2], [2, 5]], [2, 5]).tolist()
        [1.0, 2.0]
    """
    return _by_root(*_matrix_and_vectors(A, x), True)


def unwhiten(A: MatrixLike, x: ArrayInput) -> Array:
    """R x, the inverse of `whiten`.

    Examples:
        >>> import tangents as tg
        >>> tg.unwhiten([[4, 2], [2, 5]], [1, 2]).tolist()
        [2.0, 5.0]
    """
    return _by_root(*_matrix_and_vectors(A, x), False)
