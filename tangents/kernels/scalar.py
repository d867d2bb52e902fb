"""Scalar terms that keep their relative accuracy where the textbook forms cancel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def excess_over_log(e: Array, log_ratio: Array) -> Array:
    """e − log(1 + e), given log(1 + e) for use where e is far from zero.

    With s = e / (2 + e), log(1 + e) = 2 atanh s and e − 2s = es, which leaves a short series
    whose first term dominates.
    """
    near = jnp.abs(e) < 0.5
    small = jnp.where(near, e, 0)
    s = small / (2 + small)
    series = jnp.zeros_like(s)
    for k in range(jnp.finfo(e.dtype).nmant // 3, 0, -1):  # s² ≤ 1/9 gains 3 bits a term
        series = (series + 2 / (2 * k + 1)) * (s * s)
    return jnp.where(near, s * (small - series), e - log_ratio)


def balancing_scale(deviation: Array) -> Array:
    """A power of two that moves a standard deviation well inside the floating-point range.

    XLA flushes subnormal numbers to zero, and with them the difference of two tiny variances.
    """
    step = 2.0 ** (jnp.finfo(deviation.dtype).maxexp // 4)
    one = jnp.ones_like(deviation)
    return jnp.where(deviation < 1 / step, step, jnp.where(deviation > step, 1 / step, one))


def variance_divergence(p: Array, q: Array) -> tuple[Array, Array]:
    """KL(N(0, p) ‖ N(0, q)) elementwise, and the relative difference (p − q) / q."""
    scale = balancing_scale(jnp.sqrt(q)) ** 2
    # The barrier stops XLA from rewriting a later e / p as a division by p q, which overflows.
    e = lax.optimization_barrier((p * scale - q * scale) / (q * scale))
    # The ratio's logarithm is the more accurate, unless the ratio leaves the range.
    ratio = p / q
    in_range = (ratio > jnp.finfo(p.dtype).tiny) & jnp.isfinite(ratio)
    log_ratio = jnp.where(in_range, jnp.log(jnp.where(in_range, ratio, 1)), jnp.log(p) - jnp.log(q))
    return excess_over_log(e, log_ratio) / 2, e
