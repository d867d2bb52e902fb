"""A low-rank matrix plus a diagonal one, and its square root. Everything costs O(n k²)."""

from typing import Any, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.core.batching import align_batches, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.core.kinds import Sum
from tangents.core.registry import Shortcuts, register
from tangents.core.structural import Structural
from tangents.kernels.arrays import (
    adjoint,
    align,
    at_least,
    cast,
    diagonal_matrix,
    epsilon,
    matmul,
    nan_unless,
    plus,
    squared_magnitude,
    times,
)
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.units import root_or_zero, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.overrides import per_matrix, whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.dispatch.rescaled import paired
from tangents.matrices.dispatch.table import BY_CLASS, BY_THIN_FACTORS, Plan, built_in
from tangents.matrices.inverse import Inverse, held_precision
from tangents.matrices.low_rank.kernels import low_rank_root, woodbury
from tangents.matrices.low_rank.thin import Thin, ThinWithInverse, plan_by_thin_factors
from tangents.matrices.reading.inputs import (
    ArrayInput,
    as_field,
    as_indices,
    common_dtype,
    in_common_dtype,
    with_precision,
)
from tangents.matrices.reading.labels import require_one_order


@final
class LowRankPlusDiagonal(AbstractPDMatrix):
    """U Uᴴ + diag, for a `factor` U of shape `(..., n, k)` and a `diag` of shape `(..., n)`.

    It is valid whenever `diag` ≥ 0 and the sum is positive definite.

    A sample is U z + D^(1/2) ε. The root for whitening is D^(1/2) (I + W (I + M)⁻¹ Wᴴ). D is the
    diagonal, W = D^(-1/2) U, and M is the Cholesky factor of I + Wᴴ W. Where an entry of `diag` is
    zero, the root is a limit of that, and has no derivative in that entry.

    Examples:
        >>> import tangents as tg
        >>> tg.to_dense(tg.LowRankPlusDiagonal([[1], [2]], [1, 1])).tolist()
        [[2.0, 2.0], [2.0, 5.0]]
    """

    factor: Array
    diag: Array

    leaf_ranks = {"factor": 2, "diag": 1}
    positive_fields = ("diag",)
    conjugates_by_field = has_direct_solve = True
    method_costs = {"*": Cost.LINEAR, "cholesky": Cost.DENSE}

    def __init__(self, factor: ArrayInput, diag: ArrayInput):
        require_one_order({"The factor's rows": (factor, 0), "diag": (diag, -1)})
        factor = as_field(factor, "LowRankPlusDiagonal's factor", "n, k")
        diag = as_field(diag, "LowRankPlusDiagonal's diag", "n")
        if factor.shape[-2] != diag.shape[-1]:
            raise TangentError(
                f"LowRankPlusDiagonal needs a factor (..., n, k) and a diag (..., n), but got "
                f"{factor.shape} and {diag.shape}. If the factor is (k, n), transpose it."
            )
        fields = with_precision([factor, diag], common_dtype([factor, diag]))
        self.factor, self.diag = align_batches(fields, [2, 1])

    @per_matrix()
    def _thin(self) -> Thin:
        return Thin(self.factor, self.factor.conj(), cast(self.diag.real, self.dtype))

    def _inverse_terms(self) -> tuple[Array, Array, Array]:
        """d, B and Z, for which the inverse of one matrix is diag(d) − B Bᴴ + Z Zᴴ."""
        parts = woodbury.split_for_entries(self.factor, self.diag)
        diag = cast(times(parts.kept, parts.weights * parts.weights), self.dtype)
        return diag, parts.weighted(parts.basis), parts.weighted(parts.added_factor())

    def to_dense(self) -> Array:
        return self._thin().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._thin().matmul_columns(x)

    def solve_columns(self, x: Array) -> Array:
        parts = woodbury.split(self.factor, self.diag)
        return parts.weighted(parts.regress(parts.weighted(x)).solved)

    def quad_columns(self, x: Array) -> Array:
        along = squared_magnitude(matmul(adjoint(self.factor), x))
        # Multiplied in this order, no product leaves the range unless the result does.
        own = (times(self.diag.real[:, None], x) * x.conj()).real
        return jnp.sum(along, 0) + jnp.sum(own, 0)

    def invquad_columns(self, x: Array) -> Array:
        parts = woodbury.split(self.factor, self.diag)
        return parts.regress(parts.weighted(x)).squares

    def logdet(self) -> Array:
        return woodbury.split(self.factor, self.diag).logdet()

    def diagonal(self) -> Array:
        return self._thin().diagonal()

    def inverse_diagonal(self) -> Array:
        parts = woodbury.split_for_entries(self.factor, self.diag)
        return cast(parts.inverse_diagonal() * parts.weights * parts.weights, self.dtype)

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._thin().entries(rows, columns)

    def cholesky(self) -> AbstractMatrix:
        # From U itself: forming U Uᴴ would round a small diagonal away.
        require_formable(self.matrix_shape, self)
        balanced: Any = self.balanced_form()
        fields = adjoint(balanced.matrix.factor), balanced.matrix.diag.real
        factor = power_of_two(balanced.unit, self.dtype)[:, None] * orthonormalise(*fields).factor
        return Triangular(nan_unless(jnp.isfinite(self.logdet()), factor))

    def root(self) -> AbstractMatrix:
        return _root_as_matrix(low_rank_root.whitening_root(self.factor, self.diag))

    def smooth_root(self) -> AbstractMatrix:
        return _root_as_matrix(low_rank_root.smooth_root(self.factor, self.diag))

    def sampling_root(self) -> AbstractMatrix:
        # A floor far below rounding keeps the derivatives in the other fields finite at d = 0.
        floor = epsilon(self.diag) ** 3 * lax.stop_gradient(self.diagonal().real)
        deviations = root_or_zero(at_least(floor, self.diag.real))
        return _WideRoot(self.factor, cast(deviations, self.dtype))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    def inverse_dense(self) -> Array:
        diag, removed, added = self._inverse_terms()
        return Thin(-removed, removed.conj(), diag).to_dense() + matmul(added, adjoint(added))

    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        diag, removed, added = self._inverse_terms()
        terms = Thin(-removed, removed.conj(), diag), Thin(added, added.conj())
        return terms[0].entries(rows, columns) + terms[1].entries(rows, columns)

    def semidefiniteness(self) -> Array:
        return jnp.all((self.diag.real >= 0) & jnp.isfinite(self.diagonal()))

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_variance(self.diagonal())
        scale = power_of_two(-unit, self.diag.real.dtype)
        fields = times(scale[:, None], self.factor), times(scale * scale, self.diag)
        return Balanced.of(LowRankPlusDiagonal(*fields), unit)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return LowRankPlusDiagonal(
            times(root[..., None, None], self.factor), times(factor[..., None], self.diag)
        )

    @whole_batch()
    def logdet_cotangent(self) -> PyTree:
        factor, diag = woodbury.logdet_gradient(self.factor, self.diag)
        return Structural(factor=factor, diag=diag)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        indices = as_indices(indices)
        return LowRankPlusDiagonal(self.factor[indices], self.diag[indices])

    def marginal_precision(self, indices: range | Array) -> AbstractMatrix:
        """It is a Schur complement, which has the same rank."""
        indices = as_indices(indices)
        dropped = self.factor.at[indices].set(0), self.diag.at[indices].set(1)
        kept = matmul(self.factor[indices], low_rank_root.latent_root(*dropped))
        return LowRankPlusDiagonal(kept, self.diag[indices])

    @whole_batch(2)
    def positive_step(self, tangent: "LowRankPlusDiagonal") -> "LowRankPlusDiagonal":
        # Zero is a valid variance here, and from it a step can only lead up.
        step = jnp.where((self.diag == 0) & (tangent.diag.real < 0), 0, tangent.diag)
        return LowRankPlusDiagonal(self.factor + tangent.factor, step_entries(self.diag, step))


@final
class _WideRoot(AbstractMatrix):
    """[diag(deviations), U], which needs no factorisation."""

    factor: Array
    deviations: Array

    leaf_ranks = {"factor": 2, "deviations": 1}
    conjugates_by_field = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        n, rank = self.factor.shape[-2:]
        return n, n + rank

    def to_dense(self) -> Array:
        return jnp.hstack([diagonal_matrix(self.deviations), self.factor])

    def matmul_columns(self, x: Array) -> Array:
        own, shared = jnp.split(x, [len(self.factor)])
        return self.deviations[:, None] * own + matmul(self.factor, shared)


def thin_parts(A: AbstractMatrix) -> tuple[Array, Array] | None:
    """U and d with A = U Uᴴ + diag(d), if one matrix has that form. U may have no columns."""
    if isinstance(A, LowRankPlusDiagonal):
        return A.factor, A.diag
    if not A.matrix_traits.diagonal:
        return None
    return A.diagonal()[:, None][:, :0], A.diagonal()


def low_rank_precision(cov: Any) -> LowRankPlusDiagonal | None:
    """The precision of a covariance, if that is what it holds, and it is of this type."""
    precision = held_precision(cov)
    return precision if isinstance(precision, LowRankPlusDiagonal) else None


joined_factors = vectorize(lambda u, v: jnp.hstack(align(u, v)), 2, 2)


def _root_as_matrix(root: low_rank_root.Root) -> AbstractMatrix:
    return ThinWithInverse(Thin(*root.matrix), Thin(*root.inverse), root.logdet)


@built_in("add", LowRankPlusDiagonal, AbstractMatrix, BY_CLASS)
def _add_diagonal(A: LowRankPlusDiagonal, B: AbstractMatrix) -> Any:
    if not (B.matrix_traits.diagonal and B.matrix_traits.hermitian):
        return NotImplemented
    return LowRankPlusDiagonal(A.factor, plus(A.diag, B.diagonal()))


@built_in("add", LowRankPlusDiagonal, LowRankPlusDiagonal, BY_CLASS)
def _join_factors(A: LowRankPlusDiagonal, B: LowRankPlusDiagonal) -> AbstractMatrix:
    return LowRankPlusDiagonal(joined_factors(A.factor, B.factor), plus(A.diag, B.diag))


@built_in("congruence", LowRankPlusDiagonal, AbstractMatrix, BY_CLASS)
def _rescale(A: LowRankPlusDiagonal, B: AbstractMatrix) -> Any:
    if not B.matrix_traits.diagonal:
        return NotImplemented
    diag = times(squared_magnitude(B.diagonal()), A.diag)
    return LowRankPlusDiagonal(B.matmul_columns(A.factor), diag)


@built_in("trace_product", LowRankPlusDiagonal, AbstractMatrix, BY_THIN_FACTORS - 1)
def _by_factor(A: LowRankPlusDiagonal, B: AbstractMatrix) -> Plan:
    def ask(B: AbstractMatrix) -> Array:
        return plus(jnp.sum(B.quad_columns(A.factor)), paired(A.diag.real, B.diagonal()))

    return plan_by_thin_factors(ask, B)


# The thin form of an inverse is a difference, which cancels, so the other side's goes first.
@built_in(
    "trace_product", Inverse.of_class(LowRankPlusDiagonal), AbstractMatrix, BY_THIN_FACTORS - 2
)
def _by_inverse_factors(A: Inverse, B: AbstractMatrix) -> Plan:
    def ask(B: AbstractMatrix) -> Array:
        diag, removed, added = in_common_dtype(A.operand)[0]._inverse_terms()
        thin = jnp.sum(B.quad_columns(added)) - jnp.sum(B.quad_columns(removed))
        return plus(thin, paired(diag, B.diagonal()))

    return plan_by_thin_factors(ask, B)


def _pushforward(x: LowRankPlusDiagonal, t: LowRankPlusDiagonal) -> Any:
    return Sum((Thin(t.factor, x.factor.conj(), t.diag), Thin(x.factor, t.factor.conj())))


register(
    LowRankPlusDiagonal,
    mask=lambda g: LowRankPlusDiagonal(g.factor, cast(g.diag.real, g.diag.dtype)),
    shortcuts=Shortcuts(pushforward=_pushforward),
)
