"""Closed forms of KL(N(offset, P) ‖ N(0, Q)), for one pair of valid covariances."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.kinds import Thunk
from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels import gaussian, low_rank
from tangents.kernels.arrays import matmul, nan_unless, symmetric_part
from tangents.kernels.scalar import variance_divergence
from tangents.matrices import AbstractMatrix, Cholesky, Inverse, LowRankPlusDiagonal
from tangents.matrices.coupling import trace_product
from tangents.rules.linalg import invquad_rule, logdet_rule, rule


def _dense_pullback(
    factors: tuple[bool, bool], kl: gaussian.Divergence, ct: Array
) -> tuple[Any, ...]:
    def in_q() -> Array:
        if factors[1]:
            return ct * kl.q_gradient - jnp.tril(
                matmul((ct * kl.solved)[:, None], kl.whitened[None])
            )
        in_units = ct * kl.q_gradient - half_outer(ct, kl.solved / kl.q_scale)
        return symmetric_part(in_units * kl.q_scale**2)

    in_p = ct * kl.p_gradient
    return ct * kl.solved, in_p if factors[0] else symmetric_part(in_p), Thunk(in_q)


dense_rule = fused_rule(gaussian.divergence, _dense_pullback, nondiff_argnums=(3,))


def dense_kl(offset: Array, P: Any, Q: Any) -> Array:
    """For `PDMat` and `Cholesky`, in any pairing."""
    factors = (isinstance(P, Cholesky), isinstance(Q, Cholesky))
    p, q = (A.cholesky().to_dense() if isinstance(A, Cholesky) else A.matrix for A in (P, Q))
    return dense_rule(offset, p, q, factors)


@rule
def diagonal_rule(offset: Array, p: Array, q: Array) -> Array:
    return _diagonal_forward(offset, p, q)[0]


def _diagonal_forward(offset: Array, p: Array, q: Array) -> tuple[Array, Any]:
    terms, difference = variance_divergence(p, q)
    solved = offset / q
    return jnp.sum(terms + solved * offset / 2), (offset, solved, difference, p, q)


def _diagonal_pullback(residuals: Any, ct: Array) -> tuple[Array, Array, Array]:
    """Written with (p − q) / q, so that the gradients do not cancel near p = q."""
    offset, solved, difference, p, q = residuals
    in_q = -(difference + solved * offset) / q / 2
    return ct * solved, ct * (difference / p / 2), ct * in_q


diagonal_rule.defvjp(_diagonal_forward, _diagonal_pullback)


def diagonal_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> Array:
    return diagonal_rule(offset, P.diagonal(), Q.diagonal())


def _low_rank_pullback(kl: low_rank.Divergence, ct: Array) -> tuple[Array, ...]:
    pull = ct * kl.solved
    in_q_factor = ct * kl.q_factor - matmul(pull[:, None], kl.coefficients[None])
    return (
        pull,
        ct * kl.p_factor,
        ct * kl.p_diag,
        in_q_factor,
        ct * kl.q_diag - pull * kl.solved / 2,
    )


low_rank_rule = fused_rule(low_rank.divergence, _low_rank_pullback)


def low_rank_kl(offset: Array, P: LowRankPlusDiagonal, Q: LowRankPlusDiagonal) -> Array:
    return low_rank_rule(offset, P.factor, P.diag, Q.factor, Q.diag)


def structured_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> Array:
    """The textbook formula, in which only the trace involves both types."""
    log_ratio = logdet_rule(Q) - logdet_rule(P)
    trace = trace_product(Inverse(Q), P)
    value = ((trace - len(offset)) + log_ratio + invquad_rule(Q, offset)) / 2
    return nan_unless(jnp.isfinite(log_ratio), value)
