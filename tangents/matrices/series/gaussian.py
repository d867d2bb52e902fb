"""The density of a `Quasiseparable`, and its posterior given its own coordinates, in O(n)."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.units import quotient
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.density import at_finite_point, normalising_constant
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.dispatch.table import built_in
from tangents.matrices.inverse import unwrap_inverse
from tangents.matrices.series.factor import FactorisedSeries, read_states
from tangents.matrices.series.kernels import kalman, posterior_chain
from tangents.matrices.series.kernels.likelihood import log_likelihood
from tangents.matrices.series.kernels.posterior_mean import state_means
from tangents.matrices.series.matrix import Quasiseparable, as_chain, sources

_TOO_PRECISE = Fault(
    "Rounding would decide the posterior: the noise is too small a share of the series' own "
    "variance. Use float64 or more noise, or `StateSpace.smooth`, which takes exact observations."
)


def _log_density(A: Quasiseparable, offset: Array) -> Array:
    zeros = jnp.zeros_like(A.start[:1])
    found = log_likelihood(
        as_chain(A), kalman.Series(zeros.T, zeros, offset[:, None]), zeros[0, :0]
    )
    return nan_unless(found.faults[0] == 0, found.value) - normalising_constant(offset)


@at_finite_point.register
def _(cov: FactorisedSeries, offset: Array) -> Array:
    return _log_density(cov.matrix, offset)


@built_in("condition", Quasiseparable, AbstractMatrix)
def _as_chain_again(cov: Any, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    """Each coordinate is readout · x + ε. Its ε is more noise on x, and is itself shrunk."""
    if not (H.matrix_traits.diagonal and unwrap_inverse(noise).matrix_traits.diagonal):
        return NotImplemented
    h, r = H.diagonal(), unwrap_inverse(noise).diagonal()
    spread = r + h * h * cov.diag
    seen, kept = replace(cov, readout=h[:, None] * cov.readout, diag=spread), quotient(r, spread)
    chain = cov.transition, sources(cov), seen.readout
    start, F, Q, _ = posterior_chain.conditioned(*chain, quotient(1, spread))

    def shift(surprise: Array) -> Array:
        of_state = read_states(cov.readout, state_means(*chain, spread, surprise))
        return kept[:, None] * of_state + quotient(h * cov.diag, spread)[:, None] * surprise

    posterior = Quasiseparable(start, F, Q, kept[:, None] * cov.readout, kept * cov.diag)
    status = _TOO_PRECISE.when(jnp.any(jnp.isnan(start)) | jnp.any(jnp.isnan(Q)))
    return Conditional(posterior, shift, partial(_log_density, seen), status)
