"""Differences of log Γ and of ψ that stay accurate when the degrees of freedom are large.

Stirling's formula is log Γ(x) = (x − ½) log x − x + ½ log 2π + R(x), with a small remainder R. Its
large terms are cancelled by hand, so that only logarithms of ratios, and remainders, are computed.
"""

from math import log, pi

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

# R(x) = Σ cₖ / x^(2k + 1), where cₖ is a Bernoulli number over (2k + 1)(2k + 2).
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def remainder(x: Array) -> Array:
    """R(x)."""
    threshold = 10 if jnp.finfo(x.dtype).bits == 64 else 3  # where the series reaches rounding
    is_large = x >= threshold
    step, small = 1 / jnp.where(is_large, x, threshold), jnp.where(is_large, 1, x)
    series = step * jnp.polyval(jnp.array(_SERIES[::-1], x.dtype), step * step)
    direct = gammaln(small) - (small - 0.5) * jnp.log(small) + small - log(2 * pi) / 2
    return jnp.where(is_large, series, direct)


def _log_of_shift(a: Array, h: Array) -> Array:
    """log((a + h) / a)."""
    return jnp.where(h > -a / 2, jnp.log1p(h / a), jnp.log((a + h) / a))


def log_gamma_ratio(a: Array, h: Array) -> Array:
    """log Γ(a + h) − log Γ(a) − h log a, which tends to 0 as a grows."""
    return (a + h - 0.5) * _log_of_shift(a, h) - h + (remainder(a + h) - remainder(a))


def digamma_over_log(a: Array, h: Array) -> Array:
    """ψ(a + h) − log a."""
    slope = jax.jvp(remainder, (a + h,), (jnp.ones_like(a + h),))[1]
    return _log_of_shift(a, h) - 0.5 / (a + h) + slope
