"""A block-tridiagonal matrix: the precision of the states of any state-space model."""

from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import align_batches
from tangents.core.errors import TangentError
from tangents.core.registry import register
from tangents.kernels import packing
from tangents.kernels.arrays import adjoint, hermitian_part, matmul, plus, times
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import AbstractLinearMatrix, is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.kernels import band_factor, banded
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dispatch.table import BY_CLASS, register_pair
from tangents.matrices.reading.inputs import (
    ArrayInput,
    as_field,
    common_dtype,
    in_common_dtype,
    with_precision,
)
from tangents.matrices.sparse.matrix import AbstractSparse

_BY_BANDS = ("solve_columns", "logdet", "inverse_bands", "cholesky")


@final
class BlockTridiagonal(AbstractLinearMatrix):
    """The Hermitian parts of `blocks` on the diagonal, `below` under them, and its mirror above.

    It is solved as a band of width 2d − 1, and `cholesky` gives a `TriangularBanded`. It need not
    be definite unless it serves as a covariance or a precision. A complex one is solved densely.

    Args:
        blocks: Shape `(..., T, d, d)`.
        below: Shape `(..., T − 1, d, d)`. `below[t]` is the block at (t + 1, t).

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.BlockTridiagonal([[[2]], [[3]]], [[[-1]]])).tolist()
        [[2.0, -1.0], [-1.0, 3.0]]
    """

    blocks: Array
    below: Array

    leaf_ranks = {"blocks": 3, "below": 3}
    method_costs = {"*": Cost.LINEAR}
    has_direct_solve = True

    def __init__(self, blocks: ArrayInput, below: ArrayInput):
        blocks = as_field(blocks, "BlockTridiagonal's blocks", "T, d, d", square=True)
        below = as_field(below, "BlockTridiagonal's below", "T − 1, d, d", square=True)
        count, d, _ = blocks.shape[-3:]
        if below.shape[-3:] != (count - 1, d, d) or not d:
            raise TangentError(
                "BlockTridiagonal needs blocks (..., T, d, d) and below (..., T − 1, d, d), but "
                f"got {blocks.shape} and {below.shape}. For a constant block, use "
                "`jnp.broadcast_to`."
            )
        fields = with_precision([blocks, below], common_dtype([blocks, below]))
        self.blocks, self.below = align_batches(fields, [3, 3])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return (self.blocks.shape[-3] * self.blocks.shape[-1],) * 2

    @property
    def matrix_traits(self) -> Traits:
        width = min(2 * self.blocks.shape[-1], self.matrix_shape[0]) - 1
        real = is_real(self)
        return Traits(
            linear=True,
            hermitian=True,
            symmetric=real,
            taken_as_definite=real,
            half_bandwidth=width,
        )

    def cost_of(self, method: str) -> Cost:
        return Cost.DENSE if method in _BY_BANDS and not is_real(self) else super().cost_of(method)

    def _bands(self) -> Array:
        return _bands_of(hermitian_part(self.blocks), self.below)

    def _solver(self) -> Any:
        return SymmetricBanded(self._bands()) if is_real(self) else super()

    def to_dense(self) -> Array:
        return self.entries(*jnp.indices(self.matrix_shape))

    def matmul_columns(self, x: Array) -> Array:
        if is_real(self):
            return banded.symmetric_product(self._bands(), x)
        return banded.multiply(self._bands(), self._bands().conj(), x)

    def diagonal(self) -> Array:
        return jnp.diagonal(hermitian_part(self.blocks), axis1=1, axis2=2).ravel()

    def entries(self, rows: Array, columns: Array) -> Array:
        return banded.entries(self._bands(), self._bands().conj(), rows, columns)

    def lower_bands(self, width: int) -> Array:
        return banded.widened(self._bands(), width)[: width + 1]

    def solve_columns(self, x: Array) -> Array:
        return self._solver().solve_columns(x)

    def logdet(self) -> Array:
        return self._solver().logdet()

    def inverse_bands(self, width: int) -> Array:
        return self._solver().inverse_bands(width)

    def cholesky(self) -> AbstractMatrix:
        return self.covariance_form().cholesky()

    def semidefiniteness(self) -> Array:
        return self._solver().semidefiniteness()

    def covariance_form(self) -> AbstractMatrix:
        return self._solver().covariance_form() if is_real(self) else PDMat(self.checked_dense())

    @whole_batch()
    def balanced_form(self) -> Balanced:
        return self._solver().balanced_form()

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        """A slice of whole blocks keeps this class. Any other slice is a band."""
        d = self.blocks.shape[-1]
        if not isinstance(indices, range) or indices.start % d or indices.stop % d:
            return self._solver().marginal_form(indices)
        first, stop = indices.start // d, indices.stop // d
        return BlockTridiagonal(self.blocks[first:stop], self.below[first : stop - 1])

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return jax.tree.map(lambda x: times(factor[..., None, None, None], x), self)

    def per_entry(self) -> "BlockTridiagonal":
        return BlockTridiagonal(self.blocks, self.below / 2)

    def factor_packing(self) -> packing.Packing:
        """The entries of the factor's bands that lie within its blocks, and its pivots."""
        (n, _), d = self.matrix_shape, self.blocks.shape[-1]
        return packing.Packing(
            (min(2 * d, n), n), lambda k, j: (k + j < n) & (k + j % d < 2 * d), lambda k, _: k == 0
        )

    def to_free(self) -> Array:
        """The blocks of the Cholesky factor, with logarithms on its diagonal."""
        return self.factor_packing().pack(band_factor.cholesky(self._bands()))

    def from_free(self, free: Array) -> "BlockTridiagonal":
        product = SymmetricBanded(banded.gram(self.factor_packing().unpack(free)))
        return blocks_of(product, self.blocks.shape[-1])

    def free_log_jacobian(self, free: Array) -> Array:
        return self.factor_packing().log_jacobian_of_square(free)


def _bands_of(blocks: Array, below: Array) -> Array:
    count, d, _ = blocks.shape
    panels = jnp.concatenate(
        in_common_dtype(blocks, jnp.pad(below, [(0, 1), (0, 0), (0, 0)])), axis=1
    )
    bands = jax.vmap(lambda panel: banded.unskewed(jnp.pad(panel.T, [(0, 0), (0, d)]), 2 * d))(
        panels
    )
    return bands.reshape(count * d, 2 * d).T[: count * d]


def stored_triangles(A: BlockTridiagonal) -> list[Array]:
    """The two sets of bands whose mean is a real `A`."""
    return [_bands_of(blocks, A.below) for blocks in (A.blocks, A.blocks.mT)]


def blocks_of(A: AbstractMatrix, d: int) -> BlockTridiagonal:
    """A Hermitian band that fits within blocks of size d."""
    pieces = A.lower_bands(2 * d - 1).T.reshape(-1, d, 2 * d)
    panels = jax.vmap(banded.skewed)(pieces).mT
    lower = panels[:, :d]
    return BlockTridiagonal(lower + adjoint(jnp.tril(lower, -1)), panels[:-1, d : 2 * d])


def as_stack(A: AbstractMatrix, count: int) -> Array | None:
    """The blocks of a matrix that is `count` equal blocks on a diagonal, as one array."""
    if A.matrix_traits.diagonal and not A.matrix_shape[0] % count:
        return jax.vmap(jnp.diag)(A.diagonal().reshape(count, -1))
    if not isinstance(A, BlockDiagonal):
        return None
    shapes = {part.matrix_shape for part in A.matrix_parts}
    if len(shapes) > 1 or shapes.pop()[1] * count != A.matrix_shape[1]:
        return None
    blocks = A.map_blocks(lambda block: block.checked_dense())
    return blocks if A.is_stacked else jnp.stack(in_common_dtype(*blocks))


@register_pair("add", BlockTridiagonal, AbstractMatrix, priority=BY_CLASS + 1)
def _add(A: BlockTridiagonal, B: AbstractMatrix) -> Any:
    (count, d, _), traits = A.blocks.shape, B.matrix_traits
    if not traits.hermitian or isinstance(B, AbstractSparse):
        return NotImplemented
    if (stack := as_stack(B, count)) is not None:
        return BlockTridiagonal(plus(A.blocks, stack), A.below)
    if not (isinstance(B, BlockTridiagonal) and B.blocks.shape == A.blocks.shape):
        if traits.half_bandwidth is None:
            return NotImplemented
        if traits.half_bandwidth > d:
            return _as_band_sum(A, B)
        B = blocks_of(B, d)
    return jax.tree.map(plus, A, B)


def _as_band_sum(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    width: Any = max(X.matrix_traits.half_bandwidth or 0 for X in (A, B))
    both_real = is_real(A) and is_real(B)
    return (
        SymmetricBanded(plus(A.lower_bands(width), B.lower_bands(width)))
        if both_real
        else NotImplemented
    )


@register_pair("congruence", BlockTridiagonal, AbstractMatrix, priority=BY_CLASS)
def _map_each_block(A: BlockTridiagonal, B: AbstractMatrix) -> Any:
    maps = as_stack(B, len(A.blocks))
    if maps is None or maps.shape[1] > maps.shape[2]:  # tall blocks would make it singular
        return NotImplemented
    blocks = matmul(maps, matmul(hermitian_part(A.blocks), adjoint(maps)))
    return BlockTridiagonal(blocks, matmul(maps[1:], matmul(A.below, adjoint(maps[:-1]))))


register(BlockTridiagonal, mask=lambda g: BlockTridiagonal(hermitian_part(g.blocks), g.below))
