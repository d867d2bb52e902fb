"""Cholesky factorisation and substitution, a column at a time, in elementwise operations.

These never call LAPACK and never move data along a batch axis, so XLA can partition them.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint


def _slice(a: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, axis=a.ndim + axis)


def cholesky(a: Array) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def eliminate(work: Array, j: Array) -> tuple[Array, None]:
        column = _slice(work, j, -1)
        root = jnp.sqrt(_slice(column, j, -2).real).astype(a.dtype)
        column = jnp.where(rows >= j, column / root, 0)
        return jnp.where(rows.mT == j, column, work - column * adjoint(column)), None

    return lax.scan(eliminate, a, jnp.arange(a.shape[-1], dtype=jnp.int32))[0]


def solve_triangular(a: Array, b: Array, lower: bool) -> Array:
    rows = lax.broadcasted_iota(jnp.int32, (1,) * (a.ndim - 2) + (a.shape[-1], 1), a.ndim - 2)

    def substitute(x: Array, j: Array) -> tuple[Array, None]:
        column = _slice(a, j, -1)
        solved = _slice(x, j, -2) / _slice(column, j, -2)
        pending = rows > j if lower else rows < j
        return jnp.where(rows == j, solved, jnp.where(pending, x - column * solved, x)), None

    return lax.scan(substitute, b, jnp.arange(a.shape[-1], dtype=jnp.int32), reverse=not lower)[0]
