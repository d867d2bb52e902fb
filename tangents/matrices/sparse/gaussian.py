"""The KL divergence of Gaussians with sparse covariances."""

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.dispatch.closed_forms import KLTerms, register_closed_form
from tangents.matrices.forms import mean_term
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.factor import FactorisedSparse
from tangents.matrices.sparse.kernels import sparse_divergence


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
