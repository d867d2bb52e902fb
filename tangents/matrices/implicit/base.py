"""A covariance that is a base of any type, plus a signed correction of low rank."""

import abc
from operator import attrgetter
from typing import Any, ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import require_formable
from tangents.kernels.arrays import nan_unless, symmetric_part
from tangents.kernels.indexing import identity_columns
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.reading.inputs import as_indices, common_dtype
from tangents.matrices.reading.operands import as_matrix


class AbstractImplicit(AbstractMatrix):
    """The base of `Conditioned` and `Restricted`, which form no n × n array unless asked to.

    The correction takes variance away, and that subtraction can cancel. So each subclass applies it
    in its own safest way, and a variance that has lost its digits is NaN.

    Attributes:
        base_field: The name of the field that holds the base.
        lost_digits: What to say of such a variance.
    """

    base_field: ClassVar[str]
    lost_digits: ClassVar[Fault]
    has_direct_solve = True

    @abc.abstractmethod
    def normals_per_draw(self) -> int:
        """How many standard normal numbers one draw takes, for one matrix."""

    @abc.abstractmethod
    def draws_from(self, normals: Array) -> Array:
        """Draws of the base, with the correction made to each, for columns of such numbers."""

    def block_on(self, indices: Array, chosen: Array) -> Array:
        """Its rows and columns at `indices`, given those columns of the identity."""
        return self.matmul_columns(chosen)[indices]

    @property
    def base(self) -> Any:
        return getattr(self, self.base_field)

    def with_base(self, base: Any) -> Self:
        return eqx.tree_at(attrgetter(self.base_field), self, base)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return as_matrix(self.base).matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return common_dtype(self)

    def to_dense(self) -> Array:
        return symmetric_part(self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype)))

    def root(self) -> AbstractMatrix:
        return self.sampling_root() if self.matrix_traits.may_be_singular else self.cholesky()

    def sampling_root(self) -> AbstractMatrix:
        return PathwiseRoot(self)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        n, indices = self.matrix_shape[0], as_indices(indices).astype(int)
        require_formable((n, len(indices)), self)
        chosen = identity_columns(n, indices, self.dtype)
        block = nan_unless(
            ~jnp.any(jnp.isnan(self.quad_columns(chosen))), self.block_on(indices, chosen)
        )
        return Semidefinite(block) if self.matrix_traits.may_be_singular else PDMat(block)


@final
class PathwiseRoot(AbstractMatrix):
    """The wide root that corrects each draw of the base, and so needs no factor of the result."""

    square: AbstractImplicit

    leaf_ranks = {"square": 2}

    @property
    def matrix_shape(self) -> tuple[int, int]:
        row = vectorize(lambda A: jnp.zeros(A.normals_per_draw()), MATRIX)
        return self.square.matrix_shape[0], jax.eval_shape(row, self.square).shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.square.dtype

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[1], dtype=self.dtype))

    def matmul_columns(self, x: Array) -> Array:
        return self.square.draws_from(x)
