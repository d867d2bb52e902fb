"""The Cholesky factor of a band, its solves and its inverse, with their derivatives.

There are four recurrences. Each is a primitive, whose method is chosen at lowering: row by row for
a narrow band on a CPU, block by block for a wide one, and in O(log n) rounds on an accelerator.

    cholesky         L Lᵀ = A
    factor_change    X Lpᵀ + Lq Xᵀ = D, for a banded X. That is Lp − Lq if D is the difference of
                     their matrices, and the derivative of L if they are equal.
    takahashi        Z L = R within the band, for a symmetric Z. By default R = diag(1 / L), and Z
                     is then the inverse of A.
    substitute       L x = b, or Lᵀ x = b

Autodiff of a loop would store each step's window, which is the bandwidth times larger than the
band. So no loop is differentiated. The last three solve linear systems, and are differentiated as
such. The second and third are each other's transposes, so these four give every order in both
modes.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import cast, is_at_most, nan_unless, varying_like
from tangents.kernels.bands import band_blocks, band_rows, banded
from tangents.kernels.units import power_of_two, unit_of_deviation
from tangents.kernels.xla.cpu import as_one_kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.kernels.xla.primitives import Target, define, define_batching

# On a CPU, blocks are faster than rows from this many bands.
BLOCKS_FROM = 48


def _lower(target: Target, *arrays: Array, name: str, **options: Any) -> Array:
    (*batch, count, _), given = arrays[0].shape, len(arrays)
    in_rows = target.cpu and count < BLOCKS_FROM
    method = partial(getattr(band_rows if in_rows else band_blocks, name), **options)
    method = method if in_rows else partial(method, parallel=not target.cpu)
    method = partial(method, right=None) if name == "takahashi" and given == 1 else method
    for _ in batch:
        method = jax.vmap(method)
    window = prod(batch) * count * (arrays[1].shape[-1] if name == "substitute" else count)
    is_small = in_rows and not target.partitioned and is_at_most(window, BLOCKS_FROM**2)
    return as_one_kernel(method, *arrays) if is_small else method(*arrays)


def _batch(arrays: Any, axes: Any, **options: Any) -> tuple[Array, int]:
    if options["name"] == "substitute" and axes[0] is None:
        # The batch shares one matrix, so its right-hand sides become the columns of one solve.
        b = jnp.moveaxis(arrays[1], axes[1], -2)
        x = _primitive.bind(arrays[0], b.reshape(*b.shape[:-2], prod(b.shape[-2:])), **options)
        return x.reshape(b.shape), b.ndim - 2
    moved = [
        x[None] if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)
    ]
    ones = next(
        jnp.ones_like(x[..., :1, :1]) for x, a in zip(moved, axes, strict=True) if a is not None
    )
    return _primitive.bind(*(x * ones for x in moved), **options), 0


_primitive = define("tangents_band_recurrence", _lower)
define_batching(_primitive, _batch)


def _recurrence(name: str, *arrays: Array, **options: Any) -> Array:
    return _primitive.bind(*arrays[:-1], varying_like(arrays[-1], arrays[0]), name=name, **options)


def checked_factor(bands: Array) -> tuple[Array, Array]:
    """The bands of the lower factor, with no derivative, and whether the matrix is definite."""
    factor = _recurrence("cholesky", banded.masked(lax.stop_gradient(bands)))
    # A bad entry anywhere spoils the pivot of its row, so it is enough to check the pivots.
    return factor, jnp.all(jnp.isfinite(factor[0]) & (factor[0] > 0))


@lasting_jvp
def moving_factor(bands: Array, factor: Array) -> Array:
    """The known factor of these bands, with derivatives in them."""
    return factor


@moving_factor.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    factor = moving_factor(*primals)
    return factor, _solve_for_change(factor, banded.masked(tangents[0]), transposed=False)


def cholesky(bands: Array) -> Array:
    """The bands of the lower factor: all NaN, unless the real matrix is positive definite."""
    factor, valid = checked_factor(bands)
    return nan_unless(valid, moving_factor(bands, factor))


def _counts(bands: Array) -> Array:
    """How many entries of a symmetric matrix each band fills."""
    return jnp.minimum(jnp.arange(len(bands)) + 1, 2).astype(bands.dtype)[:, None]


def _solve_for_change(factor: Array, right: Array, transposed: bool) -> Array:
    """Solve G X = `right` or its transpose, where G X = X Lᵀ + L Xᵀ, and Gᵀ (counts Z) = 2 Z L."""

    def apply(x: Array) -> Array:
        # Storage outside the matrix is mapped to itself, so that the system has one solution.
        product = banded.paired_product(banded.masked(x), factor)
        return jnp.where(banded.inside(x.shape), product, x)

    def solver(name: str) -> Callable[[Any, Array], Array]:
        def solve(_: Any, b: Array) -> Array:
            if name == "takahashi":
                found = _counts(b) * _recurrence(name, factor, banded.masked(b) / 2)
            else:
                found = _recurrence(name, factor, factor, banded.masked(b))
            return jnp.where(banded.inside(b.shape), found, b)

        return solve

    right, solvers = varying_like(right, factor), (solver("factor_change"), solver("takahashi"))
    if transposed:
        flipped = jax.linear_transpose(apply, right)
        return lax.custom_linear_solve(lambda x: flipped(x)[0], right, *solvers[::-1])
    return lax.custom_linear_solve(apply, right, *solvers)


def factor_difference(difference: Array, p_factor: Array, q_factor: Array) -> Array:
    """The bands of Lp − Lq, from those of P − Q and of the two factors. It has no derivative.

    When P is near Q, the rounding of the factors is larger than their difference.
    """
    return _recurrence("factor_change", *lax.stop_gradient((p_factor, q_factor, difference)))


@lasting_jvp
def inverse_in_units(factor: Array) -> Array:
    """`inverse_bands`, for masked bands whose matrix has a diagonal near 1."""
    return banded.masked(_recurrence("takahashi", factor))


@inverse_in_units.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Within the band, dZ L = d diag(1 / L) − Z dL."""
    (factor,), change = primals, banded.masked(*tangents)
    inverse = inverse_in_units(factor)
    pull = jax.linear_transpose(lambda x: banded.paired_product(banded.masked(x), change), factor)
    right = -pull(_counts(factor) * inverse)[0]
    right += banded.widened(-2 * change[:1] / (factor[:1] * factor[:1]), len(factor) - 1)
    return inverse, _solve_for_change(factor, right, transposed=True) / _counts(factor)


def inverse_bands(factor: Array) -> Array:
    """The entries of (L Lᵀ)⁻¹ within the bands of a real L, by Takahashi's recursion."""
    # The derivatives of the recursion divide by fourth powers of the pivots, which can overflow.
    # So it runs in units in which the pivots are near 1.
    scale = power_of_two(-unit_of_deviation(factor[0]), factor.real.dtype)
    inverse = inverse_in_units(banded.scaled_rows(factor.real, scale))
    return cast(banded.scaled_on_both_sides(inverse, scale), factor.dtype)


@lasting_jvp
def logdet(bands: Array, factor: Array) -> Array:
    """log det A, for a real A whose diagonal is near 1, and its known factor."""
    return 2 * jnp.sum(jnp.log(factor[0]))


@logdet.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse = inverse_in_units(moving_factor(*primals))
    return logdet(*primals), jnp.sum(_counts(inverse) * inverse * banded.masked(tangents[0]))


def solve_triangular(bands: Array, b: Array, lower: bool) -> Array:
    """Solve with the lower triangular matrix of these masked bands, or with its transpose."""
    sides = (bands, bands[:1]) if lower else (bands[:1], bands)
    return lax.custom_linear_solve(
        lambda x: banded.multiply(*sides, x),
        varying_like(b, bands),
        solve=lambda _, b: _recurrence("substitute", bands, b, lower=lower),
        transpose_solve=lambda _, b: _recurrence("substitute", bands, b, lower=not lower),
    )


def substitute(factor: Array, b: Array) -> Array:
    """A⁻¹ b, from the factor of A. It has no derivative."""
    half = _recurrence("substitute", factor, b, lower=True)
    return _recurrence("substitute", factor, half, lower=False)
