"""tr(A B) for any two matrices, without forming either, and the projection that it gives.

This one quantity couples the two covariances in a KL divergence, and its gradient projects any
structured cotangent onto any type. Most of its rules are one-sided, and stand in their types'
files: the side with the simpler form asks the other for its diagonal, its bands, some entries, or
its product with a thin factor. The rules here need only questions that every matrix answers.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.registry import Shortcuts, lookup, register
from tangents.core.trees import pull_back
from tangents.kernels.arrays import times
from tangents.kernels.chunks import sum_over_columns
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.dispatch.pairs import trace_of_product
from tangents.matrices.dispatch.rescaled import paired, plan_by_asking
from tangents.matrices.dispatch.table import BY_BANDS, LAST_RESORT, TRACE_PRODUCT, Plan, built_in
from tangents.matrices.reading.operands import as_matrix


def plan_trace(A: AbstractMatrix, B: AbstractMatrix) -> Plan:
    """The table's `Plan` for tr(A B), for two single matrices. A rule can build on it.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import plan_trace
        >>> plan_trace(tg.LowRankPlusDiagonal([[1]], [1]), tg.PDMat([[2]])).method
        'thin factors'
    """
    return TRACE_PRODUCT(A, B)


@built_in("trace_product", AbstractMatrix, AbstractMatrix, BY_BANDS)
def _by_bands(A: AbstractMatrix, B: AbstractMatrix) -> Any:
    traits = A.matrix_traits
    width = traits.half_bandwidth
    if width is None:
        return NotImplemented

    def both_sides(X: AbstractMatrix) -> tuple[Array, Array]:
        below = X.lower_bands(width)
        above = below.conj() if X.matrix_traits.hermitian else X.transpose().lower_bands(width)
        return below, above

    def ask(B: AbstractMatrix) -> Array:
        (a_below, a_above), (b_below, b_above) = both_sides(A), both_sides(B)
        return paired(a_above, b_below) + paired(a_below[1:], b_above[1:])

    return plan_by_asking("bands", max(A.cost_of("lower_bands"), B.cost_of("lower_bands")), ask, B)


@built_in("trace_product", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _by_products(A: AbstractMatrix, B: AbstractMatrix) -> Plan:
    def densely(B: AbstractMatrix) -> Array:
        return paired(A.checked_dense(), B.checked_dense().T)

    def in_chunks(B: AbstractMatrix) -> Array:
        def term(identity: Array, _: Array) -> Array:
            return paired(identity, A.matmul_columns(B.matmul_columns(identity)))

        return sum_over_columns(term, A.matrix_shape[0], np.result_type(A.dtype, B.dtype))

    if Cost.DENSE in (A.cost_of("matmul_columns"), B.cost_of("matmul_columns")):
        return plan_by_asking("dense matrices", Cost.DENSE, densely, B)
    return plan_by_asking("column chunks", Cost.CHUNKED, in_chunks, B)


def project_by_trace(x: Any, natural: Any, weight: Any) -> Any:
    """The law itself: the gradient of Σ G ∘ X, which is tr(Gᵀ X)."""
    if lookup(x).project and as_matrix(x).cost_of("matmul_columns") is Cost.DENSE:
        return NotImplemented  # the type's own dense projection beats autodiff of `to_dense`
    transposed = as_matrix(natural).transpose()

    def pairing(x: Any) -> Array:
        return times(trace_of_product(transposed, as_matrix(x)), jnp.asarray(weight)).real

    return pull_back(pairing, x, 1)


register(
    AbstractMatrix,
    embed=lambda x: x.to_dense(),
    ranks=lambda x: x.leaf_ranks,
    shortcuts=Shortcuts(
        project=project_by_trace, fields_are_entries=lambda x: x.matrix_traits.fields_are_entries
    ),
)
