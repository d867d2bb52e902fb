"""Exact sums over the columns of a matrix that is known only by its products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike

ENTRIES_PER_CHUNK = 2**20


def sum_over_columns(term: Callable[[Array, Array], Array], n: int, dtype: DTypeLike) -> Array:
    """The sum of `term(columns, start)` over chunks of the identity's columns.

    The last chunk is padded with zero columns. Each is recomputed in the backward pass, so that
    neither pass holds more than one.
    """
    width = max(1, min(n // 8, ENTRIES_PER_CHUNK // n))
    offsets = jnp.arange(n)[:, None] - jnp.arange(width)[None]

    @jax.checkpoint
    def chunk(start: Array) -> Array:
        return term((offsets == start).astype(dtype), start)

    starts = jnp.arange(0, n, width)
    # This call gives the total its shape and dtype. Its value is unused, so XLA never computes it.
    zero = jnp.zeros_like(chunk(starts[0]))
    return lax.scan(lambda total, start: (total + chunk(start), None), zero, starts)[0]


def entries_by_products(
    multiply: Callable[[Array], Array], n: int, dtype: DTypeLike, rows: Array, columns: Array
) -> Array:
    """`A[rows, columns]`, for the A with n columns by which `multiply` multiplies."""

    def pick(identity: Array, start: Array) -> Array:
        local = columns - start
        here = (local >= 0) & (local < identity.shape[1])
        return jnp.where(here, multiply(identity)[rows, jnp.where(here, local, 0)], 0)

    return sum_over_columns(pick, n, dtype)
