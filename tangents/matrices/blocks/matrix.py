"""Block-diagonal matrices, with stacked or ragged blocks of any types."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, align_batches, batch_shape, leaf_ranks, vectorize
from tangents.core.conversions import project_tangent, pushforward, to_natural
from tangents.core.errors import TangentError
from tangents.core.registry import Shortcuts, is_guarded, register
from tangents.core.trees import Packed, flatten, is_array
from tangents.kernels.arrays import promote
from tangents.kernels.indexing import sum_into
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.abstract.costs import Cost, cost_of_parts
from tangents.matrices.abstract.definite import marginal_of
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.inverse import inverted
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result, require_square
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.matrix import SparseMatrix, sparse_or_full

# A slice of stacked blocks that cuts one of them gives a list, unless it covers more than this
# many.
MOST_LISTED = 128


@final
class BlockDiagonal(AbstractPartwise):
    """Blocks along a diagonal.

    `blocks` is one array or matrix whose last batch axis counts the blocks, or a list of arrays
    and matrices of any sizes and types. Listed blocks of one class and shape are computed
    together. The root for whitening and sampling is made of the blocks' roots.

    Examples:
        >>> import tangents as tg
        >>> tg.diag(tg.BlockDiagonal([[[2, 1], [1, 2]], tg.ScaledIdentity(3, 1)])).tolist()
        [2.0, 2.0, 3.0]
    """

    blocks: Any

    has_direct_solve = True

    def __init__(self, blocks: MatrixLike | Sequence[MatrixLike]):
        if isinstance(blocks, list | tuple):
            parts = [as_operand(block, f"Block {i}") for i, block in enumerate(blocks)]
            self.blocks = align_batches(parts, [MATRIX] * len(parts))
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
        return {"blocks": MATRIX + self.is_stacked}

    @property
    def is_stacked(self) -> bool:
        """Whether `blocks` is one batch, and not a list."""
        return not isinstance(self.blocks, list)

    @property
    def _count(self) -> int:
        return batch_shape(self.blocks)[-1] if self.is_stacked else len(self.blocks)

    @property
    def _block_sizes(self) -> np.ndarray:
        """Rows and columns of each block."""
        return np.broadcast_to([part.matrix_shape for part in self.matrix_parts], (self._count, 2))

    def _listed(self) -> "BlockDiagonal":
        if not self.is_stacked:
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

    def split_by_block(self, x: Array, side: int = 1) -> PyTree:
        """Cut the first axis of `x` as one matrix's rows (side 0) or columns (side 1) are cut."""
        sizes = self._block_sizes[:, side]
        if self.is_stacked:
            return x.reshape(len(sizes), sizes[0], *x.shape[1:])
        return list(jax.lax.split(x, sizes.tolist()))

    def join_blocks(self, pieces: PyTree) -> Array:
        """The inverse of `split_by_block`."""
        if self.is_stacked:
            return pieces.reshape(pieces.shape[0] * pieces.shape[1], *pieces.shape[2:])
        return jnp.concatenate(promote(*pieces))

    def map_blocks(self, function: Callable[..., PyTree], *others: PyTree) -> PyTree:
        """`function(block, *others)` for each block of one matrix, stacked or listed as they are.

        Each of `others` is from `split_by_block`, or is the `blocks` of a matrix that is cut alike.
        """

        def one(block: Any, *rest: Any) -> Any:
            result = function(as_matrix(block), *rest)
            return as_result(result)

        if self.is_stacked:
            ranks = [x.ndim - 1 if isinstance(x, jax.Array) else MATRIX for x in others]
            return vectorize(one, MATRIX, *ranks)(self.blocks, *others)
        return _map_alike_together(one, list(zip(self.blocks, *others, strict=True)))

    def grouped(self) -> tuple["BlockDiagonal", np.ndarray] | None:
        """One matrix with its like blocks stacked side by side, and the order of its coordinates.

        Its work then follows the number of distinct blocks. It is `None` if no two are alike.
        """
        groups = [] if self.is_stacked else _alike(list(map(Packed.of, self.blocks)))
        if len(groups) in (0, self._count) or not self.has_square_blocks:
            return None
        places = np.split(np.arange(self.matrix_shape[0]), np.cumsum(self._block_sizes[:-1, 0]))
        parts = []
        for group in groups:
            blocks = [self.blocks[i] for i in group]
            can_stack = len(group) > 1 and None not in leaf_ranks(blocks[0])
            stack = _stacked(blocks) if can_stack else blocks
            parts.append(BlockDiagonal(stack))
        return BlockDiagonal(parts), np.concatenate([places[i] for group in groups for i in group])

    def sum_over_blocks(self, function: Callable[..., Array], *others: PyTree) -> Array:
        """The sum of the numbers that `map_blocks` gives."""
        terms = self.map_blocks(function, *others)
        return jnp.sum(terms if self.is_stacked else jnp.stack(promote(*terms)))

    @property
    def has_square_blocks(self) -> bool:
        """Whether every block is square."""
        return bool(np.all(np.diff(self._block_sizes) == 0))

    def _require_square_blocks(self) -> None:
        for part in self.matrix_parts:
            require_square(part, "Each block of this BlockDiagonal")

    def to_dense(self) -> Array:
        blocks = self.map_blocks(lambda block: block.to_dense())
        if not self.is_stacked:
            return jax.scipy.linalg.block_diag(*promote(*blocks))
        on_diagonal = jnp.eye(len(blocks), dtype=bool)[:, None, :, None]
        return jnp.where(on_diagonal, blocks[:, :, None], 0).reshape(self.matrix_shape)

    def matmul_columns(self, x: Array) -> Array:
        return self.join_blocks(
            self.map_blocks(lambda block, x: block.matmul_columns(x), self.split_by_block(x))
        )

    def solve_columns(self, x: Array) -> Array:
        self._require_square_blocks()
        return self.join_blocks(
            self.map_blocks(lambda block, x: block.solve_columns(x), self.split_by_block(x))
        )

    def logdet(self) -> Array:
        self._require_square_blocks()
        return self.sum_over_blocks(lambda block: block.logdet())

    def diagonal(self) -> Array:
        if not self.has_square_blocks:
            return super().diagonal()
        return self.join_blocks(self.map_blocks(lambda block: block.diagonal()))

    def inverse_diagonal(self) -> Array:
        return self.inverse_form().diagonal()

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
        flat = self.join_blocks(self.map_blocks(lambda block: block.to_dense().ravel()))
        return jnp.where(inside, flat[starts[block] + jnp.where(inside, i * width + j, 0)], 0)

    def cholesky(self) -> AbstractMatrix:
        return BlockDiagonal(self.map_blocks(lambda block: block.cholesky()))

    def root(self) -> AbstractMatrix:
        return BlockDiagonal(self.map_blocks(lambda block: block.root()))

    def smooth_root(self) -> AbstractMatrix:
        return BlockDiagonal(self.map_blocks(lambda block: block.smooth_root()))

    def sampling_root(self) -> AbstractMatrix:
        return BlockDiagonal(self.map_blocks(lambda block: block.sampling_root()))

    @property
    def _has_dense_blocks(self) -> bool:
        return all(part.cost_of("matmul_columns") is Cost.DENSE for part in self.matrix_parts)

    @property
    def stored_parts(self) -> list[PyTree]:
        return [self.blocks] if self.is_stacked else self.blocks

    def with_parts(self, parts: list[PyTree]) -> "BlockDiagonal":
        return BlockDiagonal(parts[0] if self.is_stacked else parts)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self._block_sizes.sum(axis=0).tolist()
        return rows, columns

    @property
    def matrix_traits(self) -> Traits:
        return replace(
            super().matrix_traits,
            linear=all(part.matrix_traits.linear for part in self.matrix_parts),
            fields_are_entries=not any(map(is_guarded, self.stored_parts)),
        )

    def cost_of(self, method: str) -> Cost:
        if not self.implements(method):
            return super().cost_of(method)
        if method == "entries" or (method == "diagonal" and not self.has_square_blocks):
            return Cost.LINEAR if self._has_dense_blocks else self._cost_of_default("entries")
        return cost_of_parts([part.cost_of(method) for part in self.matrix_parts], Cost.LINEAR)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        """A slice keeps the blocks that it covers, and a part of those at its ends."""
        if not isinstance(indices, range):
            return None
        start, stop, sizes = indices.start, indices.stop, self._block_sizes[:, 0]
        if self.is_stacked and not (start % sizes[0] or stop % sizes[0]):
            whole = self.map_blocks(lambda block: block)  # every leaf now has the block axis
            kept = slice(start // sizes[0], stop // sizes[0])
            return BlockDiagonal(jax.tree.map(lambda x: x[kept] if is_array(x) else x, whole))
        if self.is_stacked and len(indices) > MOST_LISTED * sizes[0]:
            # The whole blocks stay stacked, between what the slice covers of one at each end.
            ends = start + -start % sizes[0], stop - stop % sizes[0]
            runs = [range(*pair) for pair in pairwise(map(int, (start, *ends, stop)))]
            parts: Any = [self.marginal_form(run) for run in runs if run]
            return BlockDiagonal([part if part.is_stacked else part.blocks[0] for part in parts])
        if self.is_stacked and (start >= sizes[0] or stop <= sizes[0] * (len(sizes) - 1)):
            # Only the blocks that the slice touches are listed.
            ends = start - start % sizes[0], stop + -stop % sizes[0]
            touched: Any = self.marginal_form(range(*ends))
            return touched.marginal_form(range(start - ends[0], stop - ends[0]))
        firsts = (np.cumsum(sizes) - sizes).tolist()
        runs = [
            range(max(start - first, 0), min(stop - first, size))
            for first, size in zip(firsts, sizes.tolist(), strict=True)
        ]
        pairs = zip(self._listed().matrix_parts, runs, strict=True)
        return BlockDiagonal([as_result(marginal_of(block, run)) for block, run in pairs if run])

    @whole_batch()
    def inverse_form(self) -> AbstractMatrix:
        self._require_square_blocks()
        return self.map_parts(inverted)

    def log_volume(self, inverted: bool) -> Array | None:
        volumes: Any = [part.log_volume(inverted) for part in self.matrix_parts]
        if any(volume is None for volume in volumes):
            return None
        return jnp.sum(jnp.stack(promote(*map(jnp.sum, volumes))))

    def sparse_form(self) -> AbstractMatrix:
        blocks = self.map_blocks(sparse_or_full)
        if self.is_stacked:
            own, values = (blocks.pattern,) * self._count, blocks.values
        else:
            own, values = tuple(x.pattern for x in blocks), [x.values for x in blocks]
        pattern, index = patterns.along_diagonal(own)
        return SparseMatrix(sum_into(len(pattern), index, self.join_blocks(values)), pattern)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        self._require_square_blocks()
        found = self.map_blocks(lambda block: block.balanced_form())
        if self.is_stacked:
            return Balanced.of(BlockDiagonal(as_result(found.matrix)), self.join_blocks(found.unit))
        matrix = BlockDiagonal([as_result(block.matrix) for block in found])
        return Balanced.of(matrix, self.join_blocks([block.unit for block in found]))

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        if self.is_stacked:
            factor, root = factor[..., None], root[..., None]
        return self.map_parts(lambda block: block.positive_multiple(factor, root))


def as_listed(A: BlockDiagonal) -> BlockDiagonal:
    return A._listed()


def listed_blocks(A: AbstractMatrix) -> list[AbstractMatrix]:
    """The matrices that stand one after another on its diagonal, at any depth of listed blocks.

    Any other matrix, stacked blocks included, is its own only one.
    """
    if not isinstance(A, BlockDiagonal) or A.is_stacked:
        return [A]
    return [inner for part in A.matrix_parts for inner in listed_blocks(part)]


def same_blocks(a: Any, b: Any) -> tuple[BlockDiagonal, BlockDiagonal] | None:
    """Both in one layout, if the blocks of `a` have the shapes of those of `b`, transposed."""
    if not (isinstance(a, BlockDiagonal) and isinstance(b, BlockDiagonal)):
        return None
    if not np.array_equal(a._block_sizes, b._block_sizes[:, ::-1]):
        return None
    return (a, b) if a.is_stacked == b.is_stacked else (a._listed(), b._listed())


def _alike(values: list[Packed]) -> list[list[int]]:
    """The indices of the values, in groups whose types and shapes agree."""
    groups: dict[Any, list[int]] = {}
    for i, value in enumerate(values):
        groups.setdefault((value.static, *map(jax.typeof, value.arrays)), []).append(i)
    return list(groups.values())


def _stacked(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _map_alike_together(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    """`function(*args)` for each call, with one `vmap` over all whose types and shapes agree."""
    packed = [Packed.of(args) for args in calls]
    results: dict[int, Any] = {}
    for members in _alike(packed):
        if len(members) == 1:
            results[members[0]] = function(*calls[members[0]])
            continue
        stacked = _stacked([packed[i] for i in members])
        out = jax.vmap(lambda call: Packed.of(function(*call.unpack())))(stacked)
        pieces = [jnp.unstack(x) for x in out.arrays]
        results |= {i: out.unpack([piece[k] for piece in pieces]) for k, i in enumerate(members)}
    return [results[i] for i in range(len(calls))]


def _fit(x: BlockDiagonal, direction: Any) -> Any:
    if not x.has_square_blocks:
        return NotImplemented

    def blocks_of(x: BlockDiagonal, direction: AbstractMatrix) -> Any:
        def block(places: Array) -> Array:
            grid = jnp.broadcast_arrays(places[..., :, None], places[..., None, :])
            return direction.entries(*grid)

        return jax.tree.map(block, x.split_by_block(jnp.arange(x.matrix_shape[0])))

    blocks = vectorize(blocks_of, MATRIX, MATRIX)(x, as_matrix(direction))
    return BlockDiagonal(project_tangent(x.blocks, blocks))


register(
    BlockDiagonal,
    shortcuts=Shortcuts(
        project_tangent=_fit,
        to_natural=lambda x, g: BlockDiagonal(to_natural(x.blocks, g.blocks)),
        pushforward=lambda x, t: BlockDiagonal(pushforward(x.blocks, t.blocks)),
    ),
)
