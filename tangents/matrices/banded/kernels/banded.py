"""Banded matrices in SciPy's lower form: `bands[k, i]` is entry (i + k, i).

This file holds their storage and their products. No program here grows with the bandwidth.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul, promote
from tangents.kernels.xla.kernel import Kernel

# Up to this many bands are written out one by one, so that XLA fuses them into a single pass.
UNROLLED_BANDS = 9


def shift(x: Array, by: int) -> Array:
    """`x` moved `by` places along its first axis, with zeros moved in."""
    by = max(-len(x), min(by, len(x)))
    padding = [(by, -by, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _shifter(x: Array, reach: int) -> Callable[[Any], Array]:
    """`shift` of this `x`, by a distance of at most `reach` that may be traced."""
    padded = jnp.pad(x, [(reach, reach)] + [(0, 0)] * (x.ndim - 1))

    def shifted(by: Any) -> Array:
        if isinstance(by, int):
            return shift(x, by)
        return lax.dynamic_slice_in_dim(padded, reach - by, len(x), allow_negative_indices=False)

    return shifted


def _sum_over_bands(term: Callable[[Any, Array], Array], bands: Array) -> Array:
    """Σₖ `term(k, bands[k])`. A loop recomputes each term in the backward pass, and stores none."""
    total = term(0, bands[0])
    if len(bands) <= UNROLLED_BANDS:
        return sum((term(k, bands[k]) for k in range(1, len(bands))), total)
    add = jax.checkpoint(lambda total, k: (total + term(k, bands[k]), None))
    return lax.scan(add, total, jnp.arange(1, len(bands)))[0]


def inside(shape: tuple[int, ...]) -> Array:
    """Which stored entries lie in the matrix: band k has only n − k."""
    offsets, columns = jnp.indices(shape[-2:], sparse=True)
    return lax.broadcast_to_rank(offsets + columns < shape[-1], len(shape))


def masked(bands: Array) -> Array:
    return jnp.where(inside(bands.shape), bands, 0)


def widened(bands: Array, width: int) -> Array:
    """The bands with zero ones added, so that there are at least `width` off the diagonal."""
    extra = max(0, width + 1 - bands.shape[-2])
    return jnp.pad(bands, [(0, 0)] * (bands.ndim - 2) + [(0, extra), (0, 0)])


def entries(lower: Array, upper: Array, rows: Array, columns: Array) -> Array:
    """Entries of the matrix with these lower bands, whose transpose has the bands `upper`."""

    def triangle(bands: Array, offset: Array, start: Array) -> Array:
        return jnp.where(offset < len(bands), bands[jnp.clip(offset, 0, len(bands) - 1), start], 0)

    below, above = triangle(lower, rows - columns, columns), triangle(upper, columns - rows, rows)
    return jnp.where(rows >= columns, below, above)


def skewed(a: Array) -> Array:
    """Row k moved k places to the right, in rows that are longer by the furthest move."""
    count, length = a.shape
    # Rows that are read back one entry shorter than they were written each start one place later.
    flat = jnp.pad(a, [(0, 0), (0, count)]).ravel()
    return flat[: count * (length + count - 1)].reshape(count, -1)


def unskewed(a: Array, length: int) -> Array:
    """The inverse of `skewed`: `length` entries of row k, from its k-th on."""
    count, given = a.shape
    return jnp.pad(a.ravel(), (0, count)).reshape(count, given + 1)[:, :length]


def cut(bands: Array, padding: int = 0) -> Array:
    """The bands of each block of columns, with `padding` on the diagonal beyond the end."""
    count, n = bands.shape
    size = max(count - 1, 1)
    beyond = jnp.zeros_like(bands, shape=(count, -n % size)).at[0].set(padding)
    return jnp.hstack([bands, beyond]).reshape(count, -1, size).swapaxes(0, 1)


def joined(pieces: Array, n: int) -> Array:
    return pieces.swapaxes(0, 1).reshape(pieces.shape[1], -1)[:, :n]


def piece_as_blocks(piece: Array) -> tuple[Array, Array]:
    """The lower triangle of a piece's diagonal block, and the block below it."""
    size = piece.shape[1]
    panel = skewed(piece.T).T
    return panel[:size], jnp.pad(panel[size:], [(0, 2 * size - len(panel)), (0, 0)])


def blocks_as_piece(corner: Array, below: Array, count: int) -> Array:
    return unskewed(jnp.vstack([corner, below]).T, count).T


def by_rows(bands: Array) -> Array:
    """Row i holds the entries (i, i), (i, i − 1), …, (i, i − p)."""
    return skewed(bands)[:, : bands.shape[1]].T


@jax.jit  # so that an eager call does not compile its loop again
def multiply(lower: Array, upper: Array, x: Array) -> Array:
    """The product with the matrix that has these lower bands, whose transpose has `upper`."""
    lower, upper, x = promote(lower, upper, x)
    of_x = _shifter(x, max(len(lower), len(upper)))
    result = _sum_over_bands(
        lambda k, band: _shifter(band[:, None], len(lower))(k) * of_x(k), lower
    )
    if len(upper) == 1:
        return result
    return result + _sum_over_bands(lambda k, band: band[:, None] * of_x(-k - 1), upper[1:])


def _portable_gradient(y: Array, x: Array, *, p: int) -> list[Array]:
    """That of Σ y · (A x), in the p bands of a symmetric A."""
    of_y, of_x = _shifter(y, p), _shifter(x, p)
    found = lax.map(
        lambda k: jnp.sum(of_y(-k) * x + of_x(-k) * y, axis=1),
        jnp.arange(p),
        batch_size=UNROLLED_BANDS,
    )
    return [found.at[0].multiply(0.5)]


def _product_of(bands: Array, x: Array, **_: int) -> Array:
    return _product(bands, x, p=len(bands))[0]


_gradient: Kernel = Kernel(
    "band_product_gradient",
    "nk,nk->pn",
    _portable_gradient,
    transposes={0: _product_of, 1: lambda y, ct, p: _product_of(ct, y)},
)
_product: Kernel = Kernel(
    "band_product",
    "pn,nk->nk",
    lambda bands, x, p: [multiply(masked(bands), masked(bands), x)],
    columns="k",
    transposes={0: lambda ct, x, p: _gradient(ct, x, p=p)[0], 1: _product_of},
)


def symmetric_product(bands: Array, x: Array) -> Array:
    """A x, for the symmetric A with these bands."""
    return _product_of(*promote(bands, x))


def _portable_scaled(rows: Array, columns: Array, bands: Array) -> list[Array]:
    count, n = bands.shape
    # Read back in longer rows, copies of `rows` laid end to end each start one place further in.
    at_rows = jnp.broadcast_to(rows, (count + -(-count // n), n)).ravel()[: count * (n + 1)]
    return [masked(bands) * masked(at_rows.reshape(count, n + 1)[:, :n]) * columns[None]]


_scaled: Kernel = Kernel(
    "band_scaled", "n,n,pn->pn", _portable_scaled, transposes={2: lambda *xs: _scaled(*xs)[0]}
)


def scaled_rows(bands: Array, d: Array) -> Array:
    """The lower bands of diag(d) A."""
    return _scaled(*promote(d, jnp.ones_like(d), bands))[0]


def scaled_on_both_sides(bands: Array, d: Array) -> Array:
    """The bands of diag(d) A diag(d)."""
    return _scaled(*promote(d, d, bands))[0]


def _portable_paired(left: Array, right: Array) -> Array:
    left, right = masked(left), masked(right)

    if len(left) <= UNROLLED_BANDS:
        # Band j of Y meets band j + k of X in band k of the product, j columns further on.
        pairs = product(range(len(left)), ((left, right), (right, left)))
        return reduce(add, (shift((shift(x, -j) * y[j][None]).T, j).T for j, (x, y) in pairs))
    (x, x_below), (y, y_below) = (jax.vmap(piece_as_blocks)(cut(z)) for z in (left, right))
    half = matmul(x, y.mT) + shift(matmul(x_below, y_below.mT), 1)
    below = matmul(x_below, y.mT) + matmul(y_below, x.mT)
    pieces = jax.vmap(partial(blocks_as_piece, count=len(left)))(half + half.mT, below)
    return joined(pieces, left.shape[1])


def _portable_paired_gradient(ct: Array, right: Array) -> list[Array]:
    return list(jax.linear_transpose(lambda left: _portable_paired(left, right), right)(masked(ct)))


def paired_product(left: Array, right: Array) -> Array:
    """The lower bands of X Yᵀ + Y Xᵀ, from the bands of lower triangular X and Y."""
    return _paired(*promote(left, right))[0]


def paired_gradient(ct: Array, right: Array) -> Array:
    """The gradient of Σ `ct` ∘ `paired_product(X, right)` in X."""
    return _paired_gradient(*promote(ct, right))[0]


_paired: Kernel = Kernel(
    "band_paired",
    "pn,pn->pn",
    lambda left, right: [_portable_paired(left, right)],
    transposes={0: paired_gradient, 1: lambda left, ct: paired_gradient(ct, left)},
)
_paired_gradient: Kernel = Kernel(
    "band_paired_gradient",
    "pn,pn->pn",
    _portable_paired_gradient,
    transposes={0: paired_product, 1: paired_gradient},
)


def gram(factor: Array) -> Array:
    """The bands of L Lᵀ, from the masked bands of a real L."""
    return paired_product(factor, factor / 2)
