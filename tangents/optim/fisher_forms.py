"""F⁺ g in closed form, for one covariance. A change dΣ has the squared length ½ ‖L⁻¹ dΣ L⁻ᵀ‖²."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.trees import is_inexact, pull_back, split
from tangents.kernels.arrays import epsilon, matmul, symmetric_part
from tangents.kernels.indexing import take
from tangents.kernels.linalg.triangular import cholesky, lower_half, solve_cholesky
from tangents.kernels.units import unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.banded.block_tridiagonal import BlockTridiagonal, blocks_of
from tangents.matrices.banded.kernels import band_factor, banded
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.diagonal.matrix import AbstractDiagonal
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.low_rank.kernels import low_rank_fisher
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.matrices.sparse.cholesky import SparseCholesky, pivot_places
from tangents.matrices.sparse.symmetric import SparseSymmetric
from tangents.optim.information import closed_form, solve_for_covariance
from tangents.optim.shortening import map_floats


@closed_form.register
def _(cov: AbstractDiagonal, gradient: Any) -> Any:
    return jax.tree.map(lambda x, G: 2 * x * G * x, cov, gradient.per_entry())


@closed_form.register(jax.Array)
@closed_form.register(AbstractDenseMatrix)
def _(cov: Any, gradient: Any) -> Any:
    a = symmetric_part(as_matrix(cov).to_dense())
    return jax.tree.map(lambda G: 2 * symmetric_part(matmul(a, matmul(G, a))), gradient)


@closed_form.register
def _(cov: Cholesky, gradient: Any) -> Any:
    L = jnp.tril(cov.factor)
    return jax.tree.map(lambda G: matmul(L, lower_half(matmul(L.T, G))), gradient)


@closed_form.register
def _(cov: Inverse, gradient: Any) -> Any:
    """A change has the same length in the precision as in the covariance."""
    return Inverse(solve_for_covariance(cov.operand, gradient.operand))


@closed_form.register
def _(cov: BlockDiagonal, gradient: Any) -> Any:
    if cov.is_stacked:
        return BlockDiagonal(solve_for_covariance(cov.blocks, gradient.blocks))
    return BlockDiagonal(
        cov.map_blocks(lambda A, g: solve_for_covariance(as_result(A), g), gradient.blocks)
    )


def _dot(x: Any, y: Any) -> Array:
    return jnp.sum(jnp.stack(list(map(jnp.vdot, *(split(z, is_inexact)[0] for z in (x, y))))))


@closed_form.register
def _(cov: Kronecker, gradient: Any) -> Any:
    """F is n_b F_a beside n_a F_b, joined by ½ l_a l_bᵀ, where l is the gradient of a log det.

    If both factors can be rescaled, scale can move between them along (F_a⁺ l_a, −F_b⁺ l_b).
    """
    parts, (n_a, n_b) = cov.stored_parts, (A.matrix_shape[0] for A in cov.matrix_parts)
    if not all(split(A, is_inexact)[0] for A in parts):
        return NotImplemented
    logs = [pull_back(lambda A: factorise(A).matrix.logdet(), A, 1) for A in parts]
    logs = [
        jax.tree.map(lambda x, y: x if y is None else y, A, log)
        for A, log in zip(parts, logs, strict=True)
    ]

    e_a, e_b = map(solve_for_covariance, parts, logs)
    null = [e_a, map_floats(jnp.negative, e_b)]
    # This is how far each factor's log det falls for each unit by which the other's rises.
    by_a, by_b = _dot(logs[0], e_a) / (2 * n_b), _dot(logs[1], e_b) / (2 * n_a)
    is_redundant = 1 - by_a * by_b < epsilon(by_a) ** 0.5

    def in_range(x: list[Any]) -> list[Any]:
        along = jnp.where(is_redundant, _dot(null, x), 0) / jnp.where(
            is_redundant, _dot(null, null), 1
        )
        return map_floats(lambda y, z: y - along * z, x, null)

    x_a, x_b = map(solve_for_covariance, parts, in_range(gradient.stored_parts))
    own_a, own_b = _dot(logs[0], x_a) / n_b, _dot(logs[1], x_b) / n_a
    if_unique = (own_b - by_b * own_a) / jnp.where(is_redundant, 1, 1 - by_a * by_b)
    rise_b = jnp.where(is_redundant, own_b / 2, if_unique)
    rise_a = own_a - by_a * rise_b
    x_a = map_floats(lambda x, e: (x - e * rise_b / 2) / n_b, x_a, e_a)
    x_b = map_floats(lambda x, e: (x - e * rise_a / 2) / n_a, x_b, e_b)
    return Kronecker(*in_range([x_a, x_b]))


def solve_for_low_rank(cov: LowRankPlusDiagonal, gradient: Any, rate: Array | None = None) -> Any:
    n, k = cov.factor.shape
    if not k or (n - k) * (n - k + 1) < 2 * n or k > n:  # it has more fields than can all matter
        return NotImplemented
    balanced: Any = cov.balanced_form()
    A, scale = balanced.matrix, power_of_two(balanced.unit, cov.dtype)
    in_factor = scale[:, None] * low_rank_fisher.without_rotation(cov.factor, gradient.factor)
    X, y = low_rank_fisher.solve(A.factor, A.diag, in_factor, scale * gradient.diag * scale, rate)
    # A step takes the least change in balanced units, so that it does not depend on the user's.
    if rate is not None:
        return LowRankPlusDiagonal(
            scale[:, None] * low_rank_fisher.without_rotation(A.factor, X), scale * y * scale
        )
    return LowRankPlusDiagonal(
        low_rank_fisher.without_rotation(cov.factor, scale[:, None] * X), scale * y * scale
    )


closed_form.register(LowRankPlusDiagonal, solve_for_low_rank)


def _by_columns(inverse: Array, pivots: Array, gradient: Array, is_stored: Array) -> Array:
    """In a sparse Cholesky factor L, F has a block for each column.

    That block is the `inverse` of L Lᵀ on the column's rows, plus 1 / L_jj² at its pivot. Each
    column's entries lie along the last axes, with its pivot first, and are padded to one length.
    """
    blocks, used = inverse.at[:, 0, 0].add(1 / pivots**2), is_stored[..., None]
    blocks = jnp.where(used & used.mT, blocks, jnp.eye(used.shape[1], dtype=blocks.dtype)[None])
    return solve_cholesky(cholesky(blocks), jnp.where(used, gradient[..., None], 0))[..., 0]


@closed_form.register
def _(cov: SparseCholesky, gradient: Any) -> Any:
    rows, columns, n = cov.pattern.rows, cov.pattern.columns, cov.matrix_shape[0]
    counts = np.bincount(columns)
    if n * int(counts.max()) ** 2 > 16 * np.sum(counts**2):  # a few long columns would pad the rest
        return NotImplemented
    is_stored = np.arange(counts.max()) < counts[:, None]
    order = np.lexsort((rows != columns, columns))
    places = np.repeat(pivot_places(cov.pattern)[:, None], counts.max(), axis=1)
    places[is_stored] = order
    balanced: Any = cov.balanced_form()
    scale = take(power_of_two(balanced.unit, cov.dtype), rows)
    square = balanced.matrix.sparse_form()
    inverse = SparseSymmetric(square.covariance_form().inverse_on(square.pattern), square.pattern)
    own = lax.optimization_barrier(rows[places])
    blocks = inverse.entries(*jnp.broadcast_arrays(own[:, :, None], own[:, None]))
    pulls = take(scale * gradient.values, places)
    change = _by_columns(blocks, balanced.matrix.pivots(), pulls, jnp.asarray(is_stored))
    in_order = take(change.ravel(), np.flatnonzero(is_stored)[np.argsort(order)])
    return SparseCholesky(scale * in_order, cov.pattern)


def _for_bands(bands: Array, gradient: Array, is_stored: Array) -> Array:
    """Through the Cholesky factor, whose entries `is_stored` marks."""
    scale, (count, n) = power_of_two(-unit_of_variance(bands[0]), bands.dtype), bands.shape
    factor = band_factor.cholesky(banded.scaled_on_both_sides(banded.masked(bands), scale))
    gradient, inverse = (
        banded.scaled_on_both_sides(gradient, 1 / scale),
        band_factor.inverse_bands(factor),
    )
    in_factor = jax.vjp(banded.gram, factor)[1](gradient)[0]
    rows = jnp.minimum(jnp.arange(n)[:, None] + jnp.arange(count)[None], n - 1)
    blocks = banded.entries(inverse, inverse, *jnp.broadcast_arrays(rows[..., None], rows[:, None]))
    change = _by_columns(blocks, factor[0], in_factor.T, is_stored.T)
    return banded.scaled_on_both_sides(banded.paired_product(change.T, factor), 1 / scale)


@closed_form.register
def _(cov: SymmetricBanded, gradient: Any) -> Any:
    return SymmetricBanded(_for_bands(cov.bands, gradient.bands, banded.inside(cov.bands.shape)))


@closed_form.register
def _(cov: BlockTridiagonal, gradient: Any) -> Any:
    d, n = cov.blocks.shape[-1], cov.matrix_shape[0]
    bands = cov.lower_bands(min(2 * d, n) - 1)
    in_bands = jax.vjp(lambda x: blocks_of(SymmetricBanded(x), d), bands)[1](gradient)[0]
    is_stored = cov.factor_packing().is_read(*jnp.indices(bands.shape))
    return blocks_of(SymmetricBanded(_for_bands(bands, in_bands, is_stored)), d)
