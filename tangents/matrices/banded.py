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
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix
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
        return jnp.sum(jnp.log(jnp.abs(self.bands[0])))

    def inverse_diagonal(self) -> Array:
        return 1 / self.bands[0]

    def transpose(self) -> AbstractMatrix:
        return TriangularBanded(self.bands, not self.lower)

    def _definite(self) -> NoReturn:
        refuse_factor(self)


class AbstractSymmetricBanded(AbstractBanded):
    def _sides(self) -> tuple[Array, Array]:
        bands = banded.masked(self.bands)
        return bands, bands

    def cholesky(self) -> AbstractMatrix:
        factor = banded.cholesky(banded.masked(self.bands.real))
        return TriangularBanded(cast(factor, self.dtype))

    def transpose(self) -> AbstractMatrix:
        return self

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
        def solve(_: object, b: Array) -> Array:
            upper, right = banded.eliminate_with_pivoting(banded.masked(self.bands), b)
            return banded.solve_triangular(upper, right, lower=False)

        x = x * jnp.ones_like(self.bands[0, 0])  # under `shard_map`, vary wherever the bands do
        return jax.lax.custom_linear_solve(self.matmul_columns, x, solve, symmetric=True)

    def logdet(self) -> Array:
        no_columns = jnp.zeros_like(self.bands, shape=(self._size[0], 0))
        upper, _ = banded.eliminate_with_pivoting(banded.masked(self.bands), no_columns)
        return jnp.sum(jnp.log(jnp.abs(upper[0])))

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


register(AbstractBanded, mask=lambda g: jax.tree.map(banded.masked, g))
