"""The density and the KL divergence of Gaussians of low rank plus a diagonal."""

from math import log, pi
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import matmul
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import fused_rule
from tangents.matrices.covariance.density import at_finite_point
from tangents.matrices.dispatch.closed_forms import KLTerms, as_kl, register_closed_form
from tangents.matrices.low_rank.kernels import low_rank_divergence, woodbury
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal


def _density_pullback(density: woodbury.Density, ct: Array) -> tuple[Array, Array, Array]:
    pull = ct * density.solved
    in_factor = matmul(pull[:, None], density.latent[None]) - ct * density.gain
    return -pull, in_factor, (pull * density.solved - ct * density.inverse_diagonal) / 2


low_rank_density_rule = fused_rule(woodbury.density_terms, _density_pullback)


@at_finite_point.register
def _(cov: LowRankPlusDiagonal, offset: Array) -> Array:
    balanced: Any = cov.balanced_form()
    A = balanced.matrix
    value = low_rank_density_rule(balanced.divided(offset), A.factor, A.diag)
    return value - (balanced.logdet_of_units() + len(offset) * log(2 * pi)) / 2


def _low_rank_pullback(kl: low_rank_divergence.LowRankKL, cts: KLTerms) -> tuple[Array, ...]:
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


@register_closed_form("low-rank", LowRankPlusDiagonal, Cost.LINEAR)
def low_rank_kl(offset: Array, P: LowRankPlusDiagonal, Q: LowRankPlusDiagonal) -> KLTerms:
    rank = max(A.factor.shape[1] for A in (P, Q))
    u, v = (jnp.pad(A.factor, [(0, 0), (0, rank - A.factor.shape[1])]) for A in (P, Q))
    return low_rank_rule(offset, u, P.diag, v, Q.diag)
