"""The squared 2-Wasserstein distance between Gaussians."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.custom_vjp import rule
from tangents.core.errors import require_formable
from tangents.distributions.divergences.kl import check_pair
from tangents.distributions.improper import require_proper
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import matmul, nan_unless
from tangents.kernels.linalg.spectral import rounding_tolerance, solve_lyapunov
from tangents.kernels.units import root_or_zero
from tangents.kernels.xla import lapack
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.blocks.matrix import same_blocks
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import with_density
from tangents.matrices.covariance.validity import is_covariance
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.operands import operation


@partial(rule, nondiff_argnums=(1,))
def polar_rule(m: Array, is_singular: bool) -> Array:
    """An orthogonal U with m = U H, where H is positive semidefinite."""
    left, _, right = lapack.svd(m)
    return matmul(left, right)


def _polar_forward(m: Array, is_singular: bool) -> tuple[Array, Any]:
    rotation = polar_rule(m, is_singular)
    return rotation, (m, rotation)


def _polar_pullback(is_singular: bool, residuals: Any, ct: Array) -> tuple[Array]:
    """dU = U Ω, where H Ω + Ω H = Uᵀ dm − dmᵀ U: sums of singular values appear, but no gaps.

    Within the null space of H, any U serves as well as another, and so it does not turn there.
    """
    m, rotation = residuals
    _, values, right = lapack.svd(m)
    least = rounding_tolerance(len(m), m) * values[0] if is_singular else 0
    turn = solve_lyapunov(matmul(rotation.T, m), matmul(rotation.T, ct), values, right.T, least)
    return (matmul(rotation, turn - turn.T),)


polar_rule.defvjp(_polar_forward, _polar_pullback)


def _root(A: AbstractMatrix) -> Array:
    """A root, with derivatives along every change that keeps the rank. It may be thin."""
    if not may_be_singular(A):
        return A.smooth_root().to_dense()
    root = A.root()
    if root.matrix_shape[1] > root.matrix_shape[0]:
        root = Semidefinite(A.checked_dense()).root()
    return root.checked_dense()


def _bures(P: AbstractMatrix, Q: AbstractMatrix) -> Array:
    """The least ‖Rp − Rq U‖² over rotations U: a sum of squares, which cannot cancel."""
    if P.matrix_traits.diagonal and Q.matrix_traits.diagonal:
        p, q = P.diagonal(), Q.diagonal()
        return jnp.sum(((p - q) / jnp.where(p + q == 0, 1, root_or_zero(p) + root_or_zero(q))) ** 2)
    if pair := same_blocks(P, Q):
        return pair[0].sum_over_blocks(_bures, pair[1].blocks)
    for A in (P, Q):
        if not may_be_singular(A):
            require_formable(A.matrix_shape, P, Q)
    roots = _root(P), _root(Q)
    width = max(1, *(root.shape[1] for root in roots))
    p_root, q_root = (jnp.pad(root, [(0, 0), (0, width - root.shape[1])]) for root in roots)
    cross = matmul(q_root.T, p_root)
    # LAPACK's SVD may not return on NaN. The roots still carry the NaN to the result.
    cross = jnp.where(jnp.all(jnp.isfinite(cross)), cross, jnp.eye(len(cross), dtype=cross.dtype))
    return jnp.sum(
        (p_root - matmul(q_root, polar_rule(cross, may_be_singular(P) or may_be_singular(Q)))) ** 2
    )


def _one_pair(p: MvNormal, q: MvNormal) -> Array:
    P, Q = (A if may_be_singular(A) else factorise(A).matrix for A in (p.cov, q.cov))
    value = jnp.sum((p.mean - q.mean) ** 2) + _bures(P, Q)
    return nan_unless(is_covariance(P) & is_covariance(Q), value)


@operation
def _wasserstein2(p: MvNormal, q: MvNormal) -> Array:
    return vectorize(_one_pair, MATRIX, MATRIX)(*in_common_precision(p, q))


def wasserstein2(p: MvNormal, q: MvNormal) -> Array:
    """The squared 2-Wasserstein distance, for any two covariance types.

    Its derivatives are right at the identity and at p = q. Diagonal and scaled pairs cost O(n),
    as do two `LowRank`s. Matching blocks are taken one by one, and other pairs are formed densely.
    A covariance may be singular, and the derivatives are then along changes that keep its rank.

    Examples:
        >>> import tangents as tg
        >>> p, q = tg.MvNormal(0, tg.Diagonal([1, 1])), tg.MvNormal([1, 0], tg.Diagonal([1, 9]))
        >>> float(tg.wasserstein2(p, q))
        5.0
    """
    check_pair(p, q)
    for cov in (p.cov, q.cov):
        require_proper(cov, "Wasserstein distance")
    found, definite_types = (
        _wasserstein2(p, q),
        [A for A in (p.cov, q.cov) if not may_be_singular(A)],
    )
    what = "Wasserstein distance in this class, such as a Semidefinite has"
    return with_density(found, what, *definite_types, points=(p, q))
