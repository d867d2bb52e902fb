"""A dense covariance that may be singular."""

from dataclasses import replace
from typing import final

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from tangents.core.registry import register
from tangents.kernels.arrays import hermitian_part, nan_unless
from tangents.kernels.linalg.rank import has_root, is_singular, sampling_root
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.spectral import function_rule
from tangents.matrices.dense.symmetric import Hermitian, Symmetric
from tangents.matrices.dispatch.pairs import congruent
from tangents.matrices.dispatch.table import BY_FORMING, LAST_RESORT, built_in
from tangents.matrices.reading.inputs import ArrayInput, as_field, as_indices
from tangents.matrices.reading.operands import as_matrix, formed_sum


@final
class Semidefinite(Symmetric):
    """The Hermitian part of `matrix`, of shape `(..., n, n)`: a covariance that may be singular.

    Its Gaussian can be sampled, mapped, marginalised and conditioned. Where it is singular to
    working precision, it has no density, entropy or KL divergence. The root for sampling is the
    Cholesky factor of a set of independent coordinates, extended to the others. It has derivatives
    only along changes that keep the rank.

    Examples:
        >>> import jax, tangents as tg
        >>> x = tg.MvNormal(0, tg.Semidefinite([[1, 2], [2, 4]])).sample(jax.random.key(0))
        >>> bool(x[1] == 2 * x[0])
        True
    """

    def __init__(self, matrix: ArrayInput):
        self.matrix = as_field(matrix, "Semidefinite's matrix", "n, n", square=True)

    @property
    def matrix_traits(self) -> Traits:
        traits = super().matrix_traits
        return replace(traits, hermitian=True, symmetric=is_real(self), may_be_singular=True)

    def to_dense(self) -> Array:
        return hermitian_part(self.matrix)

    def root(self) -> AbstractMatrix:
        return as_matrix(sampling_root(self.to_dense()))

    def semidefiniteness(self) -> Array:
        return has_root(jax.lax.stop_gradient(self).to_dense())

    def covariance_form(self) -> AbstractMatrix:
        return PDMat(nan_unless(~is_singular(self.to_dense()), self.matrix))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        indices = as_indices(indices)
        return Semidefinite(self.matrix[indices][:, indices])

    def positive_step(self, tangent: "Semidefinite") -> "Semidefinite":
        """The nearest semidefinite matrix to the sum, so a variance can reach zero and leave it."""
        total = self.to_dense() + tangent.to_dense()
        return Semidefinite(total - function_rule(total, Partial(_negative_part)))

    def as_direction(self) -> AbstractMatrix:
        return Hermitian(self.matrix)


def _negative_part(x: Array) -> Array:
    return jnp.where(x < 0, x, 0)


@built_in("add", AbstractMatrix, AbstractMatrix, BY_FORMING)
def _add_semidefinite(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    both = A.matrix_traits.may_be_singular and B.matrix_traits.may_be_singular
    return Semidefinite(formed_sum(A, B)) if both else NotImplemented


@built_in("congruence", Semidefinite, AbstractMatrix, LAST_RESORT)
def _stay_semidefinite(A: Semidefinite, B: AbstractMatrix) -> AbstractMatrix:
    return Semidefinite(congruent(Hermitian(A.matrix), B).matrix)


register(Semidefinite, mask=lambda g: jax.tree.map(hermitian_part, g))
