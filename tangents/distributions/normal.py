"""The multivariate normal distribution."""

from collections.abc import Sequence
from math import log, pi
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, align_batches, batch_shape, vectorize
from tangents.core.custom_vjp import projected
from tangents.core.errors import TangentError
from tangents.core.registry import register
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.distributions import conditioning, transforms
from tangents.distributions.covariance import as_covariance, validated
from tangents.distributions.density import log_density
from tangents.kernels.arrays import nan_unless, plus
from tangents.matrices import Inverse
from tangents.matrices.base import MatrixLike
from tangents.matrices.definite import definite
from tangents.matrices.inputs import (
    ArrayInput,
    as_array,
    common_dtype,
    in_common_precision,
    with_precision,
)
from tangents.matrices.labels import both_axes, require_one_order
from tangents.matrices.operands import as_matrix, as_vectors, operation
from tangents.rules.linalg import balanced_logdet


@final
class MvNormal(eqx.Module):
    """A real Gaussian, or a batch of them, with a covariance of any Hermitian type.

    Args:
        mean: Shape `(..., n)`, or a scalar, which is broadcast.
        cov: A matrix type, or an array `(..., n, n)`, which becomes a `PDMat`.
        validate: `None` checks the covariance if its values are known, `True` checks it under
            `jit` too, and `False` never does. Unchecked, an invalid one gives NaN in values and
            gradients.

    Raises:
        NotPositiveDefiniteError: If a checked covariance is indefinite, is not finite, or is
            asymmetric by more than 1e-3 of the two deviations that an entry joins.

    Warns:
        SingularCovarianceWarning: If a checked dense covariance is singular to working precision.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.MvNormal(0, [[2, 1], [1, 2]]).log_prob([1, 0])), 4)
        -2.7205
    """

    mean: Array
    cov: Any

    def __init__(self, mean: ArrayInput, cov: MatrixLike, *, validate: bool | None = None):
        require_one_order({"The mean": (mean, -1)} | both_axes("the covariance", cov))
        mean = as_array(mean, "The mean")
        with eagerly_if_known(cov):
            cov = as_covariance(cov, "The covariance")
            dtype = common_dtype((mean, cov))
            cov = validated(with_precision(cov, dtype), validate, "The covariance")
        n = as_matrix(cov).matrix_shape[0]
        if jnp.iscomplexobj(mean):
            raise TangentError("The mean is complex, but MvNormal is real. Pass `mean.real`.")
        mean = as_vectors(mean, "The mean", n, "the covariance") if mean.ndim else jnp.full(n, mean)
        fields = align_batches([jnp.asarray(mean, dtype), cov], [1, MATRIX])
        # Whatever later uses of the fields produce, the caller gets the canonical gradient.
        self.mean, self.cov = projected(fields) if is_traced(fields) else fields

    @classmethod
    def from_precision(
        cls, mean: ArrayInput, precision: MatrixLike, *, validate: bool | None = None
    ) -> "MvNormal":
        """The Gaussian whose covariance is `Inverse(precision)`."""
        require_one_order({"The mean": (mean, -1)} | both_axes("the precision", precision))
        with eagerly_if_known(precision):
            cov = Inverse(as_covariance(precision, "The precision"))
        return cls(mean, cov, validate=validate)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """That of the mean and of the covariance, broadcast together."""
        return batch_shape(self)

    @property
    def event_size(self) -> int:
        """The length n of one draw."""
        return self.mean.shape[-1]

    def log_prob(self, x: ArrayInput) -> Array:
        """The log-density at `x`, `(..., n)`, whose leading axes broadcast with the batch."""
        x = as_vectors(x, "x", self.event_size, "the mean")
        if jnp.iscomplexobj(x):
            raise TangentError("x is complex, but MvNormal is real. Pass `x.real`.")
        return _log_prob(self, x)

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape + (n,)`."""
        return _sample(self, key, tuple(int(size) for size in np.atleast_1d(shape)))

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return _entropy(self)

    def variance(self) -> Array:
        """The diagonal of the covariance, of shape `batch_shape + (n,)`."""
        return _variance(self)

    def affine(self, A: MatrixLike, b: ArrayInput | None = None) -> "MvNormal":
        """The distribution of A x + b. Its covariance is `congruence(cov, A)`.

        If `A` has more rows than columns, it has a mean and variances, but no density.
        """
        return MvNormal(*transforms.affine(self.mean, self.cov, A, b), validate=False)

    def marginal(self, indices: slice | ArrayInput) -> "MvNormal":
        """The distribution of `x[indices]`, for a slice, distinct integers or a boolean mask."""
        return MvNormal(*transforms.marginal(self.mean, self.cov, indices), validate=False)

    def condition(self, H: MatrixLike, y: ArrayInput, noise: MatrixLike) -> "MvNormal":
        """The posterior of x, given y = H x + ε.

        Args:
            H: An array or matrix `(..., m, n)`.
            y: The observations, `(..., m)`.
            noise: The covariance of ε, such as `ScaledIdentity(variance, m)`.
        """
        return MvNormal(*conditioning.condition(self.mean, self.cov, H, y, noise), validate=False)


register(MvNormal, ranks={"mean": 1, "cov": MATRIX})


@operation
def _log_prob(p: MvNormal, x: Array) -> Array:
    p, x = in_common_precision(p, x)
    batch_shape([p, x[..., None]])
    return vectorize(log_density, 1, MATRIX)(plus(x, -p.mean), definite(p.cov))


@operation
def _sample(p: MvNormal, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    cov = definite(p.cov)
    noise = jax.random.normal(key, (*shape, *p.batch_shape, p.event_size, 1), p.mean.dtype)
    draws = cov.root().matmul_columns(noise)[..., 0]
    return plus(p.mean, nan_unless(jnp.isfinite(cov.logdet())[..., None], draws))


@operation
def _entropy(p: MvNormal) -> Array:
    logdet = vectorize(balanced_logdet, MATRIX)(definite(p.cov))
    entropy = (logdet + p.event_size * (1 + log(2 * pi))) / 2
    return jnp.broadcast_to(nan_unless(jnp.isfinite(logdet), entropy), p.batch_shape)


@operation
def _variance(p: MvNormal) -> Array:
    cov = as_matrix(p.cov)
    if cov.stored_parts:  # an inverse inside it needs a valid operand
        cov = definite(cov)
    variances = cov.diagonal()
    valid = jnp.all(jnp.isfinite(variances) & (variances >= 0), axis=-1, keepdims=True)
    return jnp.broadcast_to(nan_unless(valid, variances), (*p.batch_shape, p.event_size))
