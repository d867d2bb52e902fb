"""The factorisation of a dense covariance of a definite type, whose values may be singular.

Such a Gaussian has no density. But it can be sampled, mapped and conditioned on noisy data, and
that is what users do with a smooth kernel, or with a variance that their optimiser took to zero.
"""

from dataclasses import replace
from typing import final

from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.kernels.arrays import nan_unless
from tangents.kernels.linalg.triangular import solve_cholesky
from tangents.kernels.units import in_units, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dense.kernels.lifted import lifted_cholesky, moving_factor, moving_root
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.reading.operands import as_matrix


@final
class FactorisedDense(AbstractChecked):
    """A `PDMat` with the factor of `lifted_cholesky`. It is `valid` if it is semidefinite."""

    factor: Array
    is_definite: Array

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 2, "is_definite": 0}

    @classmethod
    def of(cls, matrix: PDMat) -> "FactorisedDense":
        found = vectorize(lambda A: lifted_cholesky(A.to_dense()), MATRIX)(matrix)
        return cls(matrix, found.is_semidefinite, found.factor, found.is_definite)

    def cost_of(self, method: str) -> Cost:
        return Cost.DENSE

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def logdet(self) -> Array:
        return nan_unless(self.is_definite, 2 * self.cholesky().logdet())

    def cholesky(self) -> AbstractMatrix:
        return Triangular(nan_unless(self.valid, moving_factor(self.to_dense(), self.factor)))

    def smooth_root(self) -> AbstractMatrix:
        return as_matrix(nan_unless(self.valid, moving_root(self.to_dense(), self.factor)))

    def solve_columns(self, x: Array) -> Array:
        return solve_cholesky(self.cholesky().to_dense(), x)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_variance(self.matrix.diagonal())
        matrix = PDMat(in_units(self.matrix.matrix, unit))
        factor = power_of_two(-unit, self.dtype)[:, None] * self.factor
        return Balanced.of(replace(self, matrix=matrix, factor=factor), unit)
