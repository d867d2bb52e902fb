"""A diagonal plus a thin product: the form of `Outer`, and of low rank's roots."""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.kinds import Outer
from tangents.kernels.arrays import (
    diagonal_matrix,
    matmul,
    plus,
)
from tangents.kernels.linalg import general
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dispatch.rescaled import paired, plan_by_asking
from tangents.matrices.dispatch.table import BY_THIN_FACTORS, Plan, built_in
from tangents.matrices.reading.operands import as_matrix


@final
class Thin(AbstractMatrix):
    """diag + left rightᵀ. Without `diag` it may be rectangular, and has no inverse."""

    left: Array
    right: Array
    diag: Array | None = None

    leaf_ranks = {"left": 2, "right": 2, "diag": 1}
    conjugates_by_field = has_direct_solve = True
    method_costs = {"*": Cost.LINEAR}

    def to_dense(self) -> Array:
        product = matmul(self.left, self.right.T)
        return product if self.diag is None else product + diagonal_matrix(self.diag)

    def matmul_columns(self, x: Array) -> Array:
        product = matmul(self.left, matmul(self.right.T, x))
        return product if self.diag is None else product + self.diag[:, None] * x

    def logdet(self) -> Array:
        if self.diag is None:
            return super().logdet()
        return jnp.sum(jnp.log(jnp.abs(self.diag))) + general.logdet(self._capacitance(self.diag))

    def diagonal(self) -> Array:
        n = min(self.matrix_shape)
        product = jnp.sum(self.left[:n] * self.right[:n], axis=1)
        return product if self.diag is None else product + self.diag

    def entries(self, rows: Array, columns: Array) -> Array:
        product = jnp.sum(self.left[rows] * self.right[columns], axis=-1)
        if self.diag is None:
            return product
        return product + jnp.where(rows == columns, self.diag[rows], 0)

    def transpose(self) -> AbstractMatrix:
        return Thin(self.right, self.left, self.diag)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.left.shape[-2], self.right.shape[-2]

    def cost_of(self, method: str) -> Cost:
        if self.diag is None and method == "logdet":
            return Cost.DENSE
        return super().cost_of(method)

    def inverse_form(self) -> AbstractMatrix | None:
        """By Woodbury's identity."""
        if self.diag is None:
            return None
        left, right = self.left / self.diag[:, None], self.right / self.diag[:, None]
        return Thin(
            -matmul(left, general.invert(self._capacitance(self.diag))), right, 1 / self.diag
        )

    def _capacitance(self, diag: Array) -> Array:
        identity = jnp.eye(self.left.shape[1], dtype=diag.dtype)
        return identity + matmul(self.right.T, self.left / diag[:, None])


@final
class ThinWithInverse(AbstractMatrix):
    """A `Thin` whose maker knows its inverse better than Woodbury's identity would."""

    matrix: AbstractMatrix
    inverse: AbstractMatrix
    log_determinant: Array

    leaf_ranks = {"matrix": 2, "inverse": 2, "log_determinant": 0}
    conjugates_by_field = has_direct_solve = True
    method_costs = {"*": Cost.LINEAR}

    def to_dense(self) -> Array:
        return self.matrix.to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def solve_columns(self, x: Array) -> Array:
        return self.inverse.matmul_columns(x)

    def logdet(self) -> Array:
        return self.log_determinant.real

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.matrix.entries(rows, columns)

    def transpose(self) -> AbstractMatrix:
        return ThinWithInverse(
            self.matrix.transpose(), self.inverse.transpose(), self.log_determinant
        )

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.matrix.matrix_shape

    @whole_batch()
    def inverse_form(self) -> AbstractMatrix:
        return ThinWithInverse(self.inverse, self.matrix, -self.log_determinant)


as_matrix.register(Outer, lambda x: Thin(x.left, x.right))


def plan_by_thin_factors(ask: Callable[[AbstractMatrix], Array], B: AbstractMatrix) -> Plan:
    cost = max(B.cost_of("diagonal"), B.cost_of("matmul_columns"))
    return plan_by_asking("thin factors", cost, ask, B)


@built_in("trace_product", Thin, AbstractMatrix, BY_THIN_FACTORS)
def _by_thin_factors(A: Thin, B: AbstractMatrix) -> Plan:
    def ask(B: AbstractMatrix) -> Array:
        outer = paired(A.right, B.matmul_columns(A.left))
        return outer if A.diag is None else plus(outer, paired(A.diag, B.diagonal()))

    return plan_by_thin_factors(ask, B)
