"""tr(A B) for any two matrices, without forming either.

This one quantity couples the two covariances in a KL divergence, and its gradient projects any
structured cotangent onto any type. There is no table of pairs. The side with the simpler form
asks the other a question that every matrix answers: its diagonal, its bands, some entries, or
its product with a thin factor.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.kernels.arrays import plus, times
from tangents.kernels.chunks import sum_over_columns
from tangents.kernels.units import power_of_two
from tangents.matrices.banded import AbstractBanded
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.block_diagonal import BlockDiagonal, same_blocks
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.inputs import promote
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker import Kronecker
from tangents.matrices.low_rank import LowRankPlusDiagonal
from tangents.matrices.operands import as_matrix
from tangents.matrices.rescaled import Rescaled
from tangents.matrices.sparse import Sparse
from tangents.matrices.thin import Thin


class Cost(IntEnum):
    """Orders of cost, at fixed rank, bandwidth and block size."""

    LINEAR = 0
    FACTORS = 1  # that of a Kronecker product's factors
    CHUNKED = 2
    DENSE = 3


class Plan(NamedTuple):
    method: str
    cost: Cost
    run: Callable[[], Array]


def own_cost(A: AbstractMatrix, *methods: str) -> Cost:
    """The cost of these methods of one matrix."""
    if any(map(A._forms_dense, methods)):
        return Cost.DENSE
    if not isinstance(A, AbstractComposite):
        return Cost.LINEAR
    if isinstance(A, Inverse):
        return own_cost(A._inner, *map(A._swapped, methods))
    return within(A, [own_cost(part, *methods) for part in A._parts])


def within(composite: AbstractMatrix, costs: list[Cost]) -> Cost:
    """The cost of a composite, given its parts': a dense part is small beside the whole."""
    dense = Cost.FACTORS if isinstance(composite, Kronecker) else Cost.LINEAR
    return max(dense if cost is Cost.DENSE else cost for cost in costs)


def answer_cost(A: AbstractMatrix, question: str) -> Cost:
    """The cost of `diagonal`, `lower_bands` or `entries`, which default to a pass over columns."""
    A = opened(A)
    if isinstance(A, Kronecker | BlockDiagonal):
        question = question if question == "diagonal" else "entries"
        if question == "entries" and isinstance(A, BlockDiagonal) and not A._has_dense_blocks:
            return Cost.CHUNKED
        return within(A, [answer_cost(part, question) for part in A._parts])
    if isinstance(A, Inverse):
        answers = {
            "diagonal": ["inverse_diagonal", "inverse_bands"],
            "lower_bands": ["inverse_bands"],
        }
        known = isinstance(A._inner, LowRankPlusDiagonal | Thin)
        known = known or A._inner._overrides(*answers.get(question, []))
    else:
        known = A._overrides(question, "entries")
    if known and not A._stores_dense:
        return Cost.LINEAR
    return max(Cost.CHUNKED, own_cost(A, "matmul_columns"))


def opened(A: AbstractMatrix) -> AbstractMatrix:
    """The same matrix, with an inverse moved inside its operand where that costs nothing."""
    if isinstance(A, Inverse) and isinstance(A._inner, AbstractComposite | AbstractDiagonal):
        return opened(A._inner._inverted())
    return A


def _dot(x: Array, y: Array) -> Array:
    return jnp.sum(times(x, y))


def _by_diagonal(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    return _dot(A.diagonal(), B.diagonal())


def _by_thin_factors(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    if isinstance(A, LowRankPlusDiagonal):
        return plus(jnp.sum(B.quad_columns(A.factor)), _dot(A.diag.real, B.diagonal()))
    if isinstance(A, Inverse):
        diag, removed, added = promote(A.operand)[0]._inverse_terms()
        thin = jnp.sum(B.quad_columns(added)) - jnp.sum(B.quad_columns(removed))
        return plus(thin, _dot(diag, B.diagonal()))
    assert isinstance(A, Thin)
    outer = _dot(A.right, B.matmul_columns(A.left))
    return outer if A.diag is None else plus(outer, _dot(A.diag, B.diagonal()))


def _by_bands(A: AbstractBanded, B: AbstractMatrix) -> Array:
    lower, upper = A._sides()
    width = len(A.bands) - 1
    below = B.lower_bands(width)
    above = below.conj() if B._is_hermitian else B.transpose().lower_bands(width)
    return _dot(upper, below[: len(upper)]) + _dot(lower[1:], above[1 : len(lower)])


def _by_entries(A: Sparse, B: AbstractMatrix) -> Array:
    return _dot(A.data, B.entries(A.columns, A.rows))


def _by_dense_matrices(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    return _dot(A._dense(), B._dense().T)


def _by_chunks(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    def term(identity: Array, _: Array) -> Array:
        return _dot(identity, A.matmul_columns(B.matmul_columns(identity)))

    return sum_over_columns(term, A._size[0], np.result_type(A.dtype, B.dtype))


def _by_blocks(A: BlockDiagonal, B: BlockDiagonal, unit: Array | None) -> Array:
    units = [] if unit is None else [A._split(unit)]
    return A._total(lambda x, y, *unit: plan_trace(x, as_matrix(y), *unit).run(), B.blocks, *units)


def _by_matching_parts(A: AbstractMatrix, B: AbstractMatrix, unit: Array | None) -> Plan | None:
    if pair := same_blocks(A, B):
        a, b = pair
        costs = [plan_trace(x, y).cost for x, y in zip(a._parts, b._parts, strict=True)]
        return Plan("block by block", within(a, costs), partial(_by_blocks, a, b, unit))
    if isinstance(A, Kronecker) and isinstance(B, Kronecker):
        pairs = list(zip(A._parts, B._parts, strict=True))
        if all(x._size == y._size[::-1] for x, y in pairs):
            units: tuple[Any, Any] = None, None
            if unit is not None:  # it is the sum of one exponent for each factor's coordinate
                grid = unit.reshape(A._parts[0]._size[0], -1)
                units = grid[:, 0] - jnp.max(grid[:, 0]), jnp.max(grid, axis=0)
            first, second = (plan_trace(*pair, e) for pair, e in zip(pairs, units, strict=True))
            cost = within(A, [first.cost, second.cost])
            return Plan("factor by factor", cost, lambda: times(first.run(), second.run()))
    return None


def plan_trace(A: AbstractMatrix, B: AbstractMatrix, unit: Array | None = None) -> Plan:
    """How tr(A B) is computed. The choice reads types and sizes, never values.

    Given the difference `unit` of two balanced matrices' units, it is tr(A S B S), where
    S = diag(2 ** unit).
    """
    A, B = opened(A), opened(B)
    both_ways = ((A, B), (B, A))

    def asking(ask: Callable[[Any, Any], Array], x: Any, y: Any) -> Callable[[], Array]:
        return lambda: ask(x, y if unit is None else Rescaled(y, power_of_two(unit, y.dtype)))

    for x, y in both_ways:
        if isinstance(x, AbstractDiagonal):
            return Plan("diagonals", answer_cost(y, "diagonal"), asking(_by_diagonal, x, y))
    # An inverse's thin form is a difference, which cancels, so it is the last to be used.
    thin: list[tuple[AbstractMatrix, AbstractMatrix]] = [
        (x, y) for kind in (Thin, LowRankPlusDiagonal) for x, y in both_ways if isinstance(x, kind)
    ]
    thin += [
        (x, y)
        for x, y in both_ways
        if isinstance(x, Inverse) and isinstance(x._inner, LowRankPlusDiagonal)
    ]
    for x, y in thin:
        cost = max(answer_cost(y, "diagonal"), own_cost(y, "matmul_columns"))
        return Plan("thin factors", cost, asking(_by_thin_factors, x, y))
    if plan := _by_matching_parts(A, B, unit):
        return plan
    for x, y in both_ways:
        if isinstance(x, AbstractBanded):
            return Plan("bands", answer_cost(y, "lower_bands"), asking(_by_bands, x, y))
    for x, y in both_ways:
        if isinstance(x, Sparse):
            return Plan("stored entries", answer_cost(y, "entries"), asking(_by_entries, x, y))
    if A._forms_dense("matmul_columns") or B._forms_dense("matmul_columns"):
        return Plan("dense matrices", Cost.DENSE, asking(_by_dense_matrices, A, B))
    return Plan("column chunks", Cost.CHUNKED, asking(_by_chunks, A, B))


def trace_product(A: AbstractMatrix, B: AbstractMatrix) -> Array:
    """tr(A B), for each member of the batch."""
    return vectorize(lambda A, B: plan_trace(A, B).run(), MATRIX, MATRIX)(A, B)
