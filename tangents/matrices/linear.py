"""What the types with a single, linearly stored field have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import times
from tangents.kernels.units import in_units, unit_of_matrix
from tangents.matrices.base import AbstractMatrix, Balanced


class AbstractLinearMatrix(AbstractMatrix):
    """The embedding is linear, and no two stored numbers reach the same entry unequally."""

    _is_builtin = True

    @property
    def _is_linear(self) -> bool:
        return True

    @property
    def _fields_are_entries(self) -> bool:
        return True

    @property
    def _is_real(self) -> bool:
        return not jnp.issubdtype(self.dtype, jnp.complexfloating)

    def _per_entry(self) -> Any:
        """(JᴴJ)⁺ applied to these fields: each number over the count of entries that it fills."""
        return self

    def _as_direction(self) -> AbstractMatrix:
        """J applied to these fields, in a class that claims nothing about them."""
        return self

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        (rank,) = self.leaf_ranks.values()
        return jax.tree.map(lambda x: times(factor[(..., *[None] * rank)], x), self)


class AbstractDenseMatrix(AbstractLinearMatrix):
    matrix: Array

    leaf_ranks = {"matrix": 2}

    @property
    def _size(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def _stores_dense(self) -> bool:
        return True

    def _unmirrored(self) -> Array:
        return self.matrix if self._is_hermitian else self.to_dense()

    def _balanced(self) -> Balanced:
        unit = unit_of_matrix(self.to_dense())
        return Balanced.of(jax.tree.map(lambda a: in_units(a, unit), self), unit)
