"""How a dense matrix is cut into a `Grid` for its size and platform, and factorised there."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from tangents.kernels.dense.grid import Grid, Layout, block_cholesky, complete_inverse
from tangents.kernels.dense.inverse_factor import factor_and_inverse
from tangents.kernels.dense.triangular import solve_triangular
from tangents.kernels.dense.triangular_methods import (
    BY_ROWS_UP_TO,
    is_large_batch,
    left_inverse,
)

UNROLLED_UP_TO = 4
WHOLE_UP_TO = 224  # for a single matrix
TILE = 256
MOST_TILES = 4  # on a side, because more take too long to compile


def _even_slices(n: int, count: int) -> Layout:
    return tuple(slice(*ends) for ends in pairwise(n * i // count for i in range(count + 1)))


@custom_vmap
def _in_large_batch(*matrices: Array) -> Array:
    """Whether `vmap` maps the matrices over many members, which only its batching rule can see.

    The answer is a constant, so XLA compiles only the branch that it selects.
    """
    return jnp.array(False)


@_in_large_batch.def_vmap
def _(members: int, _: Any, *matrices: Array) -> tuple[Array, bool]:
    return _in_large_batch(*matrices) | is_large_batch(members), False


def with_layout(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(layout, *arrays)`, in the layout for the size and the platform.

    The arrays are vectors and square matrices of one size.
    """
    n = len(arrays[0])
    if n <= UNROLLED_UP_TO:
        return function(tuple(range(n)), *arrays)
    count = min(max(2, -(-n // TILE)), MOST_TILES)
    whole, tiled = (jax.jit(partial(function, _even_slices(n, k))) for k in (1, count))
    if n <= BY_ROWS_UP_TO:
        return whole(*arrays)

    def on_cpu(*arrays: Array) -> Any:
        if n > WHOLE_UP_TO:
            return tiled(*arrays)
        # Tiles save flops but add steps, and at this size only a batch repays those.
        batched = _in_large_batch(*(lax.stop_gradient(a) for a in arrays if a.ndim == 2))
        return lax.cond(batched, tiled, whole, *arrays)

    return lax.platform_dependent(*arrays, cpu=on_cpu, default=whole)


def _factor_tile(tile: Array) -> tuple[Array, Array]:
    if tile.ndim == 0:
        root = jnp.sqrt(tile)
        return root, 1 / root
    return factor_and_inverse(tile)


def factorise(matrix: Grid) -> tuple[Grid, Grid]:
    """The Cholesky factor and its inverse, from the lower tiles of a symmetric matrix."""
    return block_cholesky(matrix, _factor_tile)


def invert(factor: Grid) -> Grid:
    """The inverse of a lower triangular matrix."""

    def invert_tile(tile: Array) -> Array:
        if tile.ndim == 0:
            return 1 / tile
        return left_inverse(lambda a, b, lower: solve_triangular(a, b, lower=lower), tile)

    places = [(i, i) for i in range(len(factor.layout))]
    return complete_inverse(factor, {at: invert_tile(factor.tiles[at]) for at in places})
