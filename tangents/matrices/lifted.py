"""A covariance of a definite type whose values may be singular, in a form that has roots.

Such a Gaussian has no density. But it can be sampled, mapped and conditioned on noisy data, and
that is what users do with a smooth kernel, or with a variance that their optimiser took to zero.
"""

from dataclasses import replace
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.kernels.arrays import nan_unless
from tangents.kernels.dense.lifted import lifted_cholesky, moving_factor, moving_root
from tangents.kernels.dense.triangular import solve_cholesky
from tangents.kernels.units import in_units, power_of_two, unit_of_variance
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Cholesky,
    Inverse,
    Kronecker,
    LowRankPlusDiagonal,
    PDMat,
    SparseSymmetric,
)
from tangents.matrices.abstract.base import Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.equivalents import factorised
from tangents.matrices.reading.operands import as_matrix, require_square
from tangents.matrices.triangular import Triangular


@final
class LiftedDense(AbstractChecked):
    """A `PDMat` with the factor of `lifted_cholesky`. It is `valid` if it is semidefinite."""

    factor: Array
    is_definite: Array

    leaf_ranks = {"matrix": 2, "valid": 0, "factor": 2, "is_definite": 0}

    @classmethod
    def of(cls, matrix: PDMat) -> "LiftedDense":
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


def with_roots(cov: AbstractMatrix) -> AbstractMatrix:
    """`factorised`, for work that needs no density. Its `semidefiniteness` says if it is valid."""
    traits = cov.matrix_traits
    if isinstance(cov, Inverse) and not traits.may_be_singular:
        return factorised(_with_finite_precision(cov))
    if isinstance(cov, BlockDiagonal | Kronecker):
        return cov.map_parts(lambda part: with_roots(require_square(part, "A covariance")))
    if traits.may_be_singular or isinstance(cov, AbstractDiagonal | Cholesky):
        return cov
    form = factorised(cov)
    return LiftedDense.of(form) if isinstance(form, PDMat) else form


def _with_finite_precision(cov: Inverse) -> Inverse:
    """A precision holds a variance of zero as infinity. This reads it as the least that serves."""
    if not isinstance(cov.operand, SparseSymmetric | LowRankPlusDiagonal):
        return cov
    largest = jnp.finfo(cov.dtype).max / 64
    return jax.tree.map(lambda x: jnp.where(x == jnp.inf, largest, x), cov)
