"""What the types with a single, linearly stored field have in common."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.kinds import Natural
from tangents.core.projection import project
from tangents.core.registry import Shortcuts, register
from tangents.core.trees import is_inexact
from tangents.kernels.arrays import times
from tangents.kernels.units import in_units, unit_of_matrix
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.steps import step_matrix
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.reading.operands import as_matrix, as_result


class AbstractLinearMatrix(AbstractMatrix):
    """The base of types whose one field holds entries of the matrix, each in one or more places.

    The Jacobian J of such an embedding has orthogonal columns. So `to_natural`, `pushforward` and
    `project_tangent` have closed forms, as do `scale` and the operators `+`, `-` and `*`. A
    subclass declares `leaf_ranks`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from tangents.protocol import AbstractLinearMatrix
        >>> class AntiDiagonal(AbstractLinearMatrix):
        ...     values: jax.Array
        ...     leaf_ranks = {"values": 1}
        ...     def to_dense(self):
        ...         return jnp.flip(jnp.diag(self.values), 1)
        >>> (2 * AntiDiagonal(jnp.ones(2))).values.tolist()
        [2.0, 2.0]
    """

    conjugates_by_field = True

    @property
    def matrix_traits(self) -> Traits:
        return Traits(linear=True)

    def per_entry(self) -> Self:
        """(JᴴJ)⁺ applied to these fields: each number over the count of entries that it fills."""
        return self

    def as_direction(self) -> AbstractMatrix:
        """J applied to these fields, in a class that does not claim to be definite."""
        return self

    def log_volume(self, inverted: bool) -> Array | None:
        return None if inverted else jnp.zeros((), self.dtype)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        (rank,) = self.leaf_ranks.values()
        return jax.tree.map(lambda x: times(factor[(..., *[None] * rank)], x), self)


class AbstractDenseMatrix(AbstractLinearMatrix):
    matrix: Array

    leaf_ranks = {"matrix": 2}
    has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def matrix_traits(self) -> Traits:
        return Traits(linear=True, fields_are_entries=True, stores_dense=True)

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        # The stored array has the same Hermitian part as `to_dense`, without its rounding.
        return as_matrix(self.matrix).covariance_form()

    @whole_batch()
    def balanced_form(self) -> Balanced:
        unit = unit_of_matrix(self.to_dense())
        return Balanced.of(jax.tree.map(lambda a: in_units(a, unit), self), unit)

    def log_volume(self, inverted: bool) -> Array | None:
        if inverted and self.matrix_traits.hermitian:
            return log_volume_of_inverse(self)
        return super().log_volume(inverted)

    def positive_step(self, tangent: Self) -> Self:
        return jax.tree.map(step_matrix, self, tangent)


def log_volume_of_inverse(A: AbstractMatrix) -> Array:
    """log |det| of the map from the lower triangle of a symmetric matrix to that of its inverse."""
    return -(A.matrix_shape[0] + 1) * A.logdet()


def is_real(A: AbstractMatrix) -> bool:
    return not jnp.issubdtype(A.dtype, jnp.complexfloating)


def is_symmetric(A: AbstractMatrix) -> bool:
    return A.matrix_traits.symmetric or (is_real(A) and A.matrix_traits.hermitian)


def adjoint_projection(x: Any, direction: Any) -> Any:
    """Jᴴ V. `project` applies Jᵀ, so both V and its result are conjugated."""
    conjugate = Natural(as_result(as_matrix(direction).conjugate_form()))
    return jax.tree.map(lambda g: g.conj() if is_inexact(g) else g, project(x, conjugate))


register(
    AbstractLinearMatrix,
    shortcuts=Shortcuts(
        project_tangent=lambda x, direction: adjoint_projection(x, direction).per_entry(),
        to_natural=lambda _, g: g.per_entry().as_direction(),
        pushforward=lambda _, t: t.as_direction(),
    ),
)
