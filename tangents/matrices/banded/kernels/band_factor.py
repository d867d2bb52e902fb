"""The Cholesky factor of a band, its solves and its inverse, with their derivatives.

There are four recurrences. Each is a kernel, whose portable method takes O(log n) rounds.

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
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import cast, nan_unless, promote, varying_like
from tangents.kernels.singularity import is_clear_of_rounding
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.banded.kernels import band_blocks, banded


def _checked_factor(bands: Array) -> tuple[Array, Array, Array]:
    factor = band_blocks.cholesky(banded.masked(bands))
    # A bad entry anywhere spoils the pivot of its row, so it is enough to check the pivots.
    exists = jnp.all(jnp.isfinite(factor[0]) & (factor[0] > 0))

    def solve(x: Array, transposed: bool) -> Array:
        return band_blocks.substitute(factor, x, lower=not transposed)

    return factor, exists, exists & is_clear_of_rounding(solve, factor.shape[1], factor.dtype)


def _recurrence(
    name: str, signature: str, portable: Callable[..., Array], **options: Any
) -> Callable[..., Array]:
    kernel = Kernel(
        name, signature, lambda *arrays, **flags: [portable(*arrays, **flags)], **options
    )
    return lambda *arrays, **flags: kernel(*promote(*arrays), **flags)[0]


_cholesky = Kernel("band_cholesky", "pn->pn,?,?", _checked_factor)
_factor_change = _recurrence("band_change", "pn,pn,pn->pn", band_blocks.factor_change)
_takahashi = _recurrence("band_takahashi", "pn,pn->pn", band_blocks.takahashi)
_inverse = _recurrence("band_inverse", "pn->pn", band_blocks.takahashi)
_substitute = _recurrence("band_substitute", "pn,nk->nk", band_blocks.substitute, columns="k")


def checked_factor(bands: Array) -> tuple[Array, Array]:
    """The factor's bands, with no derivative, and whether it is definite by more than rounding.

    The matrix has a diagonal near 1.
    """
    factor, _, is_definite = _cholesky(lax.stop_gradient(bands))
    return factor, is_definite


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
    factor, exists, _ = _cholesky(lax.stop_gradient(bands))
    return nan_unless(exists, moving_factor(bands, factor))


def _counts(bands: Array) -> Array:
    """How many entries of a symmetric matrix each band fills."""
    return jnp.minimum(jnp.arange(len(bands)) + 1, 2).astype(bands.dtype)[:, None]


def _solve_for_change(factor: Array, right: Array, transposed: bool) -> Array:
    """Solve G X = `right` or its transpose, where G X = X Lᵀ + L Xᵀ, and Gᵀ (counts Z) = 2 Z L."""

    def apply(x: Array) -> Array:
        # Storage outside the matrix is mapped to itself, so that the system has one solution.
        product = banded.paired_product(x, factor)
        return jnp.where(banded.inside(x.shape), product, x)

    def forward(_: Any, b: Array) -> Array:
        return jnp.where(
            banded.inside(b.shape), _factor_change(factor, factor, banded.masked(b)), b
        )

    def backward(_: Any, b: Array) -> Array:
        found = _counts(b) * _takahashi(factor, banded.masked(b) / 2)
        return jnp.where(banded.inside(b.shape), found, b)

    right, solvers = varying_like(right, factor), (forward, backward)
    if transposed:
        flipped = jax.linear_transpose(apply, right)
        return lax.custom_linear_solve(lambda x: flipped(x)[0], right, *solvers[::-1])
    return lax.custom_linear_solve(apply, right, *solvers)


def factor_difference(difference: Array, p_factor: Array, q_factor: Array) -> Array:
    """The bands of Lp − Lq, from those of P − Q and of the two factors. It has no derivative.

    When P is near Q, the rounding of the factors is larger than their difference.
    """
    return _factor_change(*lax.stop_gradient((p_factor, q_factor, difference)))


@lasting_jvp
def inverse_in_units(factor: Array) -> Array:
    """`inverse_bands`, for masked bands whose matrix has a diagonal near 1."""
    return banded.masked(_inverse(factor))


@inverse_in_units.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Within the band, dZ L = d diag(1 / L) − Z dL."""
    (factor,), change = primals, banded.masked(*tangents)
    inverse = inverse_in_units(factor)
    right = -banded.paired_gradient(_counts(factor) * inverse, change)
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
        solve=lambda _, b: _substitute(bands, b, lower=lower),
        transpose_solve=lambda _, b: _substitute(bands, b, lower=not lower),
    )


def substitute(factor: Array, b: Array) -> Array:
    """A⁻¹ b, from the factor of A. It has no derivative."""
    half = _substitute(factor, b, lower=True)
    return _substitute(factor, half, lower=False)
