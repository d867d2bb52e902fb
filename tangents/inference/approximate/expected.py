"""The expectation of each term of a function of H x, by quadrature."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import held_fixed
from tangents.inference.approximate.likelihoods import (
    Likelihood,
    as_varied_as,
    coupling_fault,
    mixes_rows,
    probe,
    read_terms,
)
from tangents.inference.variances import group_covariances, variances
from tangents.kernels import cubature
from tangents.kernels.arrays import diagonal, nan_unless, varying_like
from tangents.kernels.quadrature import Quadrature, expectation
from tangents.kernels.refinement import refined
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import nan_derivative_unless
from tangents.matrices.covariance.refusals import refuse
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.reading.operands import operation

_UNRESOLVED = Fault(
    "No rule of quadrature settles some term of f: it is not finite or has much of its mass beyond "
    "8 to 12 deviations, or it varies on under a thousandth of one. Smooth f, use float64 if it "
    "overflows, or average it over samples. To take a fixed rule as it is, pass `points`.",
    TangentError,
)


_UNSETTLED = Fault(
    "No product rule settles some term of f, which varies too sharply for its deviations. Pass a "
    "`key`, to average it over draws, or `points`, to take a fixed rule as it is.",
    TangentError,
)
WIDEST_RULE, DRAWS = 3, 100


def read_points(points: Any) -> int | None:
    if points is None:
        return None
    if not isinstance(points, int | np.integer) or isinstance(points, bool) or points < 1:
        raise TangentError(
            f"points must be a whole number above 0, and not a traced one, but is {points!r}."
        )
    return int(points)


def mixes_terms(terms: Likelihood, eta: Array, variances: Array) -> Array:
    """Whether a term depends on another's entry. At the mean, symmetry could hide that."""
    x = probe(eta)
    pullback = jax.vjp(terms, lax.stop_gradient(eta + jnp.sqrt(variances) * x / 4))[1]
    weights = x.reshape(len(x), -1)[:, 0]

    def size_of_slopes(weights: Array) -> Array:
        return jnp.sum(jnp.abs(pullback(weights)[0]).reshape(len(x), -1), axis=1)

    return mixes_rows(size_of_slopes, weights, size_of_slopes(weights), is_symmetric=False)


def _of_groups(
    mean: Array, H: Any, terms: Likelihood, covs: Array, points: int | None, key: Any
) -> Array:
    *_, m, width, _ = covs.shape
    if key is None and width > WIDEST_RULE:
        raise TangentError(
            f"A rule of quadrature serves up to {WIDEST_RULE} predictors for each term, but width "
            f"is {width}. Pass a `key`, and the terms are averaged over `points` draws."
        )
    shape = (*batch_shape([mean[..., None], H, covs[..., 0]]), points or DRAWS, m, width)
    draws = None if key is None else jax.random.normal(key, shape, mean.dtype)

    def one(mean: Array, H: Any, covs: Array, draws: Any) -> tuple[Array, Status]:
        eta = H.matmul_columns(as_varied_as(terms, mean, H)[:, None]).reshape(m, width)
        eta, covs = varying_like(eta, covs), varying_like(covs, eta)
        is_coupled, is_settled = mixes_terms(terms, eta, diagonal(covs)), jnp.array(True)
        if draws is not None:
            rule = cubature.Nodes(draws, jnp.full(len(draws), 1 / len(draws), eta.dtype))
            found = cubature.expectation(rule, terms, eta, covs)
        elif points is not None:
            found = cubature.expectation(
                cubature.Nodes.hermite(points, width, eta.dtype), terms, eta, covs
            )
        else:
            found, is_settled = cubature.judged_expectation(terms, eta, covs)
        status = coupling_fault("f").when(is_coupled) + _UNSETTLED.unless(jnp.all(is_settled))
        return nan_unless(~is_coupled, found), status

    found, status = operation(vectorize(one, 1, MATRIX, 3, 3))(mean, H, covs, draws)
    refuse(status)
    return found


def expected(
    mean: Array, cov: Any, H: Any, f: Likelihood, points: int | None, width: int, key: Any
) -> tuple[Array, Array]:
    """The expectations, and the variances of H x that they come from."""
    points, (mean, cov, H, terms) = read_points(points), read_terms(mean, cov, H, f, "f", width)
    if width > 1 or key is not None:
        covs = group_covariances(cov, H, int(width))
        return _of_groups(mean, H, terms, covs, points, key), covs

    def one(mean: Array, H: Any, variances: Array) -> tuple[Array, Status]:
        eta = H.matmul_columns(as_varied_as(terms, mean, H)[:, None])[:, 0]
        eta, variances = varying_like(eta, variances), varying_like(variances, eta)
        is_coupled = mixes_terms(terms, eta, variances)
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
        status = coupling_fault("f").when(is_coupled) + _UNRESOLVED.when(is_unresolved)
        return nan_unless(~is_coupled, found), status

    spread = variances(cov, H)
    found, status = operation(vectorize(one, 1, MATRIX, 1))(mean, H, spread)
    refuse(status)
    return found, spread
