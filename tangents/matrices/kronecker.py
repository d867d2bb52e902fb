"""The Kronecker product of two matrices of any types."""

from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import pad
from tangents.kernels.arrays import plus, promote, times
from tangents.matrices.base import AbstractMatrix, Balanced
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.operands import as_operand, as_result, require_square


@final
class Kronecker(AbstractComposite):
    """`jnp.kron(a, b)`, for arrays or matrices of any types, `Kronecker` included.

    Its root for whitening and sampling is the Kronecker product of theirs.
    """

    a: Any
    b: Any

    leaf_ranks = {"a": 2, "b": 2}

    def __init__(self, a: Any, b: Any):
        parts = [as_operand(a, "Kronecker's a"), as_operand(b, "Kronecker's b")]
        self.a, self.b = pad(parts, [2, 2])

    def _square_parts(self) -> list[AbstractMatrix]:
        return [require_square(part, "Each factor of this Kronecker") for part in self._parts]

    def _along_both(self, apply: Callable[[AbstractMatrix, Array], Array], x: Array) -> Array:
        """(a ⊗ b) vec(X) = vec(a X bᵀ), for each column."""
        a, b = self._parts
        (a_rows, a_columns), (b_rows, b_columns), k = a._size, b._size, x.shape[1]
        x = apply(a, x.reshape(a_columns, b_columns * k)).reshape(a_rows, b_columns, k)
        x = apply(b, x.swapaxes(0, 1).reshape(b_columns, a_rows * k)).reshape(b_rows, a_rows, k)
        return x.swapaxes(0, 1).reshape(a_rows * b_rows, k)

    def to_dense(self) -> Array:
        return jnp.kron(*promote(*(part.to_dense() for part in self._parts)))

    def matmul_columns(self, x: Array) -> Array:
        return self._along_both(lambda part, x: part.matmul_columns(x), x)

    def solve_columns(self, x: Array) -> Array:
        self._square_parts()
        return self._along_both(lambda part, x: part.solve_columns(x), x)

    def logdet(self) -> Array:
        a, b = self._square_parts()
        return b._size[0] * a.logdet() + a._size[0] * b.logdet()

    def diagonal(self) -> Array:
        a, b = self._parts
        if any(rows != columns for rows, columns in (a._size, b._size)):
            return super().diagonal()
        return times(a.diagonal()[:, None], b.diagonal()).ravel()

    def inverse_diagonal(self) -> Array:
        return self._inverted().diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        a, b = self._parts
        (i, k), (j, m) = jnp.divmod(rows, b._size[0]), jnp.divmod(columns, b._size[1])
        return times(a.entries(i, j), b.entries(k, m))

    def cholesky(self) -> AbstractMatrix:
        return self._map_parts(lambda part: part.cholesky())

    def root(self) -> AbstractMatrix:
        return self._map_parts(lambda part: part.root())

    def _smooth_root(self) -> AbstractMatrix:
        return self._map_parts(lambda part: part._smooth_root())

    @property
    def _stored(self) -> list[Any]:
        return [self.a, self.b]

    def _rebuilt(self, parts: list[Any]) -> Any:
        return Kronecker(*parts)

    @property
    def _size(self) -> tuple[int, int]:
        a, b = (part._size for part in self._parts)
        return a[0] * b[0], a[1] * b[1]

    def _inverted(self) -> AbstractMatrix:
        self._square_parts()
        return self._map_parts(lambda part: part._inverted())

    def _balanced(self) -> Balanced:
        a, b = (part._balanced() for part in self._square_parts())
        matrix = Kronecker(as_result(a.matrix), as_result(b.matrix))
        total = a.total * float(len(b.unit))
        return Balanced(
            matrix,
            (a.unit[:, None] + b.unit[None]).ravel(),
            plus(total, b.total * float(len(a.unit))),
        )

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        return Kronecker(as_result(self._parts[0]._scaled(factor, root)), self.b)
