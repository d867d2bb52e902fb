"""The multivariate Student's t distribution."""

from collections.abc import Sequence
from functools import partial
from math import log, pi
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.staging import eagerly_if_known
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.normal import MvNormal, as_sample_shape
from tangents.inference.conditioning import coordinates
from tangents.kernels.arrays import align, epsilon, nan_unless, plus, times
from tangents.kernels.gamma import digamma_over_log, log_gamma_ratio
from tangents.kernels.units import log_of_power, quotient, unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, may_be_singular
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.covariance.arguments import as_covariance
from tangents.matrices.covariance.density import unless_infinite
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import with_density
from tangents.matrices.covariance.validity import nan_unless_valid
from tangents.matrices.forms import invquad_rule
from tangents.matrices.reading.inputs import ArrayInput, as_array, as_indices, in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, as_result, operation


@final
class MvStudentT(AbstractDistribution):
    """A Gaussian with heavy tails, as SciPy's `multivariate_t`, or a batch of them.

    Args:
        df: The degrees of freedom, `(...)`, which are positive. Infinity gives the Gaussian.
        loc: Shape `(..., n)`, or a scalar, which is broadcast.
        scale: A covariance of any type, as for `MvNormal`. The distribution's own covariance is
            df / (df − 2) times this.
        validate: As for `MvNormal`. Unchecked, an invalid `df` gives NaN.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.MvStudentT(1, 0, [[1]]).log_prob([0])), 4)  # Cauchy's −log π
        -1.1447
    """

    df: Array
    loc: Array
    scale: Any

    covariance_fields, positive_fields = ("scale",), ("df",)
    leaf_ranks = {"df": 0, "loc": 1, "scale": MATRIX}

    def __init__(
        self, df: ArrayInput, loc: ArrayInput, scale: MatrixLike, *, validate: bool | None = None
    ):
        require_one_order({"loc": (loc, -1)} | both_axes("scale", scale))
        require_one_order({"df": (df, 0), "loc's rows": (loc, 0)})
        with eagerly_if_known(scale):
            scale = as_covariance(scale, "scale")
        loc, n = as_array(loc, "loc"), as_matrix(scale).matrix_shape[0]
        loc = as_real_vectors(loc, "loc", n, "scale") if loc.ndim else jnp.broadcast_to(loc, (n,))
        self.set_fields(validate=validate, df=df, loc=loc, scale=scale)

    @property
    def event_size(self) -> int:
        """The length n of one draw."""
        return self.loc.shape[-1]

    def _gaussian(self) -> MvNormal:
        return MvNormal(self.loc, self.scale, validate=False)

    def _around(self, gaussian: MvNormal) -> "MvStudentT":
        return MvStudentT(self.df, gaussian.mean, gaussian.cov, validate=False)

    def log_prob(self, x: ArrayInput) -> Array:
        """The log-density at `x`, `(..., n)`, whose leading axes broadcast with the batch."""
        x = as_real_vectors(x, "x", self.event_size, "loc")
        return with_density(_log_prob(self, x), "density", self.scale, points=(self.loc, x))

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Array:
        """Draws of shape `shape + batch_shape + (n,)`, reparameterised in every field."""
        return _sample(self, key, as_sample_shape(shape))

    def sample_and_log_prob(
        self, key: PRNGKeyArray, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """`sample`'s draws, and their log-densities."""
        return (draws := self.sample(key, shape)), self.log_prob(draws)

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return plus(self._gaussian().entropy(), _entropy_of_tails(self.df, self.event_size))

    def variance(self, A: MatrixLike | None = None) -> Array:
        """The variances of x, or of A x. They are infinite if df ≤ 2, and NaN if df ≤ 1."""
        df = 2 * _half(self.df)[..., None]
        factor = jnp.where(df > 2, df / jnp.where(df > 2, df - 2, 1), jnp.inf)
        return times(nan_unless(df > 1, factor), self._gaussian().variance(A))

    def stddev(self, A: MatrixLike | None = None) -> Array:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance(A))

    def affine(self, A: MatrixLike, b: ArrayInput | None = None) -> "MvStudentT":
        """The distribution of A x + b. Its scale has the class that `MvNormal.affine` gives."""
        return self._around(self._gaussian().affine(A, b))

    def marginal(self, indices: slice | ArrayInput) -> "MvStudentT":
        """The distribution of `x[indices]`, for a slice, distinct integers or a boolean mask."""
        return self._around(self._gaussian().marginal(indices))

    def given(self, indices: slice | ArrayInput, values: ArrayInput) -> "MvStudentT":
        """The other coordinates, given `x[indices]`. Surprising values widen their scale."""
        rest = self._gaussian().given(indices, values)
        indices = coordinates.read_indices(indices, self.event_size, "given")
        df, scale = _widened(self, indices, as_array(values, "values"), rest)
        return MvStudentT(df, rest.mean, scale, validate=False)


def _half(df: Array) -> Array:
    """df / 2, or NaN if that is not positive. Beyond the cap, the Gaussian is exact to rounding."""
    return nan_unless(df > 0, jnp.minimum(df, epsilon(df) ** -2)) / 2


def _squares(offset: Array, scale: AbstractMatrix) -> tuple[Array, Array]:
    """offsetᵀ scale⁻¹ offset, as a number times 4 ** an integer, since far tails overflow."""
    balanced = scale.balanced_form()
    offset = balanced.divided(offset)
    unit = jnp.maximum(unit_of_deviation(jnp.max(jnp.abs(offset))) - 16, 0)
    return invquad_rule(balanced.matrix, offset * power_of_two(-unit, offset.dtype)), unit


def _finite(df: Array) -> Array:
    """`df`, with a stand-in for infinity. Any smaller cap would show far out in the tails."""
    return jnp.minimum(df, jnp.finfo(df.dtype).max / 8)


def _tail(df: Array, n: int, squares: Array, unit: Array) -> Array:
    """½ (df + n) log(1 + q / df), for q = `squares` times 4 ** `unit`, which may overflow."""
    root, u, finite = power_of_two(unit, df.dtype), epsilon(df), _finite(df)
    share = quotient(squares * root, finite)  # q / df, over `root`
    size = jnp.where(jnp.isinf(df), 0, lax.stop_gradient(share * root))
    is_gaussian, is_far = size < u * u, size > 1 / u
    near = jnp.log1p(jnp.where(is_far, 0, share) * root)
    far = (
        jnp.log(jnp.where(is_far, squares, 1)) - jnp.log(finite) + log_of_power(2 * unit, df.dtype)
    )
    gaussian = jnp.where(is_gaussian, squares, 0) * root * (1 + quotient(n, finite)) / 2 * root
    return jnp.where(is_gaussian, gaussian, (finite + n) / 2 * jnp.where(is_far, far, near))


def _log_density(df: Array, offset: Array, scale: AbstractMatrix) -> Array:
    a, h, infinite = _half(df), jnp.asarray(len(offset) / 2, df.dtype), jnp.isinf(offset)
    tail = _tail(df, len(offset), *_squares(jnp.where(infinite, 0, offset), scale))
    logdet = balanced_logdet(scale)
    value = log_gamma_ratio(a, h) - h * log(2 * pi) - logdet / 2 - tail
    value = nan_unless(jnp.isfinite(logdet) & (a > 0), value)
    return unless_infinite(jnp.any(infinite), value)


@operation
def _log_prob(p: MvStudentT, x: Array) -> Array:
    p, x = in_common_precision(p, x)
    batch_shape([p, x[..., None]])
    return vectorize(_log_density, 0, 1, MATRIX)(p.df, plus(x, -p.loc), factorise(p.scale).matrix)


@operation
def _sample(p: MvStudentT, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    for_normal, for_gamma = jax.random.split(key)
    # Each member of the batch needs its own Gaussian draw, even if only `df` tells them apart.
    zero = times(jnp.zeros_like(p.df)[..., None], jnp.zeros_like(p.loc))
    draws = MvNormal(zero, p.scale, validate=False).sample(for_normal, shape)
    a = times(_half(p.df), jnp.ones_like(draws[..., 0]))
    log_weight = log_gamma_draws(for_gamma, a) - jnp.log(a)
    return plus(p.loc, jnp.exp(-log_weight / 2)[..., None] * draws)


def log_gamma_draws(key: PRNGKeyArray, a: Array) -> Array:
    """Logarithms of Gamma(a) draws. JAX's sampler would never return for a NaN, so it gets none."""
    # The sampler cannot take a sharded batch, so it is given one member at a time.
    keys = jax.random.split(key, a.shape)
    draw = vectorize(partial(jax.random.loggamma, dtype=a.dtype), keys.ndim - a.ndim, 0)
    return nan_unless(a > 0, draw(keys, jnp.where(a > 0, a, 1)))


@operation
def _entropy_of_tails(df: Array, n: int) -> Array:
    """What the entropy exceeds the Gaussian's by."""
    a = _half(df)
    h = jnp.full_like(a, n / 2)
    mean_tail = digamma_over_log(a, h) - digamma_over_log(a, 0 * h)
    return (a + h) * mean_tail - h - log_gamma_ratio(a, h)


@operation
def _widened(p: MvStudentT, indices: Any, values: Array, rest: MvNormal) -> tuple[Array, Any]:
    p, values, rest = in_common_precision(p, values.astype(rest.mean.dtype), rest)
    n, fixed = p.event_size, as_indices(indices) % p.event_size
    if may_be_singular(p.scale):
        seen = p._gaussian().marginal(fixed)
        offset, scale = plus(values, -seen.mean), seen.cov
    else:
        # With the rest at its conditional mean, the whole vector is as surprising as the values
        # are. That needs no marginal, which may be dense.
        places = jnp.concatenate([fixed, as_indices(coordinates.other_indices(indices, n))])
        whole = vectorize(lambda *parts: jnp.concatenate(parts), 1, 1)(values, rest.mean)
        offset, scale = plus(whole[..., jnp.argsort(places)], -p.loc), p.scale
    squares, unit = vectorize(_squares, 1, MATRIX)(offset, factorise(scale).matrix)
    df, squares = align(_finite(p.df), squares * power_of_two(2 * unit, p.df.dtype))
    factor = quotient(df + squares, df + len(fixed))
    widened = as_matrix(rest.cov).positive_multiple(factor, jnp.sqrt(factor))
    return nan_unless(p.df > 0, p.df + len(fixed)), nan_unless_valid(p.df > 0, as_result(widened))
