"""A positive definite matrix, stored as its Cholesky factor."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.structural import Structural
from tangents.kernels.arrays import (
    adjoint,
    cast,
    diagonal,
    matmul,
    nan_unless,
    squared_magnitude,
    times,
)
from tangents.matrices.base import AbstractMatrix, AbstractPDMatrix
from tangents.matrices.diagonal import Diagonal
from tangents.matrices.inputs import as_field
from tangents.matrices.operands import as_matrix, as_operand, require_square
from tangents.matrices.triangular import Triangular


@final
class Cholesky(AbstractPDMatrix):
    """L Lᴴ, where L is the lower triangle of `factor`, of shape `(..., n, n)`.

    The diagonal may have either sign. The root for whitening and sampling is L as stored.
    """

    factor: Array

    leaf_ranks = {"factor": 2}
    _is_builtin = True

    def __init__(self, factor: Any):
        if isinstance(factor, AbstractMatrix):  # such as what `cholesky` returns
            factor = factor._dense() if getattr(factor, "lower", True) else factor
        self.factor = as_field(factor, "Cholesky's factor, a lower triangle,", "n, n", square=True)

    @classmethod
    def from_matrix(cls, A: Any) -> "Cholesky":
        """Factorise a positive definite array or matrix. The factor is NaN if it is not one."""
        matrix = require_square(as_matrix(as_operand(A, "A")), "Cholesky.from_matrix")
        return cls(matrix._definite().cholesky())

    def to_dense(self) -> Array:
        lower = jnp.tril(self.factor)
        return matmul(lower, adjoint(lower))

    def matmul_columns(self, x: Array) -> Array:
        lower = jnp.tril(self.factor)
        return matmul(lower, matmul(adjoint(lower), x))

    def quad_columns(self, x: Array) -> Array:
        return jnp.sum(squared_magnitude(matmul(adjoint(jnp.tril(self.factor)), x)), axis=0)

    def diagonal(self) -> Array:
        return cast(jnp.sum(squared_magnitude(jnp.tril(self.factor)), axis=1), self.dtype)

    def cholesky(self) -> AbstractMatrix:
        pivots = diagonal(self.factor)
        # A real sign is exact. JAX takes a complex one to have no derivative, which is wrong.
        real = not jnp.iscomplexobj(pivots)
        phase = jnp.sign(pivots) if real else times(pivots.conj(), 1 / jnp.abs(pivots))
        return Triangular(jnp.tril(self.factor) * phase[None])

    def root(self) -> AbstractMatrix:
        return Triangular(self.factor)

    @property
    def _size(self) -> tuple[int, int]:
        return self.factor.shape[-2], self.factor.shape[-1]

    @property
    def _stores_dense(self) -> bool:
        return True

    def _definite(self) -> AbstractMatrix:
        finite = jnp.all(jnp.isfinite(jnp.tril(self.factor)), axis=(-2, -1))
        ok = finite & jnp.all(diagonal(self.factor) != 0, axis=-1)
        return Cholesky(nan_unless(ok[..., None, None], self.factor))

    def _scaled(self, factor: Array) -> AbstractMatrix:
        return Cholesky(times(jnp.sqrt(factor)[..., None, None], jnp.tril(self.factor)))

    def _logdet_gradient(self) -> Any:
        return Structural(factor=Diagonal(2 / diagonal(self.factor)))
