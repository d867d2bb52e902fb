"""What a type declares about itself, against its dense twin and its traced programs."""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.batching import batch_shape
from tangents.core.conversions import to_dense
from tangents.core.trees import is_array, is_inexact, split
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import PRICED, Cost, traced_cost
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.reading.operands import as_matrix

_ROOTS = ("cholesky", "root", "smooth_root")
_FOR_ANY_SHAPE = ("matmul_columns", "entries", "diagonal")


def check_traits(A: AbstractMatrix, dense: np.ndarray, rtol: float) -> None:
    traits, name = A.matrix_traits, type(A).__name__
    if isinstance(A, AbstractPDMatrix) and not traits.definite:
        raise AssertionError(f"{name} is an AbstractPDMatrix, so its traits need definite=True.")
    rows, columns = np.indices(A.matrix_shape)
    width = traits.half_bandwidth or 0
    # For each promise that was made: a matrix that `dense` equals if the promise is kept.
    promises: dict[str, Any] = {
        "hermitian": lambda: dense.mT.conj(),
        "symmetric": lambda: dense.mT,
        "half_bandwidth": lambda: dense * (abs(rows - columns) <= width),
        "triangle": lambda: np.tril(dense) if traits.triangle == "lower" else np.triu(dense),
        "unit_diagonal": lambda: np.where(rows == columns, 1, dense),
        "linear": lambda: _with_fields(A, lambda x: -2 * x) / -2,
    }
    for promise, expected in promises.items():
        if getattr(traits, promise) is not None and getattr(traits, promise) is not False:
            _require(
                np.asarray(expected()), dense, rtol, f"{name} declares {promise} in its traits"
            )
    if A.conjugates_by_field and not A.stored_parts:
        _require(_with_fields(A, jnp.conj), dense.conj(), rtol, f"{name} sets conjugates_by_field")


def _with_fields(A: AbstractMatrix, function: Any) -> np.ndarray:
    leaves, rebuild = split(A, is_inexact)
    return np.asarray(to_dense(rebuild(list(map(function, leaves)))))


def _require(actual: np.ndarray, expected: np.ndarray, rtol: float, claim: str) -> None:
    error = np.linalg.norm(actual - expected) if actual.shape == expected.shape else np.inf
    if not error <= rtol * np.linalg.norm(expected):
        raise AssertionError(f"{claim}, but that is not true of its `to_dense`.")


def _with_gradient(method: str, A: AbstractMatrix) -> Any:
    """The method's result, and what it takes to pull a cotangent back through it."""
    leaves, rebuild = split(A, is_inexact)

    def run(leaves: list[Any]) -> list[Any]:
        B = rebuild(leaves)
        return split(getattr(B, method)(*PRICED[method](B)), is_inexact)[0]

    result, pullback = jax.vjp(run, leaves)
    return result, pullback(result)


def check_costs(A: AbstractMatrix, definite: bool) -> None:
    """No method may cost more, in value or gradient, than `method_costs` says."""
    name, (m, n) = type(A).__name__, A.matrix_shape
    if unknown := A.method_costs.keys() - {"*", *PRICED}:
        raise AssertionError(f"{name}.method_costs names {unknown}, which are not in {[*PRICED]}.")
    members = max(prod(batch_shape(A)), 1)
    stored = sum(x.size for x in jax.tree.leaves(A) if is_array(x)) // members
    stored = max([stored, *(prod(as_matrix(part).matrix_shape) for part in A.stored_parts)])
    for method in PRICED:
        own = A.implements(method)
        claim = A.method_costs.get(method, A.method_costs.get("*") if own else None)
        applies = definite if method in _ROOTS else m == n or method in _FOR_ANY_SHAPE
        # If the fields are nearly as large as the matrix, an n × n array proves nothing.
        # Nor does it for a sparse factor, which may fill in altogether.
        if claim in (None, Cost.SPARSE) or not applies or (own and 4 * stored >= m * n):
            continue
        found = traced_cost(A, partial(_with_gradient, method)) if own else A.cost_of(method)
        if found > (A.cost_of(method) if own else claim):
            evidence = "holds an n × n array" if found is Cost.DENSE else "loops over n vectors"
            raise AssertionError(
                f"{name} declares that {method} is {claim.name}, but it is {found.name}: "
                + (f"its traced program {evidence}." if own else "the type does not override it.")
            )
