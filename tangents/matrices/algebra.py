"""Sums, multiples and congruences, each in the tightest class that holds the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.custom_vjp import constrained
from tangents.core.errors import TangentError, require_formable
from tangents.core.trees import is_traced
from tangents.kernels import banded
from tangents.kernels.arrays import adjoint, align, matmul, plus, squared_magnitude, times
from tangents.matrices.banded import SymmetricBanded, TriangularBanded
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix
from tangents.matrices.block_diagonal import BlockDiagonal, same_blocks
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.diagonal import AbstractDiagonal, Diagonal, ScaledIdentity
from tangents.matrices.general import General
from tangents.matrices.guards import judged, require_invertible_map
from tangents.matrices.inputs import as_field, common_dtype, in_common_precision, with_precision
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker import Kronecker
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.low_rank import LowRankPlusDiagonal
from tangents.matrices.operands import (
    as_matrix,
    as_operand,
    as_result,
    operation,
    require_conformable,
    require_square,
)
from tangents.matrices.pdmat import PDMat
from tangents.matrices.symmetric import Hermitian, Symmetric
from tangents.matrices.triangular import Triangular


def _is_definite(A: AbstractMatrix) -> bool:
    """Whether the class is positive definite, or is one that is usually used so."""
    if isinstance(A, AbstractComposite):
        return all(map(_is_definite, A._parts))
    usually = isinstance(A, AbstractDiagonal | SymmetricBanded) and A._is_hermitian
    return usually or isinstance(A, AbstractPDMatrix)


def hermitian_result(dense: Array, definite: bool) -> AbstractMatrix:
    if definite:
        return PDMat(dense)
    return Hermitian(dense) if jnp.iscomplexobj(dense) else Symmetric(dense)


def formed(*operands: AbstractMatrix) -> list[Array]:
    """The operands as arrays, if they are within the limit."""
    for A in operands:
        if not A._stores_dense:
            require_formable(A._size, *operands)
    return [A.to_dense() for A in operands]


def as_blocks(D: AbstractMatrix, like: BlockDiagonal) -> BlockDiagonal:
    """A diagonal matrix, cut into the blocks of another."""

    def cut(like: BlockDiagonal, D: AbstractMatrix) -> Any:
        return jax.tree.map(Diagonal, like._split(D.diagonal()))

    return BlockDiagonal(vectorize(cut, MATRIX, MATRIX)(like, D))


def blockwise(function: Any, A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix | None:
    """`function` on matching square blocks, if both have them or one is diagonal."""
    for blocks in (A, B):
        if isinstance(blocks, BlockDiagonal) and blocks._is_square_by_blocks():
            a, b = (as_blocks(X, blocks) if isinstance(X, AbstractDiagonal) else X for X in (A, B))
            if pair := same_blocks(a, b):
                parts = map(function, pair[0]._parts, pair[1]._parts)
                return pair[0]._rebuilt(list(map(as_result, parts)))
    return None


def factorwise(function: Any, A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix | None:
    """`function` on the factors of two Kronecker products, if each pair can be multiplied."""
    if isinstance(A, Kronecker) and isinstance(B, Kronecker):
        pairs = list(zip(A._parts, B._parts, strict=True))
        if all(a._size[1] == b._size[0] for a, b in pairs):
            return Kronecker(*(as_result(function(a, b)) for a, b in pairs))
    return None


def _structured_sum(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix | None:
    """The sum, where it has `A`'s structure."""
    match A, B:
        case ScaledIdentity(), ScaledIdentity():
            return ScaledIdentity(plus(A.scale, B.scale), A.n)
        case Diagonal(), AbstractDiagonal():
            return Diagonal(plus(A.diag, B.diagonal()))
        case LowRankPlusDiagonal(), AbstractDiagonal() if B._is_hermitian:
            return LowRankPlusDiagonal(A.factor, plus(A.diag, B.diagonal()))
        case LowRankPlusDiagonal(), LowRankPlusDiagonal():
            side_by_side = vectorize(lambda u, v: jnp.hstack(align(u, v)), 2, 2)
            return LowRankPlusDiagonal(side_by_side(A.factor, B.factor), plus(A.diag, B.diag))
        case SymmetricBanded(), SymmetricBanded() | AbstractDiagonal():
            return SymmetricBanded(_band_sum(A, B))
        case TriangularBanded(), TriangularBanded() | AbstractDiagonal() if _same_side(A, B):
            return TriangularBanded(_band_sum(A, B), A.lower)
        case Triangular(), Triangular() | TriangularBanded() | AbstractDiagonal() if _same_side(
            A, B
        ):
            return Triangular(plus(*formed(A, B)), A.lower)
        case Symmetric(), Symmetric() | SymmetricBanded() | AbstractDiagonal():
            return Symmetric(plus(*formed(A, B)))
        case Hermitian(), _ if B._is_hermitian:
            return Hermitian(plus(*formed(A, B)))
    return None


def _same_side(A: Any, B: Any) -> bool:
    return A.lower == getattr(B, "lower", A.lower)


def _band_sum(A: Any, B: Any) -> Array:
    other = B.diagonal()[..., None, :] if isinstance(B, AbstractDiagonal) else B.bands
    width = max(A.bands.shape[-2], other.shape[-2]) - 1
    return plus(banded.widened(A.bands, width), banded.widened(other, width))


def sum_of(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    if A._size != B._size:
        raise TangentError(
            f"Only matrices of one size can be added, but got {A.shape} and {B.shape}."
        )
    batch_shape([A, B])
    if result := _structured_sum(A, B) or _structured_sum(B, A) or blockwise(sum_of, A, B):
        return result
    dense = plus(*formed(A, B))
    if A._is_hermitian and B._is_hermitian:
        return hermitian_result(dense, _is_definite(A) and _is_definite(B))
    return General(dense)


def congruent(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    if isinstance(B, ScaledIdentity):
        return A._scaled(squared_magnitude(B.scale), jnp.abs(B.scale))
    match A, B:
        case AbstractDiagonal(), Diagonal():
            return Diagonal(times(squared_magnitude(B.diag), A.diagonal()))
        case LowRankPlusDiagonal(), Diagonal():
            diag = times(squared_magnitude(B.diag), A.diag)
            return LowRankPlusDiagonal(B.matmul_columns(A.factor), diag)
        case SymmetricBanded(), Diagonal() if B._is_hermitian:
            return SymmetricBanded(vectorize(banded.scaled_on_both_sides, 2, 1)(A.bands, B.diag))
        case Cholesky(), Diagonal() | Triangular(lower=True):
            return Cholesky(B.matmul_columns(jnp.tril(A.factor)))
        case Inverse(), Diagonal():
            return Inverse(as_result(congruent(A._inner, B._inverted()._conj())))
    if result := blockwise(congruent, A, B) or factorwise(lambda b, a: congruent(a, b), B, A):
        return result
    rows, columns = B._size
    require_formable((rows, rows), A, B)
    (outer,) = formed(B)
    dense = matmul(outer, A.matmul_columns(adjoint(outer)))
    if not A._is_hermitian:
        return General(dense)
    return hermitian_result(dense, _is_definite(A) and rows <= columns)


def in_one_precision(*operands: Any) -> list[AbstractMatrix]:
    return list(map(as_matrix, in_common_precision(*operands)))


@operation
def unchecked_add(A: Any, B: Any) -> Any:
    return as_result(sum_of(*in_one_precision(A, B)))


def add(A: Any, B: Any) -> Any:
    """A + B, for any two matrices, in the tightest class that holds the result.

    Diagonal and banded terms are taken to keep a positive definite matrix so: a `PDMat` plus a
    `Diagonal` is a `PDMat`. They may be negative, as long as that class can hold the sum.

    Raises:
        NotPositiveDefiniteError: If a negative term breaks that. Traced, such a sum has NaN for
            its solves and its determinant.
    """
    for axis, name in enumerate(("rows", "columns")):
        require_one_order({f"A's {name}": (A, -axis), f"B's {name}": (B, -axis)})
    A, B = as_operand(A, "A"), as_operand(B, "B")
    return judged(unchecked_add(A, B), {"A": A, "B": B})


@operation
def _scale(A: Any, s: Array) -> Any:
    A, s = with_precision((A, s), common_dtype((A, s)))
    return as_result(as_matrix(A)._scaled(s, jnp.sqrt(s)))


def scale(A: Any, s: Any) -> Any:
    """s A, for a positive `s`: a scalar, or one for each member of a batch.

    Built-in types keep their class. Your own give a `PDMat` or an array.
    """
    s = as_field(s, "s", "")
    if jnp.iscomplexobj(s) or (not is_traced(s) and np.any(np.asarray(s) <= 0)):
        raise TangentError(
            "scale needs a positive s, so that a positive definite matrix stays so. For any other "
            "multiple use `s * A` on a linearly stored type, or `s * Natural(A)`."
        )
    return _scale(as_operand(A, "A"), s)


@operation
def unchecked_congruence(A: Any, B: Any) -> Any:
    A, B = in_one_precision(A, B)
    require_conformable("congruence's B @ A", B.shape, require_square(A, "congruence").shape)
    return as_result(congruent(A, B))


def congruence(A: Any, B: Any) -> Any:
    """B A Bᴴ, in the tightest class that holds the result if `B` has full rank.

    A diagonal or banded `A` is taken to be positive, and judged by the result, as in `add`.
    """
    require_one_order(both_axes("A", A) | {"B's columns": (B, -1)})
    A, B = as_operand(A, "A"), as_operand(B, "B")
    result = unchecked_congruence(A, B)
    require_invertible_map(A, B, result)
    return judged(result, {"A": A})


def inv(A: Any) -> Any:
    """The inverse: of a `Diagonal` or `ScaledIdentity` in its class, and otherwise an `Inverse`.

    The inverse of an `Inverse` is its operand.
    """
    A = as_operand(A, "A")
    if isinstance(A, Inverse):
        return A.operand
    return constrained(A)._inverted() if isinstance(A, AbstractDiagonal) else Inverse(A)
