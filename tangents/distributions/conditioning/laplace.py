"""Laplace's approximation, for a likelihood whose terms each depend on a few entries of H x.

`expansion.py` says how it is made of `update`, and `mode.py` finds the mode.
"""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.distributions.arguments import as_linear_map
from tangents.distributions.conditioning.expansion import Model, Weights
from tangents.distributions.conditioning.mode import MOST_STEPS, mode
from tangents.distributions.conditioning.posterior import (
    CurvedPosterior,
    Posterior,
    Request,
    normalising_constant,
)
from tangents.distributions.conditioning.updating import LEFT_FLAT, unchanged
from tangents.distributions.validity import may_be_singular, spoiled_unless
from tangents.kernels.arrays import diagonal, epsilon, nan_unless
from tangents.matrices import ScaledIdentity
from tangents.matrices.low_rank_plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.reading.inputs import in_common_dtype
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, operation
from tangents.rules.linalg import invquad_rule

Likelihood = Callable[[Array], Array]
_FAULTS = (
    "log_likelihood must act entry by entry, but one of its terms depends on several entries of "
    "H x. Put any mixing of the coordinates into H. For terms of several predictors, pass `width`.",
    "log_likelihood is not concave where the search ended, and the posterior's class, such as a "
    "low-rank precision, cannot hold negative curvature. Pass dense=False, or a dense prior. Check "
    "its sign too: it is a log-likelihood, not a loss.",
    "The search ended at a saddle, or found no maximum: log_likelihood is not concave there, and "
    "the posterior's precision is not positive definite. Pass another `start`. Check the sign too: "
    "it is a log-likelihood, not a loss.",
    LEFT_FLAT,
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
        leak = jax.jvp(model.slope, (eta,), (jnp.where(is_moved, _probe(eta) / scales, 0),))[1]
        return jnp.any(~is_moved & (jnp.abs(leak) > epsilon(eta) ** 0.5 * scales))

    return jnp.any(lax.map(leaks, jnp.arange((len(eta) - 1).bit_length())))


def _probe(eta: Array) -> Array:
    return 2 + jnp.cos(jnp.arange(eta.size, dtype=eta.dtype)).reshape(eta.shape)


def _is_felt(model: Model, found: Posterior, weights: Weights) -> Array:
    """Whether negative curvature would change the posterior, which shows in how it moves the mean.

    A saturated term can round to a negative curvature that does not.
    """
    is_negative = weights.shape[:, 0] < 0
    moved = model.image(found.shift(jnp.where(is_negative, _probe(weights.scales), 0))[:, 0])
    return jnp.any(is_negative & (jnp.abs(weights.scales * moved) > epsilon(moved) ** 0.25))


def _approximate(model: Model, start: Array | None) -> tuple[Array, Any, Array, Array]:
    shift, converged = mode(model, start)
    eta, request = model.image(model.mean + shift), model.request
    weights = Weights.of(model.curvature(eta))
    found, prior = (
        model.posterior(weights),
        request.anchored.whole if request.anchored else request.prior,
    )
    if prior is None or may_be_singular(prior):
        squares = jnp.sum(model.slope(eta) * model.image(shift))
    else:
        balanced = prior.balanced_form()
        squares = invquad_rule(balanced.matrix, balanced.divided(shift))
    # With no surprise, a Gaussian observation's evidence is what it takes from the prior's volume.
    assert found.log_evidence
    volume = found.log_evidence(jnp.zeros_like(eta.ravel())) + normalising_constant(eta.ravel())
    evidence = jnp.sum(model.terms(eta)) - squares / 2 + volume

    eta, weights = lax.stop_gradient((eta, weights))
    is_lost = (
        jnp.array(False) if isinstance(found, CurvedPosterior) else _is_felt(model, found, weights)
    )
    is_singular = jnp.isnan(volume) & request.valid & jnp.all(jnp.isfinite(weights.scales))
    is_saddle = is_singular & jnp.any(_least_curvature(weights.shape) < -(epsilon(eta) ** 0.5))
    is_thin = isinstance(getattr(found.cov, "operand", None), LowRankPlusDiagonal)
    faults = [
        _is_coupled(model, eta, weights.scales),
        is_lost | (is_saddle & is_thin),
        is_saddle,
        is_singular & (request.anchored is not None),
        ~(converged & jnp.isfinite(evidence)),
    ]
    valid = ~reduce(or_, faults)
    mean, flags = (
        nan_unless(valid, model.mean + shift),
        jnp.stack([fault & ~valid for fault in faults]),
    )
    return mean, spoiled_unless(valid, found.cov), nan_unless(valid, evidence), flags


def _least_curvature(C: Array) -> Array:
    """Negative if a 1 × 1 or 2 × 2 minor shows that C is indefinite. It only chooses a message."""
    own = diagonal(C)
    return jnp.minimum(jnp.min(own), jnp.min(own[:, :, None] * own[:, None] - C * C))


def laplace(
    mean: Array, cov: Any, H: Any, log_likelihood: Likelihood, width: int, start: Any, dense: bool
) -> tuple[Array, Any, Array]:
    direct, n = H is None, mean.shape[-1]
    H = ScaledIdentity(jnp.ones((), mean.dtype), n) if direct else as_linear_map(H, "H", n)
    start = None if start is None else as_real_vectors(start, "start", n, "the Gaussian")
    mean, cov, H = in_common_dtype(mean, as_matrix(cov), as_matrix(H))
    rows = H.matrix_shape[0]
    if not isinstance(width, int | np.integer) or width < 1 or rows % width:
        raise TangentError(
            f"width must be a whole number that divides the {rows} rows of H x, but is {width!r}."
        )
    shape = (rows,) if width == 1 else (rows // width, int(width))
    result = jax.eval_shape(
        lambda eta: log_likelihood(eta), jax.ShapeDtypeStruct(shape, mean.dtype)
    )
    if getattr(result, "shape", None) != shape[:1]:
        raise TangentError(
            f"log_likelihood must give one term for each {'entry' if width == 1 else 'group'} of "
            f"H x, "
            f"of shape {shape[:1]}, but gave {getattr(result, 'shape', result)}. Do not sum the "
            f"terms."
        )
    mean, cov, H, _ = in_common_dtype(mean, cov, H, jnp.zeros((), result.dtype))
    if rows == 0:
        return unchanged(mean, cov, [H])

    # This is a new function at each call, and so is traced afresh: the data may have changed.
    def one(mean: Array, cov: Any, H: Any, start: Any) -> tuple[Array, Any, Array, Array]:
        def terms(eta: Array) -> Array:
            return log_likelihood(eta.reshape(shape)).astype(eta.dtype)

        request = Request.of(cov, mean.dtype, direct=direct, dense=dense)
        start = None if start is None else lax.stop_gradient(start.astype(mean.dtype))
        return _approximate(Model(mean, cov, H, terms, int(width), request), start)

    *found, faults = operation(vectorize(one, 1, MATRIX, MATRIX, 1))(mean, cov, H, start)
    if not is_traced(faults) and faults.any():
        raise TangentError(_FAULTS[int(jnp.argmax(faults.reshape(-1, len(_FAULTS)).any(axis=0)))])
    return found[0], found[1], found[2]
