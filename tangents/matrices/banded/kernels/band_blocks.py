"""The recurrences of a band, a block of rows at a time. `band_factor.py` says what each one solves.

Cut into blocks as large as its bandwidth, a band is block tridiagonal. Its factor has blocks Lₜ on
the diagonal, and Cₜ below them. Every step is then dense algebra.

This is the portable method. The steps of a run of blocks combine into one of the same form,
so `associative_scan` finds every state in O(log n) rounds. That does more work than taking them in
turn, but an accelerator pays for each round, and has work to spare.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul, symmetric_part
from tangents.kernels.linalg.triangular import cholesky as dense_cholesky
from tangents.kernels.linalg.triangular import invert_triangular, solve_triangular
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.banded.kernels import banded, cyclic_reduction

# A step gives (M, C, N), by which the state S becomes C + M S N, and a function from the state
# before the step and after it to the step's result. N may be `None`, for the identity.
Step = Callable[[Any], tuple[tuple[Array, Array, Array | None], Callable[[Array, Array], Array]]]


def _mirrored(lower: Array) -> Array:
    return lower + jnp.tril(lower, -1).T


def _then(first: Any, second: Any) -> Any:
    (m, c, n), (left, added, right) = first, second
    if n is None:
        return matmul(left, m), added + matmul(left, c), None
    return (
        matmul(left, m),
        added + matmul(matmul(left, c), right),
        matmul(n, right),
    )


def _run(step: Step, inputs: Any, reverse: bool = False) -> Array:
    after = lax.associative_scan(_then, jax.vmap(lambda x: step(x)[0])(inputs), reverse=reverse)[1]
    before = banded.shift(after, -1 if reverse else 1)
    return jax.vmap(lambda x, *states: step(x)[1](*states))(inputs, before, after)


def _schur_complements(corners: Array, below: Array) -> Array:
    """Each diagonal block, once the earlier ones are eliminated.

    With its inner blocks eliminated, a run adds `lost` to the block before it, is tied to that
    block by `tie`, and ends in `last`. Two runs join by eliminating the block between them.
    """

    def join(first: Any, second: Any) -> Any:
        (lost, tie, last), (next_lost, next_tie, next_last) = first, second
        root = dense_cholesky(last + next_lost)
        back, on = solve_triangular(root, tie), solve_triangular(root, next_tie.mT)
        return (
            lost - matmul(back.mT, back),
            -matmul(on.mT, back),
            next_last - matmul(on.mT, on),
        )

    return lax.associative_scan(join, (jnp.zeros_like(below), banded.shift(below, 1), corners))[2]


def cholesky(bands: Array) -> Array:
    def factorise(corner: Array, below: Array) -> Array:
        root = dense_cholesky(corner)
        return banded.blocks_as_piece(root, solve_triangular(root, below.T).T, len(bands))

    pieces, n = banded.cut(bands, padding=1), bands.shape[1]
    corners, below = jax.vmap(banded.piece_as_blocks)(pieces)
    complements = _schur_complements(jax.vmap(_mirrored)(corners), below)
    factor = banded.joined(jax.vmap(factorise)(complements, below), n)
    # Neighbouring blocks came by different routes, so their rounding errors do not fit together as
    # a plain elimination's do. One step of Newton's method restores L Lᵀ = A to rounding.
    return factor + factor_change(factor, factor, bands - banded.gram(factor))


def factor_change(p_factor: Array, q_factor: Array, difference: Array) -> Array:
    """The state is what a block of P loses to the earlier ones, less the same for Q."""

    def step(pieces: Any) -> Any:
        (p, p_below), (q, q_below), (corner, below) = map(banded.piece_as_blocks, pieces)
        p_inverse, q_inverse, corner = invert_triangular(p), invert_triangular(q), _mirrored(corner)
        p_ratio, q_ratio = matmul(p_below, p_inverse), matmul(q_below, q_inverse)
        added = matmul(below, p_ratio.T) + matmul(q_ratio, below.T - matmul(corner, p_ratio.T))

        def result(lost: Array, _: Array) -> Array:
            both = matmul(q_inverse, matmul(corner - lost, p_inverse.T))
            share = diagonal(p) / diagonal(p + q)
            top = matmul(q, jnp.tril(both, -1) + diagonal_matrix(share * diagonal(both)))
            return banded.blocks_as_piece(
                top,
                matmul(below - matmul(q_below, top.T), p_inverse.T),
                len(difference),
            )

        return (q_ratio, added, p_ratio.T), result

    pieces = banded.cut(p_factor, 1), banded.cut(q_factor, 1), banded.cut(difference)
    return banded.joined(_run(step, pieces), difference.shape[1])


def takahashi(factor: Array, right: Array | None = None) -> Array:
    """The state is Z on one diagonal block. With X = C L⁻¹, it is Xᵀ Z X plus a term of its own."""

    def step(pieces: Any) -> Any:
        root, below = banded.piece_as_blocks(pieces[0])
        inverse = invert_triangular(root)
        ratio, own = matmul(below, inverse), jnp.zeros_like(below)
        if right is None:
            added = matmul(inverse.T, inverse)
        else:
            # The rest of Z L, outside the band, is whatever makes Z the image of a banded matrix.
            top, side = banded.piece_as_blocks(pieces[1])
            own = matmul(side, inverse)
            half = jnp.tril(matmul(root.T, top - matmul(own.T, below)))
            added = matmul(inverse.T, matmul(_mirrored(half), inverse))

        def result(after: Array, here: Array) -> Array:
            return banded.blocks_as_piece(
                symmetric_part(here), own - matmul(after, ratio), len(factor)
            )

        return (ratio.T, added, ratio), result

    pieces = banded.cut(factor, 1), None if right is None else banded.cut(right)
    return banded.joined(_run(step, pieces, reverse=True), factor.shape[1])


def substitute(bands: Array, b: Array, *, lower: bool) -> Array:
    """By cyclic reduction. Its QR is not blind to units, so rows and columns are balanced first.

    A factor's units may lie in either. They are taken to lie in the one that leaves smaller
    entries.
    """
    scale, one = power_of_two(-unit_of_deviation(bands[0]), bands.dtype), jnp.ones_like(bands[0])
    in_rows = jnp.max(jnp.abs(banded.scaled_rows(bands, scale))) <= jnp.max(
        jnp.abs(bands * scale[None])
    )
    rows, columns = jnp.where(in_rows, scale, one), jnp.where(in_rows, one, scale)
    bands = banded.scaled_rows(bands, rows) * columns[None]
    sides, first, last = (
        ((bands, bands[:1]), rows, columns) if lower else ((bands[:1], bands), columns, rows)
    )
    return last[:, None] * cyclic_reduction.of_band(*sides).solve(first[:, None] * b)
