"""`+`, `-` and `*`, for the types on which they mean the same for matrices and for gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.custom_vjp import constrained
from tangents.core.errors import TangentError
from tangents.core.terms import is_kind
from tangents.core.trees import is_number
from tangents.kernels.arrays import plus, times
from tangents.matrices.algebra import unchecked_add
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.inputs import as_array
from tangents.matrices.operands import as_matrix, as_operand, as_result
from tangents.matrices.pdmat import PDMat
from tangents.matrices.symmetric import Hermitian


def _require_linear(A: Any) -> None:
    if not as_matrix(A)._is_linear:
        raise TangentError(
            f"`+`, `-` and `*` are not defined for this {type(A).__name__}: on its fields and on "
            "the matrix they would differ. For matrices use `add` and `scale`. For derivatives "
            "wrap it in `Natural` or `Structural.of`, or use `accumulate`."
        )


def transposed(A: AbstractMatrix) -> Any:
    return as_result(constrained(A).transpose())


def combine(A: Any, B: Any, sign: int) -> Any:
    """A + sign B."""
    if is_kind(B):
        return NotImplemented  # the tangent's own operator keeps the sum pending
    if type(A) is int and A == 0:  # where `sum` starts
        return multiply(B, sign)
    A, B = (constrained(as_operand(x, "Each side of + or -")) for x in (A, B))
    _require_linear(A)
    _require_linear(B)
    B = B if sign == 1 else -B
    ours, theirs = ([jax.tree.structure(X), as_matrix(X).shape] for X in (A, B))
    alike = ours == theirs and all(
        x.shape == y.shape for x, y in zip(jax.tree.leaves(A), jax.tree.leaves(B), strict=True)
    )
    return jax.tree.map(plus, A, B) if alike else unchecked_add(A, B)


def multiply(A: AbstractMatrix, scalar: Any) -> Any:
    _require_linear(A)
    if not is_number(scalar) or np.ndim(scalar):
        raise TangentError(
            f"A {type(A).__name__} can be multiplied only by a scalar. Use `@` for the matrix "
            "product, and `scale` for one factor for each member of a batch."
        )
    scalar = as_array(scalar, "The scalar")
    nodes = jax.tree.leaves(A, is_leaf=lambda x: isinstance(x, PDMat | Hermitian))
    if jnp.iscomplexobj(scalar) and any(isinstance(x, PDMat | Hermitian) for x in nodes):
        raise TangentError(
            f"A complex multiple of a {type(A).__name__} is not Hermitian. Multiply "
            "`to_dense(A)` or `Natural(A)` instead."
        )
    return jax.tree.map(lambda x: times(scalar, x), constrained(A))
