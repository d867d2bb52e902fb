"""The inverse of a matrix, never formed."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.structural import Structural
from tangents.kernels.units import reciprocal
from tangents.matrices.base import AbstractMatrix, Balanced
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.operands import as_matrix, as_operand, as_result, require_square


@final
class Inverse(AbstractComposite):
    """The inverse of `operand`, an array or any matrix type. As a covariance, the precision form.

    Its root for whitening and sampling is R⁻ᴴ, where R is the operand's.
    """

    operand: Any

    leaf_ranks = {"operand": 2}

    def __init__(self, operand: Any):
        require_one_order(both_axes("The operand", operand))
        self.operand = as_operand(operand, "Inverse's operand")
        require_square(self._inner, "Inverse")

    @property
    def _inner(self) -> AbstractMatrix:
        return as_matrix(self.operand)

    def to_dense(self) -> Array:
        return self._inner._inverse_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._inner.solve_columns(x)

    def solve_columns(self, x: Array) -> Array:
        return self._inner.matmul_columns(x)

    def quad_columns(self, x: Array) -> Array:
        return self._inner.invquad_columns(x)

    def invquad_columns(self, x: Array) -> Array:
        return self._inner.quad_columns(x)

    def logdet(self) -> Array:
        return -self._inner.logdet()

    def diagonal(self) -> Array:
        return self._inner.inverse_diagonal()

    def inverse_diagonal(self) -> Array:
        return self._inner.diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._inner._inverse_entries(rows, columns)

    def lower_bands(self, width: int) -> Array:
        return self._inner.inverse_bands(width)

    def inverse_bands(self, width: int) -> Array:
        return self._inner.lower_bands(width)

    def root(self) -> AbstractMatrix:
        return Inverse(as_result(self._inner.root()._conj().transpose()))

    def _smooth_root(self) -> AbstractMatrix:
        return Inverse(as_result(self._inner._smooth_root()._conj().transpose()))

    @property
    def _stored(self) -> list[Any]:
        return [self.operand]

    def _rebuilt(self, parts: list[Any]) -> Any:
        return Inverse(*parts)

    @property
    def _size(self) -> tuple[int, int]:
        return self._inner._size

    @property
    def _stores_dense(self) -> bool:
        return self._inner._stores_dense

    @staticmethod
    def _swapped(method: str) -> str:
        """The operand's method that does the work of this one."""
        swaps = {"matmul_columns": "solve_columns", "solve_columns": "matmul_columns"}
        return swaps.get(method, method)

    def _forms_dense(self, method: str) -> bool:
        return self._inner._forms_dense(self._swapped(method))

    def _inverse_dense(self) -> Array:
        return self._inner.to_dense()

    def _inverted(self) -> AbstractMatrix:
        return self._inner

    def _is_semidefinite(self) -> Array:
        return jnp.isfinite(self._inner._definite().logdet())

    def _balanced(self) -> Balanced:
        matrix, unit, total = self._inner._balanced()
        return Balanced(Inverse(as_result(matrix)), -unit, -total)

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        return self._map_parts(lambda part: part._scaled(reciprocal(factor), reciprocal(root)))

    def _logdet_gradient(self) -> Any:
        if not isinstance(self.operand, AbstractMatrix):
            return super()._logdet_gradient()
        return Structural(operand=-self.operand._logdet_gradient())
