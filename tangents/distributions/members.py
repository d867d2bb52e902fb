"""The members of a batch, whose leaves may be shared, and so smaller than the batch."""

from math import prod
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, leaf_batches
from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import TangentError
from tangents.core.registry import is_registered
from tangents.core.trees import flatten, is_array, is_traced

T = TypeVar("T")


class BatchIndexError(TangentError, IndexError):
    pass


def _map_leaves(function: Any, x: Any) -> Any:
    """`x`, with `function(leaf, its own batch shape or None)` in place of each array."""
    leaves, structure = flatten(with_constraints(x))
    pairs = zip(leaves, leaf_batches([x], [MATRIX]), strict=True)
    return structure.unflatten(
        function(jnp.asarray(leaf), batch) if is_array(leaf) else leaf for leaf, batch in pairs
    )


def broadcast(p: T) -> T:
    """The same batch of Gaussians or matrices, with every leaf at the batch's full size.

    A leaf that all members share is otherwise stored once, and `jax.vmap` and `jax.lax.scan` need
    a leading axis of one length in all of them.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> p = tg.MvNormal(jnp.zeros((5, 2)), tg.Diagonal([1, 2]))
        >>> p.cov.diag.shape, tg.broadcast(p).cov.diag.shape
        ((1, 2), (5, 2))
        >>> jax.vmap(tg.MvNormal.entropy)(tg.broadcast(p)).shape
        (5,)
    """
    if not is_registered(p):
        raise TangentError(
            f"broadcast takes a distribution or a matrix type, not {type(p).__name__}."
        )
    shape = batch_shape(p)
    return _map_leaves(lambda x, own: jnp.broadcast_to(x, shape + x.shape[len(own or ()) :]), p)


def members(p: T, index: Any) -> T:
    """`p[index]`, with NumPy's meaning on the batch axes. What all members share stays shared."""
    shape = batch_shape(p)
    places: Any = np.arange(prod(shape)).reshape(shape)
    parts = index if isinstance(index, tuple) else (index,)
    chosen: Any
    try:
        if is_traced(index):  # it cannot be refused, so a place outside the batch gives NaN
            chosen = jnp.asarray(places).at[index].get(mode="fill", fill_value=places.size)
        else:
            chosen = np.asarray(places[tuple(np.asarray(x) if is_array(x) else x for x in parts)])
    except (IndexError, TypeError) as error:
        raise BatchIndexError(
            f"The index {index!r} does not fit the batch shape {shape} ({error}). Indexing picks "
            "members of the batch. To pick coordinates, use `marginal`."
        ) from None

    def select(leaf: Array, own: tuple[int, ...] | None) -> Array:
        if own is None:
            return leaf
        single = leaf.shape[len(own) :]
        if prod(own) == 1 and places.size > 1:
            return leaf.reshape((1,) * chosen.ndim + single)
        flat = jnp.broadcast_to(leaf, shape + single).reshape(places.size, *single)
        return flat.at[chosen].get(mode="fill")

    return _map_leaves(select, p)
