"""Work on tall arrays a few rows at a time, on a single CPU.

There, each temporary array of many rows is fresh memory, and touching it for the first time costs
more than the arithmetic does. A chunk's temporaries are reused, and stay in the cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.kernels.xla.primitives import Target, define

ENTRIES_PER_CHUNK = 2**16

# It takes the index of a chunk's first row, a mask of the rows that no earlier chunk had, and the
# chunk. It returns results for each row, and sums over the rows in the mask.
RowFunction = Callable[[Any, Array, PyTree], tuple[PyTree, PyTree]]


def _on_one_cpu(target: Target, _: Array) -> Array:
    return jnp.array(target.cpu and not target.partitioned)


_on_one_cpu_p = define("tangents_on_one_cpu", _on_one_cpu)


def _whole(function: RowFunction, arrays: PyTree) -> tuple[PyTree, PyTree]:
    return function(0, jnp.ones(len(jax.tree.leaves(arrays)[0]), bool), arrays)


def _in_chunks(function: RowFunction, count: int, arrays: PyTree) -> tuple[PyTree, PyTree]:
    n = len(jax.tree.leaves(arrays)[0])
    size = -(-n // count)

    def step(so_far: tuple[PyTree, PyTree], first_new: Array) -> tuple[Any, None]:
        # A loop needs chunks of one shape, so the last one overlaps the one before it.
        start = jnp.minimum(first_new, n - size)
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), arrays)
        rows, sums = function(start, start + jnp.arange(size, dtype=jnp.int32) >= first_new, chunk)
        store = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return (jax.tree.map(store, so_far[0], rows), jax.tree.map(jnp.add, so_far[1], sums)), None

    # This call gives the results their shapes. Its values are unused, so XLA never computes them.
    zeros = jax.tree.map(jnp.zeros_like, _whole(function, arrays))
    return lax.scan(step, zeros, jnp.arange(0, n, size, dtype=jnp.int32))[0]


def over_rows(function: RowFunction, arrays: PyTree) -> tuple[PyTree, PyTree]:
    """`function` over arrays that share their first axis: its rows joined, and its sums added."""
    leaves = jax.tree.leaves(arrays)
    count = max(x.size for x in leaves) // ENTRIES_PER_CHUNK
    if count < 2 or any(jax.typeof(x).sharding.spec[0] for x in leaves):
        return _whole(function, arrays)
    # The condition is a constant by the time that XLA sees it, so only one branch is compiled.
    chunked = _on_one_cpu_p.bind(jnp.array(True))
    return lax.cond(
        chunked, partial(_in_chunks, function, count), partial(_whole, function), arrays
    )
