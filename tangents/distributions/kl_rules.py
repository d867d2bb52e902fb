"""Closed forms of KL(N(offset, P) ‖ N(0, Q)), for one pair of valid covariances."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.kinds import Thunk
from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels import banded, gaussian, low_rank_divergence
from tangents.kernels.arrays import matmul, nan_unless, symmetric_part, with_value
from tangents.kernels.scalar import excess_over_log, variance_divergence
from tangents.kernels.units import log_of_power, power_of_two
from tangents.matrices import AbstractMatrix, Cholesky, Inverse, Kronecker, LowRankPlusDiagonal
from tangents.matrices.banded import BandedCholesky
from tangents.matrices.base import Balanced
from tangents.matrices.coupling import plan_trace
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
        return symmetric_part(in_units * (kl.q_scale[:, None] * kl.q_scale[None]))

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


def _low_rank_pullback(kl: low_rank_divergence.Divergence, ct: Array) -> tuple[Array, ...]:
    pull = ct * kl.solved
    in_q_factor = ct * kl.q_factor - matmul(pull[:, None], kl.coefficients[None])
    return (
        pull,
        ct * kl.p_factor,
        ct * kl.p_diag,
        in_q_factor,
        ct * kl.q_diag - pull * kl.solved / 2,
    )


low_rank_rule = fused_rule(low_rank_divergence.divergence, _low_rank_pullback)


def low_rank_kl(offset: Array, P: LowRankPlusDiagonal, Q: LowRankPlusDiagonal) -> Array:
    rank = max(A.factor.shape[1] for A in (P, Q))
    u, v = (jnp.pad(A.factor, [(0, 0), (0, rank - A.factor.shape[1])]) for A in (P, Q))
    return low_rank_rule(offset, u, P.diag, v, Q.diag)


def _mean_term(offset: Array, Q: Balanced) -> Array:
    return invquad_rule(Q.matrix, Q.divided(offset)) / 2


def _trace_of_ratio(P: Balanced, Q: Balanced) -> Array:
    """tr(Q⁻¹ P)."""
    return plan_trace(Inverse(Q.matrix), P.matrix, P.unit - Q.unit).run()


def structured_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> Array:
    """The textbook formula, in which only the trace involves both types."""
    p, q = P._balanced(), Q._balanced()
    of_units = log_of_power(2 * jnp.sum(q.unit - p.unit, dtype=offset.dtype), offset.dtype)
    log_ratio = (logdet_rule(q.matrix) - logdet_rule(p.matrix)) + of_units
    value = ((_trace_of_ratio(p, q) - len(offset)) + log_ratio) / 2 + _mean_term(offset, q)
    return nan_unless(jnp.isfinite(log_ratio), value)


def banded_kl(offset: Array, P: Any, Q: Any) -> Array:
    """As for dense factors: ½‖Lq⁻¹ ΔL‖² + Σ (e − log r), where ΔL = Lp − Lq is banded.

    The first term is ½ tr(Q⁻¹ ΔL ΔLᵀ), which needs only the bands of Q⁻¹.
    """
    p, q = P._balanced(), Q._balanced()
    width = max(len(jax.tree.leaves(A)[0]) for A in (P, Q)) - 1
    own_factor, q_factor = (A.matrix.cholesky().lower_bands(width) for A in (p, q))
    to_q_units = power_of_two(p.unit - q.unit, offset.dtype)
    p_factor = banded.scaled_rows(own_factor, to_q_units)
    change = p_factor - q_factor
    if not any(isinstance(A, BandedCholesky) for A in (P, Q)):
        difference = banded.scaled_on_both_sides(p.matrix.lower_bands(width), to_q_units)
        difference -= q.matrix.lower_bands(width)
        exact = banded.factor_difference(*lax.stop_gradient((difference, p_factor, q_factor)))
        change = with_value(jnp.where(jnp.all(jnp.abs(difference) < 0.25), exact, change), change)
    products = banded.inverse_bands(q_factor) * banded.gram(change)
    log_ratios = jnp.log(own_factor[0] / q_factor[0]) + log_of_power(p.unit - q.unit, offset.dtype)
    by_row = products[0] / 2 + jnp.sum(products[1:], axis=0)
    value = jnp.sum(by_row + excess_over_log(change[0] / q_factor[0], log_ratios))
    return nan_unless(jnp.all(jnp.isfinite(log_ratios)), value + _mean_term(offset, q))


def _with_scale_moved(P: Kronecker, Q: Kronecker) -> list[AbstractMatrix]:
    """P's factors, as (a / c, c b) if one is too large for Q's and the other too small.

    Those two errors cancel in the matrix, and would cancel in its KL. Moving a power of two is
    exact. Any other c rounds the factors, so it is used only where that is the smaller evil.
    """

    def log_size(p: AbstractMatrix, q: AbstractMatrix) -> Array:
        ratios = jnp.log2(p.diagonal()) - jnp.log2(q.diagonal())
        return jnp.max(ratios) + jnp.log2(jnp.mean(jnp.exp2(ratios - jnp.max(ratios))))

    a, b = map(log_size, *lax.stop_gradient((P._parts, Q._parts)))
    shared = jnp.where(a * b < 0, jnp.sign(a) * jnp.minimum(jnp.abs(a), jnp.abs(b)), 0)
    whole = jnp.round(shared / 2)
    rest = shared - 2 * whole
    rest = jnp.where(rest * rest > jnp.abs(a + b) + jnp.finfo(a.dtype).eps, rest, 0)

    def moved(A: AbstractMatrix, sign: int) -> AbstractMatrix:
        # The whole of c may be beyond the range of the dtype, so it is applied in two steps.
        first = jnp.floor(whole / 2)
        for exponent, fraction in ((first, 0 * rest), (whole - first, rest / 2)):
            root = power_of_two(sign * exponent.astype(jnp.int32), a.dtype)
            root *= jnp.exp2(sign * fraction)
            A = A._scaled(root * root, root)
        return A

    return [moved(P._parts[0], -1), moved(P._parts[1], 1)]


def kronecker_kl(
    offset: Array, P: Kronecker, Q: Kronecker, of_factors: Callable[[Any, Any], Array]
) -> Array:
    """n_b KL_a + n_a KL_b + ½ e_a e_b, where e = tr(Q⁻¹ (P − Q)) for each factor.

    `of_factors(p, q)` is the KL between two factors, with no term for the means.
    """

    def excess(p: AbstractMatrix, q: AbstractMatrix) -> Array:
        # e is twice the slope of KL(c p ‖ q) at c = 1, which does not cancel, as KL does not.
        fixed_p, fixed_q = lax.stop_gradient((p, q))
        one = jnp.ones((), offset.dtype)
        slope = jax.grad(lambda c: of_factors(fixed_p._scaled(c, jnp.sqrt(c)), fixed_q))(one)
        return with_value(2 * slope, _trace_of_ratio(p._balanced(), q._balanced()))

    (p_a, p_b), (q_a, q_b) = _with_scale_moved(P, Q), Q._parts
    value = (
        q_b._size[0] * of_factors(p_a, q_a)
        + q_a._size[0] * of_factors(p_b, q_b)
        + excess(p_a, q_a) * excess(p_b, q_b) / 2
        + _mean_term(offset, Q._balanced())
    )
    return nan_unless(~jnp.isnan(value), value)  # one bad factor spoils the other's gradient
