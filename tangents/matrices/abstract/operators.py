"""Python's operators on matrices.

`@` works for every type. `+`, `-` and `*` work only for types that are stored linearly, on which
they mean the same for a matrix and for a gradient.
"""

import sys
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import NotAnArrayError, TangentError
from tangents.core.printing import formatted
from tangents.core.registry import is_embedded
from tangents.core.terms import is_kind
from tangents.core.trees import is_number
from tangents.kernels.arrays import plus, times
from tangents.matrices.dispatch.pairs import product_of, sum_of
from tangents.matrices.reading.inputs import as_array
from tangents.matrices.reading.operands import (
    as_array_or_operand,
    as_matrix,
    as_operand,
    as_result,
    in_one_precision,
    operation,
    require_conformable,
    shape_of,
)


@operation
def unchecked_add(A: Any, B: Any) -> Any:
    return as_result(sum_of(*in_one_precision(A, B)))


@operation
def _product(A: Any, B: Any) -> Any:
    require_conformable("@", shape_of(A), shape_of(B))
    if is_embedded(A) and is_embedded(B):
        return as_result(product_of(*in_one_precision(A, B)))
    if is_embedded(B):
        rows = as_matrix(B).transpose().matmul_columns(jnp.atleast_2d(A).mT).mT
        return rows[..., 0, :] if A.ndim == 1 else rows
    if not is_embedded(A) and A.ndim == 1:
        row = _product(A[None], B)
        return row[0] if B.ndim == 1 else row[..., 0, :]
    columns = as_matrix(as_operand(A, "The left of @")).matmul_columns
    return columns(B[:, None])[..., 0] if B.ndim == 1 else columns(B)


def matrix_product(A: Any, B: Any) -> Any:
    return _product(
        as_array_or_operand(A, "The left of @"), as_array_or_operand(B, "The right of @")
    )


def _require_linear(A: Any) -> None:
    if not as_matrix(A).matrix_traits.linear:
        raise TangentError(
            f"`+`, `-` and `*` are not defined for this {type(A).__name__}: on its fields and on "
            "the matrix they would differ. For matrices use `add` and `scale`. For derivatives "
            "wrap it in `Natural` or `Structural.of`, or use `accumulate`."
        )


def _combination(A: Any, B: Any, sign: int) -> Any:
    """A + sign B."""
    if is_kind(B):
        return NotImplemented  # the tangent's own operator keeps the sum pending
    if type(A) is int and A == 0:  # where `sum` starts
        return _multiple(B, sign)
    A, B = (with_constraints(as_operand(x, "Each side of + or -")) for x in (A, B))
    _require_linear(A)
    _require_linear(B)
    B = B if sign == 1 else -B
    ours, theirs = ([jax.tree.structure(X), as_matrix(X).shape] for X in (A, B))
    alike = ours == theirs and all(
        x.shape == y.shape for x, y in zip(jax.tree.leaves(A), jax.tree.leaves(B), strict=True)
    )
    return jax.tree.map(plus, A, B) if alike else unchecked_add(A, B)


def innermost_parts(A: Any) -> Iterator[Any]:
    """The arrays and matrices from which `A` is built at any depth, or else `A` itself."""
    parts = A.stored_parts if isinstance(A, Operators) else []  # type: ignore[attr-defined]
    yield from (inner for part in parts for inner in innermost_parts(part)) if parts else [A]


def _multiple(A: Any, scalar: Any) -> Any:
    _require_linear(A)
    if not is_number(scalar) or np.ndim(scalar):
        raise TangentError(
            f"A {type(A).__name__} can be multiplied only by a scalar. Use `@` for the matrix "
            "product, and `scale` for one factor for each member of a batch."
        )
    scalar = as_array(scalar, "The scalar")
    result = jax.tree.map(lambda x: times(scalar, x), with_constraints(A))
    if jnp.iscomplexobj(scalar) and any(
        as_matrix(part).matrix_traits.hermitian for part in innermost_parts(result)
    ):
        raise TangentError(
            f"A complex multiple of a {type(A).__name__} is not Hermitian. Multiply "
            "`to_dense(A)` or `Natural(A)` instead."
        )
    return result


class Operators(eqx.Module):
    """The part of `AbstractMatrix` that no type overrides."""

    # These make NumPy's arrays and pandas' frames defer to the operators below.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    def __repr__(self) -> str:
        return formatted(self)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        # SciPy's sparse operators defer to ours only if NumPy makes one opaque object of this.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("scipy.sparse._base"):
            return np.empty((), object)
        raise NotAnArrayError(
            f"A {type(self).__name__} is not converted to an array in silence, since that may be "
            "far larger than its fields. Call `tg.to_dense` on it."
        )

    def __matmul__(self, other: Any) -> Any:
        return matrix_product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matrix_product(other, self)

    def __add__(self, other: Any) -> Any:
        return _combination(self, other, 1)

    def __radd__(self, other: Any) -> Any:
        return _combination(other, self, 1)

    def __sub__(self, other: Any) -> Any:
        return _combination(self, other, -1)

    def __rsub__(self, other: Any) -> Any:
        return _combination(other, self, -1)

    def __mul__(self, scalar: Any) -> Any:
        return _multiple(self, scalar)

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __truediv__(self, scalar: Any) -> Any:
        return self * (1 / scalar)
