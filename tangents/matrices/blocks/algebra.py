"""Sums, products and traces of matrices with matching blocks."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost, cost_of_parts
from tangents.matrices.blocks.matrix import BlockDiagonal, same_blocks
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.pairs import congruent, product_of, sum_of
from tangents.matrices.dispatch.table import BY_PARTS, Plan, built_in
from tangents.matrices.reading.operands import as_matrix, as_result


def _cut_like(like: BlockDiagonal, A: AbstractMatrix) -> AbstractMatrix:
    """A diagonal matrix, cut into the blocks of another. Any other is left as it is."""

    def cut(like: BlockDiagonal, A: AbstractMatrix) -> Any:
        return jax.tree.map(Diagonal, like.split_by_block(A.diagonal()))

    return BlockDiagonal(vectorize(cut, MATRIX, MATRIX)(like, A)) if A.matrix_traits.diagonal else A


def _block_by_block(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The rule for matching square blocks, or for square blocks and a diagonal matrix."""

    def rule(A: AbstractMatrix, B: AbstractMatrix) -> Any:
        like = A if isinstance(A, BlockDiagonal) else B
        if not (isinstance(like, BlockDiagonal) and like.has_square_blocks):
            return NotImplemented
        if not (pair := same_blocks(_cut_like(like, A), _cut_like(like, B))):
            return NotImplemented
        parts = map(operation, pair[0].matrix_parts, pair[1].matrix_parts)
        return pair[0].with_parts(list(map(as_result, parts)))

    return rule


built_in("add", AbstractMatrix, AbstractMatrix, BY_PARTS)(_block_by_block(sum_of))


built_in("matmul", AbstractMatrix, AbstractMatrix, BY_PARTS)(_block_by_block(product_of))


built_in("congruence", AbstractMatrix, AbstractMatrix, BY_PARTS)(_block_by_block(congruent))


@built_in("trace_product", BlockDiagonal, BlockDiagonal, BY_PARTS)
def _by_blocks(A: BlockDiagonal, B: BlockDiagonal) -> Any:
    if not (pair := same_blocks(A, B)):
        return NotImplemented
    a, b = pair
    plans = list(map(plan_trace, a.matrix_parts, b.matrix_parts))

    def of_block(x: AbstractMatrix, y: Any, *unit: Array) -> Array:
        plan: Any = plan_trace(x, as_matrix(y))
        return plan.run_in_units(*unit) if unit else plan.run()

    def in_units(unit: Array) -> Array:
        return a.sum_over_blocks(of_block, b.blocks, a.split_by_block(unit))

    return Plan(
        "block by block",
        cost_of_parts([plan.cost for plan in plans], Cost.LINEAR),
        lambda: a.sum_over_blocks(of_block, b.blocks),
        in_units if all(plan.run_in_units for plan in plans) else None,
    )
