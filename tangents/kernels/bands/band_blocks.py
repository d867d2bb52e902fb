"""The recurrences of a band, a block of rows at a time. `band_factor.py` says what each one solves.

Cut into blocks as large as its bandwidth, a band is block tridiagonal. Its factor has blocks Lₜ on
the diagonal, and Cₜ below them. Every step is then dense algebra, which suits wide bands.

With `parallel`, the steps are not taken in turn. The steps of a run of blocks combine into a single
one of the same form, so `associative_scan` finds every state in O(log n) rounds. That does more
work, but an accelerator pays for each round, and has work to spare.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, symmetric_part
from tangents.kernels.bands import banded, cyclic_reduction
from tangents.kernels.dense.triangular import cholesky as dense_cholesky
from tangents.kernels.dense.triangular import invert_triangular, solve_triangular
from tangents.kernels.units import power_of_two, unit_of_deviation
from tangents.kernels.xla.cpu import tile_product

# A step gives (M, C, N), by which the state S becomes C + M S N, and a function from the state
# before the step and after it to the step's result. N may be `None`, for the identity.
Step = Callable[[Any], tuple[tuple[Array, Array, Array | None], Callable[[Array, Array], Array]]]


def _mirrored(lower: Array) -> Array:
    return lower + jnp.tril(lower, -1).T


def _then(first: Any, second: Any) -> Any:
    (m, c, n), (left, added, right) = first, second
    if n is None:
        return tile_product(left, m), added + tile_product(left, c), None
    return (
        tile_product(left, m),
        added + tile_product(tile_product(left, c), right),
        tile_product(n, right),
    )


def _run(step: Step, inputs: Any, zero: Array, parallel: bool, reverse: bool = False) -> Array:
    def advance(state: Array, x: Any) -> tuple[Array, Array]:
        (left, added, right), result = step(x)
        moved = tile_product(left, state)
        new = added + (moved if right is None else tile_product(moved, right))
        return new, result(state, new)

    if not parallel:
        return lax.scan(advance, zero, inputs, reverse=reverse)[1]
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
            lost - tile_product(back.mT, back),
            -tile_product(on.mT, back),
            next_last - tile_product(on.mT, on),
        )

    return lax.associative_scan(join, (jnp.zeros_like(below), banded.shift(below, 1), corners))[2]


def cholesky(bands: Array, parallel: bool) -> Array:
    def factorise(corner: Array, below: Array) -> tuple[Array, Array]:
        root = dense_cholesky(corner)
        above = solve_triangular(root, below.T)
        return tile_product(above.T, above), banded.blocks_as_piece(root, above.T, len(bands))

    def advance(lost: Array, piece: Array) -> tuple[Array, Array]:
        corner, below = banded.piece_as_blocks(piece)
        return factorise(_mirrored(corner) - lost, below)

    pieces, n = banded.cut(bands, padding=1), bands.shape[1]
    if not parallel:
        return banded.joined(
            lax.scan(advance, jnp.zeros_like(banded.piece_as_blocks(pieces[0])[0]), pieces)[1], n
        )
    corners, below = jax.vmap(banded.piece_as_blocks)(pieces)
    complements = _schur_complements(jax.vmap(_mirrored)(corners), below)
    factor = banded.joined(jax.vmap(factorise)(complements, below)[1], n)
    # Neighbouring blocks came by different routes, so their rounding errors do not fit together as
    # a plain elimination's do. One step of Newton's method restores L Lᵀ = A to rounding.
    return factor + factor_change(factor, factor, bands - banded.gram(factor), parallel)


def factor_change(p_factor: Array, q_factor: Array, difference: Array, parallel: bool) -> Array:
    """The state is what a block of P loses to the earlier ones, less the same for Q."""

    def step(pieces: Any) -> Any:
        (p, p_below), (q, q_below), (corner, below) = map(banded.piece_as_blocks, pieces)
        p_inverse, q_inverse, corner = invert_triangular(p), invert_triangular(q), _mirrored(corner)
        p_ratio, q_ratio = tile_product(p_below, p_inverse), tile_product(q_below, q_inverse)
        added = tile_product(below, p_ratio.T) + tile_product(
            q_ratio, below.T - tile_product(corner, p_ratio.T)
        )

        def result(lost: Array, _: Array) -> Array:
            both = tile_product(q_inverse, tile_product(corner - lost, p_inverse.T))
            share = diagonal(p) / diagonal(p + q)
            top = tile_product(q, jnp.tril(both, -1) + diagonal_matrix(share * diagonal(both)))
            return banded.blocks_as_piece(
                top,
                tile_product(below - tile_product(q_below, top.T), p_inverse.T),
                len(difference),
            )

        return (q_ratio, added, p_ratio.T), result

    pieces = banded.cut(p_factor, 1), banded.cut(q_factor, 1), banded.cut(difference)
    zero = jnp.zeros_like(banded.piece_as_blocks(pieces[2][0])[0])
    return banded.joined(_run(step, pieces, zero, parallel), difference.shape[1])


def takahashi(factor: Array, right: Array | None, parallel: bool) -> Array:
    """The state is Z on one diagonal block. With X = C L⁻¹, it is Xᵀ Z X plus a term of its own."""

    def step(pieces: Any) -> Any:
        root, below = banded.piece_as_blocks(pieces[0])
        inverse = invert_triangular(root)
        ratio, own = tile_product(below, inverse), jnp.zeros_like(below)
        if right is None:
            added = tile_product(inverse.T, inverse)
        else:
            # The rest of Z L, outside the band, is whatever makes Z the image of a banded matrix.
            top, side = banded.piece_as_blocks(pieces[1])
            own = tile_product(side, inverse)
            half = jnp.tril(tile_product(root.T, top - tile_product(own.T, below)))
            added = tile_product(inverse.T, tile_product(_mirrored(half), inverse))

        def result(after: Array, here: Array) -> Array:
            return banded.blocks_as_piece(
                symmetric_part(here), own - tile_product(after, ratio), len(factor)
            )

        return (ratio.T, added, ratio), result

    pieces = banded.cut(factor, 1), None if right is None else banded.cut(right)
    zero = jnp.zeros_like(banded.piece_as_blocks(pieces[0][0])[0])
    return banded.joined(_run(step, pieces, zero, parallel, reverse=True), factor.shape[1])


def substitute(bands: Array, b: Array, lower: bool, parallel: bool) -> Array:
    """Forward, the state is what the next block's rows lose. Backward, it is the solution."""
    if parallel:
        return _by_cyclic_reduction(bands, b, lower)
    pieces = banded.cut(bands, padding=1)
    size = pieces.shape[2]
    right = jnp.pad(b, [(0, -len(b) % size), (0, 0)]).reshape(len(pieces), size, b.shape[1])

    def advance(state: Array, inputs: Any) -> tuple[Array, Array]:
        (root, below), target = banded.piece_as_blocks(inputs[0]), inputs[1]
        if lower:
            x = solve_triangular(root, target - state)
            return tile_product(below, x), x
        x = solve_triangular(root.T, target - tile_product(below.T, state), lower=False)
        return x, x

    x = lax.scan(advance, jnp.zeros_like(right[0]), (pieces, right), reverse=not lower)[1]
    return x.reshape(len(pieces) * size, b.shape[1])[: len(b)]


def _by_cyclic_reduction(bands: Array, b: Array, lower: bool) -> Array:
    """Substitution is blind to units, and QR is not. So the rows and columns are balanced first.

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
