"""Gathers and scatters by indices that are known while tracing.

JAX's defaults check and wrap each index. For constants, XLA then does that work while it compiles,
which takes seconds at a million entries. These functions leave the checks out.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

# No scatter adds more terms than this into one place. It adds them in turn, and each addition
# rounds.
MOST_TERMS = 256


def _partial_sums(index: Any, size: int) -> tuple[Any, Any] | None:
    """A partial sum for each term, and the place of each such sum, if a place has too many terms.

    Once the terms are sorted by place, a partial sum ends wherever a place or a block does.
    """
    if not isinstance(index, np.ndarray) or index.size <= MOST_TERMS or size == 0:
        return None
    flat = np.minimum(index.ravel(), size)
    if np.bincount(flat)[:size].max(initial=0) <= MOST_TERMS:
        return None
    order, slots = np.argsort(flat, kind="stable"), np.empty(len(flat), np.int32)
    is_first = np.diff(flat[order], prepend=-1) > 0
    is_first[::MOST_TERMS] = True
    slots[order] = np.cumsum(is_first) - 1
    return slots.reshape(index.shape), flat[order][is_first]


def take(x: Array, index: Any, axis: int = -1) -> Array:
    """The entries at `index`, along the first axis or the last. One beyond the end is the last."""
    if stages := _partial_sums(index, x.shape[axis]):  # the gradient is then summed in two stages
        x, index = take(x, stages[1], axis), stages[0]
    at = x.at[index] if axis == 0 else x.at[..., index]
    return at.get(mode="clip", wrap_negative_indices=False)


def take_or_zero(x: Array, index: Any) -> Array:
    """The entries at `index` along the last axis, with zero for the index just beyond the end."""
    return take(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]), index)


def add_at(x: Array, index: Any, terms: Array, axis: int = 0) -> Array:
    """`x`, with `terms` added along its first or last axis. Those beyond the end are dropped."""
    if stages := _partial_sums(index, x.shape[axis]):
        shape = list(x.shape)
        shape[axis] = len(stages[1])
        index, terms = stages[1], add_at(jnp.zeros_like(terms, shape=shape), stages[0], terms, axis)
        return add_at(x, index, terms, axis)
    at = x.at[index] if axis == 0 else x.at[..., index]
    return at.add(terms, mode="drop", wrap_negative_indices=False)


def sum_into(size: int, index: np.ndarray, terms: Array) -> Array:
    """The `size` sums, along the last axis, of the terms that share an index."""
    return add_at(jnp.zeros_like(terms, shape=(*terms.shape[:-1], size)), index, terms, axis=-1)


def traced_stages(index: Array, size: int) -> list[tuple[Array, int]]:
    """The scatters that add terms at a traced `index` in stages: each one's index and length.

    Their gathers, in reverse, read at `index`, and have a gradient that is summed in stages too.
    """
    stages, most = [], len(index)
    while most > 16 * MOST_TERMS:
        # A place's rank among the sorted terms grows with it, so no two places share a partial sum.
        ranks = (
            jnp.zeros_like(index)
            .at[jnp.argsort(index)]
            .set(jnp.arange(len(index), dtype=index.dtype))
        )
        slots, length = index + ranks // MOST_TERMS, size + len(index) // MOST_TERMS + 1
        stages.append((slots, length))
        index, most = (
            jnp.full(length, size, index.dtype).at[slots].set(index),
            most // MOST_TERMS + 2,
        )
    return [*stages, (index, size)]


def search_rows(starts: np.ndarray, stored: np.ndarray, rows: Array, columns: Array) -> Array:
    """The index of each traced place in a sorted pattern, or its length for one that it lacks.

    Row i has the columns `stored[starts[i] : starts[i + 1]]`, and each is searched by halving.
    """
    longest, absent = int(np.diff(starts).max(initial=0)), len(stored)
    constants: Any = starts, np.append(stored, np.int32(-1))
    bounds, listed = lax.optimization_barrier(constants)
    low, stop, columns = bounds[rows], bounds[rows + 1], columns.astype(jnp.int32)
    for bit in reversed(range(longest.bit_length())):
        further = low + 2**bit
        low = jnp.where((further < stop) & (take(listed, further) <= columns), further, low)
    return jnp.where((low < stop) & (take(listed, low) == columns), low, absent)


def identity_columns(n: int, indices: Array, dtype: Any) -> Array:
    """The columns of the n × n identity at these `indices`."""
    return (jnp.arange(n, dtype=indices.dtype)[:, None] == indices[None]).astype(dtype)
