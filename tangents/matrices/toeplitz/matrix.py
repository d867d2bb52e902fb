"""A symmetric matrix that is constant along its diagonals."""

from math import log
from typing import Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.kernels.arrays import plus, times
from tangents.kernels.units import unit_if_harmless, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import AbstractLinearMatrix, is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.toeplitz.factor import FactorisedToeplitz
from tangents.matrices.toeplitz.kernels import schur, spectra

_BY_FACTOR = ("solve_columns", "logdet", "inverse_bands", "inverse_entries", "cholesky")


@final
class Toeplitz(AbstractLinearMatrix):
    """The symmetric matrix whose first column is `column`, of shape `(..., n)`.

    It is the covariance of a stationary series at evenly spaced times. A product costs O(n log n).
    Solves, `logdet` and samples are exact, in O(n²) time and with no n × n array. They raise, or
    give NaN when traced, unless it is positive definite. Those of a complex matrix form it densely.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.logdet(tg.Toeplitz([2, 1, 0]))), 4)  # log 4
        1.3863
    """

    column: Array
    leaf_ranks = {"column": 1}
    method_costs = {"*": Cost.LINEAR} | dict.fromkeys(_BY_FACTOR, Cost.CHUNKED)
    has_direct_solve = True

    def __init__(self, column: ArrayInput):
        self.column = as_field(column, "Toeplitz's column", "n")
        if not self.column.shape[-1]:
            raise TangentError("Toeplitz's column is empty. Give it at least the variance.")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.column.shape[-1], self.column.shape[-1]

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

    def cost_of(self, method: str) -> Cost:
        return Cost.DENSE if method in _BY_FACTOR and not is_real(self) else super().cost_of(method)

    def to_dense(self) -> Array:
        return self.entries(*jnp.indices(self.matrix_shape))

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.column[jnp.abs(rows - columns)]

    def diagonal(self) -> Array:
        return jnp.broadcast_to(self.column[0], self.column.shape)

    def matmul_columns(self, x: Array) -> Array:
        return spectra.multiply(self.column, x)

    def covariance_form(self) -> FactorisedToeplitz:
        return FactorisedToeplitz.of(Toeplitz(self.column.real))

    def _solver(self) -> AbstractMatrix:
        return self.covariance_form() if is_real(self) else as_matrix(self.checked_dense())

    def solve_columns(self, x: Array) -> Array:
        return self._solver().solve_columns(x)

    def logdet(self) -> Array:
        return self._solver().logdet()

    def inverse_bands(self, width: int) -> Array:
        return self._solver().inverse_bands(width)

    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        return self._solver().inverse_entries(rows, columns)

    def cholesky(self) -> AbstractMatrix:
        return self.covariance_form().cholesky()

    def semidefiniteness(self) -> Array:
        return self.covariance_form().semidefiniteness()

    def per_entry(self) -> Self:
        n = self.matrix_shape[0]
        counts = jnp.where(jnp.arange(n) == 0, n, 2 * (n - jnp.arange(n))).astype(self.dtype)
        return jax.tree.map(lambda x: times(x, 1 / counts), self)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_variance(self.column[0])
        unit = unit_if_harmless(unit, self.column * power_of_two(-2 * unit, self.dtype))
        matrix = Toeplitz(self.column * power_of_two(-2 * unit, self.dtype))
        return Balanced.of(matrix, jnp.broadcast_to(unit, self.column.shape))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        return Toeplitz(self.column[: len(indices)]) if isinstance(indices, range) else None

    def to_free(self) -> Array:
        """The logarithm of the variance, and then the atanh of each partial autocorrelation."""
        reflections = schur.reflections_of(self.column / self.column[0])
        return jnp.append(jnp.log(self.column[:1]), jnp.arctanh(reflections))

    def from_free(self, free: Array) -> "Toeplitz":
        return Toeplitz(jnp.exp(free[0]) * schur.correlations_of(jnp.tanh(free[1:])))

    def free_log_jacobian(self, free: Array) -> Array:
        """Entry k moves with its reflection at the rate of the variance that the earlier leave."""
        log_shares = 2 * (log(2) - jnp.logaddexp(free[1:], -free[1:]))  # log (1 − tanh²)
        counts = jnp.arange(len(free) - 1, 0, -1, dtype=free.dtype)
        return len(free) * free[0] + jnp.sum(counts * log_shares)


@built_in("add", Toeplitz, Toeplitz | ScaledIdentity, BY_CLASS)
def _add(A: Toeplitz, B: Toeplitz | ScaledIdentity) -> AbstractMatrix:
    if isinstance(B, Toeplitz):
        return Toeplitz(plus(A.column, B.column))
    return Toeplitz(plus(A.column, times(B.scale[..., None], jnp.eye(1, B.n, dtype=B.dtype)[0])))
