"""Closed forms of KL(N(offset, P) ‖ N(0, Q)), for one pair of valid covariances."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.kinds import Thunk
from tangents.distributions.density import log_density
from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels import banded, gaussian, low_rank_divergence
from tangents.kernels.arrays import matmul, nan_unless, symmetric_part, with_value
from tangents.kernels.scalar import excess_over_log, relative_difference, variance_divergence
from tangents.kernels.units import log_of_power, power_of_two
from tangents.matrices import AbstractMatrix, Cholesky, Inverse, Kronecker, LowRankPlusDiagonal
from tangents.matrices.banded import BandedCholesky
from tangents.matrices.base import Balanced
from tangents.matrices.coupling import plan_trace
from tangents.rules.linalg import invquad_rule, logdet_rule, rule


class KL(NamedTuple):
    value: Array
    # tr(Q⁻¹ P) − n, as accurate as the value, for a Kronecker product of this pair with another.
    # It has no derivative.
    excess: Array


def _as_kl(result: Any) -> KL:
    return KL(result.value, lax.stop_gradient(result.excess))


def _dense_pullback(
    factors: tuple[bool, bool], kl: gaussian.Divergence, cts: KL
) -> tuple[Any, ...]:
    ct = cts.value

    def in_q() -> Array:
        if factors[1]:
            return ct * kl.q_gradient - jnp.tril(
                matmul((ct * kl.solved)[:, None], kl.whitened[None])
            )
        in_units = ct * kl.q_gradient - half_outer(ct, kl.solved / kl.q_scale)
        return symmetric_part(in_units * (kl.q_scale[:, None] * kl.q_scale[None]))

    in_p = ct * kl.p_gradient
    return ct * kl.solved, in_p if factors[0] else symmetric_part(in_p), Thunk(in_q)


dense_rule = fused_rule(gaussian.divergence, _dense_pullback, _as_kl, nondiff_argnums=(3,))


def dense_kl(offset: Array, P: Any, Q: Any) -> KL:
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


def diagonal_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> KL:
    p, q = P.diagonal(), Q.diagonal()
    excess = jnp.sum(relative_difference(*lax.stop_gradient((p, q, q))))
    return KL(diagonal_rule(offset, p, q), excess)


def _low_rank_pullback(kl: low_rank_divergence.Divergence, cts: KL) -> tuple[Array, ...]:
    ct = cts.value
    pull = ct * kl.solved
    in_q_factor = ct * kl.q_factor - matmul(pull[:, None], kl.coefficients[None])
    return (
        pull,
        ct * kl.p_factor,
        ct * kl.p_diag,
        in_q_factor,
        ct * kl.q_diag - pull * kl.solved / 2,
    )


low_rank_rule = fused_rule(low_rank_divergence.divergence, _low_rank_pullback, _as_kl)


def low_rank_kl(offset: Array, P: LowRankPlusDiagonal, Q: LowRankPlusDiagonal) -> KL:
    rank = max(A.factor.shape[1] for A in (P, Q))
    u, v = (jnp.pad(A.factor, [(0, 0), (0, rank - A.factor.shape[1])]) for A in (P, Q))
    return low_rank_rule(offset, u, P.diag, v, Q.diag)


def _mean_term(offset: Array, Q: Balanced) -> Array:
    return invquad_rule(Q.matrix, Q.divided(offset)) / 2


def structured_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> KL:
    """The textbook formula, in which only the trace involves both types."""
    p, q = P._balanced(), Q._balanced()
    of_units = log_of_power(2 * jnp.sum(q.unit - p.unit, dtype=offset.dtype), offset.dtype)
    log_ratio = (logdet_rule(q.matrix) - logdet_rule(p.matrix)) + of_units
    excess = plan_trace(Inverse(q.matrix), p.matrix, p.unit - q.unit).run() - len(offset)
    value = (excess + log_ratio) / 2 + _mean_term(offset, q)
    return KL(nan_unless(jnp.isfinite(log_ratio), value), lax.stop_gradient(excess))


def banded_kl(offset: Array, P: Any, Q: Any) -> KL:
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
    squares, e = products[0] + 2 * jnp.sum(products[1:], axis=0), change[0] / q_factor[0]
    value = jnp.sum(squares / 2 + excess_over_log(e, log_ratios)) + _mean_term(offset, q)
    excess = lax.stop_gradient(jnp.sum(squares + 2 * e))
    return KL(nan_unless(jnp.all(jnp.isfinite(log_ratios)), value), excess)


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
    offset: Array, P: Kronecker, Q: Kronecker, of_factors: Callable[[Any, Any], KL]
) -> KL:
    """n_b KL_a + n_a KL_b + ½ e_a e_b, where e is each factor's `excess`.

    `of_factors(p, q)` is the KL between two factors, with no term for the means.
    """

    def terms(p: AbstractMatrix, q: AbstractMatrix) -> tuple[Array, Array]:
        value, excess = of_factors(p, q)
        return value, with_value(excess, 2 * value + _logdet(p) - _logdet(q))

    (a, e_a), (b, e_b) = map(terms, _with_scale_moved(P, Q), Q._parts)
    n_a, n_b = (part._size[0] for part in Q._parts)
    value = n_b * a + n_a * b + e_a * e_b / 2 + _mean_term(offset, Q._balanced())
    return KL(
        nan_unless(~jnp.isnan(value), value),  # one bad factor spoils the other's gradient
        lax.stop_gradient(n_b * e_a + n_a * e_b + e_a * e_b),
    )


def _logdet(A: AbstractMatrix) -> Array:
    """Up to a constant. The density shares its factorisation with the dense KL."""
    return -2 * log_density(jnp.zeros(A._size[0], A.dtype), A)
