"""Our distributions as NumPyro's, and back."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tangents._extras import require
from tangents.core.batching import MATRIX, align_batches, leaf_ranks
from tangents.core.errors import TangentError
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.divergences.kl import kl_divergence
from tangents.distributions.normal import MvNormal
from tangents.distributions.state_space import StateSpace
from tangents.distributions.student import MvStudentT
from tangents.distributions.wishart import AbstractWishart, InverseWishart, Wishart
from tangents.inference.series.arguments import as_data, require_length
from tangents.interop._numpyro_subspace import support_of
from tangents.kernels.arrays import nan_unless, times
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.reading.inputs import ArrayInput
from tangents.matrices.reading.operands import as_matrix
from tangents.rules.linalg import cholesky

require("numpyro", extra="numpyro")

import numpyro.distributions as dist
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.kl import kl_divergence as numpyro_kl

from tangents.interop import _numpyro_guides  # noqa: F401 (it extends NumPyro's guides)
from tangents.interop._numpyro_support import Structured, held_as, structured
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal

__all__ = ["from_numpyro", "structured", "to_numpyro"]


class NotGaussianError(TangentError):
    pass


class StructuredNormal(dist.Distribution):
    pytree_data_fields = ("gaussian",)
    has_rsample = True

    def __init__(self, gaussian: MvNormal, *, validate_args: bool | None = None):
        self.gaussian = gaussian
        super().__init__(gaussian.batch_shape, (gaussian.event_size,), validate_args=validate_args)

    @dist.constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> dist.constraints.Constraint:
        return support_of(self.gaussian)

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

    loc = mode = mean

    @property
    def covariance_matrix(self) -> Array:
        return _dense(self, self.gaussian.cov)

    @property
    def precision_matrix(self) -> Array:
        return _dense(self, self.gaussian.natural()[1])

    @property
    def scale_tril(self) -> Array:
        return _dense(self, cholesky(self.gaussian.cov))


def _dense(d: dist.Distribution, A: Any) -> Array:
    """One matrix for each member of the batch, as NumPyro's own distributions give."""
    dense = as_matrix(A).checked_dense()
    return jnp.broadcast_to(dense, d.batch_shape + dense.shape[-2:])


class StructuredStudentT(dist.Distribution):
    support = dist.constraints.real_vector
    pytree_data_fields = ("ours",)
    has_rsample = True

    def __init__(self, ours: MvStudentT, *, validate_args: bool | None = None):
        self.ours = ours
        super().__init__(ours.batch_shape, (ours.event_size,), validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.ours.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        return self.ours.log_prob(value)

    def entropy(self) -> Array:
        return self.ours.entropy()

    @property
    def df(self) -> Array:
        return self.ours.df

    @property
    def loc(self) -> Array:
        return jnp.broadcast_to(self.ours.loc, self.shape())

    @property
    def mean(self) -> Array:
        return nan_unless(self.df[..., None] > 1, self.loc)

    @property
    def variance(self) -> Array:
        return self.ours.variance()

    @property
    def scale_tril(self) -> Array:
        return _dense(self, cholesky(self.ours.scale))


class StructuredWishart(dist.Distribution):
    """Its values are dense arrays, or else matrices of the class that its support has."""

    pytree_data_fields = ("ours", "_support")
    has_rsample = True

    def __init__(self, ours: Any, support: Any, *, validate_args: bool | None = None):
        self.ours, self._support = ours, support
        super().__init__(ours.batch_shape, (ours.n, ours.n), validate_args=validate_args)

    @property
    def support(self) -> dist.constraints.Constraint:
        return self._support

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Any:
        draws = self.ours.sample(key, sample_shape)
        if isinstance(self.support, Structured):
            return held_as(self.support.like(), draws)
        return draws.to_dense()

    def log_prob(self, value: Any) -> Array:
        return self.ours.log_prob(value)

    def entropy(self) -> Array:
        return self.ours.entropy()

    @property
    def mean(self) -> Array:
        return _dense(self, self.ours.expectation())

    @property
    def variance(self) -> Array:
        return self.ours.variance()

    def expand(self, batch_shape: Sequence[int]) -> dist.Distribution:
        """NumPyro's own way transposes the draws, which it can do only to arrays."""
        expanded = super().expand(batch_shape)
        if expanded is self or not isinstance(self.support, Structured):
            return expanded
        return StructuredWishart(_expanded(self.ours, expanded.batch_shape), self.support)


class StructuredSeries(dist.Distribution):
    support = dist.constraints.real_matrix
    pytree_data_fields = ("ours", "observed")
    has_rsample = True

    def __init__(self, ours: StateSpace, observed: Array, *, validate_args: bool | None = None):
        self.ours, self.observed = align_batches([ours, observed], [MATRIX, 2])
        batch = jnp.broadcast_shapes(ours.batch_shape, observed.shape[:-2])
        super().__init__(batch, observed.shape[-2:], validate_args=validate_args)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return _expanded(self.ours, self.batch_shape).sample(
            key, self.event_shape[0], sample_shape
        )[1]

    def log_prob(self, value: Array) -> Array:
        ys = as_data(value, None, self.event_shape[1])[0]
        if ys.shape[-2] != self.event_shape[0]:
            raise TangentError(
                f"This site has steps={self.event_shape[0]}, but its value has {ys.shape[-2]}."
            )
        return self.ours.log_prob(ys, observed=self.observed)

    def mask(self, mask: Any) -> dist.Distribution:
        """NumPyro's mask is over the batch. For a single series, one of its shape hides steps."""
        if mask is True:
            return self
        (T, m), shape = self.event_shape, jnp.shape(mask)
        if self.batch_shape or shape not in ((T,), (T, m)) or T == 1:
            return _MaskedSeries(self, mask)
        by_step = jnp.asarray(mask, bool).reshape(T, -1)
        return _SeriesMaskedByStep(self.ours, self.observed & by_step)


class _SeriesMaskedByStep(StructuredSeries):
    def log_prob(self, value: Array) -> Array:
        if jnp.ndim(value) > 2 and jnp.shape(value)[-3] == self.event_shape[0]:
            raise TangentError(
                "This mask could hide steps, or whole series, since there are as many of each. To "
                "hide steps, pass `observed` to `to_numpyro`. To hide series, expand the site "
                "first."
            )
        return super().log_prob(value)


class _MaskedSeries(dist.MaskedDistribution):
    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """NumPyro fills what is hidden, and needs a vector to have the shape of the event first."""
        return super().log_prob(as_data(value, None, self.event_shape[1])[0])


def _expanded(p: Any, batch: Sequence[int]) -> Any:
    """A model as a batch of this shape. Only its first leaf grows, so the rest is still shared."""
    first, rank = jax.tree.leaves(p)[0], leaf_ranks(p)[0] or 0
    p = align_batches([p, jnp.zeros(tuple(batch))], [MATRIX, 0])[0]
    grown = jnp.broadcast_to(first, (*batch, *first.shape[first.ndim - rank :]))
    return eqx.tree_at(lambda p: jax.tree.leaves(p)[0], p, grown)


# NumPyro's `scan` stacks the leaves, and then asks for the batch shape that they now have.
promote_batch_shape.register(StructuredNormal, lambda d: StructuredNormal(d.gaussian))
promote_batch_shape.register(StructuredStudentT, lambda d: StructuredStudentT(d.ours))
promote_batch_shape.register(StructuredSeries, lambda d: StructuredSeries(d.ours, d.observed))
promote_batch_shape.register(StructuredWishart, lambda d: StructuredWishart(d.ours, d.support))


def _series_mask(model: StateSpace, steps: Any, observed: Any) -> Array:
    if not isinstance(steps, int | np.integer):
        raise TangentError(
            f"A StateSpace needs `steps`, the length of its series, but got {steps!r}."
        )
    require_length(model, int(steps))
    m = as_matrix(model.observation).matrix_shape[0]
    return as_data(jnp.zeros((steps, m)), observed, m)[1]


def to_numpyro(
    p: AbstractDistribution | StateSpace,
    *,
    like: AbstractMatrix | None = None,
    steps: int | None = None,
    observed: ArrayInput | None = None,
) -> dist.Distribution:
    """A NumPyro distribution that keeps the structure of `p`, for a prior, a likelihood or a guide.

    NumPyro's `kl_divergence`, and so `TraceMeanField_ELBO`, uses ours between it and any Gaussian
    that `from_numpyro` accepts, and between Wisharts of one kind.

    Args:
        p: An `MvNormal`, `MvStudentT`, `Wishart`, `InverseWishart` or `StateSpace`.
        like: For the Wisharts, one `PDMat`, `Cholesky` or inverse of those. The site's values then
            have its class. By default they are dense arrays.
        steps: For a `StateSpace`, which needs it, the length T of the series. The site's values
            have shape `(T, m)`. If m is 1, an observed vector serves too.
        observed: For a `StateSpace`, a mask of the entries that count, as in its `log_prob`.

    Examples:
        >>> import tangents as tg
        >>> from tangents.interop.numpyro import to_numpyro
        >>> to_numpyro(tg.MvNormal(0, tg.Diagonal([1, 4]))).event_shape
        (2,)
    """
    if isinstance(p, StateSpace) and like is None:
        return StructuredSeries(p, _series_mask(p, steps, observed))
    if steps is not None or observed is not None:
        raise TangentError("`steps` and `observed` are for a StateSpace, which takes no `like`.")
    if isinstance(p, AbstractWishart):
        if like is None:
            return StructuredWishart(p, dist.constraints.positive_definite)
        if jax.eval_shape(lambda: held_as(like, PDMat(jnp.eye(p.n)))).shape != like.shape:
            raise TangentError(
                f"like must be one {p.n} × {p.n} matrix, but has shape {like.shape}."
            )
        return StructuredWishart(p, structured(like, of="matrix"))
    if not isinstance(p, MvNormal | MvStudentT) or like is not None:
        raise TangentError(
            "to_numpyro takes an MvNormal, an MvStudentT, a StateSpace, or either Wishart with an "
            f"optional `like`, but got a {type(p).__name__}."
        )
    return StructuredNormal(p) if isinstance(p, MvNormal) else StructuredStudentT(p)


def from_numpyro(d: dist.Distribution) -> MvNormal | MvStudentT | Wishart | InverseWishart:
    """Our distribution for one of NumPyro's, with its structure.

    It takes a result of `to_numpyro` other than a series, a `MultivariateNormal`, a
    `LowRankMultivariateNormal`, a `Normal(...).to_event(1)`, a `MultivariateStudentT`, a `Wishart`,
    an `InverseWishart`, or any of them expanded.

    Examples:
        >>> import jax.numpy as jnp, numpyro.distributions as dist
        >>> from tangents.interop.numpyro import from_numpyro
        >>> from_numpyro(dist.Normal(0, jnp.array([1.0, 2.0])).to_event(1)).cov.diag.tolist()
        [1.0, 4.0]
    """
    if isinstance(d, StructuredNormal):
        return d.gaussian
    if isinstance(d, StructuredStudentT | StructuredWishart):
        return d.ours
    if isinstance(d, dist.ExpandedDistribution):
        base: Any = from_numpyro(d.base_dist)
        if isinstance(base, MvNormal):
            return MvNormal(jnp.broadcast_to(base.mean, d.shape()), base.cov, validate=False)
        rest = (base.loc, base.scale) if isinstance(base, MvStudentT) else (base.scale,)
        return type(base)(jnp.broadcast_to(base.df, d.batch_shape), *rest, validate=False)
    if isinstance(d, dist.MultivariateStudentT):
        return MvStudentT(d.df, d.loc, Cholesky(d.scale_tril, lower=True))
    if isinstance(d, dist.Wishart | dist.InverseWishart):
        family: Any = Wishart if isinstance(d, dist.Wishart) else InverseWishart
        return family(d.concentration, Cholesky(d.scale_tril, lower=True))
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
        f"from_numpyro takes a Gaussian over vectors, a Student's t or a Wishart, but got "
        f"{type(d).__name__} with event shape "
        f"{getattr(d, 'event_shape', None)}. For a Normal, call `.to_event(1)` first."
    )


def _kl(p: Any, q: Any) -> Array:
    try:
        pair = from_numpyro(p), from_numpyro(q)
    except NotGaussianError as error:  # NumPyro's signal to estimate the term by sampling
        raise NotImplementedError from error
    is_improper = [holds_improper(getattr(x, "cov", None)) for x in pair]
    is_restricted = all(holds_improper(getattr(x, "cov", None), Restricted) for x in pair)
    # A flat prior has a density, and so a sampled estimate of the term, but no KL divergence.
    if type(pair[0]) is not type(pair[1]) or (any(is_improper) and not is_restricted):
        raise NotImplementedError
    return kl_divergence(*pair)


_GAUSSIANS = (
    StructuredNormal,
    dist.MultivariateNormal,
    dist.LowRankMultivariateNormal,
    dist.Independent,
)
numpyro_kl.add((StructuredNormal, _GAUSSIANS), _kl)
numpyro_kl.add((_GAUSSIANS, StructuredNormal), _kl)
_WISHARTS = (StructuredWishart, dist.Wishart, dist.InverseWishart)
numpyro_kl.add((StructuredWishart, _WISHARTS), _kl)
numpyro_kl.add((_WISHARTS, StructuredWishart), _kl)
