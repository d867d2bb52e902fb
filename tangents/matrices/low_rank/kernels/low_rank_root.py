"""Square roots of Σ = U Uᴴ + diag(d), with their inverses, computed without dividing by √d.

With W = U / √d and M the Cholesky factor of I + WᴴW, the root for whitening is
R = √d + U (I + M)⁻¹ Wᴴ. W and M are infinite where d is zero, but K = M⁻ᴴ and B = W K are not:
stacked, their columns are orthonormal. In those terms, with the mixer B (I + K)⁻¹,

    R = √d + U mixerᴴ        R⁻¹ = √d Σ⁻¹ + mixer Uᴴ Σ⁻¹

`woodbury.split` gives K and B for the rows that it keeps. The others are taken in one at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    add_to_rows,
    argmax,
    at_least,
    cast,
    epsilon,
    matmul,
    squared_magnitude,
    times,
)
from tangents.kernels.linalg.triangular import invert_triangular
from tangents.kernels.units import reciprocal
from tangents.matrices.low_rank.kernels.woodbury import Split, split

# `left`, `right` and `diag`, for the matrix diag + left rightᵀ.
Terms = tuple[Array, Array, Array]


class Root(NamedTuple):
    matrix: Terms
    inverse: Terms
    logdet: Array


def _sums_before(x: Array) -> Array:
    """For each column, the sum of the columns before it."""
    return jnp.cumsum(jnp.pad(x, [(0, 0), (1, 0)])[:, :-1], axis=1)


def _take_in(rows: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
    """Carlson's update, for the row x of `rows` whose own variance is d.

    It multiplies by the triangular T with T Tᴴ = (I + xᴴx / d)⁻¹, and replaces x by x T / √d. The
    entries of both are products of the partial sums d + |x₁|² + … + |xⱼ|², so none cancels.
    """
    index, d = row
    x = lax.dynamic_slice_in_dim(rows, index, 1)
    squares = squared_magnitude(x)
    partial = d + _sums_before(squares)
    before, after = (cast(jnp.sqrt(s), x.dtype) for s in (partial, partial + squares))
    direction = x / after
    moved = rows * (before / after) - _sums_before(rows * x.conj()) / before * direction
    taken = direction * (cast(jnp.sqrt(d), x.dtype) / before)
    return lax.dynamic_update_slice_in_dim(moved, taken, index, 0), None


def _take_in_with_pivoting(rows: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
    """The same, but the largest entry of x goes first if the first partial sum would be small.

    The update divides by that sum. If it is small, the derivatives of K are large, and those of
    K Kᴴ, which are not, lose their digits. Moving a column only rotates K, and leaves K Kᴴ alone.
    """
    index, d = row
    squares = squared_magnitude(rows[index])
    first = jnp.where(32 * (d + squares[0]) < jnp.max(squares), argmax(squares), 0)
    return _take_in(jnp.roll(rows, -first, axis=1), row)


def _with_every_row(parts: Split, take_in: Callable[..., Any]) -> tuple[Array, Array, Array]:
    """B, K and the weighted √d, for all the rows."""
    count, rank = parts.aside_rows.shape
    sizes = lax.stop_gradient(jnp.sum(squared_magnitude(parts.aside_rows), 1) + parts.aside_diag)
    # At d = 0 the update can be 0 / 0. A floor far below rounding gives its limit as d falls to 0.
    shares = at_least(epsilon(sizes) ** 3, parts.aside_diag / sizes)
    rows = times(lax.rsqrt(sizes)[:, None], parts.aside_rows)
    rows = jnp.vstack([rows, jnp.eye(rank, dtype=rows.dtype)])
    if count:
        rows = lax.scan(take_in, rows, (jnp.arange(count), shares))[0]
    deviations = jnp.sqrt(shares) * jnp.sqrt(sizes)
    return (
        add_to_rows(matmul(parts.basis, rows[count:]), parts.aside, rows[:count]),
        matmul(parts.latent_root, rows[count:]),
        cast(add_to_rows(parts.kept.astype(sizes.dtype), parts.aside, deviations), rows.dtype),
    )


def _mixer(basis: Array, latent_root: Array) -> Array:
    identity = jnp.eye(len(latent_root), dtype=latent_root.dtype)
    return matmul(basis, invert_triangular(identity + latent_root, lower=False))


def _weighted_inverse(parts: Split, of_basis: Array, of_added: Array) -> Terms:
    """The terms of (I_kept + `of_basis` Bᴴ + `of_added` Zᴴ) diag(weights)."""
    right = parts.weighted(jnp.hstack([parts.basis, parts.added_factor()])).conj()
    diag = cast(times(parts.kept, parts.weights), right.dtype)
    return jnp.hstack([of_basis, of_added]), right, diag


@jax.jit  # so that it is traced once for each shape
def whitening_root(factor: Array, diag: Array) -> Root:
    parts = split(factor, diag)
    basis, latent_root, deviations = _with_every_row(parts, _take_in)
    mixer = _mixer(basis, latent_root)
    # In the letters of `woodbury.py`, Σ⁻¹ U = (B + Z Yᴴ) Kᴴ.
    through = matmul(mixer, parts.latent_root)
    of_added = matmul(through, parts.aside_basis) + deviations[:, None] * parts.added_factor()
    return Root(
        (factor, mixer.conj(), deviations * cast(reciprocal(parts.weights), factor.dtype)),
        _weighted_inverse(parts, through - parts.basis, of_added),
        parts.logdet() / 2,
    )


@jax.jit
def smooth_root(factor: Array, diag: Array) -> Root:
    """A root that has derivatives where d is zero, which the one for whitening lacks.

    It serves where the result is the same for every root, as in conditioning.

    It is block triangular: R for the rows that are kept, and a Cholesky factor for the others.
    """
    parts = split(factor, diag)
    mixer, units = _mixer(parts.basis, parts.latent_root), reciprocal(parts.weights)
    identity = jnp.eye(len(parts.aside), dtype=factor.dtype)
    places = add_to_rows(jnp.zeros_like(factor[:, : len(identity)]), parts.aside, identity)
    corner = matmul(places, parts.aside_factor)
    left = factor + times(units[:, None], matmul(places, parts.aside_rows))
    return Root(
        (
            jnp.hstack([left, times(units[:, None], corner)]),
            jnp.hstack([mixer, places]).conj(),
            cast(times(parts.kept, units), factor.dtype),
        ),
        _weighted_inverse(parts, -mixer, places),
        parts.logdet() / 2,
    )


def latent_root(factor: Array, diag: Array) -> Array:
    """A root of (I + Uᴴ diag⁻¹ U)⁻¹. It is K, unless an entry of `diag` all but vanishes."""
    return _with_every_row(split(factor, diag), _take_in_with_pivoting)[1]
