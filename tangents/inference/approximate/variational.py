"""The Gaussian that maximises the evidence lower bound, with its derivatives and its checks.

`sites.py` says what form it has, and `search.py` finds it.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import Packed
from tangents.inference.approximate.driver import (
    CLASS_IS_TOO_NARROW,
    Approximation,
    has_no_factor,
    loses_curvature,
)
from tangents.inference.approximate.expansion import Model
from tangents.inference.approximate.expected import mixes_terms
from tangents.inference.approximate.likelihoods import Likelihood, coupling_fault
from tangents.inference.approximate.search import MOST_STEPS, Point, best_sites
from tangents.inference.approximate.sites import Candidate, Sites
from tangents.kernels.arrays import stack
from tangents.kernels.fixed_points import solve_near_identity
from tangents.kernels.quadrature import (
    Quadrature,
    moving_slope_and_bend,
    plain_expectation,
    slope_of,
)
from tangents.kernels.xla.closures import as_pytree, plain_partial
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.covariance.status import Fault

_NOT_FINITE = Fault(
    "log_likelihood is not finite at some point of the quadrature, which reaches about 8 "
    "deviations from the mean. It must be finite for every real entry. Check its sign and data, "
    "and use stable forms, such as `jax.nn.log_sigmoid` and `jax.scipy.special.log_ndtr`.",
    TangentError,
)
_TOO_COARSE = Fault(
    "The quadrature is too coarse: the bound changes with a finer rule. Leave `points` out, or "
    "raise it, or tighten the prior. A likelihood with a jump has no such bound: smooth it.",
    TangentError,
)
_NOT_CONVERGED = Fault(
    f"The search for the best Gaussian did not converge in {MOST_STEPS} steps. Check that "
    "log_likelihood is smooth, and check its sign. Under a flat prior the bound may have no "
    "maximum, as with separated binary data. A very vague prior may need float64.",
    TangentError,
)


def _moving_optimum(model: Model, rule: Quadrature, best: Point) -> tuple[Sites, Array]:
    """The best sites and their variances, differentiated by the optimality condition.

    That says that the means and variances of η give sites that give them back. Its unknowns are
    their changes in units of the deviations, in which its Jacobian is near −I.
    """
    deviations = jnp.sqrt(jnp.where(best.variances > 0, best.variances, 1))
    known, units = stack([best.moved, best.variances]), stack([deviations, deviations**2])
    origin = model.image(model.mean)[:, 0]

    def proposed(change: Array) -> tuple[Sites, Array]:
        moved, variances = known + units * change
        slope, bend = moving_slope_and_bend(rule, model.terms, origin + moved, variances)
        return Sites.matching(moved, slope, bend), variances

    def residual(change: Array) -> Array:
        q = Candidate.of(model, proposed(change)[0], is_search=True)
        return change - (stack([q.moved, q.variances()]) - known) / units

    def solve(linear: Any, b: Array) -> Array:
        return lax.custom_linear_solve(
            plain_partial(linear), b, solve_near_identity, solve_near_identity
        )

    return proposed(lax.custom_root(residual, 0 * known, lambda _, zero: zero, solve))


def at_best_bound(
    points: int | None, model_of: Callable[..., Model], given: tuple[Any, ...], start: Any
) -> Approximation:
    def model_with(mean: Array, cov: Any, H: Any, terms: Likelihood) -> Model:
        return model_of(mean, cov, H, lambda eta: terms(eta.ravel()))

    model, terms = model_with(*given), given[-1]
    search = best_sites(model, points, start)
    sites, variances = _moving_optimum(model, search.rule, search.best)
    q, fixed = Candidate.of(model, sites), lax.stop_gradient(variances)

    # The bound is stationary in the sites and the variances, so its gradient needs no iteration.
    # Under strong data, rounding leaves the mean a large slope. So b follows one of Newton's steps,
    # and the mean then moves as it truly does.
    def bound_at(W: Array, eta: Array, variances: Array, rule: Quadrature, given: Packed) -> Array:
        model = model_with(*given.unpack())
        slope = plain_expectation(rule, slope_of(model.terms), eta, variances)
        sites = Sites.matching(eta - model.image(model.mean)[:, 0], slope, -W)
        return Candidate.of(model, sites).bound(rule, variances)[0]

    bound = with_derivatives_of(
        bound_at,
        q.bound(search.rule, fixed)[0],
        search.rule,
        Packed.of((model.mean, *given[1:-1], as_pytree(terms, q.eta))),
        stationary_in=(sites.precision, q.eta, variances),
    )

    converged, error = search.converged, search.error
    is_singular = jnp.isnan(model.kept_volume(q.posterior)) & ~search.met_infinity
    is_lost = loses_curvature(model, q.posterior, lax.stop_gradient(sites.weights))
    no_factor = has_no_factor(model, is_singular, converged)
    of_quadrature = _NOT_FINITE.when((search.met_infinity & ~converged) | ~jnp.isfinite(error))
    of_quadrature += _TOO_COARSE.when(converged & (error > 1))
    status = (
        coupling_fault("log_likelihood").when(mixes_terms(terms, lax.stop_gradient(q.eta), fixed))
        # A direction that is left flat has no finite variance, and so spoils the quadrature too.
        + (no_factor + of_quadrature if model.prior.directions else of_quadrature + no_factor)
        + _NOT_CONVERGED.unless((converged & jnp.isfinite(bound)) | is_lost)
        + CLASS_IS_TOO_NARROW.when(is_lost)
    )
    return Approximation(model, q.shift, q.posterior, bound, status)
