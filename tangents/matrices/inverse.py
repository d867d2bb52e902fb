"""The inverse of a matrix, never formed."""

from collections.abc import Callable
from dataclasses import replace
from types import GenericAlias
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core.conversions import project_tangent
from tangents.core.kinds import Natural
from tangents.core.registry import Shortcuts, register
from tangents.core.structural import Structural
from tangents.kernels.arrays import cast, matmul
from tangents.kernels.units import reciprocal
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike, has_dense_logdet
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.costs import MIRRORED, Cost
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.pairs import congruent, structured_product
from tangents.matrices.dispatch.table import BY_CLASS, LAST_RESORT, built_in
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result, require_square


@final
class Inverse(AbstractComposite):
    """The inverse of `operand`, an array or any matrix type. As a covariance, the precision form.

    Its root for whitening and sampling is R⁻ᴴ, where R is the operand's.

    Examples:
        >>> import tangents as tg
        >>> tg.solve(tg.Inverse([[2, 1], [1, 2]]), [1, 0]).tolist()
        [2.0, 1.0]
    """

    operand: Any

    leaf_ranks = {"operand": 2}
    has_direct_solve = True

    def __init__(self, operand: MatrixLike):
        require_one_order(both_axes("The operand", operand))
        self.operand = as_operand(operand, "Inverse's operand")
        require_square(self._inner, "Inverse")

    @classmethod
    def of_class(cls, operand: type) -> GenericAlias:
        """For `register_pair`: what matches the inverses of this class, and no others."""
        return GenericAlias(cls, operand)

    @property
    def _inner(self) -> AbstractMatrix:
        return as_matrix(self.operand)

    def to_dense(self) -> Array:
        return self._inner.inverse_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._inner.solve_columns(x)

    def solve_columns(self, x: Array) -> Array:
        return self._inner.matmul_columns(x)

    def quad_columns(self, x: Array) -> Array:
        return self._inner.invquad_columns(x)

    def invquad_columns(self, x: Array) -> Array:
        return self._inner.quad_columns(x)

    def logdet(self) -> Array:
        return -self._inner.logdet()

    def diagonal(self) -> Array:
        return self._inner.inverse_diagonal()

    def inverse_diagonal(self) -> Array:
        return self._inner.diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._inner.inverse_entries(rows, columns)

    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        return self._inner.entries(rows, columns)

    def lower_bands(self, width: int) -> Array:
        return self._inner.inverse_bands(width)

    def inverse_bands(self, width: int) -> Array:
        return self._inner.lower_bands(width)

    def root(self) -> AbstractMatrix:
        return Inverse(as_result(self._inner.root().conjugate_form().transpose()))

    def smooth_root(self) -> AbstractMatrix:
        return Inverse(as_result(self._inner.smooth_root().conjugate_form().transpose()))

    @property
    def stored_parts(self) -> list[PyTree]:
        return [self.operand]

    def with_parts(self, parts: list[PyTree]) -> "Inverse":
        return Inverse(*parts)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._inner.matrix_shape

    @property
    def matrix_traits(self) -> Traits:
        dense = self._inner.matrix_traits.stores_dense
        return replace(
            super().matrix_traits, stores_dense=dense, may_be_singular=holds_improper(self)
        )

    def cost_of(self, method: str) -> Cost:
        if method in ("cholesky", "trace"):
            return super().cost_of(method)
        return self._inner.cost_of(MIRRORED.get(method, method))

    def inverse_dense(self) -> Array:
        return self._inner.to_dense()

    @whole_batch()
    def inverse_form(self) -> AbstractMatrix:
        return self._inner

    def semidefiniteness(self) -> Array:
        if holds_improper(self):
            return self._inner.semidefiniteness()
        return jnp.isfinite(definite(self._inner).logdet())

    @whole_batch()
    def balanced_form(self) -> Balanced:
        matrix, unit, total = self._inner.balanced_form()
        return Balanced(Inverse(as_result(matrix)), -unit, -total)

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.map_parts(
            lambda part: part.positive_multiple(reciprocal(factor), reciprocal(root))
        )

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        if (form := unwrap_inverse(self)) is not self:
            return form.marginal_form(indices)
        precision = self._inner.marginal_precision(indices)
        return None if precision is None else Inverse(as_result(precision))

    def log_volume(self, inverted: bool) -> Array | None:
        return self._inner.log_volume(not inverted)

    @whole_batch()
    def logdet_cotangent(self) -> PyTree:
        if not isinstance(self.operand, AbstractMatrix):
            return Natural(self.inverse_dense().T)
        return Structural(operand=-self.operand.logdet_cotangent())


def inverted(A: AbstractMatrix) -> AbstractMatrix:
    """A⁻¹: its `inverse_form` if it has one, or else an `Inverse`.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import inverted
        >>> inverted(tg.Diagonal([2, 4])).diag.tolist()
        [0.5, 0.25]
    """
    form = A.inverse_form()
    return Inverse(A) if form is None else form


def unwrap_inverse(A: AbstractMatrix) -> AbstractMatrix:
    """The same matrix, with an inverse moved inside its operand if that has an `inverse_form`."""
    form = A._inner.inverse_form() if isinstance(A, Inverse) else None
    return A if form is None else unwrap_inverse(form)


def held_precision(A: Any) -> AbstractMatrix | None:
    """A⁻¹, if that is where the structure is. Otherwise `None`.

    That is so for an `Inverse`, and for any type whose `inverse_form` has a fast `logdet` and does
    not lead back by an `inverse_form` of its own.
    """
    if isinstance(A, Inverse):
        return A._inner
    if not isinstance(A, AbstractMatrix) or A.stored_parts or A.matrix_traits.may_be_singular:
        return None
    form = None if A.matrix_traits.diagonal else A.inverse_form()
    if form is None or has_dense_logdet(form) or form.implements("inverse_form"):
        return None
    return form


def holds_inverse(A: Any) -> bool:
    """Whether it is an `Inverse`, or is built from one. Such a matrix cannot turn singular."""
    parts = A.stored_parts if isinstance(A, AbstractMatrix) else []
    return isinstance(A, Inverse) or any(map(holds_inverse, parts))


def _once_opened(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def rule(A: AbstractMatrix, B: AbstractMatrix) -> Any:
        a, b = unwrap_inverse(A), unwrap_inverse(B)
        result = None if a is A and b is B else operation(a, b)
        return NotImplemented if result is None else result

    return rule


built_in("matmul", AbstractMatrix, AbstractMatrix)(_once_opened(structured_product))
built_in("trace_product", AbstractMatrix, AbstractMatrix)(_once_opened(plan_trace))


@built_in("solve", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _multiply_by_inverse(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    product = structured_product(Inverse(A), B)
    return NotImplemented if product is None else product


@built_in("congruence", Inverse, AbstractMatrix, BY_CLASS)
def _rescale_precision(A: Inverse, B: AbstractMatrix) -> Any:
    if not B.matrix_traits.diagonal:
        return NotImplemented
    return Inverse(as_result(congruent(A._inner, Diagonal(reciprocal(B.diagonal()).conj()))))


def _fit(x: Inverse, direction: Any) -> Any:
    """d(A⁻¹) = −A⁻¹ dA A⁻¹, which can be undone where it maps A's tangents onto themselves."""
    inner = x._inner
    traits = inner.matrix_traits
    if traits.diagonal and traits.linear:
        moved = project_tangent(x.operand, Natural(direction))
        return Inverse(jax.tree.map(lambda a, t: -a * a * t, x.operand, moved))
    if not traits.stores_dense or traits.triangle or inner.stored_parts:
        return NotImplemented
    dense = inner.to_dense()
    target = cast(as_matrix(direction).checked_dense(), x.dtype)
    return Inverse(project_tangent(x.operand, -matmul(dense, matmul(target, dense))))


register(Inverse, shortcuts=Shortcuts(project_tangent=_fit))


def precision_of(cov: AbstractMatrix) -> AbstractMatrix:
    return unwrap_inverse(inverted(cov))
