"""KL divergence between two low-rank-plus-diagonal Gaussians, with its gradients in closed form.

Write P = U Uᵀ + diag(p) and Q = V Vᵀ + diag(q). Everything is made from the differences of the
fields, δ = U − V and e = p − q, in the weighted units of Q's factorisation (see `low_rank.py`,
whose letters are used here). Then

    P − Q = diag(e) + δ Vᵀ + U δᵀ
    2 KL = tr(δᵀ Q⁻¹ δ) + 2 tr(δᵀ Q⁻¹ V) + Σ eᵢ Q⁻¹ᵢᵢ − log det P + log det Q
    ∂/∂Q = −½ Q⁻¹ (P − Q) Q⁻¹
    ∂/∂P = ½ (Q⁻¹ − P⁻¹)

The value and ∂/∂P cancel when P is near Q. There, `_near_value` and its gradient replace them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    add_to_rows,
    diagonal,
    diagonal_matrix,
    in_any_member,
    matmul,
    nan_unless,
    take_rows,
)
from tangents.kernels.low_rank import Split, split
from tangents.kernels.scalar import excess_over_log, log_of_ratio, relative_difference
from tangents.kernels.triangular import cholesky, solve_triangular


class Divergence(NamedTuple):
    value: Array
    solved: Array  # a = Q⁻¹ (μp − μq)
    coefficients: Array  # Vᵀ a
    p_factor: Array
    p_diag: Array
    # Without the means' terms, so that Gaussians that share their covariances can share these.
    q_factor: Array
    q_diag: Array


def _row_products(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1)


def _inverse_diagonal_excess(parts: Split, factor: Array, gain: Array) -> Array:
    """The diagonal of the weighted inverse, less the 1 of each kept row."""
    excess = jnp.where(parts.kept, -parts.weights * _row_products(factor, gain), 0)
    return add_to_rows(excess, parts.aside, _row_products(*[parts.aside_inverse] * 2))


def _sandwich_diagonal(parts: Split, e: Array, excess: Array) -> Array:
    """The diagonal of Q⁻¹ diag(e) Q⁻¹, where Q⁻¹ = I_kept + [B E] M [B E]ᵀ for a small M."""
    y, j = parts.aside_basis, parts.aside_inverse
    across = -matmul(y, j.T)
    of_kept = jnp.vstack([matmul(y, y.T) - jnp.eye(len(y), dtype=y.dtype), across.T])
    of_aside = jnp.vstack([across, matmul(j, j.T)])
    in_basis = matmul(parts.basis.T, e[:, None] * parts.basis)
    middle = matmul(matmul(of_kept, in_basis), of_kept.T)
    middle += matmul(of_aside * take_rows(e, parts.aside)[None], of_aside.T)
    thin = _row_products(matmul(parts.basis, middle[: len(y), : len(y)]), parts.basis)
    in_kept = jnp.where(parts.kept, e * (1 + 2 * excess) + thin, 0)
    return add_to_rows(in_kept, parts.aside, diagonal(middle)[len(y) :])


def _trace_over_logdet(x: Array) -> tuple[Array, Array]:
    """tr x − log det(I + x) for a small symmetric x, as a sum of squares, and I + x's factor."""
    factor = cholesky(jnp.eye(len(x), dtype=x.dtype) + (x + x.T) / 2)
    below = jnp.sum(jnp.tril(factor, -1) ** 2, axis=1)
    pivots = diagonal(x) - below  # their squares, less 1
    return jnp.sum(below + excess_over_log(pivots, jnp.log1p(pivots))), factor


def _near_value(delta: Array, e: Array, parts: Split) -> tuple[Array, Array]:
    """KL from terms of second order in δ and e, and whether they are small enough for that.

    The determinant of Q is that of its kept diagonal times, up to its sign, that of the small
    matrix [[I + W_keptᵀ W_kept, W_asideᵀ], [W_aside, −d_aside]]. Whitened by K and J, that matrix
    is [[I, 0], [0, −I]] for Q, and [[I + a, bᵀ], [b, −I − c]] for P. The first-order parts of a and
    c are the linear terms of the trace, so those drop out, and a's `remainder` is left.
    """
    y, j = parts.aside_basis, parts.aside_inverse
    e_kept = jnp.where(parts.kept, e, 0)
    moved = matmul(delta, parts.latent_root)
    scaled_basis = e_kept[:, None] * parts.basis
    half_linear = matmul(parts.basis.T, moved - scaled_basis / 2)
    bent = jnp.where(parts.kept, lax.rsqrt(1 + e_kept), 0)[:, None] * (moved - scaled_basis)
    remainder = matmul(bent.T, bent)
    a = half_linear + half_linear.T + remainder
    moved_aside = matmul(j.T, take_rows(moved, parts.aside))
    b = moved_aside - matmul(y.T, a)
    c = matmul(matmul(j.T, diagonal_matrix(take_rows(e, parts.aside))), j)
    c += matmul(moved_aside, y) + matmul(y.T, b.T)
    small = jnp.sum(a * a) + jnp.sum(c * c) < 1 / 4
    a, b, c = (jnp.where(small, x, 0) for x in (a, b, c))

    from_kept, factor = _trace_over_logdet(a)
    coupling = solve_triangular(factor, b.T)
    from_aside, _ = _trace_over_logdet(c + matmul(coupling.T, coupling))
    unseen = jnp.trace(remainder) - jnp.sum(y * matmul(remainder, y))
    twice = (
        jnp.sum(parts.regress(delta).squares)
        + jnp.sum(excess_over_log(e_kept, jnp.log1p(e_kept)))
        + (from_kept + from_aside - unseen - jnp.sum(coupling * coupling))
    )
    return twice / 2, small


def _refined_if_near(
    far: tuple[Array, Array, Array], near: Array, delta: Array, e: Array, parts: Split
) -> tuple[Array, ...]:
    """The value and the gradients in U and p, of which `far` holds the forms that may cancel."""

    def refined() -> tuple[Array, ...]:
        (value, small), (in_delta, in_e) = jax.value_and_grad(_near_value, (0, 1), has_aux=True)(
            jnp.where(near, delta, 0), jnp.where(near, e, 0), parts
        )
        results = value, parts.weighted(in_delta), in_e * parts.weights * parts.weights
        return tuple(jnp.where(near & small, *pair) for pair in zip(results, far, strict=True))

    return lax.cond(in_any_member(near), refined, lambda: far)


def divergence(offset: Array, u: Array, p: Array, v: Array, q: Array) -> Divergence:
    """KL(N(offset, P) ‖ N(0, Q)), for factors of one rank."""
    of_p, of_q = split(u, p), split(v, q)
    delta, e = of_q.weighted(u - v), relative_difference(p, q, of_q.pivots)
    p_gain, q_gain = of_p.gain(), of_q.gain()
    p_excess = _inverse_diagonal_excess(of_p, u, p_gain)
    q_excess = _inverse_diagonal_excess(of_q, v, q_gain)
    solved, latent, squares = of_q.regress(delta)
    solved_u = solved + q_gain

    # In a row that both keep, 1 / q and log(p / q) are taken together, as for two diagonals.
    both = of_p.kept & of_q.kept
    log_ratio = log_of_ratio(of_p.pivots, of_q.pivots)
    by_row = jnp.where(both, excess_over_log(e, log_ratio), jnp.where(of_q.kept, e, 0) - log_ratio)
    small_logdets = of_q.weighted_logdet - of_p.weighted_logdet
    value = jnp.sum(by_row + e * q_excess) + jnp.sum(squares) + 2 * jnp.trace(latent)
    p_weights, q_weights = of_p.weights**2, of_q.weights**2
    leading = jnp.where(of_q.kept, q_weights, 0) - jnp.where(of_p.kept, p_weights, 0)
    leading = jnp.where(both, e * p_weights, leading)
    far = (
        (value + small_logdets) / 2,
        of_q.weighted(solved_u) - of_p.weighted(p_gain),
        (leading + q_excess * q_weights - p_excess * p_weights) / 2,
    )
    near = (jnp.sum(squares) < 1) & jnp.all(~of_q.kept | (jnp.abs(e) < 0.5))
    value, in_u, in_p = _refined_if_near(far, near, delta, e, of_q)

    explained = matmul(of_q.weighted(v).T, q_gain)  # Vᵀ Q⁻¹ V
    in_v = of_q.regress(e[:, None] * q_gain).solved
    in_v += matmul(solved, explained) + matmul(solved_u, latent.T)
    in_q = _sandwich_diagonal(of_q, e, q_excess) + _row_products(solved, q_gain + solved_u)
    means = of_q.regress(of_q.weighted(offset[:, None]))
    results = Divergence(
        value + means.squares[0] / 2,
        of_q.weighted(means.solved)[:, 0],
        means.latent[:, 0],
        in_u,
        in_p,
        -of_q.weighted(in_v),
        -in_q * q_weights / 2,
    )
    return Divergence(*(nan_unless(jnp.isfinite(small_logdets), x) for x in results))
