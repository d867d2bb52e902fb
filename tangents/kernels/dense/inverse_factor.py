"""The Cholesky factor of a real matrix and its inverse, in one operation.

On the CPU, LAPACK is slow per flop beside XLA's matrix product, so a matrix is halved until the
pieces are small. Every method finds the inverse from W L = I, for the reason in `left_inverse`.
"""

from math import prod

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul
from tangents.kernels.dense.grid import Grid, block_cholesky
from tangents.kernels.dense.triangular import lower_half
from tangents.kernels.dense.triangular_methods import (
    LIBRARY_UP_TO,
    SERIAL_ENTRIES,
    choose,
    goes_by_rows,
    left_inverse,
    serial_inverse,
)
from tangents.kernels.xla import lapack
from tangents.kernels.xla.cpu import stored
from tangents.kernels.xla.internals import ad
from tangents.kernels.xla.primitives import Target, define, define_batching

Pair = tuple[Array, Array]


def factor_and_inverse(a: Array) -> Pair:
    """L and L⁻¹ for a symmetric `a`. The caller checks the diagonal of L⁻¹ for a failure."""
    factor, inverse = _primitive.bind(a)
    return factor, inverse


def _halves(n: int) -> tuple[slice, slice]:
    return slice(0, -(-n // 2)), slice(-(-n // 2), n)


def _by_halves(a: Array) -> Pair:
    a = stored(a)
    if a.shape[-1] <= LIBRARY_UP_TO:
        # The transpose of a symmetric matrix is the same matrix, already in LAPACK's order.
        factor = lax.linalg.cholesky(a.mT, symmetrize_input=False)
        return factor, serial_inverse(factor)
    tiles = Grid.lower_tiles(_halves(a.shape[-1]), lambda rows, columns: a[..., rows, columns])
    factor_grid, inverse_grid = block_cholesky(tiles, _by_halves)
    return factor_grid.dense(), inverse_grid.dense()


def _largest_call(n: int) -> int:
    """The most multiplications that one LAPACK call in `_by_halves` does for one matrix."""
    if n > LIBRARY_UP_TO:
        return max(_largest_call(half.stop - half.start) for half in _halves(n))
    return max(lapack.cholesky_work(n), n * min(n * n, SERIAL_ENTRIES))


def _lower(target: Target, a: Array) -> Pair:
    may_be_sharded = target.partitioned and prod(a.shape[:-2]) != 1
    if not target.cpu or may_be_sharded or goes_by_rows(a) or a.size == 0:
        method = choose(target, a)
        factor = method.cholesky(a)
        return factor, left_inverse(method.solve, factor)
    return lapack.in_safe_chunks(_by_halves, _largest_call(a.shape[-1]), a)


def _jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    factor, inverse = factor_and_inverse(*primals)
    change = lower_half(matmul(matmul(inverse, *tangents), inverse.mT))  # L⁻¹ dL
    return (factor, inverse), (matmul(factor, change), -matmul(change, inverse))


def _batch(args: tuple[Array], axes: tuple[int]) -> tuple[Pair, tuple[int, int]]:
    return factor_and_inverse(jnp.moveaxis(args[0], axes[0], 0)), (0, 0)


_primitive = define("tangents_cholesky_and_inverse", _lower, results=2)
ad.primitive_jvps[_primitive] = _jvp
define_batching(_primitive, _batch)
