"""Laplace's approximation, for a likelihood whose terms each depend on a few entries of H x.

`expansion.py` says how it is made of `update`, and `mode.py` finds the mode.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.inference.approximate.driver import (
    CLASS_IS_TOO_NARROW,
    Approximation,
    has_no_factor,
    loses_curvature,
    shapes_posterior,
)
from tangents.inference.approximate.expansion import Model, Weights
from tangents.inference.approximate.likelihoods import coupling_fault, mixes_rows, probe
from tangents.inference.approximate.mode import MOST_STEPS, mode
from tangents.kernels.arrays import diagonal, epsilon
from tangents.matrices.covariance.status import Fault
from tangents.matrices.low_rank.plus_diagonal import low_rank_precision

_COUPLED = coupling_fault("log_likelihood", " For terms of several predictors, pass `width`.")
_SADDLE = Fault(
    "The search ended at a saddle, or found no maximum: log_likelihood is not concave there, and "
    "the posterior's precision is not positive definite. Pass another `start`. Check the sign too: "
    "it is a log-likelihood, not a loss.",
    TangentError,
)
_NOT_CONVERGED = Fault(
    f"The search for the mode did not converge in {MOST_STEPS} steps. Check that log_likelihood is "
    "smooth, and is finite at the start. Under a flat prior it may have no maximum, as with "
    "separated binary data. A very vague prior may need float64.",
    TangentError,
)


def _is_coupled(model: Model, eta: Array, scales: Array) -> Array:
    """Whether moving some rows of η changes the slope in the others."""
    scales = jnp.maximum(scales, epsilon(eta) ** 2)
    bend = jax.linearize(model.slope, eta)[1]
    return mixes_rows(bend, probe(eta) / scales, scales, is_symmetric=True)


def _least_curvature(C: Array) -> Array:
    """Negative if a 1 × 1 or 2 × 2 minor shows that C is indefinite. It only chooses a message."""
    own = diagonal(C)
    return jnp.minimum(jnp.min(own), jnp.min(own[:, :, None] * own[:, None] - C * C))


def at_mode(model_of: Callable[..., Model], given: tuple[Any, ...], start: Any) -> Approximation:
    model = model_of(*given)
    shift, converged = mode(model, start)
    eta = model.image(model.mean + shift)
    weights = Weights.of(model.curvature(eta))
    found = model.posterior(weights)
    volume, squares = (
        model.kept_volume(found),
        model.squares(shift, model.slope(eta), weights.scales),
    )
    evidence = jnp.sum(model.terms(eta)) - squares / 2 + volume

    eta, weights = lax.stop_gradient((eta, weights))
    # With no maximum, the search runs on until the floor under the curvature is all that holds it.
    converged &= ~shapes_posterior(model, found, weights, weights.is_floored())
    is_singular = jnp.isnan(volume) & jnp.all(jnp.isfinite(weights.scales))
    is_saddle = is_singular & jnp.any(_least_curvature(weights.shape) < -(epsilon(eta) ** 0.5))
    is_thin = low_rank_precision(found.cov) is not None
    status = (
        _COUPLED.when(_is_coupled(model, eta, weights.scales))
        + CLASS_IS_TOO_NARROW.when(loses_curvature(model, found, weights) | (is_saddle & is_thin))
        + _SADDLE.when(is_saddle)
        + has_no_factor(model, is_singular, converged)
        + _NOT_CONVERGED.unless(converged & jnp.isfinite(evidence))
    )
    return Approximation(model, shift, found, evidence, status)
