"""A low-rank matrix plus a diagonal of any sign, for a sum that is not known to be definite."""

from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, cast, matmul, squared_magnitude
from tangents.kernels.linalg import general
from tangents.kernels.units import sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.low_rank.thin import Thin


@final
class SignedLowRank(AbstractMatrix):
    """U Uᴴ + diag. As a covariance, it is the `LowRankPlusDiagonal` with these fields.

    A solve takes z = Uᴴ x as further unknowns, and eliminates each x by dividing by its diagonal
    entry. That loses digits where the entry is small beside its row of U. An invertible matrix of
    rank k has at most k such entries, and those stay in a small dense system with z.
    """

    factor: Array
    diag: Array

    leaf_ranks = {"factor": 2, "diag": 1}
    method_costs = {"*": Cost.LINEAR}
    matrix_traits = Traits(hermitian=True)
    conjugates_by_field = has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    def _thin(self) -> Thin:
        return Thin(self.factor, self.factor.conj(), cast(self.diag.real, self.dtype))

    def _reduced(self) -> tuple[Array, Array, Array]:
        """The rows that stay, the reciprocals of the other entries, and the small system."""
        U, d = cast(self.factor, self.dtype), self.diag.real
        weight = lax.stop_gradient(jnp.sum(squared_magnitude(U), axis=1) / jnp.abs(d))
        kept = lax.top_k(jnp.nan_to_num(weight), min(U.shape))[1]
        reciprocals = cast((1 / d.at[kept].set(1)).at[kept].set(0), self.dtype)
        corner = -jnp.eye(U.shape[1], dtype=U.dtype) - matmul(adjoint(U), reciprocals[:, None] * U)
        system = jnp.block(
            [[jnp.diag(cast(d[kept], U.dtype)), U[kept]], [adjoint(U[kept]), corner]]
        )
        return kept, reciprocals, system

    def to_dense(self) -> Array:
        return self._thin().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._thin().matmul_columns(x)

    def diagonal(self) -> Array:
        return self._thin().diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._thin().entries(rows, columns)

    def solve_columns(self, x: Array) -> Array:
        kept, reciprocals, system = self._reduced()

        def once(b: Array) -> Array:
            right = jnp.vstack([b[kept], -matmul(adjoint(self.factor), reciprocals[:, None] * b)])
            own, z = jnp.split(general.solve(system, right), [len(kept)])
            return (reciprocals[:, None] * (b - matmul(self.factor, z))).at[kept].add(own)

        found = once(x)
        return found + once(x - self.matmul_columns(found))

    def logdet(self) -> Array:
        kept, _, system = self._reduced()
        return sum_of_logs(self.diag.real.at[kept].set(1)) + general.logdet(system)

    def covariance_form(self) -> AbstractMatrix:
        return LowRankPlusDiagonal(self.factor, self.diag)
