"""What a rule for conditioning is asked and returns, and the one way to ask the table for it."""

from collections.abc import Callable
from functools import partial
from math import log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.distributions.conditioning import curvature
from tangents.distributions.density import log_density
from tangents.distributions.improper.anchoring import Anchored, anchored
from tangents.distributions.validity import may_be_singular, spoiled_unless
from tangents.distributions.variances import unchecked_variances
from tangents.kernels.arrays import in_any_member, nan_unless, varying_like
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
)
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.diagonal import ScaledIdentity
from tangents.matrices.dispatch.pairs import sum_of
from tangents.matrices.dispatch.table import (
    CONDITION,
    LAST_RESORT,
    built_in,
)
from tangents.matrices.equivalents import equivalent, factorised, with_equivalents
from tangents.matrices.inverse import inverted, opened
from tangents.matrices.lifted import with_roots
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sparse_matrix import as_sparse

KEEP_IMPLICIT = "Pass dense=False to keep the posterior implicit"


class Posterior(NamedTuple):
    """What a rule for `"condition"` returns, for one prior and observations y = H x + ε.

    A rule is asked only if the noise is definite. Missing entries reach it as rows of zeros in H.

    Attributes:
        cov: The covariance of x given y.
        shift: From columns `(m, k)` of the surprise y − H μ, to those `(n, k)` by which μ moves.
        log_evidence: Optional. From one surprise `(m,)` to its log-density. By default that is
            found from the densities of the prior, the noise and the posterior.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.protocol import Posterior
        >>> class Variance(tg.AbstractPDMatrix):
        ...     value: jax.Array
        ...     def to_dense(self):
        ...         return self.value[None, None]
        >>> @tg.register_pair("condition", Variance, tg.AbstractMatrix)
        ... def _(cov, H, noise):
        ...     gain = noise.solve_columns(H.to_dense())
        ...     value = 1 / (1 / cov.value + jnp.sum(gain * H.to_dense()))
        ...     return Posterior(Variance(value), lambda surprise: value * gain.T @ surprise)
        >>> p = tg.MvNormal(0, Variance(jnp.ones(()))).condition([[1]], [4], [[1]])
        >>> p.mean.tolist(), float(p.cov.value)
        ([2.0], 0.5)
    """

    cov: AbstractMatrix
    shift: Callable[[Array], Array]
    log_evidence: Callable[[Array], Array] | None = None


class CurvedPosterior(Posterior):
    """One whose precision has gained Hᵀ W H, for the request's `curvature` W, and not Hᵀ H."""


class Request(NamedTuple):
    """What the library's own rules know beyond the three matrices."""

    prior: AbstractMatrix  # as `with_roots` gives it
    valid: Array  # whether the prior is
    direct: bool = False  # the user gave no H
    exact: bool = False  # the user gave no noise
    dense: bool = True  # the posterior may be dense, and has the classes that the manual lists
    noise: Any = None  # as the user gave it
    definite_noise: Any = None  # factorised, unless the rules are to take it as singular
    anchored: Anchored | None = None  # the prior, if it is improper or restricted
    curvature: Any = None  # from `laplace`, whose noise is I: see `curvature.py`
    is_search: bool = False  # only the shift is wanted, and a later call will check the result

    @classmethod
    def of(cls, cov: AbstractMatrix, dtype: Any = None, **options: Any) -> "Request":
        if holds_improper(cov):
            read = anchored(cov, dtype)
            return cls(cov, read.valid, anchored=read, **options)
        prior = with_roots(cov)
        return cls(prior, prior.semidefiniteness(), **options)


def find_posterior(
    cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, request: Request
) -> Posterior:
    """The posterior by the best rule, with its evidence, and NaN throughout if it is not valid."""
    given = noise
    solved: Any = None
    # A Cholesky cannot hold a singular posterior, so its noise must be definite, whatever its type.
    if not may_be_singular(noise) or (isinstance(cov, Cholesky) and not request.exact):
        noise = solved = definite(given)
        if (form := with_equivalents(given)) is not given:
            solved = definite(form)
    request = request._replace(noise=given, definite_noise=solved)
    found = CONDITION(cov, H, noise, request=request)
    if found.log_evidence is None:
        evidence = partial(evidence_by_densities, request.prior, H, solved, found)
        found = found._replace(log_evidence=evidence)
    if request.curvature is not None and not isinstance(found, CurvedPosterior):
        found = _curved(found, H, request)
    # Observations can outweigh a negative precision, so the result would not show that fault.
    valid = noise.semidefiniteness() if solved is None else jnp.isfinite(solved.logdet())
    return spoiled(request.valid & valid, found)


def _curved(found: Any, H: AbstractMatrix, request: Request) -> Posterior:
    """The posterior with the request's curvature, or as it is if its class cannot hold that."""
    W, cov = request.curvature, as_matrix(found.cov)
    D: Any = sum_of(W, ScaledIdentity(-jnp.ones((), W.dtype), W.matrix_shape[0]))

    def unless_concave(changed: Callable[[], Any], same: Any) -> Any:
        if not W.matrix_traits.diagonal:
            return changed()
        return lax.cond(in_any_member(jnp.any(D.diag != 0)), changed, lambda: same)

    def kept() -> Any:
        return curvature.in_same_class(cov, H, D)

    if jax.eval_shape(kept) is not None:
        cov, volume = unless_concave(
            kept, (cov, jnp.zeros_like(found.shift(D.diagonal()[:, None]), shape=()))
        )
    elif not request.dense and (implicit := curvature.implicitly(cov, H, D)):
        cov, volume = implicit
    elif not W.matrix_traits.diagonal:
        cov, volume = curvature.densely(cov, H, D)
    else:
        return found

    def shift(surprise: Array) -> Array:
        x = found.shift(surprise)
        pull = H.transpose().matmul_columns(D.matmul_columns(H.matmul_columns(x)))
        return unless_concave(lambda: x - cov.matmul_columns(pull), x)

    return CurvedPosterior(cov, shift, lambda surprise: found.log_evidence(surprise) + volume)


def spoiled(valid: Array, found: Any) -> Posterior:
    """The posterior, or NaN throughout unless it is `valid`."""
    return (CurvedPosterior if isinstance(found, CurvedPosterior) else Posterior)(
        spoiled_unless(valid, as_matrix(found.cov)),
        lambda surprise: nan_unless(valid, found.shift(surprise)),
        lambda surprise: nan_unless(valid, found.log_evidence(surprise)),
    )


@built_in("condition", AbstractMatrix, AbstractMatrix, LAST_RESORT + 2)
def _as_equivalents(cov: AbstractMatrix, H: Any, noise: AbstractMatrix, request: Request) -> Any:
    prior, plain_noise = equivalent(cov), equivalent(request.noise)
    if prior is cov and plain_noise is request.noise:
        return NotImplemented
    if not H.matrix_traits.diagonal and precision_of(prior).matrix_traits.half_bandwidth:
        H = as_sparse(H) or H  # a chain that is read as a band no longer matches H's blocks
    return find_posterior(prior, H, plain_noise, request)


def normalising_constant(surprise: Array) -> float:
    return len(surprise) * log(2 * pi) / 2


def precision_of(cov: AbstractMatrix) -> AbstractMatrix:
    return opened(inverted(cov))


def evidence_by_densities(
    prior: AbstractMatrix,
    H: AbstractMatrix,
    noise: AbstractMatrix,
    found: Posterior,
    surprise: Array,
) -> Array:
    """p(y) = p(y | x) p(x) / p(x | y) for every x. At the posterior mean, no term is negative."""
    shift = found.shift(surprise[:, None])
    likelihood = log_density(surprise - H.matmul_columns(shift)[:, 0], noise)
    solved = factorised(found.cov)
    peak = log_density(jnp.zeros_like(shift[:, 0]), solved)
    return (
        likelihood
        + (log_density(shift[:, 0], prior) - peak)
        + zero_unless_cancelled(solved, H, noise)
    )


def zero_unless_cancelled(
    posterior: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix
) -> Array:
    """Zero, whose gradient in the noise is NaN if that of an evidence by densities has no digit.

    For each row, that gradient is (1 − h) / r, where r is the row's noise, and h r is the posterior
    variance of what it sees. It is found as a difference, with an error of a few u / r.
    """
    zero, (m, n) = jnp.zeros((), noise.dtype), H.matrix_shape
    if m > n and isinstance(noise, ScaledIdentity):  # the h add up to at most n
        return zero

    def moving(noise: AbstractMatrix, posterior: AbstractMatrix, H: AbstractMatrix) -> Array:
        r = lax.stop_gradient(noise.diagonal())
        weights, left = jnp.min(r) / r, 1 - unchecked_variances(posterior, H) / r
        has_digits = jnp.linalg.norm(weights * left) > least_nonzero_eigenvalue(
            r
        ) * jnp.linalg.norm(weights)
        return 0 * nan_unless(has_digits, jnp.sum(noise.diagonal()))

    return with_derivatives_of(
        moving, varying_like(zero, noise.diagonal()), noise, *held_fixed((posterior, H))
    )
