"""Banded matrices in SciPy's lower form: `bands[k, i]` is entry (i + k, i).

Each recurrence is one `scan` over the rows, so the program does not grow with their number.
"""

from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless, times, varying_like
from tangents.kernels.units import power_of_two, unit_of_deviation


def shift(x: Array, by: int) -> Array:
    """`x` moved `by` places along its first axis, with zeros moved in."""
    by = max(-len(x), min(by, len(x)))
    padding = [(by, -by, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def inside(shape: tuple[int, ...]) -> Array:
    """Which stored entries lie in the matrix: band k has only n − k."""
    offsets, columns = jnp.indices(shape[-2:], sparse=True)
    return lax.broadcast_to_rank(offsets + columns < shape[-1], len(shape))


def masked(bands: Array) -> Array:
    return jnp.where(inside(bands.shape), bands, 0)


def widened(bands: Array, width: int) -> Array:
    """The bands with zero ones added, so that there are at least `width` off the diagonal."""
    extra = max(0, width + 1 - bands.shape[-2])
    return jnp.pad(bands, [(0, 0)] * (bands.ndim - 2) + [(0, extra), (0, 0)])


def entries(lower: Array, upper: Array, rows: Array, columns: Array) -> Array:
    """Entries of the matrix with these lower bands, whose transpose has the bands `upper`."""

    def triangle(bands: Array, offset: Array, start: Array) -> Array:
        return jnp.where(offset < len(bands), bands[jnp.clip(offset, 0, len(bands) - 1), start], 0)

    below, above = triangle(lower, rows - columns, columns), triangle(upper, columns - rows, rows)
    return jnp.where(rows >= columns, below, above)


def multiply(lower: Array, upper: Array, x: Array) -> Array:
    result = lower[0][:, None] * x
    for k in range(1, len(lower)):
        result += shift(lower[k][:, None] * x, k)
    for k in range(1, len(upper)):
        result += upper[k][:, None] * shift(x, -k)
    return result


def scaled_on_both_sides(bands: Array, d: Array) -> Array:
    """The bands of diag(d) A diag(d)."""
    return times(scaled_rows(bands, d), d[None])


def _by_rows(bands: Array) -> Array:
    """Row i holds the entries (i, i), (i, i − 1), …, (i, i − p)."""
    return jnp.stack([shift(band, k) for k, band in enumerate(bands)], axis=1)


def _outer_bands(left: Array, right: Array) -> Array:
    """The lower bands of the outer product of two short vectors."""
    return jnp.stack([shift(left, -j) for j in range(len(left))], axis=1) * right[None]


def gram(factor: Array) -> Array:
    """The bands of L Lᵀ, from the masked bands of a real L."""
    terms = (shift((shift(factor, -j) * factor[j][None]).T, j).T for j in range(len(factor)))
    return reduce(add, terms)


def scaled_rows(bands: Array, d: Array) -> Array:
    """The lower bands of diag(d) A."""
    return times(masked(bands), jnp.stack([shift(d, -k) for k in range(len(bands))]))


def factor_difference(difference: Array, p_factor: Array, q_factor: Array) -> Array:
    """The bands of ΔL = Lp − Lq, given those of `difference` = P − Q and of the two factors.

    When P is near Q, the rounding of the factors is larger than ΔL, so they cannot be subtracted.
    Instead this solves ΔL Lpᵀ + Lq ΔLᵀ = P − Q, one column at a time, as `cholesky` does.
    """

    def eliminate(pending: Array, columns: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        change, p, q = columns
        rest = change - pending[:, 0]
        column = (rest - q * (rest[0] / (p[0] + q[0]))) / p[0]
        return shift((pending + _outer_bands(column, p) + _outer_bands(q, column)).T, -1).T, column

    start = jnp.zeros_like(difference, shape=(len(difference), len(difference)))
    return lax.scan(eliminate, start, (difference.T, p_factor.T, q_factor.T))[1].T


def cholesky(bands: Array) -> Array:
    """The bands of the lower factor: all NaN, unless the matrix is positive definite."""

    @jax.checkpoint
    def eliminate(pending: Array, column: Array) -> tuple[Array, Array]:
        # Each finished column subtracts its outer product from the next few. `pending[k, j]` is the
        # total that is still to be subtracted from band k of the column j places ahead.
        column = column - pending[:, 0]
        column = column / jnp.sqrt(column[0].real).astype(column.dtype)
        return shift((pending + _outer_bands(column, column.conj())).T, -1).T, column

    start = jnp.zeros_like(bands, shape=(len(bands), len(bands)))
    factor = lax.scan(eliminate, start, bands.T)[1].T
    return nan_unless(jnp.all(jnp.isfinite(factor)), factor)


def _substitute(rows: Array, b: Array, reverse: bool) -> Array:
    """Find the unknowns in turn. In row i, `rows[i, k]` multiplies the one from k steps ago."""

    def step(recent: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, right = row
        x = (right - jnp.sum(coefficients[1:, None] * recent, axis=0)) / coefficients[0]
        return jnp.concatenate([x[None], recent])[:-1], x

    start = jnp.zeros_like(b, shape=(rows.shape[1] - 1, b.shape[1]))
    return lax.scan(step, start, (rows, b), reverse=reverse)[1]


def solve_triangular(bands: Array, b: Array, lower: bool) -> Array:
    """Solve with the lower triangular matrix of these bands, or with its transpose.

    It is differentiated implicitly, so the backward pass stores only the solution. Autodiff of the
    loop would store every step.
    """

    def solve(lower: bool, b: Array) -> Array:
        return _substitute(_by_rows(bands) if lower else bands.T, b, reverse=not lower)

    sides = (bands, bands[:1]) if lower else (bands[:1], bands)
    return lax.custom_linear_solve(
        lambda x: multiply(*sides, x),
        varying_like(b, bands),
        solve=lambda _, b: solve(lower, b),
        transpose_solve=lambda _, b: solve(not lower, b),
    )


def inverse_bands(factor: Array) -> Array:
    """The entries of (L Lᴴ)⁻¹ within the bands of L, by Takahashi's recursion.

    Z L = L⁻ᴴ is upper triangular, so each column of Z follows from the p after it.
    """
    # The derivatives of the recursion divide by fourth powers of the pivots, which can overflow.
    # So it runs in units in which the pivots are near 1.
    scale = power_of_two(-unit_of_deviation(factor[0]), factor.dtype)
    return scaled_on_both_sides(_takahashi(scaled_rows(factor, scale)), scale)


def _takahashi(factor: Array) -> Array:
    if len(factor) == 1:
        return 1 / (factor * factor.conj())

    @jax.checkpoint
    def step(after: Array, column: Array) -> tuple[Array, Array]:
        ratios = column[1:] / column[0]
        below = -jnp.sum(after * ratios[None], axis=1)
        corner = 1 / (column[0] * column[0].conj()) - jnp.sum(ratios * below.conj())
        top = jnp.concatenate([corner[None], below.conj()])
        window = jnp.concatenate([top[None], jnp.concatenate([below[:, None], after], axis=1)])
        return window[:-1, :-1], window[:, 0]

    start = jnp.zeros_like(factor, shape=(len(factor) - 1, len(factor) - 1))
    return lax.scan(step, start, factor.T, reverse=True)[1].T


def eliminate_with_pivoting(bands: Array, b: Array) -> tuple[Array, Array]:
    """Reduce a symmetric system, definite or not, to an upper triangular one.

    Returns the bands of that triangle's transpose, twice as many, and the new right-hand side.
    """
    p = len(bands) - 1
    # Row i holds columns i − p to i + p, then b. A window of p + 1 rows moves down the matrix.
    rows = jnp.concatenate([_by_rows(bands)[:, ::-1], bands[1:].T, b], axis=1)
    rows = jnp.pad(rows, [(0, p), (0, 0)])

    def advance(window: Array, by: int) -> Array:
        matrix, right = jnp.split(window, [2 * p + 1], axis=1)
        return jnp.concatenate([shift(matrix.T, -by).T, right], axis=1)

    def step(window: Array, row: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([window, row[None]])
        best = jnp.argmax(jnp.abs(window[:, 0]))
        pivot = window[best]
        others = jnp.where((jnp.arange(p + 1) == best)[:, None], window[:1], window)[1:]
        ratios = others[:, :1] / jnp.where(pivot[0] == 0, 1, pivot[0])
        return advance(others - ratios * pivot[None], 1), pivot

    start = jnp.concatenate([rows[:0], *(advance(rows[i : i + 1], p - i) for i in range(p))])
    upper, right = jnp.split(lax.scan(step, start, rows[p:])[1], [2 * p + 1], axis=1)
    return upper.T, right
