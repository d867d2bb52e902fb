"""Scalar terms that keep their relative accuracy where the textbook forms cancel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.units import log_of_power, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp


def _near_zero(e: Array) -> tuple[Array, Array]:
    """Where the series serves, and `e` with zeros elsewhere."""
    near = jnp.abs(e) < 0.5
    return near, jnp.where(near, e, 0)


@lasting_jvp
@jax.jit  # so that it is traced once for each shape
def excess_over_log(e: Array, log_ratio: Array) -> Array:
    """e − log(1 + e), given log(1 + e) for use where e is far from zero.

    Near zero the two terms cancel, so a series is used there. With s = e / (2 + e), log(1 + e) is
    2s + 2s³/3 + 2s⁵/5 + …, and e − 2s is e s. That leaves s (e − 2s²/3 − 2s⁴/5 − …), in which the
    first term dominates.
    """
    near, small = _near_zero(e)
    s = small / (2 + small)
    series = jnp.zeros_like(s)
    for k in range(jnp.finfo(e.dtype).nmant // 3, 0, -1):  # s² ≤ 1/9 gains 3 bits a term
        series = (series + 2 / (2 * k + 1)) * (s * s)
    return jnp.where(near, s * (small - series), e - log_ratio)


@excess_over_log.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (e, _), (de, d_log) = primals, tangents
    near, small = _near_zero(e)
    return excess_over_log(*primals), jnp.where(near, small / (1 + small) * de, de - d_log)


def relative_difference(p: Array, q: Array, unit: Array) -> Array:
    """(p − q) / `unit`, for variances at any scale.

    The difference of two tiny variances is subnormal, and XLA flushes such numbers to zero. So all
    three are first multiplied by a power of two that brings `unit` near 1.
    """
    scale = power_of_two(-2 * unit_of_variance(unit), unit.dtype)
    # The barrier stops XLA from rewriting a later e / p as a division by p q, which overflows.
    return lax.optimization_barrier((p * scale - q * scale) / (unit * scale))


def log_of_ratio(p: Array, q: Array) -> Array:
    """log(p / q) for variances, even if their ratio is beyond the range of the dtype."""
    p_unit, q_unit = unit_of_variance(p), unit_of_variance(q)
    p, q = p * power_of_two(-2 * p_unit, p.dtype), q * power_of_two(-2 * q_unit, q.dtype)
    return jnp.log(p / q) + log_of_power(2 * (p_unit - q_unit), p.dtype)


def variance_divergence(p: Array, q: Array) -> tuple[Array, Array]:
    """KL(N(0, p) ‖ N(0, q)) elementwise, and the relative difference (p − q) / q."""
    e = relative_difference(p, q, q)
    return excess_over_log(e, log_of_ratio(p, q)) / 2, e
