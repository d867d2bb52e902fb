"""The Cholesky factorisation of a sparse symmetric matrix, and the root that it gives."""

from functools import partial
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import cast, nan_unless
from tangents.kernels.indexing import take
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractFactorised, on_real_columns
from tangents.matrices.banded.kernels import band_factor
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.analysis import analysis_of, filled_pattern, plan_of
from tangents.matrices.sparse.kernels import fronts, multifrontal, sparse_factor
from tangents.matrices.sparse.matrix import SparseMatrix
from tangents.matrices.sparse.patterns import SparsePattern


@partial(jax.jit, static_argnums=1)  # so that it is traced once for a pattern
def on_both_sides(values: Array, pattern: SparsePattern, scale: Array) -> Array:
    """The values of diag(scale) A diag(scale)."""
    return take(scale, pattern.rows) * values * take(scale, pattern.columns)


@final
class FactorisedSparse(AbstractFactorised):
    """A `SparseSymmetric` as a covariance reads it: real, and valid only if it has a factor."""

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 1, "unit": 1}

    @staticmethod
    def on_both_sides(matrix: Any, scale: Array) -> Any:
        return jax.tree.map(lambda values: on_both_sides(values, matrix.pattern, scale), matrix)

    @staticmethod
    def checked_factor(matrix: Any) -> tuple[list[Any], Array]:
        entries, logdet, valid = sparse_factor.checked_factor(
            plan_of(matrix.pattern), matrix.values
        )
        return [entries, logdet[None]], valid

    @property
    def analysis(self) -> fronts.Analysis:
        return analysis_of(self.matrix.pattern)

    def _arguments(self) -> tuple[sparse_factor.Plan, Array, Array]:
        return plan_of(self.matrix.pattern), self.in_units()[0].values, self.factor[0]

    def moving_panels(self) -> list[multifrontal.Panel]:
        """The factor, with derivatives."""
        return sparse_factor.panels(*self._arguments())

    def logdet_in_units(self, matrix: Any) -> Array:
        entries, known = self.factor
        return sparse_factor.logdet(plan_of(matrix.pattern), matrix.values, entries, known[0])

    def apply_factor(self, x: Array, inverse: bool, transposed: bool) -> Array:
        """The product with the factor in its units, or with its inverse or their transposes."""
        return sparse_factor.apply(*self._arguments(), x, inverse, transposed)

    def substitute(self, b: Array) -> Array:
        return self.apply_factor(self.apply_factor(b, True, False), True, True)

    def widened(self, pattern: SparsePattern) -> "FactorisedSparse":
        """The same on a pattern that holds its own, with stored zeros. That needs a new factor."""
        if pattern == self.matrix.pattern:
            return self
        return FactorisedSparse.of(type(self.matrix)(self.matrix.values_on(pattern), pattern))

    def inverse_on(self, pattern: SparsePattern) -> Array:
        """The inverse's entries at the places of a pattern, for one matrix.

        Takahashi's recursion gives those of the matrix's own. Any others join it as stored zeros.
        """
        both = patterns.union(self.matrix.pattern, patterns.folded(pattern))
        A = self if len(both) == len(self.matrix.pattern) else self.widened(both)
        inverse = sparse_factor.selected_inverse(*A._arguments())
        values = type(self.matrix)(nan_unless(A.valid, inverse), A.matrix.pattern).values_on(
            pattern
        )
        scale = power_of_two(-A.in_units()[1], values.dtype)
        return cast(on_both_sides(values, pattern, scale), self.dtype)

    def inverse_bands(self, width: int) -> Array:
        pattern = patterns.band(self.matrix_shape[0], width, 0)
        return type(self.matrix)(self.inverse_on(pattern), pattern).lower_bands(width)

    def root(self) -> AbstractMatrix:
        return PermutedRoot(self, transposed=False)

    def cholesky(self) -> AbstractMatrix:
        """In the natural order, a long narrow factor has a tall tree. It is taken as a band."""
        (A, unit), pattern, n = (
            self.in_units(),
            filled_pattern(self.matrix.pattern),
            self.matrix_shape[0],
        )
        offsets = pattern.rows - pattern.columns
        width = int(offsets.max(initial=0))
        if (width + 1) * n <= min(fronts.FILL_LIMIT, 32 * len(pattern)):
            factor = band_factor.cholesky(A.lower_bands(width))
            values = take(factor.ravel(), offsets * n + pattern.columns)
        else:
            values = multifrontal.factor_entries(analysis_of(pattern, True), A.values_on(pattern))
        values *= take(power_of_two(unit, A.dtype), pattern.rows)
        return SparseMatrix(cast(nan_unless(self.valid, values), self.dtype), pattern)


@final
class PermutedRoot(AbstractMatrix):
    """The Cholesky factor in the order of elimination, or its transpose."""

    square: FactorisedSparse
    transposed: bool = eqx.field(static=True)

    leaf_ranks = {"square": 2}
    method_costs = {"*": Cost.SPARSE}
    conjugates_by_field = has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.square.matrix_shape

    def _apply(self, x: Array, inverse: bool) -> Array:
        A, unit = self.square.in_units()
        scale = power_of_two(-unit if inverse else unit, A.dtype)
        scale = nan_unless(self.square.valid, scale[:, None])

        def apply(x: Array) -> Array:
            if inverse != self.transposed:
                return self.square.apply_factor(scale * x, inverse, not inverse)
            return scale * self.square.apply_factor(x, inverse, inverse)

        return on_real_columns(apply, x)

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype))

    def matmul_columns(self, x: Array) -> Array:
        return self._apply(x, inverse=False)

    def solve_columns(self, x: Array) -> Array:
        return self._apply(x, inverse=True)

    def logdet(self) -> Array:
        return self.square.logdet() / 2

    def transpose(self) -> AbstractMatrix:
        return PermutedRoot(self.square, not self.transposed)
