"""Ways to run a Cholesky factorisation or a triangular solve, and the choice between them."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, identity_like, matmul
from tangents.kernels.cpu import unfused
from tangents.kernels.lapack import BATCHES_CAN_HANG, in_safe_chunks
from tangents.kernels.primitives import Target

BY_ROWS_UP_TO = 16
BY_ROWS_FROM_BATCH = 12
# OpenBLAS solves for at most this many entries without waking its threads.
SERIAL_ENTRIES = 1023
SERIAL_UP_TO = 64
SUBSTITUTED_BLOCK = 32


class Method(NamedTuple):
    cholesky: Callable[[Array], Array]
    solve: Callable[[Array, Array, bool], Array]


def goes_by_rows(a: Array) -> bool:
    """Whether a LAPACK call for each member of the batch would be mostly overhead."""
    return a.shape[-1] <= BY_ROWS_UP_TO and prod(a.shape[:-2]) >= BY_ROWS_FROM_BATCH


def choose(target: Target, a: Array) -> Method:
    members, n = prod(a.shape[:-2]), a.shape[-1]
    if not target.cpu or a.size == 0:
        return Method(_library_cholesky, _library_solve)
    if goes_by_rows(a):
        return Method(_cholesky_by_rows, _solve_by_rows)
    if members == 1 or not BATCHES_CAN_HANG:
        return Method(_library_cholesky, _serial_solve)
    if target.partitioned:  # a loop over a sharded batch would gather it, so loop over columns
        return Method(_scanned_cholesky, _scanned_solve)
    return Method(
        lambda a: in_safe_chunks(_library_cholesky, n**3, a),
        lambda a, b, lower: in_safe_chunks(
            partial(_serial_solve, lower=lower), n * n * max(n, b.shape[-1]), a, b
        ),
    )


def _library_cholesky(a: Array) -> Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def _library_solve(a: Array, b: Array, lower: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)


def _serial_solve(a: Array, b: Array, lower: bool) -> Array:
    """A small solve in strips. Once woken, OpenBLAS's threads spin, and take cores from XLA."""
    n, k = b.shape[-2:]
    if max(n, k) > SERIAL_UP_TO or n * k <= SERIAL_ENTRIES:
        return _library_solve(a, b, lower)
    strips = jnp.array_split(b, -(-k // (SERIAL_ENTRIES // n)), axis=-1)
    return jnp.concatenate([_library_solve(a, strip, lower) for strip in strips], axis=-1)


def _cholesky_by_rows(a: Array) -> Array:
    """Gaussian elimination. Each pivot is stored as its reciprocal, and roots are taken last."""
    columns = lax.broadcast_to_rank(np.arange(a.shape[-1]), a.ndim - 1)

    def eliminate(_: Array, a: Array, above: list[Array]) -> Array:
        j = len(above)
        row = a[..., j, :]
        for i, earlier in enumerate(above):
            row -= earlier[..., j : j + 1].conj() * earlier[..., i : i + 1] * earlier
        return jnp.where(columns == j, (1 / row.real).astype(a.dtype), row)

    rows: list[Array] = []
    for _ in range(a.shape[-1]):
        rows.append(unfused(eliminate, rows[-1] if rows else a[..., 0, :], a, rows))
    reciprocals = jnp.stack([row[..., j : j + 1].real for j, row in enumerate(rows)], axis=-2)
    scale = jnp.sqrt(reciprocals).astype(a.dtype)
    return adjoint(jnp.triu(jnp.stack(rows, axis=-2), 1) * scale + identity_like(a) / scale)


def _solve_by_rows(a: Array, b: Array, lower: bool) -> Array:
    def substitute(j: int, _: Array, a: Array, b: Array, solved: dict[int, Array]) -> Array:
        row = b[..., j, :]
        for i, earlier in solved.items():
            row -= a[..., j, i : i + 1] * earlier
        return row / a[..., j, j : j + 1]

    solved: dict[int, Array] = {}
    row = b[..., 0, :]
    for j in range(a.shape[-1]) if lower else reversed(range(a.shape[-1])):
        row = solved[j] = unfused(partial(substitute, j), row, a, b, solved)
    return jnp.stack([solved[j] for j in sorted(solved)], axis=-2)


def _slice(a: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, axis=a.ndim + axis)


def _scanned_cholesky(a: Array) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def eliminate(work: Array, j: Array) -> tuple[Array, None]:
        column = _slice(work, j, -1)
        root = jnp.sqrt(_slice(column, j, -2).real).astype(a.dtype)
        column = jnp.where(rows >= j, column / root, 0)
        return jnp.where(rows.mT == j, column, work - column * adjoint(column)), None

    return lax.scan(eliminate, a, jnp.arange(a.shape[-1], dtype=jnp.int32))[0]


def _scanned_solve(a: Array, b: Array, lower: bool) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def substitute(x: Array, j: Array) -> tuple[Array, None]:
        column = _slice(a, j, -1)
        solved = _slice(x, j, -2) / _slice(column, j, -2)
        pending = rows > j if lower else rows < j
        return jnp.where(rows == j, solved, jnp.where(pending, x - column * solved, x)), None

    return lax.scan(substitute, b, jnp.arange(a.shape[-1], dtype=jnp.int32), reverse=not lower)[0]


def solve_by_blocks(a: Array, b: Array, lower: bool) -> Array:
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
