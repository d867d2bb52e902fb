"""A sum of matrices of any types, which is never formed."""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, align_batches
from tangents.core.errors import TangentError
from tangents.kernels.arrays import plus
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, may_be_singular
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.costs import Cost, cost_of_parts, trace_member
from tangents.matrices.abstract.definite import marginal_of
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.pairs import structured_congruence
from tangents.matrices.dispatch.table import BY_CLASS, BY_FORMING, BY_PARTS, Plan, built_in
from tangents.matrices.inverse import holds_inverse
from tangents.matrices.reading.inputs import common_dtype
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_result, formed
from tangents.matrices.sums.factor import FactorisedSum
from tangents.matrices.sums.structure import Structure, structure_of

_NO_STRUCTURE = "Its terms have no structure together. Wrap it in Estimated(A, error=…)"
_BY_STRUCTURE = ("solve_columns", "invquad_columns", "logdet", "inverse_diagonal")


@final
class Sum(AbstractComposite):
    """The sum of `terms`, which are arrays or matrices of any types and of one shape.

    Products, the diagonal and samples cost what the terms' do. Solves and `logdet` are exact. They
    use a structure where a sum of covariances has one, such as any definite type plus low rank, and
    are otherwise dense. As a covariance, each term must be semidefinite.

    Examples:
        >>> import tangents as tg
        >>> A = tg.Sum(tg.Toeplitz([2, 1, 0]), tg.LowRank([[1], [1], [1]]))
        >>> round(float(tg.logdet(A)), 4)  # log 8
        2.0794
    """

    terms: list[Any]
    leaf_ranks = {"terms": 2}
    has_direct_solve = True

    def __init__(self, *terms: MatrixLike):
        for axis, name in enumerate(("rows", "columns")):
            require_one_order({f"term {i}'s {name}": (x, -axis) for i, x in enumerate(terms)})
        parts = [as_operand(term, f"Term {i}") for i, term in enumerate(terms)]
        parts = [x for part in parts for x in (part.terms if isinstance(part, Sum) else [part])]
        shapes = [as_matrix(part).matrix_shape for part in parts]
        if len(set(shapes)) != 1:
            raise TangentError(
                f"Sum needs one or more matrices of one shape, as in Sum(A, B), but got {shapes}."
            )
        self.terms = align_batches(parts, [MATRIX] * len(parts))

    @property
    def stored_parts(self) -> list[PyTree]:
        return self.terms

    def with_parts(self, parts: list[PyTree]) -> "Sum":
        return Sum(*parts)

    def summands(self) -> list[AbstractMatrix]:
        return [inner for term in self.matrix_parts for inner in term.summands()]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.matrix_parts[0].matrix_shape

    @property
    def matrix_traits(self) -> Traits:
        parts = [part.matrix_traits for part in self.matrix_parts]
        are_covariances = is_real(self) and all(
            x.taken_as_definite or x.may_be_singular for x in parts
        )
        return Traits(
            hermitian=all(part.hermitian for part in parts),
            taken_as_definite=are_covariances and any(part.taken_as_definite for part in parts),
            may_be_singular=are_covariances,
            solved_as_definite=are_covariances,
        )

    def structure(self) -> Structure | None:
        """That of one matrix, if it has any."""
        return structure_of(self.matrix_parts) if may_be_singular(self) else None

    def _cost_of_structure(self, method: str) -> Cost:
        costs = []

        def ask(A: Sum) -> None:
            found = A.structure()
            costs.append(Cost.DENSE if found is None else found.base.cost_of(method))

        trace_member(ask, self)
        return costs[0]

    def cost_of(self, method: str) -> Cost:
        if method in _BY_STRUCTURE:
            return self._cost_of_structure(method)
        if method == "smooth_root" or not self.implements(method):
            return Cost.DENSE if method == "smooth_root" else self._cost_of_default(method)
        return max(part.cost_of(method) for part in self.matrix_parts)

    def _added(self, function: Callable[[AbstractMatrix], Array]) -> Array:
        return reduce(plus, map(function, self.matrix_parts))

    def to_dense(self) -> Array:
        return self._added(lambda term: term.to_dense())

    def matmul_columns(self, x: Array) -> Array:
        return self._added(lambda term: term.matmul_columns(x))

    def quad_columns(self, x: Array) -> Array:
        return self._added(lambda term: term.quad_columns(x))

    def diagonal(self) -> Array:
        return self._added(lambda term: term.diagonal())

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._added(lambda term: term.entries(rows, columns))

    def lower_bands(self, width: int) -> Array:
        return self._added(lambda term: term.lower_bands(width))

    def checked_dense(self) -> Array:
        return formed(self, remedy=_NO_STRUCTURE)[0]

    def covariance_form(self) -> AbstractMatrix:
        if (found := self.structure()) is None:
            return PDMat(self.checked_dense())
        if found.thin is None:
            return factorise(found.base).matrix
        return FactorisedSum.of(self, found.base, found.thin)

    def _solver(self) -> AbstractMatrix:
        return self.covariance_form() if may_be_singular(self) else as_matrix(self.checked_dense())

    def solve_columns(self, x: Array) -> Array:
        return self._solver().solve_columns(x)

    def invquad_columns(self, x: Array) -> Array:
        return self._solver().invquad_columns(x)

    def logdet(self) -> Array:
        return balanced_logdet(self._solver())

    def inverse_diagonal(self) -> Array:
        return self._solver().inverse_diagonal()

    def semidefiniteness(self) -> Array:
        return reduce(and_, map(has_image, self.matrix_parts))

    def root(self) -> AbstractMatrix:
        return SideBySide([factorise(x, "singular").matrix.sampling_root() for x in self.terms])

    def smooth_root(self) -> AbstractMatrix:
        """Only dense results use it. The spare columns of `root` would leave them rounding."""
        return Semidefinite(self.checked_dense()).root()

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.map_parts(lambda term: term.positive_multiple(factor, root))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        return self.map_parts(lambda term: marginal_of(term, indices))


@final
class SideBySide(AbstractMatrix):
    """[R₁ R₂ …], the root of a sum, which draws each term by itself."""

    roots: list[AbstractMatrix]
    leaf_ranks = {"roots": 2}

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.roots[0].matrix_shape[0], sum(root.matrix_shape[1] for root in self.roots)

    @property
    def dtype(self) -> np.dtype:
        return common_dtype(self)

    def to_dense(self) -> Array:
        return jnp.hstack([root.to_dense() for root in self.roots])

    def matmul_columns(self, x: Array) -> Array:
        pieces = lax.split(x, [root.matrix_shape[1] for root in self.roots])
        return reduce(plus, (R.matmul_columns(z) for R, z in zip(self.roots, pieces, strict=True)))


def has_structure(A: Sum) -> bool:
    return A._cost_of_structure("logdet") is not Cost.DENSE


@built_in("add", Sum, AbstractMatrix, BY_CLASS - 2)
def _keeping_a_structure(A: Sum, B: AbstractMatrix) -> Any:
    total = Sum(A, as_result(B))
    return total if has_structure(total) else NotImplemented


@built_in("add", Sum, AbstractMatrix, BY_FORMING)
def _one_more_term(A: Sum, B: AbstractMatrix) -> AbstractMatrix:
    return Sum(A, as_result(B))


@built_in("congruence", Sum, AbstractMatrix, BY_CLASS + 2)
def _term_by_term(A: Sum, B: AbstractMatrix) -> Any:
    # An inverse cannot hold a map with a zero on its diagonal.
    terms = [None if holds_inverse(x) else structured_congruence(x, B) for x in A.matrix_parts]
    return NotImplemented if any(x is None for x in terms) else Sum(*map(as_result, terms))


@built_in("trace_product", Sum, AbstractMatrix, BY_PARTS)
def _by_terms(A: Sum, B: AbstractMatrix) -> Plan:
    plans = [plan_trace(term, B) for term in A.matrix_parts]
    cost = cost_of_parts([plan.cost for plan in plans], Cost.DENSE)
    return Plan("term by term", cost, lambda: reduce(plus, (plan.run() for plan in plans)))
