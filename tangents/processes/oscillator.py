"""A damped oscillator that is driven by white noise.

In the time τ = frequency · gap, with ζ = 1 / (2 quality), the state (x, x′) obeys x″ + 2ζ x′ + x =
noise. Its stationary covariance is the variance times I. With g for the response to a unit impulse,

    F = [[g′ + 2ζ g, g], [−g, g′]]        Q / variance = I − F Fᵀ = 4ζ ∫ (g, g′) (g, g′)ᵀ

Only Q₀₀ = 4ζ ∫ g² has no single form that does not cancel.
"""

from math import factorial
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.exporting import register_for_export
from tangents.matrices.reading.inputs import ArrayInput
from tangents.processes.kernel import AbstractKernel, checked_variance, set_parameters


def _series(coefficients: list[float] | Array, x: Array) -> Array:
    total = jnp.zeros_like(x)
    for c in list(coefficients)[::-1]:
        total = total * x + c
    return total


def _response(zeta: Array, tau: Array) -> tuple[Array, Array, Array]:
    """g, g′, and 1 − F₀₀. Each branch is given harmless arguments where it is not chosen."""
    excess = (zeta - 1) * (zeta + 1)
    rate = jnp.sqrt(jnp.abs(jnp.where(excess == 0, 1, excess)))
    # Near critical damping, the cosine and the sine over its rate are series in one number.
    is_near = jnp.abs(excess) * tau * tau < 1
    square, terms = (
        jnp.where(is_near, excess * tau * tau, 0),
        range(10 if tau.dtype.itemsize > 4 else 6),
    )
    even, odd = (_series([1 / factorial(2 * k + j) for k in terms], square) for j in (0, 1))
    even = jnp.where(is_near, even, jnp.cos(rate * tau))
    odd = jnp.where(is_near, odd * tau, jnp.sin(rate * tau) / rate)
    decay = jnp.exp(-zeta * tau)
    ringing = decay * odd, decay * (even - zeta * odd), 1 - decay * (even + zeta * odd)
    # Far above it there are two rates, whose product is 1.
    fast = zeta + rate
    lost_slow, lost_fast = -jnp.expm1(-tau / fast), -jnp.expm1(-tau * fast)
    slow, quick = jnp.exp(-tau / fast), jnp.exp(-tau * fast)
    creeping = slow - quick, fast * quick - slow / fast, fast * lost_slow - lost_fast / fast
    creeps = (excess > 0) & (jnp.abs(excess) * tau * tau >= 1 / 16)
    g, slope, drop = (
        jnp.where(creeps, a / (2 * rate), b) for a, b in zip(creeping, ringing, strict=True)
    )
    return g, slope, drop


def _short_variance(zeta: Array, tau: Array, speed: Array) -> Array:
    """Q₀₀ as a series in `speed` · τ. The derivatives of g², g g′ and g′² are linear in them."""

    def differentiate(state: tuple[Array, Array, Array], k: Array) -> tuple[tuple, Array]:
        a, b, c = state
        moved = 2 * b, c - a - 2 * zeta * b, -2 * b - 4 * zeta * c
        return tuple(x / (speed * k) for x in moved), a / k

    zero, count = jnp.zeros_like(zeta), 26 if tau.dtype.itemsize > 4 else 17
    coefficients = lax.scan(
        differentiate, (zero, zero, zero + 1), jnp.arange(1, count, dtype=tau.dtype)
    )[1]
    return 4 * zeta * tau * _series(coefficients, speed * tau)


@final
class Oscillator(AbstractKernel):
    """x″ + (ω / Q) x′ + ω² x = white noise, for the angular `frequency` ω and the `quality` Q.

    `variance` is that of x. It rings if Q > ½, and creeps if Q < ½. At Q = ½ it is the Matérn
    kernel of order 1.5 and length √3 / ω, and it is smooth through that point.

    Examples:
        >>> import tangents as tg
        >>> from tangents.processes import Oscillator
        >>> round(float(tg.to_dense(Oscillator(1, 1, 0.5).covariance([0, 1]))[0, 1]), 4)  # 2 / e
        0.7358
    """

    variance: Array
    frequency: Array
    quality: Array

    leaf_ranks = {"variance": 0, "frequency": 0, "quality": 0}
    positive_fields = ("variance", "frequency", "quality")

    def __init__(self, variance: ArrayInput, frequency: ArrayInput, quality: ArrayInput):
        set_parameters(self, variance=variance, frequency=frequency, quality=quality)

    def stationary_covariance(self) -> Array:
        return checked_variance(self) * jnp.eye(2, dtype=self.variance.dtype)

    def readout(self) -> Array:
        return jnp.eye(1, 2, dtype=self.variance.dtype)[0]

    def step(self, gap: Array) -> tuple[Array, Array]:
        zeta, tau = 0.5 / self.quality, self.frequency * gap
        g, slope, drop = _response(zeta, tau)
        stay, lost = slope + 2 * zeta * g, -jnp.expm1(-2 * zeta * tau)
        speed = lax.stop_gradient(jnp.maximum(1, 2 * zeta))
        is_short = speed * tau < 1
        long = jnp.where(zeta > 1, drop * (2 - drop) - g * g, lost - 2 * zeta * g * stay)
        own = jnp.where(is_short, _short_variance(zeta, jnp.where(is_short, tau, 0), speed), long)
        shared = 2 * zeta * g * g
        Q = jnp.array([[own, shared], [shared, lost + 2 * zeta * g * slope]])
        return jnp.array([[stay, g], [-g, slope]]), checked_variance(self) * Q


register_for_export("tangents.processes", [Oscillator])
