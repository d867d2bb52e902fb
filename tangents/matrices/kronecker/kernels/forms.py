"""Quadratic forms in a Kronecker product of two dense Hermitian matrices.

Each vector is a grid X, on which a ⊗ b acts as a X bᵀ. The axes of the grids are ordered as rows,
vectors, columns. Either factor then meets all the grids in one product, with nothing transposed.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import cast, promote
from tangents.kernels.xla.lasting import lasting_jvp


def quadratic_forms(a: Array, b: Array, x: Array) -> Array:
    """xᴴ (a ⊗ b) x for each column of `x`."""
    a, b, x = promote(a, b, x)
    return _on_grids(a, b, x.reshape(len(a), len(b), x.shape[1]).swapaxes(1, 2))


def _on_left(a: Array, grids: Array) -> Array:
    # The axis of the vectors may be sharded, so it is never merged with another by a reshape.
    return jnp.tensordot(a, grids, (1, 0), precision=lax.Precision.HIGHEST)


def _on_right(b: Array, grids: Array) -> Array:
    return jnp.tensordot(grids, b, (2, 1), precision=lax.Precision.HIGHEST)


def _paired(x: Array, y: Array) -> Array:
    return jnp.sum(x.conj() * y, axis=(0, 2))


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
