"""A singular precision, with the directions along which its Gaussian is flat."""

from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, align_batches, vectorize
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.registry import is_embedded
from tangents.core.staging import compiled, eagerly_if_known
from tangents.core.trees import held_fixed, is_array, is_traced
from tangents.kernels.arrays import argmax, epsilon, matmul, nan_unless, stack, varying_like
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.singularity import least_definite_eigenvalue, least_nonzero_eigenvalue
from tangents.kernels.units import power_of_two, unit_of_variance
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.abstract.improper import AbstractImproper, holds_improper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.diagonal import Diagonal
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.equivalents import equivalent, factorised
from tangents.matrices.pdmat import PDMat
from tangents.matrices.reading.inputs import (
    as_array,
    as_field,
    in_common_precision,
    is_nearly_symmetric,
)
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result, require_square
from tangents.matrices.sparse_matrix import SparseMatrix
from tangents.matrices.sparse_symmetric import SparseSymmetric
from tangents.matrices.symmetric import Symmetric

_FAULTS = (
    "The columns of null_space depend on each other. Give a basis: one column for each flat "
    "direction.",
    "null_space is not null: the precision times it is not zero. For a graph's Laplacian, give one "
    "column for each connected piece, with ones on that piece.",
    "Beside its null_space, the precision is not definite by more than rounding. It may be too "
    "ill-conditioned for this precision, as a long second-order walk is for float32: then use "
    "float64. Or null_space may be too small: a graph needs a column for each connected piece, "
    "isolated nodes included, and a second-order walk needs both a constant and a trend.",
)


@final
class Intrinsic(AbstractImproper):
    """A singular `precision` of any type, which is flat along the k columns of `null_space`.

    Pass it to `MvNormal.from_precision`, or its `inv` as a covariance. The density is
    exp(−xᵀ Q x / 2) times √(pdet Q / (2π)ⁿ⁻ᵏ), where pdet is the product of the non-zero
    eigenvalues.

    Args:
        precision: A semidefinite matrix `(..., n, n)`.
        null_space: Any basis `(..., n, k)` of its null space, dense or sparse. It is stored dense.

    Raises:
        NotPositiveDefiniteError: If a concrete `null_space` is not such a basis. Traced, it gives
            NaN wherever it is used.

    Examples:
        >>> import tangents as tg
        >>> walk = tg.MvNormal.from_precision(0, tg.Intrinsic([[1, -1], [-1, 1]], [[1], [1]]))
        >>> round(float(walk.log_prob([7, 7])), 4)  # log √(2 / 2π)
        -0.5724
    """

    precision: Any
    null_space: Array

    leaf_ranks = {"precision": 2, "null_space": 2}

    def __init__(self, precision: MatrixLike, null_space: MatrixLike):
        require_one_order(both_axes("The precision", precision) | {"null_space": (null_space, 0)})
        with eagerly_if_known((precision, null_space)):
            Q, N = _as_symmetric(as_operand(precision, "The precision")), _as_basis(null_space)
            n = require_square(as_matrix(Q), "Intrinsic").matrix_shape[0]
            is_real = not any(map(jnp.iscomplexobj, jax.tree.leaves((Q, N))))
            if N.shape[-2] != n or not 0 < N.shape[-1] <= n or not is_real or holds_improper(Q):
                raise TangentError(
                    f"Intrinsic needs a real precision, and a real null_space of shape (..., {n}, "
                    f"k) with a column for each flat direction, but that has shape {N.shape}."
                )
            fields = align_batches(in_common_precision(Q, N), [MATRIX, 2])
            if not is_traced(fields):
                faults = np.asarray(_faults(*fields)).reshape(-1, len(_FAULTS)).any(axis=0)
                if faults.any():
                    raise NotPositiveDefiniteError(_FAULTS[np.argmax(faults)])
        self.precision, self.null_space = fields

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.null_space.shape[-2], self.null_space.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        return self.null_space.dtype

    def cost_of(self, method: str) -> Cost:
        return as_matrix(self.precision).cost_of(method)

    def to_dense(self) -> Array:
        return as_matrix(self.precision).checked_dense()

    def matmul_columns(self, x: Array) -> Array:
        return as_matrix(self.precision).matmul_columns(x)

    def diagonal(self) -> Array:
        return as_matrix(self.precision).diagonal()

    def semidefiniteness(self) -> Array:
        """The rest is checked wherever it is `anchored`."""
        return jnp.all(jnp.isfinite(self.null_space))

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return Intrinsic(
            as_result(as_matrix(self.precision).positive_multiple(factor, root)), self.null_space
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TangentError(
            "An Intrinsic precision is improper: it has no inverse, so its Gaussian has no "
            "variances, samples, entropy or KL divergence. Call `restrict` or `update` first."
        )

    solve_columns = logdet = root = cholesky = covariance_form = _refuse
    inverse_entries = inverse_diagonal = marginal_precision = _refuse


def _as_symmetric(Q: Any) -> Any:
    if isinstance(Q, SparseMatrix):
        return SparseSymmetric.from_matrix(Q)
    if not is_array(Q):
        return Q
    Q = Symmetric(Q).matrix
    is_symmetric = is_nearly_symmetric(Q)
    if not (is_traced(Q) or is_symmetric.all()):
        raise NotPositiveDefiniteError(
            "The precision is not symmetric. If you mean its symmetric part, pass "
            "Symmetric(matrix)."
        )
    return Symmetric(nan_unless(is_symmetric[..., None, None], Q))


def _as_basis(N: Any) -> Array:
    if is_embedded(N):
        return as_matrix(N).checked_dense()
    N = as_array(N, "null_space")
    return as_field(N[:, None] if N.ndim == 1 else N, "null_space", "n, k")


class Anchors(NamedTuple):
    """Q + Vᵀ V, which is definite and has the structure of Q: V has one entry in each row."""

    precision: AbstractMatrix
    solved: AbstractMatrix  # the same, factorised
    rows: Array  # V
    basis: Array  # of the null space, and the identity at the coordinates that V picks
    faults: Array  # which of `_FAULTS` it has


def _pivoted(N: Array) -> tuple[Array, Array, Array]:
    """A well-conditioned basis by Gauss–Jordan, its pivots' masks, and whether N has full rank."""
    places, floors = (
        jnp.arange(len(N), dtype=jnp.int32),
        least_nonzero_eigenvalue(N) * jnp.max(jnp.abs(N), axis=0),
    )

    def eliminate(N: Array, is_column: Array) -> tuple[Array, Any]:
        column = jnp.sum(jnp.where(is_column[None], N, 0), axis=1)
        # The largest entry of a trend is at an end, from where an anchor holds the rest loosely.
        sizes = jnp.abs(lax.stop_gradient(column))
        is_pivot = places == argmax(-jnp.abs(sizes - 0.75 * jnp.max(sizes)))
        row = jnp.sum(jnp.where(is_pivot[:, None], N, 0), axis=0)
        pivot = jnp.sum(jnp.where(is_column, row, 0))
        column /= pivot
        return jnp.where(is_column[None], column[:, None], N - column[:, None] * row[None]), (
            is_pivot,
            pivot,
        )

    basis, (masks, pivots) = lax.scan(eliminate, N, jnp.eye(N.shape[1], dtype=bool), reverse=True)
    return basis, masks, jnp.all(jnp.abs(pivots) > floors)


def _is_definite(solved: AbstractMatrix, deviations: Array, null: Array) -> Array:
    """A singular matrix can have a factor by the luck of rounding. Inverse iteration shows that.

    It looks beside the `null` space, since the anchors' own weak directions are taken out again.
    The limit is half the usual one, as this measures the eigenvalue itself, and not a bound on it.
    """
    scale = deviations[:, None]
    basis = orthonormalise(null, jnp.zeros_like(null[0])).basis

    def beside(x: Array) -> Array:
        return x - matmul(basis, matmul(basis.T, x))

    def iterate(_: int, x: Array) -> Array:
        return beside(scale * solved.solve_columns(scale * x / jnp.linalg.norm(x)))

    start = beside(jnp.sin(jnp.arange(1, len(scale) + 1, dtype=scale.dtype) ** 1.5)[:, None])
    x = lax.fori_loop(0, 2, iterate, varying_like(start, solved.solve_columns(start)))
    is_clear = (len(null) == len(null.T)) | (jnp.linalg.norm(x) * least_definite_eigenvalue(x) <= 2)
    return is_clear & jnp.isfinite(solved.logdet())


def _unchecked_factor(A: AbstractMatrix) -> AbstractMatrix:
    """`factorised`, without its test for singularity, which `_is_definite` makes instead."""
    found = factorised(A)
    if isinstance(found, AbstractFactorised):
        finite = [jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(found.factor)]
        return replace(found, valid=jnp.all(stack(finite)))
    return Cholesky(found.cholesky().to_dense(), lower=True) if isinstance(found, PDMat) else found


def anchors_of(precision: Any, null_space: Array) -> Anchors:
    """For one matrix. Each anchor is about as strong as the diagonal where it stands."""
    Q = equivalent(as_matrix(precision))
    own = lax.stop_gradient(Q.diagonal())
    # An isolated node has no scale of its own.
    sizes = jnp.where(own > 0, own, jnp.where(jnp.any(own > 0), jnp.mean(own), 1))
    roots = power_of_two(unit_of_variance(sizes), own.dtype)
    basis, masks, has_full_rank = _pivoted(roots[:, None] * null_space)
    rows = jnp.where(masks, roots[None], 0)
    total = sum_of(Q, Diagonal(jnp.sum(rows * rows, axis=0)))
    solved = _unchecked_factor(total)

    fixed_Q, fixed_solved, N = held_fixed((Q, solved, null_space))
    residuals = jnp.linalg.norm(fixed_Q.matmul_columns(N) / roots[:, None], axis=0)
    tolerance = max(epsilon(N) ** 0.8, 8 * least_nonzero_eigenvalue(N))
    is_null = jnp.all(residuals <= tolerance * jnp.linalg.norm(roots[:, None] * N, axis=0))
    faults = ~stack(
        [has_full_rank, is_null, _is_definite(fixed_solved, roots, lax.stop_gradient(basis))]
    )
    return Anchors(total, solved, rows, basis / roots[:, None], faults)


_faults = compiled(vectorize(lambda Q, N: anchors_of(Q, N).faults, MATRIX, 2))
