"""The base of positive definite types, whose defaults go through a root."""

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, matmul, nan_unless, squared_magnitude
from tangents.kernels.linalg.triangular import has_clear_pivots
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost, trace_member
from tangents.matrices.abstract.overrides import per_matrix
from tangents.matrices.abstract.traits import Traits


class AbstractPDMatrix(AbstractMatrix):
    """The base of positive definite types.

    Solves and determinants go through `root`, and are NaN if the matrix has none.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Correlation(tg.AbstractPDMatrix):
        ...     rho: jax.Array
        ...     def to_dense(self):
        ...         return jnp.array([[1, self.rho], [self.rho, 1]])
        >>> float(tg.logdet(Correlation(jnp.array(2.0))))
        nan
    """

    _holds_defaults = True

    @property
    def matrix_traits(self) -> Traits:
        return Traits(definite=True)

    def _cost_of_default(self, method: str) -> Cost:
        by_inverse = method == "solve_columns" and self.implements("inverse_form")
        by_root = method in ("matmul_columns", "solve_columns", "logdet") and not by_inverse
        if not (by_root and self.implements("root", "cholesky")):
            return super()._cost_of_default(method)
        found = []

        def ask_root(A: AbstractMatrix) -> None:
            root = A.root()
            # A root of the same class would hand the work to its own root, without end.
            found.append(Cost.DENSE if type(root) is type(A) else root.cost_of(method))

        trace_member(ask_root, self)
        return max(self.cost_of("root"), *found)

    def _has_own_logdet(self) -> bool:
        return self.implements("logdet", "root", "cholesky")

    def _has_structured_root(self) -> bool:
        own = self.implements("root", "cholesky")
        return own and self._cost_of_default("matmul_columns") is not Cost.DENSE

    @per_matrix(2)
    def matmul_columns(self, x: Array) -> Array:
        if not self._has_structured_root():
            return super().matmul_columns(x)
        root = self.root()
        return root.matmul_columns(root.conjugate_form().transpose().matmul_columns(x))

    @per_matrix(2)
    def solve_columns(self, x: Array) -> Array:
        inverse = self.inverse_form() if self.implements("inverse_form") else None
        if inverse is not None:
            return inverse.matmul_columns(x)
        root = self.root()
        return root.conjugate_form().transpose().solve_columns(root.solve_columns(x))

    def invquad_columns(self, x: Array) -> Array:
        if self.implements("solve_columns", "inverse_form"):
            return super().invquad_columns(x)
        return jnp.sum(squared_magnitude(self.root().solve_columns(x)), axis=0)

    def logdet(self) -> Array:
        root = self.root()
        if self.implements("root", "cholesky"):
            return 2 * root.logdet()
        return nan_unless(has_clear_pivots(root.to_dense()), 2 * root.logdet())

    def inverse_diagonal(self) -> Array:
        own = self.implements("inverse_bands", "inverse_entries", "inverse_form", "solve_columns")
        if own or self.cost_of("solve_columns") is not Cost.DENSE:
            return super().inverse_diagonal()
        return jnp.sum(squared_magnitude(self.root().inverse_dense()), axis=0).astype(self.dtype)

    def inverse_dense(self) -> Array:
        if self.implements("solve_columns", "inverse_form"):
            return super().inverse_dense()
        inverse_root = self.root().inverse_dense()
        return matmul(adjoint(inverse_root), inverse_root)
