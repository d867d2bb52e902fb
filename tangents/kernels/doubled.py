"""Numbers held as the sum of two floats, for the few sums that need twice the precision."""

from itertools import product

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Doubled = tuple[Array, Array]


def two_sum(a: Array, b: Array) -> Doubled:
    """a + b, and exactly what rounding took from it."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Array) -> Doubled:
    """Two numbers that add up to x, each with so few digits that a product of two is exact."""
    info = jnp.finfo(x.dtype)
    high = lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
    return high, x - high


def doubled_product(a: Array, b: Array) -> Doubled:
    """`a @ b` for two matrices."""

    def add(total: Doubled, pair: tuple[Array, Array]) -> tuple[Doubled, None]:
        high, low = total
        for x, y in product(_halves(pair[0]), _halves(pair[1])):
            high, lost = two_sum(high, x[:, None] * y[None])
            low += lost
        return (high, low), None

    zero = jnp.zeros_like(a[:, :1] * b[:1])
    return lax.scan(add, (zero, zero), (a.T, b))[0]
