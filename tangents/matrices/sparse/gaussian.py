"""The KL divergence of Gaussians with sparse covariances."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.scalar import excess_over_log
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.dispatch.closed_forms import (
    CLOSED_FORMS,
    KLForm,
    KLTerms,
    register_closed_form,
)
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.table import BY_CLASS
from tangents.matrices.forms import mean_term
from tangents.matrices.inverse import Inverse
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.algebra import gram
from tangents.matrices.sparse.cholesky import SparseCholesky
from tangents.matrices.sparse.factor import FactorisedSparse
from tangents.matrices.sparse.kernels import sparse_divergence
from tangents.matrices.sparse.matrix import SparseMatrix, triangle_of
from tangents.matrices.sparse.patterns import SparsePattern


@register_closed_form("sparse", FactorisedSparse, Cost.SPARSE)
def sparse_kl(offset: Array, P: FactorisedSparse, Q: FactorisedSparse) -> KLTerms:
    """Both are factorised on the union of their patterns."""
    first, second = P.matrix.pattern, Q.matrix.pattern
    pattern = first if first == second else patterns.union(first, second)
    P, Q = P.widened(pattern), Q.widened(pattern)
    (p, p_unit), (q, q_unit) = P.in_units(), Q.in_units()
    scale = power_of_two(p_unit - q_unit, offset.dtype)
    value, excess = sparse_divergence.divergence(
        P.analysis,
        P.moving_panels(),
        Q.moving_panels(),
        p_unit - q_unit,
        P.on_both_sides(p, scale).values - q.values,
    )
    total = value + mean_term(offset, Q.balanced_form())
    return KLTerms(nan_unless(P.valid & ~jnp.isnan(total), total), excess)


def _of_factors(
    offset: Array, P: SparseCholesky, Q: SparseCholesky, both: SparsePattern
) -> KLTerms:
    """As for dense factors: ½‖Lq⁻¹ ΔL‖² + Σ (e − log r), where ΔL = Lp − Lq is sparse.

    The first term is ½ tr(Q⁻¹ ΔL ΔLᵀ), which needs Q⁻¹ only on the pattern of that product.
    """
    balanced: Any = Q.balanced_form()
    p, q = P.scaled_rows(power_of_two(-balanced.unit, offset.dtype)), balanced.matrix
    ours, theirs = (A.with_positive_pivots().values_on(both) for A in (p, q))
    change = SparseMatrix(ours - theirs, both)
    squares = plan_trace(gram(change), Inverse(q.sparse_form().covariance_form())).run()
    pivots = jnp.abs(q.pivots())
    e, log_ratios = change.diagonal() / pivots, jnp.log(jnp.abs(p.pivots()) / pivots)
    value = squares / 2 + jnp.sum(excess_over_log(e, log_ratios)) + mean_term(offset, balanced)
    excess = lax.stop_gradient(squares + 2 * jnp.sum(e))
    return KLTerms(nan_unless(jnp.all(jnp.isfinite(log_ratios)), value), excess)


@CLOSED_FORMS.built_in(SparseCholesky, SparseCholesky, BY_CLASS)
def _in_one_order(P: SparseCholesky, Q: SparseCholesky) -> Any:
    """The form needs one order of the coordinates in which both factors are triangular."""
    both = P.pattern if P.pattern == Q.pattern else patterns.union(P.pattern, Q.pattern)
    if triangle_of(both) is None:
        return NotImplemented
    return KLForm(
        "sparse factors' closed form", Cost.SPARSE, partial(_of_factors, P=P, Q=Q, both=both)
    )
