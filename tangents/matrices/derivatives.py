"""Registers the matrix types with the core, with shortcuts that avoid their dense embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.conversions import project_tangent, pushforward, to_natural
from tangents.core.kinds import Natural, Sum
from tangents.core.projection import project
from tangents.core.registry import Shortcuts, lookup, register
from tangents.core.trees import is_float0, pull_back
from tangents.kernels.arrays import adjoint, cast, diagonal, hermitian_part, matmul, times
from tangents.kernels.triangular import factor_tangent, solve_triangular
from tangents.matrices.base import AbstractMatrix
from tangents.matrices.block_diagonal import BlockDiagonal
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.coupling import trace_product
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.inverse import Inverse
from tangents.matrices.linear import AbstractLinearMatrix
from tangents.matrices.low_rank import LowRankPlusDiagonal
from tangents.matrices.operands import as_matrix, as_result
from tangents.matrices.sparse import is_sparse_matrix
from tangents.matrices.thin import Thin
from tangents.matrices.triangular import Triangular


def _project_unformed(x: Any, natural: Any, weight: Any) -> Any:
    """The law itself: the gradient of Σ G ∘ X, which is tr(Gᵀ X)."""
    if isinstance(x, BCOO) and not is_sparse_matrix(x):
        return NotImplemented
    if lookup(x).project and as_matrix(x)._forms_dense("matmul_columns"):
        return NotImplemented  # the type's own dense projection beats autodiff of `to_dense`
    transposed = as_matrix(natural).transpose()

    def pairing(x: Any) -> Array:
        product = trace_product(transposed, as_matrix(x))
        return times(product, jnp.asarray(weight)).real

    return pull_back(pairing, x, 1)


def _linear_fit(x: Any, direction: Any) -> Any:
    """J⁺ = (JᴴJ)⁺ Jᴴ, where JᴴJ is diagonal."""
    conjugate = Natural(as_result(as_matrix(direction)._conj()))
    return project(x, conjugate)._conj()._per_entry()


def _cholesky_fit(x: Cholesky, direction: Any) -> Any:
    factor = jnp.tril(x.factor)
    target = hermitian_part(cast(as_matrix(direction)._dense(), x.dtype))
    step = factor_tangent(
        factor, solve_triangular(factor, adjoint(solve_triangular(factor, target)))
    )
    if jnp.iscomplexobj(factor):  # turning a column's phase moves nothing, so take none of that
        turn = diagonal(matmul(adjoint(factor), step)).imag / jnp.sum(jnp.abs(factor) ** 2, -2)
        step = step - times(factor, 1j * cast(turn, x.dtype)[..., None, :])
    return Cholesky(step)


def _inverse_fit(x: Inverse, direction: Any) -> Any:
    """d(A⁻¹) = −A⁻¹ dA A⁻¹, which can be undone where it maps A's tangents onto themselves."""
    inner = x._inner
    closed = inner._stores_dense or isinstance(inner, AbstractDiagonal)
    if not closed or isinstance(inner, Triangular | Inverse):
        return NotImplemented
    if isinstance(inner, AbstractDiagonal):
        moved = _linear_fit(x.operand, direction)
        return Inverse(jax.tree.map(lambda a, t: -a * a * t, x.operand, moved))
    dense = inner.to_dense()
    target = cast(as_matrix(direction)._dense(), x.dtype)
    return Inverse(project_tangent(x.operand, -matmul(dense, matmul(target, dense))))


def _low_rank_image(x: LowRankPlusDiagonal, t: LowRankPlusDiagonal) -> Any:
    return Sum((Thin(t.factor, x.factor.conj(), t.diag), Thin(x.factor, t.factor.conj())))


def _blockwise(convert: Any) -> Any:
    def hook(x: BlockDiagonal, fields: BlockDiagonal) -> Any:
        return BlockDiagonal(convert(x.blocks, fields.blocks))

    return hook


def _block_fit(x: BlockDiagonal, direction: Any) -> Any:
    if not x._is_square_by_blocks():
        return NotImplemented

    def one(x: BlockDiagonal, direction: AbstractMatrix) -> Any:
        def block(places: Array) -> Array:
            grid = jnp.broadcast_arrays(places[..., :, None], places[..., None, :])
            return direction.entries(*grid)

        return jax.tree.map(block, x._split(jnp.arange(x._size[0])))

    blocks = vectorize(one, MATRIX, MATRIX)(x, as_matrix(direction))
    return BlockDiagonal(project_tangent(x.blocks, blocks))


def _on_pattern(x: BCOO, fields: BCOO) -> Any:
    return jax.tree.unflatten(jax.tree.structure(x), [fields.data, x.indices])


def _sparse_fit(x: BCOO, direction: Any) -> Any:
    if not (x.unique_indices and is_sparse_matrix(x)):
        return NotImplemented
    fitted = project(x, Natural(as_result(as_matrix(direction)._conj())))
    return jax.tree.map(lambda leaf: leaf if is_float0(leaf) else leaf.conj(), fitted)


def _shortcuts(**hooks: Any) -> Shortcuts:
    return Shortcuts(_project_unformed, fields_are_entries=lambda x: x._fields_are_entries, **hooks)


register(
    AbstractMatrix,
    embed=lambda x: x.to_dense(),
    ranks=lambda x: x.leaf_ranks,
    shortcuts=_shortcuts(),
)
register(
    AbstractLinearMatrix,
    shortcuts=_shortcuts(
        project_tangent=_linear_fit,
        to_natural=lambda _, g: g._per_entry()._as_direction(),
        pushforward=lambda _, t: t._as_direction(),
    ),
)
register(Inverse, shortcuts=_shortcuts(project_tangent=_inverse_fit))
register(
    BlockDiagonal,
    shortcuts=_shortcuts(
        project_tangent=_block_fit,
        to_natural=_blockwise(to_natural),
        pushforward=_blockwise(pushforward),
    ),
)
register(
    Cholesky,
    mask=lambda g: Cholesky(jnp.tril(g.factor), lower=True),
    shortcuts=_shortcuts(project_tangent=_cholesky_fit),
)
register(
    LowRankPlusDiagonal,
    mask=lambda g: LowRankPlusDiagonal(g.factor, cast(g.diag.real, g.diag.dtype)),
    shortcuts=_shortcuts(pushforward=_low_rank_image),
)
register(
    BCOO,
    embed=lambda x: x.todense(),
    shortcuts=Shortcuts(
        project=_project_unformed,
        project_tangent=_sparse_fit,
        to_natural=lambda x, g: _on_pattern(x, g) if x.unique_indices else NotImplemented,
        pushforward=_on_pattern,
        # A gradient has `float0` where a matrix has its indices.
        has_pattern=lambda x: x.indices is not None and not is_float0(x.indices),
        fields_are_entries=lambda _: True,
    ),
)
