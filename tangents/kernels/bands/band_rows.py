"""The recurrences of a narrow band, one row at a time: the fastest way on a CPU.

`band_factor.py` says what each one solves. A step keeps a small dense window on the rows ahead.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.bands import banded


def _advanced(window: Array) -> Array:
    return jnp.pad(window[1:, 1:], (0, 1))


def _empty(like: Array, size: int) -> Array:
    return jnp.zeros_like(like, shape=(size, size))


def cholesky(bands: Array) -> Array:
    def eliminate(pending: Array, column: Array) -> tuple[Array, Array]:
        # `pending` is what the finished columns have yet to subtract from the next few.
        column = column - pending[0]
        # The next step waits for one division, and not for the square root.
        lost = (column / column[0])[:, None] * column[None]
        return _advanced(pending + lost), column / jnp.sqrt(column[0])

    return lax.scan(eliminate, _empty(bands, len(bands)), bands.T)[1].T


def factor_change(p_factor: Array, q_factor: Array, difference: Array) -> Array:
    def eliminate(pending: Array, columns: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        p, q, change = columns
        rest = change - pending[0]
        column = (rest - q * (rest[0] / (p[0] + q[0]))) / p[0]
        return _advanced(pending + p[:, None] * column[None] + column[:, None] * q[None]), column

    start = _empty(difference, len(difference))
    return lax.scan(eliminate, start, (p_factor.T, q_factor.T, difference.T))[1].T


def takahashi(factor: Array, right: Array | None) -> Array:
    def step(after: Array, columns: tuple[Array, Array | None]) -> tuple[Array, Array]:
        # `after` is Z on the rows below this one, in a window whose first row and column are zero.
        column, target = columns
        target = jnp.where(places == 0, 1 / column[0], 0) if target is None else target
        found = (target - jnp.sum(after * column[:, None], axis=0)) / column[0]
        corner = found[0] - jnp.sum(found[1:] * column[1:]) / column[0]
        found = jnp.where(places == 0, corner, found)
        window = jnp.where(places[:, None] == 0, found[None], after)
        window = jnp.where(places[None] == 0, found[:, None], window)
        return jnp.pad(window[:-1, :-1], (1, 0)), found

    places, columns = jnp.arange(len(factor)), (factor.T, None if right is None else right.T)
    return lax.scan(step, _empty(factor, len(factor)), columns, reverse=True)[1].T


def substitute(bands: Array, b: Array, lower: bool) -> Array:
    def forward(pending: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, right = row
        x = (right - pending[0]) / column[0]
        return banded.shift(pending + column[:, None] * x[None], -1), x

    def backward(after: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        column, right = row
        x = (right - jnp.sum(column[1:, None] * after[:-1], axis=0)) / column[0]
        return jnp.concatenate([x[None], after[:-1]]), x

    start = jnp.zeros_like(b, shape=(len(bands), b.shape[1]))
    return lax.scan(forward if lower else backward, start, (bands.T, b), reverse=not lower)[1]
