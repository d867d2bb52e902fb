"""The portable method of a sparse Cholesky factorisation, on the fronts that `fronts.py` lays out.

With P for a front's pivots and B for its boundary, one step of the elimination is

    L_PP L_PPᵀ = F_PP        L_BP = F_BP L_PP⁻ᵀ        update = F_BB − L_BP L_BPᵀ

The inverse Z on the factor's pattern comes from the root down, by Takahashi's recursion. A front's
Z_BB is part of its parent's Z, and with X = L_BP L_PP⁻¹,

    Z_BP = −Z_BB X        Z_PP = L_PP⁻ᵀ L_PP⁻¹ − Xᵀ Z_BP

The matrix is real, and is given by the values of its lower entries. Its diagonal is near 1. All of
this is plain JAX, so it has derivatives of every order.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, varying_like
from tangents.kernels.indexing import MOST_TERMS, add_at, sum_into, take
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import is_clear_of_rounding
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.sparse.kernels.fronts import Analysis, Group, Link

staged = partial(jax.jit, static_argnums=0)  # so that each step is traced once for a pattern


class Panel(NamedTuple):
    """The factor's columns for the pivots of one group of fronts."""

    corner: Array  # L_PP
    inverse: Array  # L_PP⁻¹
    below: Array  # L_BP


def _places(link: Link) -> Array:
    # The barrier stops XLA from working out this large sum while it compiles, and storing it.
    row_starts, columns = lax.optimization_barrier((link.row_starts, link.columns))
    return row_starts[:, :, None] + columns[:, None, :]


def _with_updates(storage: Array, link: Link, updates: Array) -> Array:
    """The storage plus the updates. Those of very many fronts are first summed in copies."""
    corners = link.row_starts[:, :1] + link.columns[:, :1]
    siblings = np.unique(corners[corners < len(storage)], return_counts=True)[1].max(initial=0)
    copies = min(siblings // MOST_TERMS, updates.size // len(storage))
    if copies < 2:
        return add_at(storage, _places(link), updates)
    copy = lax.broadcasted_iota(jnp.int32, updates.shape, 0) % int(copies)
    apart = jnp.zeros_like(updates, shape=(copies, len(storage)))
    return storage + jnp.sum(apart.at[copy, _places(link)].add(updates, mode="drop"), axis=0)


def _mirrored(lower: Array) -> Array:
    return jnp.tril(lower) + jnp.tril(lower, -1).mT


def eliminate(
    analysis: Analysis, values: Array, step: Callable[[Group, Array, Array], tuple[Any, Array]]
) -> list[Any]:
    """Go from the leaves up. `step(group, F_PP, F_BP)` gives a result, and what F_BB loses."""
    updates: list[list[tuple[Link, Array]]] = [[] for _ in analysis.levels]
    results, zero = [], jnp.zeros_like(values, shape=())
    for level, arrived in zip(analysis.levels, updates, strict=True):
        storage = jnp.broadcast_to(zero, level.size)
        storage = add_at(storage, level.places, take(values, level.entries))
        for link, update in arrived:
            storage = _with_updates(storage, link, update)
        for group in level.groups:
            p = group.pivots.shape[1]
            fronts = storage[group.start : group.start + prod(group.shape)].reshape(group.shape)
            result, loss = step(group, _mirrored(fronts[:, :p, :p]), fronts[:, p:, :p])
            results.append(result)
            update = fronts[:, p:, p:] - loss if fronts.shape[-1] > p else -loss
            for link in group.links:
                updates[link.level].append((link, update[link.members]))
        # XLA would set aside every level's storage at the start, and fresh memory costs more than
        # the arithmetic. A zero that waits for this level lets the next one reuse earlier storage.
        zero = 0 * lax.stop_gradient(jnp.sum(loss[:1, :1, :1]))
    return results


@staged
def factorise_fronts(analysis: Analysis, values: Array) -> list[Panel]:
    def step(group: Group, corner: Array, side: Array) -> tuple[Panel, Array]:
        p = corner.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(p, dtype=corner.dtype), corner.shape)
        padded = jnp.where((group.pivots == analysis.n)[:, None], identity, corner)
        factor = cholesky(padded)
        right = jnp.concatenate([identity, side.mT], axis=-1)
        solved = solve_triangular(factor, right)
        inverse, above = solved[..., :p], solved[..., p:]
        return Panel(factor, inverse, above.mT), matmul(above.mT, above)

    return eliminate(analysis, values, step)


def inverse_fronts(analysis: Analysis, panels: list[Panel]) -> tuple[list[Array], list[Array]]:
    """Z on each group's fronts, and the storage of each level, which holds the same."""
    storage: dict[int, Array] = {}
    found: list[Array] = []
    waiting = reversed(panels)
    for index, level in reversed(list(enumerate(analysis.levels))):
        stored: list[Array] = []
        for group in reversed(level.groups):
            _, inverse, below = next(waiting)
            # Fronts with no parent come first in a group. Their boundary is all padding,
            # and what padding reads does not matter, since its rows of L are zero.
            count, b = group.boundary.shape
            roots = group.links[0].members.start if group.links else count
            known = [take(storage[link.level], _places(link)) for link in group.links]
            rest = jnp.concatenate([jnp.zeros_like(below, shape=(roots, b, b)), *known])
            ratios = matmul(below, inverse)
            side = -matmul(rest, ratios)
            corner = matmul(inverse.mT, inverse) - matmul(ratios.mT, side)
            found.insert(0, jnp.block([[corner, side.mT], [side, rest]]))
            stored.insert(0, found[0] if index else jnp.concatenate([corner, side], axis=1))
        storage[index] = jnp.concatenate([z.ravel() for z in stored])
    return found, [storage[index] for index in range(len(storage))]


@partial(jax.jit, static_argnums=(0, 3, 4))
def apply_factor(
    analysis: Analysis, panels: list[Panel], x: Array, inverse: bool, transposed: bool
) -> Array:
    """L x, Lᵀ x, L⁻¹ x or L⁻ᵀ x. Rows and columns of L keep the order of the coordinates."""
    steps = list(zip(analysis.groups, panels, strict=True))
    x = jnp.pad(varying_like(x, panels[0].corner), [(0, 1), (0, 0)])  # a row of zeros, for padding
    # Each order reads every row before it is changed, if multiplying, and after, if solving.
    for group, panel in steps if inverse != transposed else reversed(steps):
        own, corner = take(x, group.pivots, axis=0), panel.inverse if inverse else panel.corner
        if transposed:
            rest = matmul(panel.below.mT, take(x, group.boundary, axis=0))
            new = matmul(corner.mT, own - rest) if inverse else matmul(corner.mT, own) + rest
        else:
            new = matmul(corner, own)
            x = add_at(x, group.boundary, matmul(panel.below, -new if inverse else own))
        # JAX can transpose this only if no index repeats, so padding is sent beyond the end.
        beyond = len(x) + np.arange(group.pivots.size, dtype=np.int32).reshape(group.pivots.shape)
        places = np.where(group.pivots == analysis.n, beyond, group.pivots)
        x = x.at[places].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)
    return x[:-1]


@staged
def checked_factor(analysis: Analysis, values: Array) -> tuple[list[Panel], Array]:
    """The factor, with no derivative, and whether the matrix is definite by more than rounding."""
    panels = factorise_fronts(analysis, lax.stop_gradient(values))

    def solve(x: Array, transposed: bool) -> Array:
        return apply_factor(analysis, panels, x, True, transposed)

    return panels, is_clear_of_rounding(solve, analysis.n, values.dtype)


def logdet_of(panels: list[Panel]) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.concatenate([diagonal(x.corner).ravel() for x in panels])))


@partial(lasting_jvp, static=1)
def moving_factor(analysis: Analysis, values: Array, panels: list[Panel]) -> list[Panel]:
    """The known factor of these values, with derivatives in them."""
    return panels


@moving_factor.defjvp
def _moving_factor_jvp(analysis: Analysis, primals: Any, tangents: Any) -> tuple[Any, Any]:
    change = jax.jvp(partial(factorise_fronts, analysis), primals[:1], tangents[:1])[1]
    return moving_factor(analysis, *primals), change


def _at_entries(analysis: Analysis, storage: list[Array]) -> Array:
    pairs = zip(storage, analysis.levels, strict=True)
    return take(jnp.concatenate([take(x, level.places) for x, level in pairs]), analysis.by_entry)


@staged
def selected_inverse(analysis: Analysis, panels: list[Panel]) -> Array:
    """The inverse, at the places of the values."""
    return _at_entries(analysis, inverse_fronts(analysis, panels)[1])


@staged
def factor_entries(analysis: Analysis, values: Array) -> Array:
    """L, at the places of the values, if the order of elimination is the natural one."""
    panels = iter(factorise_fronts(analysis, values))

    def stored(group: Group) -> Array:
        corner, _, below = next(panels)
        columns = jnp.concatenate([corner, below], axis=1)
        return jnp.pad(columns, [(0, 0), (0, 0), (0, group.shape[2] - corner.shape[2])]).ravel()

    storage = [jnp.concatenate(list(map(stored, level.groups))) for level in analysis.levels]
    return _at_entries(analysis, storage)


def by_coordinate(analysis: Analysis, of_pivots: list[Array]) -> Array:
    """One number for each coordinate, from one for each pivot of each group."""
    places = np.concatenate([group.pivots.ravel() for group in analysis.groups])
    return sum_into(analysis.n, places, jnp.concatenate([x.ravel() for x in of_pivots]))


@staged
def log_pivots(analysis: Analysis, values: Array) -> Array:
    return by_coordinate(
        analysis, [jnp.log(diagonal(x.corner)) for x in factorise_fronts(analysis, values)]
    )
