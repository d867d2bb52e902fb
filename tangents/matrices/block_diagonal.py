"""Block-diagonal matrices, with stacked or ragged blocks of any types."""

from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, leaf_ranks, pad, vectorize
from tangents.core.errors import TangentError
from tangents.core.registry import is_guarded
from tangents.core.trees import Packed, flatten
from tangents.kernels.arrays import promote
from tangents.matrices.base import AbstractMatrix, Balanced
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.operands import as_matrix, as_operand, as_result, require_square


@final
class BlockDiagonal(AbstractComposite):
    """Blocks along a diagonal.

    `blocks` is one array or matrix whose last batch axis counts the blocks, or a list of arrays
    and matrices of any sizes and types. Listed blocks of one class and shape are computed
    together. The root for whitening and sampling is made of the blocks' roots.
    """

    blocks: Any

    def __init__(self, blocks: Any):
        if isinstance(blocks, list | tuple):
            parts = [as_operand(block, f"Block {i}") for i, block in enumerate(blocks)]
            self.blocks = pad(parts, [MATRIX] * len(parts))
        else:
            self.blocks = as_operand(blocks, "BlockDiagonal's blocks")
            if not batch_shape(self.blocks):
                raise TangentError(
                    "BlockDiagonal needs a batch axis that counts the blocks, but got a single "
                    "matrix. Stack the blocks, or pass a list of them."
                )
        if not self._count:
            raise TangentError("BlockDiagonal needs at least one block.")

    @property
    def leaf_ranks(self) -> dict[str, int]:
        return {"blocks": MATRIX + self._is_stacked}

    @property
    def _is_stacked(self) -> bool:
        return not isinstance(self.blocks, list)

    @property
    def _count(self) -> int:
        return batch_shape(self.blocks)[-1] if self._is_stacked else len(self.blocks)

    @property
    def _block_sizes(self) -> np.ndarray:
        """Rows and columns of each block."""
        return np.broadcast_to([part._size for part in self._parts], (self._count, 2))

    def _listed(self) -> "BlockDiagonal":
        if not self._is_stacked:
            return self
        leaves, structure = flatten(self.blocks)

        def member(leaf: Any, rank: int | None, i: int) -> Any:
            if rank is None:
                return leaf
            axis = leaf.ndim - rank - 1
            return jax.lax.index_in_dim(leaf, min(i, leaf.shape[axis] - 1), axis, keepdims=False)

        ranked = list(zip(leaves, leaf_ranks(self.blocks), strict=True))
        return BlockDiagonal(
            [structure.unflatten(member(*x, i) for x in ranked) for i in range(self._count)]
        )

    def _split(self, x: Array, side: int = 1) -> Any:
        """Cut the first axis of `x` as one matrix's rows (side 0) or columns (side 1) are cut."""
        sizes = self._block_sizes[:, side]
        if self._is_stacked:
            return x.reshape(len(sizes), sizes[0], *x.shape[1:])
        return list(jax.lax.split(x, sizes.tolist()))

    def _join(self, pieces: Any) -> Array:
        if self._is_stacked:
            return pieces.reshape(pieces.shape[0] * pieces.shape[1], *pieces.shape[2:])
        return jnp.concatenate(promote(*pieces))

    def _each(self, function: Callable[..., Any], *others: Any) -> Any:
        """`function(block, *others)` for each block of one matrix, stacked or listed as they are.

        Each of `others` is from `_split`, or is the `blocks` of a matrix with the same layout.
        """

        def one(block: Any, *rest: Any) -> Any:
            result = function(as_matrix(block), *rest)
            return as_result(result)

        if self._is_stacked:
            ranks = [x.ndim - 1 if isinstance(x, jax.Array) else MATRIX for x in others]
            return vectorize(one, MATRIX, *ranks)(self.blocks, *others)
        return _map_alike_together(one, list(zip(self.blocks, *others, strict=True)))

    def _total(self, function: Callable[..., Array], *others: Any) -> Array:
        terms = self._each(function, *others)
        return jnp.sum(terms if self._is_stacked else jnp.stack(promote(*terms)))

    def _is_square_by_blocks(self) -> bool:
        return bool(np.all(np.diff(self._block_sizes) == 0))

    def _require_square_blocks(self) -> None:
        for part in self._parts:
            require_square(part, "Each block of this BlockDiagonal")

    def to_dense(self) -> Array:
        blocks = self._each(lambda block: block.to_dense())
        if not self._is_stacked:
            return jax.scipy.linalg.block_diag(*promote(*blocks))
        on_diagonal = jnp.eye(len(blocks), dtype=bool)[:, None, :, None]
        return jnp.where(on_diagonal, blocks[:, :, None], 0).reshape(self._size)

    def matmul_columns(self, x: Array) -> Array:
        return self._join(self._each(lambda block, x: block.matmul_columns(x), self._split(x)))

    def solve_columns(self, x: Array) -> Array:
        self._require_square_blocks()
        return self._join(self._each(lambda block, x: block.solve_columns(x), self._split(x)))

    def logdet(self) -> Array:
        self._require_square_blocks()
        return self._total(lambda block: block.logdet())

    def diagonal(self) -> Array:
        if not self._is_square_by_blocks():
            return super().diagonal()
        return self._join(self._each(lambda block: block.diagonal()))

    def inverse_diagonal(self) -> Array:
        return self._inverted().diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        if not self._has_dense_blocks:
            return super().entries(rows, columns)
        heights, widths = self._block_sizes.T
        tops, lefts, starts = (
            jnp.asarray(np.cumsum(x) - x) for x in (heights, widths, heights * widths)
        )
        block = jnp.searchsorted(tops, rows, side="right") - 1
        i, j, width = rows - tops[block], columns - lefts[block], jnp.asarray(widths)[block]
        inside = (j >= 0) & (j < width)
        flat = self._join(self._each(lambda block: block.to_dense().ravel()))
        return jnp.where(inside, flat[starts[block] + jnp.where(inside, i * width + j, 0)], 0)

    def cholesky(self) -> AbstractMatrix:
        return BlockDiagonal(self._each(lambda block: block.cholesky()))

    def root(self) -> AbstractMatrix:
        return BlockDiagonal(self._each(lambda block: block.root()))

    def _smooth_root(self) -> AbstractMatrix:
        return BlockDiagonal(self._each(lambda block: block._smooth_root()))

    @property
    def _has_dense_blocks(self) -> bool:
        return all(part._forms_dense("matmul_columns") for part in self._parts)

    @property
    def _stored(self) -> list[Any]:
        return [self.blocks] if self._is_stacked else self.blocks

    def _rebuilt(self, parts: list[Any]) -> Any:
        return BlockDiagonal(parts[0] if self._is_stacked else parts)

    @property
    def _size(self) -> tuple[int, int]:
        rows, columns = self._block_sizes.sum(axis=0).tolist()
        return rows, columns

    @property
    def _is_linear(self) -> bool:
        return all(part._is_linear for part in self._parts)

    @property
    def _fields_are_entries(self) -> bool:
        return not any(map(is_guarded, self._stored))

    def _inverted(self) -> AbstractMatrix:
        self._require_square_blocks()
        return self._map_parts(lambda block: block._inverted())

    def _balanced(self) -> Balanced:
        self._require_square_blocks()
        found = self._each(lambda block: block._balanced())
        if self._is_stacked:
            return Balanced.of(BlockDiagonal(as_result(found.matrix)), self._join(found.unit))
        matrix = BlockDiagonal([as_result(block.matrix) for block in found])
        return Balanced.of(matrix, self._join([block.unit for block in found]))

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        if self._is_stacked:
            factor, root = factor[..., None], root[..., None]
        return self._map_parts(lambda block: block._scaled(factor, root))


def same_blocks(a: Any, b: Any) -> tuple[BlockDiagonal, BlockDiagonal] | None:
    """Both in one layout, if the blocks of `a` have the shapes of those of `b`, transposed."""
    if not (isinstance(a, BlockDiagonal) and isinstance(b, BlockDiagonal)):
        return None
    if not np.array_equal(a._block_sizes, b._block_sizes[:, ::-1]):
        return None
    return (a, b) if a._is_stacked == b._is_stacked else (a._listed(), b._listed())


def _map_alike_together(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    """`function(*args)` for each call, with one `vmap` over all whose types and shapes agree."""
    packed = [Packed.of(args) for args in calls]
    groups: dict[Any, list[int]] = {}
    for i, call in enumerate(packed):
        groups.setdefault((call.static, *map(jax.typeof, call.arrays)), []).append(i)
    results: dict[int, Any] = {}
    for members in groups.values():
        if len(members) == 1:
            results[members[0]] = function(*calls[members[0]])
            continue
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *(packed[i] for i in members))
        out = jax.vmap(lambda call: Packed.of(function(*call.unpack())))(stacked)
        pieces = [jnp.unstack(x) for x in out.arrays]
        results |= {i: out.unpack([piece[k] for piece in pieces]) for k, i in enumerate(members)}
    return [results[i] for i in range(len(calls))]
