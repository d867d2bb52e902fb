"""The directions in which a covariance is flat or restricted, and the anchors that hold it there.

`subspace.py` explains the method.
"""

from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.kernels.arrays import matmul, nan_unless, promote
from tangents.kernels.linalg.triangular import cholesky, solve_cholesky
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.units import unit_of_variance
from tangents.kernels.xla import lapack
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.blocks.matrix import BlockDiagonal, listed_blocks
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.improper.subspace import Subspace, row_basis
from tangents.matrices.inverse import holds_inverse
from tangents.matrices.sparse.matrix import as_sparse


@final
class SingularPrecision(AbstractChecked):
    """A singular precision, whose `logdet` is what gives its Gaussian the right density."""

    normaliser: Array

    leaf_ranks = {"matrix": 2, "valid": 0, "normaliser": 0}
    matrix_traits = Traits(definite=True, symmetric=True)

    def cost_of(self, method: str) -> Cost:
        return Cost.LINEAR if method == "logdet" else self.matrix.cost_of(method)

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def logdet(self) -> Array:
        return nan_unless(self.valid, self.normaliser)

    @whole_batch()
    def sparse_form(self) -> AbstractMatrix | None:
        return as_sparse(self.matrix)


class Directions(NamedTuple):
    """Those of one covariance. `Flat` blocks have no anchors yet, as their scale needs the data."""

    anchored: AbstractMatrix  # the covariance, with anchors on its intrinsic precisions
    # The improper covariance as `log_density` takes it, unless it is restricted or singular.
    whole: AbstractMatrix | None
    rows: Array  # (r, n): the restrictions
    released: Array  # (k, n): the anchors, which are to be taken out again
    null: Array  # (k, n): the null space of the intrinsic precisions, in rows
    is_flat: np.ndarray

    @classmethod
    def empty(cls, cov: AbstractMatrix, whole: AbstractMatrix | None, dtype: Any) -> "Directions":
        none = jnp.zeros((0, cov.matrix_shape[0]), dtype)
        return cls(cov, whole, none, none, none, np.zeros(none.shape[1], bool))

    @classmethod
    def joined(cls, blocks: list["Directions"]) -> "Directions":
        """Those of a block-diagonal covariance."""
        covs, wholes, rows, released, null, is_flat = zip(*blocks, strict=True)
        return cls(
            BlockDiagonal(list(covs)),
            None if any(whole is None for whole in wholes) else BlockDiagonal(list(wholes)),
            _along_diagonal(rows),
            _along_diagonal(released),
            _along_diagonal(null),
            np.concatenate(is_flat),
        )

    def every_flat_row(self) -> Array:
        """A basis of all the flat directions."""
        return jnp.vstack([self.flat_rows(), self.null])

    def flat_mask(self) -> Array:
        """`is_flat`, built from its runs, so that the program holds no constant of its size."""
        runs = np.split(self.is_flat, np.flatnonzero(np.diff(self.is_flat)) + 1)
        return jnp.concatenate([jnp.full(len(run), run.any()) for run in runs])

    def flat_rows(self) -> Array:
        places = np.flatnonzero(self.is_flat)[:, None]
        return (places == jnp.arange(len(self.is_flat), dtype=int)[None]).astype(self.rows.dtype)

    def restriction_weights(self, weights: Array | float = 0.0) -> Array:
        """About 1 over the variance of each row's combination.

        Flat coordinates count as known to the precision `weights`, or exactly where that is zero.
        """
        of_flat = jnp.where(weights > 0, 1 / jnp.asarray(weights, self.rows.dtype), 0)
        variances = jnp.where(
            self.flat_mask(), of_flat, typical_variances(self.anchored).astype(self.rows.dtype)
        )
        spread = jnp.sum(self.rows**2 * variances[None], axis=1)
        return lax.stop_gradient(jnp.where(spread > 0, 1 / spread, 0))

    def tied_down(self, solved: AbstractMatrix, weights: Array | float) -> tuple[list[Any], Array]:
        """`anchored`, its factorised form `solved`, and `released`, with flat coordinates held too.

        An anchor that is far stronger than the data cancels when it is taken out. So each is about
        as strong as the `weights` of the observations and the restrictions on its coordinate.
        """
        if not self.is_flat.any():
            return [self.anchored, solved], self.released
        weights += jnp.sum(self.restriction_weights()[:, None] * self.rows**2, axis=0)
        roots = power_of_two(unit_of_variance(jnp.where(weights > 0, weights, 1)), self.rows.dtype)
        proper = [_with_variances(A, 1 / roots / roots) for A in (self.anchored, solved)]
        return proper, jnp.vstack([self.flat_rows() * roots[None], self.released])

    def squares(self, solved: AbstractMatrix, x: Array) -> Array:
        """xᵀ Q x for columns x, with the improper precision Q, and `solved` from `tied_down`."""
        x = jnp.where(self.flat_mask()[:, None], 0, x)
        return solved.invquad_columns(x) - jnp.sum(matmul(self.released, x) ** 2, axis=0)

    def subspace(
        self, cov: AbstractMatrix, solved: AbstractMatrix, released: Array
    ) -> tuple[Subspace, Array]:
        """Its own, and whether it is proper, from what `tied_down` gave.

        Directions that stay flat count as restricted too.
        """
        null, units = self.every_flat_row(), typical_deviations(cov, released.dtype)
        if not len(null):
            return Subspace.of(solved.matmul_columns, self.rows, released, units), jnp.array(True)
        found, used = _within(
            row_basis(null / units[None])[0], row_basis(self.rows * units[None])[0]
        )
        still_flat = row_basis(found * units[None], (~used).astype(null.dtype))[0].T
        rows = jnp.vstack([self.rows, still_flat])
        used_rows = jnp.pad(used, (len(self.rows), 0), constant_values=True)
        return Subspace.of(solved.matmul_columns, rows, released, units, used_rows), ~jnp.any(used)


def _within(null: Array, restricted: Array) -> tuple[Array, Array]:
    """Rows for the directions in `null` that are orthogonal to `restricted`, and a mask of them."""
    seen = matmul(restricted.T, null)
    gram = matmul(seen.T, seen)
    values, vectors = lapack.eigh(gram)
    used = values < least_nonzero_eigenvalue(values)
    vectors = jnp.where(used[None], vectors, 0)
    # This changes no value. It gives the directions their derivatives, as long as they stay flat.
    vectors -= solve_cholesky(cholesky(gram + matmul(vectors, vectors.T)), matmul(gram, vectors))
    return matmul(null, vectors).T, used


def typical_variances(A: AbstractMatrix) -> Array:
    """Roughly, and with no factorisation."""
    parts = listed_blocks(A)
    found = (1 / x.inverse_diagonal() if holds_inverse(x) else x.diagonal() for x in parts)
    return jnp.concatenate(promote(*found))


def typical_deviations(A: AbstractMatrix, dtype: Any) -> Array:
    """Their roots, as powers of two. A variance of zero counts as the least of the others."""
    variances = typical_variances(held_fixed(A)).astype(dtype)
    least = jnp.min(jnp.where(variances > 0, variances, jnp.inf))
    variances = jnp.where(variances > 0, variances, jnp.where(jnp.isfinite(least), least, 1))
    return power_of_two(unit_of_variance(variances), dtype)


def _with_variances(A: Any, variances: Array) -> AbstractMatrix:
    """The matrix with these variances in place of its `Flat` blocks."""
    if not holds_improper(A):
        return A
    if not A.stored_parts:
        return Diagonal(variances)
    return A.with_parts(list(map(_with_variances, A.matrix_parts, A.split_by_block(variances))))


def _along_diagonal(blocks: tuple[Array, ...]) -> Array:
    """`block_diag`, which would give a row to a block that has none."""
    ends = np.cumsum([x.shape[1] for x in blocks])
    pairs = zip(blocks, ends, strict=True)
    return jnp.vstack(
        [jnp.pad(x, [(0, 0), (end - x.shape[1], ends[-1] - end)]) for x, end in pairs]
    )
