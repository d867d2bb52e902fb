"""Quadratic forms in a Kronecker product of two dense Hermitian matrices.

Each vector is a grid X, on which a ⊗ b acts as a X bᵀ. The axes of the grids are ordered as rows,
vectors, columns. Either factor then meets all the grids in one product, with nothing transposed.
"""

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import cast, matmul, promote
from tangents.kernels.lasting import lasting_jvp


def quadratic_forms(a: Array, b: Array, x: Array) -> Array:
    """xᴴ (a ⊗ b) x for each column of `x`."""
    a, b, x = promote(a, b, x)
    return _on_grids(a, b, x.reshape(len(a), len(b), x.shape[1]).swapaxes(1, 2))


def _on_left(a: Array, grids: Array) -> Array:
    return matmul(a, grids.reshape(len(a), -1)).reshape(grids.shape)


def _paired(x: Array, y: Array) -> Array:
    return jnp.sum(x.conj() * y, axis=(0, 2))


def _on_right(b: Array, grids: Array) -> Array:
    return matmul(grids.reshape(-1, len(b)), b.T).reshape(grids.shape)


@lasting_jvp
def _on_grids(a: Array, b: Array, grids: Array) -> Array:
    return _paired(_on_left(a, grids), _on_right(b, grids))


@_on_grids.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """X appears twice. Its two terms are conjugates, so one product gives both."""
    (a, b, grids), (da, db, d_grids) = primals, tangents
    left, right = _on_left(a, grids), _on_right(b, grids)
    in_factors = _paired(_on_left(da, grids), right) + _paired(left, _on_right(db, grids))
    in_grids = 2 * _paired(d_grids, _on_right(b, left)).real
    return _paired(left, right), in_factors + cast(in_grids, grids.dtype)
