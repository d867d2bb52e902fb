"""Bayes' rule for a linear observation, as users call it: `update`, `reverse` and `product`.

This file reads their arguments, hides missing entries, and maps over batches. The posterior itself
comes from `routes.py`.
"""

import warnings
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import require_formable
from tangents.inference.conditioning.masks import (
    as_mask,
    hidden_constant,
    masked_covariance,
    scaled_rows,
    seen_entries,
)
from tangents.inference.conditioning.observation import Observation, row_weights
from tangents.inference.conditioning.routes import find_posterior
from tangents.inference.conditioning.singular import REDUNDANT, reversed_map
from tangents.inference.conditioning.zero_variances import (
    refuse_singular_prior,
    with_floor,
    without_floor,
)
from tangents.inference.residuals import as_step
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.covariance.arguments import as_linear_map, as_noise, as_offset
from tangents.matrices.covariance.factor import factorise, factorise_by_type
from tangents.matrices.covariance.refusals import (
    refuse,
    refuse_unsolved,
    with_density,
)
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.covariance.validity import has_image, nan_unless_valid
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.low_rank.plus_diagonal import low_rank_precision
from tangents.matrices.reading.inputs import in_common_dtype, in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_real_vectors, operation

_BOTH_SINGULAR = Fault(
    "Both Gaussians are singular along a common direction, so their product has no normaliser. Add "
    "noise to one of them with `affine`."
)


def _is_empty(noise: Any, m: int) -> bool:
    return m == 0 and as_matrix(as_operand(noise, "The noise")).matrix_shape == (0, 0)


@operation
def unchanged(mean: Array, cov: Any, others: list[Any]) -> tuple[Array, Any, Array]:
    """The result of no observations: the prior, and an evidence of 0 for each member."""
    mean, cov, _ = in_common_precision(mean, cov, others)
    shape, valid = batch_shape([mean[..., None], cov, *others]), has_image(cov)
    mean = nan_unless_valid(valid, jnp.broadcast_to(mean, (*shape, mean.shape[-1])), 1)
    return mean, nan_unless_valid(valid, cov), nan_unless(valid, jnp.zeros(shape, mean.dtype))


def _warn_of_wide_factor(posterior: Any) -> None:
    """Each observation of a thin precision adds a column to it, which is soon of no use."""
    precision = low_rank_precision(posterior)
    if precision and precision.factor.shape[-1] > precision.factor.shape[-2]:
        warnings.warn(
            "This posterior's low-rank precision has more columns than rows. Each further update "
            "adds more, and compiles a new program. For a series of updates, start from a "
            "Cholesky, such as `Cholesky.from_matrix(cov)`, which keeps its shape.",
            stacklevel=5,  # past `MvNormal.update`, to its caller
        )


def read_observations(
    n: int, H: Any, y: Any, noise: Any, observed: Any
) -> tuple[Any, Array, Any, Any]:
    labelled = {"H's rows": (H, 0), "y": (y, -1), "observed": (observed, -1)}
    require_one_order(labelled | both_axes("the noise", noise))
    require_one_order({"y's rows": (y, 0), "observed's rows": (observed, 0)})
    H = None if H is None else as_linear_map(H, "H", n)
    m = n if H is None else as_matrix(H).matrix_shape[0]
    noise = None if noise is None or _is_empty(noise, m) else as_noise(noise, m, "H")
    y = as_real_vectors(y, "y", m, "the Gaussian" if H is None else "H's rows")
    observed = None if observed is None else as_mask(observed, m, "y")
    return H, y, noise, observed


def update(
    mean: Array,
    cov: Any,
    H: Any,
    y: Any,
    noise: Any,
    observed: Any,
    with_evidence: bool,
    dense: bool,
) -> tuple[Array, Any, Any]:
    """The posterior's mean and covariance, and the log evidence if it is asked for."""
    H, y, noise, observed = read_observations(mean.shape[-1], H, y, noise, observed)
    if y.shape[-1] == 0:
        return unchanged(mean, cov, [H, y[..., None]])
    result, status = _update(mean, cov, H, y, noise, observed, with_evidence, bool(dense))
    _warn_of_wide_factor(result[1])
    if noise is not None and not may_be_singular(noise):
        refuse_singular_prior(result[1], cov, (H, noise))
    refuse(status, (cov, H, noise), valid=(cov, noise))
    if iterative_parts((cov, noise)):
        refuse_unsolved(
            result, (mean, cov, H, noise, y if observed is None else seen_entries(y, observed))
        )
    return result


@operation
def _update(
    mean: Array,
    cov: Any,
    H: Any,
    y: Array,
    noise: Any,
    observed: Any,
    with_evidence: bool,
    dense: bool,
) -> tuple[tuple[Array, Any, Any], Status]:
    direct, exact, m = H is None, noise is None, y.shape[-1]
    H = ScaledIdentity(jnp.ones((), mean.dtype), m) if direct else as_matrix(H)
    noise = LowRank(jnp.zeros((m, 0), mean.dtype)) if exact else as_matrix(noise)
    mean, cov, H, y, noise = in_common_dtype(mean, as_matrix(cov), H, y, noise)

    def one(
        mean: Array, y: Array, cov: AbstractMatrix, H: AbstractMatrix, noise: Any, observed: Any
    ) -> tuple[Array, Any, Any, Status]:
        if observed is not None:
            H, noise = scaled_rows(H, observed.astype(y.dtype)), masked_covariance(noise, observed)
            y = seen_entries(y, observed)
        # The route for singular noise takes a singular prior as it is.
        floored = cov if may_be_singular(noise) else with_floor(cov, H, row_weights(noise))
        prior = factorise(floored, "improper", y.dtype)
        posterior = find_posterior(
            prior, Observation(H, factorise_by_type(noise), direct, exact), dense
        )
        new_cov = posterior.cov if floored is cov else without_floor(posterior.cov, cov, prior)
        surprise = y[:, None] - H.matmul_columns(mean[:, None])
        evidence: Any = posterior.log_evidence(surprise[:, 0]) if with_evidence else None
        if with_evidence and observed is not None:
            # With nothing seen, the terms would leave rounding. The product keeps any NaN.
            evidence += hidden_constant(observed, y.dtype)
            evidence *= jnp.any(observed).astype(y.dtype)
        status = posterior.status + (posterior.of_evidence if with_evidence else Status())
        return mean + posterior.shift(surprise)[:, 0], new_cov, evidence, status

    model, ranks = (cov, H, noise, observed), (MATRIX, MATRIX, MATRIX, 1)
    new_mean, new_cov, evidence, status = vectorize(as_step(one, cov), 1, 1, *ranks)(
        mean, y, *model
    )
    if new_mean.shape[:-1] != batch_shape(
        [*model[:3], None if observed is None else observed[..., None]]
    ):
        # The covariance does not depend on y or the mean, so a batch of those shares one.
        def of_model(*model: Any) -> Any:
            return one(jnp.zeros(mean.shape[-1], y.dtype), jnp.zeros(m, y.dtype), *model)[1]

        new_cov = vectorize(of_model, *ranks)(*model)
    return (new_mean, new_cov, evidence), status


def multiplied(p_mean: Array, P: Any, q_mean: Array, Q: Any) -> tuple[Array, Any, Array]:
    """p(x) q(x) is p's prior times the likelihood of seeing q's mean, under the noise Q."""

    def claim_to_be_prior(cov: Any) -> tuple[bool, bool]:
        # A singular prior may have any noise, and a structured prior keeps its structure under a
        # diagonal one. The other ways round do not hold.
        return may_be_singular(cov), not as_matrix(cov).matrix_traits.diagonal

    if holds_improper(Q) or (not holds_improper(P) and claim_to_be_prior(Q) > claim_to_be_prior(P)):
        p_mean, P, q_mean, Q = q_mean, Q, p_mean, P
    result, status = _update(p_mean, P, None, q_mean, Q, None, True, True)
    refuse(status.reworded(REDUNDANT, _BOTH_SINGULAR), (P, Q), valid=(P, Q))
    return result


def reverse(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Array, Array, Any]:
    require_one_order({"A's rows": (A, 0), "b": (b, -1)} | both_axes("the noise", noise))
    A = as_linear_map(A, "A", mean.shape[-1])
    m = as_matrix(A).matrix_shape[0]
    require_formable((mean.shape[-1], max(m, mean.shape[-1])), cov, A)
    noise = LowRank(jnp.zeros((m, 0), mean.dtype)) if noise is None else as_noise(noise, m, "A")
    gain, offset, rest, status = _reverse(mean, cov, A, as_offset(b, m), noise)
    refuse(status, (cov, A, noise), valid=(cov, noise))
    return with_density(
        (gain, offset, rest), "reverse step in this class", cov, points=(mean, A, b, noise)
    )


@operation
def _reverse(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Any, ...]:
    mean, cov, A, b, noise = in_common_dtype(
        mean, as_matrix(cov), as_matrix(A), b, as_matrix(noise)
    )
    gain, rest, status = vectorize(reversed_map, MATRIX, MATRIX, MATRIX)(cov, A, noise)
    expected = A.matmul_columns(mean[..., None])[..., 0]
    expected = expected if b is None else plus(expected, b)
    return gain, plus(mean, -matmul(gain, expected[..., None])[..., 0]), rest, status
