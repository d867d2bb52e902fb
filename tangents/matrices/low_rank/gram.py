"""A low-rank covariance, stored as its factor alone."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.kinds import Sum
from tangents.core.registry import Shortcuts, register
from tangents.kernels.arrays import adjoint, matmul, nan_unless, squared_magnitude, times
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.rank import is_singular
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.table import BY_CLASS, BY_THIN_FACTORS, Plan, built_in
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal, joined_factors
from tangents.matrices.low_rank.thin import Thin, plan_by_thin_factors
from tangents.matrices.reading.inputs import ArrayInput, as_field, as_indices
from tangents.matrices.reading.operands import as_matrix


@final
class LowRank(AbstractMatrix):
    """U Uᴴ, for a `factor` U of shape `(..., n, k)`: a covariance that is singular if k < n.

    Its Gaussian is sampled as U z. Where it is singular, its solves and `logdet` are NaN, and it
    has no density, entropy or KL divergence.

    Examples:
        >>> import tangents as tg
        >>> tg.MvNormal(0, tg.LowRank([[1], [2]])).given([0], [3]).mean.tolist()
        [6.0]
    """

    factor: Array

    leaf_ranks = {"factor": 2}
    positive_fields = ()
    method_costs = {"*": Cost.LINEAR}
    matrix_traits = Traits(hermitian=True, may_be_singular=True)
    conjugates_by_field = has_direct_solve = True

    def __init__(self, factor: ArrayInput):
        self.factor = as_field(factor, "LowRank's factor", "n, k")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.factor.shape[-2], self.factor.shape[-2]

    def _thin(self) -> Thin:
        return Thin(self.factor, self.factor.conj())

    def to_dense(self) -> Array:
        return self._thin().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._thin().matmul_columns(x)

    def quad_columns(self, x: Array) -> Array:
        return jnp.sum(squared_magnitude(matmul(adjoint(self.factor), x)), axis=0)

    def diagonal(self) -> Array:
        return self._thin().diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._thin().entries(rows, columns)

    def solve_columns(self, x: Array) -> Array:
        return self.covariance_form().solve_columns(x)

    def logdet(self) -> Array:
        return self.covariance_form().logdet()

    def root(self) -> AbstractMatrix:
        return as_matrix(self.factor)

    def semidefiniteness(self) -> Array:
        return jnp.all(jnp.isfinite(self.factor))

    def covariance_form(self) -> AbstractMatrix:
        n, k = self.factor.shape
        if k < n:  # singular whatever its values, so every result and derivative is NaN
            return ScaledIdentity(jnp.nan * jnp.sum(self.factor), n)
        factor = orthonormalise(adjoint(self.factor), jnp.zeros_like(self.factor[:, 0].real)).factor
        return Cholesky(nan_unless(~is_singular(self.to_dense()), factor), lower=True)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return LowRank(times(root[..., None, None], self.factor))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        return LowRank(self.factor[as_indices(indices)])

    @whole_batch(2)
    def positive_step(self, tangent: "LowRank") -> "LowRank":
        return LowRank(self.factor + tangent.factor)


@built_in("add", LowRank, AbstractMatrix, BY_CLASS)
def _add(A: LowRank, B: AbstractMatrix) -> Any:
    if isinstance(B, LowRank):
        return LowRank(joined_factors(A.factor, B.factor))
    if isinstance(B, LowRankPlusDiagonal):
        return LowRankPlusDiagonal(joined_factors(A.factor, B.factor), B.diag)
    if B.matrix_traits.diagonal and B.matrix_traits.hermitian:
        return LowRankPlusDiagonal(A.factor, B.diagonal())
    return NotImplemented


@built_in("congruence", LowRank, AbstractMatrix, BY_CLASS)
def _map_factor(A: LowRank, B: AbstractMatrix) -> AbstractMatrix:
    return LowRank(B.matmul_columns(A.factor))


@built_in("trace_product", LowRank, AbstractMatrix, BY_THIN_FACTORS + 1)
def _by_factor(A: LowRank, B: AbstractMatrix) -> Plan:
    return plan_by_thin_factors(lambda B: jnp.sum(B.quad_columns(A.factor)), B)


def _pushforward(x: LowRank, t: LowRank) -> Any:
    return Sum((Thin(t.factor, x.factor.conj()), Thin(x.factor, t.factor.conj())))


register(LowRank, shortcuts=Shortcuts(pushforward=_pushforward))
