"""Functions of Hermitian matrices, with derivatives that hold at repeated eigenvalues."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.custom_vjp import rule
from tangents.core.errors import TangentError
from tangents.kernels.arrays import cast
from tangents.kernels.linalg.spectral import rounding_tolerance, solve_lyapunov
from tangents.kernels.xla import lapack
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, MatrixOrArray
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.dense.general import General
from tangents.matrices.dense.pdmat import hermitian_result
from tangents.matrices.dense.spectral import Scalar, from_eigenpairs, function_rule
from tangents.matrices.diagonal.matrix import AbstractDiagonal, Diagonal
from tangents.matrices.reading.inputs import ArrayInput, as_array
from tangents.matrices.reading.operands import as_matrix, as_result, as_square_operand, operation
from tangents.rules.eigen import hermitian_array


def _root_of_spectrum(values: Array) -> Array:
    """Rounding can leave the zero eigenvalues of a semidefinite matrix slightly negative."""
    noise = rounding_tolerance(len(values), values) * jnp.max(jnp.abs(values))
    return jnp.sqrt(jnp.where(values < -noise, values, jnp.maximum(values, 0)))


@rule
def sqrt_rule(a: Array) -> Array:
    values, vectors = lapack.eigh(a)
    return from_eigenpairs(vectors, _root_of_spectrum(values))


def _sqrt_forward(a: Array) -> tuple[Array, Any]:
    root = sqrt_rule(a)
    return root, (a, root)


def _sqrt_pullback(residuals: Any, ct: Array) -> tuple[Array]:
    """S dS + dS S = dA. Solved implicitly, this is right at every order."""
    a, root = residuals
    values, vectors = lapack.eigh(a)
    return (solve_lyapunov(root.conj(), ct, _root_of_spectrum(values), vectors.conj()),)


sqrt_rule.defvjp(_sqrt_forward, _sqrt_pullback)


def _apply(A: AbstractMatrix, f: Scalar, definite: bool) -> AbstractMatrix:
    """f(A), for one matrix."""
    if A.matrix_traits.diagonal:
        # The fields of our own diagonal types are eigenvalues, which those of others need not be.
        A = A if isinstance(A, AbstractDiagonal) else Diagonal(A.diagonal())
        return jax.tree.map(lambda x: cast(jnp.vectorize(lambda w: f(w))(x.real), x.dtype), A)
    if isinstance(A, BlockDiagonal):
        return BlockDiagonal(A.map_blocks(lambda block: _apply(block, f, definite)))
    a = hermitian_array(A, "A function of a matrix")
    result = sqrt_rule(a) if f is jnp.sqrt else function_rule(a, f)
    return General(result) if isinstance(A, General) else hermitian_result(result, definite)


@operation
def _named(A: Any, f: Scalar, definite: bool) -> Any:
    return as_result(vectorize(partial(_apply, f=f, definite=definite), MATRIX)(as_matrix(A)))


def sqrtmh(A: MatrixLike) -> MatrixOrArray:
    """The positive square root of a positive semidefinite matrix. See `funmh`.

    Its derivatives are right at every order wherever the matrix is definite.

    Examples:
        >>> import tangents as tg
        >>> tg.sqrtmh(tg.Diagonal([4, 9])).diag.tolist()
        [2.0, 3.0]
    """
    return _named(as_square_operand(A), jnp.sqrt, True)


def logmh(A: MatrixLike) -> MatrixOrArray:
    """The logarithm of a positive definite matrix. See `funmh`.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.trace(tg.logmh([[2, 1], [1, 2]]))), 4)  # log 3
        1.0986
    """
    return _named(as_square_operand(A), jnp.log, False)


def expmh(A: MatrixLike) -> MatrixOrArray:
    """The exponential of a Hermitian matrix. See `funmh`.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.expmh([[0, 1], [1, 0]])[0, 0]), 4)  # cosh 1
        1.5431
    """
    return _named(as_square_operand(A), jnp.exp, True)


def _power(p: Any, x: Array) -> Array:
    return x**p if isinstance(p, int) else x ** cast(p, x.dtype)


def powmh(A: MatrixLike, p: ArrayInput) -> MatrixOrArray:
    """A to a real scalar power, differentiable in both. See `funmh`.

    `A` must be positive definite, unless `p` is an integer.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.powmh([[2, 1], [1, 2]], 2)[0, 1]), 4)
        4.0
    """
    exponent = as_array(p, "p")
    if exponent.ndim or jnp.iscomplexobj(exponent):
        raise TangentError(
            f"powmh needs a real scalar p, but got {p!r}. For several, use `jax.vmap`."
        )
    A = as_square_operand(A)
    power = Partial(_power, p if isinstance(p, int) else exponent)
    return _named(A, power, isinstance(A, AbstractPDMatrix))


def funmh(A: MatrixLike, f: Scalar) -> MatrixOrArray:
    """V f(w) Vᴴ, for the eigenpairs of the Hermitian part of `A`.

    Gradients are right at equal and nearly equal eigenvalues, and reach whatever `f` closes
    over. Second derivatives in `A` are NaN if two eigenvalues are within a relative √u.

    An array gives an array. Diagonal, scaled and block-diagonal matrices keep their structure,
    and other types give a dense one.

    Args:
        A: Matrices `(..., n, n)`.
        f: A differentiable function from one real number to another.

    Examples:
        >>> import jax.numpy as jnp, tangents as tg
        >>> round(float(tg.funmh([[0, 3], [3, 0]], jnp.abs)[0, 0]), 4)
        3.0
    """
    A = as_square_operand(A)
    example = jnp.zeros((), jnp.finfo(as_matrix(A).dtype).dtype)
    explicit = eqx.filter_closure_convert(lambda x: jnp.asarray(f(x)), example)
    result = jax.eval_shape(explicit, example)
    if result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        raise TangentError(
            f"funmh needs an f that gives one real number, but it gave {result}. Apply funmh to "
            "each component, or to the real and imaginary parts."
        )
    return _named.__wrapped__(A, explicit, False)  # type: ignore[attr-defined]
