"""The multivariate normal distribution."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log, pi
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from tangents.core.batching import MATRIX, align_batches, batch_shape, vectorize
from tangents.core.custom_vjp import projected
from tangents.core.errors import TangentError
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.distributions.affine import affine
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.improper import (
    improper_log_density,
    require_proper,
    restrict,
    restricted_entropy,
)
from tangents.inference.approximate.driver import approximate
from tangents.inference.approximate.expected import expected, read_points
from tangents.inference.approximate.laplace import at_mode
from tangents.inference.approximate.variational import at_best_bound
from tangents.inference.conditioning import coordinates, updating
from tangents.inference.conditioning.masks import (
    as_mask,
    masked_covariance,
    masked_log_density,
    seen_entries,
)
from tangents.inference.left_out import leave_one_out
from tangents.inference.variances import variances
from tangents.kernels.arrays import nan_unless, plus
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.covariance.arguments import as_covariance, as_linear_map
from tangents.matrices.covariance.density import log_density
from tangents.matrices.covariance.equivalents import equivalent, without_factors
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.refusals import (
    holds_nan,
    refuse_nan,
    refuse_own_faults,
    refuse_unsolved,
    with_density,
)
from tangents.matrices.covariance.validation import validated
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dispatch.algebra import inv
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.intrinsic import require_placed
from tangents.matrices.inverse import Inverse, held_precision, holds_inverse
from tangents.matrices.reading.inputs import (
    ArrayInput,
    as_array,
    common_dtype,
    in_common_precision,
    with_precision,
)
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_real_vectors,
    as_result,
    as_vectors,
    operation,
)
from tangents.rules.linalg import solve


@final
class MvNormal(AbstractDistribution):
    """A real Gaussian, or a batch of them, with a covariance of any Hermitian type.

    Args:
        mean: Shape `(..., n)`, or a scalar, which is broadcast.
        cov: A matrix type, or an array `(..., n, n)`, which becomes a `PDMat`. If it is singular,
            the Gaussian can be sampled, mapped and conditioned, but has no density.
        validate: With `None`, an invalid covariance raises if its values are known, and gives NaN
            if they are traced. `True` raises under `jit` too. `False` checks nothing here, so an
            array that is not symmetric is then read as its symmetric part.

    Raises:
        NotPositiveDefiniteError: If the covariance is indefinite, is not finite, or is asymmetric
            by more than 1e-3 of the two deviations that an entry joins.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.MvNormal(0, [[2, 1], [1, 2]]).log_prob([1, 0])), 4)
        -2.7205
    """

    mean: Array
    cov: Any

    covariance_fields = ("cov",)
    leaf_ranks = {"mean": 1, "cov": MATRIX}

    def __init__(self, mean: ArrayInput, cov: MatrixLike, *, validate: bool | None = None):
        require_one_order({"The mean": (mean, -1)} | both_axes("the covariance", cov))
        mean = as_array(mean, "The mean")
        with eagerly_if_known(cov):
            cov = as_covariance(cov, "The covariance")
            require_placed(cov)
            dtype = common_dtype((mean, cov))
            cov = validated(with_precision(cov, dtype), validate, "The covariance")
        n = as_matrix(cov).matrix_shape[0]
        if jnp.iscomplexobj(mean):
            raise TangentError("The mean is complex, but MvNormal is real. Pass `mean.real`.")
        mean = as_vectors(mean, "The mean", n, "the covariance") if mean.ndim else jnp.full(n, mean)
        fields = align_batches([jnp.asarray(mean, dtype), cov], [1, MATRIX])
        # Whatever later uses of the fields produce, the caller gets the canonical gradient.
        self.mean, self.cov = fields[0], projected(fields[1]) if is_traced(fields[1]) else fields[1]

    @classmethod
    def from_precision(
        cls, mean: ArrayInput, precision: MatrixLike, *, validate: bool | None = None
    ) -> "MvNormal":
        """The Gaussian whose covariance is `Inverse(precision)`."""
        require_one_order({"The mean": (mean, -1)} | both_axes("the precision", precision))
        with eagerly_if_known(precision):
            cov = Inverse(as_covariance(precision, "The precision"))
        return cls(mean, cov, validate=validate)

    @classmethod
    def from_natural(
        cls, information: ArrayInput, precision: MatrixLike, *, validate: bool | None = None
    ) -> "MvNormal":
        """The Gaussian with these natural parameters, Σ⁻¹ μ and Σ⁻¹. It undoes `natural`."""
        labelled = {"The information": (information, -1)} | both_axes("the precision", precision)
        require_one_order(labelled)
        with eagerly_if_known(precision):
            centred = cls(0, inv(as_covariance(precision, "The precision")), validate=validate)
        information = as_real_vectors(information, "information", centred.event_size, "precision")
        return cls(_applied(centred.cov, information, False), centred.cov, validate=False)

    def natural(self) -> tuple[Array, AbstractMatrix]:
        """The natural parameters: the information Σ⁻¹ μ, and the precision `tg.inv(cov)`."""
        information = _applied(self.cov, self.mean, True)
        with_density(information, "natural parameters", self.cov, points=self.mean)
        return information, inv(
            without_factors(factorise(self.cov).matrix) if may_be_singular(self.cov) else self.cov
        )  # type: ignore[return-value]

    @property
    def event_size(self) -> int:
        """The length n of one draw."""
        return self.mean.shape[-1]

    def log_prob(self, x: ArrayInput, *, observed: ArrayInput | None = None) -> Array:
        """The log-density at `x`, `(..., n)`, whose leading axes broadcast with the batch.

        With a boolean mask `observed`, it is that of the entries which the mask selects. The others
        may hold NaN, and get gradient zero.
        """
        for axis in (0, -1):
            require_one_order({"x": (x, axis), "observed": (observed, axis)})
        x = as_real_vectors(x, "x", self.event_size, "the mean")
        if observed is None:
            return with_density(_log_prob(self, x), "density", self.cov, points=(self.mean, x))
        observed = as_mask(observed, self.event_size, "x")
        value, offset = _masked_log_prob(self, x, observed)
        if iterative_parts(self.cov) and not is_traced(value) and holds_nan(value):
            masked = vectorize(masked_covariance, MATRIX, 1)(self.cov, observed)
            refuse_own_faults(value, masked, offset)
        return with_density(value, "density", self.cov, points=offset)

    def sample(self, key: PRNGKeyArray, shape: int | Sequence[int] = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape + (n,)`."""
        require_proper(self.cov, "samples")
        draws = _sample(self, key, as_sample_shape(shape))
        refuse_unsolved(draws, self)
        if not may_be_singular(self.cov):
            with_density(
                draws, "root in this class, such as a Semidefinite has", self.cov, points=self.mean
            )
        return draws

    def sample_and_log_prob(
        self, key: PRNGKeyArray, shape: int | Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """`sample`'s draws and their log-densities, from one factorisation."""
        if may_be_singular(self.cov) or holds_improper(self.cov) or iterative_parts(self.cov):
            return (draws := self.sample(key, shape)), self.log_prob(draws)
        found = _sample_and_log_prob(self, key, as_sample_shape(shape))
        return with_density(found, "density", self.cov, points=self.mean)

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        require_proper(self.cov, "entropy")
        return with_density(_entropy(self), "entropy", self.cov)

    def variance(self, A: MatrixLike | None = None) -> Array:
        """The diagonal of the covariance, of shape `batch_shape + (n,)`.

        Given `A`, `(..., m, n)`, it is the m variances of A x. Their covariance is never formed.
        """
        require_proper(self.cov, "variances")
        if A is None:
            return _with_digits(_variance(self), self.cov)
        A = as_linear_map(A, "A", self.event_size)
        found = _with_digits(variances(self.cov, A), self.cov, A)
        batch = batch_shape([self, found[..., None]])
        return jnp.broadcast_to(found, (*batch, found.shape[-1]))

    def stddev(self, A: MatrixLike | None = None) -> Array:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance(A))

    def affine(
        self, A: MatrixLike, b: ArrayInput | None = None, *, noise: MatrixLike | None = None
    ) -> "MvNormal":
        """The distribution of A x + b + ε, where ε is independent of x and has covariance `noise`.

        With no noise, the covariance is `congruence(cov, A)`, but a `Semidefinite` if `A` is tall.
        With noise, a `Cholesky` and a `Semidefinite` each keep their class.
        """
        return MvNormal(*affine(self.mean, self.cov, A, b, noise), validate=False)

    def marginal(self, indices: slice | ArrayInput) -> "MvNormal":
        """The distribution of `x[indices]`, for a slice, distinct integers or a boolean mask."""
        return MvNormal(*coordinates.marginal(self.mean, self.cov, indices), validate=False)

    def given(self, indices: slice | ArrayInput, values: ArrayInput) -> "MvNormal":
        """The other coordinates, in their order, given that `x[indices]` equals `values`."""
        return MvNormal(*coordinates.given(self.mean, self.cov, indices, values), validate=False)

    def restrict(self, A: MatrixLike, values: ArrayInput | None = None) -> "MvNormal":
        """This Gaussian given A x = `values`, which are 0 by default.

        A has few rows, and costs one solve for each. The covariance stays implicit, as a
        `Restricted`, and `update` and `laplace` keep the restriction. The density, entropy and KL
        divergence are taken on the subspace. Flat directions that lie in it stay flat.

        Raises:
            NotPositiveDefiniteError: If the restrictions are redundant. Traced, they give NaN.
        """
        return MvNormal(*restrict(self.mean, self.cov, A, values), validate=False)

    def condition(
        self,
        H: MatrixLike | None,
        y: ArrayInput,
        noise: MatrixLike | None,
        *,
        observed: ArrayInput | None = None,
        dense: bool = True,
    ) -> "MvNormal":
        """The posterior of x, given y = H x + ε.

        Args:
            H: An array or matrix `(..., m, n)`. `None` is the identity.
            y: The observations, `(..., m)`.
            noise: The covariance of ε, such as `ScaledIdentity(variance, m)`. With `None`, the
                observations are exact, and the posterior is singular.
            observed: A boolean mask `(..., m)` of the entries of y that were seen. It may be
                traced. The others may hold NaN, and get gradient zero.
            dense: With `False`, a posterior that would be dense takes a better structure if it has
                one, and otherwise stays implicit, as a `Conditioned`.

        Raises:
            NotPositiveDefiniteError: If exact observations are redundant. Traced, they give NaN.
        """
        mean, cov, _ = updating.update(self.mean, self.cov, H, y, noise, observed, False, dense)
        return MvNormal(mean, cov, validate=False)

    def update(
        self,
        H: MatrixLike | None,
        y: ArrayInput,
        noise: MatrixLike | None,
        *,
        observed: ArrayInput | None = None,
        dense: bool = True,
    ) -> tuple["MvNormal", Array]:
        """`condition`'s posterior, and the log evidence log p(y), which share their work."""
        mean, cov, evidence = updating.update(
            self.mean, self.cov, H, y, noise, observed, True, dense
        )
        return MvNormal(mean, cov, validate=False), evidence

    def leave_one_out(
        self, H: MatrixLike | None, y: ArrayInput, noise: MatrixLike
    ) -> tuple[Array, Array]:
        """`(mean, variance)` of each entry of y = H x + ε, given all the others.

        The noise must be diagonal. It costs what the posterior's variances do.

        Raises:
            TangentError: If the others say too little about an entry for this precision, as when it
                alone fixes a flat effect. Traced, that entry is NaN.

        Examples:
            >>> import tangents as tg
            >>> level, noise = tg.MvNormal(0, tg.Flat(1)), tg.ScaledIdentity(1, 3)
            >>> [x.round(4).tolist() for x in level.leave_one_out([[1]] * 3, [1, 2, 6], noise)]
            [[4.0, 3.5, 1.5], [1.5, 1.5, 1.5]]
        """
        return leave_one_out(self.mean, self.cov, H, y, noise)

    def laplace(
        self,
        H: MatrixLike | None,
        log_likelihood: Callable[[Array], Array],
        *,
        width: int = 1,
        observed: ArrayInput | None = None,
        start: ArrayInput | None = None,
        dense: bool = True,
    ) -> tuple["MvNormal", Array]:
        """`update` for a likelihood that is not Gaussian, by Laplace's approximation.

        The posterior is centred at the mode, and has `update`'s class. Derivatives, in this
        Gaussian, in H and in whatever the function closes over, come from the optimality condition.

        Args:
            H: An array or matrix `(..., m, n)`. `None` is the identity.
            log_likelihood: From H x, of shape `(m,)`, to the m terms of the log-likelihood. Each
                must be smooth, and depend on its own entry alone. It need not be concave.
            width: Above 1, consecutive rows of H x form groups of this size. The function then
                takes `(m, width)`, and gives one term for each group.
            observed: A boolean mask `(..., m)` of the terms that count. It may be traced. The data
                of the others, and their rows of H, may hold NaN.
            start: Where the search begins, `(..., n)`. By default that is this Gaussian's mean.
            dense: As for `condition`.

        Raises:
            TangentError: If the search for the mode does not converge, or ends at a saddle, or the
                function is found not to be as above. Traced, the result is NaN.
        """
        mean, cov, evidence = approximate(
            at_mode, self.mean, self.cov, H, log_likelihood, width, observed, start, dense
        )
        return MvNormal(mean, cov, validate=False), evidence

    def variational(
        self,
        H: MatrixLike | None,
        log_likelihood: Callable[[Array], Array],
        *,
        points: int | None = None,
        observed: ArrayInput | None = None,
        start: ArrayInput | None = None,
        dense: bool = True,
    ) -> tuple["MvNormal", Array]:
        """The Gaussian q that maximises the evidence lower bound, and that maximum.

        The bound is `q.expected(H, log_likelihood).sum() - kl_divergence(q, self)`. q has
        `laplace`'s class. Derivatives, in this Gaussian, in H and in whatever the function closes
        over, come from the optimality condition.

        Args:
            H: An array or matrix `(..., m, n)`. `None` is the identity.
            log_likelihood: From H x, of shape `(m,)`, to the m terms of the log-likelihood. Each
                must be smooth, finite everywhere, and depend on its own entry alone.
            points: The size of a fixed Gauss–Hermite rule. By default the rule is refined until a
                finer one changes the m terms by under 0.001 √m in all.
            observed: As for `laplace`.
            start: As for `laplace`. If a term is not concave, a second search begins from a wide
                Gaussian, and the better bound is kept.
            dense: As for `condition`.

        Raises:
            TangentError: If the search does not converge, if the function is found not to be as
                above, or if the quadrature misses that tolerance. Traced, the result is NaN.

        Examples:
            >>> import jax.numpy as jnp, tangents as tg
            >>> q, bound = tg.MvNormal(0, [[1]]).variational(None, lambda x: 3 * x - jnp.exp(x))
            >>> round(float(q.mean[0]), 4), round(float(bound), 4)
            (0.6874, -0.7364)
        """
        method = partial(at_best_bound, read_points(points))
        mean, cov, bound = approximate(
            method, self.mean, self.cov, H, log_likelihood, 1, observed, start, dense
        )
        return MvNormal(mean, cov, validate=False), bound

    def expected(
        self,
        H: MatrixLike | None,
        f: Callable[[Array], Array],
        *,
        width: int = 1,
        points: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Array:
        """The expectation of each term of `f(H x)`, of shape `batch_shape + (m,)`.

        Each is within 0.001 of its term's root mean square, by Gauss–Hermite quadrature on 20
        points, or by a finer rule where that does not serve. A term with a jump has a value, but
        its derivatives are NaN. Only the variances of H x are needed, so no covariance is formed.

        Args:
            H: An array or matrix `(..., m, n)`. `None` is the identity.
            f: From H x, of shape `(m,)`, to m terms, each of which depends on its own entry alone.
            width: As for `laplace`: `f` then takes `(m, width)`. Above 3 it needs a `key`.
            points: The size of a fixed Gauss–Hermite rule along each predictor, which is then taken
                as it is. It is exact for polynomials of degree below twice that.
            key: With one, each term is the average over `points` draws of its own, 100 by default.
                Nothing is then judged, and derivatives need `f` to be continuous.

        Raises:
            TangentError: If a term is found to depend on another entry, or no rule settles it.
                Traced, the result is NaN.
        """
        require_proper(self.cov, "expectations")
        found, spread = expected(self.mean, self.cov, H, f, points, width, key)
        _with_digits(spread, self.cov)
        if holds_improper(self.cov) and not is_traced(spread) and not jnp.isfinite(spread).all():
            raise TangentError(
                "This Gaussian is improper: it is flat along some direction, so it has no "
                "expectations. Call `update` first, or take the `marginal` of its proper part."
            )
        return found

    def reverse(
        self, A: MatrixLike, b: ArrayInput | None = None, *, noise: MatrixLike | None
    ) -> tuple[Array, Array, AbstractMatrix]:
        """`(gain, offset, cov)`: given z = A x + b + ε, x is N(gain z + offset, cov).

        This is the backward step of a smoother. `cov` is a `Semidefinite` if this Gaussian or the
        noise is of a type that may be singular, and otherwise a `Cholesky`. Where z has a singular
        covariance, the gain is the one of least norm, and has derivatives only along changes that
        keep that rank.

        Raises:
            NotPositiveDefiniteError: If A is square, and a smoother that took this step would
                magnify its rounding without bound. Traced, the result is NaN.
        """
        return updating.reverse(self.mean, self.cov, A, b, noise)


def as_sample_shape(shape: int | Sequence[int]) -> tuple[Any, ...]:
    """Each size is an integer, or a symbolic size from `jax.export`."""
    sizes = np.atleast_1d(np.asarray(shape, object))
    return tuple(size if jax.export.is_symbolic_dim(size) else int(size) for size in sizes)


@operation
def _log_prob(p: MvNormal, x: Array) -> Array:
    p, x = in_common_precision(p, x)
    batch_shape([p, x[..., None]])
    if holds_improper(p.cov):
        return vectorize(improper_log_density, 1, 1, MATRIX)(x.astype(p.mean.dtype), p.mean, p.cov)
    return vectorize(log_density, 1, MATRIX)(plus(x, -p.mean), factorise(p.cov).matrix)


@operation
def _masked_log_prob(p: MvNormal, x: Array, observed: Array) -> tuple[Array, Array]:
    """The log-density, and the observed entries' offsets from the mean."""
    p, x = in_common_precision(p, x)
    batch_shape([p, x[..., None], observed[..., None]])
    offset = seen_entries(plus(x, -p.mean), observed)
    return vectorize(masked_log_density, 1, MATRIX, 1)(offset, as_matrix(p.cov), observed), offset


@operation
def _applied(cov: Any, x: Array, inverse: bool) -> Array:
    """Σ x or Σ⁻¹ x, and NaN if Σ is not a valid covariance."""
    A = factorise(cov).matrix
    image = (solve(A, x[..., None]) if inverse else A @ x[..., None])[..., 0]  # type: ignore[index]
    return nan_unless(jnp.isfinite(A.logdet())[..., None], image)


def _offsets(
    p: MvNormal, cov: Factor, key: PRNGKeyArray, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Draws less the mean, and the standard ones that they were made from."""
    root = cov.matrix.sampling_root()
    noise = jax.random.normal(key, (*shape, *p.batch_shape, root.matrix_shape[1]), p.mean.dtype)
    offsets = root.matmul_columns(noise[..., None])[..., 0]
    return nan_unless(cov.status.ok[..., None], offsets), noise


@operation
def _sample(p: MvNormal, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return plus(p.mean, _offsets(p, factorise(p.cov, "singular"), key, shape)[0])


@operation
def _sample_and_log_prob(
    p: MvNormal, key: PRNGKeyArray, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    offsets, noise = _offsets(p, cov := factorise(p.cov, "singular"), key, shape)
    cov = cov.as_definite()
    if noise.shape[-1] != p.event_size:  # a wide root, whose noise is not the whitened draw
        return plus(p.mean, offsets), vectorize(log_density, 1, MATRIX)(offsets, cov.matrix)
    logdet = vectorize(balanced_logdet, MATRIX)(cov.matrix)
    squares = jnp.sum(noise * noise, axis=-1) + p.event_size * log(2 * pi)
    return plus(p.mean, offsets), -plus(nan_unless(cov.status.ok, logdet), squares) / 2


@operation
def _entropy(p: MvNormal) -> Array:
    if holds_improper(p.cov, Restricted):
        return vectorize(restricted_entropy, 1, MATRIX)(p.mean, p.cov)
    logdet = vectorize(balanced_logdet, MATRIX)(factorise(p.cov).matrix)
    entropy = (logdet + p.event_size * (1 + log(2 * pi))) / 2
    return jnp.broadcast_to(nan_unless(jnp.isfinite(logdet), entropy), p.batch_shape)


@operation
def _variance(p: MvNormal) -> Array:
    cov = as_matrix(p.cov)
    if (precision := held_precision(cov)) and cov.cost_of("diagonal") >= Cost.CHUNKED:
        cov = Inverse(as_result(precision))
    if holds_inverse(cov) and not may_be_singular(cov):
        cov = factorise(
            equivalent(cov) if cov.cost_of("diagonal") is Cost.CHUNKED else cov, "singular"
        ).matrix
    variances = cov.diagonal().astype(p.mean.dtype)
    # A filter's early states hold infinite variances, for the coordinates that are still flat.
    is_flat = jnp.any(jnp.isinf(variances), axis=-1) & may_be_singular(cov)
    valid = (jnp.all(variances >= 0, axis=-1) & (is_flat | has_image(cov)))[..., None]
    return jnp.broadcast_to(nan_unless(valid, variances), (*p.batch_shape, p.event_size))


def _with_digits(found: Array, cov: Any, A: Any = None) -> Array:
    refuse_unsolved(found, (cov, A))
    for part in innermost_parts(cov):
        if isinstance(part, AbstractImplicit):
            refuse_nan(found, (cov, A), part.lost_digits)
    return found
