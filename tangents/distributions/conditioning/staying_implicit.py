"""The rules that give a `Conditioned` posterior, and those that update one again."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.distributions.conditioning.conditioned import Conditioned, structured_total
from tangents.distributions.conditioning.posterior import (
    Posterior,
    Request,
    find_posterior,
    spoiled,
)
from tangents.distributions.density import log_density
from tangents.kernels.units import quotient
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    ScaledIdentity,
)
from tangents.matrices.dispatch.pairs import (
    congruent,
)
from tangents.matrices.dispatch.table import (
    LAST_RESORT,
    built_in,
)
from tangents.matrices.inverse import inverted
from tangents.matrices.reading.operands import as_matrix, as_result


def implicit_posterior(cov: Any, H: Any, noise: AbstractMatrix, request: Request) -> Any:
    """The implicit posterior if it is wanted, and S is small or has a structure. Else `None`."""
    if isinstance(cov, Conditioned):
        return _again(cov, H, request)
    return None if request.dense or cov.matrix_traits.stores_dense else _once(cov, H, request.noise)


@built_in("condition", AbstractMatrix, AbstractMatrix, LAST_RESORT + 1)
def _before_forming(cov: AbstractMatrix, H: Any, noise: AbstractMatrix, request: Request) -> Any:
    return implicit_posterior(cov, H, noise, request) or NotImplemented


def _once(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Any:
    m, n = H.matrix_shape
    if isinstance(H, ScaledIdentity):
        # Seeing h x under the noise R is seeing x under R / h².
        h, own = (
            H.scale,
            as_matrix(congruent(noise, inverted(H)))
            if noise.implements("positive_multiple")
            else None,
        )
        if own is not None and structured_total(cov, None, own)[0] is not None:
            found: Any = _from_gain(Conditioned(cov, None, own))
            return Posterior(
                found.cov,
                lambda surprise: found.shift(surprise / h),
                lambda surprise: found.log_evidence(surprise / h) - H.logdet(),
            )
    if m >= n and structured_total(cov, H, noise)[0] is None:
        return None
    return _from_gain(Conditioned(cov, as_result(H), noise))


def _from_gain(posterior: Conditioned) -> Any:
    gain = posterior.gain()
    found = Posterior(posterior, gain.apply, gain.log_evidence)
    return spoiled(jnp.isfinite(gain.total.logdet()), found)


def _again(cov: Conditioned, H: AbstractMatrix, request: Request) -> Any:
    """The old observations and the new are merged, so that updates do not nest ever deeper.

    The old ones have no surprise left, so p(new | old) is p(old, new) / p(old), with 0 for them.
    """
    prior, old_noise, noise = as_matrix(cov.prior), as_matrix(cov.noise), request.noise
    old_rows, (m, n) = old_noise.matrix_shape[0], H.matrix_shape
    nothing = jnp.zeros(old_rows, cov.dtype)
    before = cov.gain().log_evidence(nothing)
    if cov.design is None:
        is_alike = isinstance(H, ScaledIdentity) and all(
            isinstance(R, ScaledIdentity) for R in (old_noise, noise)
        )
        return _averaged(cov, H, noise, before) if is_alike else _once(cov, H, noise)
    old = as_matrix(cov.design)
    if old_rows + m < n:
        both = as_matrix(jnp.vstack([old.checked_dense(), H.checked_dense()]))
        noises = [
            R.blocks if isinstance(R, BlockDiagonal) and not R.is_stacked else [R]
            for R in (old_noise, noise)
        ]
        joint = _from_gain(
            Conditioned(prior, as_result(both), BlockDiagonal(noises[0] + noises[1]))
        )
        return Posterior(
            joint.cov,
            lambda surprise: joint.shift(jnp.pad(surprise, [(old_rows, 0), (0, 0)])),
            lambda surprise: joint.log_evidence(jnp.append(nothing, surprise)) - before,
        )
    # The new observations are many, so they go first, where they can use the prior's structure.
    first: Any = find_posterior(
        prior, H, noise, Request.of(prior, direct=request.direct, exact=request.exact, dense=False)
    )
    second = _from_gain(Conditioned(first.cov, cov.design, old_noise))

    def shift(surprise: Array) -> Array:
        moved = first.shift(surprise)
        return moved - second.shift(old.matmul_columns(moved))

    def log_evidence(surprise: Array) -> Array:
        seen = old.matmul_columns(first.shift(surprise[:, None]))[:, 0]
        return first.log_evidence(surprise) + (second.log_evidence(seen) - before)

    return Posterior(second.cov, shift, log_evidence)


def _averaged(cov: Conditioned, H: Any, noise: Any, before: Array) -> Posterior:
    """Two views of x itself tell as much as their weighted mean. Their difference is noise."""
    n, old, new = noise.n, cov.noise.scale, quotient(noise.scale, H.scale**2)
    weight = quotient(old, old + new)
    mean = _from_gain(Conditioned(cov.prior, None, ScaledIdentity(weight * new, n)))

    def log_evidence(surprise: Array) -> Array:
        x = surprise / H.scale
        of_difference = log_density(x, ScaledIdentity(old + new, n)) - H.logdet()
        return of_difference + (mean.log_evidence(weight * x) - before)

    return Posterior(mean.cov, lambda x: mean.shift(weight * x / H.scale), log_evidence)
