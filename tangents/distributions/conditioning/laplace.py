"""Laplace's approximation, for a likelihood whose terms each depend on a few entries of H x.

`expansion.py` says how it is made of `update`, and `mode.py` finds the mode.
"""

from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.distributions.conditioning.expansion import Model, Weights
from tangents.distributions.conditioning.likelihoods import (
    Likelihood,
    coupled_message,
    probe,
    raise_first,
    read_start,
    read_terms,
)
from tangents.distributions.conditioning.mode import MOST_STEPS, mode
from tangents.distributions.conditioning.posterior import (
    CurvedPosterior,
    Posterior,
)
from tangents.distributions.conditioning.updating import (
    LEFT_FLAT,
    TOO_PRECISE_FOR_SERIES,
    unchanged,
)
from tangents.distributions.conditioning.zero_variances import refuse_singular_prior, without_floor
from tangents.distributions.singular import refuse_nan
from tangents.distributions.validity import spoiled_unless
from tangents.kernels.arrays import diagonal, epsilon, nan_unless, stack
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.low_rank_plus_diagonal import low_rank_precision
from tangents.matrices.reading.operands import operation

CLASS_IS_TOO_NARROW = (
    "log_likelihood is not concave where the search ended, and the posterior's class, such as a "
    "low-rank precision, cannot hold negative curvature. Pass dense=False, or a dense prior. Check "
    "its sign too: it is a log-likelihood, not a loss."
)
TOO_STRONG = (
    "Rounding would decide the posterior: the data are so much stronger than the prior that this "
    "precision cannot hold the directions which they leave open. Use float64."
)
_FAULTS = (
    coupled_message("log_likelihood") + " For terms of several predictors, pass `width`.",
    CLASS_IS_TOO_NARROW,
    "The search ended at a saddle, or found no maximum: log_likelihood is not concave there, and "
    "the posterior's precision is not positive definite. Pass another `start`. Check the sign too: "
    "it is a log-likelihood, not a loss.",
    LEFT_FLAT,
    TOO_STRONG,
    f"The search for the mode did not converge in {MOST_STEPS} steps. Check that log_likelihood is "
    "smooth, and is finite at the start. Under a flat prior it may have no maximum, as with "
    "separated binary data. A very vague prior may need float64.",
)


def _is_coupled(model: Model, eta: Array, scales: Array) -> Array:
    """Whether moving some rows of η changes the slope in the others.

    Any two rows differ in some bit of their indices, so one probe for each bit finds every pair.
    The others' slopes then stay exactly as they are, however much each term rounds.
    """
    places, scales = jnp.arange(len(eta))[:, None], jnp.maximum(scales, epsilon(eta) ** 2)

    def leaks(bit: Array) -> Array:
        is_moved = (places >> bit) % 2 == 1
        leak = jax.jvp(model.slope, (eta,), (jnp.where(is_moved, probe(eta) / scales, 0),))[1]
        return jnp.any(~is_moved & (jnp.abs(leak) > epsilon(eta) ** 0.5 * scales))

    return jnp.any(lax.map(leaks, jnp.arange((len(eta) - 1).bit_length())))


def _matters(model: Model, found: Posterior, weights: Weights, chosen: Array) -> Array:
    """Whether the weights of the `chosen` rows shape the posterior, as they do if they move it."""
    moved = model.image(
        found.shift(jnp.where(chosen, probe(weights.scales), 0).reshape(-1, 1))[:, 0]
    )
    return jnp.any(chosen & (jnp.abs(weights.scales * moved) > epsilon(moved) ** 0.25))


def loses_curvature(model: Model, found: Posterior, weights: Weights) -> Array:
    """Whether the posterior's class has dropped negative curvature that would change it.

    A saturated term's, which is made of rounding, would not.
    """
    if isinstance(found, CurvedPosterior):
        return jnp.array(False)
    return _matters(model, found, weights, weights.shape[:, 0] < 0)


def _approximate(
    model: Model, cov: AbstractMatrix, start: Array | None
) -> tuple[Array, Any, Array, Array]:
    shift, converged = mode(model, start)
    eta, request = model.image(model.mean + shift), model.request
    weights = Weights.of(model.curvature(eta))
    found = model.posterior(weights)
    volume = model.kept_volume(found)
    evidence = (
        jnp.sum(model.terms(eta))
        - model.squares(shift, model.slope(eta), weights.scales) / 2
        + volume
    )

    eta, weights = lax.stop_gradient((eta, weights))
    is_lost = loses_curvature(model, found, weights)
    # With no maximum, the search runs on until the floor under the curvature is all that holds it.
    converged &= ~_matters(model, found, weights, weights.is_floored())
    is_singular = jnp.isnan(volume) & request.valid & jnp.all(jnp.isfinite(weights.scales))
    is_saddle = is_singular & jnp.any(_least_curvature(weights.shape) < -(epsilon(eta) ** 0.5))
    is_thin = low_rank_precision(found.cov) is not None
    faults = [
        _is_coupled(model, eta, weights.scales),
        is_lost | (is_saddle & is_thin),
        is_saddle,
        is_singular & (request.anchored is not None),
        is_singular & converged,
        ~(converged & jnp.isfinite(evidence)),
    ]
    valid = ~reduce(or_, faults)
    mean, cov = (
        nan_unless(valid, model.mean + shift),
        spoiled_unless(valid, without_floor(found.cov, cov, request)),
    )
    return mean, cov, nan_unless(valid, evidence), stack([fault & ~valid for fault in faults])


def _least_curvature(C: Array) -> Array:
    """Negative if a 1 × 1 or 2 × 2 minor shows that C is indefinite. It only chooses a message."""
    own = diagonal(C)
    return jnp.minimum(jnp.min(own), jnp.min(own[:, :, None] * own[:, None] - C * C))


def laplace(
    mean: Array, cov: Any, H: Any, log_likelihood: Likelihood, width: int, start: Any, dense: bool
) -> tuple[Array, Any, Array]:
    direct, start = H is None, read_start(start, H, mean.shape[-1])
    mean, cov, H, terms = read_terms(mean, cov, H, log_likelihood, "log_likelihood", width)
    if H.matrix_shape[0] == 0:
        return unchanged(mean, cov, [H])

    # This is a new function at each call, and so is traced afresh: the data may have changed.
    def one(mean: Array, cov: Any, H: Any, start: Any) -> tuple[Array, Any, Array, Array]:
        start = None if start is None else lax.stop_gradient(start.astype(mean.dtype))
        return _approximate(
            Model.of(mean, cov, H, terms, int(width), direct=direct, dense=dense), cov, start
        )

    *found, faults = operation(vectorize(one, 1, MATRIX, MATRIX, 1))(mean, cov, H, start)
    refuse_singular_prior(found[1], cov, H)
    raise_first(faults, _FAULTS)
    refuse_nan(found[1], (cov, H), TOO_PRECISE_FOR_SERIES, valid=(cov,))
    return found[0], found[1], found[2]
