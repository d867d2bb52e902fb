"""A sparse symmetric matrix, and its Cholesky factorisation."""

from functools import partial
from math import log
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.kernels.arrays import cast, nan_unless, times
from tangents.kernels.bands import band_factor
from tangents.kernels.indexing import take
from tangents.kernels.singularity import most_negative_eigenvalue
from tangents.kernels.sparse import completion, fronts, multifrontal, ordering
from tangents.kernels.sparse import factor as sparse_factor
from tangents.kernels.units import log_of_power, power_of_two, unit_of_variance
from tangents.matrices import patterns
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractFactorised, on_real_columns
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.patterns import SparsePattern
from tangents.matrices.reading.inputs import ASYMMETRY_TOLERANCE, ArrayInput
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import require_square
from tangents.matrices.sparse_matrix import (
    AbstractSparse,
    SparseMatrix,
    read_values,
    symmetrised,
)

_BY_FACTOR = ["solve_columns", "logdet", "inverse_bands", "root", "cholesky"]


@patterns.cached
def analysis_of(pattern: SparsePattern, natural: bool = False) -> fronts.Analysis:
    rows, columns, n = pattern.rows, pattern.columns, pattern.shape[0]
    order = np.arange(n) if natural else patterns.elimination_order(pattern)
    try:
        return fronts.analyse(rows, columns, order)
    except fronts.TooMuchFill as error:
        raise _too_much_fill(pattern, error.args[0], "2**30", natural) from None


@patterns.cached
def plan_of(pattern: SparsePattern) -> sparse_factor.Plan:
    order, analysis = patterns.elimination_order(pattern), partial(analysis_of, pattern)
    try:
        return sparse_factor.plan_for(pattern.rows, pattern.columns, order, analysis)
    except fronts.TooMuchFill as error:
        raise _too_much_fill(pattern, error.args[0], "2**30", natural=False) from None


def _too_much_fill(pattern: SparsePattern, size: int, limit: str, natural: bool) -> TangentError:
    remedy = (
        "`cholesky` keeps the natural order. Solves, `logdet`, `whiten` and `unwhiten` do not."
        if natural
        else "Its graph has no small separators. Drop long-range entries, or use a coarser mesh."
    )
    return TangentError(
        f"Factorising this sparse matrix of size {pattern.shape[0]:,} would fill in at least "
        f"{size:,} entries, which is over the limit of {limit}. {remedy}"
    )


@patterns.cached
def _filled(pattern: SparsePattern) -> SparsePattern:
    """The pattern of the Cholesky factor in the natural order."""
    n, found, size = pattern.shape[0], [], 0
    for column in ordering.filled_columns(pattern.rows, pattern.columns, n):
        found.append(column)
        if (size := size + len(column)) > patterns.TERM_LIMIT:
            raise _too_much_fill(pattern, size, "2**27", natural=True)
    columns = np.repeat(np.arange(n), list(map(len, found)))
    return patterns.gathered(np.concatenate(found), columns, pattern.shape)[0]


def _counts(pattern: SparsePattern, dtype: Any) -> np.ndarray:
    """How many entries each value fills."""
    return np.where(pattern.rows == pattern.columns, 1, 2).astype(dtype)


@partial(jax.jit, static_argnums=1)  # so that it is traced once for a pattern
def on_both_sides(values: Array, pattern: SparsePattern, scale: Array) -> Array:
    """The values of diag(scale) A diag(scale)."""
    return take(scale, pattern.rows) * values * take(scale, pattern.columns)


@final
class SparseSymmetric(AbstractSparse):
    """The symmetric matrix whose lower triangle has `values` at the places of `pattern`.

    It need not be definite, but its solves and `logdet` go through a sparse Cholesky factorisation.
    They raise, or give NaN when traced, unless it is positive definite to working precision. Those
    of a complex matrix form it densely. The root for whitening and sampling is the Cholesky factor
    in an order of the library's choosing, with its rows and columns put back in the natural one.

    Examples:
        >>> import scipy.sparse, tangents as tg
        >>> G = tg.SparseSymmetric.from_matrix(scipy.sparse.csr_array([[1, -1], [-1, 1]]))
        >>> round(float(tg.logdet(G + tg.ScaledIdentity(1, 2))), 4)  # log 3
        1.0986
    """

    method_costs = {"*": Cost.LINEAR} | dict.fromkeys(_BY_FACTOR, Cost.SPARSE)

    def __init__(self, values: ArrayInput, pattern: SparsePattern):
        self.values, self.pattern = read_values(values, pattern, "SparseSymmetric"), pattern
        if pattern.shape[0] != pattern.shape[1] or np.any(pattern.rows < pattern.columns):
            raise TangentError(
                "SparseSymmetric needs a square pattern with no upper entries, since it mirrors "
                f"the lower triangle, but got {pattern}. Keep the entries with rows >= columns, "
                "or give the whole matrix to SparseSymmetric.from_matrix."
            )

    @classmethod
    def from_matrix(cls, A: MatrixLike) -> "SparseSymmetric":
        """Read a whole symmetric matrix, in any form that `SparseMatrix.from_matrix` takes.

        Raises:
            NotPositiveDefiniteError: If it holds one triangle alone, or an entry differs from its
                mirror by over 1e-3 of itself and of √(Aᵢᵢ Aⱼⱼ). Traced, such values become NaN.
        """
        require_one_order(both_axes("A", A))
        if isinstance(A, SparseSymmetric):
            return A
        with eagerly_if_known(A):
            whole = require_square(SparseMatrix.from_matrix(A), "SparseSymmetric.from_matrix")
            pattern, lower, upper = _both_triangles(whole)
            deviations = jnp.sqrt(jnp.abs(jax.lax.stop_gradient(whole.diagonal())))
            # `on_both_sides` would compile a program that keeps copies of the pattern in memory.
            scales = take(deviations, pattern.rows) * take(deviations, pattern.columns)
            size = jnp.maximum(scales, jnp.abs(lower))
            faults = jnp.abs(lower - upper) > ASYMMETRY_TOLERANCE * size
            known = not is_traced(faults)
            if whole.matrix_traits.triangle and not (known and not faults.any()):
                raise NotPositiveDefiniteError(
                    "This matrix holds a single triangle, which could be half of a symmetric "
                    "matrix or a factor of one. For a half, pass A + A.T - "
                    "scipy.sparse.diags(A.diagonal()), or SparseSymmetric(values, pattern) with "
                    "the lower triangle. For a factor, pass A @ A.T."
                )
            if known and faults.any():
                at = np.argwhere(faults)[0, -1]
                raise NotPositiveDefiniteError(
                    f"This matrix is not symmetric: entry ({pattern.rows[at]}, "
                    f"{pattern.columns[at]}) differs from its mirror. If you mean its symmetric "
                    "part, pass (A + A.T) / 2."
                )
            symmetric = ~jnp.any(faults, axis=-1, keepdims=True)
            return cls(nan_unless(symmetric, lower / 2 + upper / 2), pattern)

    @property
    def matrix_traits(self) -> Traits:
        real = is_real(self)
        return Traits(
            linear=True,
            symmetric=True,
            hermitian=real,
            taken_as_definite=real,
            solved_as_definite=real,
        )

    def as_general(self) -> SparseMatrix:
        pattern = patterns.union(self.pattern, patterns.transposed(self.pattern)[0])
        return SparseMatrix(self.values_on(pattern), pattern)

    def per_entry(self) -> Self:
        return jax.tree.map(lambda x: times(x, 1 / _counts(self.pattern, self.dtype)), self)

    def covariance_form(self) -> "FactorisedSparse":
        return FactorisedSparse.of(
            SparseSymmetric(cast(self.values.real, self.dtype), self.pattern)
        )

    def _in_units(self) -> tuple["SparseSymmetric", Array]:
        unit, real = unit_of_variance(self.diagonal()), jax.tree.map(jnp.real, self)
        return FactorisedSparse.on_both_sides(real, power_of_two(-unit, real.dtype)), unit

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        return self.block_on(np.asarray(indices)) if isinstance(indices, range) else None

    def block_on(self, indices: np.ndarray) -> "SparseSymmetric":
        """The rows and columns at concrete `indices`, which increase."""
        position = np.full(self.matrix_shape[0], -1)
        position[indices] = np.arange(len(indices))
        order = patterns.by_rows(self.pattern)[0]
        rows, columns = position[self.pattern.rows[order]], position[self.pattern.columns[order]]
        kept = (rows >= 0) & (columns >= 0)
        pattern = SparsePattern(rows[kept], columns[kept], (len(indices), len(indices)))
        return SparseSymmetric(take(self.values, order[kept]), pattern)

    def cost_of(self, method: str) -> Cost:
        dense = method in _BY_FACTOR[:3] and not is_real(self)
        return Cost.DENSE if dense else super().cost_of(method)

    def solve_columns(self, x: Array) -> Array:
        if not is_real(self):
            return super().solve_columns(x)
        return self.covariance_form().solve_columns(x)

    def logdet(self) -> Array:
        if not is_real(self):
            return super().logdet()
        return self.covariance_form().logdet()

    def inverse_bands(self, width: int) -> Array:
        if not is_real(self):
            return super().inverse_bands(width)
        return self.covariance_form().inverse_bands(width)

    def root(self) -> AbstractMatrix:
        return self.covariance_form().root()

    def cholesky(self) -> AbstractMatrix:
        return self.covariance_form().cholesky()

    def semidefiniteness(self) -> Array:
        pattern = patterns.union(self.pattern, patterns.band(self.matrix_shape[0], 0, 0))
        values = self._in_units()[0].values_on(pattern)
        terms = np.bincount(np.append(pattern.rows, pattern.columns)).max()
        lift = most_negative_eigenvalue(values, terms) * (2 - _counts(pattern, values.dtype))
        return FactorisedSparse.checked_factor(
            SparseSymmetric(values + lift.astype(values.dtype), pattern)
        )[1]

    def to_free(self) -> Array:
        """The values off the diagonal as they are, and on it the logarithms of the factor's pivots.

        The factor itself cannot serve, since its fill gives it more entries than the matrix has.
        """
        (A, unit), rows = self._in_units(), self.pattern.rows
        logs = multifrontal.log_pivots(analysis_of(A.pattern), A.values) + log_of_power(
            unit, A.dtype
        )
        return jnp.where(rows == self.pattern.columns, take(logs, rows), self.values)

    def from_free(self, free: Array) -> "SparseSymmetric":
        rows, columns = self.pattern.rows, self.pattern.columns
        pivots = jnp.exp(SparseSymmetric(free, self.pattern).diagonal())
        off_diagonal = jnp.where(rows == columns, 0, free)
        found = completion.diagonal_for(analysis_of(self.pattern), off_diagonal, pivots)
        return SparseSymmetric(jnp.where(rows == columns, take(found, rows), free), self.pattern)

    def free_log_jacobian(self, free: Array) -> Array:
        """Each diagonal entry is its pivot squared, plus terms from the earlier columns."""
        return jnp.sum(2 * SparseSymmetric(free, self.pattern).diagonal() + log(2))

    @whole_batch()
    def balanced_form(self) -> Balanced:
        return Balanced.of(*self._in_units()) if is_real(self) else super().balanced_form()


def with_pinned_order(A: SparseSymmetric) -> SparseSymmetric:
    """The matrix, or a template of one, on a pattern that holds its order of elimination."""
    copy = object.__new__(SparseSymmetric)
    vars(copy).update(
        vars(A), pattern=patterns.pinned(A.pattern, patterns.elimination_order(A.pattern))
    )
    return copy


def _both_triangles(A: Any) -> tuple[SparsePattern, Array, Array]:
    pattern = patterns.folded(A.pattern)
    mirrored = SparsePattern(pattern.columns, pattern.rows, pattern.shape)
    return pattern, A.values_on(pattern), A.values_on(mirrored)


@symmetrised.register
def _(A: SparseMatrix) -> SparseSymmetric:
    pattern, lower, upper = _both_triangles(A)
    return SparseSymmetric(lower / 2 + upper / 2, pattern)


@final
class FactorisedSparse(AbstractFactorised):
    """A `SparseSymmetric` as a covariance reads it: real, and valid only if it has a factor."""

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 1, "unit": 1}

    @staticmethod
    def on_both_sides(matrix: SparseSymmetric, scale: Array) -> SparseSymmetric:
        return jax.tree.map(lambda values: on_both_sides(values, matrix.pattern, scale), matrix)

    @staticmethod
    def checked_factor(matrix: SparseSymmetric) -> tuple[list[Any], Array]:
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

    def logdet_in_units(self, matrix: SparseSymmetric) -> Array:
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
        return FactorisedSparse.of(SparseSymmetric(self.matrix.values_on(pattern), pattern))

    def inverse_on(self, pattern: SparsePattern) -> Array:
        """The inverse's entries at the places of a pattern, for one matrix.

        Takahashi's recursion gives those of the matrix's own. Any others join it as stored zeros.
        """
        both = patterns.union(self.matrix.pattern, patterns.folded(pattern))
        A = self if len(both) == len(self.matrix.pattern) else self.widened(both)
        inverse = sparse_factor.selected_inverse(*A._arguments())
        values = SparseSymmetric(nan_unless(A.valid, inverse), A.matrix.pattern).values_on(pattern)
        scale = power_of_two(-A.in_units()[1], values.dtype)
        return cast(on_both_sides(values, pattern, scale), self.dtype)

    def inverse_bands(self, width: int) -> Array:
        pattern = patterns.band(self.matrix_shape[0], width, 0)
        return SparseSymmetric(self.inverse_on(pattern), pattern).lower_bands(width)

    def root(self) -> AbstractMatrix:
        return PermutedRoot(self, transposed=False)

    def cholesky(self) -> AbstractMatrix:
        """In the natural order, a long narrow factor has a tall tree. It is taken as a band."""
        (A, unit), pattern, n = self.in_units(), _filled(self.matrix.pattern), self.matrix_shape[0]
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
