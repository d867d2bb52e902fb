"""The Cholesky factorisation of a symmetric band."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import cast, nan_unless, squared_magnitude
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.banded.kernels import band_factor, banded
from tangents.matrices.banded.triangular import TriangularBanded


@final
class FactorisedBand(AbstractFactorised):
    """A `SymmetricBanded` as a covariance reads it: by Cholesky, which needs no pivoting."""

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 2, "unit": 1}

    @staticmethod
    def on_both_sides(matrix: Any, scale: Array) -> Any:
        return type(matrix)(banded.scaled_on_both_sides(matrix.bands, scale))

    @staticmethod
    def checked_factor(matrix: Any) -> tuple[Array, Array]:
        return band_factor.checked_factor(matrix.bands)

    def logdet_in_units(self, matrix: Any) -> Array:
        return band_factor.logdet(matrix.bands, self.factor)

    def substitute(self, b: Array) -> Array:
        return band_factor.substitute(self.factor, b)

    def _moving_factor(self) -> tuple[Array, Array]:
        matrix, unit = self.in_units()
        return nan_unless(self.valid, band_factor.moving_factor(matrix.bands, self.factor)), unit

    def cholesky(self) -> AbstractMatrix:
        factor, unit = self._moving_factor()
        factor = banded.scaled_rows(factor, power_of_two(unit, factor.dtype))
        return TriangularBanded(cast(factor, self.dtype))

    def invquad_columns(self, x: Array) -> Array:
        return jnp.sum(squared_magnitude(self.cholesky().solve_columns(x)), axis=0)

    def inverse_bands(self, width: int) -> Array:
        factor, unit = self._moving_factor()
        inverse = band_factor.inverse_in_units(banded.widened(factor, width))[: width + 1]
        inverse = banded.scaled_on_both_sides(inverse, power_of_two(-unit, factor.dtype))
        return cast(inverse, self.dtype)
