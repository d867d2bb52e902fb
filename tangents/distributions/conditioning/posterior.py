"""What a rule for conditioning is asked and returns, and the one way to ask the table for it."""

from collections.abc import Callable
from functools import partial
from math import log, pi
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.density import log_density
from tangents.distributions.validity import may_be_singular, spoiled_unless
from tangents.kernels.arrays import nan_unless
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    LowRankPlusDiagonal,
)
from tangents.matrices.abstract.definite import definite
from tangents.matrices.dispatch.table import (
    CONDITION,
    LAST_RESORT,
    built_in,
)
from tangents.matrices.equivalents import equivalent, factorised, with_equivalents
from tangents.matrices.inverse import inverted, opened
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


class Request(NamedTuple):
    """What the library's own rules know beyond the three matrices."""

    prior: AbstractMatrix  # factorised, unless it may be singular
    valid: Array  # whether the prior is
    direct: bool = False  # the user gave no H
    exact: bool = False  # the user gave no noise
    dense: bool = True  # the posterior may be dense, and has the classes that the manual lists
    noise: Any = None  # as the user gave it
    definite_noise: Any = None  # factorised, unless the rules are to take it as singular

    @classmethod
    def of(cls, cov: AbstractMatrix, **options: Any) -> "Request":
        if may_be_singular(cov):
            return cls(cov, cov.semidefiniteness(), **options)
        prior = factorised(cov)
        return cls(prior, jnp.isfinite(prior.logdet()), **options)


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
    # Observations can outweigh a negative precision, so the result would not show that fault.
    valid = noise.semidefiniteness() if solved is None else jnp.isfinite(solved.logdet())
    return spoiled(request.valid & valid, found)


def spoiled(valid: Array, found: Any) -> Posterior:
    """The posterior, or NaN throughout unless it is `valid`."""
    return Posterior(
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


def is_thin(precision: AbstractMatrix) -> bool:
    return precision.matrix_traits.diagonal or isinstance(precision, LowRankPlusDiagonal)


def by_solves(
    prior: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix, cov: AbstractMatrix
) -> Posterior:
    """The posterior with this covariance, whose mean moves by `cov` Hᵀ R⁻¹ times the surprise.

    The prior and the noise come factorised.
    """
    posterior, back, weigh = factorised(cov), H.transpose(), noise.solve_columns
    found = Posterior(posterior, lambda x: posterior.matmul_columns(back.matmul_columns(weigh(x))))
    return Posterior(cov, found.shift, partial(evidence_by_densities, prior, H, noise, found))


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
    peak = log_density(jnp.zeros_like(shift[:, 0]), factorised(found.cov))
    return likelihood + (log_density(shift[:, 0], prior) - peak)
