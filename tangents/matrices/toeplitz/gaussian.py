"""The KL divergence of Gaussians with Toeplitz covariances."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.dispatch.table import BY_CLASS, Plan, built_in
from tangents.matrices.forms import mean_term
from tangents.matrices.inverse import Inverse
from tangents.matrices.toeplitz.factor import FactorisedToeplitz
from tangents.matrices.toeplitz.matrix import Toeplitz


def _trace(Q: FactorisedToeplitz, column: Array, unit: Array | int = 0) -> Array:
    """tr(Q⁻¹ T) for the Toeplitz T with this column, times 4 ** `unit`."""
    scale = power_of_two(unit - Q.in_units()[1][0], column.dtype)
    return jnp.sum(Q.gradient_of_logdet() * (scale * column * scale))


@built_in("trace_product", Inverse.of_class(FactorisedToeplitz), FactorisedToeplitz)
def _by_diagonal_sums(A: Inverse, B: FactorisedToeplitz) -> Plan:
    run = partial(_trace, A.operand, B.matrix.column)
    return Plan("sums of diagonals", Cost.CHUNKED, run, lambda unit: run(unit[0]))


@built_in("kl", Toeplitz, Toeplitz, BY_CLASS - 1)
def _by_difference(P: Toeplitz, Q: Toeplitz, p_mean: Array, q_mean: Array) -> Plan:
    """The textbook formula, with tr(Q⁻¹ (P − Q)) for tr(Q⁻¹ P) − n. It is exactly 0 at p = q."""

    def run() -> Array:
        p, q = factorise(P), factorise(Q)
        log_ratio = q.logdet_in_parts().minus(p.logdet_in_parts())
        excess = _trace(q.matrix, P.column - Q.column)  # type: ignore[arg-type]
        value = (excess + log_ratio) / 2 + mean_term(p_mean - q_mean, q.matrix.balanced_form())
        return nan_unless(jnp.isfinite(log_ratio), value)

    return Plan("sums of diagonals", Cost.CHUNKED, run)
