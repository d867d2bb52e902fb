"""A singular precision, with the directions along which its Gaussian is flat."""

from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike

from tangents.core.batching import MATRIX, align_batches, vectorize
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.registry import is_embedded
from tangents.core.staging import compiled, eagerly_if_known
from tangents.core.trees import held_fixed, is_array, is_traced
from tangents.kernels.arrays import argmax, epsilon, matmul, nan_unless, stack, varying_like
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.singularity import (
    generic_column,
    largest_eigenvalue,
    least_definite_eigenvalue,
    least_nonzero_eigenvalue,
)
from tangents.kernels.units import unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.abstract.improper import AbstractImproper, holds_improper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.refusals import refuse
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.improper.directions import Directions, SingularPrecision
from tangents.matrices.improper.subspace import Subspace
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.inputs import (
    as_array,
    as_field,
    in_common_precision,
    is_nearly_symmetric,
)
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result, require_square
from tangents.matrices.sparse.matrix import SparseMatrix
from tangents.matrices.sparse.symmetric import SparseSymmetric

_DEPENDENT = Fault(
    "The columns of null_space depend on each other. Give a basis: one column for each flat "
    "direction."
)
_NOT_NULL = Fault(
    "null_space is not null: the precision times it is not zero. For a graph's Laplacian, give one "
    "column for each connected piece, with ones on that piece."
)
_NOT_DEFINITE = Fault(
    "Beside its null_space, the precision is not definite by more than rounding. It may be too "
    "ill-conditioned for this precision, as a long second-order walk is for float32: then use "
    "float64. Or null_space may be too small: a graph needs a column for each connected piece, "
    "isolated nodes included, and a second-order walk needs both a constant and a trend."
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
                refuse(_status(*fields))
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
        """The rest is checked by `as_prior`."""
        return jnp.all(jnp.isfinite(self.null_space))

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return Intrinsic(
            as_result(as_matrix(self.precision).positive_multiple(factor, root)), self.null_space
        )

    def as_prior(self, dtype: DTypeLike) -> Factor:
        Q = equivalent(as_matrix(self.precision))
        anchors = anchors_of(Q, self.null_space)
        cov, solved, null = Inverse(anchors.precision), Inverse(anchors.solved), anchors.basis.T
        # The product of the non-zero eigenvalues is the determinant beside the null space.
        beside = Subspace.of(solved.matmul_columns, null, anchors.rows)
        normaliser = -balanced_logdet(solved) - beside.correction
        whole = Inverse(SingularPrecision(Q, anchors.status.ok, normaliser))
        directions = Directions.empty(cov, whole, dtype)._replace(released=anchors.rows, null=null)
        return Factor(Inverse(self), solved, False, directions, anchors.status)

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
    status: Status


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

    start = beside(generic_column(len(scale), scale.dtype))
    start = varying_like(start, solved.solve_columns(start))
    largest = largest_eigenvalue(lambda x: beside(scale * solved.solve_columns(scale * x)), start)
    is_clear = (len(null) == len(null.T)) | (largest * least_definite_eigenvalue(largest) <= 2)
    return is_clear & jnp.isfinite(solved.logdet())


def _unchecked_factor(A: AbstractMatrix) -> AbstractMatrix:
    """The factorised form, without its test for singularity, which `_is_definite` makes instead."""
    found = factorise(A).matrix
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
    is_definite = _is_definite(fixed_solved, roots, lax.stop_gradient(basis))
    status = _DEPENDENT.unless(has_full_rank) + _NOT_NULL.unless(is_null)
    status += _NOT_DEFINITE.unless(is_definite)
    return Anchors(total, solved, rows, basis / roots[:, None], status)


_status = compiled(vectorize(lambda Q, N: anchors_of(Q, N).status, MATRIX, 2))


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
