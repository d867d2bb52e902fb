"""The expectation of each term of a function of H x, by quadrature."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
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
from tangents.inference.variances import variances
from tangents.kernels.arrays import nan_unless, varying_like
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
    return mixes_rows(lambda x: pullback(x)[0], x, jnp.abs(pullback(x)[0]), is_symmetric=False)


def expected(
    mean: Array, cov: Any, H: Any, f: Likelihood, points: int | None
) -> tuple[Array, Array]:
    """The expectations, and the variances of H x that they come from."""
    points, (mean, cov, H, terms) = read_points(points), read_terms(mean, cov, H, f, "f")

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
