"""B A Bᵀ as a product, for the masks and the observations of an `Estimated`."""

from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, align_batches
from tangents.core.exporting import register_for_export
from tangents.kernels.arrays import symmetric_part
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.pairs import congruent, product_of
from tangents.matrices.reading.inputs import common_dtype
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sums.matrix import Sum


@final
class Mapped(AbstractMatrix):
    """`outer` times `matrix` times the transpose of `outer`."""

    matrix: AbstractMatrix
    outer: AbstractMatrix
    leaf_ranks = {"matrix": 2, "outer": 2}
    covariance_fields = ("matrix",)
    matrix_traits = Traits(hermitian=True, symmetric=True, may_be_singular=True)

    def __init__(self, matrix: AbstractMatrix, outer: AbstractMatrix):
        self.matrix, self.outer = align_batches([matrix, outer], [MATRIX, MATRIX])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.outer.matrix_shape[0], self.outer.matrix_shape[0]

    @property
    def dtype(self) -> np.dtype:
        return common_dtype(self)

    def cost_of(self, method: str) -> Cost:
        if method == "diagonal" and self.outer.matrix_traits.diagonal:
            return self.matrix.cost_of(method)
        if method == "matmul_columns":
            return self.matrix.cost_of(method)
        return self._cost_of_default(method)

    def to_dense(self) -> Array:
        return symmetric_part(self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype)))

    def matmul_columns(self, x: Array) -> Array:
        inner = self.matrix.matmul_columns(self.outer.transpose().matmul_columns(x))
        return self.outer.matmul_columns(inner)

    def diagonal(self) -> Array:
        if not self.outer.matrix_traits.diagonal:
            return super().diagonal()
        return self.outer.diagonal() * self.matrix.diagonal() * self.outer.diagonal()


def mapped(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    """B A Bᵀ. Under a diagonal B, the noise in a sum stays a diagonal term of its own."""
    if not B.matrix_traits.diagonal:
        return Mapped(A, B)

    def one(term: AbstractMatrix) -> AbstractMatrix:
        if isinstance(term, Mapped) and term.outer.matrix_traits.diagonal:
            return Mapped(term.matrix, product_of(B, term.outer))
        return congruent(term, B) if term.matrix_traits.diagonal else Mapped(term, B)

    return Sum(*map(one, A.summands()))


def multiple(A: AbstractMatrix, factor: Array, root: Array) -> AbstractMatrix:
    """`positive_multiple`, which forms no part that lacks its own."""
    if isinstance(A, Sum):
        return A.map_parts(lambda term: multiple(term, factor, root))
    if isinstance(A, Mapped):
        return Mapped(multiple(A.matrix, factor, root), A.outer)
    if all(as_matrix(part).implements("positive_multiple") for part in innermost_parts(A)):
        return A.positive_multiple(factor, root)
    return Mapped(A, ScaledIdentity(root, A.matrix_shape[0]))


register_for_export("tangents", [Mapped])
