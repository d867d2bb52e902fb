"""The covariance P = F P Fᵀ + Q that a stable system settles to.

P is the sum of Fᵗ Q Fᵗᵀ over all t, and each round of squaring F doubles the terms that are summed.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    diagonal,
    epsilon,
    matmul,
    nan_unless,
    symmetric_part,
    varying_like,
    while_loop,
)
from tangents.kernels.doubled import doubled_product, two_sum
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.xla.lasting import with_derivatives_of


def _moved(F: Array, P: Array) -> Array:
    return matmul(matmul(F, P), F.T)


def _summed(F: Array, Q: Array) -> Array:
    """It is NaN unless the powers of F vanish before rounding could have decided that."""

    def is_left(state: Any) -> Array:
        return jnp.max(jnp.abs(state[0])) > jnp.finfo(F.dtype).tiny ** 0.5

    def double(state: Any) -> Any:
        power, total, count = state
        return matmul(power, power), total + _moved(power, total), count + 1

    most, start = jnp.finfo(F.dtype).nmant + 1, (F, varying_like(Q, F), 0)
    power, total, _ = while_loop(lambda state: is_left(state) & (state[2] < most), double, start)
    return nan_unless(jnp.all(jnp.abs(power) <= jnp.finfo(F.dtype).tiny ** 0.5), total)


def _residual(F: Array, Q: Array, P: Array) -> Array:
    """Q + F P Fᵀ − P. Near a unit root its terms cancel, and solving magnifies their rounding."""
    half, of_half = doubled_product(F, P)
    moved, of_moved = doubled_product(half, F.T)
    change, of_change = two_sum(moved, -P)
    return (Q + change) + (of_change + of_moved + matmul(of_half, F.T))


def _refined(F: Array, Q: Array) -> tuple[Array, Array]:
    """P, and the last change to it. Powers of F can magnify rounding, and residuals take it out."""

    def improve(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        change = _summed(F, _residual(F, Q, state[0]))
        return state[0] + change, change

    return lax.fori_loop(0, 5, improve, (varying_like(jnp.zeros_like(Q), F),) * 2)


def _implicitly(F: Array, Q: Array) -> Array:
    solve = lambda F, _, Q: _refined(F, Q)[0]  # noqa: E731
    return lax.custom_linear_solve(
        lambda P: P - _moved(F, P), varying_like(Q, F), partial(solve, F), partial(solve, F.T)
    )


def stationary(F: Array, Q: Array) -> Array:
    """Its value is the square of a root, so that rounding leaves it semidefinite."""
    P, change = _refined(*lax.stop_gradient((F, Q)))
    root = any_root(symmetric_part(P))
    has_settled = jnp.max(jnp.abs(change)) <= epsilon(P) ** 0.75 * jnp.max(diagonal(P))
    return nan_unless(has_settled, with_derivatives_of(_implicitly, matmul(root, root.T), F, Q))
