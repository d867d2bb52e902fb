"""KL divergence between two low-rank-plus-diagonal Gaussians, with its gradients in closed form.

Write P = U Uᵀ + diag(p) and Q = V Vᵀ + diag(q). Everything is made from the differences of the
fields, δ = U − V and e = p − q, in the weighted units of Q's factorisation (see `woodbury.py`,
whose letters are used here). Then

    P − Q = diag(e) + δ Vᵀ + U δᵀ
    2 KL = tr(δᵀ Q⁻¹ δ) + 2 tr(δᵀ Q⁻¹ V) + Σ eᵢ Q⁻¹ᵢᵢ − log det P + log det Q
    ∂/∂Q = −½ Q⁻¹ (P − Q) Q⁻¹
    ∂/∂P = ½ (Q⁻¹ − P⁻¹)

The value and ∂/∂P cancel when P is near Q. There, `_near` replaces them.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    diagonal,
    diagonal_matrix,
    in_any_member,
    matmul,
    nan_unless,
    stack,
    symmetric_part,
    take_rows,
)
from tangents.kernels.linalg.triangular import cholesky, invert_triangular
from tangents.kernels.scalar import excess_over_log, log_of_ratio, relative_difference
from tangents.matrices.low_rank.kernels.row_gradients import Summary, by_rows
from tangents.matrices.low_rank.kernels.woodbury import Fit, Split, split


class LowRankKL(NamedTuple):
    value: Array
    excess: Array  # tr(Q⁻¹ P) − n
    solved: Array  # a = Q⁻¹ (μp − μq)
    coefficients: Array  # Vᵀ a
    p_factor: Array
    p_diag: Array
    # The caller adds the terms of the means, so a batch that differs only there shares these.
    q_factor: Array
    q_diag: Array


def _sandwich_middle(parts: Split, e_in_basis: Array, e_aside: Array) -> Array:
    """M [B E]ᵀ diag(e) [B E] M, for the small M with Q⁻¹ = I_kept + [B E] M [B E]ᵀ."""
    y, j = parts.aside_basis, parts.aside_inverse
    across = -matmul(y, j.T)
    of_kept = jnp.vstack([matmul(y, y.T) - jnp.eye(len(y), dtype=y.dtype), across.T])
    of_aside = jnp.vstack([across, matmul(j, j.T)])
    return matmul(matmul(of_kept, e_in_basis), of_kept.T) + matmul(
        of_aside * e_aside[None], of_aside.T
    )


def _trace_over_logdet(x: Array) -> tuple[Array, Array, Array]:
    """tr x − log det(I + x) for a small symmetric x, its gradient, and W with Wᵀ W = (I + x)⁻¹.

    The value is a sum of squares, and the gradient (I + x)⁻¹ x has x as a factor.
    """
    x = symmetric_part(x)
    factor = cholesky(jnp.eye(len(x), dtype=x.dtype) + x)
    below, whitener = jnp.sum(jnp.tril(factor, -1) ** 2, axis=1), invert_triangular(factor)
    pivots = diagonal(x) - below  # the squares of the factor's diagonal, minus 1
    value = jnp.sum(below + excess_over_log(pivots, jnp.log1p(pivots)))
    return value, matmul(whitener.T, matmul(whitener, x)), whitener


def _of_small_matrices(a: Array, b: Array, c: Array) -> tuple[Array, tuple[Array, ...]]:
    """What a, b and c of `_second_order` add to 2 KL, and its gradients in them."""
    from_kept, in_a, whitener = _trace_over_logdet(a)
    whitened = matmul(whitener, b.T)
    solved, coupling = matmul(whitener.T, whitened), matmul(whitened.T, whitened)
    from_aside, in_c, _ = _trace_over_logdet(c + coupling)
    half_in_b = matmul(in_c, solved.T) - solved.T
    gradients = in_a - matmul(solved, half_in_b), 2 * half_in_b, in_c
    return from_kept + from_aside - jnp.trace(coupling), gradients


def _second_order(delta: Array, e: Array, parts: Split) -> tuple[Array, ...]:
    """The terms of 2 KL that need no factorisation, beside tr(δᵀ Q⁻¹ δ). Then a, b and c.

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
    unseen = jnp.trace(remainder) - jnp.sum(y * matmul(remainder, y))
    return jnp.sum(excess_over_log(e_kept, jnp.log1p(e_kept))) - unseen, a, b, c


def _near(delta: Array, e: Array, parts: Split) -> tuple[Array, Array, Array, Array]:
    """KL from terms of second order, its gradients in δ and e, and whether they are small."""
    (plain, a, b, c), pullback = jax.vjp(partial(_second_order, parts=parts), delta, e)
    small = jnp.sum(a * a) + jnp.sum(c * c) < 1 / 4
    rest, gradients = _of_small_matrices(*[jnp.where(small, x, 0) for x in (a, b, c)])
    in_delta, in_e = pullback((jnp.ones_like(plain), *gradients))
    found = parts.regress(delta)
    value = (jnp.sum(found.squares) + plain + rest) / 2
    return value, found.solved + in_delta / 2, in_e / 2, small


def _refined_if_near(
    far: LowRankKL, near: Array, u: Array, v: Array, e: Array, of_q: Split
) -> LowRankKL:
    """The value and the gradients in U and p, replaced by forms that do not cancel."""

    def refined(*far: Array) -> tuple[Array, ...]:
        value, in_delta, in_e, small = _near(
            jnp.where(near, of_q.weighted(u - v), 0), jnp.where(near, e, 0), of_q
        )
        results = value, of_q.weighted(in_delta), in_e * of_q.weights**2
        return tuple(jnp.where(near & small, *pair) for pair in zip(results, far, strict=True))

    value, in_u, in_p = lax.cond(
        in_any_member(near), refined, lambda *far: far, far.value, far.p_factor, far.p_diag
    )
    return far._replace(value=value, p_factor=in_u, p_diag=in_p)


def _summarise(u: Array, v: Array, e: Array, of_p: Split, of_q: Split) -> tuple[Summary, Fit]:
    """The sums over all the rows, and the regression of δ."""
    operands = of_q.weighted(u - v), of_q.weighted(v), e[:, None] * of_q.basis
    delta_in_basis, v_in_basis, e_in_basis = (matmul(of_q.basis.T, x) for x in operands)
    u, v, e, weights = (take_rows(x, of_q.aside) for x in (u, v, e, of_q.weights))
    gain_in_basis, gain_aside = of_q.gain_terms()
    of_delta = of_q.fit(delta_in_basis, weights[:, None] * (u - v))
    of_scaled_gain = of_q.fit(matmul(e_in_basis, gain_in_basis), e[:, None] * gain_aside)
    explained = matmul(v_in_basis.T, gain_in_basis) + matmul((weights[:, None] * v).T, gain_aside)
    middle, rank = _sandwich_middle(of_q, e_in_basis, e), len(explained)
    in_basis, aside = zip(
        of_p.gain_terms(),
        (gain_in_basis, gain_aside),
        of_delta[:2],
        of_scaled_gain[:2],
        strict=True,
    )
    corrections = [jnp.sum(x.aside_inverse**2, axis=1) for x in (of_p, of_q)]
    summary = Summary(
        stack([*in_basis, explained, of_delta.latent.T, middle[:rank, :rank]]),
        stack(aside),
        stack([*corrections, diagonal(middle)[rank:]]),
    )
    return summary, of_delta


@jax.jit  # so that it is traced once for each shape
def divergence(offset: Array, u: Array, p: Array, v: Array, q: Array) -> LowRankKL:
    """KL(N(offset, P) ‖ N(0, Q)), for factors of one rank."""
    of_p, of_q = split(u, p), split(v, q)
    small_logdets = of_q.weighted_logdet - of_p.weighted_logdet
    # Every result is multiplied by these weights, and so is NaN if either matrix is invalid.
    of_q = of_q._replace(weights=nan_unless(jnp.isfinite(small_logdets), of_q.weights))
    e = relative_difference(p, q, of_q.pivots)
    summary, of_delta = _summarise(u, v, e, of_p, of_q)
    *gradients, squares, corrections = by_rows(u, v, e, of_p, of_q, summary)
    squares += jnp.sum(of_delta.squares)
    of_factors = squares + corrections + 2 * jnp.trace(of_delta.latent)
    e_kept, log_ratio = jnp.where(of_q.kept, e, 0), log_of_ratio(of_p.pivots, of_q.pivots)
    by_row = jnp.where(of_p.kept & of_q.kept, excess_over_log(e, log_ratio), e_kept - log_ratio)
    means = of_q.regress(of_q.weighted(offset[:, None]))
    far = LowRankKL(
        (jnp.sum(by_row) + of_factors + small_logdets) / 2,
        jnp.sum(e_kept) + of_factors,
        of_q.weighted(means.solved)[:, 0],
        means.latent[:, 0],
        *gradients,
    )
    result = _refined_if_near(far, (squares < 1) & jnp.all(jnp.abs(e_kept) < 0.5), u, v, e, of_q)
    return result._replace(value=result.value + means.squares[0] / 2)
