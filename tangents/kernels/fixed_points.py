"""Anderson's acceleration of an iteration x ← x + r(x).

It takes the mixture of the last few points whose residual r is least, if r is taken to be linear
between them. For a linear r, that is GMRES with a short memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import epsilon, nan_unless, stack, while_loop

MOST_LINEAR_STEPS = 500


class History(NamedTuple):
    """The last few changes in x and in r, newest first, or zeros."""

    moves: Array
    effects: Array

    @classmethod
    def empty(cls, x: Array, depth: int) -> "History":
        return cls(*[jnp.zeros_like(x, shape=(depth, *x.shape))] * 2)

    def after(self, move: Array, effect: Array, is_kept: Array | bool = True) -> "History":
        """With one more change, or emptied unless it `is_kept`."""
        pairs = zip(self, (move, effect), strict=True)
        return History(
            *(jnp.where(is_kept, jnp.concatenate([x[None], xs[:-1]]), 0) for xs, x in pairs)
        )

    def step(self, residual: Array, rate: Array | float, whiten: Callable[[Array], Array]) -> Array:
        """The next change in x. A residual is judged by its norm after `whiten`."""
        rows = whiten(jnp.concatenate([self.effects, residual[None]])).reshape(
            len(self.moves) + 1, -1
        )
        gram = jnp.matmul(rows, rows.T, precision=lax.Precision.HIGHEST)
        weights = _least_squares(gram).reshape(-1, *[1] * residual.ndim)
        return rate * residual - jnp.sum(weights * (self.moves + rate * self.effects), axis=0)


def _least_squares(gram: Array) -> Array:
    """The regression of the last variable on the others. A redundant one is left out."""
    places, floors = jnp.arange(len(gram)), epsilon(gram) ** 0.6 * jnp.diagonal(gram)

    def eliminate(k: Array, a: Array) -> Array:
        row = jnp.where(a[k, k] > floors[k], a[k] / a[k, k], 0)
        return jnp.where((places == k)[:, None], row[None], a - a[:, k, None] * row[None])

    return lax.fori_loop(0, len(gram) - 1, eliminate, gram)[:-1, -1]


class Progress(NamedTuple):
    """Whether residuals, relative to 1, have reached rounding or have stalled close to it."""

    least: Array
    idle_steps: Array

    @classmethod
    def start(cls, like: Array) -> "Progress":
        return cls(jnp.full_like(like, jnp.inf, shape=()), jnp.zeros_like(like, int, shape=()))

    def after(self, size: Array) -> "Progress":
        is_better = size < 0.9 * self.least
        return Progress(
            jnp.where(is_better, size, self.least), jnp.where(is_better, 0, self.idle_steps + 1)
        )

    def is_done(self) -> Array:
        # The rounding of r grows with a condition number that is not known. The further from u a
        # residual stalls, the longer it must do so to count as rounding, and not as slow progress.
        u = epsilon(self.least)
        limits = [(8 * u, 0), (u**0.8, 1), (u**0.55, 4), (u ** (1 / 3), 24)]
        return jnp.any(stack([(self.least <= a) & (self.idle_steps >= b) for a, b in limits]))


def solve_near_identity(apply: Callable[[Array], Array], b: Array, depth: int = 16) -> Array:
    """The x with `apply(x)` = b, for eigenvalues near 1, or NaN if it is not found."""
    size = jnp.max(jnp.abs(b))
    size = jnp.where(size == 0, 1, size)

    def advance(state: tuple) -> tuple:
        x, residual, history, progress, best, steps = state
        move = history.step(residual, 0.5, lambda r: r)
        new = b / size - apply(x + move)
        progress = progress.after(jnp.max(jnp.abs(new)))
        best = jnp.where(progress.idle_steps == 0, x + move, best)
        return x + move, new, history.after(move, new - residual), progress, best, steps + 1

    def goes_on(state: tuple) -> Array:
        return (
            ~state[3].is_done() & (state[5] < MOST_LINEAR_STEPS) & jnp.all(jnp.isfinite(state[1]))
        )

    start = 0 * b, b / size, History.empty(b, depth), Progress.start(b), 0 * b, 0
    *_, progress, best, _ = while_loop(goes_on, advance, start)
    return nan_unless(progress.is_done(), size * best)
