"""Solves and determinants of a symmetric band that need not be definite, and has balanced units.

A CPU takes Gaussian elimination with pivoting, row by row. An accelerator takes cyclic reduction.
"""

from math import isqrt

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import argmax
from tangents.kernels.bands import band_factor, banded, cyclic_reduction
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.by_platform import by_platform
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.kernels.xla.primitives import Target


def _eliminate(bands: Array, b: Array) -> tuple[Array, Array]:
    """Reduce the system to an upper triangular one.

    Returns the bands of that triangle's transpose, twice as many, and the new right-hand side.
    """
    p, n = len(bands) - 1, len(b)
    # Row i holds columns i − p to i + p, then b. A window of p + 1 rows moves down the matrix.
    rows = jnp.concatenate([banded.by_rows(bands)[:, ::-1], bands[1:].T, b], axis=1)
    length = isqrt(n)
    rows = jnp.pad(rows, [(0, p + -n % length), (0, 0)])

    def step(window: Array, row: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([window, row[None]])
        best = argmax(jnp.abs(window[:, 0]))
        pivot = window[best]
        others = jnp.where(
            (jnp.arange(p + 1, dtype=best.dtype) == best)[:, None], window[:1], window
        )[1:]
        ratios = others[:, :1] / jnp.where(pivot[0] == 0, 1, pivot[0])
        matrix, right = jnp.split(others - ratios * pivot[None], [2 * p + 1], axis=1)
        return jnp.concatenate([banded.shift(matrix.T, -1).T, right], axis=1), pivot

    # The first p rows start left of column 0, so each is moved until its entries begin there.
    matrix, right = jnp.split(rows[:p], [2 * p + 1], axis=1)
    matrix = banded.skewed(matrix) if p else matrix
    matrix = jnp.pad(matrix[:, p:], [(0, 0), (0, 2 * p + 1 - matrix[:, p:].shape[1])])
    # Runs of √n rows are recomputed in the backward pass, so it stores 2√n windows, and not n.
    run = jax.checkpoint(lambda window, rows: lax.scan(step, window, rows))
    runs = rows[p:].reshape(-1, length, rows.shape[1])
    found = lax.scan(run, jnp.concatenate([matrix, right], axis=1), runs)[1]
    upper, right = jnp.split(found.reshape(-1, rows.shape[1])[:n], [2 * p + 1], axis=1)
    return upper.T, right


def _reduced(bands: Array) -> cyclic_reduction.Reduction:
    return cyclic_reduction.of_band(banded.masked(bands), banded.masked(bands))


@jax.jit  # so that an eager call does not compile its method again
def solve(bands: Array, b: Array) -> Array:
    """It has no derivative."""

    def method(target: Target, bands: Array, b: Array) -> Array:
        if not target.cpu:
            return _reduced(bands).solve(b)
        upper, right = _eliminate(bands, b)
        return band_factor.solve_triangular(upper, right, lower=False)

    return by_platform(method, b, bands, b, together=True)


def _plain_logdet(target: Target, bands: Array) -> Array:
    if not target.cpu:
        return sum_of_logs(_reduced(bands).pivots)
    return sum_of_logs(_eliminate(bands, jnp.zeros_like(bands, shape=(bands.shape[1], 0)))[0][0])


@jax.jit
def _logdet_and_gradient(bands: Array) -> tuple[Array, Array]:
    both, like = jax.value_and_grad(_plain_logdet, 1), (bands[0, 0].real, bands)
    return by_platform(both, like, bands, together=True, differentiable=True)


@lasting_jvp
@jax.jit
def logdet(bands: Array) -> Array:
    return by_platform(_plain_logdet, bands[0, 0].real, bands, together=True)


@logdet.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, gradient = _logdet_and_gradient(*primals)
    return value, jnp.sum(gradient * banded.masked(*tangents)).real
