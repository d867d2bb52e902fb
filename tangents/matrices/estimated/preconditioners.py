"""A matrix S in terms of a better conditioned one, the core C, on which the iterations run.

The change is exact and smooth, so it also shrinks the variance of an estimated determinant. In
general, C is S with its diagonal scaled to about 1.

A Kronecker product K does better. Let S = D K D + E for diagonal D and E, as with missing cells or
unequal noise. Take an e with e D² ≤ E, so that B = K + e I is solved exactly, and any g > 0. With
N = E + (g − e) D² and s² = (E − e D²) / N,

    C = I − s² + g s B⁻¹ s        det S = det B det C Π (N / g)

A missing cell has s = 1, and one with the least noise has nearly 0. So C differs from I only
through what the full grid's solution must be corrected for.
"""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import plus
from tangents.kernels.conjugate_gradients import Product
from tangents.kernels.singularity import generic_column
from tangents.kernels.units import inverse_root, quotient, reciprocal, root_or_zero, sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.table import ADD_NOISE
from tangents.matrices.estimated.mapped import Mapped
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sums.matrix import Sum


class Preconditioned(NamedTuple):
    core: AbstractMatrix
    log_volume: Callable[[], Array]  # log det S − log det C
    solve: Callable[[Array, Product], Array]  # S⁻¹ b, given b and a solver for C


def _typical_entry(apply: Product, n: int, dtype: Any) -> Array:
    """About the mean of a diagonal, from one product."""
    x = generic_column(n, dtype)
    return jnp.sum(x * apply(x)) / jnp.sum(x * x)


def rough_diagonal(A: AbstractMatrix) -> Array:
    """The diagonal, with a typical entry for any term whose own would take n products."""

    def of_term(term: AbstractMatrix) -> Array:
        if isinstance(term, Mapped) and term.outer.matrix_traits.diagonal:
            return term.outer.diagonal() * rough_diagonal(term.matrix) * term.outer.diagonal()
        if term.matrix_traits.stores_dense or term.cost_of("diagonal") < Cost.CHUNKED:
            return term.diagonal()
        return jnp.full(n, _typical_entry(term.matmul_columns, n, A.dtype))

    n = A.matrix_shape[0]
    return reduce(plus, map(of_term, A.summands()))


def is_small_grid(A: AbstractMatrix) -> bool:
    """Whether it is a Kronecker product whose factors are dense already, or are small enough."""
    parts = map(as_matrix, innermost_parts(A))
    return isinstance(A, Kronecker) and all(
        x.matrix_traits.stores_dense or prod(x.matrix_shape) <= 64 * A.matrix_shape[0]
        for x in parts
    )


def _least_noise(d: Array, noise: Array) -> Array:
    """An e that is a little below every E / D², and is smooth in both where E > 0."""
    weights = jnp.where(noise > 0, d * quotient(d, jnp.where(noise > 0, noise, 1)), 0)
    most = lax.stop_gradient(jnp.max(weights))
    most = jnp.where(most > 0, most, 1)
    norm = jnp.sum((weights / most) ** 128)
    is_exact = jnp.any((noise == 0) & (d != 0))
    return jnp.where(is_exact, 0, 0.95 / most * jnp.where(norm > 0, norm, 1) ** (-1 / 128))


def _around_full_grid(S: AbstractMatrix) -> Preconditioned | None:
    terms, n = S.summands(), S.matrix_shape[0]
    kernels = [term for term in terms if not term.matrix_traits.diagonal]
    if len(kernels) != 1 or len(terms) == 1:
        return None
    K, d = kernels[0], jnp.ones(n, S.dtype)
    if (
        isinstance(K, Mapped)
        and isinstance(K.outer, AbstractMatrix)
        and K.outer.matrix_traits.diagonal
    ):
        d, K = K.outer.diagonal(), K.matrix
    if not is_small_grid(K):
        return None
    noise = reduce(plus, (term.diagonal() for term in terms if term.matrix_traits.diagonal))
    e = _least_noise(d, noise)
    B = ADD_NOISE(K, ScaledIdentity(e, n))[0]
    g = reciprocal(_typical_entry(B.solve_columns, n, S.dtype))
    spread = noise + (g - e) * d * d
    share = quotient(noise - e * d * d, spread)
    s = root_or_zero(share)
    core = Sum(Diagonal(1 - share), Mapped(Inverse(B), Diagonal(jnp.sqrt(g) * s)))

    def solve(b: Array, solve_core: Product) -> Array:
        """First y = B D x, from (I − s² + g s² B⁻¹) y = g D b / N. D and E may hold zeros."""
        D, N, side = d[:, None], spread[:, None], s[:, None]
        y = g * D / N * b
        y += side * solve_core(side * (y - g * B.solve_columns(y)))
        return (b - D * (y - g * B.solve_columns(y))) / N

    return Preconditioned(
        core, lambda: balanced_logdet(B) + sum_of_logs(quotient(spread, g)), solve
    )


def by_diagonal(S: AbstractMatrix) -> tuple[AbstractMatrix, Array]:
    """r S r, whose diagonal is about 1, and r."""
    scale = inverse_root(rough_diagonal(S))
    return Mapped(S, Diagonal(scale)), scale


def preconditioned(S: AbstractMatrix) -> Preconditioned:
    if found := _around_full_grid(S):
        return found
    core, scale = by_diagonal(S)
    return Preconditioned(
        core,
        lambda: -2 * sum_of_logs(scale),
        lambda b, solve_core: scale[:, None] * solve_core(scale[:, None] * b),
    )
