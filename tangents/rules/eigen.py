"""Eigendecompositions, whose derivatives are right or NaN, and never merely plausible."""

from math import sqrt
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.core.custom_vjp import rule
from tangents.core.errors import TangentError
from tangents.kernels.arrays import (
    cast,
    epsilon,
    hermitian_part,
    nan_unless,
)
from tangents.kernels.linalg import general
from tangents.kernels.linalg.spectral import (
    complex_matmul,
    fix_gauge,
    gauge_pullback,
    rounding_tolerance,
)
from tangents.kernels.xla import lapack
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.dense.spectral import eigh_rule
from tangents.matrices.reading.operands import (
    as_matrix,
    as_square_operand,
    operation,
    require_square,
)


@rule
def eig_rule(a: Array) -> tuple[Array, Array]:
    values, vectors = lapack.eig(a)
    return values, fix_gauge(vectors)


def _eig_forward(a: Array) -> tuple[Any, Any]:
    values, vectors = eig_rule(a)
    inverse = general.invert(vectors)
    # With unit vectors, the norm of a row of V⁻¹ is the condition number of its eigenvalue.
    condition = jnp.linalg.norm(lax.stop_gradient(inverse), axis=1)
    largest = jnp.max(jnp.abs(lax.stop_gradient(a)))
    norm = largest * jnp.linalg.norm(
        lax.stop_gradient(a) / cast(jnp.where(largest > 0, largest, 1), a.dtype)
    )
    error = 32 * epsilon(a) * norm / sqrt(len(a)) * condition
    gaps, itself = values[None] - values[:, None], jnp.eye(len(a), dtype=bool)
    repeated = (jnp.abs(gaps) <= error[None] + error[:, None]) & ~itself
    limit = jnp.where(jnp.any(repeated, axis=1), epsilon(a) ** -0.25, 0.1 / sqrt(epsilon(a)))
    inverse = nan_unless(jnp.all(condition < limit), inverse)
    reciprocal_gaps = nan_unless(~repeated, jnp.where(itself, 0, 1 / jnp.where(itself, 1, gaps)))
    return (values, vectors), (vectors, inverse, reciprocal_gaps)


def _eig_pullback(residuals: Any, cts: tuple[Array, Array]) -> tuple[Array]:
    """With M = V⁻¹ dA V, dw is M's diagonal, and dV = V (M over the gaps), up to the gauge.

    The terms of an output that is not used are dropped when JAX transposes this.
    """
    (vectors, inverse, reciprocal_gaps), (ct_values, ct_vectors) = residuals, cts
    mixing = reciprocal_gaps * complex_matmul(vectors.T, gauge_pullback(vectors, ct_vectors))
    rotated = ct_values[:, None] * vectors.T + complex_matmul(mixing, vectors.T)
    return (complex_matmul(inverse.T, rotated),)


eig_rule.defvjp(_eig_forward, _eig_pullback)


@operation
def _eig(A: Any) -> tuple[Array, Array]:
    return vectorize(eig_rule, 2)(require_square(as_matrix(A), "eig").checked_dense())


def eig(A: MatrixLike) -> tuple[Array, Array]:
    """The complex eigenvalues `(..., n)` and right eigenvectors `(..., n, n)` of any square matrix.

    Each column has norm 1 and a largest component that is real and positive, and its derivative
    keeps it so. A real matrix gets a real gradient.

    With u the machine epsilon, all derivatives are NaN if the matrix is nearly defective: if an
    eigenvalue's condition number exceeds 0.1/√u, or u^(-1/4) for one that repeats. Those of the
    vectors are NaN where eigenvalues are equal to within rounding.

    Examples:
        >>> import tangents as tg
        >>> values, vectors = tg.eig([[0, -2], [2, 0]])
        >>> sorted(round(float(w.imag), 4) for w in values)
        [-2.0, 2.0]
    """
    return _eig(as_square_operand(A))


def hermitian_array(A: AbstractMatrix, name: str) -> Array:
    if A.matrix_traits.triangle:
        raise TangentError(
            f"{name} needs a Hermitian matrix, but got a {type(A).__name__}. Use `eig`."
        )
    return hermitian_part(require_square(A, name).checked_dense())


@operation
def _eigh(A: Any, bounds: tuple[Any, ...]) -> tuple[Array, Array]:
    a = hermitian_array(as_matrix(A), "eigh")
    n = a.shape[-1]
    chosen, tolerance = range(n)[slice(*bounds)], rounding_tolerance(n, a)
    return vectorize(lambda a: eigh_rule(a, chosen, tolerance), 2)(a)


def eigh(A: MatrixLike, select: slice | None = None) -> tuple[Array, Array]:
    """The ascending eigenvalues and the eigenvectors of the Hermitian part of `A`.

    Each column has norm 1 and a largest component that is real and positive.

    Where eigenvalues repeat, a symmetric function of them still gets its right gradient. Their
    vectors have no derivative, so those, and second derivatives that need them, are NaN. To use
    a simple eigenpair beside repeated ones, choose it with `select`. For V f(w) Vᴴ, use `funmh`.

    Args:
        A: Matrices `(..., n, n)`.
        select: A slice of the eigenpairs, such as `slice(-1, None)` for the largest.

    Examples:
        >>> import tangents as tg
        >>> values, vectors = tg.eigh([[2, 1], [1, 2]], select=slice(-1, None))
        >>> round(float(values[0]), 4), vectors.shape
        (3.0, (2, 1))
    """
    select = slice(None) if select is None else select
    if not isinstance(select, slice):
        raise TangentError(f"select must be a slice, such as slice(-1, None), but is {select!r}.")
    bounds = tuple(x if x is None else int(x) for x in (select.start, select.stop, select.step))
    return _eigh(as_square_operand(A), bounds)
