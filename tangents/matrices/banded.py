"""Banded matrices: symmetric ones, and their triangular factors."""

import abc
from dataclasses import replace
from typing import Any, NoReturn, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.core.errors import TangentError
from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import cast, nan_unless, plus, squared_magnitude, times, varying_like
from tangents.kernels.bands import band_factor, band_pivoting, banded
from tangents.kernels.singularity import most_negative_eigenvalue
from tangents.kernels.units import (
    power_of_two,
    reciprocal,
    sum_of_logs,
    unit_if_harmless,
    unit_of_deviation,
    unit_of_variance,
)
from tangents.matrices.abstract.base import AbstractMatrix, AbstractPDMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.abstract.linear import AbstractLinearMatrix, is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field
from tangents.matrices.triangular import fits_in_triangle, refuse_factor


def _as_bands(bands: Any) -> Array:
    bands = as_field(bands, "bands", "p + 1, n")
    if not 1 <= bands.shape[-2] <= bands.shape[-1]:
        raise TangentError(
            f"bands must have shape (..., p + 1, n) with 0 <= p < n, one row for each band, but "
            f"has shape {bands.shape}. If the bands are its columns, transpose it."
        )
    return bands


class AbstractBanded(AbstractLinearMatrix):
    bands: Array

    leaf_ranks = {"bands": 2}
    method_costs = {"*": Cost.LINEAR}
    has_direct_solve = True

    @abc.abstractmethod
    def _sides(self) -> tuple[Array, Array]:
        """The lower bands of one matrix, and the lower bands of its transpose."""

    def to_dense(self) -> Array:
        return self.entries(*jnp.indices(self.matrix_shape))

    def matmul_columns(self, x: Array) -> Array:
        return banded.multiply(*self._sides(), x)

    def diagonal(self) -> Array:
        return self.bands[0]

    def entries(self, rows: Array, columns: Array) -> Array:
        return banded.entries(*self._sides(), rows, columns)

    def lower_bands(self, width: int) -> Array:
        return banded.widened(self._sides()[0], width)[: width + 1]

    def _packing(self) -> packing.Packing:
        return packing.Packing(self.bands.shape, lambda k, j: k + j < self.bands.shape[1])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.bands.shape[-1], self.bands.shape[-1]

    @property
    def matrix_traits(self) -> Traits:
        return Traits(linear=True, half_bandwidth=self.bands.shape[-2] - 1)


@final
class TriangularBanded(AbstractBanded):
    """The lower triangular matrix whose entry (i + k, i) is `bands[k, i]`, or its transpose.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.TriangularBanded([[1, 2], [3, 0]])).tolist()
        [[1.0, 0.0], [3.0, 2.0]]
    """

    lower: bool = eqx.field(static=True)

    def __init__(self, bands: ArrayInput, lower: bool = True):
        self.bands, self.lower = _as_bands(bands), bool(lower)

    def _sides(self) -> tuple[Array, Array]:
        bands = banded.masked(self.bands)
        return (bands, bands[:1]) if self.lower else (bands[:1], bands)

    def solve_columns(self, x: Array) -> Array:
        return band_factor.solve_triangular(banded.masked(self.bands), x, self.lower)

    def logdet(self) -> Array:
        return sum_of_logs(self.bands[0])

    def inverse_diagonal(self) -> Array:
        return reciprocal(self.bands[0])

    def transpose(self) -> AbstractMatrix:
        return TriangularBanded(self.bands, not self.lower)

    @property
    def matrix_traits(self) -> Traits:
        return replace(super().matrix_traits, triangle="lower" if self.lower else "upper")

    def to_free(self) -> Array:
        return self._packing().pack(self.bands)

    def from_free(self, free: Array) -> "TriangularBanded":
        return TriangularBanded(self._packing().unpack(free), self.lower)

    def free_log_jacobian(self, free: Array) -> Array:
        return jnp.zeros((), free.dtype)

    @whole_batch()
    def covariance_form(self) -> NoReturn:
        refuse_factor(self)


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
        self.bands = _as_bands(bands)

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
class FactorisedBand(AbstractFactorised):
    """A `SymmetricBanded` as a covariance reads it: by Cholesky, which needs no pivoting."""

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 2, "unit": 1}

    @staticmethod
    def on_both_sides(matrix: SymmetricBanded, scale: Array) -> SymmetricBanded:
        return SymmetricBanded(banded.scaled_on_both_sides(matrix.bands, scale))

    @staticmethod
    def checked_factor(matrix: SymmetricBanded) -> tuple[Array, Array]:
        return band_factor.checked_factor(matrix.bands)

    def logdet_in_units(self, matrix: SymmetricBanded) -> Array:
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


def _sum_of_bands(A: AbstractBanded, B: AbstractMatrix, width: int) -> Array:
    width = max(width, A.bands.shape[-2] - 1)
    return plus(banded.widened(A.bands, width), B.lower_bands(width))


@built_in("add", SymmetricBanded, AbstractMatrix, BY_CLASS)
def _add_to_symmetric(A: SymmetricBanded, B: AbstractMatrix) -> Any:
    traits = B.matrix_traits
    if traits.half_bandwidth is None or not traits.symmetric:
        return NotImplemented
    return SymmetricBanded(_sum_of_bands(A, B, traits.half_bandwidth))


@built_in("add", TriangularBanded, AbstractMatrix, BY_CLASS)
def _add_to_triangle(A: TriangularBanded, B: AbstractMatrix) -> Any:
    width = B.matrix_traits.half_bandwidth
    if width is None or not fits_in_triangle(B, A.lower):
        return NotImplemented
    return TriangularBanded(_sum_of_bands(A, B if A.lower else B.transpose(), width), A.lower)


@built_in("congruence", SymmetricBanded, AbstractMatrix, BY_CLASS)
def _rescale(A: SymmetricBanded, B: AbstractMatrix) -> Any:
    if not (B.matrix_traits.diagonal and B.matrix_traits.hermitian):
        return NotImplemented
    return SymmetricBanded(vectorize(banded.scaled_on_both_sides, 2, 1)(A.bands, B.diagonal()))


register(AbstractBanded, mask=lambda g: jax.tree.map(banded.masked, g))
