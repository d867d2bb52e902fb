"""A low-rank matrix plus a diagonal one, and its square root. Everything costs O(n k²)."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import pad
from tangents.core.errors import TangentError, require_formable
from tangents.core.structural import Structural
from tangents.kernels import low_rank, low_rank_root
from tangents.kernels.arrays import adjoint, cast, matmul, nan_unless, squared_magnitude, times
from tangents.kernels.orthonormal import orthonormalise
from tangents.kernels.units import power_of_two, unit_of_variance
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix, Balanced, per_matrix
from tangents.matrices.inputs import as_field, common_dtype, with_precision
from tangents.matrices.labels import require_one_order
from tangents.matrices.thin import Thin, ThinWithInverse
from tangents.matrices.triangular import Triangular


@final
class LowRankPlusDiagonal(AbstractPDMatrix):
    """U Uᴴ + diag, for a `factor` U of shape `(..., n, k)` and a `diag` of shape `(..., n)`.

    It is valid whenever `diag` ≥ 0 and the sum is positive definite.

    The root for whitening and sampling is D^(1/2) (I + W (I + M)⁻¹ Wᴴ), where D is the
    diagonal, W = D^(-1/2) U, and M is the Cholesky factor of I + Wᴴ W. Where an entry of `diag` is
    zero, the root is a limit of that, and has no derivative in that entry.
    """

    factor: Array
    diag: Array

    leaf_ranks = {"factor": 2, "diag": 1}
    _is_builtin = True

    def __init__(self, factor: Any, diag: Any):
        require_one_order({"The factor's rows": (factor, 0), "diag": (diag, -1)})
        factor = as_field(factor, "LowRankPlusDiagonal's factor", "n, k")
        diag = as_field(diag, "LowRankPlusDiagonal's diag", "n")
        if factor.shape[-2] != diag.shape[-1]:
            raise TangentError(
                f"LowRankPlusDiagonal needs a factor (..., n, k) and a diag (..., n), but got "
                f"{factor.shape} and {diag.shape}. If the factor is (k, n), transpose it."
            )
        fields = with_precision([factor, diag], common_dtype([factor, diag]))
        self.factor, self.diag = pad(fields, [2, 1])

    @per_matrix()
    def _thin(self) -> Thin:
        return Thin(self.factor, self.factor.conj(), cast(self.diag.real, self.dtype))

    def _inverse_terms(self) -> tuple[Array, Array, Array]:
        """d, B and Z, for which the inverse of one matrix is diag(d) − B Bᴴ + Z Zᴴ."""
        parts = low_rank.split_for_entries(self.factor, self.diag)
        diag = cast(times(parts.kept, parts.weights * parts.weights), self.dtype)
        return diag, parts.weighted(parts.basis), parts.weighted(parts.added_factor())

    def to_dense(self) -> Array:
        return self._thin().to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._thin().matmul_columns(x)

    def solve_columns(self, x: Array) -> Array:
        parts = low_rank.split(self.factor, self.diag)
        return parts.weighted(parts.regress(parts.weighted(x)).solved)

    def quad_columns(self, x: Array) -> Array:
        along = squared_magnitude(matmul(adjoint(self.factor), x))
        # Multiplied in this order, no product leaves the range unless the result does.
        own = (times(self.diag.real[:, None], x) * x.conj()).real
        return jnp.sum(along, 0) + jnp.sum(own, 0)

    def invquad_columns(self, x: Array) -> Array:
        parts = low_rank.split(self.factor, self.diag)
        return parts.regress(parts.weighted(x)).squares

    def logdet(self) -> Array:
        return low_rank.split(self.factor, self.diag).logdet()

    def diagonal(self) -> Array:
        return self._thin().diagonal()

    def inverse_diagonal(self) -> Array:
        parts = low_rank.split_for_entries(self.factor, self.diag)
        return cast(parts.inverse_diagonal() * parts.weights * parts.weights, self.dtype)

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._thin().entries(rows, columns)

    def cholesky(self) -> AbstractMatrix:
        # From U itself: forming U Uᴴ would round a small diagonal away.
        require_formable(self._size, self)
        balanced: Any = self._balanced()
        fields = adjoint(balanced.matrix.factor), balanced.matrix.diag.real
        factor = power_of_two(balanced.unit, self.dtype)[:, None] * orthonormalise(*fields).factor
        return Triangular(nan_unless(jnp.isfinite(self.logdet()), factor))

    def root(self) -> AbstractMatrix:
        return _as_matrix(low_rank_root.sampling_root(self.factor, self.diag))

    def _smooth_root(self) -> AbstractMatrix:
        return _as_matrix(low_rank_root.smooth_root(self.factor, self.diag))

    @property
    def _size(self) -> tuple[int, int]:
        return self.diag.shape[-1], self.diag.shape[-1]

    def _inverse_dense(self) -> Array:
        diag, removed, added = self._inverse_terms()
        return Thin(-removed, removed.conj(), diag).to_dense() + matmul(added, adjoint(added))

    def _inverse_entries(self, rows: Array, columns: Array) -> Array:
        diag, removed, added = self._inverse_terms()
        terms = Thin(-removed, removed.conj(), diag), Thin(added, added.conj())
        return terms[0].entries(rows, columns) + terms[1].entries(rows, columns)

    def _is_semidefinite(self) -> Array:
        return jnp.all((self.diag.real >= 0) & jnp.isfinite(self.diagonal()))

    def _balanced(self) -> Balanced:
        unit = unit_of_variance(self.diagonal())
        scale = power_of_two(-unit, self.diag.real.dtype)
        fields = times(scale[:, None], self.factor), times(scale * scale, self.diag)
        return Balanced.of(LowRankPlusDiagonal(*fields), unit)

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        return LowRankPlusDiagonal(
            times(root[..., None, None], self.factor), times(factor[..., None], self.diag)
        )

    def _logdet_gradient(self) -> Any:
        factor, diag = low_rank.logdet_gradient(self.factor, self.diag)
        return Structural(factor=factor, diag=diag)


def _as_matrix(root: low_rank_root.Root) -> AbstractMatrix:
    return ThinWithInverse(Thin(*root.matrix), Thin(*root.inverse), root.logdet)
