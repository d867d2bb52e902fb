"""The squared 2-Wasserstein distance between Gaussians."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.custom_vjp import rule
from tangents.core.errors import require_formable
from tangents.distributions.divergences.kl import check_pair
from tangents.distributions.normal import MvNormal
from tangents.distributions.singular import with_density
from tangents.kernels.arrays import matmul, nan_unless
from tangents.kernels.dense.spectral import solve_lyapunov
from tangents.kernels.xla import lapack
from tangents.matrices import AbstractMatrix
from tangents.matrices.abstract.definite import definite
from tangents.matrices.block_diagonal import same_blocks
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.operands import operation


@rule
def polar_rule(m: Array) -> Array:
    """The orthogonal U of m = U H, with H positive definite."""
    left, _, right = lapack.svd(m)
    return matmul(left, right)


def _polar_forward(m: Array) -> tuple[Array, Any]:
    rotation = polar_rule(m)
    return rotation, (m, rotation)


def _polar_pullback(residuals: Any, ct: Array) -> tuple[Array]:
    """dU = U Ω, where H Ω + Ω H = Uᵀ dm − dmᵀ U: sums of singular values appear, but no gaps."""
    m, rotation = residuals
    _, values, right = lapack.svd(m)
    turn = solve_lyapunov(matmul(rotation.T, m), matmul(rotation.T, ct), values, right.T)
    return (matmul(rotation, turn - turn.T),)


polar_rule.defvjp(_polar_forward, _polar_pullback)


def _bures(P: AbstractMatrix, Q: AbstractMatrix) -> Array:
    """The least ‖Rp − Rq U‖² over rotations U: a sum of squares, which cannot cancel."""
    if P.matrix_traits.diagonal and Q.matrix_traits.diagonal:
        p, q = P.diagonal(), Q.diagonal()
        return jnp.sum(((p - q) / (jnp.sqrt(p) + jnp.sqrt(q))) ** 2)
    if pair := same_blocks(P, Q):
        return pair[0].sum_over_blocks(_bures, pair[1].blocks)
    for A in (P, Q):
        require_formable(A.matrix_shape, P, Q)
    p_root, q_root = P.smooth_root().to_dense(), Q.smooth_root().to_dense()
    cross = matmul(q_root.T, p_root)
    # LAPACK's SVD may not return on NaN. The roots still carry the NaN to the result.
    cross = jnp.where(jnp.all(jnp.isfinite(cross)), cross, jnp.eye(len(cross), dtype=cross.dtype))
    return jnp.sum((p_root - matmul(q_root, polar_rule(cross))) ** 2)


def _one_pair(p: MvNormal, q: MvNormal) -> Array:
    P, Q = definite(p.cov), definite(q.cov)
    value = jnp.sum((p.mean - q.mean) ** 2) + _bures(P, Q)
    return nan_unless(jnp.isfinite(P.logdet() + Q.logdet()), value)


@operation
def _wasserstein2(p: MvNormal, q: MvNormal) -> Array:
    return vectorize(_one_pair, MATRIX, MATRIX)(*in_common_precision(p, q))


def wasserstein2(p: MvNormal, q: MvNormal) -> Array:
    """The squared 2-Wasserstein distance, for any two covariance types.

    Its derivatives are right at the identity and at p = q. Diagonal and scaled pairs cost O(n),
    matching blocks are taken one by one, and other pairs are formed densely.

    Examples:
        >>> import tangents as tg
        >>> p, q = tg.MvNormal(0, tg.Diagonal([1, 1])), tg.MvNormal([1, 0], tg.Diagonal([1, 9]))
        >>> float(tg.wasserstein2(p, q))
        5.0
    """
    check_pair(p, q)
    what = "Cholesky factor, which wasserstein2 needs"
    return with_density(_wasserstein2(p, q), what, p.cov, q.cov, points=(p.mean, q.mean))
