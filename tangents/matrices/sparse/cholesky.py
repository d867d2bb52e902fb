"""A positive definite matrix, stored as a sparse factor."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.kernels.arrays import matmul, nan_unless, squared_magnitude, times
from tangents.kernels.indexing import sum_into, take
from tangents.kernels.units import sum_of_logs, unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.algebra import gram
from tangents.matrices.sparse.matrix import SparseMatrix, as_sparse, read_values, triangle_of
from tangents.matrices.sparse.patterns import SparsePattern
from tangents.matrices.sparse.symmetric import SparseSymmetric

_BY_SQUARE = ("entries", "lower_bands", "inverse_bands", "cholesky")


@patterns.cached
def pivot_places(pattern: SparsePattern) -> np.ndarray:
    """Where each diagonal entry is among the values. It refuses a pattern that is no factor's."""
    (places,), (m, n) = np.nonzero(pattern.rows == pattern.columns), pattern.shape
    if m != n or len(places) < n:
        raise TangentError(
            f"SparseCholesky needs a square pattern with every diagonal entry, but got {pattern}, "
            f"which has {len(places)} of them. Add the others, with positive values."
        )
    if triangle_of(pattern) is None:
        raise TangentError(
            "SparseCholesky's pattern has a cycle, such as both (i, j) and (j, i), so no order of "
            "the coordinates makes it triangular. Keep one triangle of it. If it is the matrix "
            "itself, and not a factor, use SparseSymmetric."
        )
    return places[np.argsort(pattern.rows[places])].astype(np.int32)


@final
class SparseCholesky(AbstractPDMatrix):
    """L Lᵀ, for the real L with `values`, `(..., len(pattern))`, at the places of `pattern`.

    L must have its whole diagonal, and be triangular in some order of the coordinates. Any values
    with no zero on the diagonal are then valid. `logdet` costs O(n), and products and solves cost
    the entries of L. The root for whitening and sampling is L as stored.

    Examples:
        >>> import tangents as tg
        >>> pattern = tg.SparsePattern([0, 0, 1], [0, 1, 1], (2, 2))
        >>> tg.to_dense(tg.SparseCholesky([1, 2, 3], pattern)).tolist()
        [[5.0, 6.0], [6.0, 9.0]]
    """

    values: Array
    pattern: SparsePattern = eqx.field(static=True)
    leaf_ranks = {"values": 1}
    method_costs = {"*": Cost.LINEAR} | dict.fromkeys(_BY_SQUARE, Cost.SPARSE)
    matrix_traits = Traits(definite=True, symmetric=True)
    has_direct_solve = True

    def __init__(self, values: ArrayInput, pattern: SparsePattern):
        if not isinstance(pattern, SparsePattern):
            raise TangentError(
                f"SparseCholesky takes the values, and then a SparsePattern, but got a "
                f"{type(pattern).__name__}. SparseMatrix.from_matrix(L) has both."
            )
        self.values, self.pattern = read_values(values, pattern, "SparseCholesky"), pattern
        if jnp.iscomplexobj(self.values):
            raise TangentError("SparseCholesky's values are complex, but must be real.")
        pivot_places(pattern)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def pivots(self) -> Array:
        """The diagonal of L."""
        return take(self.values, pivot_places(self.pattern))

    def with_positive_pivots(self) -> SparseMatrix:
        """L, with the sign of each column set so."""
        signs = jnp.where(self.pivots() < 0, -1, 1).astype(self.dtype)
        return SparseMatrix(take(signs, self.pattern.columns) * self.values, self.pattern)

    def scaled_rows(self, scale: Array) -> "SparseCholesky":
        """diag(scale) A diag(scale)."""
        return SparseCholesky(times(take(scale, self.pattern.rows), self.values), self.pattern)

    def _factor(self) -> SparseMatrix:
        return SparseMatrix(self.values, self.pattern)

    def root(self) -> AbstractMatrix:
        return self._factor()

    def to_dense(self) -> Array:
        factor = self._factor().to_dense()
        return matmul(factor, factor.T)

    def matmul_columns(self, x: Array) -> Array:
        return self._factor().matmul_columns(self._factor().transposed_product(x))

    def quad_columns(self, x: Array) -> Array:
        return jnp.sum(squared_magnitude(self._factor().transposed_product(x)), axis=0)

    def logdet(self) -> Array:
        return nan_unless(self.semidefiniteness(), 2 * sum_of_logs(self.pivots()))

    def diagonal(self) -> Array:
        return sum_into(self.matrix_shape[0], self.pattern.rows, self.values * self.values)

    @whole_batch()
    def sparse_form(self) -> SparseSymmetric:
        return gram(self._factor())

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.sparse_form().entries(rows, columns)

    def lower_bands(self, width: int) -> Array:
        return self.sparse_form().lower_bands(width) if width else self.diagonal()[None]

    def inverse_bands(self, width: int) -> Array:
        return self.sparse_form().inverse_bands(width)

    def cholesky(self) -> AbstractMatrix:
        is_lower = np.all(self.pattern.rows >= self.pattern.columns)
        return self.with_positive_pivots() if is_lower else self.sparse_form().cholesky()

    def semidefiniteness(self) -> Array:
        return jnp.all(jnp.isfinite(self.values))

    def covariance_form(self) -> AbstractMatrix:
        valid = self.semidefiniteness() & jnp.all(self.pivots() != 0)
        return SparseCholesky(nan_unless(valid, self.values), self.pattern)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_deviation(self.pivots())
        return Balanced.of(self.scaled_rows(power_of_two(-unit, self.dtype)), unit)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return SparseCholesky(times(root[..., None], self.values), self.pattern)

    def _with_pivots(self, values: Array, pivots: Array) -> Array:
        return values.at[pivot_places(self.pattern)].set(pivots)

    def positive_step(self, tangent: "SparseCholesky") -> "SparseCholesky":
        pivots = step_entries(self.pivots(), tangent.pivots())
        return SparseCholesky(self._with_pivots(self.values + tangent.values, pivots), self.pattern)

    def to_free(self) -> Array:
        """The values, with logarithms on the diagonal."""
        return self._with_pivots(
            self.with_positive_pivots().values, jnp.log(jnp.abs(self.pivots()))
        )

    def from_free(self, free: Array) -> "SparseCholesky":
        pivots = jnp.exp(take(free, pivot_places(self.pattern)))
        return SparseCholesky(self._with_pivots(free, pivots), self.pattern)

    def free_log_jacobian(self, free: Array) -> Array:
        return jnp.sum(take(free, pivot_places(self.pattern)))


@built_in("congruence", SparseCholesky, AbstractMatrix, BY_CLASS + 2)
def _map_factor(A: SparseCholesky, B: AbstractMatrix) -> Any:
    is_real_diagonal = B.matrix_traits.diagonal and B.matrix_traits.hermitian
    return A.scaled_rows(B.diagonal()) if is_real_diagonal else NotImplemented


@built_in("add", SparseCholesky, AbstractMatrix, BY_CLASS - 1)
def _add_as_sparse(A: SparseCholesky, B: AbstractMatrix) -> Any:
    return NotImplemented if as_sparse(B) is None else sum_of(A.sparse_form(), B)
