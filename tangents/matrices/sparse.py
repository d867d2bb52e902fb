"""JAX's `BCOO`, behind the matrix interface."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jaxtyping import Array

from tangents.kernels.arrays import times
from tangents.matrices.base import AbstractMatrix


def is_sparse_matrix(x: Any) -> bool:
    return isinstance(x, BCOO) and x.ndim == x.n_sparse == 2


@final
class Sparse(AbstractMatrix):
    """Used inside the library only. Repeated places add up, as they do in `BCOO`."""

    data: Array
    rows: Array
    columns: Array
    size: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def of(cls, x: BCOO) -> "Sparse":
        rows, columns = x.indices.T.astype(int)
        inside = (rows < x.shape[0]) & (columns < x.shape[1])  # BCOO pads with places outside
        data = x.data if jnp.issubdtype(x.dtype, jnp.inexact) else x.data.astype(float)
        data, rows, columns = (jnp.where(inside, part, 0) for part in (data, rows, columns))
        return cls(data, rows, columns, (x.shape[0], x.shape[1]))

    def to_dense(self) -> Array:
        return jnp.zeros(self.size, self.data.dtype).at[self.rows, self.columns].add(self.data)

    def matmul_columns(self, x: Array) -> Array:
        terms = times(self.data[:, None], x[self.columns])
        return jnp.zeros((self.size[0], x.shape[1]), terms.dtype).at[self.rows].add(terms)

    def lower_bands(self, width: int) -> Array:
        offsets = jnp.where(self.rows < self.columns, width + 1, self.rows - self.columns)
        bands = jnp.zeros((width + 1, min(self.size)), self.data.dtype)
        return bands.at[offsets, self.columns].add(self.data, mode="drop")

    def diagonal(self) -> Array:
        return self.lower_bands(0)[0]

    def transpose(self) -> AbstractMatrix:
        return Sparse(self.data, self.columns, self.rows, self.size[::-1])

    @property
    def _size(self) -> tuple[int, int]:
        return self.size

    def _conj(self) -> AbstractMatrix:
        return Sparse(self.data.conj(), self.rows, self.columns, self.size)
