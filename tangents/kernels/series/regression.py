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

from tangents.kernels.arrays import diagonal, matmul
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.dense.triangular import cholesky, invert_triangular, solve_triangular
from tangents.kernels.series.loops import at, compiled_whole, in_rounds, in_turn, prepended
from tangents.kernels.singularity import least_nonzero_eigenvalue, rounding_of_root
from tangents.kernels.xla.by_platform import by_platform
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.kernels.xla.primitives import Target


class Fit(NamedTuple):
    mean: Array  # of z, as a column
    root: Array  # of its covariance
    residual: Array  # v + X mean
    basis: Array  # X root
    log_integral: Array  # without the constant of z's own density
    is_fixed: Array  # whether the data or the precisions fix every direction


def _is_fixed(pivots: Array, norms: Array, precisions: Array, count: int) -> Array:
    """A column that depends on the others is left with a pivot that is made of rounding."""
    by_data = pivots > least_nonzero_eigenvalue(norms) ** 0.5 * norms
    return jnp.all(by_data | (jnp.sqrt(precisions) > 8 * rounding_of_root(norms, count) * norms))


def fit(innovations: Array, precisions: Array) -> Fit:
    """Given all of them, `(T, m, 1 + k)`."""
    v, X = jnp.split(innovations.reshape(-1, 1 + len(precisions)), [1], axis=1)
    basis, factor, root = orthonormalise(X, precisions)
    mean = -matmul(root, matmul(basis.T, v))
    residual, pivots = v + matmul(X, mean), diagonal(factor) if len(precisions) else precisions
    squares = jnp.sum(residual**2) + jnp.sum(precisions * mean[:, 0] * mean[:, 0])
    norms = jnp.linalg.norm(lax.stop_gradient(factor), axis=1)
    is_fixed = _is_fixed(pivots, norms, precisions, len(v))
    return Fit(mean, root, residual, basis, -squares / 2 - jnp.sum(jnp.log(pivots)), is_fixed)


def _with_rows(triangle: Array, rows: Array, has_prior: bool = True) -> tuple[Array, Array]:
    """Rotate rows [v X] into [ρ R], with R upper triangular. Also give the log integral's change.

    A row of R is zero while its direction is flat. Rounding must not fill it. Without the prior,
    a row of zeros is no sign of that, so nothing is dropped.
    """
    places = jnp.arange(len(triangle))

    def add(state: tuple[Array, Array], row: Array) -> tuple[Any, None]:
        triangle, change = state
        floors = has_prior * least_nonzero_eigenvalue(row) * (jnp.sum(triangle**2, axis=0) + row**2)

        def rotate(state: tuple[Array, Array], inputs: Any) -> tuple[Any, Array]:
            (row, change), (j, old, floor) = state, inputs
            a, b = at((old, row), j + 1)
            b = jnp.where((a == 0) & (b * b <= floor), 0, b)
            pivot = jnp.where(b == 0, jnp.where(a == 0, 1, a), jnp.hypot(a, b))
            c, s = jnp.where(b == 0, 1, a / pivot), b / pivot
            rest = jnp.where(jnp.arange(len(row)) == j + 1, 0, c * row - s * old)
            return (rest, change - jnp.log(pivot / jnp.where(a == 0, 1, a))), c * old + s * row

        (row, change), triangle = lax.scan(rotate, (row, change), (places, triangle, floors[1:]))
        return (triangle, change - row[0] ** 2 / 2), None

    return lax.scan(add, (triangle, jnp.zeros_like(rows, shape=())), rows)[0]


def _triangles(target: Target, first: Array, innovations: Array) -> tuple[Array, Array]:
    def serial(first: Array, innovations: Array) -> tuple[Array, Array]:
        def step(triangle: Array, t: Array) -> tuple[Array, Any]:
            found = _with_rows(triangle, at(innovations, t))
            return found[0], found

        return in_turn(step, first, len(innovations))[1]

    if target.cpu:
        return compiled_whole(target, len(first), serial, first, innovations)

    def merged(triangle: Array, rows: Array) -> Array:
        return _with_rows(triangle, rows, has_prior=False)[0]

    of_data = in_rounds(merged, jax.vmap(merged, (None, 0))(jnp.zeros_like(first), innovations))
    before = prepended(first, jax.vmap(_with_rows, (None, 0))(first, of_data[:-1])[0])
    return jax.vmap(_with_rows)(before, innovations)


class RunningFit(NamedTuple):
    """z given the data up to each time. A direction that is still flat is held at zero."""

    mean: Array  # (T, k, 1)
    root: Array  # (T, k, k), and zero in the columns that are flat
    changes: Array  # in the log of the integral, which includes the density of z if that is finite
    flat: Array  # (T, k, k), with a column for each flat direction
    is_fixed: Array  # at the end


def running_fit(innovations: Array, precisions: Array) -> RunningFit:
    (T, m, _), k, dtype = innovations.shape, len(precisions), innovations.dtype
    first = jnp.pad(jnp.diag(jnp.sqrt(precisions)), [(0, 0), (1, 0)])
    like = jax.ShapeDtypeStruct((T, k, k + 1), dtype), jax.ShapeDtypeStruct((T,), dtype)
    triangles, changes = by_platform(_triangles, like, first, innovations)
    upper = triangles[..., 1:]
    is_flat = (diagonal(upper) == 0)[:, None]
    inverse = invert_triangular(
        jnp.where(is_flat & jnp.eye(k, dtype=bool)[None], 1, upper), lower=False
    )
    root = jnp.where(is_flat, 0, inverse)
    mean = -matmul(root, triangles[..., :1])
    flat, found = inverse - root, (mean, root, changes)
    mean, root, changes = with_derivatives_of(_moved_fit, found, innovations, mean, root)
    norms = jnp.linalg.norm(upper[-1], axis=0)
    return RunningFit(
        mean, root, changes, flat, _is_fixed(diagonal(upper[-1]), norms, precisions, T * m)
    )


def _moved_fit(innovations: Array, mean: Array, root: Array) -> tuple[Array, Array, Array]:
    """The fit near a known one, from how the Gram matrices have changed.

    Those square the condition number. So they are used only in the fixed coordinates in which z
    has the identity as its covariance, and v is taken from the last fit, which makes it small.
    """
    v, X = jnp.split(innovations, [1], axis=2)
    centred = jnp.concatenate([v + matmul(X, mean[-1:]), X], axis=2)
    grams = matmul(centred.mT, centred)
    change = jnp.cumsum(grams - lax.stop_gradient(grams), axis=0)
    point = jnp.pad(mean - mean[-1:], [(0, 0), (1, 0), (0, 0)], constant_values=1)
    slope, identity = matmul(change, point), jnp.eye(root.shape[-1], dtype=root.dtype)[None]
    factor = cholesky(identity + matmul(root.mT, matmul(change[:, 1:, 1:], root)), unrolled=False)
    root = solve_triangular(factor, root.mT, unrolled=False).mT
    pull = matmul(root.mT, slope[:, 1:])
    squares = jnp.sum(point * slope, (1, 2)) - jnp.sum(pull * pull, (1, 2))
    totals = -squares / 2 - jnp.sum(jnp.log(diagonal(factor)), axis=1)
    return mean - matmul(root, pull), root, totals - jnp.pad(totals[:-1], (1, 0))
