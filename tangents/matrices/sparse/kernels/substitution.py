"""A sparse triangular solve, in about as few rounds as its graph allows.

A row can be finished once every row that it reads has been. Its level is the length of the longest
such chain, and all the entries of one level are subtracted in one round.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.indexing import add_at, take


class Schedule(NamedTuple):
    order: np.ndarray  # the entries off the diagonal, by level
    bounds: np.ndarray  # where each round starts and stops among those, `(rounds, 2)`
    width: int  # of the largest round


def schedule(rows: np.ndarray, columns: np.ndarray, n: int, lower: bool) -> Schedule:
    (order,) = np.nonzero(rows != columns)
    order, levels = (
        order[np.argsort(rows[order] if lower else -rows[order], kind="stable")],
        [0] * n,
    )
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


def substitute(
    plan: Schedule, rows: np.ndarray, columns: np.ndarray, values: Array, pivots: Array, b: Array
) -> Array:
    x, spare = b / pivots[:, None], (0, plan.width)
    if not plan.width:
        return x
    rows, columns = rows[plan.order], columns[plan.order]
    ratios = jnp.pad(take(values, plan.order) / take(pivots, rows), spare)
    entries = np.pad(rows, spare), np.pad(columns, spare), ratios

    def step(x: Array, bounds: Array) -> tuple[Array, None]:
        rows, columns, ratios = (
            lax.dynamic_slice_in_dim(y, bounds[0], plan.width) for y in entries
        )
        is_own = jnp.arange(plan.width, dtype=bounds.dtype) < bounds[1] - bounds[0]
        return add_at(
            x, jnp.where(is_own, rows, len(x)), -ratios[:, None] * take(x, columns, 0)
        ), None

    return lax.scan(step, x, jnp.asarray(plan.bounds))[0]
