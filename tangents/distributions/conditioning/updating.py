"""Bayes' rule for a linear observation, as users call it: `update`, `reverse` and `product`.

This file reads their arguments, hides missing entries, and maps over batches. The posterior itself
comes from `posterior.py`.
"""

import warnings
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import NotPositiveDefiniteError, require_formable
from tangents.core.trees import is_traced
from tangents.distributions.arguments import as_linear_map, as_noise, as_offset
from tangents.distributions.conditioning import (
    by_anchoring,  # noqa: F401
    by_precisions,  # noqa: F401 (it registers its rules)
)
from tangents.distributions.conditioning.by_joseph import reversed_map
from tangents.distributions.conditioning.conditioned import Conditioned
from tangents.distributions.conditioning.masks import (
    as_mask,
    hidden_constant,
    masked_covariance,
    scaled_rows,
    seen_entries,
)
from tangents.distributions.conditioning.posterior import Request, find_posterior
from tangents.distributions.conditioning.weights import row_weights
from tangents.distributions.conditioning.zero_variances import (
    refuse_singular_prior,
    with_floor,
    without_floor,
)
from tangents.distributions.residuals import as_step
from tangents.distributions.singular import TOO_VAGUE_FOR_ENTRIES, refuse_nan, with_density
from tangents.distributions.validity import (
    has_image,
    may_be_singular,
    spoiled_unless,
)
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    LowRank,
    ScaledIdentity,
    Semidefinite,
)
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.low_rank_plus_diagonal import low_rank_precision
from tangents.matrices.quasiseparable import Quasiseparable
from tangents.matrices.reading.inputs import in_common_dtype, in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_operand, as_real_vectors, operation
from tangents.matrices.sparse_algebra import holds_sparse

LEFT_FLAT = (
    "The observations leave the posterior flat along some direction, or too nearly so for this "
    "precision. Drop fixed effects that are collinear or never observed. If an intercept stands "
    "beside an intrinsic field, `restrict` the field to sum to zero. If the model is sound, centre "
    "its regressors, or use float64."
)
_REDUNDANT = (
    "The exact observations are redundant: some follow from the others, or from what the Gaussian "
    "already fixes, so their covariance is singular. Drop those, hide them with `observed`, or "
    "give them noise. If the Gaussian is a very vague Semidefinite, start from a Cholesky."
)
_NO_FACTOR = (
    "The noise is singular, so the posterior is too, and a Cholesky cannot hold it. Start from a "
    "Semidefinite, or pass noise=None for observations that are all exact."
)
_TOO_VAGUE = (
    "The posterior's sparse precision is singular at this precision: the observations leave some "
    "direction open, and the prior is too vague to fix it. Tighten the prior, or use float64."
)
_UNSEEN = (
    "Rounding would decide the posterior: the Gaussian is so vague in a direction that H does not "
    "see that its rounding outweighs the noise. Tighten the prior, or use float64."
)
_TOO_ALIKE = (
    "The covariance of the observations is singular at this precision: the prior is so vague that "
    "it hides their noise. Tighten the prior, use float64, or pass dense=True."
)
TOO_PRECISE_FOR_SERIES = (
    "Rounding would decide the posterior: the noise is too small a share of the series' own "
    "variance. Use float64 or more noise, or `StateSpace.smooth`, which takes exact observations."
)
_UNSTABLE = (
    "A smoother that took this step would magnify its rounding without bound: some direction of "
    "the state is nearly known, and gets almost no new noise. Use `StateSpace.smooth`, which is "
    "stable at every state."
)
_RANK_IN_DOUBT = (
    "Rounding would decide the rank of the covariance of A x + ε, and so the gain: some of its "
    "coordinates follow from the others almost exactly. Add noise to them, drop them, or use "
    "float64. To smooth a series, use `StateSpace.smooth`, which needs no such gain."
)


def _is_empty(noise: Any, m: int) -> bool:
    return m == 0 and as_matrix(as_operand(noise, "The noise")).matrix_shape == (0, 0)


@operation
def unchanged(mean: Array, cov: Any, others: list[Any]) -> tuple[Array, Any, Array]:
    """The result of no observations: the prior, and an evidence of 0 for each member."""
    mean, cov, _ = in_common_precision(mean, cov, others)
    shape, valid = batch_shape([mean[..., None], cov, *others]), has_image(cov)
    mean = spoiled_unless(valid, jnp.broadcast_to(mean, (*shape, mean.shape[-1])), 1)
    return mean, spoiled_unless(valid, cov), nan_unless(valid, jnp.zeros(shape, mean.dtype))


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
    labelled = {"H's rows": (H, 0), "y": (y, -1), "observed": (observed, -1)}
    require_one_order(labelled | both_axes("the noise", noise))
    require_one_order({"y's rows": (y, 0), "observed's rows": (observed, 0)})
    H = None if H is None else as_linear_map(H, "H", mean.shape[-1])
    m = mean.shape[-1] if H is None else as_matrix(H).matrix_shape[0]
    noise = None if noise is None or _is_empty(noise, m) else as_noise(noise, m, "H")
    y = as_real_vectors(y, "y", m, "the Gaussian" if H is None else "H's rows")
    observed = None if observed is None else as_mask(observed, m, "y")
    if m == 0:
        return unchanged(mean, cov, [H, y[..., None]])
    result = _update(mean, cov, H, y, noise, observed, with_evidence, bool(dense))
    _warn_of_wide_factor(result[1])
    if noise is not None and not may_be_singular(noise):
        refuse_singular_prior(result[1], cov, (H, noise))
    if holds_improper(cov):
        refuse_nan(result[1], (cov, H, noise), LEFT_FLAT, valid=(cov, noise))
    elif noise is None or may_be_singular(noise):
        no_factor = noise is not None and isinstance(cov, Cholesky)
        refuse_nan(result[1], (cov, H, noise), _NO_FACTOR if no_factor else _REDUNDANT)
    elif isinstance(result[1], Quasiseparable):
        refuse_nan(result[1], (cov, H, noise), TOO_PRECISE_FOR_SERIES, valid=(cov, noise))
    elif isinstance(cov, Semidefinite):
        refuse_nan(result[1], (cov, H, noise), TOO_VAGUE_FOR_ENTRIES, valid=(cov, noise))
    elif isinstance(result[1], Conditioned):
        refuse_nan(result[1], (cov, H, noise), _TOO_ALIKE, valid=(cov, noise))
    elif isinstance(result[1], Cholesky):
        refuse_nan(result[1], (cov, H, noise), _UNSEEN, valid=(cov, noise))
    elif holds_sparse(result[1]):
        refuse_nan(result[0], (mean, cov, H, y, noise), _TOO_VAGUE)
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
) -> tuple[Array, Any, Any]:
    direct, exact, m = H is None, noise is None, y.shape[-1]
    H = ScaledIdentity(jnp.ones((), mean.dtype), m) if direct else as_matrix(H)
    noise = LowRank(jnp.zeros((m, 0), mean.dtype)) if exact else as_matrix(noise)
    mean, cov, H, y, noise = in_common_dtype(mean, as_matrix(cov), H, y, noise)

    def one(
        mean: Array, y: Array, cov: AbstractMatrix, H: AbstractMatrix, noise: Any, observed: Any
    ) -> tuple[Array, Any, Any]:
        if observed is not None:
            H, noise = scaled_rows(H, observed.astype(y.dtype)), masked_covariance(noise, observed)
            y = seen_entries(y, observed)
        # The rules for singular noise take a singular prior as it is.
        prior = cov if may_be_singular(noise) else with_floor(cov, H, row_weights(noise))
        request = Request.of(prior, y.dtype, direct=direct, exact=exact, dense=dense)
        posterior = find_posterior(prior, H, noise, request)
        new_cov = posterior.cov if prior is cov else without_floor(posterior.cov, cov, request)
        surprise = y[:, None] - H.matmul_columns(mean[:, None])
        evidence: Any = posterior.log_evidence
        evidence = evidence(surprise[:, 0]) if with_evidence else None
        if with_evidence and observed is not None:
            # With nothing seen, the terms would leave rounding. The product keeps any NaN.
            evidence += hidden_constant(observed, y.dtype)
            evidence *= jnp.any(observed).astype(y.dtype)
        return mean + posterior.shift(surprise)[:, 0], new_cov, evidence

    model, ranks = (cov, H, noise, observed), (MATRIX, MATRIX, MATRIX, 1)
    new_mean, new_cov, evidence = vectorize(as_step(one, cov), 1, 1, *ranks)(mean, y, *model)
    if new_mean.shape[:-1] != batch_shape(
        [*model[:3], None if observed is None else observed[..., None]]
    ):
        # The covariance does not depend on y or the mean, so a batch of those shares one.
        def of_model(*model: Any) -> Any:
            return one(jnp.zeros(mean.shape[-1], y.dtype), jnp.zeros(m, y.dtype), *model)[1]

        new_cov = vectorize(of_model, *ranks)(*model)
    return new_mean, new_cov, evidence


def multiplied(p_mean: Array, P: Any, q_mean: Array, Q: Any) -> tuple[Array, Any, Array]:
    """p(x) q(x) is p's prior times the likelihood of seeing q's mean, under the noise Q."""

    def claim_to_be_prior(cov: Any) -> tuple[bool, bool]:
        # A singular prior may have any noise, and a structured prior keeps its structure under a
        # diagonal one. The other ways round do not hold.
        return may_be_singular(cov), not as_matrix(cov).matrix_traits.diagonal

    if holds_improper(Q) or (not holds_improper(P) and claim_to_be_prior(Q) > claim_to_be_prior(P)):
        p_mean, P, q_mean, Q = q_mean, Q, p_mean, P
    result = _update(p_mean, P, None, q_mean, Q, None, True, True)
    if may_be_singular(P):
        message = (
            "Both Gaussians are singular along a common direction, so their product has no "
            "normaliser. Add noise to one of them with `affine`."
        )
        refuse_nan(result[1], (P, Q), message)
    return result


def reverse(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Array, Array, Any]:
    require_one_order({"A's rows": (A, 0), "b": (b, -1)} | both_axes("the noise", noise))
    A = as_linear_map(A, "A", mean.shape[-1])
    m = as_matrix(A).matrix_shape[0]
    require_formable((mean.shape[-1], max(m, mean.shape[-1])), cov, A)
    noise = LowRank(jnp.zeros((m, 0), mean.dtype)) if noise is None else as_noise(noise, m, "A")
    gain, offset, rest, is_stable = _reverse(mean, cov, A, as_offset(b, m), noise)
    if not is_traced(is_stable) and not is_stable.all():
        raise NotPositiveDefiniteError(_UNSTABLE)
    if may_be_singular(cov) or may_be_singular(noise):
        refuse_nan(gain, (cov, A, noise), _RANK_IN_DOUBT, valid=(cov, noise))
    return with_density(
        (gain, offset, rest), "reverse step in this class", cov, points=(mean, A, b, noise)
    )


@operation
def _reverse(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Any, ...]:
    mean, cov, A, b, noise = in_common_dtype(
        mean, as_matrix(cov), as_matrix(A), b, as_matrix(noise)
    )
    gain, rest, is_stable = vectorize(reversed_map, MATRIX, MATRIX, MATRIX)(cov, A, noise)
    expected = A.matmul_columns(mean[..., None])[..., 0]
    expected = expected if b is None else plus(expected, b)
    return gain, plus(mean, -matmul(gain, expected[..., None])[..., 0]), rest, is_stable
