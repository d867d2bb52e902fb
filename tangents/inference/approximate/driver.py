"""What `laplace` and `variational` share: their arguments, batches, results and common faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.inference.approximate.expansion import Model, Weights
from tangents.inference.approximate.likelihoods import (
    Likelihood,
    probe,
    read_start,
    read_terms,
    without_hidden,
)
from tangents.inference.conditioning.improper import LEFT_FLAT
from tangents.inference.conditioning.masks import as_mask
from tangents.inference.conditioning.summed import TOO_STRONG
from tangents.inference.conditioning.updating import unchanged
from tangents.inference.conditioning.zero_variances import refuse_singular_prior, without_floor
from tangents.kernels.arrays import epsilon, nan_unless
from tangents.matrices.covariance.refusals import refuse
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import operation

CLASS_IS_TOO_NARROW = Fault(
    "log_likelihood is not concave where the search ended, and the posterior's class, such as a "
    "low-rank precision, cannot hold negative curvature. Pass dense=False, or a dense prior. Check "
    "its sign too: it is a log-likelihood, not a loss.",
    TangentError,
)


class Approximation(NamedTuple):
    """Where a search ended, for one prior."""

    model: Model
    shift: Array  # of the mean
    posterior: Conditional
    objective: Array  # the log evidence, or the bound on it
    status: Status


def approximate(
    method: Callable[..., Approximation],
    mean: Array,
    cov: Any,
    H: Any,
    log_likelihood: Likelihood,
    width: int,
    observed: Any,
    start: Any,
    dense: bool,
) -> tuple[Array, Any, Array]:
    """The mean, the covariance and the objective of each member of a batch.

    `method(model_of, (mean, cov, H, terms), start)` serves one member. It builds its own `Model`
    from those four, so that it can also differentiate in them by a rule of its own.
    """
    require_one_order({"H's rows": (H, 0), "observed": (observed, -1)})
    is_direct, start = H is None, read_start(start, H, mean.shape[-1])
    mean, cov, H, terms = read_terms(mean, cov, H, log_likelihood, "log_likelihood", width)
    if observed is not None:
        observed = as_mask(observed, H.matrix_shape[0] // width, "y")
    if H.matrix_shape[0] == 0:
        return unchanged(mean, cov, [H])

    def model_of(*given: Any) -> Model:
        return Model.of(*given, int(width), is_direct, bool(dense))

    # This is a new function at each call, and so is traced afresh: the data may have changed.
    def one(
        mean: Array, cov: Any, H: Any, start: Any, observed: Any
    ) -> tuple[tuple[Array, Any, Array], Status]:
        H, seen_terms = (H, terms) if observed is None else without_hidden(H, terms, observed, mean)
        start = None if start is None else lax.stop_gradient(start.astype(mean.dtype))
        model, shift, posterior, objective, status = method(
            model_of, (mean, cov, H, seen_terms), start
        )
        valid, new_cov = status.ok, without_floor(posterior.cov, cov, model.prior)
        found = nan_unless(valid, model.mean + shift), nan_unless_valid(valid, new_cov)
        return (
            *found,
            nan_unless(valid, objective),
        ), model.prior.status + posterior.of_evidence + status + posterior.status

    found, status = operation(vectorize(one, 1, MATRIX, MATRIX, 1, 1))(
        mean, cov, H, start, observed
    )
    refuse_singular_prior(found[1], cov, H)
    refuse(status, (cov, H if observed is None else None), valid=(cov,))
    return found


def has_no_factor(model: Model, is_singular: Array, converged: Array) -> Status:
    """Why the posterior's precision `is_singular`, where negative curvature is not the cause."""
    return (
        LEFT_FLAT.when(is_singular)
        if model.prior.directions
        else TOO_STRONG.when(is_singular & converged)
    )


def shapes_posterior(model: Model, found: Conditional, weights: Weights, chosen: Array) -> Array:
    """Whether the weights of the `chosen` rows shape the posterior, as they do if they move it."""
    moved = model.image(
        found.shift(jnp.where(chosen, probe(weights.scales), 0).reshape(-1, 1))[:, 0]
    )
    return jnp.any(chosen & (jnp.abs(weights.scales * moved) > epsilon(moved) ** 0.25))


def loses_curvature(model: Model, found: Conditional, weights: Weights) -> Array:
    """Whether the posterior's class has dropped negative curvature that would change it.

    A saturated term's, which is made of rounding, would not.
    """
    if found.has_curvature:
        return jnp.array(False)
    return shapes_posterior(model, found, weights, weights.shape[:, 0] < 0)
