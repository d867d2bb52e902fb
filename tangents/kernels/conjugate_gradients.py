"""Solving with a semidefinite matrix, by its products or as it stands. A failed solve is NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    epsilon,
    matmul,
    nan_unless,
    squared_magnitude,
    symmetric_part,
    times,
    while_loop,
)
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.xla import lapack

Product = Callable[[Array], Array]
MOST_STEPS = 10_000


class Iterate(NamedTuple):
    """Conjugate gradients for a vector, or for each column of a matrix by itself."""

    x: Array
    residual: Array
    direction: Array
    squares: Array  # of the residual
    is_positive: Array  # whether dᴴ A d > 0 for every direction d so far
    length: Array  # α, of the last step
    ratio: Array  # β, by which that step multiplied `squares`

    @classmethod
    def start(cls, b: Array) -> "Iterate":
        squares = jnp.sum(squared_magnitude(b), axis=0)
        zero = jnp.zeros_like(squares)
        return cls(0 * b, b, b, squares, jnp.ones_like(squares, bool), zero, zero)

    def advanced(self, apply: Product, is_active: Array | bool = True) -> "Iterate":
        """After one step. A column that is not active stays where it is."""
        image = apply(self.direction)
        curvature = jnp.sum(self.direction.conj() * image, axis=0).real
        length = jnp.where(is_active, self.squares / curvature, 0)
        residual = self.residual - times(length, image)
        squares = jnp.sum(squared_magnitude(residual), axis=0)
        ratio = jnp.where(is_active, squares / self.squares, 0)
        return Iterate(
            self.x + times(length, self.direction),
            residual,
            residual + times(ratio, self.direction),
            squares,
            self.is_positive & jnp.where(is_active, curvature > 0, True),
            length,
            ratio,
        )


def _scales(diagonal: Array) -> Array:
    return jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)


def solve_iteratively(apply: Product, b: Array, diagonal: Array) -> Array:
    """An x with `apply(x)` = b, by conjugate gradients. `diagonal` is roughly the matrix's.

    JAX's own method does not say whether it converged. On a singular matrix it also runs away once
    the residual is rounding, so this one keeps its best point.
    """
    scales, u = lax.stop_gradient(_scales(diagonal)), epsilon(b)

    def solve(apply: Product, b: Array) -> Array:
        size = jnp.max(jnp.abs(scales * b), initial=0)
        b = scales * b / jnp.where(size == 0, 1, size)
        first = Iterate.start(b)
        start = first.squares

        def advance(state: Any) -> Any:
            old, best, least, steps = state
            new = old.advanced(lambda x: scales * apply(scales * x))
            best = jnp.where(new.squares < least, new.x, best)
            return new, best, jnp.fmin(new.squares, least), steps + 1

        def goes_on(state: Any) -> Array:
            squares, (least, steps) = state[0].squares, state[2:]
            has_run_away = ~(squares * u < least) | ((least < u * start) & (squares > 1e4 * least))
            return (least > (4 * u) ** 2 * start) & ~has_run_away & (steps < MOST_STEPS)

        x = while_loop(goes_on, advance, (first, first.x, start, 0))[1]
        # The residual that the steps carry drifts away from the true one, so that is checked.
        error = jnp.linalg.norm(b - scales * apply(scales * x))
        return nan_unless(
            error <= u**0.5 * start**0.5 + 32 * u * jnp.linalg.norm(x), size * scales * x
        )

    return lax.custom_linear_solve(apply, b, solve, symmetric=True)


def solve_least_norm(matrix: Array, b: Array) -> Array:
    """A semidefinite matrix's pseudo-inverse times b. Its rank does not depend on the units."""
    matrix = symmetric_part(matrix)
    fixed, valid = lax.stop_gradient(matrix), jnp.all(jnp.isfinite(matrix))
    scales = _scales(jnp.diagonal(fixed))
    scales = jnp.where(scales > 0, scales, 1)
    values, vectors = lapack.eigh(jnp.where(valid, scales[:, None] * fixed * scales[None], 0))
    is_null, vectors = values <= 32 * epsilon(b) * values[-1], scales[:, None] * vectors
    inverse = matmul(vectors * jnp.where(is_null, 0, 1 / values)[None], vectors.T)
    null = jnp.where(is_null[None], vectors, 0)
    # This changes no value. It gives the null space its derivative, as long as the rank holds.
    null -= matmul(inverse, matmul(matrix - fixed, null))
    null = orthonormalise(null, (~is_null).astype(b.dtype)).basis

    def in_range(x: Array) -> Array:
        return x - matmul(null, matmul(null.T, x))

    x = lax.custom_linear_solve(
        lambda x: matmul(matrix, x),
        in_range(b[:, None]),
        lambda _, x: matmul(inverse, x),
        symmetric=True,
    )
    return nan_unless(valid, in_range(x)[:, 0])
