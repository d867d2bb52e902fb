"""Diagonal matrices, and multiples of the identity."""

import operator
from dataclasses import replace
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.kernels.arrays import (
    cast,
    diagonal_matrix,
    nan_unless,
    plus,
    squared_magnitude,
    times,
)
from tangents.kernels.units import quotient, reciprocal, sum_of_logs, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.internals import Tracer
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import AbstractLinearMatrix, is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.kernels import banded
from tangents.matrices.dispatch.rescaled import paired, plan_by_asking
from tangents.matrices.dispatch.table import BY_DIAGONAL, Plan, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field, as_indices


class AbstractDiagonal(AbstractLinearMatrix):
    """Everything follows from `diagonal`, or from a function of each stored number."""

    method_costs = {"*": Cost.LINEAR}
    has_direct_solve = True

    @property
    def matrix_traits(self) -> Traits:
        real = is_real(self)
        return Traits(diagonal=True, linear=True, hermitian=real, taken_as_definite=real)

    def to_dense(self) -> Array:
        return diagonal_matrix(self.diagonal())

    def matmul_columns(self, x: Array) -> Array:
        return self.diagonal()[:, None] * x

    def solve_columns(self, x: Array) -> Array:
        return quotient(x, self.diagonal()[:, None])

    def logdet(self) -> Array:
        return sum_of_logs(self.diagonal())

    def inverse_diagonal(self) -> Array:
        return reciprocal(self.diagonal())

    def entries(self, rows: Array, columns: Array) -> Array:
        return jnp.where(rows == columns, self.diagonal()[rows], 0)

    def lower_bands(self, width: int) -> Array:
        return banded.widened(self.diagonal()[None], width)

    def cholesky(self) -> AbstractMatrix:
        return jax.tree.map(lambda x: cast(jnp.sqrt(x.real), x.dtype), self)

    @whole_batch()
    def inverse_form(self) -> AbstractMatrix:
        return jax.tree.map(reciprocal, self)

    def semidefiniteness(self) -> Array:
        (stored,) = jax.tree.leaves(self)
        return jnp.all(jnp.isfinite(stored) & (stored.real >= 0))

    @whole_batch()
    def balanced_form(self) -> Balanced:
        (stored,) = jax.tree.leaves(self)
        unit, n = unit_of_variance(stored), self.matrix_shape[0]
        matrix = jax.tree.map(lambda x: x * power_of_two(-2 * unit, x.dtype), self)
        total = jnp.sum(unit, dtype=stored.real.dtype) * (1 if stored.ndim else float(n))
        return Balanced(matrix, jnp.broadcast_to(unit, (n,)), total)

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        (rank,) = self.leaf_ranks.values()

        def checked(x: Array) -> Array:
            ok = jnp.all(jnp.isfinite(x) & (x.real > 0), axis=range(-rank, 0), keepdims=True)
            return cast(nan_unless(ok, x.real), x.dtype)

        return jax.tree.map(checked, self)

    def log_volume(self, inverted: bool) -> Array:
        (stored,) = jax.tree.leaves(self)
        return -2 * inverted * jnp.sum(jnp.log(jnp.abs(stored)))

    @whole_batch(2)
    def positive_step(self, tangent: Self) -> Self:
        return jax.tree.map(step_entries, self, tangent)


@final
class Diagonal(AbstractDiagonal):
    """The diagonal matrix with entries `diag`, of shape `(..., n)`.

    Examples:
        >>> import tangents as tg
        >>> tg.solve(tg.Diagonal([2, 4]), [1, 1]).tolist()
        [0.5, 0.25]
    """

    diag: Array

    leaf_ranks = {"diag": 1}
    positive_fields = ("diag",)

    def __init__(self, diag: ArrayInput):
        self.diag = as_field(diag, "Diagonal's diag", "n")

    def diagonal(self) -> Array:
        return self.diag

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    @property
    def matrix_traits(self) -> Traits:
        return replace(super().matrix_traits, fields_are_entries=True)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        return Diagonal(self.diag[as_indices(indices)])


@final
class ScaledIdentity(AbstractDiagonal):
    """`scale`, of shape `(...)`, times the n × n identity.

    Examples:
        >>> import tangents as tg
        >>> float(tg.trace(tg.ScaledIdentity(2, 1000)))
        2000.0
    """

    scale: Array
    n: int = eqx.field(static=True)

    leaf_ranks = {"scale": 0}
    positive_fields = ("scale",)

    def __init__(self, scale: ArrayInput, n: int):
        self.scale = as_field(scale, "ScaledIdentity's scale", "")
        if isinstance(n, Tracer) or not hasattr(n, "__index__") or n < 0:
            raise TangentError(
                f"ScaledIdentity's n must be a size that is known while tracing, but "
                f"is {n!r}. The scale comes first: ScaledIdentity(scale, n)."
            )
        self.n = operator.index(n)

    def diagonal(self) -> Array:
        return jnp.broadcast_to(self.scale, (self.n,))

    def logdet(self) -> Array:
        return self.n * jnp.log(jnp.abs(self.scale))

    def trace(self) -> Array:
        return self.n * self.scale

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.n, self.n

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        return ScaledIdentity(self.scale, len(indices))

    def per_entry(self) -> "ScaledIdentity":
        return ScaledIdentity(self.scale / self.n, self.n)


@built_in("add", ScaledIdentity, ScaledIdentity)
def _add_scales(A: ScaledIdentity, B: ScaledIdentity) -> AbstractMatrix:
    return ScaledIdentity(plus(A.scale, B.scale), A.n)


@built_in("matmul", ScaledIdentity, ScaledIdentity)
def _multiply_scales(A: ScaledIdentity, B: ScaledIdentity) -> AbstractMatrix:
    return ScaledIdentity(times(A.scale, B.scale), A.n)


@built_in("congruence", AbstractMatrix, ScaledIdentity)
def _scale_both_sides(A: AbstractMatrix, B: ScaledIdentity) -> AbstractMatrix:
    return A.positive_multiple(squared_magnitude(B.scale), jnp.abs(B.scale))


@built_in("trace_product", ScaledIdentity, AbstractMatrix)
def _by_trace(A: ScaledIdentity, B: AbstractMatrix) -> Any:
    if B.cost_of("trace") >= B.cost_of("diagonal"):
        return NotImplemented  # the diagonal serves in any units, and the trace does not
    return Plan("a trace", B.cost_of("trace"), lambda: times(A.scale, B.trace()))


# The rules below serve every type that says that it is diagonal.


def _both_diagonal(A: AbstractMatrix, B: AbstractMatrix) -> bool:
    return A.matrix_traits.diagonal and B.matrix_traits.diagonal


@built_in("add", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _add_diagonals(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    return Diagonal(plus(A.diagonal(), B.diagonal())) if _both_diagonal(A, B) else NotImplemented


@built_in("matmul", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _multiply_diagonals(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    return Diagonal(times(A.diagonal(), B.diagonal())) if _both_diagonal(A, B) else NotImplemented


@built_in("congruence", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _rescale_diagonal(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    if not _both_diagonal(A, B):
        return NotImplemented
    return Diagonal(times(squared_magnitude(B.diagonal()), A.diagonal()))


@built_in("trace_product", AbstractMatrix, AbstractMatrix, BY_DIAGONAL)
def _by_diagonals(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    if not A.matrix_traits.diagonal:
        return NotImplemented
    cost = max(A.cost_of("diagonal"), B.cost_of("diagonal"))
    return plan_by_asking("diagonals", cost, lambda B: paired(A.diagonal(), B.diagonal()), B)
