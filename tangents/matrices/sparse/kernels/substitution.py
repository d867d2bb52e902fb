"""A solve with a sparse matrix that is triangular in some order of its coordinates.

The compiled method takes the rows in that order. The portable one takes about as few rounds as the
graph allows. A row can be finished once every row that it reads has been. Its level is the length
of the longest such chain, and all the entries of one level are subtracted in one round.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array
from scipy.sparse.csgraph import connected_components

from tangents.kernels.indexing import add_at, take
from tangents.kernels.xla.kernel import Kernel


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a static argument
class Triangle:
    rows: np.ndarray
    columns: np.ndarray
    ranks: np.ndarray  # of the coordinates, in an order that makes the matrix lower triangular

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, n: int) -> "Triangle | None":
        """It is `None` if the entries off the diagonal form a cycle."""
        for ranks in (np.arange(n), np.arange(n)[::-1]):
            if np.all(ranks[rows] >= ranks[columns]):
                return cls(rows, columns, ranks)
        graph = scipy.sparse.csr_array((np.ones(len(rows), np.int8), (rows, columns)), (n, n))
        # A component is numbered once all that it leads to have been, which is the order we need.
        count, ranks = connected_components(graph, connection="strong")
        if count < n:
            return None
        assert np.all(ranks[rows] >= ranks[columns])
        return cls(rows, columns, ranks)

    @cached_property
    def tables(self) -> list[np.ndarray]:
        """The row, column and place of each entry, row by row, and with each row's pivot last."""
        (places,), own = np.nonzero(self.rows != self.columns), np.arange(len(self.ranks))
        entries = np.hstack(
            [[self.rows[places], self.columns[places], places], [own, own, 0 * own]]
        )
        return [entries[:, np.argsort(self.ranks[entries[0]], kind="stable")].astype(np.int32)]


class Schedule(NamedTuple):
    order: np.ndarray  # the entries off the diagonal, by level
    bounds: np.ndarray  # where each round starts and stops among those, `(rounds, 2)`
    width: int  # of the largest round


def schedule(rows: np.ndarray, columns: np.ndarray, ranks: np.ndarray) -> Schedule:
    (order,) = np.nonzero(rows != columns)
    order, levels = order[np.argsort(ranks[rows[order]], kind="stable")], [0] * len(ranks)
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        levels[row] = max(levels[row], levels[column] + 1)
    of_entries = np.array(levels, int)[rows[order]]
    counts = np.bincount(of_entries, minlength=1)[1:]
    # Every round costs as much as the largest. Cutting the levels that are over 8 times the mean
    # size keeps the work in proportion to the entries, and adds at most an eighth to the rounds.
    width = int(min(counts.max(initial=0), 8 * -(-len(order) // max(len(counts), 1))))
    ends = np.cumsum(counts).tolist()
    bounds = [
        (start, min(start + width, end))
        for first, end in zip([0, *ends], ends, strict=False)
        for start in range(first, end, width)
    ]
    return Schedule(order[np.argsort(of_entries, kind="stable")], np.array(bounds, np.int32), width)


def _in_rounds(
    values: Array, pivots: Array, b: Array, *, plan: Triangle, transposed: bool
) -> list[Array]:
    rows, columns = (plan.columns, plan.rows) if transposed else (plan.rows, plan.columns)
    order, bounds, width = schedule(rows, columns, -plan.ranks if transposed else plan.ranks)
    rows, columns, spare = rows[order], columns[order], (0, width)
    ratios = jnp.pad(take(values, order) / take(pivots, rows), spare)
    entries = np.pad(rows, spare), np.pad(columns, spare), ratios

    def step(x: Array, bounds: Array) -> tuple[Array, None]:
        rows, columns, ratios = (lax.dynamic_slice_in_dim(y, bounds[0], width) for y in entries)
        is_own = jnp.arange(width, dtype=bounds.dtype) < bounds[1] - bounds[0]
        terms = -ratios[:, None] * take(x, columns, 0)
        return add_at(x, jnp.where(is_own, rows, len(x)), terms), None

    return [lax.scan(step, b / pivots[:, None], jnp.asarray(bounds))[0]]


_substitute = Kernel("sparse_substitute", "v,m,nk->nk", _in_rounds, columns="k")


def substitute(plan: Triangle, values: Array, pivots: Array, b: Array, transposed: bool) -> Array:
    if np.all(plan.rows == plan.columns):
        return b / pivots[:, None]
    return _substitute(values, pivots, b, plan=plan, transposed=transposed)[0]
