"""Any banded system in O(log n) rounds, by cyclic reduction with QR factorisations.

Cut into blocks as large as its whole width, a band has two blocks in each block row:

    before[t] x[t − 1] + own[t] x[t] = b[t]        where x[−1] is the last block

Two neighbouring rows share one block of x. An orthogonal matrix turns them into a row that gives
that block from its neighbours, and a row of the form above that lacks it. That halves the system.
Orthogonal steps never magnify an error, so no pivoting is needed. Multiplying the matrices that
carry x[t − 1] to x[t] would take as few rounds, but their products cancel, and lose every digit.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import cast, diagonal, matmul, squared_magnitude
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.matrices.banded.kernels import banded

# Each round has its own code, so writing out more columns would make a program of megabytes.
UNROLLED_COLUMNS = 2


def triangularised(a: Array, count: int) -> Array:
    """Qᴴ a, for the Q that makes the first `count` columns of each matrix upper triangular.

    Householder's reflections are written out, since a library's QR takes a batch member by member.
    """
    rows = lax.broadcast_to_rank(jnp.arange(a.shape[-2])[:, None], a.ndim)

    def reflect(j: Array, a: Array) -> Array:
        column = jnp.where(rows >= j, lax.dynamic_slice_in_dim(a, j, 1, a.ndim - 1), 0)
        largest = jnp.max(jnp.abs(lax.stop_gradient(column)), axis=-2, keepdims=True)
        column /= cast(jnp.where(largest == 0, 1, largest), a.dtype)
        pivot = lax.dynamic_slice_in_dim(column, j, 1, a.ndim - 2)
        norm = jnp.sqrt(jnp.sum(squared_magnitude(column), axis=-2, keepdims=True))
        # This is a reflection for any fixed phase, so it has derivatives even at a pivot of zero.
        phase, norm = (
            lax.stop_gradient(jnp.where(pivot == 0, 1, jnp.sign(pivot))),
            cast(norm, a.dtype),
        )
        mirror = jnp.where(rows == j, lifted := pivot + phase * norm, column)
        weight = phase / jnp.where(largest == 0, 1, norm * lifted)
        return a - mirror * weight * jnp.sum(mirror.conj() * a, -2, keepdims=True)

    return lax.fori_loop(0, count, reflect, a, unroll=count <= UNROLLED_COLUMNS)


class Reduction(NamedTuple):
    solve: Callable[[Array], Array]  # of blocks (count, size, columns)
    pivots: Array  # whose product is the determinant, up to its phase


def _with_unpaired(paired: Array, rows: Array) -> Array:
    """A last row with no partner passes through a round as it is.

    An empty slice is left out, since a long chain of those makes XLA fail to read LAPACK's calls.
    """
    return jnp.vstack([paired, rows[-1:]]) if len(rows) % 2 else paired


def reduced(before: Array, own: Array) -> Reduction:
    """The factorisation of the system above, for blocks of shape `(count, size, size)`."""
    count, size, _ = own.shape
    pairs = count // 2
    shared = before + own if count == 1 else jnp.hstack([own[: 2 * pairs : 2], before[1::2]])
    height = shared.shape[1]
    identity = jnp.broadcast_to(jnp.eye(height, dtype=own.dtype), (len(shared), height, height))
    turned = triangularised(jnp.concatenate([shared, identity], axis=2), size)
    corner, turn = jnp.triu(turned[:, :size, :size]), turned[..., size:]
    if count == 1:
        return Reduction(
            lambda b: solve_triangular(corner, matmul(turn, b), lower=False), diagonal(corner)[0]
        )
    earlier = matmul(turn[..., :size], before[: 2 * pairs : 2])
    later = matmul(turn[..., size:], own[1::2])
    rest = reduced(_with_unpaired(earlier[:, size:], before), _with_unpaired(later[:, size:], own))

    def solve(b: Array) -> Array:
        right = matmul(turn, b[: 2 * pairs].reshape(pairs, height, b.shape[2]))
        kept = rest.solve(_with_unpaired(right[:, size:], b))
        known = matmul(earlier[:, :size], jnp.vstack([kept[-1:], kept])[:pairs])
        known += matmul(later[:, :size], kept[:pairs])
        found = solve_triangular(corner, right[:, :size] - known, lower=False)
        both = jnp.hstack([found, kept[:pairs]]).reshape(2 * pairs, *b.shape[1:])
        return jnp.vstack([both, kept[-1:]]) if count % 2 else both

    return Reduction(solve, jnp.append(diagonal(corner), rest.pivots))


def of_band(lower: Array, upper: Array) -> Reduction:
    """That of the matrix with these masked lower bands, whose transpose has the bands `upper`.

    Its `solve` takes columns. Its rows should have like sizes.
    """
    n, below, above = lower.shape[1], len(lower) - 1, len(upper) - 1
    size = max(below + above, 1)
    # Row i holds the entries from column i − below on. Rows of the identity fill the last block.
    rows = jnp.hstack([banded.by_rows(lower)[:, ::-1], upper[1:].T])
    filling = jnp.zeros_like(rows, shape=(-n % size, rows.shape[1])).at[:, below].set(1)
    rows = jnp.pad(jnp.vstack([rows, filling]), [(0, 0), (size + 1 - rows.shape[1], 0)])
    blocks = jax.vmap(banded.skewed)(rows.reshape(-1, size, size + 1))
    found = reduced(blocks[..., :size], blocks[..., size:])

    def once(b: Array) -> Array:
        x = found.solve(jnp.pad(b, [(0, -n % size), (0, 0)]).reshape(len(blocks), size, b.shape[1]))
        # The blocks of x start `above` places after those of the rows.
        return jnp.roll(x.reshape(len(rows), b.shape[1]), above, axis=0)[:n]

    def solve(b: Array) -> Array:
        # A reflection spreads each row's rounding over its neighbours, which harms a row whose
        # terms are small beside theirs. One refinement leaves each row with its own rounding alone.
        x = once(b)
        return x + once(b - banded.multiply(lower, upper, x))

    return Reduction(solve, found.pivots)
