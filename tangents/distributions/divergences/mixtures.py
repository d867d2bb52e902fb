"""M = (1 − t) Q + t P for two covariances and a t below 1, in the structure of their sum.

t may be negative, and M need not then be definite. It is smooth in t through zero, so a factor
that a type stores cannot simply be multiplied by √t.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import is_inexact
from tangents.kernels.arrays import matmul, nan_unless, times
from tangents.kernels.linalg import general
from tangents.kernels.linalg.triangular import cholesky
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import Factor, LogDet, factorise
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.dispatch.pairs import structured_sum
from tangents.matrices.dispatch.table import ADD_NOISE
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal, thin_parts
from tangents.matrices.reading.operands import formed
from tangents.matrices.series.matrix import Quasiseparable


def _multiple(A: AbstractMatrix, t: Array, is_positive: bool) -> Any:
    """t A in a type with A's structure, or `None`."""
    if A.matrix_traits.linear:
        return jax.tree.map(lambda x: times(t, x) if is_inexact(x) else x, A)
    if isinstance(A, Quasiseparable):  # it stores covariances, and so reads no root
        return A.positive_multiple(t, t)
    if isinstance(A, Kronecker):
        return Kronecker(Symmetric(times(t, A.matrix_parts[0].checked_dense())), A.b)
    if isinstance(A, BlockDiagonal):
        return A.map_parts(
            lambda x: _multiple(x, t, is_positive) or Symmetric(times(t, x.checked_dense()))
        )
    if is_positive and A.implements("positive_multiple"):
        return A.positive_multiple(t, jnp.sqrt(t))
    return None


@dataclass(frozen=True, kw_only=True)
class _UpdatedFactor(Factor):
    """That of B + V S Vᵀ, from B's own, by Woodbury's identity. It has solves and a determinant."""

    weights: Array  # the diagonal of S
    solved: Array  # B⁻¹ V
    inner: Array  # I + S Vᵀ B⁻¹ V
    valid: Array

    def logdet_in_parts(self) -> LogDet:
        in_units, exponent = super().logdet_in_parts()
        return LogDet(nan_unless(self.valid, in_units + general.logdet(self.inner)), exponent)

    def solve(self, x: Array) -> Array:
        pull = general.solve(self.inner, self.weights[:, None] * matmul(self.solved.T, x))
        return super().solve(x) - matmul(self.solved, pull)


def _of_low_rank(of_p: tuple[Array, Array], of_q: tuple[Array, Array], t: Array) -> Factor:
    """M = B + V S Vᵀ, for a valid low-rank B, a thin V and a diagonal S with the sign of t.

    If M is definite, no more entries of its diagonal part are negative than Q's factor has columns.
    So P's share of that many goes into V S Vᵀ, beside P's own factor.
    """
    (U, d), (factor, e), fixed = of_p, of_q, lax.stop_gradient
    chosen = lax.top_k(fixed(jnp.where(d > 0, d / e, 0)), min(factor.shape))[1]
    is_chosen = jnp.arange(len(d), dtype=chosen.dtype)[:, None] == chosen[None]
    is_moved = jnp.any(is_chosen, axis=1) & (t < 0)
    B = LowRankPlusDiagonal(jnp.sqrt(1 - t) * factor, (1 - t) * e + jnp.where(is_moved, 0, t * d))
    base, variances = factorise(B), fixed(jnp.sum(factor * factor, axis=1) + e)
    V = jnp.hstack([U, jnp.where(is_chosen, jnp.sqrt(variances)[:, None], 0)])
    S = t * jnp.append(jnp.ones_like(U[0]), jnp.where(is_moved, d / variances, 0)[chosen])
    solved, identity = base.solve(V), jnp.eye(len(S), dtype=S.dtype)
    gram, roots = matmul(V.T, solved), jnp.sqrt(jnp.maximum(-fixed(S), 0))
    with jax.debug_nans(False):
        valid = jnp.isfinite(cholesky(identity - roots[:, None] * fixed(gram) * roots[None])[0, 0])
    inner = identity + S[:, None] * gram
    return _UpdatedFactor(B, base.matrix, True, weights=S, solved=solved, inner=inner, valid=valid)


def structured_mixture(P: Any, Q: Any, t: Array, is_positive: bool) -> Factor | None:
    """`is_positive` says that t is known to be. It is `None` if the sum has no structure."""
    if P.matrix_traits.stores_dense or Q.matrix_traits.stores_dense:
        return None
    of_p, of_q = thin_parts(P), thin_parts(Q)
    if of_p and of_q and of_p[0].size + of_q[0].size:
        return _of_low_rank(of_p, of_q, t)
    p, q = _multiple(P, t, is_positive), _multiple(Q, 1 - t, True)
    if p is None or q is None:
        return None
    total = structured_sum(p, q) or (ADD_NOISE(p, q) or ADD_NOISE(q, p) or [None])[0]
    return None if total is None else factorise(total)


def as_dense_pair(P: AbstractMatrix, Q: AbstractMatrix) -> list[PDMat]:
    return list(map(PDMat, formed(P, Q)))


def dense_mixture(P: PDMat, Q: PDMat, t: Array) -> Factor:
    return factorise(PDMat((1 - t) * Q.matrix + t * P.matrix))
