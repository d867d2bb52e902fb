"""Gathers and scatters by indices that are known while tracing.

JAX's defaults check and wrap each index. For constants, XLA then does that work while it compiles,
which takes seconds at a million entries. These functions leave the checks out.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def take(x: Array, index: Any, axis: int = -1) -> Array:
    """The entries at `index`, along the first axis or the last. One beyond the end is the last."""
    at = x.at[index] if axis == 0 else x.at[..., index]
    return at.get(mode="clip", wrap_negative_indices=False)


def take_or_zero(x: Array, index: Any) -> Array:
    """The entries at `index` along the last axis, with zero for the index just beyond the end."""
    return take(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]), index)


def add_at(x: Array, index: Any, terms: Array) -> Array:
    """`x`, with `terms` added along its first axis. Those beyond the end are dropped."""
    return x.at[index].add(terms, mode="drop", wrap_negative_indices=False)


def sum_into(size: int, index: np.ndarray, terms: Array) -> Array:
    """The `size` sums, along the last axis, of the terms that share an index."""
    zeros = jnp.zeros_like(terms, shape=(*terms.shape[:-1], size))
    return zeros.at[..., index].add(terms, mode="drop", wrap_negative_indices=False)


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
