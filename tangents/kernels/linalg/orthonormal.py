"""A QR factorisation made of matrix products, so that it batches, shards and cannot hang.

The Cholesky factor L of AᴴA gives Q = A L⁻ᴴ, but Q is orthonormal only to u κ(A)², because
forming AᴴA squares the condition number. Q is still much better conditioned than A, so the step
is repeated on Q until its Gram matrix is well conditioned. Each step changes every row by a
rounding error of that row alone, so rows of very different weights do not spoil each other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import (
    adjoint,
    cast,
    diagonal,
    epsilon,
    matmul,
    nan_unless,
    squared_magnitude,
    while_loop,
)
from tangents.kernels.linalg.triangular import cholesky, invert_triangular, lower_half
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp

# Each step divides the condition number by 100 or more, so this many are enough for any dtype.
MOST_STEPS = 40


class Orthonormal(NamedTuple):
    basis: Array  # Q = A L⁻ᴴ
    factor: Array  # L, lower triangular with a positive diagonal
    inverse: Array  # L⁻ᴴ


class _Step(NamedTuple):
    factor: Array
    inverse: Array
    failed: Array
    is_last: Array


def _next_step(so_far: Orthonormal, deviations: Array, shift: Array) -> _Step:
    """Factorise the Gram matrix of the basis, with `shift` added to its unit diagonal."""
    below = deviations[:, None] * so_far.inverse
    gram = matmul(adjoint(so_far.basis), so_far.basis) + matmul(adjoint(below), below)
    norms = cast(jnp.sqrt(diagonal(gram).real), gram.dtype)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    correlations = gram / norms[:, None] / norms[None]
    # A NaN in the input is not a failure that a shift could mend. It passes on to the result.
    is_number = jnp.all(jnp.isfinite(correlations))
    with jax.debug_nans(False):
        root = cholesky(correlations + cast(shift, gram.dtype) * identity)
        failed = is_number & jnp.isnan(root[0, 0])
        root = jnp.where(failed, identity, root)
    inverse = invert_triangular(adjoint(root), lower=False)
    well_conditioned = jnp.sum(squared_magnitude(inverse)) < 2 * len(gram) + 2
    is_last = ~is_number | (well_conditioned & ~failed & (shift == 0))
    return _Step(norms[:, None] * root, inverse / norms[:, None], failed, is_last)


def _by_repeated_cholesky(a: Array, diag: Array) -> Orthonormal:
    identity = jnp.eye(len(diag), dtype=a.dtype)
    start = Orthonormal(a, identity, identity)
    deviations = cast(jnp.sqrt(diag), a.dtype)

    def improve(state: tuple[Orthonormal, _Step, Array, int]) -> tuple:
        so_far, step, shift, count = state

        def divided(x: Array) -> Array:
            # One refinement makes the product with the inverse as accurate as a solve.
            first = matmul(x, step.inverse)
            return first + matmul(x - matmul(first, adjoint(step.factor)), step.inverse)

        factor = matmul(so_far.factor, step.factor)
        so_far = Orthonormal(divided(so_far.basis), factor, divided(so_far.inverse))
        # Where rounding made the Gram matrix indefinite, try again with a larger diagonal.
        shift = jnp.where(step.failed, 32 * jnp.maximum(shift, epsilon(a)), 0)
        return so_far, _next_step(so_far, deviations, shift), shift, count + 1

    no_shift = jnp.zeros((), diag.dtype)
    so_far, last, _, _ = while_loop(
        lambda state: ~state[1].is_last & (state[3] < MOST_STEPS),
        improve,
        (start, _next_step(start, deviations, no_shift), no_shift, 0),
    )
    factor, inverse = (nan_unless(last.is_last, x) for x in (last.factor, last.inverse))
    return Orthonormal(
        matmul(so_far.basis, inverse),
        matmul(so_far.factor, factor),
        matmul(so_far.inverse, inverse),
    )


_kernel = Kernel(
    "dense_orthonormal", "nk,k->nk,kk,kk", _by_repeated_cholesky, finds_every_result=True
)


@lasting_jvp
def orthonormalise(a: Array, diag: Array) -> Orthonormal:
    """L and A L⁻ᴴ, where L Lᴴ = AᴴA + diag, for `a` of shape `(n, k)` and a real `diag` ≥ 0.

    This is the QR factorisation of A stacked on √diag, but its derivative is also right where
    `diag` is zero. If the sum is singular, the result is NaN or has pivots made of rounding.
    """
    if not len(diag):
        return Orthonormal(a, a[:0], a[:0])
    return Orthonormal(*_kernel(a, diag.astype(a.real.dtype)))


@orthonormalise.defjvp
def _orthonormalise_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Orthonormal, Orthonormal]:
    """L⁻¹ dL is lower triangular, and with its adjoint it adds up to L⁻¹ d(AᴴA + diag) L⁻ᴴ."""
    da, d_diag = tangents
    basis, factor, inverse = result = orthonormalise(*primals)
    moved = matmul(da, inverse)
    half = matmul(adjoint(basis), moved)
    from_diag = matmul(adjoint(inverse), cast(d_diag, inverse.dtype)[:, None] * inverse)
    change = lower_half(half + adjoint(half) + from_diag)
    return result, Orthonormal(
        moved - matmul(basis, adjoint(change)),
        matmul(factor, change),
        -matmul(inverse, adjoint(change)),
    )
