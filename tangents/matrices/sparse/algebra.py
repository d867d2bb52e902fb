"""The table's rules for sparse types: sums and products that stay sparse, and traces."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import plus, times
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.linear import is_real, is_symmetric
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.dispatch.rescaled import paired
from tangents.matrices.dispatch.table import BY_CLASS, BY_ENTRIES, PairOperation, Plan, built_in
from tangents.matrices.inverse import Inverse, inverted, unwrap_inverse
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.factor import FactorisedSparse, on_both_sides
from tangents.matrices.sparse.kernels import products
from tangents.matrices.sparse.matrix import (
    AbstractSparse,
    SparseMatrix,
    as_sparse,
    summed_terms,
    traced_places,
)
from tangents.matrices.sparse.patterns import SparsePattern
from tangents.matrices.sparse.symmetric import SparseSymmetric


def holds_sparse(A: Any) -> bool:
    """Whether some innermost part of it gives its own sparse form, as the sparse types do."""
    parts = (part for part in innermost_parts(A) if isinstance(part, AbstractMatrix))
    parts = (part.matrix if isinstance(part, AbstractChecked) else part for part in parts)
    return any(part.implements("sparse_form") for part in parts)


def lower_triangle(A: AbstractSparse) -> SparseSymmetric:
    """A matrix that is known to be symmetric, in the class that says so."""
    pattern = patterns.folded(A.pattern)
    return SparseSymmetric(A.values_on(pattern), pattern)


def _sum(A: AbstractSparse, B: AbstractSparse, symmetric: bool) -> AbstractMatrix:
    a, b = (lower_triangle(X) if symmetric else X.as_general() for X in (A, B))
    pattern = patterns.union(a.pattern, b.pattern)
    return type(a)(plus(a.values_on(pattern), b.values_on(pattern)), pattern)


@patterns.cached
def _terms_of_product(
    a: SparsePattern, b: SparsePattern, symmetric: bool
) -> tuple[SparsePattern, products.Terms]:
    pattern, index, left, right = patterns.of_product(a, b, symmetric)
    return pattern, products.Terms(index, right, left)


def _product(A: AbstractSparse, B: AbstractSparse, symmetric: bool = False) -> AbstractSparse:
    a, b = A.as_general(), B.as_general()
    pattern, terms = _terms_of_product(a.pattern, b.pattern, symmetric)
    values = summed_terms(terms, pattern, a.values, b.values)
    return SparseSymmetric(values, pattern) if symmetric else SparseMatrix(values, pattern)


def gram(A: Any) -> Any:
    """A Aᵀ, as a `SparseSymmetric`."""
    return _product(A, A.transpose(), symmetric=True)


def _congruence(A: AbstractSparse, B: AbstractSparse, symmetric: bool) -> AbstractMatrix:
    adjoint: Any = B.conjugate_form().transpose()
    return _product(_product(B, A), adjoint, symmetric)


def _register(operation: PairOperation, rule: Any, symmetric: Callable[[Any, Any], bool]) -> None:
    """The rule for a sparse matrix and any other whose type says where its zeros are."""

    def on_sparse_forms(A: AbstractMatrix, B: AbstractMatrix) -> Any:
        if not (isinstance(A, AbstractSparse) or isinstance(B, AbstractSparse)):
            return NotImplemented
        a, b = as_sparse(A), as_sparse(B)
        return NotImplemented if a is None or b is None else rule(a, b, symmetric(A, B))

    built_in(operation, AbstractMatrix, AbstractMatrix, BY_CLASS + 1)(on_sparse_forms)


_register("add", _sum, lambda A, B: is_symmetric(A) and is_symmetric(B))
_register("matmul", _product, lambda A, B: False)
_register("congruence", _congruence, lambda A, B: is_symmetric(A) and is_real(B))


def entries_on(A: AbstractMatrix) -> tuple[Cost, Callable[[SparsePattern], Array]]:
    """The cheapest way to read one matrix at the places of a pattern, and its cost.

    Unlike those of `entries`, these places are known while tracing. So the inverse of a sparse
    matrix can give them from one factorisation, without a solve for each column.
    """
    A = unwrap_inverse(A)
    cost = A.cost_of("entries")
    is_stored = holds_sparse(A) and not A.stored_parts
    if (cost >= Cost.CHUNKED or is_stored) and (form := as_sparse(A)):
        return Cost.LINEAR, form.values_on
    if isinstance(A, Inverse) and isinstance(A.operand, FactorisedSparse):
        return Cost.SPARSE, A.operand.inverse_on
    traits = A.matrix_traits
    has_factor = traits.definite or (traits.taken_as_definite and holds_sparse(A))
    if cost is Cost.CHUNKED and has_factor and (precision := as_sparse(inverted(A))):
        return Cost.SPARSE, lower_triangle(precision).covariance_form().inverse_on
    return cost, lambda pattern: A.entries(*traced_places(pattern))


# Below the rule for JAX's sparse types, whose traced places a sparse type can search for.
@built_in("trace_product", AbstractSparse | FactorisedSparse, AbstractMatrix, BY_ENTRIES - 1)
def _by_entries(A: Any, B: AbstractMatrix) -> Plan:
    cost, read = entries_on(B)
    flipped: Any = A.sparse_form().as_general().transpose()

    def in_units(unit: Array) -> Array:
        entries, scale = read(flipped.pattern), power_of_two(unit, B.dtype)
        return paired(flipped.values, on_both_sides(entries, flipped.pattern, scale))

    def run() -> Array:
        return jnp.sum(times(flipped.values, read(flipped.pattern)))

    return Plan("stored entries", cost, run, in_units)


@built_in("trace_product", AbstractMatrix, Inverse.of_class(AbstractSparse), BY_ENTRIES - 2)
@built_in("trace_product", AbstractMatrix, Inverse.of_class(FactorisedSparse), BY_ENTRIES - 2)
def _by_sparse_form(A: AbstractMatrix, B: Inverse) -> Any:
    form = as_sparse(A)
    return NotImplemented if form is None else _by_entries(form, B)
