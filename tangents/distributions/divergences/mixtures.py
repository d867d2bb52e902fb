"""M = (1 − t) Q + t P for two covariances and a t below 1, in the structure of their sum.

t may be negative, and M need not then be definite. It is smooth in t through zero, so a factor
that a type stores cannot simply be multiplied by √t.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import is_inexact
from tangents.kernels.arrays import matmul, nan_unless, times
from tangents.kernels.dense import general
from tangents.kernels.dense.triangular import cholesky
from tangents.kernels.units import log_of_power
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Kronecker,
    LowRankPlusDiagonal,
    PDMat,
    Quasiseparable,
    Symmetric,
)
from tangents.matrices.dispatch.pairs import structured_sum
from tangents.matrices.dispatch.table import ADD_NOISE
from tangents.matrices.equivalents import factorised
from tangents.matrices.low_rank_plus_diagonal import thin_parts
from tangents.matrices.reading.operands import formed
from tangents.rules.linalg import logdet_rule


class Solved(NamedTuple):
    """A covariance whose log-determinant is held in two parts, so that ratios do not cancel."""

    in_units: Array  # NaN unless it is definite
    exponent: Array  # of the power of two that its units add
    solve: Callable[[Array], Array]

    @classmethod
    def of(cls, A: AbstractMatrix) -> "Solved":
        balanced = (A := factorised(A)).balanced_form()
        return cls(logdet_rule(balanced.matrix), 2 * balanced.total, A.solve_columns)

    def log_ratio(self, other: "Solved") -> Array:
        of_units = log_of_power(self.exponent - other.exponent, self.in_units.dtype)
        return (self.in_units - other.in_units) + of_units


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


def _of_low_rank(of_p: tuple[Array, Array], of_q: tuple[Array, Array], t: Array) -> Solved:
    """M = B + V S Vᵀ, for a valid low-rank B, a thin V and a diagonal S with the sign of t.

    If M is definite, no more entries of its diagonal part are negative than Q's factor has columns.
    So P's share of that many goes into V S Vᵀ, beside P's own factor.
    """
    (U, d), (factor, e), fixed = of_p, of_q, lax.stop_gradient
    chosen = lax.top_k(fixed(jnp.where(d > 0, d / e, 0)), min(factor.shape))[1]
    is_chosen = jnp.arange(len(d), dtype=chosen.dtype)[:, None] == chosen[None]
    is_moved = jnp.any(is_chosen, axis=1) & (t < 0)
    B = LowRankPlusDiagonal(jnp.sqrt(1 - t) * factor, (1 - t) * e + jnp.where(is_moved, 0, t * d))
    base, variances = Solved.of(B), fixed(jnp.sum(factor * factor, axis=1) + e)
    V = jnp.hstack([U, jnp.where(is_chosen, jnp.sqrt(variances)[:, None], 0)])
    S = t * jnp.append(jnp.ones_like(U[0]), jnp.where(is_moved, d / variances, 0)[chosen])
    solved, identity = base.solve(V), jnp.eye(len(S), dtype=S.dtype)
    gram, roots = matmul(V.T, solved), jnp.sqrt(jnp.maximum(-fixed(S), 0))
    inner = identity + S[:, None] * gram
    with jax.debug_nans(False):
        valid = jnp.isfinite(cholesky(identity - roots[:, None] * fixed(gram) * roots[None])[0, 0])

    def solve(x: Array) -> Array:
        return base.solve(x) - matmul(
            solved, general.solve(inner, S[:, None] * matmul(solved.T, x))
        )

    return Solved(nan_unless(valid, base.in_units + general.logdet(inner)), base.exponent, solve)


def structured_mixture(P: Any, Q: Any, t: Array, is_positive: bool) -> Solved | None:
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
    return None if total is None else Solved.of(total)


def as_dense_pair(P: AbstractMatrix, Q: AbstractMatrix) -> list[PDMat]:
    return list(map(PDMat, formed(P, Q)))


def dense_mixture(P: PDMat, Q: PDMat, t: Array) -> Solved:
    return Solved.of(PDMat((1 - t) * Q.matrix + t * P.matrix))
