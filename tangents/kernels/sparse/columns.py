"""A small sparse Cholesky factorisation, entry by entry, in a program of constant size.

The dense blocks of `multifrontal.py` are faster on a large matrix, but take seconds to compile,
which is nearly all of a small model's time. These loops compile as one kernel each. They run one
entry at a time, so an accelerator still takes the blocks, and so do all higher derivatives.

The factor is held by columns, in the order of elimination, with each column's pivot first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.indexing import sum_into, take
from tangents.kernels.singularity import is_clear_of_rounding, probes
from tangents.kernels.sparse import multifrontal
from tangents.kernels.sparse.fronts import Analysis
from tangents.kernels.sparse.ordering import filled_columns
from tangents.kernels.xla.by_platform import by_platform
from tangents.kernels.xla.cpu import as_one_kernel
from tangents.kernels.xla.lasting import lasting_jvp, with_derivatives_of
from tangents.kernels.xla.primitives import Target

# Beyond any of these, a matrix goes to the blocks. The last keeps each sum short.
MOST_PRODUCTS, MOST_ROWS, MOST_TERMS = 4_000_000, 20_000, 4096


class Indices(NamedTuple):
    starts: Any  # of each column among the factor's entries, and the end of the last
    rows: Any  # of each entry
    columns: Any
    row_starts: Any  # of each row in `by_rows`
    by_rows: Any  # the entries, sorted by row and then column, so that a row's pivot is its last


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a static argument
class Layout:
    order: np.ndarray
    indices: Indices
    places: np.ndarray  # of the matrix's values among the factor's entries
    analysis: Callable[[], Analysis]


def layout(
    rows: np.ndarray, columns: np.ndarray, order: np.ndarray, analysis: Callable[[], Analysis]
) -> Layout | None:
    """That of a matrix with these distinct lower entries, or `None` if it is too large."""
    n, position, found, products = len(order), np.argsort(order), [], 0
    if not 0 < n <= MOST_ROWS or len(rows) ** 2 > 2 * MOST_PRODUCTS * n:
        return None
    columns, rows = np.sort([position[rows], position[columns]], axis=0)
    for column in filled_columns(rows, columns, n):
        found.append(column)
        if (products := products + len(column) ** 2 // 2) > MOST_PRODUCTS:
            return None
    filled, lengths = np.concatenate(found), list(map(len, found))
    owners, counts = np.repeat(np.arange(n), lengths), np.bincount(filled)
    if counts.max() > MOST_TERMS:
        return None
    indices = (
        np.cumsum([0, *lengths]),
        filled,
        owners,
        np.cumsum([0, *counts]),
        np.argsort(filled, kind="stable"),
    )
    places = np.searchsorted(owners * n + filled, columns * n + rows)
    return Layout(order, Indices(*(x.astype(np.int32) for x in indices)), places, analysis)


def _get(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def _put(x: Array, i: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, i, 0, allow_negative_indices=False)


def _each(start: Any, stop: Any, step: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, state)


def _factorised(at: Indices, L: Array) -> Array:
    """Each column in turn loses its products with the earlier columns that have its row."""

    def column(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (L, lost), first, stop = state, _get(at.starts, j), _get(at.starts, j + 1)

        def earlier(q: Array, lost: Array) -> Array:
            entry = _get(at.by_rows, q)
            weight, end = _get(L, entry), _get(at.starts, _get(at.columns, entry) + 1)

            def add(p: Array, lost: Array) -> Array:
                return _put(
                    lost, _get(at.rows, p), _get(lost, _get(at.rows, p)) + weight * _get(L, p)
                )

            return _each(entry, end, add, lost)

        lost = _each(
            first, stop, lambda p, lost: _put(lost, _get(at.rows, p), jnp.zeros((), L.dtype)), lost
        )
        lost = _each(_get(at.row_starts, j), _get(at.row_starts, j + 1) - 1, earlier, lost)
        pivot = jnp.sqrt(_get(L, first) - _get(lost, j))
        return _each(
            first,
            stop,
            lambda p, L: _put(L, p, (_get(L, p) - _get(lost, _get(at.rows, p))) / pivot),
            L,
        ), lost

    n = len(at.starts) - 1
    return _each(0, n, column, (L, jnp.zeros(n, L.dtype)))[0]


def _substituted(at: Indices, L: Array, x: Array, passes: int) -> Array:
    """L⁻¹ x, and in a second pass L⁻ᵀ times that, which takes the same entries backwards."""

    def step(count: Array, x: Array) -> Array:
        is_forward = count < len(L)
        p = jnp.where(is_forward, count, 2 * len(L) - 1 - count)
        i, j, entry = _get(at.rows, p), _get(at.columns, p), _get(L, p)
        target, source = jnp.where(is_forward, i, j), jnp.where(is_forward, j, i)
        return _put(
            x,
            target,
            jnp.where(i == j, _get(x, target) / entry, _get(x, target) - entry * _get(x, source)),
        )

    return _each(0, passes * len(L), step, x)


def _inverted(at: Indices, L: Array) -> Array:
    """Takahashi's recursion. With x for a column of L over its pivot, that column of Z is −Z x."""

    def column(count: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (Z, x, total), j = state, n - 1 - count
        first, stop = _get(at.starts, j), _get(at.starts, j + 1)
        pivot, zero = _get(L, first), jnp.zeros((), L.dtype)

        def spread(p: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return _put(state[0], _get(at.rows, p), _get(L, p) / pivot), _put(
                state[1], _get(at.rows, p), zero
            )

        def later(p: Array, total: Array) -> Array:
            """A later column of Z is stored below its diagonal, and stands for its row too."""
            k = _get(at.rows, p)
            top, weight = _get(at.starts, k), _get(x, k)

            def add(q: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                (total, own), i, z = state, _get(at.rows, q), _get(Z, q)
                return _put(total, i, _get(total, i) + z * weight), own + z * _get(x, i)

            total, own = _each(top + 1, _get(at.starts, k + 1), add, (total, _get(Z, top) * weight))
            return _put(total, k, _get(total, k) + own)

        def store(p: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (Z, x, corner), i = state, _get(at.rows, p)
            return (
                _put(Z, p, -_get(total, i)),
                _put(x, i, zero),
                corner + _get(L, p) / pivot * _get(total, i),
            )

        x, total = _each(first + 1, stop, spread, (x, total))
        total = _each(first + 1, stop, later, total)
        Z, x, corner = _each(first + 1, stop, store, (Z, x, 1 / pivot / pivot))
        return _put(Z, first, corner), x, total

    n = len(at.starts) - 1
    return _each(0, n, column, (jnp.zeros_like(L), *[jnp.zeros(n, L.dtype)] * 2))[0]


def _in_turn(target: Target) -> bool:
    return target.cpu and not target.partitioned


def _by_blocks(layout: Layout, values: Array) -> list[multifrontal.Panel]:
    """Elsewhere each method factorises for itself, and XLA merges the copies."""
    return multifrontal.factorise(layout.analysis(), values)


@partial(jax.jit, static_argnums=0)  # so that it is traced once for a pattern
def checked_factor(layout: Layout, values: Array) -> tuple[Array, Array, Array]:
    """The factor, the log-determinant, and whether it is definite by more than rounding."""
    at = layout.indices

    def method(target: Target, values: Array) -> tuple[Array, Array, Array]:
        if not _in_turn(target):
            panels, valid = multifrontal.checked_factor(layout.analysis(), values)
            return jnp.zeros(len(at.rows), values.dtype), multifrontal.logdet_of(panels), valid

        def both(at: Indices, L: Array, b: Array) -> tuple[Array, Array]:
            L = _factorised(at, L)
            return L, _substituted(at, L, b, 1)

        entries = sum_into(len(at.rows), layout.places, values)
        L, images = as_one_kernel(both, at, entries, probes(len(layout.order), values.dtype))
        return L, 2 * jnp.sum(jnp.log(take(L, at.starts[:-1]))), is_clear_of_rounding(images)

    shapes = [((len(at.rows),), values.dtype), ((), values.dtype), ((), bool)]
    return by_platform(method, tuple(jax.ShapeDtypeStruct(*x) for x in shapes), values)


@partial(jax.jit, static_argnums=0)
def substitute(layout: Layout, values: Array, factor: Array, b: Array) -> Array:
    """A⁻¹ b, with no derivative."""

    def method(target: Target, values: Array, factor: Array, b: Array) -> Array:
        if not _in_turn(target):
            return multifrontal.substitute(layout.analysis(), _by_blocks(layout, values), b)
        x = as_one_kernel(
            partial(_substituted, passes=2), layout.indices, factor, take(b, layout.order, 0)
        )
        return take(x, np.argsort(layout.order), 0)

    return by_platform(method, b, values, factor, b) if b.size else b


@partial(jax.jit, static_argnums=0)
def selected_inverse(layout: Layout, values: Array, factor: Array) -> Array:
    """The inverse, at the places of the values."""

    def by_blocks(values: Array) -> Array:
        return multifrontal.selected_inverse(layout.analysis(), _by_blocks(layout, values))

    def method(target: Target, values: Array, factor: Array) -> Array:
        if not _in_turn(target):
            return by_blocks(values)
        return take(as_one_kernel(_inverted, layout.indices, factor), layout.places)

    return with_derivatives_of(by_blocks, by_platform(method, values, values, factor), values)


@partial(lasting_jvp, static=1)
def logdet(layout: Layout, values: Array, factor: Array, known: Array, counts: Array) -> Array:
    """The `known` log-determinant, with derivatives. `counts` is as in `multifrontal.logdet`."""
    return known


@logdet.defjvp
def _(layout: Layout, primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, factor, _, counts = primals
    return logdet(layout, *primals), jnp.sum(
        counts * selected_inverse(layout, values, factor) * tangents[0]
    )
