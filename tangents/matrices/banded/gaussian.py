"""The KL divergence of Gaussians with banded covariances."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless, stack, with_value
from tangents.kernels.scalar import excess_over_log
from tangents.kernels.units import log_of_power
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.definite import definite
from tangents.matrices.banded.block_tridiagonal import BlockTridiagonal, stored_triangles
from tangents.matrices.banded.factor import FactorisedBand
from tangents.matrices.banded.kernels import band_factor, banded
from tangents.matrices.banded.symmetric import BandedCholesky
from tangents.matrices.dispatch.closed_forms import KLTerms, register_closed_form
from tangents.matrices.dispatch.table import BY_CLASS, Plan, built_in
from tangents.matrices.forms import mean_term


@register_closed_form("banded", FactorisedBand | BandedCholesky, Cost.LINEAR)
def banded_kl(offset: Array, P: Any, Q: Any, triangles: Any = None) -> KLTerms:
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
    return KLTerms(nan_unless(jnp.all(jnp.isfinite(log_ratios)), value), excess)


@built_in("kl", BlockTridiagonal, BlockTridiagonal, BY_CLASS + 1)
def _as_chains(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Any:
    if P.blocks.shape != Q.blocks.shape:
        return NotImplemented

    def run() -> Array:
        triangles = list(zip(stored_triangles(P), stored_triangles(Q), strict=True))
        return banded_kl(p_mean - q_mean, definite(P), definite(Q), triangles).value

    return Plan("banded closed form", Cost.LINEAR, run)
