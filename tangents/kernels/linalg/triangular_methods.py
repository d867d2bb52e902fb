"""The portable methods of a Cholesky factorisation and a triangular solve, for a whole batch."""

from collections.abc import Callable
from functools import partial
from math import prod

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, matmul
from tangents.kernels.xla.lapack import BATCHES_CAN_HANG
from tangents.kernels.xla.primitives import Target

# Up to this size, a call to a library costs more than the few operations that it stands for.
WRITTEN_OUT_UP_TO = 2
SUBSTITUTED_BLOCK = 32


def _by_size(
    target: Target, library: Callable[..., Array], by_columns: Callable[..., Array], *arrays: Array
) -> Array:
    """The library's routine, unless the matrices are tiny or a batch of them could hang."""
    a, result = arrays[0], arrays[-1]
    members = prod(a.shape[:-2])
    if a.size == 0:
        return result
    if a.shape[-1] <= WRITTEN_OUT_UP_TO:
        return by_columns(*arrays)
    if not (target.cpu and BATCHES_CAN_HANG) or members == 1:
        return library(*arrays)
    if target.partitioned:  # a loop over the members would gather them onto one device
        return by_columns(*arrays)
    flat = [x.reshape(members, *x.shape[-2:]) for x in arrays]
    return lax.map(lambda own: library(*own), flat).reshape(result.shape)


def cholesky(target: Target, a: Array) -> Array:
    library = partial(lax.linalg.cholesky, symmetrize_input=False)
    return _by_size(target, library, _scanned_cholesky, a)


def solve(target: Target, a: Array, b: Array, lower: bool) -> Array:
    if target.partitioned and a.ndim == 2 and b.shape[-1] != 1 and a.size:
        return _solve_by_blocks(a, b, lower)  # the columns may be sharded
    library = partial(lax.linalg.triangular_solve, left_side=True, lower=lower)
    return _by_size(target, library, partial(_scanned_solve, lower=lower), a, b)


def _over_columns(
    step: Callable[[Array, Array], Array], state: Array, reverse: bool = False
) -> Array:
    n = state.shape[-2]
    places, unroll = jnp.arange(n, dtype=jnp.int32), n <= WRITTEN_OUT_UP_TO
    return lax.scan(lambda x, j: (step(x, j), None), state, places, reverse=reverse, unroll=unroll)[
        0
    ]


def _slice(a: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, axis=a.ndim + axis)


def _scanned_cholesky(a: Array) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def eliminate(work: Array, j: Array) -> Array:
        column = _slice(work, j, -1)
        root = jnp.sqrt(_slice(column, j, -2).real).astype(a.dtype)
        column = jnp.where(rows >= j, column / root, 0)
        return jnp.where(rows.mT == j, column, work - column * adjoint(column))

    return _over_columns(eliminate, a)


def _scanned_solve(a: Array, b: Array, lower: bool) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def substitute(x: Array, j: Array) -> Array:
        column = _slice(a, j, -1)
        solved = _slice(x, j, -2) / _slice(column, j, -2)
        pending = rows > j if lower else rows < j
        return jnp.where(rows == j, solved, jnp.where(pending, x - column * solved, x))

    return _over_columns(substitute, b, reverse=not lower)


def _solve_by_blocks(a: Array, b: Array, lower: bool) -> Array:
    """Substitution for one matrix, in steps that XLA can split by columns.

    The library's solve would gather columns that are sharded. A product with the inverse would
    not, but it loses digits. So each block of rows is solved row by row, and one product then
    takes it out of the rows that remain.
    """
    n, size = len(a), SUBSTITUTED_BLOCK
    if n <= size:
        return _scanned_solve(a, b, lower)
    extra = -n % size
    rows = jnp.arange(n + extra, dtype=jnp.int32)[:, None]
    a = jnp.where((rows >= n) & (rows == rows.T), 1, jnp.pad(a, (0, extra)))

    def substitute(x: Array, start: Array) -> tuple[Array, None]:
        columns = lax.dynamic_slice_in_dim(a, start, size, axis=1)
        block, right = (lax.dynamic_slice_in_dim(y, start, size) for y in (columns, x))
        solved = _scanned_solve(block, right, lower)
        pending = rows >= start + size if lower else rows < start
        x = jnp.where(pending, x - matmul(columns, solved), x)
        return lax.dynamic_update_slice_in_dim(x, solved, start, 0), None

    padded = jnp.pad(b, [(0, extra), (0, 0)])
    return lax.scan(substitute, padded, rows[::size, 0], reverse=not lower)[0][:n]
