"""Banded matrices: symmetric ones, and their triangular factors."""

import abc
from typing import Any, NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.registry import register
from tangents.kernels import banded
from tangents.kernels.arrays import cast, times
from tangents.kernels.triangular import rounding_allowance
from tangents.kernels.units import (
    if_harmless,
    power_of_two,
    reciprocal,
    sum_of_logs,
    unit_of_deviation,
    unit_of_variance,
)
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix, Balanced
from tangents.matrices.inputs import as_field
from tangents.matrices.linear import AbstractLinearMatrix
from tangents.matrices.triangular import refuse_factor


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

    @abc.abstractmethod
    def _sides(self) -> tuple[Array, Array]:
        """The lower bands of one matrix, and those of its transpose."""

    def to_dense(self) -> Array:
        return self.entries(*jnp.indices(self._size))

    def matmul_columns(self, x: Array) -> Array:
        return banded.multiply(*self._sides(), x)

    def diagonal(self) -> Array:
        return self.bands[0]

    def entries(self, rows: Array, columns: Array) -> Array:
        return banded.entries(*self._sides(), rows, columns)

    def lower_bands(self, width: int) -> Array:
        return banded.widened(self._sides()[0], width)[: width + 1]

    @property
    def _size(self) -> tuple[int, int]:
        return self.bands.shape[-1], self.bands.shape[-1]

    @property
    def _fields_are_entries(self) -> bool:
        return False


@final
class TriangularBanded(AbstractBanded):
    """The lower triangular matrix whose entry (i + k, i) is `bands[k, i]`, or its transpose."""

    lower: bool = eqx.field(static=True)

    def __init__(self, bands: Any, lower: bool = True):
        self.bands, self.lower = _as_bands(bands), bool(lower)

    def _sides(self) -> tuple[Array, Array]:
        bands = banded.masked(self.bands)
        return (bands, bands[:1]) if self.lower else (bands[:1], bands)

    def solve_columns(self, x: Array) -> Array:
        return banded.solve_triangular(banded.masked(self.bands), x, self.lower)

    def logdet(self) -> Array:
        return sum_of_logs(self.bands[0])

    def inverse_diagonal(self) -> Array:
        return reciprocal(self.bands[0])

    def transpose(self) -> AbstractMatrix:
        return TriangularBanded(self.bands, not self.lower)

    def _definite(self) -> NoReturn:
        refuse_factor(self)


class AbstractSymmetricBanded(AbstractBanded):
    def _sides(self) -> tuple[Array, Array]:
        bands = banded.masked(self.bands)
        return bands, bands

    def cholesky(self) -> AbstractMatrix:
        unit = unit_of_variance(self.bands[0])
        factor = cast(banded.cholesky(self._in_units(unit).real), self.dtype)
        return TriangularBanded(banded.scaled_rows(factor, power_of_two(unit, self.dtype)))

    def transpose(self) -> AbstractMatrix:
        return self

    def _in_units(self, unit: Array) -> Array:
        return banded.scaled_on_both_sides(self.bands, power_of_two(-unit, self.dtype))

    def _is_semidefinite(self) -> Array:
        bands = self._in_units(unit_of_variance(self.bands[0])).real
        lifted = bands.at[0].add(rounding_allowance(bands, 2 * len(bands) - 1))
        return jnp.all(jnp.isfinite(banded.cholesky(lifted)))

    def _balanced(self) -> Balanced:
        unit = unit_of_variance(self.bands[0])
        unit = if_harmless(unit, self._in_units(unit))
        return Balanced.of(jax.tree.map(lambda _: self._in_units(unit), self), unit)

    def _per_entry(self) -> Any:
        counts = jnp.minimum(jnp.arange(self.bands.shape[-2]) + 1, 2).astype(self.dtype)
        return jax.tree.map(lambda bands: times(1 / counts[:, None], bands), self)


@final
class SymmetricBanded(AbstractSymmetricBanded):
    """The symmetric matrix in which `bands[k, i]` is entry (i + k, i) and its mirror.

    This is SciPy's lower form: `bands` has shape `(..., p + 1, n)`, and the last k entries of
    row k are not read. The matrix need not be definite unless it serves as a covariance.
    """

    def __init__(self, bands: Any):
        self.bands = _as_bands(bands)

    def solve_columns(self, x: Array) -> Array:
        # Pivoting compares entries, so it must see them in comparable units.
        balanced: Any = self._balanced()
        scale = power_of_two(-balanced.unit, x.dtype)[:, None]

        def solve(_: object, b: Array) -> Array:
            upper, right = banded.eliminate_with_pivoting(balanced.matrix.bands, b)
            return banded.solve_triangular(upper, right, lower=False)

        x = x * jnp.ones_like(self.bands[0, 0])  # under `shard_map`, vary wherever the bands do
        product = balanced.matrix.matmul_columns
        return scale * jax.lax.custom_linear_solve(product, scale * x, solve, symmetric=True)

    def logdet(self) -> Array:
        balanced: Any = self._balanced()
        no_columns = jnp.zeros_like(self.bands, shape=(self._size[0], 0))
        upper, _ = banded.eliminate_with_pivoting(balanced.matrix.bands, no_columns)
        return sum_of_logs(upper[0]) + balanced.logdet_of_units()

    def inverse_bands(self, width: int) -> Array:
        # The gradient of logdet is the inverse, projected onto the bands.
        wide = SymmetricBanded(banded.widened(self.bands, min(width, self._size[0] - 1)))
        bands = jax.grad(lambda A: A.logdet())(wide)._per_entry().bands
        return banded.widened(bands, width)[: width + 1]

    @property
    def _is_hermitian(self) -> bool:
        return self._is_real

    def _definite(self) -> AbstractMatrix:
        return DefiniteBanded(cast(self.bands.real, self.dtype))


@final
class DefiniteBanded(AbstractSymmetricBanded, AbstractPDMatrix):
    """A `SymmetricBanded` as a covariance reads it: by Cholesky, which needs no pivoting."""

    def inverse_bands(self, width: int) -> Array:
        factor = self.cholesky().lower_bands(max(width, len(self.bands) - 1))
        return banded.inverse_bands(factor)[: width + 1]


@final
class BandedCholesky(AbstractPDMatrix):
    """L Lᵀ, from the bands of a real L. KL reads a user's type with such a factor as this."""

    factor: Array

    leaf_ranks = {"factor": 2}
    _is_builtin = True

    def to_dense(self) -> Array:
        return self._product().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._product().matmul_columns(x)

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._product().entries(rows, columns)

    def inverse_bands(self, width: int) -> Array:
        return banded.inverse_bands(banded.widened(banded.masked(self.factor), width))[: width + 1]

    def cholesky(self) -> AbstractMatrix:
        return TriangularBanded(banded.masked(self.factor) * jnp.sign(self.factor[:1]))

    def _product(self) -> AbstractMatrix:
        return SymmetricBanded(banded.gram(banded.masked(self.factor)))

    @property
    def _size(self) -> tuple[int, int]:
        return self.factor.shape[-1], self.factor.shape[-1]

    def _balanced(self) -> Balanced:
        unit = unit_of_deviation(self.factor[0])
        factor = banded.scaled_rows(self.factor, power_of_two(-unit, self.dtype))
        return Balanced.of(BandedCholesky(factor), unit)

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        return BandedCholesky(times(root[..., None, None], self.factor))


register(AbstractBanded, mask=lambda g: jax.tree.map(banded.masked, g))
