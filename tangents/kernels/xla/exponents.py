"""Between floats and their binary exponents. Neither way has a derivative.

The fastest way is through the bits. A TPU emulates float64, and its compiler is reported to reject
that. So these are primitives, which use exact arithmetic there instead.
"""

from collections.abc import Callable
from functools import reduce
from operator import mul

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike

from tangents.kernels.xla.primitives import Target, define, define_batching


def _power(target: Target, exponent: Array, dtype: np.dtype) -> Array:
    info = jnp.finfo(dtype)
    exponent = jnp.clip(exponent, 1 - info.maxexp, info.maxexp)
    if info.bits < 64 or not target.tpu:
        biased = (exponent + (info.maxexp - 1)).astype(f"int{info.bits}")
        return lax.bitcast_convert_type(biased << info.nmant, dtype)
    size, one = jnp.abs(exponent), jnp.ones_like(exponent, dtype)
    factors = (
        jnp.where((size >> bit) & 1 == 1, jnp.where(exponent < 0, 0.5**2**bit, 2.0**2**bit), one)
        for bit in range(10)
    )
    inside = jnp.where(exponent == 1 - info.maxexp, 0, reduce(mul, factors))
    return jnp.where(exponent == info.maxexp, jnp.inf, inside)


def _exponent(target: Target, x: Array, dtype: np.dtype) -> Array:
    info = jnp.finfo(x.dtype)
    if info.bits < 64 or not target.tpu:
        bits = lax.bitcast_convert_type(x, f"int{info.bits}")
        return (bits >> info.nmant).astype(dtype) - (info.maxexp - 1)
    # The logarithm rounds, so the nearest whole number to it is the answer, or is one too large.
    logarithm = jnp.where(jnp.isnan(x), jnp.inf, jnp.log2(x))
    nearest = jnp.clip(jnp.round(logarithm), 1 - info.maxexp, info.maxexp).astype(dtype)
    return nearest - (x < _power(target, nearest, x.dtype)).astype(dtype)


def _entrywise(name: str, implementation: Callable[..., Array]) -> Callable[..., Array]:
    primitive = define(name, implementation)
    primitive.def_abstract_eval(lambda x, dtype: x.update(dtype=dtype, weak_type=False))
    define_batching(primitive, lambda xs, axes, dtype: (primitive.bind(*xs, dtype=dtype), axes[0]))
    return primitive.bind


_bind_power = _entrywise("tangents_power_of_two", _power)
_bind_exponent = _entrywise("tangents_binary_exponent", _exponent)


def binary_exponent(x: Array) -> Array:
    """floor(log₂ |x|)."""
    return _bind_exponent(jnp.abs(lax.stop_gradient(x)), dtype=np.dtype("int32"))


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """Exactly 2 ** `exponent`, which is 0 or infinity beyond the range of `dtype`."""
    return _bind_power(jnp.asarray(exponent, jnp.int32), dtype=jnp.finfo(dtype).dtype).astype(dtype)
