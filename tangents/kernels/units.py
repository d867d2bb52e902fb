"""Changes of units by powers of two, which round nothing.

A variance of 1e-20 is an ordinary float32, but its square is not, and its logarithm is large
enough to hide the digits of whatever is added to it. So each coordinate is first moved to units
in which its variance is near 1. The exponents of that change are integers, and add exactly.
"""

from math import log

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike

from tangents.kernels.arrays import diagonal, with_value
from tangents.kernels.xla.exponents import binary_exponent, power_of_two


def unit_of_variance(variance: Array) -> Array:
    """The e for which variance / 4ᵉ lies in [½, 2), limited so that ½ 4⁻ᵉ is a normal number."""
    limit = jnp.finfo(variance.dtype).maxexp // 2 - 2
    return jnp.clip((binary_exponent(variance) + 1) >> 1, -limit, limit)


def unit_of_deviation(deviation: Array) -> Array:
    """The e for which |deviation| / 2ᵉ is within a factor √2 of 1, limited in the same way."""
    limit = jnp.finfo(deviation.dtype).maxexp - 2
    return jnp.clip(binary_exponent(deviation * 2**0.5), -limit, limit)


def log_of_power(exponent: Array, dtype: DTypeLike) -> Array:
    """log 2 ** `exponent`."""
    return exponent.astype(jnp.finfo(dtype).dtype) * log(2)


def sum_of_logs(x: Array) -> Array:
    """Σ log |x|, with an error that does not grow with the size of the terms."""
    magnitude = jnp.abs(x)
    unit = unit_of_deviation(magnitude)
    near_one = magnitude * power_of_two(-unit, magnitude.dtype)
    return jnp.sum(jnp.log(near_one)) + log_of_power(jnp.sum(unit.astype(near_one.dtype)), x.dtype)


def inverse_root(variance: Array) -> Array:
    """1 / √variance, whose derivative does not overflow on its way to a finite result."""
    scale = power_of_two(-unit_of_variance(variance), variance.dtype)
    return scale * lax.rsqrt(variance * (scale * scale))


def root_or_zero(variance: Array) -> Array:
    """√variance, with a derivative of zero where that would be infinite."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def quotient(x: Array | float, y: Array) -> Array:
    """x / y. JAX's own derivative forms 1 / y², which overflows long before x / y² does."""
    scale = power_of_two(-unit_of_deviation(y), y.dtype)
    return (x * scale) / (y * scale)


def reciprocal(x: Array) -> Array:
    return quotient(1, x)


def unit_if_harmless(unit: Array, rescaled: Array) -> Array:
    """`unit`, or zero if the `rescaled` matrix has entries far larger than its diagonal.

    That cannot happen to a definite matrix. An indefinite one may have a diagonal near zero that
    says nothing about its units.
    """
    return jnp.where(jnp.all(jnp.abs(rescaled) <= 32), unit, 0)


def unit_of_matrix(a: Array) -> Array:
    """The exponents that bring the diagonal of any square `a` near 1, where that is harmless."""
    unit = unit_of_variance(diagonal(a))
    return unit_if_harmless(unit, in_units(a, unit))


def in_units(a: Array, unit: Array) -> Array:
    """The matrix `a` with each row and each column divided by 2 ** `unit`."""
    scale = power_of_two(-unit, a.dtype)
    return a * (scale[:, None] * scale[None])


def at_one(scale: Array) -> Array:
    """Ones, with the relative derivatives of `scale`: a change of units that rounds nothing."""
    return with_value(1.0, quotient(scale, lax.stop_gradient(scale)))
