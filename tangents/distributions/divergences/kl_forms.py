"""Closed forms of KL(N(offset, P) ‖ N(0, Q)), for one pair of valid covariances."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.custom_vjp import rule
from tangents.core.kinds import Thunk
from tangents.distributions.fused import fused_rule, half_outer
from tangents.kernels.arrays import matmul, nan_unless, stack, with_value
from tangents.kernels.bands import band_factor, banded
from tangents.kernels.dense import gaussian
from tangents.kernels.low_rank import low_rank_divergence
from tangents.kernels.scalar import excess_over_log, relative_difference, variance_divergence
from tangents.kernels.sparse import sparse_divergence
from tangents.kernels.units import log_of_power, power_of_two
from tangents.matrices import AbstractMatrix, Cholesky, Inverse, LowRankPlusDiagonal, patterns
from tangents.matrices.abstract.base import Balanced
from tangents.matrices.banded import BandedCholesky
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.table import Plan
from tangents.matrices.sparse_symmetric import FactorisedSparse
from tangents.rules.linalg import invquad_rule, logdet_rule


class Divergence(NamedTuple):
    value: Array
    # tr(Q⁻¹ P) − n, as accurate as the value, for a Kronecker product of this pair with another.
    # It has no derivative.
    excess: Array


def as_kl(result: Any) -> Divergence:
    return Divergence(result.value, lax.stop_gradient(result.excess))


def dense_cotangents(
    factors: tuple[bool, bool], gradients: gaussian.Gradients, ct: Array
) -> tuple[Array, Thunk]:
    p, q, scale, whitened, solved = gradients

    def in_q() -> Array:
        if factors[1]:
            return ct * q - jnp.tril(matmul(ct * (scale[:, None] * solved), whitened.T))
        return (ct * q - half_outer(ct, solved)) * (scale[:, None] * scale[None])

    return ct * p, Thunk(in_q)


def _dense_pullback(
    factors: tuple[bool, bool], kl: gaussian.Divergence, cts: Divergence
) -> tuple[Any, ...]:
    in_offset = cts.value * (kl.gradients.q_scale * kl.gradients.solved[:, 0])
    return in_offset, *dense_cotangents(factors, kl.gradients, cts.value)


dense_rule = fused_rule(gaussian.divergence, _dense_pullback, as_kl, nondiff_argnums=(3,))


def dense_arguments(*pair: Any) -> tuple[Array, Array, tuple[bool, ...]]:
    """A `PDMat` or `Cholesky` for p and for q, as `gaussian.divergence` takes them."""
    factors = tuple(isinstance(A, Cholesky) for A in pair)
    p, q = (
        A.cholesky().to_dense() if is_factor else A.matrix
        for A, is_factor in zip(pair, factors, strict=True)
    )
    return p, q, factors


def dense_kl(offset: Array, P: Any, Q: Any) -> Divergence:
    return dense_rule(offset, *dense_arguments(P, Q))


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


def diagonal_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix) -> Divergence:
    p, q = P.diagonal(), Q.diagonal()
    excess = jnp.sum(relative_difference(*lax.stop_gradient((p, q, q))))
    return Divergence(diagonal_rule(offset, p, q), excess)


def _low_rank_pullback(kl: low_rank_divergence.Divergence, cts: Divergence) -> tuple[Array, ...]:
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


low_rank_rule = fused_rule(low_rank_divergence.divergence, _low_rank_pullback, as_kl)


def low_rank_kl(offset: Array, P: LowRankPlusDiagonal, Q: LowRankPlusDiagonal) -> Divergence:
    rank = max(A.factor.shape[1] for A in (P, Q))
    u, v = (jnp.pad(A.factor, [(0, 0), (0, rank - A.factor.shape[1])]) for A in (P, Q))
    return low_rank_rule(offset, u, P.diag, v, Q.diag)


def mean_term(offset: Array, Q: Balanced) -> Array:
    """½ offsetᵀ Q⁻¹ offset."""
    return invquad_rule(Q.matrix, Q.divided(offset)) / 2


def structured_kl(offset: Array, P: AbstractMatrix, Q: AbstractMatrix, trace: Plan) -> Array:
    """The textbook formula, in which only `trace`, the plan for tr(Q⁻¹ P), involves both types."""
    p, q = P.balanced_form(), Q.balanced_form()
    of_units = log_of_power(2 * jnp.sum(q.unit - p.unit, dtype=offset.dtype), offset.dtype)
    log_ratio = (logdet_rule(q.matrix) - logdet_rule(p.matrix)) + of_units
    in_units = trace.run_in_units and plan_trace(Inverse(q.matrix), p.matrix).run_in_units
    excess = (in_units(p.unit - q.unit) if in_units else trace.run()) - len(offset)
    return nan_unless(jnp.isfinite(log_ratio), (excess + log_ratio) / 2 + mean_term(offset, q))


def banded_kl(offset: Array, P: Any, Q: Any, triangles: Any = None) -> Divergence:
    """As for dense factors: ½‖Lq⁻¹ ΔL‖² + Σ (e − log r), where ΔL = Lp − Lq is banded.

    The first term is ½ tr(Q⁻¹ ΔL ΔLᵀ), which needs only the bands of Q⁻¹. If each matrix is the
    mean of some stored `triangles`, the rounding of that mean could hide their difference. So the
    triangles are passed too, as pairs of bands, and are subtracted first.
    """
    p, q = P.balanced_form(), Q.balanced_form()
    width = max(len(A.factor) for A in (P, Q)) - 1
    own_factor, q_factor = (A.matrix.cholesky().lower_bands(width) for A in (p, q))
    to_q_units = power_of_two(p.unit - q.unit, offset.dtype)
    p_factor = banded.scaled_rows(own_factor, to_q_units)
    change = p_factor - q_factor
    if not any(isinstance(A, BandedCholesky) for A in (P, Q)):
        difference = banded.scaled_on_both_sides(p.matrix.lower_bands(width), to_q_units)
        difference -= q.matrix.lower_bands(width)
        if triangles:
            in_units = partial(banded.scaled_on_both_sides, d=power_of_two(-q.unit, offset.dtype))
            difference = jnp.mean(stack([in_units(a) - in_units(b) for a, b in triangles]), 0)
        exact = band_factor.factor_difference(difference, p_factor, q_factor)
        change = with_value(jnp.where(jnp.all(jnp.abs(difference) < 0.25), exact, change), change)
    products = band_factor.inverse_bands(q_factor) * banded.gram(change)
    log_ratios = jnp.log(own_factor[0] / q_factor[0]) + log_of_power(p.unit - q.unit, offset.dtype)
    squares, e = products[0] + 2 * jnp.sum(products[1:], axis=0), change[0] / q_factor[0]
    value = jnp.sum(squares / 2 + excess_over_log(e, log_ratios)) + mean_term(offset, q)
    excess = lax.stop_gradient(jnp.sum(squares + 2 * e))
    return Divergence(nan_unless(jnp.all(jnp.isfinite(log_ratios)), value), excess)


def sparse_kl(offset: Array, P: FactorisedSparse, Q: FactorisedSparse) -> Divergence:
    """Both are factorised on the union of their patterns."""
    first, second = P.matrix.pattern, Q.matrix.pattern
    pattern = first if first == second else patterns.union(first, second)
    P, Q = P.widened(pattern), Q.widened(pattern)
    (p, p_unit), (q, q_unit) = P.in_units(), Q.in_units()
    scale = power_of_two(p_unit - q_unit, offset.dtype)
    value, excess = sparse_divergence.divergence(
        P.analysis,
        P.moving_panels(),
        Q.moving_panels(),
        p_unit - q_unit,
        P.on_both_sides(p, scale).values - q.values,
    )
    total = value + mean_term(offset, Q.balanced_form())
    return Divergence(nan_unless(P.valid & ~jnp.isnan(total), total), excess)
