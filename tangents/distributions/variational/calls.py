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
from tangents.core.trees import Packed, held_fixed
from tangents.distributions.conditioning.expansion import Model
from tangents.distributions.conditioning.laplace import (
    CLASS_IS_TOO_NARROW,
    TOO_STRONG,
    loses_curvature,
)
from tangents.distributions.conditioning.likelihoods import (
    Likelihood,
    as_varied_as,
    coupled_message,
    mixes_entries,
    probe,
    raise_first,
    read_start,
    read_terms,
)
from tangents.distributions.conditioning.updating import LEFT_FLAT, unchanged
from tangents.distributions.conditioning.zero_variances import refuse_singular_prior, without_floor
from tangents.distributions.validity import spoiled_unless
from tangents.distributions.variances import variances
from tangents.distributions.variational.search import MOST_STEPS, Point, best_sites
from tangents.distributions.variational.sites import Candidate, Sites
from tangents.kernels.arrays import nan_unless, stack, varying_like
from tangents.kernels.fixed_points import solve_near_identity
from tangents.kernels.quadrature import (
    Quadrature,
    expectation,
    moving_slope_and_bend,
    plain_expectation,
    slope_of,
)
from tangents.kernels.refinement import refined
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import nan_derivative_unless, with_derivatives_of
from tangents.matrices.reading.operands import operation

_FAULTS = (
    coupled_message("log_likelihood"),
    LEFT_FLAT,
    "log_likelihood is not finite at some point of the quadrature, which reaches about 8 "
    "deviations from the mean. It must be finite for every real entry. Check its sign and data, "
    "and use stable forms, such as `jax.nn.log_sigmoid` and `jax.scipy.special.log_ndtr`.",
    "The quadrature is too coarse: the bound changes with a finer rule. Leave `points` out, or "
    "raise it, or tighten the prior. A likelihood with a jump has no such bound: smooth it.",
    TOO_STRONG,
    f"The search for the best Gaussian did not converge in {MOST_STEPS} steps. Check that "
    "log_likelihood is smooth, and check its sign. Under a flat prior the bound may have no "
    "maximum, as with separated binary data. A very vague prior may need float64.",
    CLASS_IS_TOO_NARROW,
)


_UNRESOLVED = (
    "No rule of quadrature settles some term of f: it is not finite or has much of its mass beyond "
    "8 to 12 deviations, or it varies on under a thousandth of one. Smooth f, use float64 if it "
    "overflows, or average it over samples. To take a fixed rule as it is, pass `points`."
)


def _read_points(points: Any) -> int | None:
    if points is None:
        return None
    if not isinstance(points, int | np.integer) or isinstance(points, bool) or points < 1:
        raise TangentError(
            f"points must be a whole number above 0, and not a traced one, but is {points!r}."
        )
    return int(points)


def _is_coupled(terms: Likelihood, eta: Array, variances: Array) -> Array:
    """It looks away from the mean, where symmetry could hide a slope."""
    return mixes_entries(terms, eta + jnp.sqrt(lax.stop_gradient(variances)) * probe(eta) / 4)


def expected(
    mean: Array, cov: Any, H: Any, f: Likelihood, points: int | None
) -> tuple[Array, Array]:
    """The expectations, and the variances of H x that they come from."""
    points, (mean, cov, H, terms) = _read_points(points), read_terms(mean, cov, H, f, "f")

    def one(mean: Array, H: Any, variances: Array) -> tuple[Array, Array]:
        eta = H.matmul_columns(as_varied_as(terms, mean, H)[:, None])[:, 0]
        eta, variances = varying_like(eta, variances), varying_like(variances, eta)
        is_coupled = _is_coupled(terms, eta, variances)
        if points is not None:
            found, is_unresolved = (
                expectation(Quadrature(points), terms, eta, variances),
                jnp.array(False),
            )
        else:
            judged = refined(*held_fixed((as_pytree(terms, eta + variances), eta, variances)))
            found = expectation(judged.rule, terms, eta, variances)
            # A step has no slope anywhere, so it must be made to depend on η to have a NaN one.
            is_unresolved = jnp.any(~judged.has_value & jnp.isfinite(found))
            found = nan_unless(
                judged.has_value, nan_derivative_unless(judged.has_derivatives, found + 0 * eta)
            )
        return nan_unless(~is_coupled, found), stack([is_coupled, is_unresolved])

    spread = variances(cov, H)
    found, faults = operation(vectorize(one, 1, MATRIX, 1))(mean, H, spread)
    raise_first(faults, [coupled_message("f"), _UNRESOLVED])
    return found, spread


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
        return lax.custom_linear_solve(linear, b, solve_near_identity, solve_near_identity)

    return proposed(lax.custom_root(residual, 0 * known, lambda _, zero: zero, solve))


def _fit(
    points: int | None,
    options: dict[str, bool],
    terms: Likelihood,
    mean: Array,
    cov: Any,
    H: Any,
    start: Any,
) -> tuple[Any, ...]:
    def model_of(mean: Array, cov: Any, H: Any, terms: Likelihood) -> Model:
        return Model.of(mean, cov, H, lambda eta: terms(eta.ravel()), 1, **options)

    model = model_of(mean, cov, H, terms)
    search = best_sites(
        model, points, None if start is None else lax.stop_gradient(start.astype(mean.dtype))
    )
    sites, variances = _moving_optimum(model, search.rule, search.best)
    q, fixed = Candidate.of(model, sites), lax.stop_gradient(variances)

    # The bound is stationary in the sites and the variances, so its gradient needs no iteration.
    # Under strong data, rounding leaves the mean a large slope. So b follows one of Newton's steps,
    # and the mean then moves as it truly does.
    def bound_at(W: Array, eta: Array, variances: Array, rule: Quadrature, given: Packed) -> Array:
        model = model_of(*given.unpack())
        slope = plain_expectation(rule, slope_of(model.terms), eta, variances)
        sites = Sites.matching(eta - model.image(model.mean)[:, 0], slope, -W)
        return Candidate.of(model, sites).bound(rule, variances)[0]

    given = Packed.of((mean, cov, H, as_pytree(terms, q.eta)))
    bound = with_derivatives_of(
        bound_at,
        q.bound(search.rule, fixed)[0],
        search.rule,
        given,
        stationary_in=(sites.precision, q.eta, variances),
    )

    eta = lax.stop_gradient(q.eta)
    is_valid, converged, error = model.request.valid, search.converged, search.error
    is_singular = jnp.isnan(model.kept_volume(q.posterior)) & ~search.met_infinity
    is_lost = loses_curvature(model, q.posterior, lax.stop_gradient(sites.weights))
    faults = [
        _is_coupled(terms, eta, fixed),
        is_singular & is_valid & (model.request.anchored is not None),
        is_valid & ((search.met_infinity & ~converged) | ~jnp.isfinite(error)),
        converged & (error > 1),
        is_singular & is_valid & converged,
        ~(converged & jnp.isfinite(bound)) & ~is_lost,
        is_lost,
    ]
    valid = ~reduce(or_, faults)
    mean, cov = (
        nan_unless(valid, model.mean + q.shift),
        spoiled_unless(valid, without_floor(q.posterior.cov, cov, model.request)),
    )
    return mean, cov, nan_unless(valid, bound), stack([x & ~valid for x in faults])


def variational(
    mean: Array,
    cov: Any,
    H: Any,
    log_likelihood: Likelihood,
    points: int | None,
    start: Any,
    dense: bool,
) -> tuple[Array, Any, Array]:
    points, options = _read_points(points), {"direct": H is None, "dense": bool(dense)}
    start = read_start(start, H, mean.shape[-1])
    mean, cov, H, terms = read_terms(mean, cov, H, log_likelihood, "log_likelihood")
    if H.matrix_shape[0] == 0:
        return unchanged(mean, cov, [H])
    # This is a new function at each call, and so is traced afresh: the data may have changed.
    fit = operation(vectorize(partial(_fit, points, options, terms), 1, MATRIX, MATRIX, 1))
    *found, faults = fit(mean, cov, H, start)
    refuse_singular_prior(found[1], cov, H)
    raise_first(faults, _FAULTS)
    return found[0], found[1], found[2]
