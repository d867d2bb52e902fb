"""A triangular band, and what it shares with a symmetric one."""

import abc
from dataclasses import replace
from typing import Any, NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import plus
from tangents.kernels.units import reciprocal, sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import AbstractLinearMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.kernels import band_factor, banded
from tangents.matrices.dense.triangular import fits_in_triangle, refuse_factor
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field


def as_bands(bands: Any) -> Array:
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
        self.bands, self.lower = as_bands(bands), bool(lower)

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


def sum_of_bands(A: AbstractBanded, B: AbstractMatrix, width: int) -> Array:
    width = max(width, A.bands.shape[-2] - 1)
    return plus(banded.widened(A.bands, width), B.lower_bands(width))


@built_in("add", TriangularBanded, AbstractMatrix, BY_CLASS)
def _add_to_triangle(A: TriangularBanded, B: AbstractMatrix) -> Any:
    width = B.matrix_traits.half_bandwidth
    if width is None or not fits_in_triangle(B, A.lower):
        return NotImplemented
    return TriangularBanded(sum_of_bands(A, B if A.lower else B.transpose(), width), A.lower)


register(AbstractBanded, mask=lambda g: jax.tree.map(banded.masked, g))
