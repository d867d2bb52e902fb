"""Wishart's distribution over positive definite matrices, and that of its inverse.

Both are written through the KL divergence between centred Gaussians, D(P, Q). With ν degrees of
freedom, the log-density of X is

    c(ν) − ν D(X / ν, scale) − ½ (n + 1) log det X        for Wishart's
    c(ν) − ν D(scale / ν, X) − ½ (n + 1) log det X        for its inverse

So every pair of structures costs what its KL does, and nothing large cancels as ν grows.
"""

import abc
from collections.abc import Sequence
from math import log, pi
from typing import Any, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.normal import as_sample_shape
from tangents.distributions.student import log_gamma_draws
from tangents.kernels.arrays import (
    at_least,
    diagonal_matrix,
    matmul,
    nan_unless,
    plus,
    stack,
    times,
)
from tangents.kernels.gamma import digamma_over_log, log_gamma_ratio, remainder
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.covariance.arguments import as_covariance
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import with_density
from tangents.matrices.covariance.validation import validated
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dispatch.table import KL
from tangents.matrices.inverse import Inverse, inverted
from tangents.matrices.reading.inputs import ArrayInput, in_common_precision
from tangents.matrices.reading.operands import as_matrix, as_result, operation


class AbstractWishart(AbstractDistribution):
    df: Array
    scale: Any
    n: int = eqx.field(static=True)

    covariance_fields, positive_fields = ("scale",), ("df",)
    leaf_ranks = {"df": 0, "scale": MATRIX}

    def __init__(self, df: ArrayInput, scale: MatrixLike, *, validate: bool | None = None):
        with eagerly_if_known(scale):
            scale = as_covariance(scale, "scale")
        self.n = as_matrix(scale).matrix_shape[0]
        self.set_fields(validate=validate, df=df, scale=scale)

    def lower_bound(self, field: str) -> float:
        return self.n - 1

    def _with_density(self, result: Any, what: str) -> Any:
        return with_density(result, what, self.scale, points=jnp.log(self.df - (self.n - 1)))

    def log_prob(self, x: MatrixLike) -> Array:
        """The log-density of an array `(..., n, n)` or a matrix type, over its lower triangle.

        `x` is checked as a covariance is: it raises unless it is positive definite, or traced.
        """
        with eagerly_if_known(x):
            x = validated(as_covariance(x, "x"), None, "x")
        if as_matrix(x).matrix_shape != (self.n, self.n):
            raise TangentError(
                f"x must be {self.n} × {self.n} to match scale, but has shape {as_matrix(x).shape}."
            )
        return with_density(_each(_log_prob, self, x), "density", self.scale, x)

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return self._with_density(_each(_entropy, self), "entropy")

    def expected_logdet(self) -> Array:
        """E log det X."""
        return self._with_density(_each(_expected_logdet, self), "expected logdet")

    def kl_divergence(self, other: Self) -> Array:
        """KL(self ‖ other), for another of the same class and size."""
        if type(other) is not type(self) or other.n != self.n:
            raise TangentError(
                f"The KL divergence of a {type(self).__name__} of size {self.n} has a closed form "
                f"only against another, but got a {type(other).__name__} of size "
                f"{getattr(other, 'n', '?')}."
            )
        value = _each(_kl_divergence, self, other)
        return with_density(value, "KL divergence", self.scale, other.scale)

    @abc.abstractmethod
    def expectation(self) -> AbstractMatrix:
        """E X, in the class of `scale`."""

    @abc.abstractmethod
    def variance(self) -> Array:
        """That of each entry of X, of shape `batch_shape + (n, n)`."""


@final
class Wishart(AbstractWishart):
    """The distribution of a sum of `df` outer products of draws from N(0, `scale`), as in SciPy.

    Args:
        df: The degrees of freedom, `(...)`, which need not be whole. They must exceed n − 1.
        scale: A covariance of any type, as for `MvNormal`.
        validate: As for `MvNormal`. Unchecked, an invalid `df` gives NaN.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.Wishart(5, [[2, 1], [1, 2]]).log_prob([[4, 2], [2, 5]])), 4)
        -6.6301
    """

    def expectation(self) -> AbstractMatrix:
        """df times `scale`, in its class."""
        return _multiple(self.scale, nan_unless(self.df > self.n - 1, self.df))

    def variance(self) -> Array:
        """That of each entry of X, of shape `batch_shape + (n, n)`."""
        df = nan_unless(self.df > self.n - 1, self.df)
        return _variances(self.scale, df, df)

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Cholesky:
        """Reparameterised draws, as one `Cholesky` of batch shape `shape + batch_shape`."""
        return self._with_density(_bartlett(self, key, as_sample_shape(shape)), "Cholesky factor")


@final
class InverseWishart(AbstractWishart):
    """The distribution of X, where X⁻¹ is `Wishart(df, scale⁻¹)`, as SciPy's `invwishart`.

    The arguments are those of `Wishart`.

    Examples:
        >>> import tangents as tg
        >>> tg.InverseWishart(5, tg.Diagonal([2, 4])).expectation().diag.tolist()
        [1.0, 2.0]
    """

    def expectation(self) -> AbstractMatrix:
        """`scale` / (df − n − 1), in its class. It raises, or is NaN when traced, if df ≤ n + 1."""
        return _multiple(self.scale, 1 / self._spare_df(1, "an expectation"))

    def variance(self) -> Array:
        """That of each entry of X. It raises, or is NaN when traced, if df ≤ n + 3."""
        k = self._spare_df(3, "a variance")
        common = 1 / (k + 3) / (k + 2) / k
        return _variances(self.scale, common * (k + 4) / (k + 2), common)

    def _spare_df(self, needed: int, what: str) -> Array:
        if not is_traced(self.df) and np.any(np.asarray(self.df) <= self.n + needed):
            raise TangentError(
                f"An InverseWishart has {what} only if df > n + {needed} = {self.n + needed}, but "
                f"df is {np.min(np.asarray(self.df))}."
            )
        return nan_unless(self.df > self.n + needed, self.df - (self.n + needed))

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Inverse:
        """Reparameterised draws, as an `Inverse(Cholesky)` of batch shape `shape + batch_shape`."""
        factor = _bartlett(self, key, as_sample_shape(shape))
        return Inverse(self._with_density(factor, "Cholesky factor"))


@operation
def _multiple(A: Any, factor: Array) -> Any:
    multiple = as_result(as_matrix(A).positive_multiple(factor, jnp.sqrt(factor)))
    return nan_unless_valid(as_matrix(A).semidefiniteness(), multiple)


@operation
def _variances(scale: Any, of_own: Array, of_diagonal: Array) -> Array:
    """`of_own` Sᵢⱼ² + `of_diagonal` Sᵢᵢ Sⱼⱼ, for the scale S."""

    def one(A: Any, of_own: Array, of_diagonal: Array) -> Array:
        S = factorise(A, "singular").matrix.checked_dense()
        crossed = (of_diagonal * jnp.diagonal(S))[:, None] * jnp.diagonal(S)[None]
        return nan_unless(as_matrix(A).semidefiniteness(), of_own * S * S + crossed)

    return vectorize(one, MATRIX, 0, 0)(scale, of_own, of_diagonal)


@operation
def _each(function: Any, *args: Any) -> Array:
    """`function` of each member of the batch, and NaN for any with an invalid `df`."""

    def one(*args: Any) -> Array:
        valid = [p.df > p.n - 1 for p in args if isinstance(p, AbstractWishart)]
        value = function(*args)
        return nan_unless(jnp.all(stack(valid)) & ~jnp.isnan(value), value)

    batch_shape(list(args))
    return vectorize(one, *[MATRIX] * len(args))(*in_common_precision(*args))


def _shifts(p: AbstractWishart) -> Array:
    """Γₙ(a) is a constant times the product of Γ(a + shift)."""
    return -jnp.arange(p.n, dtype=p.df.dtype) / 2


def _constant(p: AbstractWishart) -> Array:
    """c(ν) = n a (log a − 1) − log Γₙ(a), with a = ν / 2."""
    a, n = p.df / 2, p.n
    of_powers = n * (n + 1) / 4 * jnp.log(a) - n / 2 * log(2 * pi) - n * (n - 1) / 4 * log(pi)
    return of_powers - n * remainder(a) - jnp.sum(log_gamma_ratio(a, _shifts(p)))


def _log_excess(p: AbstractWishart) -> Array:
    """E log det W − log det E W for Wishart's W. It is also −2 E D, for both distributions."""
    return jnp.sum(digamma_over_log(p.df / 2, _shifts(p)))


def _spread(weight: Array, size: Array | float, P: Any, Q: Any) -> Array:
    """`weight` times D(`size` / `weight` P, Q).

    The weight cancels from the trace term of this product. Autodiff would subtract two copies of
    that term, which is huge in the tails. So D is taken at a fixed weight, and the exact effect of
    moving the weight is added.
    """
    A, n, fixed = as_matrix(P), as_matrix(P).matrix_shape[0], lax.stop_gradient(weight)
    zero, factor = jnp.zeros(n, A.dtype), size / fixed
    log_ratio = factorise(P).logdet() - factorise(Q).logdet()
    parts = map(as_matrix, innermost_parts(A))
    if A.cost_of("logdet") is Cost.DENSE or all(x.implements("positive_multiple") for x in parts):
        D = KL(as_result(A.positive_multiple(factor, jnp.sqrt(factor))), Q, zero, zero).run()
    else:  # a multiple of this type would be dense, so the factor is applied to the terms of D
        rest = (factor - 1) * (n + log_ratio) - n * jnp.log(factor)
        D = factor * KL(P, Q, zero, zero).run() + rest / 2
    change = (weight - fixed) / fixed
    moved = change * (log_ratio + n * jnp.log(factor)) - n * (
        (1 + change) * jnp.log1p(change) - change
    )
    return fixed * (D - moved / 2)


def _log_prob(p: AbstractWishart, x: Any) -> Array:
    pair = (x, p.scale) if isinstance(p, Wishart) else (p.scale, x)
    spread = _spread(p.df, 1.0, *pair)
    return _constant(p) - spread - (p.n + 1) / 2 * factorise(x).logdet()


def _expected_logdet(p: AbstractWishart) -> Array:
    of_df = p.n * jnp.log(p.df) + _log_excess(p)
    logdet = factorise(p.scale).logdet()
    return nan_unless(jnp.isfinite(logdet), logdet + (of_df if isinstance(p, Wishart) else -of_df))


def _entropy(p: AbstractWishart) -> Array:
    return (p.n + 1) / 2 * _expected_logdet(p) - p.df / 2 * _log_excess(p) - _constant(p)


def _kl_divergence(p: AbstractWishart, q: AbstractWishart) -> Array:
    pair = (p.scale, q.scale) if isinstance(p, Wishart) else (q.scale, p.scale)
    of_df = (p.df - q.df) / 2 * _log_excess(p) + (_constant(p) - _constant(q))
    return at_least(0.0, _spread(q.df, p.df, *pair) + of_df)


@operation
def _bartlett(p: AbstractWishart, key: PRNGKeyArray, shape: tuple[int, ...]) -> Cholesky:
    """A draw of Wishart's W, which is X or X⁻¹. Its factor is the scale's times a random one."""
    require_formable((p.n, p.n), p.scale)
    scale = factorise(p.scale).matrix
    root = (scale if isinstance(p, Wishart) else inverted(scale)).cholesky().to_dense()
    for_normal, for_gamma = jax.random.split(key)
    below = jax.random.normal(for_normal, (*shape, *p.batch_shape, p.n, p.n), p.df.dtype)
    a = times(plus(p.df[..., None] / 2, _shifts(p)), jnp.ones_like(below[..., 0]))
    pivots = jnp.exp((log_gamma_draws(for_gamma, a) + log(2)) / 2)
    factor = vectorize(matmul, 2, 2)(root, jnp.tril(below, -1) + diagonal_matrix(pivots))
    valid = (p.df > p.n - 1) & jnp.isfinite(scale.logdet())
    return Cholesky(nan_unless(valid[..., None, None], factor), lower=True)
