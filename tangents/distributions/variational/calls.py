"""`expected` and `variational` as users call them: their checks, batches and derivatives."""

from functools import partial, reduce
from operator import or_
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import Packed
from tangents.distributions.conditioning.expansion import Model
from tangents.distributions.conditioning.laplace import CLASS_IS_TOO_NARROW, loses_curvature
from tangents.distributions.conditioning.likelihoods import (
    Likelihood,
    coupled_message,
    mixes_entries,
    probe,
    raise_first,
    read_terms,
)
from tangents.distributions.conditioning.posterior import Request
from tangents.distributions.conditioning.updating import LEFT_FLAT, unchanged
from tangents.distributions.validity import spoiled_unless
from tangents.distributions.variances import variances
from tangents.distributions.variational.search import MOST_STEPS, Point, best_sites
from tangents.distributions.variational.sites import Candidate, Sites, size_of_terms
from tangents.kernels.arrays import epsilon, nan_unless
from tangents.kernels.fixed_points import solve_near_identity
from tangents.kernels.quadrature import (
    expectation,
    moving_slope_and_bend,
    plain_expectation,
    slope_and_bend,
    slope_of,
)
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.reading.operands import operation

# With twice the points, m terms may change by this many nats in all, times √m.
QUADRATURE_TOLERANCE = 1e-3

_FAULTS = (
    coupled_message("log_likelihood"),
    LEFT_FLAT,
    "log_likelihood is not finite at some point of the quadrature, which reaches about 8 "
    "deviations from the mean. It must be finite for every real entry. Check its sign and data, "
    "and use stable forms, such as `jax.nn.log_sigmoid` and `jax.scipy.special.log_ndtr`.",
    "The quadrature is too coarse: the bound changes with twice the points. Raise `points`, or "
    "tighten the prior. A likelihood with a kink may need several hundred.",
    f"The search for the best Gaussian did not converge in {MOST_STEPS} steps. Check that "
    "log_likelihood is smooth, and check its sign. Under a flat prior the bound may have no "
    "maximum, as with separated binary data. A very vague prior may need more `points`, or "
    "float64.",
    CLASS_IS_TOO_NARROW,
)


def _read_points(points: Any) -> int:
    if not isinstance(points, int | np.integer) or isinstance(points, bool) or points < 1:
        raise TangentError(
            f"points must be a whole number above 0, and not a traced one, but is {points!r}."
        )
    return int(points)


def _is_coupled(terms: Likelihood, eta: Array, variances: Array) -> Array:
    """It looks away from the mean, where symmetry could hide a slope."""
    return mixes_entries(terms, eta + jnp.sqrt(lax.stop_gradient(variances)) * probe(eta) / 4)


def expected(mean: Array, cov: Any, H: Any, f: Likelihood, points: int) -> tuple[Array, Array]:
    """The expectations, and the variances of H x that they come from."""
    points, (mean, cov, H, terms) = _read_points(points), read_terms(mean, cov, H, f, "f")

    def one(mean: Array, H: Any, variances: Array) -> tuple[Array, Array]:
        eta = H.matmul_columns(mean[:, None])[:, 0]
        is_coupled = _is_coupled(terms, eta, variances)
        return nan_unless(~is_coupled, expectation(points, terms, eta, variances)), is_coupled[None]

    spread = variances(cov, H)
    found, faults = operation(vectorize(one, 1, MATRIX, 1))(mean, H, spread)
    raise_first(faults, [coupled_message("f")])
    return found, spread


def _moving_optimum(model: Model, points: int, best: Point) -> tuple[Sites, Array]:
    """The best sites and their variances, differentiated by the optimality condition.

    That says that the means and variances of η give sites that give them back. Its unknowns are
    their changes in units of the deviations, in which its Jacobian is near −I.
    """
    deviations = jnp.sqrt(jnp.where(best.variances > 0, best.variances, 1))
    known, units = jnp.stack([best.moved, best.variances]), jnp.stack([deviations, deviations**2])
    origin = model.image(model.mean)[:, 0]

    def proposed(change: Array) -> tuple[Sites, Array]:
        moved, variances = known + units * change
        slope, bend = moving_slope_and_bend(points, model.terms, origin + moved, variances)
        return Sites.matching(moved, slope, bend), variances

    def residual(change: Array) -> Array:
        q = Candidate.of(model, proposed(change)[0], is_search=True)
        return change - (jnp.stack([q.moved, q.variances()]) - known) / units

    def solve(linear: Any, b: Array) -> Array:
        return lax.custom_linear_solve(linear, b, solve_near_identity, solve_near_identity)

    return proposed(lax.custom_root(residual, 0 * known, lambda _, zero: zero, solve))


def _quadrature_error(points: int, terms: Likelihood, eta: Array, v: Array) -> Array:
    """How far the best bound would move with twice the points, beyond rounding.

    Two rules can agree by chance at one q. So this adds what a step with the finer one would gain.
    """
    (coarse, *before), (fine, slope, bend) = (
        (plain_expectation(k, terms, eta, v), *slope_and_bend(k, terms, eta, v)[:2])
        for k in (points, 2 * points)
    )
    gain = (slope - before[0]) ** 2 * v / 2 + ((bend - before[1]) * v) ** 2 / 4
    rounding = 16 * epsilon(v) * size_of_terms(fine, eta, slope, bend)
    return jnp.sum(jnp.maximum(jnp.abs(fine - coarse) + gain - rounding, 0))


def _fit(
    points: int, options: dict[str, bool], terms: Likelihood, mean: Array, cov: Any, H: Any
) -> tuple[Any, ...]:
    def model_of(mean: Array, cov: Any, H: Any, terms: Likelihood) -> Model:
        return Model(mean, cov, H, terms, 1, Request.of(cov, mean.dtype, **options))

    model = model_of(mean, cov, H, terms)
    search = best_sites(model, points)
    sites, variances = _moving_optimum(model, points, search.best)
    q, fixed = Candidate.of(model, sites), lax.stop_gradient(variances)

    # The bound is stationary in the sites and the variances, so its gradient needs no iteration.
    # Under strong data, rounding leaves the mean a large slope. So b follows one of Newton's steps,
    # and the mean then moves as it truly does.
    def bound_at(W: Array, eta: Array, variances: Array, given: Packed) -> Array:
        model = model_of(*given.unpack())
        slope = plain_expectation(points, slope_of(model.terms), eta, variances)
        sites = Sites.matching(eta - model.image(model.mean)[:, 0], slope, -W)
        return Candidate.of(model, sites).bound(points, variances)[0]

    given = Packed.of((mean, cov, H, as_pytree(terms, q.eta)))
    bound = with_derivatives_of(
        bound_at,
        q.bound(points, fixed)[0],
        given,
        stationary_in=(sites.precision, q.eta, variances),
    )

    eta = lax.stop_gradient(q.eta)
    error = _quadrature_error(points, terms, eta, fixed)
    is_valid, converged = model.request.valid, search.progress.is_done()
    is_singular = jnp.isnan(model.kept_volume(q.posterior)) & ~search.met_infinity
    is_lost = loses_curvature(model, q.posterior, lax.stop_gradient(sites.weights))
    faults = [
        _is_coupled(terms, eta, fixed),
        is_singular & is_valid & (model.request.anchored is not None),
        is_valid & ((search.met_infinity & ~converged) | ~jnp.isfinite(error)),
        converged & (error > QUADRATURE_TOLERANCE * len(eta) ** 0.5),
        ~(converged & jnp.isfinite(bound)) & ~is_lost,
        is_lost,
    ]
    valid = ~reduce(or_, faults)
    mean, cov = nan_unless(valid, model.mean + q.shift), spoiled_unless(valid, q.posterior.cov)
    return mean, cov, nan_unless(valid, bound), jnp.stack(faults)


def variational(
    mean: Array, cov: Any, H: Any, log_likelihood: Likelihood, points: int, dense: bool
) -> tuple[Array, Any, Array]:
    points, options = _read_points(points), {"direct": H is None, "dense": bool(dense)}
    mean, cov, H, terms = read_terms(mean, cov, H, log_likelihood, "log_likelihood")
    if H.matrix_shape[0] == 0:
        return unchanged(mean, cov, [H])
    # This is a new function at each call, and so is traced afresh: the data may have changed.
    fit = operation(vectorize(partial(_fit, points, options, terms), 1, MATRIX, MATRIX))
    mean, cov, bound, faults = fit(mean, cov, H)
    raise_first(faults, _FAULTS)
    return mean, cov, bound
