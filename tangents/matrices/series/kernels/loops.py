"""Portable loops over the steps of a series: in O(log T) rounds, or in turn.

An array that varies in time has time as its first axis. One that does not has an axis of length 1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree


def at(arrays: PyTree, t: Array) -> PyTree:
    """Step t of each array, or its last if it has no more."""
    return jax.tree.map(
        lambda x: (
            x[0]
            if len(x) == 1
            else lax.dynamic_index_in_dim(x, t, 0, False, allow_negative_indices=False)
        ),
        arrays,
    )


def over(arrays: PyTree, count: int) -> PyTree:
    """The first `count` steps of each array, whose last is repeated if it has too few."""

    def fitted(x: Array) -> Array:
        if len(x) == 1:
            return jnp.broadcast_to(x, (count, *x.shape[1:]))
        return x[:count] if len(x) >= count else jnp.concatenate([x, x[-1:]])

    return jax.tree.map(fitted, arrays)


def at_least_one(x: Array) -> Array:
    """A series of one time has no transition, but a loop's step still reads one."""
    return x if len(x) else jnp.zeros_like(x, shape=(1, *x.shape[1:]))


def prepended(first: PyTree, rest: PyTree) -> PyTree:
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), first, rest)


def backwards(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[::-1], arrays)


def combination(weights: Array, rows: Array) -> Array:
    """`weights @ rows`, for a vector, inside a step."""
    return jnp.sum(weights[:, None] * rows, axis=0)


def in_turn(
    step: Callable[[PyTree, Array], tuple[PyTree, PyTree]],
    state: PyTree,
    length: int,
    *,
    needed: Array,
    reverse: bool = False,
) -> tuple[PyTree, PyTree]:
    """`lax.scan` of `step(state, t)`. If it is not `needed`, it takes no step, and gives zeros."""

    def advance(i: Array, so_far: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        t = length - 1 - i if reverse else i
        state, found = step(so_far[0], t)
        return state, jax.tree.map(
            lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, t, 0), so_far[1], found
        )

    shapes = jax.eval_shape(step, state, jnp.int32(0))[1]
    blank = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
    count = jnp.where(needed, length, 0).astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), count, advance, (state, blank))


def in_rounds(combine: Callable[[PyTree, PyTree], PyTree], elements: PyTree) -> PyTree:
    """Every prefix of the elements under an associative `combine(earlier, later)`.

    After round j, each place holds the last 2ʲ elements up to it. Unlike `lax.associative_scan`,
    the rounds have one shape, so the program does not grow with the length.
    """
    length = len(jax.tree.leaves(elements)[0])
    places = jnp.arange(length, dtype=jnp.int32)

    def double(j: Array, later: PyTree) -> PyTree:
        source = places - (1 << j)
        both = jax.vmap(combine)(jax.tree.map(lambda x: x[jnp.maximum(source, 0)], later), later)
        return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(source >= 0, x, y), both, later)

    return lax.fori_loop(jnp.int32(0), jnp.int32((length - 1).bit_length()), double, elements)
