"""A sparse symmetric matrix."""

from math import log
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.kernels.arrays import cast, nan_unless, times
from tangents.kernels.indexing import take
from tangents.kernels.singularity import most_negative_eigenvalue
from tangents.kernels.units import log_of_power, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.reading.inputs import ASYMMETRY_TOLERANCE, ArrayInput
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import require_square
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.analysis import analysis_of
from tangents.matrices.sparse.factor import FactorisedSparse
from tangents.matrices.sparse.kernels import completion, multifrontal
from tangents.matrices.sparse.matrix import AbstractSparse, SparseMatrix, read_values, symmetrised
from tangents.matrices.sparse.patterns import SparsePattern

_BY_FACTOR = ["solve_columns", "logdet", "inverse_bands", "root", "cholesky"]


def _counts(pattern: SparsePattern, dtype: Any) -> np.ndarray:
    """How many entries each value fills."""
    return np.where(pattern.rows == pattern.columns, 1, 2).astype(dtype)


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
