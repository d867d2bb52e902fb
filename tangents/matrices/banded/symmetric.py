"""A symmetric band, stored as itself or as its Cholesky factor."""

from dataclasses import replace
from typing import Any, Self, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.kernels import packing
from tangents.kernels.arrays import cast, times, varying_like
from tangents.kernels.singularity import most_negative_eigenvalue
from tangents.kernels.units import (
    unit_if_harmless,
    unit_of_deviation,
    unit_of_variance,
)
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.factor import FactorisedBand
from tangents.matrices.banded.kernels import band_factor, band_pivoting, banded
from tangents.matrices.banded.triangular import (
    AbstractBanded,
    TriangularBanded,
    as_bands,
    sum_of_bands,
)
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput


@final
class SymmetricBanded(AbstractBanded):
    """The symmetric matrix in which `bands[k, i]` is entry (i + k, i) and its mirror.

    This is SciPy's lower form: `bands` has shape `(..., p + 1, n)`, and the last k entries of
    row k are not read. The matrix need not be definite unless it serves as a covariance.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.SymmetricBanded([[2, 2], [-1, 0]])).tolist()
        [[2.0, -1.0], [-1.0, 2.0]]
    """

    def __init__(self, bands: ArrayInput):
        self.bands = as_bands(bands)

    def _sides(self) -> tuple[Array, Array]:
        bands = banded.masked(self.bands)
        return bands, bands

    def cholesky(self) -> AbstractMatrix:
        return self.covariance_form().cholesky()

    @property
    def matrix_traits(self) -> Traits:
        real = is_real(self)
        return replace(
            super().matrix_traits, symmetric=True, hermitian=real, taken_as_definite=real
        )

    def _in_units(self, unit: Array) -> Array:
        return banded.scaled_on_both_sides(self.bands, power_of_two(-unit, self.dtype))

    def semidefiniteness(self) -> Array:
        bands = self._in_units(unit_of_variance(self.bands[0])).real
        lifted = bands.at[0].add(most_negative_eigenvalue(bands, 2 * len(bands) - 1))
        return jnp.all(jnp.isfinite(band_factor.cholesky(lifted)))

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_variance(self.bands[0])
        unit = unit_if_harmless(unit, self._in_units(unit))
        return Balanced.of(jax.tree.map(lambda _: self._in_units(unit), self), unit)

    def per_entry(self) -> Self:
        counts = jnp.minimum(jnp.arange(self.bands.shape[-2]) + 1, 2).astype(self.dtype)
        return jax.tree.map(lambda bands: times(1 / counts[:, None], bands), self)

    def matmul_columns(self, x: Array) -> Array:
        return banded.symmetric_product(self.bands, x)

    def solve_columns(self, x: Array) -> Array:
        # Pivoting picks the largest entry, which is right only if all have the same units.
        balanced: Any = self.balanced_form()
        scale = power_of_two(-balanced.unit, x.dtype)[:, None]

        def solve(_: object, b: Array) -> Array:
            return band_pivoting.solve(balanced.matrix.bands, b)

        x = varying_like(x, self.bands)
        product = balanced.matrix.matmul_columns
        return scale * jax.lax.custom_linear_solve(product, scale * x, solve, symmetric=True)

    def logdet(self) -> Array:
        balanced: Any = self.balanced_form()
        return band_pivoting.logdet(balanced.matrix.bands) + balanced.logdet_of_units()

    def inverse_bands(self, width: int) -> Array:
        # The gradient of logdet is the inverse, projected onto the bands.
        wide = SymmetricBanded(banded.widened(self.bands, min(width, self.matrix_shape[0] - 1)))
        bands = jax.grad(lambda A: A.logdet())(wide).per_entry().bands
        return banded.widened(bands, width)[: width + 1]

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        if not isinstance(indices, range):
            return None
        return SymmetricBanded(self.bands[: len(indices), indices.start : indices.stop])

    def covariance_form(self) -> AbstractMatrix:
        return FactorisedBand.of(SymmetricBanded(cast(self.bands.real, self.dtype)))

    def _packing(self) -> packing.Packing:
        return super()._packing()._replace(is_pivot=lambda k, _: k == 0)

    def to_free(self) -> Array:
        """The bands of the Cholesky factor, with logarithms on its diagonal."""
        return self._packing().pack(self.cholesky().lower_bands(len(self.bands) - 1))

    def from_free(self, free: Array) -> "SymmetricBanded":
        return SymmetricBanded(banded.gram(self._packing().unpack(free)))

    def free_log_jacobian(self, free: Array) -> Array:
        return self._packing().log_jacobian_of_square(free)


@final
class BandedCholesky(AbstractPDMatrix):
    """L Lᵀ, from the bands of a real L. KL reads a user's type with such a factor as this."""

    factor: Array

    leaf_ranks = {"factor": 2}
    conjugates_by_field = True
    method_costs = {"*": Cost.LINEAR}

    def to_dense(self) -> Array:
        return self._product().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._product().matmul_columns(x)

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._product().entries(rows, columns)

    def inverse_bands(self, width: int) -> Array:
        return band_factor.inverse_bands(banded.widened(banded.masked(self.factor), width))[
            : width + 1
        ]

    def cholesky(self) -> AbstractMatrix:
        return TriangularBanded(banded.masked(self.factor) * jnp.sign(self.factor[:1]))

    def _product(self) -> AbstractMatrix:
        return SymmetricBanded(banded.gram(banded.masked(self.factor)))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.factor.shape[-1], self.factor.shape[-1]

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_deviation(self.factor[0])
        factor = banded.scaled_rows(self.factor, power_of_two(-unit, self.dtype))
        return Balanced.of(BandedCholesky(factor), unit)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return BandedCholesky(times(root[..., None, None], self.factor))


@built_in("add", SymmetricBanded, AbstractMatrix, BY_CLASS)
def _add_to_symmetric(A: SymmetricBanded, B: AbstractMatrix) -> Any:
    traits = B.matrix_traits
    if traits.half_bandwidth is None or not traits.symmetric:
        return NotImplemented
    return SymmetricBanded(sum_of_bands(A, B, traits.half_bandwidth))


@built_in("congruence", SymmetricBanded, AbstractMatrix, BY_CLASS)
def _rescale(A: SymmetricBanded, B: AbstractMatrix) -> Any:
    if not (B.matrix_traits.diagonal and B.matrix_traits.hermitian):
        return NotImplemented
    return SymmetricBanded(vectorize(banded.scaled_on_both_sides, 2, 1)(A.bands, B.diagonal()))
