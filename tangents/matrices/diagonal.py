"""Diagonal matrices, and multiples of the identity."""

import operator
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.kernels.arrays import cast, diagonal_matrix, nan_unless
from tangents.kernels.units import power_of_two, quotient, reciprocal, sum_of_logs, unit_of_variance
from tangents.matrices.base import AbstractMatrix, Balanced
from tangents.matrices.inputs import as_field
from tangents.matrices.linear import AbstractLinearMatrix


class AbstractDiagonal(AbstractLinearMatrix):
    """Everything follows from `diagonal`, or from a function of each stored number."""

    def to_dense(self) -> Array:
        return diagonal_matrix(self.diagonal())

    def matmul_columns(self, x: Array) -> Array:
        return self.diagonal()[:, None] * x

    def solve_columns(self, x: Array) -> Array:
        return quotient(x, self.diagonal()[:, None])

    def logdet(self) -> Array:
        return sum_of_logs(self.diagonal())

    def inverse_diagonal(self) -> Array:
        return reciprocal(self.diagonal())

    def entries(self, rows: Array, columns: Array) -> Array:
        return jnp.where(rows == columns, self.diagonal()[rows], 0)

    def cholesky(self) -> AbstractMatrix:
        return jax.tree.map(lambda x: cast(jnp.sqrt(x.real), x.dtype), self)

    def transpose(self) -> AbstractMatrix:
        return self

    @property
    def _is_hermitian(self) -> bool:
        return self._is_real

    def _inverted(self) -> AbstractMatrix:
        return jax.tree.map(reciprocal, self)

    def _is_semidefinite(self) -> Array:
        (stored,) = jax.tree.leaves(self)
        return jnp.all(jnp.isfinite(stored) & (stored.real >= 0))

    def _balanced(self) -> Balanced:
        (stored,) = jax.tree.leaves(self)
        unit, n = unit_of_variance(stored), self._size[0]
        matrix = jax.tree.map(lambda x: x * power_of_two(-2 * unit, x.dtype), self)
        total = jnp.sum(unit, dtype=stored.real.dtype) * (1 if stored.ndim else float(n))
        return Balanced(matrix, jnp.broadcast_to(unit, (n,)), total)

    def _definite(self) -> AbstractMatrix:
        (rank,) = self.leaf_ranks.values()

        def checked(x: Array) -> Array:
            ok = jnp.all(jnp.isfinite(x) & (x.real > 0), axis=range(-rank, 0), keepdims=True)
            return cast(nan_unless(ok, x.real), x.dtype)

        return jax.tree.map(checked, self)


@final
class Diagonal(AbstractDiagonal):
    """The diagonal matrix with entries `diag`, of shape `(..., n)`."""

    diag: Array

    leaf_ranks = {"diag": 1}

    def __init__(self, diag: Any):
        self.diag = as_field(diag, "Diagonal's diag", "n")

    def diagonal(self) -> Array:
        return self.diag

    @property
    def _size(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]


@final
class ScaledIdentity(AbstractDiagonal):
    """`scale`, of shape `(...)`, times the n × n identity."""

    scale: Array
    n: int = eqx.field(static=True)

    leaf_ranks = {"scale": 0}

    def __init__(self, scale: Any, n: int):
        self.scale = as_field(scale, "ScaledIdentity's scale", "")
        if isinstance(n, jax.core.Tracer) or not hasattr(n, "__index__") or n < 1:
            raise TangentError(
                f"ScaledIdentity's n must be a positive integer that is known while tracing, but "
                f"is {n!r}. The scale comes first: ScaledIdentity(scale, n)."
            )
        self.n = operator.index(n)

    def diagonal(self) -> Array:
        return jnp.broadcast_to(self.scale, (self.n,))

    def logdet(self) -> Array:
        return self.n * jnp.log(jnp.abs(self.scale))

    def trace(self) -> Array:
        return self.n * self.scale

    @property
    def _size(self) -> tuple[int, int]:
        return self.n, self.n

    @property
    def _fields_are_entries(self) -> bool:
        return False

    def _per_entry(self) -> Any:
        return ScaledIdentity(self.scale / self.n, self.n)
