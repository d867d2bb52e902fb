"""KL between two sparse matrices on one pattern, in a form that does not cancel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul, with_value
from tangents.kernels.indexing import take_or_zero
from tangents.kernels.scalar import excess_over_log
from tangents.kernels.units import log_of_power
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.sparse.kernels.fronts import Analysis, Group
from tangents.matrices.sparse.kernels.multifrontal import Panel, eliminate, inverse_fronts, staged


def _factor_change(
    analysis: Analysis, difference: Array, p: list[Panel], q: list[Panel]
) -> list[Array]:
    """ΔL = Lp − Lq for each group, from the values of P − Q.

    When P is near Q, the rounding of the factors is larger than ΔL, so they cannot be subtracted.
    Instead the elimination solves ΔL Lpᵀ + Lq ΔLᵀ = P − Q. On the pivots, Lq⁻¹ (P − Q) Lp⁻ᵀ is
    Lq⁻¹ ΔL plus the transpose of Lp⁻¹ ΔL, and those two overlap only on the diagonal.
    """
    pairs = zip(p, q, strict=True)

    def step(_: Group, corner: Array, side: Array) -> tuple[Array, Array]:
        ours, theirs = next(pairs)
        both = matmul(theirs.inverse, matmul(corner, ours.inverse.mT))
        share = diagonal(ours.corner) / diagonal(ours.corner + theirs.corner)
        top = matmul(theirs.corner, jnp.tril(both, -1) + diagonal_matrix(share * diagonal(both)))
        below = matmul(side - matmul(theirs.below, top.mT), ours.inverse.mT)
        loss = matmul(below, ours.below.mT) + matmul(theirs.below, below.mT)
        return jnp.concatenate([top, below], axis=1), loss

    return eliminate(analysis, difference, step)


@staged
def divergence(
    analysis: Analysis, own: list[Panel], q: list[Panel], unit: Array, difference: Array
) -> tuple[Array, Array]:
    """KL(N(0, P) ‖ N(0, Q)) and tr(Q⁻¹ P) − n, from terms that do not cancel.

    In Q's units, each coordinate of P is 2 ** `unit` times as large as its `own` factor says, and
    P − Q has the values `difference`. As for dense factors, KL is ½‖Lq⁻¹ ΔL‖² + Σ (e − log(1 + e)),
    where e is each pivot's relative change. The first term is ½ tr(ΔLᵀ Z ΔL), which stays within
    the fronts.
    """
    units = [[take_or_zero(unit, x) for x in (g.pivots, g.boundary)] for g in analysis.groups]

    def in_q_units(panel: Panel, units: list[Array]) -> Panel:
        top, rest = (power_of_two(e, difference.dtype)[..., None] for e in units)
        return Panel(top * panel.corner, panel.inverse / top.mT, rest * panel.below)

    p = list(map(in_q_units, own, units))
    near = jnp.all(jnp.abs(difference) < 0.25)
    exact = _factor_change(analysis, *lax.stop_gradient((difference, p, q)))
    value = excess = jnp.zeros((), difference.dtype)
    for k, inverse in enumerate(inverse_fronts(analysis, q)[0]):
        change = jnp.concatenate([p[k].corner - q[k].corner, p[k].below - q[k].below], axis=1)
        change = with_value(jnp.where(near, exact[k], change), change)
        pivot = diagonal(q[k].corner)
        e, squares = diagonal(change) / pivot, jnp.sum(change * matmul(inverse, change))
        logs = jnp.log(diagonal(own[k].corner) / pivot) + log_of_power(units[k][0], e.dtype)
        value += squares / 2 + jnp.sum(excess_over_log(e, logs))
        excess += squares + 2 * jnp.sum(e)
    return value, lax.stop_gradient(excess)
