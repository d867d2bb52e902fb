"""`MvNormal` as a Distrax distribution, and back."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from tangents._extras import require
from tangents.core.batching import align_batches
from tangents.core.errors import TangentError
from tangents.distributions.divergences.kl import kl_divergence
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import matmul
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.inverse import inverted
from tangents.matrices.low_rank.thin import Thin
from tangents.matrices.reading.operands import as_matrix

require("distrax", extra="distrax")

import distrax
from tensorflow_probability.substrates.jax.distributions import RegisterKL

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import Diagonal

__all__ = ["from_distrax", "to_distrax"]


class NotGaussianError(TangentError):
    pass


class StructuredNormal(distrax.Distribution):
    def __init__(self, gaussian: MvNormal):
        self.gaussian = gaussian

    def _sample_n(self, key: PRNGKeyArray, n: int) -> Array:
        return self.gaussian.sample(key, (n,))

    def log_prob(self, value: Array) -> Array:
        return self.gaussian.log_prob(value)

    def entropy(self) -> Array:
        return self.gaussian.entropy()

    def mean(self) -> Array:
        return jnp.broadcast_to(self.gaussian.mean, self.batch_shape + self.event_shape)

    mode = median = mean

    def variance(self) -> Array:
        return self.gaussian.variance()

    def covariance(self) -> Array:
        dense = as_matrix(self.gaussian.cov).checked_dense()
        return jnp.broadcast_to(dense, self.batch_shape + 2 * self.event_shape)

    def __getitem__(self, index: Any) -> "StructuredNormal":
        return StructuredNormal(self.gaussian[index])

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.gaussian.event_size,)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.gaussian.batch_shape


@final
class LowRankScale(AbstractPDMatrix):
    """R Rᵀ for Distrax's scale R = diag + U Vᵀ, which no `LowRankPlusDiagonal` can hold."""

    u: Array
    v: Array
    diag: Array

    leaf_ranks = {"u": 2, "v": 2, "diag": 1}
    method_costs = {"*": Cost.LINEAR}

    def root(self) -> AbstractMatrix:
        return Thin(self.u, self.v, self.diag)

    def to_dense(self) -> Array:
        root = self.root().to_dense()
        return matmul(root, root.T)

    def matmul_columns(self, x: Array) -> Array:
        return self.root().matmul_columns(self.root().transpose().matmul_columns(x))

    def diagonal(self) -> Array:
        return _squared_row_norms(self.root())

    def inverse_diagonal(self) -> Array:
        return _squared_row_norms(inverted(self.root()).transpose())


def _squared_row_norms(R: Any) -> Array:
    crossed = matmul(R.left, matmul(R.right.T, R.right)) + 2 * R.diag[:, None] * R.right
    return R.diag**2 + jnp.sum(R.left * crossed, axis=1)


def to_distrax(p: MvNormal) -> distrax.Distribution:
    """A Distrax distribution that keeps the structure of `p`, and uses our KL.

    Examples:
        >>> import tangents as tg
        >>> from tangents.interop.distrax import to_distrax
        >>> to_distrax(tg.MvNormal(0, tg.Diagonal([1, 4]))).stddev().tolist()
        [1.0, 2.0]
    """
    if not isinstance(p, MvNormal):
        raise TangentError(f"to_distrax takes an MvNormal, but got a {type(p).__name__}.")
    return StructuredNormal(p)


def from_distrax(d: distrax.Distribution) -> MvNormal:
    """The `MvNormal` for a Distrax Gaussian over vectors, with its structure.

    Examples:
        >>> import jax.numpy as jnp, distrax
        >>> from tangents.interop.distrax import from_distrax
        >>> d = distrax.MultivariateNormalDiag(scale_diag=jnp.array([1.0, 2.0]))
        >>> from_distrax(d).cov.diag.tolist()
        [1.0, 4.0]
    """
    if isinstance(d, StructuredNormal):
        return d.gaussian
    if isinstance(d, distrax.MultivariateNormalDiag):
        return MvNormal(d.loc, Diagonal(d.scale_diag**2))
    if isinstance(d, distrax.MultivariateNormalFullCovariance):
        return MvNormal(d.loc, d.covariance_matrix)
    if isinstance(d, distrax.MultivariateNormalTri) and d.is_lower:
        return MvNormal(d.loc, Cholesky(d.scale_tri, lower=True))
    if isinstance(d, distrax.MultivariateNormalDiagPlusLowRank):
        fields = align_batches([d.scale_u_matrix, d.scale_v_matrix, d.scale_diag], [2, 2, 1])
        return MvNormal(d.loc, LowRankScale(*fields))
    if isinstance(d, distrax.MultivariateNormalFromBijector):
        return MvNormal(d.loc, PDMat(matmul(d.scale.matrix, d.scale.matrix.mT)))
    independent = isinstance(d, distrax.Independent) and len(d.event_shape) == 1
    if independent and isinstance(d.distribution, distrax.Normal):
        return MvNormal(d.distribution.loc, Diagonal(d.distribution.scale**2))
    raise NotGaussianError(
        f"from_distrax takes a Gaussian over vectors, but got a {type(d).__name__}. Wrap a Normal "
        "as distrax.Independent(normal, 1)."
    )


def _kl(p: Any, q: Any, *unused: Any, **also_unused: Any) -> Array:
    try:
        pair = from_distrax(p), from_distrax(q)
    except NotGaussianError as error:  # Distrax's signal to estimate the divergence by sampling
        raise NotImplementedError(str(error)) from error
    return kl_divergence(*pair)


RegisterKL(StructuredNormal, StructuredNormal)(_kl)
for _theirs in (distrax.MultivariateNormalFromBijector, distrax.Independent):
    RegisterKL(StructuredNormal, _theirs)(_kl)
    RegisterKL(_theirs, StructuredNormal)(_kl)
