"""The factorisation of a definite matrix B of any type, plus U Uᵀ, by Woodbury's identity."""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.kernels.arrays import (
    diagonal,
    in_any_member,
    matmul,
    plus,
    squared_magnitude,
    symmetric_part,
)
from tangents.kernels.linalg.triangular import cholesky, solve_cholesky, solve_triangular
from tangents.kernels.units import sum_of_logs
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.factorised import (
    AbstractWithOwnProducts,
    faults_of,
    has_solves,
    on_real_columns,
)
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.status import Fault, Status

_SINGULAR_BASE = Fault(
    "This Sum is solved through its terms that are not of low rank, and those are singular by "
    "themselves. Add noise to them, or wrap the Sum in Estimated."
)


@final
class FactorisedSum(AbstractWithOwnProducts):
    """A `Sum` that has that form. It costs two solves with B for each column of U.

    The matrix I + Uᵀ B⁻¹ U has the square of a condition number. So the first solves only find a T
    that makes Tᵀ (I + Uᵀ B⁻¹ U) T nearly I, and the work is done on V = U T.
    """

    base: AbstractMatrix  # B, factorised
    turn: Array  # T, which is triangular, and has no derivative
    thin: Array  # V
    solved: Array  # B⁻¹ V
    inner: Array  # the Cholesky factor of Tᵀ T + Vᵀ B⁻¹ V
    leaf_ranks = {"matrix": 2, "valid": 0, "base": 2, "turn": 2, "thin": 2, "solved": 2, "inner": 2}
    matrix_traits = Traits(definite=True, symmetric=True)

    @classmethod
    def of(cls, matrix: AbstractMatrix, base: AbstractMatrix, thin: Array) -> "FactorisedSum":
        base = factorise(base).matrix

        def factorised(base: AbstractMatrix, thin: Array, turn: Array) -> tuple[Array, Array]:
            solved = base.solve_columns(thin)
            return solved, cholesky(matmul(turn.T, turn) + symmetric_part(matmul(thin.T, solved)))

        identity = jnp.eye(thin.shape[1], dtype=thin.dtype)
        rough = factorised(held_fixed(base), held_fixed(thin), identity)[1]
        turn = solve_triangular(rough, identity).T
        solved, inner = factorised(base, thin := matmul(thin, turn), turn)
        valid = has_solves(base) & jnp.all(jnp.isfinite(inner))
        return cls(matrix, valid, base, turn, thin, solved, inner)

    def faults(self) -> Status:
        return faults_of(self.base) + _SINGULAR_BASE.unless(has_solves(self.base))

    def cost_of(self, method: str) -> Cost:
        return (
            self.matrix.cost_of(method)
            if self.implements(method)
            else self._cost_of_default(method)
        )

    def _regress(self, x: Array) -> tuple[Array, Array]:
        """The z that minimises zᵀ z + rᵀ B⁻¹ r, and the residual r = x − U z."""
        z = solve_cholesky(self.inner, matmul(self.solved.T, x))
        return matmul(self.turn, z), x - matmul(self.thin, z)

    def solve_columns(self, x: Array) -> Array:
        """Woodbury's rounding is that of B times that of the inner matrix, so it is refined once.

        For the same reason, derivatives come from the sum's products, and not from these steps.
        """
        fixed = held_fixed(self)

        def once(x: Array) -> Array:
            return fixed.base.solve_columns(fixed._regress(x)[1])

        def refined(product: Callable[[Array], Array], x: Array) -> Array:
            return (first := once(x)) + once(x - product(first))

        return on_real_columns(
            lambda x: lax.custom_linear_solve(
                self.matrix.matmul_columns, x, refined, symmetric=True
            ),
            x,
        )

    def invquad_columns(self, x: Array) -> Array:
        """That minimum, whose two terms are positive, where Woodbury's own would cancel."""
        z, residual = self._regress(x)
        return plus(jnp.sum(squared_magnitude(z), axis=0), self.base.invquad_columns(residual))

    def logdet(self) -> Array:
        return balanced_logdet(self.base) + 2 * sum_of_logs(
            diagonal(self.inner) / diagonal(self.turn)
        )

    def inverse_diagonal(self) -> Array:
        """B's, less what U removes. That takes n solves instead if most of an entry is removed.

        The difference's derivative would lose the square of the digits that its value does.
        """
        of_base, removed = self.base.inverse_diagonal(), solve_triangular(self.inner, self.solved.T)
        found = of_base - jnp.sum(removed * removed, axis=0)
        cancels = in_any_member(jnp.any(found < of_base / 16))
        return lax.cond(cancels, lambda: self.inverse_bands(0)[0], lambda: found)

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self
