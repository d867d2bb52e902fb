"""Conjugate gradients, for solves with A and with A + t I, and for the ends of A's spectrum.

The lengths α and ratios β of its steps are the factors of Lanczos's tridiagonal matrix T, whose
diagonal is 1 / αₖ + βₖ₋₁ / αₖ₋₁. So no basis is stored, and the memory does not grow with the
steps. Nothing here has a derivative.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import epsilon, nan_unless, varying_like, while_loop
from tangents.kernels.conjugate_gradients import MOST_STEPS, Iterate, Product
from tangents.kernels.singularity import (
    largest_eigenvalue,
    least_definite_eigenvalue,
    least_nonzero_eigenvalue,
    most_negative_eigenvalue,
)
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two

# A solve is accepted if it is exact for a matrix and a right side that are off by this many u.
BACKWARD_ERROR = 256


def _norms(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x * x, axis=0))


def _diagonal_entry(old: Iterate, new: Iterate) -> Array:
    """That of T, which lies within A's spectrum. It is 0 for a column that did not move."""
    earlier = jnp.where(old.length > 0, old.ratio / old.length, 0)
    return jnp.where(new.length > 0, 1 / new.length + earlier, 0)


def solve(apply: Product, b: Array) -> Array:
    """A⁻¹ b. A column is NaN unless it is right to rounding, and A was definite all the way."""
    scale, u = power_of_two(unit_of_deviation(jnp.max(jnp.abs(b), 0)), b.dtype)[None], epsilon(b)
    b = varying_like(b / scale, apply(b))
    given = _norms(b)

    def is_active(found: Iterate, size: Array) -> Array:
        reach = size * _norms(found.x)
        is_solvable = found.is_positive & (reach * least_nonzero_eigenvalue(b) <= given)
        return is_solvable & (jnp.sqrt(found.squares) > u * (given + reach) / 2)

    def step(state: Any) -> Any:
        old, size, active, count = state
        new = old.advanced(apply, active)
        size = jnp.maximum(size, _diagonal_entry(old, new))
        return new, size, is_active(new, size), count + 1

    start = Iterate.start(b), 0 * given, given > 0, 0
    found, size, active, _ = while_loop(lambda s: jnp.any(s[2]) & (s[3] < MOST_STEPS), step, start)
    # The residual that the steps carry drifts away from the true one, so that is checked.
    reach, error = size * _norms(found.x), _norms(b - apply(found.x))
    is_right = ~active & (error <= BACKWARD_ERROR * u * (given + reach)) & found.is_positive
    is_right &= reach * least_nonzero_eigenvalue(b) <= given
    return nan_unless(is_right[None], scale * found.x)


class Spectrum(NamedTuple):
    least: Array
    most: Array
    is_definite: Array  # by more than rounding. Otherwise the bounds mean nothing.


def _random_column(like: Array) -> Array:
    return jax.random.normal(jax.random.key(0), (len(like), 1), like.dtype)


def spectrum(apply: Product, like: Array) -> Spectrum:
    """Bounds on the eigenvalues, from a solve with a random column like `like`.

    No part of that column along an eigenvalue ≤ 0 could shrink, so convergence rules one out. The
    ends of T's spectrum have then reached those of A. The trace of T⁻¹ is Σ α ‖d‖² / ‖r‖², for the
    directions d and the residuals r, and is a few times 1 over the least eigenvalue.
    """
    first, u = Iterate.start(varying_like(_random_column(like), apply(like))), epsilon(like)

    def step(state: Any) -> Any:
        old, most, stretch, trace, peak, count = state
        new, stretch = old.advanced(apply), 1 + old.ratio * stretch
        most, term = jnp.maximum(most, _diagonal_entry(old, new)), new.length * stretch
        return new, most, stretch, trace + term, jnp.maximum(peak, term), count + 1

    def is_sound(state: Any) -> Array:
        found, most, _, _, peak, count = state
        is_clear = most * peak * least_definite_eigenvalue(like) < 1
        return (found.is_positive & is_clear)[0] & (count < MOST_STEPS)

    def goes_on(state: Any) -> Array:
        return is_sound(state) & (state[0].squares[0] > u**1.2)

    last = while_loop(goes_on, step, (first, *[first.length] * 4, 0))
    return Spectrum(
        1 / last[3][0] / 2, 4 * last[1][0], is_sound(last) & ~jnp.isnan(last[0].squares[0])
    )


def shows_no_negative_curvature(apply: Product, like: Array, steps: int) -> Array:
    """Whether a matrix that may be singular stays semidefinite for these many steps."""
    start = varying_like(_random_column(like), apply(like))
    size = len(like) ** 0.5 + largest_eigenvalue(apply, start)
    lift, first = most_negative_eigenvalue(like, 1) * size, Iterate.start(start)

    def step(state: Any) -> Any:
        return state[0].advanced(lambda x: apply(x) + lift * x), state[1] + 1

    def goes_on(state: Any) -> Array:
        found, count = state
        return (found.is_positive & (found.squares > epsilon(like)))[0] & (count < steps)

    return while_loop(goes_on, step, (first, 0))[0].is_positive[0]


class Shifted(NamedTuple):
    forms: Array  # bᵀ (A + t I)⁻¹ b, `(shifts, k)`
    solutions: Array  # (A + t I)⁻¹ b, `(n, kept, k)`
    converged: Array


def solve_shifted(apply: Product, b: Array, shifts: Array, kept: int, tolerance: float) -> Shifted:
    """The form for each shift t ≥ 0, and the solution for the first `kept`, from one run on A.

    Every shift's residual is a multiple ζ of A's own. Its step has the length α ω, where
    ω = 1 / (1 + α s), and then ζ becomes ζ ω, and s becomes t + β ω s. Nothing is subtracted.
    """
    scale = power_of_two(unit_of_deviation(jnp.max(jnp.abs(b), 0)), b.dtype)[None]
    b, shifts = varying_like(varying_like(b / scale, apply(b)), shifts), shifts[:, None]
    first = Iterate.start(b)

    def is_active(found: Iterate) -> Array:
        return found.is_positive & (found.squares > tolerance**2 * first.squares)

    def step(state: Any) -> Any:
        old, s, zeta, forms, solutions, directions, count = state
        new = old.advanced(apply, is_active(old))
        alpha, beta = new.length[None], new.ratio[None]
        omega = 1 / (1 + alpha * s)
        forms += alpha * omega * zeta * zeta * old.squares[None]
        solutions += (alpha * omega)[None, :kept] * directions
        directions *= (beta * omega * omega)[None, :kept]
        directions += (zeta * omega)[None, :kept] * new.residual[:, None]
        return new, shifts + beta * omega * s, zeta * omega, forms, solutions, directions, count + 1

    zero, directions = 0 * shifts * b[:1], jnp.repeat(b[:, None], kept, axis=1)
    last, _, _, forms, solutions, *_ = while_loop(
        lambda state: jnp.any(is_active(state[0])) & (state[-1] < MOST_STEPS),
        step,
        (first, shifts + zero, 1 + zero, zero, 0 * directions, directions, 0),
    )
    converged = jnp.all(last.is_positive & (last.squares <= tolerance**2 * first.squares))
    return Shifted(scale * forms * scale, scale[None] * solutions, converged)
