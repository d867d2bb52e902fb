"""Ways to run a Cholesky factorisation or a triangular solve, and the choice between them."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, identity_like, is_at_most, matmul
from tangents.kernels.xla.cpu import unfused
from tangents.kernels.xla.internals import max_dim
from tangents.kernels.xla.lapack import BATCHES_CAN_HANG, cholesky_work, in_safe_chunks
from tangents.kernels.xla.primitives import Target

# Up to this size, a call to LAPACK costs more than the few operations that it stands for.
WRITTEN_OUT_UP_TO = 2
# A batch of at least this many matrices, of at most this size, is eliminated row by row.
BY_ROWS_UP_TO = 16
BY_ROWS_FROM_BATCH = 12
# Each row is compiled apart. A program makes many plain factorisations and solves, so those are
# unrolled only for a batch in which that saves more than a few tens of microseconds.
SOLVES_UNROLLED_FROM_BATCH = 64
# OpenBLAS solves for at most this many entries without waking its threads.
SERIAL_ENTRIES = 1023
# Up to this size, LAPACK on one thread is the fastest way to treat a single matrix.
LIBRARY_UP_TO = 64
SUBSTITUTED_BLOCK = 32


class Method(NamedTuple):
    cholesky: Callable[[Array], Array]
    solve: Callable[[Array, Array, bool], Array]


def is_large_batch(members: int) -> bool:
    return not is_at_most(members, BY_ROWS_FROM_BATCH - 1)


def goes_by_rows(a: Array) -> bool:
    """Whether a LAPACK call for each member of the batch would be mostly overhead."""
    return a.shape[-1] <= BY_ROWS_UP_TO and is_large_batch(prod(a.shape[:-2]))


def repays_unrolling(a: Array) -> bool:
    return not is_at_most(prod(a.shape[:-2]), SOLVES_UNROLLED_FROM_BATCH - 1)


def choose(target: Target, a: Array, unrolled: bool = True) -> Method:
    members, n = prod(a.shape[:-2]), a.shape[-1]
    if not target.cpu or a.size == 0:
        return Method(_library_cholesky, _library_solve)
    if n <= WRITTEN_OUT_UP_TO:
        return Method(
            partial(_cholesky_by_rows, run=_directly), partial(_solve_by_rows, run=_directly)
        )
    if unrolled and goes_by_rows(a):
        return Method(_cholesky_by_rows, _solve_by_rows)
    if members == 1 or not BATCHES_CAN_HANG:
        return Method(_library_cholesky, _serial_solve)
    if target.partitioned:
        # A loop over the members of a sharded batch would gather them onto one device. These
        # methods loop over the columns of all the members at once.
        return Method(_scanned_cholesky, _scanned_solve)
    return Method(
        lambda a: in_safe_chunks(_library_cholesky, cholesky_work(n), a),
        lambda a, b, lower: in_safe_chunks(
            partial(_serial_solve, lower=lower), n * n * max_dim(n, b.shape[-1]), a, b
        ),
    )


def _library_cholesky(a: Array) -> Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def _library_solve(a: Array, b: Array, lower: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)


def _strips(count: int, length: Callable[[int], int]) -> Iterator[slice]:
    """Cut `count` right-hand sides into strips that OpenBLAS solves on one thread.

    A larger solve wakes its threads, which then spin and take cores from XLA. The right-hand sides
    of a strip that ends at `stop` have `length(stop)` entries.
    """
    start = 0
    for stop in range(1, count + 1):
        if stop == count or (stop + 1 - start) * length(stop + 1) > SERIAL_ENTRIES:
            yield slice(start, stop)
            start = stop


def _serial_solve(a: Array, b: Array, lower: bool) -> Array:
    n, k = b.shape[-2:]
    if n > LIBRARY_UP_TO or not is_at_most(k, LIBRARY_UP_TO) or n * k <= SERIAL_ENTRIES:
        return _library_solve(a, b, lower)
    solved = [_library_solve(a, b[..., strip], lower) for strip in _strips(k, lambda _: n)]
    return jnp.concatenate(solved, axis=-1)


def left_inverse(solve: Callable[[Array, Array, bool], Array], factor: Array) -> Array:
    """The W with W L = I, for a lower triangular L.

    Solving L W = I would round differently. Gradients multiply by W from the left, so it is
    W L − I that must be small, or they lose digits on ill-conditioned matrices.
    """
    return solve(factor.mT, identity_like(factor), False).mT


def serial_inverse(factor: Array) -> Array:
    """`left_inverse` for a small L, in strips of rows that leave out the zeros to their right."""
    identity, n, rows = identity_like(factor), factor.shape[-1], []
    for strip in _strips(n, lambda stop: stop):
        corner = factor[..., : strip.stop, : strip.stop]
        solved = lax.linalg.triangular_solve(corner, identity[..., strip, : strip.stop], lower=True)
        rows.append(jnp.pad(solved, [(0, 0)] * (factor.ndim - 1) + [(0, n - strip.stop)]))
    return jnp.concatenate(rows, axis=-2)


def _directly(function: Callable[..., Array], *args: Any) -> Array:
    return function(*args)


def _cholesky_by_rows(a: Array, run: Callable[..., Array] = unfused) -> Array:
    """Gaussian elimination, one row of every member at a time.

    It finds the rows of U in A = Uᴴ D⁻¹ U, where D is the diagonal of U. Later rows divide by each
    pivot, so its reciprocal is stored in its place. The factor is Uᴴ D^(-1/2).
    """
    columns = lax.broadcast_to_rank(np.arange(a.shape[-1]), a.ndim - 1)

    def eliminate(_: Array, a: Array, above: list[Array]) -> Array:
        j = len(above)
        row = a[..., j, :]
        for i, earlier in enumerate(above):
            row -= earlier[..., j : j + 1].conj() * earlier[..., i : i + 1] * earlier
        return jnp.where(columns == j, (1 / row.real).astype(a.dtype), row)

    rows: list[Array] = []
    for _ in range(a.shape[-1]):
        rows.append(run(eliminate, rows[-1] if rows else a[..., 0, :], a, rows))
    reciprocals = jnp.stack([row[..., j : j + 1].real for j, row in enumerate(rows)], axis=-2)
    scale = jnp.sqrt(reciprocals).astype(a.dtype)
    return adjoint(jnp.triu(jnp.stack(rows, axis=-2), 1) * scale + identity_like(a) / scale)


def _solve_by_rows(a: Array, b: Array, lower: bool, run: Callable[..., Array] = unfused) -> Array:
    def substitute(j: int, _: Array, a: Array, b: Array, solved: dict[int, Array]) -> Array:
        row = b[..., j, :]
        for i, earlier in solved.items():
            row -= a[..., j, i : i + 1] * earlier
        return row / a[..., j, j : j + 1]

    solved: dict[int, Array] = {}
    row = b[..., 0, :]
    for j in range(a.shape[-1]) if lower else reversed(range(a.shape[-1])):
        row = solved[j] = run(partial(substitute, j), row, a, b, solved)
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
