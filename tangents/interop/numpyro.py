"""`MvNormal` as a NumPyro distribution, and back."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tangents._extras import require
from tangents.core.errors import TangentError
from tangents.distributions.kl import kl_divergence
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import times
from tangents.matrices import Cholesky, Diagonal, LowRankPlusDiagonal

require("numpyro", extra="numpyro")

import numpyro.distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.kl import kl_divergence as numpyro_kl

__all__ = ["from_numpyro", "to_numpyro"]


class NotGaussianError(TangentError):
    pass


class StructuredNormal(dist.Distribution):
    support = dist.constraints.real_vector
    pytree_data_fields = ("gaussian",)
    has_rsample = True

    def __init__(self, gaussian: MvNormal, *, validate_args: bool | None = None):
        self.gaussian = gaussian
        super().__init__(gaussian.batch_shape, (gaussian.event_size,), validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.gaussian.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        return self.gaussian.log_prob(value)

    def entropy(self) -> Array:
        return self.gaussian.entropy()

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.gaussian.mean, self.shape())

    @property
    def variance(self) -> Array:
        return self.gaussian.variance()


@promote_batch_shape.register(StructuredNormal)
def _with_stacked_axes(d: StructuredNormal) -> StructuredNormal:
    """NumPyro's `scan` stacks the leaves, and then asks for the batch shape that they now have."""
    return StructuredNormal(d.gaussian)


def to_numpyro(p: MvNormal) -> dist.Distribution:
    """A NumPyro distribution that keeps the structure of `p`, for use as a prior or a guide.

    NumPyro's `kl_divergence`, and so `TraceMeanField_ELBO`, uses our KL between it and any
    Gaussian that `from_numpyro` accepts.

    Examples:
        >>> import tangents as tg
        >>> from tangents.interop.numpyro import to_numpyro
        >>> to_numpyro(tg.MvNormal(0, tg.Diagonal([1, 4]))).event_shape
        (2,)
    """
    if not isinstance(p, MvNormal):
        raise TangentError(f"to_numpyro takes an MvNormal, but got a {type(p).__name__}.")
    return StructuredNormal(p)


def from_numpyro(d: dist.Distribution) -> MvNormal:
    """The `MvNormal` for a NumPyro Gaussian over vectors, with its structure.

    That is a `MultivariateNormal`, a `LowRankMultivariateNormal`, a `Normal(...).to_event(1)`,
    a result of `to_numpyro`, or any of them expanded.

    Examples:
        >>> import jax.numpy as jnp, numpyro.distributions as dist
        >>> from tangents.interop.numpyro import from_numpyro
        >>> from_numpyro(dist.Normal(0, jnp.array([1.0, 2.0])).to_event(1)).cov.diag.tolist()
        [1.0, 4.0]
    """
    if isinstance(d, StructuredNormal):
        return d.gaussian
    if isinstance(d, dist.ExpandedDistribution):
        base = from_numpyro(d.base_dist)
        return MvNormal(jnp.broadcast_to(base.mean, d.shape()), base.cov, validate=False)
    if isinstance(d, dist.MultivariateNormal):
        return MvNormal(d.mean, Cholesky(d.scale_tril, lower=True))
    if isinstance(d, dist.LowRankMultivariateNormal):
        return MvNormal(d.mean, LowRankPlusDiagonal(d.cov_factor, d.cov_diag))
    if isinstance(d, dist.Independent) and len(d.event_shape) == 1:
        base = d.base_dist
        base = base.base_dist if isinstance(base, dist.ExpandedDistribution) else base
        if isinstance(base, dist.Normal):
            variances = times(jnp.asarray(base.scale) ** 2, jnp.ones(d.event_shape, bool))
            return MvNormal(jnp.broadcast_to(base.loc, d.shape()), Diagonal(variances))
    raise NotGaussianError(
        f"from_numpyro takes a Gaussian over vectors, but got {type(d).__name__} with event shape "
        f"{getattr(d, 'event_shape', None)}. For a Normal, call `.to_event(1)` first."
    )


def _kl(p: Any, q: Any) -> Array:
    try:
        pair = from_numpyro(p), from_numpyro(q)
    except NotGaussianError as error:  # NumPyro's signal to estimate the term by sampling
        raise NotImplementedError from error
    return kl_divergence(*pair)


_GAUSSIANS = (
    StructuredNormal,
    dist.MultivariateNormal,
    dist.LowRankMultivariateNormal,
    dist.Independent,
)
numpyro_kl.add((StructuredNormal, _GAUSSIANS), _kl)
numpyro_kl.add((_GAUSSIANS, StructuredNormal), _kl)
