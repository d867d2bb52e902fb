"""The unknown part z of a series' start, by least squares.

The filter's whitened innovations are v + X z, where v is their first column and X the others. The
entries of z are independent, with mean zero and the given `precisions`, which are 0 if z is flat.
So the evidence is the filter's own, with the integral over z in place of exp(−‖v‖² / 2).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, epsilon, matmul
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.triangular import cholesky, invert_triangular, solve_triangular
from tangents.kernels.singularity import least_nonzero_eigenvalue, rounding_of_root
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.series.kernels.kalman import Steps
from tangents.matrices.series.kernels.loops import at, in_rounds, prepended


class Fit(NamedTuple):
    mean: Array  # of z, as a column
    root: Array  # of its covariance
    residual: Array  # v + X mean
    basis: Array  # X root
    log_integral: Array  # without the constant of z's own density
    faults: Array  # whether a direction is left flat, and whether one is fixed to too few digits


def squared_rounding(steps: Steps, columns: Array, variances: Array) -> Array:
    """About the square of the rounding in each column of X, `(T, k)`, over u².

    `columns` are the states' own, `(T, d, k)`. A transition that is not made of whole numbers adds
    its rounding at every step, as a rotation's does to the phase.
    """
    steps, columns, variances = lax.stop_gradient((steps, columns, variances))
    is_inexact = jnp.any(steps.transition != jnp.round(steps.transition), axis=(0, 2))
    times = jnp.arange(len(columns), dtype=columns.dtype)[:, None]
    weights = jnp.sum(steps.rows.inert()[0] ** 2 / variances[..., None], axis=1)
    weights *= (32 + jnp.where(is_inexact[None], 4 * times, 0)) ** 2
    return jnp.sum(weights[..., None] * columns * columns, axis=1)


def _faults(upper: Array, root: Array, precisions: Array, rounding: Array, count: int) -> Array:
    """A column that depends on the others is left with a pivot that is made of rounding.

    A small pivot may also be true, as that of a calendar year is beside an intercept. So it is
    compared with what the rounding of all the columns could have moved it by.
    """
    upper, root, u = *lax.stop_gradient((upper, root)), epsilon(upper)
    norms, pivots = (
        jnp.linalg.norm(upper, axis=0),
        jnp.sum(upper * jnp.eye(len(upper), dtype=upper.dtype), axis=0),
    )
    is_plain = jnp.abs(pivots) > least_nonzero_eigenvalue(norms) ** 0.5 * norms
    is_plain |= jnp.sqrt(precisions) > 8 * rounding_of_root(norms, count) * norms
    doubt = u * jnp.sum(jnp.sqrt(jnp.sum(rounding, axis=0))[:, None] * jnp.abs(root), axis=0)
    limits = jnp.array([1, 32 * u**0.4], upper.dtype)[:, None]
    return ~jnp.all(is_plain[None] | ((doubt[None] < limits) & (pivots != 0)[None]), axis=1)


def fit(innovations: Array, precisions: Array, rounding: Array) -> Fit:
    """Given all of them, `(T, m, 1 + k)`, and their `squared_rounding`."""
    v, X = jnp.split(innovations.reshape(-1, 1 + len(precisions)), [1], axis=1)
    basis, factor, root = orthonormalise(X, precisions)
    mean = -matmul(root, matmul(basis.T, v))
    residual, pivots = v + matmul(X, mean), diagonal(factor) if len(precisions) else precisions
    squares = jnp.sum(residual**2) + jnp.sum(precisions * mean[:, 0] * mean[:, 0])
    faults = _faults(factor.T, root, precisions, rounding, len(v))
    return Fit(mean, root, residual, basis, -squares / 2 - jnp.sum(jnp.log(pivots)), faults)


def _with_rows(triangle: Array, rows: Array, floors: Any = None) -> tuple[Array, Array]:
    """Rotate rows [v X] into [ρ R], with R upper triangular. Also give the log integral's change.

    With `floors`, an entry does not fill a row of zeros unless it is above the least of two limits.
    They are the column's plain one, and its rounding, to which the earlier columns add their own.
    """
    places = jnp.arange(len(triangle))

    def rotate(state: Any, inputs: Any) -> tuple[Any, Array]:
        (row, change, errors), (j, old) = state, inputs
        a, b = at((old, row), j + 1)
        if floors is not None:
            b = jnp.where((a == 0) & (jnp.abs(b) <= jnp.minimum(*at((floors[0], errors), j))), 0, b)
        pivot = jnp.where(b == 0, jnp.where(a == 0, 1, a), jnp.hypot(a, b))
        c, s = jnp.where(b == 0, 1, a / pivot), b / pivot
        rest, new = (
            jnp.where(jnp.arange(len(row)) == j + 1, 0, c * row - s * old),
            c * old + s * row,
        )
        if floors is not None:
            errors += jnp.abs(new[1:] / pivot) * at(errors, j)
        return (rest, change - jnp.log(pivot / jnp.where(a == 0, 1, a)), errors), new

    def add(state: tuple[Array, Array], row: Array) -> tuple[Any, None]:
        start = row, state[1], None if floors is None else floors[1]
        (row, change, _), triangle = lax.scan(rotate, start, (places, state[0]))
        return (triangle, change - row[0] ** 2 / 2), None

    return lax.scan(add, (triangle, jnp.zeros_like(rows, shape=())), rows)[0]


def _plain_floors(triangle: Array, is_flat: Array) -> Array:
    squares = jnp.sum(triangle[:, 1:] ** 2, axis=0)
    return jnp.where(is_flat, jnp.sqrt(least_nonzero_eigenvalue(triangle) * squares), 0)


def _without_rounding(triangle: Array, is_flat: Array, errors: Array) -> Array:
    """The triangle with a row of zeros for each direction that only rounding has fixed so far.

    This is for one time's result alone. The recursion keeps every row, since what is too little to
    tell from rounding at one time may add up later.
    """
    return _with_rows(
        jnp.zeros_like(triangle), triangle, (_plain_floors(triangle, is_flat), errors)
    )[0]


def _triangles_in_rounds(first: Array, innovations: Array, errors: Array) -> tuple[Array, Array]:
    """The triangle up to each time, `_without_rounding`, and the changes in the log integral."""
    if not len(first):
        return innovations[:, :0], -jnp.sum(innovations**2, axis=(1, 2)) / 2

    def merged(triangle: Array, rows: Array) -> Array:
        return _with_rows(triangle, rows)[0]

    of_data = in_rounds(merged, jax.vmap(merged, (None, 0))(jnp.zeros_like(first), innovations))
    before = prepended(first, jax.vmap(merged, (None, 0))(first, of_data[:-1]))
    triangles, changes = jax.vmap(_with_rows)(before, innovations)
    is_flat = diagonal(first[:, 1:]) == 0
    return jax.vmap(_without_rounding, (0, None, 0))(triangles, is_flat, errors), changes


_triangles = Kernel("series_triangles", "zk,tmk,tz->tzk,t", _triangles_in_rounds)


class RunningFit(NamedTuple):
    """z given the data up to each time. A direction that is still flat is held at zero."""

    mean: Array  # (T, k, 1)
    root: Array  # (T, k, k), and zero in the columns that are flat
    changes: Array  # in the log of the integral, which includes the density of z if that is finite
    flat: Array  # (T, k, k), with a column for each flat direction
    faults: Array  # at the end


def running_fit(innovations: Array, precisions: Array, rounding: Array) -> RunningFit:
    (T, m, _), k = innovations.shape, len(precisions)
    first = jnp.pad(jnp.diag(jnp.sqrt(precisions)), [(0, 0), (1, 0)])
    errors = epsilon(rounding) * jnp.sqrt(jnp.cumsum(rounding, axis=0))
    triangles, changes = _triangles(*lax.stop_gradient((first, innovations, errors)))
    upper = triangles[..., 1:]
    is_flat = (diagonal(upper) == 0)[:, None]
    inverse = invert_triangular(
        jnp.where(is_flat & jnp.eye(k, dtype=bool)[None], 1, upper), lower=False
    )
    root = jnp.where(is_flat, 0, inverse)
    mean = -matmul(root, triangles[..., :1])
    flat, found = inverse - root, (mean, root, changes)
    mean, root, changes = with_derivatives_of(_moved_fit, found, innovations, mean, root, upper[-1])
    return RunningFit(
        mean, root, changes, flat, _faults(upper[-1], inverse[-1], precisions, rounding, T * m)
    )


def _moved_fit(
    innovations: Array, mean: Array, root: Array, whitener: Array
) -> tuple[Array, Array, Array]:
    """The fit near a known one, from how the Gram matrices have changed.

    Those square the condition number. So they are formed in the fixed coordinates in which the last
    fit has mean zero and covariance I, and are used in those in which each time's own has.
    """
    v, X = jnp.split(innovations, [1], axis=2)
    centred = jnp.concatenate([v + matmul(X, mean[-1:]), matmul(X, root[-1:])], axis=2)
    grams = matmul(centred.mT, centred)
    change = jnp.cumsum(grams - lax.stop_gradient(grams), axis=0)
    point = jnp.pad(matmul(whitener, mean - mean[-1:]), [(0, 0), (1, 0), (0, 0)], constant_values=1)
    slope, identity = matmul(change, point), jnp.eye(root.shape[-1], dtype=root.dtype)[None]
    own = matmul(whitener, root)
    factor = cholesky(identity + matmul(own.mT, matmul(change[:, 1:, 1:], own)))
    pull = solve_triangular(factor, matmul(own.mT, slope[:, 1:]))
    root = solve_triangular(factor, root.mT).mT
    squares = jnp.sum(point * slope, (1, 2)) - jnp.sum(pull * pull, (1, 2))
    totals = -squares / 2 - jnp.sum(jnp.log(diagonal(factor)), axis=1)
    return mean - matmul(root, pull), root, totals - jnp.pad(totals[:-1], (1, 0))
