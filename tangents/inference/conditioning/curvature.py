"""A posterior's precision changed by Hᵀ D H, for a D that may be negative, in the same class.

Most routes of conditioning work on square roots, and can only add Hᵀ H to a precision. A likelihood
that is not concave adds Hᵀ W H for a W with eigenvalues of at most 1, and some below 0. So such a
route runs first, and the change D = W − I follows here. For a root F of the first result, with
B = H F, the second has the root F K⁻ᵀ, where K Kᵀ = I + Bᵀ D B. It is NaN unless that is definite.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.inference.conditioning.observation import Observation
from tangents.kernels.arrays import diagonal, in_any_member, matmul, nan_unless, symmetric_part
from tangents.kernels.linalg import general
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.units import root_or_zero
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.implicit.effects import WithEffects
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.subspace import Subspace
from tangents.matrices.inverse import Inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal, low_rank_precision
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.series.kernels import posterior_chain
from tangents.matrices.series.matrix import Quasiseparable, sources

# The new covariance, and the logarithm of its root's determinant over the old one's.
Changed = tuple[AbstractMatrix, Array]


def with_curvature(found: Conditional, seen: Observation, dense: bool) -> Conditional:
    """The posterior with the observation's curvature, or as it is if its class cannot hold that."""
    H, W, cov = seen.H, seen.curvature, as_matrix(found.cov)
    assert W is not None
    D: Any = sum_of(W, ScaledIdentity(-jnp.ones((), W.dtype), W.matrix_shape[0]))

    def unless_concave(changed: Callable[[], Any], same: Any) -> Any:
        if not W.matrix_traits.diagonal:
            return changed()
        return lax.cond(in_any_member(jnp.any(D.diag != 0)), changed, lambda: same)

    def kept() -> Any:
        return _in_same_class(cov, H, D)

    if jax.eval_shape(kept) is not None:
        zero = jnp.zeros_like(found.shift(D.diagonal()[:, None]), shape=())
        cov, volume = unless_concave(kept, (cov, zero))
    elif not dense and (implicit := _implicitly(cov, H, D)):
        cov, volume = implicit
    elif not W.matrix_traits.diagonal:
        cov, volume = _densely(cov, H, D)
    else:
        return found

    def shift(surprise: Array) -> Array:
        x = found.shift(surprise)
        pull = H.transpose().matmul_columns(D.matmul_columns(H.matmul_columns(x)))
        return unless_concave(lambda: x - cov.matmul_columns(pull), x)

    def log_evidence(surprise: Array) -> Array:
        return found.log_evidence(surprise) + volume

    return found._replace(cov=cov, shift=shift, log_evidence=log_evidence, has_curvature=True)


def _inner(B: Array, D: AbstractMatrix) -> Array:
    return jnp.eye(B.shape[1], dtype=B.dtype) + symmetric_part(matmul(B.T, D.matmul_columns(B)))


def _with_root(root: Array, inner: Array) -> tuple[Array, Array]:
    """The columns are taken in reverse, so that a lower triangular root stays so."""
    factor = cholesky(jnp.flip(inner))
    changed = jnp.flip(solve_triangular(factor, jnp.flip(root, 1).T).T, 1)
    return changed, -jnp.sum(jnp.log(diagonal(factor)))


@singledispatch
def _in_same_class(cov: AbstractMatrix, H: AbstractMatrix, D: AbstractMatrix) -> Changed | None:
    """It is `None` if the class cannot hold the result."""
    return None


@_in_same_class.register
def _(cov: Cholesky, H: AbstractMatrix, D: AbstractMatrix) -> Changed:
    root = jnp.tril(cov.factor)
    root, volume = _with_root(root, _inner(H.matmul_columns(root), D))
    return Cholesky(root, lower=True), volume


@_in_same_class.register
def _(cov: LowRank, H: AbstractMatrix, D: AbstractMatrix) -> Changed:
    root, volume = _with_root(cov.factor, _inner(H.matmul_columns(cov.factor), D))
    return LowRank(root), volume


@_in_same_class.register
def _(cov: Inverse, H: AbstractMatrix, D: AbstractMatrix) -> Changed | None:
    if not isinstance(cov.operand, Cholesky):
        return None
    root = jnp.tril(cov.operand.factor)
    factor = cholesky(_inner(solve_triangular(root, H.checked_dense().T).T, D))
    return Inverse(Cholesky(matmul(root, factor), lower=True)), -jnp.sum(jnp.log(diagonal(factor)))


@_in_same_class.register
def _(cov: Semidefinite, H: AbstractMatrix, D: AbstractMatrix) -> Changed:
    """A singular matrix's root has no derivative, so those come from (I + Σ Hᵀ D H)⁻¹ Σ."""

    def by_solving(cov: Array, gained: Array) -> tuple[Array, Array]:
        system = jnp.eye(len(cov), dtype=cov.dtype) + matmul(cov, gained)
        return symmetric_part(general.solve(system, cov)), -general.logdet(system) / 2

    dense, root = H.checked_dense(), any_root(cov.to_dense())
    root, volume = _with_root(root, _inner(matmul(dense, root), D))
    gained = matmul(dense.T, D.matmul_columns(dense))
    matrix, volume = with_derivatives_of(
        by_solving, (matmul(root, root.T), volume), cov.to_dense(), gained
    )
    return Semidefinite(matrix), volume


def _entrywise(diag: Array, H: AbstractMatrix, D: AbstractMatrix) -> tuple[Array, Array, Array]:
    """For x = s + ε: the precision that s gains, the share of ε that is kept, and its volume."""
    weights = H.diagonal() ** 2 * D.diagonal()
    kept = nan_unless(jnp.all(weights * diag > -1), 1 / (1 + weights * diag))
    return weights * kept, kept, jnp.sum(jnp.log(kept)) / 2


@_in_same_class.register
def _(cov: LowRankPlusDiagonal, H: AbstractMatrix, D: AbstractMatrix) -> Changed | None:
    if not (H.matrix_traits.diagonal and D.matrix_traits.diagonal):
        return None
    weights, kept, of_diag = _entrywise(cov.diag, H, D)
    root, volume = _with_root(kept[:, None] * cov.factor, _inner(cov.factor, Diagonal(weights)))
    return LowRankPlusDiagonal(root, kept * cov.diag), volume + of_diag


@_in_same_class.register
def _(cov: Quasiseparable, H: AbstractMatrix, D: AbstractMatrix) -> Changed | None:
    if not (H.matrix_traits.diagonal and D.matrix_traits.diagonal):
        return None
    weights, kept, of_diag = _entrywise(cov.diag, H, D)
    start, F, Q, volume = posterior_chain.conditioned(
        cov.transition, sources(cov), cov.readout, weights
    )
    return Quasiseparable(
        start, F, Q, kept[:, None] * cov.readout, kept * cov.diag
    ), volume + of_diag


def _densely(cov: AbstractMatrix, H: AbstractMatrix, D: AbstractMatrix) -> Any:
    require_formable(cov.matrix_shape, cov)
    if may_be_singular(cov):
        return _in_same_class(Semidefinite(cov.checked_dense()), H, D)
    return _in_same_class(
        Cholesky(factorise(cov).matrix.cholesky().checked_dense(), lower=True), H, D
    )


def _implicitly(cov: AbstractMatrix, H: AbstractMatrix, D: Any) -> Changed | None:
    """As a `Restricted` with no restriction, if the change has a root V of few rows."""
    (m, n), precision = H.matrix_shape, low_rank_precision(cov)
    if isinstance(cov, WithEffects) or (iterative_parts(cov) and not H.matrix_traits.stores_dense):
        return None  # its rows are not few
    if m <= n and not H.matrix_traits.diagonal:
        root = (
            Diagonal(root_or_zero(-D.diag))
            if D.matrix_traits.diagonal
            else BlockDiagonal(jax.vmap(cholesky)(-D.blocks.to_dense()).mT)
        )
        released = root.matmul_columns(H.checked_dense())
    elif precision and D.matrix_traits.diagonal and m == n:
        # A definite precision of rank k has at most k diagonal entries that are not positive.
        h, rank = H.diagonal(), min(precision.factor.shape[1], n)
        diag = precision.diag + h * h * D.diag
        chosen = lax.top_k(-lax.stop_gradient(diag / precision.diag), rank)[1]
        is_chosen = chosen[:, None] == jnp.arange(n, dtype=chosen.dtype)[None]
        released = jnp.where(is_chosen, (root_or_zero(-D.diag) * h)[None], 0)
        base = LowRankPlusDiagonal(
            precision.factor, jnp.where(jnp.any(is_chosen, 0), precision.diag, diag)
        )
        of_base = (factorise(precision).logdet() - factorise(base).logdet()) / 2
        cov, volume = _released(Inverse(base), released)
        return cov, volume + of_base
    else:
        return None
    return _released(cov, released)


def _released(cov: AbstractMatrix, rows: Array) -> Changed:
    subspace = Subspace.of(factorise(cov, "singular").apply, rows[:0], rows)
    return Restricted(cov, rows[:0], rows), subspace.correction / 2
