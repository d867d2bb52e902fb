"""The factorisation of a Toeplitz matrix, and its Cholesky factor, which is never stored."""

from dataclasses import replace
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.exporting import register_for_export
from tangents.kernels.arrays import nan_unless
from tangents.kernels.linalg.triangular import cholesky
from tangents.kernels.singularity import least_definite_eigenvalue, most_negative_eigenvalue
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractFactorised, on_real_columns
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.toeplitz.kernels import schur, spectra


def _lifted(column: Array) -> Array:
    """A column whose first entry is near 1, with that raised by what rounding could take away."""
    return column.at[0].add(most_negative_eigenvalue(column, len(column)))


@final
class FactorisedToeplitz(AbstractFactorised):
    """A real `Toeplitz`, whose `factor` is the predictor and the pivots of `schur.py`."""

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 1, "unit": 1}

    @staticmethod
    def on_both_sides(matrix: Any, scale: Array) -> Any:
        return jax.tree.map(lambda column: scale[0] * column * scale[0], matrix)

    @staticmethod
    def checked_factor(matrix: Any) -> tuple[list[Array], Array]:
        # The predictor is a row of L⁻¹, so the least eigenvalue is at most 1 over its squared norm.
        predictor, pivots = schur.predictor_and_pivots(matrix.column)
        size = matrix.column[0] * jnp.sum(predictor * predictor)
        is_clear = size * least_definite_eigenvalue(size) < 1
        return [predictor, pivots], is_clear & jnp.all(pivots > 0)

    def substitute(self, b: Array) -> Array:
        return spectra.solve(self.in_units()[0].column, self.factor[0], b)

    def _predictor(self) -> Array:
        """In its units, and with derivatives."""
        matrix = self.balanced_form().matrix
        first = matrix.solve_columns(jnp.eye(self.matrix_shape[0], 1, dtype=self.dtype))[:, 0]
        return first * lax.rsqrt(first[0])

    def gradient_of_logdet(self) -> Array:
        """In the column, for the matrix in its units. It pairs with any column to give a trace."""
        sums = spectra.diagonal_sums(self._predictor())
        return jnp.where(jnp.arange(len(sums)) == 0, sums, 2 * sums)

    def logdet_in_units(self, matrix: Any) -> Array:
        return _logdet(self.balanced_form().matrix)

    def inverse_bands(self, width: int) -> Array:
        scale = power_of_two(-self.in_units()[1][0], self.dtype)
        return scale * spectra.inverse_bands(self._predictor(), width) * scale

    def cholesky(self) -> AbstractMatrix:
        return ToeplitzFactor(self, lower=True)

    def semidefiniteness(self) -> Array:
        """A smooth kernel is singular to rounding. It can still be sampled and conditioned."""
        column = _lifted(lax.stop_gradient(self.in_units()[0].column))
        return jnp.all(schur.predictor_and_pivots(column)[1] > 0)

    def sampling_root(self) -> AbstractMatrix:
        matrix, unit = self.in_units()
        column = jnp.where(self.valid, matrix.column, _lifted(matrix.column))
        matrix = self.on_both_sides(type(matrix)(column), power_of_two(unit, column.dtype))
        return replace(self, matrix=matrix, valid=jnp.ones_like(self.valid)).cholesky()


@lasting_jvp
def _logdet(A: FactorisedToeplitz) -> Array:
    return 2 * sum_of_logs(A.factor[1])


@_logdet.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _logdet(*primals), jnp.sum(primals[0].gradient_of_logdet() * tangents[0].matrix.column)


@final
class ToeplitzFactor(AbstractMatrix):
    """The Cholesky factor of a `Toeplitz`, or its transpose. Each product finds it again."""

    square: FactorisedToeplitz
    lower: bool = eqx.field(static=True)
    leaf_ranks = {"square": 2}
    method_costs = {"*": Cost.CHUNKED}
    has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.square.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return self.square.dtype

    @property
    def matrix_traits(self) -> Traits:
        return Traits(triangle="lower" if self.lower else "upper")

    def _in_units(self) -> tuple[Any, Array]:
        matrix, unit = self.square.in_units()
        return matrix, nan_unless(self.square.valid, power_of_two(unit[0], matrix.dtype))

    def to_dense(self) -> Array:
        matrix, scale = self._in_units()
        factor = scale * cholesky(matrix.to_dense())
        return factor if self.lower else factor.T

    def matmul_columns(self, x: Array) -> Array:
        matrix, scale = self._in_units()
        return on_real_columns(
            lambda x: scale * schur.times_factor(matrix.column, x, not self.lower), x
        )

    def solve_columns(self, x: Array) -> Array:
        """L⁻¹ is Lᵀ T⁻¹, and L⁻ᵀ is T⁻¹ L."""
        solve, multiply = self.square.solve_columns, self.transpose().matmul_columns
        return multiply(solve(x)) if self.lower else solve(multiply(x))

    def logdet(self) -> Array:
        return self.square.logdet() / 2

    def transpose(self) -> AbstractMatrix:
        return ToeplitzFactor(self.square, not self.lower)


register_for_export("tangents", [FactorisedToeplitz, ToeplitzFactor])
