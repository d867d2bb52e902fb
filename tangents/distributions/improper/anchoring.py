"""Any covariance as a proper one, with the rows that restrict it and the anchors that hold it.

`subspace.py` explains the method.
"""

from functools import reduce, singledispatch
from math import log, pi
from operator import and_
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import held_fixed
from tangents.distributions.improper.subspace import Subspace, row_basis
from tangents.distributions.validity import may_be_singular
from tangents.kernels.arrays import matmul, nan_unless, promote
from tangents.kernels.dense.triangular import cholesky, solve_cholesky
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.units import power_of_two, unit_of_variance
from tangents.kernels.xla import lapack
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.block_diagonal import BlockDiagonal, as_listed, listed_blocks
from tangents.matrices.diagonal import Diagonal, ScaledIdentity
from tangents.matrices.equivalents import equivalent
from tangents.matrices.flat import Flat
from tangents.matrices.intrinsic import Intrinsic, anchors_of
from tangents.matrices.inverse import Inverse, holds_inverse, opened
from tangents.matrices.lifted import with_roots
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sparse_matrix import as_sparse
from tangents.rules.linalg import balanced_logdet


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


class Anchored(NamedTuple):
    """One covariance, read once. `Flat` blocks are still in it, as their scale needs the data."""

    cov: AbstractMatrix  # with its intrinsic precisions anchored
    solved: AbstractMatrix  # the same, factorised unless it may be singular
    # The improper covariance as `log_density` takes it, unless it is restricted or singular.
    whole: AbstractMatrix | None
    rows: Array  # (r, n)
    released: Array  # (k, n)
    null: Array  # (k, n): the null space of the intrinsic precisions, in rows
    is_flat: np.ndarray
    valid: Array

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
            self.flat_mask(), of_flat, typical_variances(self.cov).astype(self.rows.dtype)
        )
        spread = jnp.sum(self.rows**2 * variances[None], axis=1)
        return lax.stop_gradient(jnp.where(spread > 0, 1 / spread, 0))

    def tied_down(self, weights: Array | float = 0.0) -> tuple[Any, Any, Array]:
        """`cov`, `solved` and `released`, with an anchor on each flat coordinate too.

        An anchor that is far stronger than the data cancels when it is taken out. So each is about
        as strong as the `weights` of the observations and the restrictions on its coordinate.
        """
        if not self.is_flat.any():
            return self.cov, self.solved, self.released
        weights += jnp.sum(self.restriction_weights()[:, None] * self.rows**2, axis=0)
        roots = power_of_two(unit_of_variance(jnp.where(weights > 0, weights, 1)), self.rows.dtype)
        cov, solved = (_with_variances(A, 1 / roots / roots) for A in (self.cov, self.solved))
        return cov, solved, jnp.vstack([self.flat_rows() * roots[None], self.released])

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
        null, units = (
            jnp.vstack([self.flat_rows(), self.null]),
            typical_deviations(cov, released.dtype),
        )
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


def _with_variances(A: AbstractMatrix, variances: Array) -> AbstractMatrix:
    if isinstance(A, BlockDiagonal) and holds_improper(A):
        return A.with_parts(list(map(_with_variances, A.matrix_parts, A.split_by_block(variances))))
    return Diagonal(variances) if isinstance(A, Flat) else A


def require_placed(A: Any, is_precision: bool = False) -> None:
    """Refuse a covariance that holds an improper type where it means nothing."""
    if isinstance(A, BlockDiagonal | Inverse):
        for part in A.stored_parts:
            require_placed(part, is_precision != isinstance(A, Inverse))
    elif holds_improper(A) and (A.stored_parts or isinstance(A, Intrinsic) != is_precision):
        raise TangentError(
            f"This {type(A).__name__} cannot serve as a "
            f"{'precision' if is_precision else 'covariance'}. "
            "Flat is a covariance. Intrinsic is a precision, for MvNormal.from_precision or "
            "tg.inv. "
            "Both can be blocks of a BlockDiagonal, but parts of no other composite. Build a "
            "Kronecker product inside the Intrinsic, with the Kronecker product of the null spaces."
        )


@singledispatch
def anchored(A: AbstractMatrix, dtype: Any) -> Anchored:
    solved, n = with_roots(A), A.matrix_shape[0]
    none, whole = jnp.zeros((0, n), dtype), None if may_be_singular(A) else solved
    return Anchored(
        A, solved, whole, none, none, none, np.zeros(n, bool), solved.semidefiniteness()
    )


@anchored.register
def _(A: Flat, dtype: Any) -> Anchored:
    none, true = jnp.zeros((0, A.n), dtype), jnp.array(True)
    precision = SingularPrecision(
        ScaledIdentity(jnp.zeros((), dtype), A.n), true, jnp.asarray(A.n * log(2 * pi), dtype)
    )
    return Anchored(A, A, Inverse(precision), none, none, none, np.ones(A.n, bool), true)


@anchored.register
def _(A: Inverse, dtype: Any) -> Anchored:
    if isinstance(A.operand, BlockDiagonal | Inverse) and holds_improper(A):
        return anchored(opened(A), dtype)
    if not isinstance(A.operand, Intrinsic):
        return anchored.dispatch(AbstractMatrix)(A, dtype)
    Q, n = equivalent(as_matrix(A.operand.precision)), A.matrix_shape[0]
    anchors = anchors_of(Q, A.operand.null_space)
    valid, solved = ~jnp.any(anchors.faults), Inverse(anchors.solved)
    # The product of the non-zero eigenvalues is the determinant beside the null space.
    beside = Subspace.of(solved.matmul_columns, anchors.basis.T, anchors.rows)
    whole = Inverse(SingularPrecision(Q, valid, -balanced_logdet(solved) - beside.correction))
    none = jnp.zeros((0, n), dtype)
    return Anchored(
        Inverse(anchors.precision),
        solved,
        whole,
        none,
        anchors.rows,
        anchors.basis.T,
        np.zeros(n, bool),
        valid,
    )


@anchored.register
def _(A: BlockDiagonal, dtype: Any) -> Anchored:
    if not holds_improper(A):
        return anchored.dispatch(AbstractMatrix)(A, dtype)
    parts = [anchored(part, dtype) for part in as_listed(A).matrix_parts]
    covs, solved, wholes, rows, released, null, is_flat, valid = zip(*parts, strict=True)
    return Anchored(
        BlockDiagonal(list(covs)),
        BlockDiagonal(list(solved)),
        None if any(whole is None for whole in wholes) else BlockDiagonal(list(wholes)),
        _staggered(rows),
        _staggered(released),
        _staggered(null),
        np.concatenate(is_flat),
        reduce(and_, valid),
    )


def _staggered(blocks: tuple[Array, ...]) -> Array:
    ends = np.cumsum([x.shape[1] for x in blocks])
    pairs = zip(blocks, ends, strict=True)
    return jnp.vstack(
        [jnp.pad(x, [(0, 0), (end - x.shape[1], ends[-1] - end)]) for x, end in pairs]
    )
