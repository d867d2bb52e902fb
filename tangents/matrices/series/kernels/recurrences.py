"""The three recurrences of a Kalman filter, with derivatives of every order.

    vectors      x′ = G x + b
    congruences  X′ = G X Gᵀ + C
    Riccati's    P′ = F (P⁻¹ + W)⁻¹ Fᵀ + Q

No loop is differentiated. The first two are linear systems, whose transposes are the same
recurrences run backwards. A change in the third obeys the second, with G = F (I + P W)⁻¹.

Each step is a map that composes with the next into a map of the same form, so the portable method
takes O(log T) rounds. But composed maps can magnify rounding where single steps do not. So its
result is checked against a single step from every state at once. If that fails, they run in turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.kernels.arrays import diagonal, epsilon, matmul, promote, symmetric_part, varying_like
from tangents.kernels.xla.kernel import Kernel
from tangents.matrices.series.kernels.loops import (
    at,
    backwards,
    in_rounds,
    in_turn,
    over,
    prepended,
)

# A result in rounds stands if one step reproduces it within this many epsilons of its terms.
MOST_RESIDUAL = 32


def checked_states(
    step: Callable[[Array, PyTree], Array],
    guess: Callable[[Array, PyTree], tuple[Array, Array]],
    length: int,
    start: Array,
    inputs: PyTree,
) -> Array:
    """`start` and the states after it. `guess` gives them in rounds, and their terms' sizes."""
    if length == 1 or not start.size:
        return jnp.broadcast_to(start, (length, *start.shape))
    each = over(inputs, length - 1)
    found, sizes = guess(start, each)
    residual = jnp.abs(jax.vmap(step)(found[:-1], each) - found[1:])
    holds = jnp.all((residual <= MOST_RESIDUAL * epsilon(start) * sizes) & jnp.isfinite(sizes))
    serial = in_turn(lambda x, t: (step(x, at(inputs, t)), x), start, length, needed=~holds)[1]
    return jnp.where(holds, found, serial)


def _congruent(G: Array, X: Array) -> Array:
    return matmul(matmul(G, X), G.mT)


def _linear_in_rounds(G: Array, b: Array, *, congruence: bool, reverse: bool) -> list[Array]:
    move = _congruent if congruence else matmul

    def guess(start: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        def combine(first: Any, second: Any) -> tuple[Array, Array]:
            return matmul(second[0], first[0]), move(second[0], first[1]) + second[1]

        G, b = inputs
        found = in_rounds(combine, prepended((jnp.zeros_like(G[0]), start), inputs))[1]
        return found, jnp.max(move(jnp.abs(G), jnp.abs(found[:-1])) + jnp.abs(b), 0, keepdims=True)

    def step(x: Array, inputs: tuple[Array, Array]) -> Array:
        return move(inputs[0], x) + inputs[1]

    G, b = backwards((G, b)) if reverse else (G, b)
    found = checked_states(step, guess, len(b), b[0], (G, b[1:]))
    return [found[::-1] if reverse else found]


_vectors = Kernel("series_linear", "Gdd,tdk->tdk", _linear_in_rounds, columns="k")
_congruences = Kernel("series_linear", "Gdd,tdd->tdd", _linear_in_rounds)


def _linear(congruence: bool, G: Array, forcing: Array, reverse: bool) -> Array:
    kernel, move = (_congruences, _congruent) if congruence else (_vectors, matmul)
    G, forcing = promote(G, forcing)

    def solve(is_reverse: bool, G: Array, _: Any, b: Array) -> Array:
        return kernel(G, b, congruence=congruence, reverse=is_reverse)[0]

    def residuals(x: Array) -> Array:
        moved = move(G, x[1:] if reverse else x[:-1])
        return x - jnp.pad(moved, [(0, 1) if reverse else (1, 0), (0, 0), (0, 0)])

    if len(forcing) == 1:
        return forcing
    solvers = partial(solve, reverse, G), partial(solve, not reverse, G.mT)
    return lax.custom_linear_solve(residuals, varying_like(forcing, G), *solvers)


@partial(jax.jit, static_argnames="reverse")  # so that it is traced once for each shape
def vectors(G: Array, b: Array, reverse: bool = False) -> Array:
    """x₀ = b₀ and xₜ₊₁ = Gₜ xₜ + bₜ₊₁, for columns `(T, d, k)`. In `reverse`, xₜ = Gₜ xₜ₊₁ + bₜ."""
    return _linear(False, G, b, reverse)


@partial(jax.jit, static_argnames="reverse")
def congruences(G: Array, C: Array, reverse: bool = False) -> Array:
    """The same with Gₜ X Gₜᵀ in place of Gₜ x."""
    return _linear(True, G, C, reverse)


def solve_shifted(P: Array, W: Array, b: Array) -> Array:
    """(I + P W)⁻¹ b for small semidefinite P and W, by Gauss–Jordan elimination with no library."""
    places = jnp.arange(len(P), dtype=jnp.int32)
    # Rows are compared in the units of W, so the choice of pivots does not depend on the state's.
    weights = jnp.sqrt(
        jnp.maximum(jnp.abs(lax.stop_gradient(diagonal(W))), jnp.finfo(W.dtype).tiny)
    )

    def eliminate(state: tuple[Array, Array], j: Array) -> tuple[Any, Array]:
        rows, weights = state
        column = at(rows.T, j)
        scores = jnp.abs(lax.stop_gradient(column)) * weights
        chosen = places == jnp.min(jnp.where(scores == jnp.max(scores), places, len(P) - 1))
        pivot_row = jnp.sum(jnp.where(chosen[:, None], rows, 0), axis=0)
        pivot_row /= at(pivot_row, j)
        rows = jnp.where(chosen[:, None], pivot_row[None], rows - column[:, None] * pivot_row[None])
        return (rows, jnp.where(chosen, 0, weights)), chosen.astype(P.dtype)

    system = jnp.hstack([jnp.eye(len(P), dtype=P.dtype) + matmul(P, W), b])
    (rows, _), order = lax.scan(eliminate, (system, varying_like(weights, system)), places)
    return matmul(order, rows[:, len(P) :])


class RiccatiMap(NamedTuple):
    """P′ = F (P⁻¹ + W)⁻¹ Fᵀ + Q."""

    F: Array
    W: Array
    Q: Array

    def then(self, second: "RiccatiMap") -> "RiccatiMap":
        F, Q = jnp.split(solve_shifted(self.Q, second.W, jnp.hstack([self.F, self.Q])), 2, axis=1)
        return RiccatiMap(
            matmul(second.F, F),
            symmetric_part(matmul(self.F.T, matmul(second.W, F))) + self.W,
            symmetric_part(_congruent(second.F, Q)) + second.Q,
        )


def size_of_terms(F: Array, P: Array, Q: Array) -> Array:
    """A bound on the terms in each entry of F P Fᵀ + Q, at each step."""
    before, added = (jnp.sqrt(jnp.abs(diagonal(x)))[..., None] for x in (P, Q))
    deviations = matmul(jnp.abs(F), before) + added
    return deviations * deviations.mT
