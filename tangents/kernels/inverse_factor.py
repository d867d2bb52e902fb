"""The Cholesky factor of a real matrix and its inverse, in one operation.

On the CPU, LAPACK is slow per flop beside XLA's matrix product, so a matrix is halved until the
pieces are small. Every method solves W L = I for the inverse W, never L W = I: the gradients
multiply by W from the left, and the other residual costs them digits on ill-conditioned matrices.
"""

from functools import partial
from math import isqrt, prod

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from tangents.kernels import cpu, lapack
from tangents.kernels.arrays import identity_like, matmul
from tangents.kernels.division import divide
from tangents.kernels.primitives import Target, define, define_batching
from tangents.kernels.triangular import lower_half
from tangents.kernels.triangular_methods import SERIAL_ENTRIES, choose, goes_by_rows

LIBRARY_UP_TO = 64

Pair = tuple[Array, Array]


def factor_and_inverse(a: Array) -> Pair:
    """L and L⁻¹ for a symmetric `a`. The caller checks the diagonal of L⁻¹ for a failure."""
    factor, inverse = _primitive.bind(a)
    return factor, inverse


def _by_library(a: Array) -> Pair:
    # The transpose is already in LAPACK's order, and a solve from the right is its faster one.
    factor = lax.linalg.cholesky(a.mT, symmetrize_input=False)
    identity, n, strips, start = identity_like(a), a.shape[-1], [], 0
    while start < n:
        # Each strip of rows is small enough not to wake OpenBLAS's threads, and skips its zeros.
        stop = min(n, (start + isqrt(start**2 + 4 * SERIAL_ENTRIES)) // 2)
        strip = lax.linalg.triangular_solve(
            factor[..., :stop, :stop], identity[..., start:stop, :stop], lower=True
        )
        strips.append(jnp.pad(strip, [(0, 0)] * (a.ndim - 1) + [(0, n - stop)]))
        start = stop
    return factor, jnp.concatenate(strips, axis=-2)


def _lower_blocks(first: Array, below: Array, second: Array) -> Array:
    return jnp.block([[first, jnp.zeros_like(below.mT)], [below, second]])


def _by_halves(leaf_size: int, a: Array) -> Pair:
    if a.shape[-1] <= leaf_size:
        return _by_library(a)
    half = -(-a.shape[-1] // 2)
    first, first_inverse = _by_halves(leaf_size, a[..., :half, :half])
    below = divide(a[..., half:, :half], first, first_inverse, transposed=True)
    rest = a[..., half:, half:] - cpu.product(below, below.mT)
    second, second_inverse = _by_halves(leaf_size, rest)
    below_inverse = -divide(cpu.product(second_inverse, below), first, first_inverse)
    return (
        _lower_blocks(first, below, second),
        _lower_blocks(first_inverse, below_inverse, second_inverse),
    )


def _lower(target: Target, a: Array) -> Pair:
    may_be_sharded = target.partitioned and prod(a.shape[:-2]) > 1
    if not target.cpu or may_be_sharded or goes_by_rows(a) or a.size == 0:
        method = choose(target, a)
        factor = method.cholesky(a)
        return factor, method.solve(factor.mT, identity_like(a), False).mT
    leaf_size = a.shape[-1]
    while leaf_size > LIBRARY_UP_TO:
        leaf_size = -(-leaf_size // 2)
    # The larger of a strip's solve and the factorisation.
    work = leaf_size * max(min(leaf_size**2, SERIAL_ENTRIES), leaf_size**2 // 3 + 1)
    return lapack.in_safe_chunks(partial(_by_halves, leaf_size), work, a)


def _jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    factor, inverse = factor_and_inverse(*primals)
    change = lower_half(matmul(matmul(inverse, *tangents), inverse.mT))  # L⁻¹ dL
    return (factor, inverse), (matmul(factor, change), -matmul(change, inverse))


def _batch(args: tuple[Array], axes: tuple[int]) -> tuple[Pair, tuple[int, int]]:
    return factor_and_inverse(jnp.moveaxis(args[0], axes[0], 0)), (0, 0)


_primitive = define("tangents_cholesky_and_inverse", _lower, results=2)
ad.primitive_jvps[_primitive] = _jvp
define_batching(_primitive, _batch)
