"""Ways to run a Cholesky factorisation or a triangular solve, and the choice between them."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint
from tangents.kernels.lapack import BATCHES_CAN_HANG

UNROLLED_UP_TO = 10
UNROLLED_FROM_BATCH = 16
# OpenBLAS solves for at most this many entries without waking its threads.
SERIAL_ENTRIES = 1023
SERIAL_UP_TO = 64


class Method(NamedTuple):
    cholesky: Callable[[Array], Array]
    solve: Callable[[Array, Array, bool], Array]


def choose(a: Array, cpu: bool, partitioned: bool) -> Method:
    members, n = prod(a.shape[:-2]), a.shape[-1]
    if not cpu or a.size == 0:
        return Method(_library_cholesky, _library_solve)
    if n <= UNROLLED_UP_TO and members >= UNROLLED_FROM_BATCH:
        # A LAPACK call for each would be mostly overhead. This is vectorised along the batch.
        return Method(_unrolled_cholesky, _unrolled_solve)
    if members == 1 or not BATCHES_CAN_HANG:
        return Method(_library_cholesky, _serial_solve)
    if partitioned:  # a loop over a sharded batch would gather it, so loop over columns instead
        return Method(_scanned_cholesky, _scanned_solve)
    return Method(
        partial(_loop_over_batch, _library_cholesky),
        lambda a, b, lower: _loop_over_batch(partial(_serial_solve, lower=lower), a, b),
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


def _loop_over_batch(function: Callable[..., Any], *arrays: Array) -> Array:
    flat = [x.reshape(prod(x.shape[:-2]), *x.shape[-2:]) for x in arrays]
    return lax.map(lambda one: function(*one), flat).reshape(arrays[-1].shape)


def _batch_last(a: Array) -> Array:
    return jnp.moveaxis(a, (-2, -1), (0, 1))


def _unrolled_cholesky(a: Array) -> Array:
    a = _batch_last(a)
    columns: list[Array] = []
    rows = lax.broadcasted_iota(jnp.int32, (len(a),) + (1,) * (a.ndim - 2), 0)
    for j in range(len(a)):
        column = a[:, j]
        for earlier in columns:
            column = column - earlier * earlier[j : j + 1].conj()
        pivot = jnp.sqrt(column[j : j + 1].real).astype(a.dtype)
        columns.append(jnp.where(rows >= j, column, 0) / pivot)
    return jnp.moveaxis(jnp.stack(columns), (0, 1), (-1, -2))


def _unrolled_solve(a: Array, b: Array, lower: bool) -> Array:
    a, b = _batch_last(a), _batch_last(b)
    solved: dict[int, Array] = {}
    for i in range(len(a)) if lower else reversed(range(len(a))):
        row = b[i]
        for k, earlier in solved.items():
            row = row - a[i, k : k + 1] * earlier
        solved[i] = row / a[i, i : i + 1]
    return jnp.moveaxis(jnp.stack([solved[i] for i in range(len(a))]), (0, 1), (-2, -1))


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
