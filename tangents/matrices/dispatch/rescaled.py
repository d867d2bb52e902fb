"""The trace of a product in which one side asks the other a question, in any units."""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import times
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.kernels import banded
from tangents.matrices.dispatch.table import Plan


@final
class Rescaled(AbstractMatrix):
    """diag(scale) A diag(scale). It answers a trace's questions about that matrix."""

    matrix: AbstractMatrix
    scale: Array

    leaf_ranks = {"matrix": 2, "scale": 1}
    conjugates_by_field = True

    def to_dense(self) -> Array:
        return self.scale[:, None] * self.matrix.checked_dense() * self.scale[None]

    def matmul_columns(self, x: Array) -> Array:
        return self.scale[:, None] * self.matrix.matmul_columns(self.scale[:, None] * x)

    def quad_columns(self, x: Array) -> Array:
        return self.matrix.quad_columns(self.scale[:, None] * x)

    def diagonal(self) -> Array:
        return self.scale * self.matrix.diagonal() * self.scale

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.scale[rows] * self.matrix.entries(rows, columns) * self.scale[columns]

    def lower_bands(self, width: int) -> Array:
        return banded.scaled_on_both_sides(self.matrix.lower_bands(width), self.scale)

    def transpose(self) -> AbstractMatrix:
        return Rescaled(self.matrix.transpose(), self.scale)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.matrix.matrix_shape

    @property
    def matrix_traits(self) -> Traits:
        traits = self.matrix.matrix_traits
        return Traits(hermitian=traits.hermitian, stores_dense=traits.stores_dense)


def plan_by_asking(
    method: str, cost: Cost, ask: Callable[[AbstractMatrix], Array], B: AbstractMatrix
) -> Plan:
    """The `Plan` for a trace tr(A B) that `ask(B)` computes through the protocol alone.

    `ask` may be given B in other units, so it must not read B's fields.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import plan_by_asking
        >>> B = tg.Diagonal([1, 2])
        >>> float(plan_by_asking("identity", B.cost_of("trace"), lambda B: B.trace(), B).run())
        3.0
    """
    return Plan(
        method, cost, lambda: ask(B), lambda unit: ask(Rescaled(B, power_of_two(unit, B.dtype)))
    )


def paired(x: Array, y: Array) -> Array:
    """Σ xᵢ yᵢ over all axes."""
    return jnp.sum(times(x, y))
