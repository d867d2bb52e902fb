"""`A @ B`, which keeps structure where the product has it."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.core.registry import is_embedded
from tangents.core.terms import is_kind
from tangents.kernels.arrays import times
from tangents.matrices.algebra import blockwise, factorwise, formed, in_one_precision
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.coupling import opened
from tangents.matrices.diagonal import AbstractDiagonal, Diagonal, ScaledIdentity
from tangents.matrices.general import General
from tangents.matrices.inputs import as_array
from tangents.matrices.operands import (
    as_matrix,
    as_operand,
    as_result,
    operation,
    require_conformable,
)
from tangents.matrices.triangular import Triangular


def structured_product(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix | None:
    A, B = opened(A), opened(B)
    match A, B:
        case ScaledIdentity(), ScaledIdentity():
            return ScaledIdentity(times(A.scale, B.scale), A.n)
        case AbstractDiagonal(), AbstractDiagonal():
            return Diagonal(times(A.diagonal(), B.diagonal()))
        case Triangular() | AbstractDiagonal(), Triangular() | AbstractDiagonal():
            sides = {X.lower for X in (A, B) if isinstance(X, Triangular)}
            if len(sides) == 1:
                return Triangular(A.matmul_columns(B.to_dense()), *sides)
    return blockwise(product_of, A, B) or factorwise(product_of, A, B)


def dense_operand(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    """`B` as columns for `A` to act on, if it and the result are within the limit."""
    if not (A._stores_dense or B._stores_dense):
        require_formable((A._size[0], B._size[1]), A, B)
        require_formable(B._size, A, B)
    return formed(B)[0]


def product_of(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    if isinstance(A, General) and not B._stores_dense:  # B acts on A's rows, and is not formed
        return General(B.transpose().matmul_columns(A.matrix.mT).mT)
    return structured_product(A, B) or General(A.matmul_columns(dense_operand(A, B)))


def as_array_or_operand(x: Any, name: str) -> Any:
    return as_operand(x, name) if is_embedded(x) or is_kind(x) else as_array(x, name)


def shape_of(x: Any) -> tuple[int, ...]:
    return as_matrix(x).shape if is_embedded(x) else x.shape


@operation
def _matmul(A: Any, B: Any) -> Any:
    require_conformable("@", shape_of(A), shape_of(B))
    if not is_embedded(B):
        columns = as_matrix(A).matmul_columns
        return columns(B[:, None])[..., 0] if B.ndim == 1 else columns(B)
    if not is_embedded(A):
        rows = as_matrix(B).transpose().matmul_columns(jnp.atleast_2d(A).mT).mT
        return rows[..., 0, :] if A.ndim == 1 else rows
    return as_result(product_of(*in_one_precision(A, B)))


def matmul(A: Any, B: Any) -> Any:
    return _matmul(
        as_array_or_operand(A, "The left of @"), as_array_or_operand(B, "The right of @")
    )
