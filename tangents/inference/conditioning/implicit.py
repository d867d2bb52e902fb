"""The route that gives a `Conditioned` posterior, and updates one again."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import require_formable
from tangents.inference.conditioning.observation import Observation, Solver
from tangents.inference.conditioning.singular import REDUNDANT
from tangents.kernels.units import quotient
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.factorised import faults_of, has_solves
from tangents.matrices.blocks.matrix import BlockDiagonal, listed_blocks
from tangents.matrices.covariance.density import log_density
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Fault
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.pairs import congruent
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.implicit.conditioned import Conditioned, structured_total
from tangents.matrices.inverse import inverted
from tangents.matrices.reading.operands import as_matrix, as_result

_TOO_ALIKE = Fault(
    "The covariance of the observations is singular at this precision: the prior is so vague that "
    "it hides their noise. Tighten the prior, use float64, or pass dense=True."
)


def stay_implicit(
    prior: Factor, seen: Observation, dense: bool, solve: Solver
) -> Conditional | None:
    """The implicit posterior if it is wanted, and the covariance of y is small or structured."""
    if isinstance(prior.cov, Conditioned):
        return _again(prior.cov, seen, solve)
    if dense or prior.cov.matrix_traits.stores_dense:
        return None
    return _once(prior.cov, seen.H, seen.noise.cov)


def _once(cov: AbstractMatrix, H: AbstractMatrix, noise: AbstractMatrix) -> Conditional | None:
    m, n = H.matrix_shape
    if isinstance(H, ScaledIdentity) and noise.implements("positive_multiple"):
        # Seeing h x under the noise R is seeing x under R / h².
        own = as_matrix(congruent(noise, inverted(H)))
        if structured_total(cov, None, own)[0] is not None:
            found = _from_gain(Conditioned(cov, None, own))
            return found._replace(
                shift=lambda surprise: found.shift(surprise / H.scale),
                log_evidence=lambda surprise: found.log_evidence(surprise / H.scale) - H.logdet(),
            )
    if structured_total(cov, H, noise)[0] is None:
        # The rows of H are then formed, which is too much if they are most of the coordinates.
        if m >= n or (2 * m > n and not H.matrix_traits.stores_dense):
            return None
        require_formable((m, n), cov, H, remedy="Wrap the prior's covariance in Estimated")
    return _from_gain(Conditioned(cov, as_result(H), noise))


def _from_gain(posterior: Conditioned) -> Conditional:
    gain, fault = posterior.gain(), REDUNDANT if may_be_singular(posterior.noise) else _TOO_ALIKE
    found = Conditional(posterior, gain.apply, gain.log_evidence, of_evidence=faults_of(gain.total))
    return found.requiring(fault.unless(has_solves(gain.total)))


def _again(cov: Conditioned, seen: Observation, solve: Solver) -> Conditional | None:
    """The old observations and the new are merged, so that updates do not nest ever deeper.

    The old ones have no surprise left, so p(new | old) is p(old, new) / p(old), with 0 for them.
    """
    H, noise, prior, old_noise = seen.H, seen.noise.cov, as_matrix(cov.prior), as_matrix(cov.noise)
    old_rows, (m, n) = old_noise.matrix_shape[0], H.matrix_shape
    nothing = jnp.zeros(old_rows, cov.dtype)
    before = cov.gain().log_evidence(nothing)
    if cov.design is None:
        is_alike = all(isinstance(A, ScaledIdentity) for A in (H, old_noise, noise))
        return _averaged(cov, H, noise, before) if is_alike else _once(cov, H, noise)
    old = as_matrix(cov.design)
    if old_rows + m < n:
        both = jnp.vstack([old.checked_dense(), H.checked_dense()])
        noises = BlockDiagonal(
            [as_result(R) for R in (*listed_blocks(old_noise), *listed_blocks(noise))]
        )
        joint = _from_gain(Conditioned(prior, both, noises))
        return joint._replace(
            shift=lambda surprise: joint.shift(jnp.pad(surprise, [(old_rows, 0), (0, 0)])),
            log_evidence=lambda surprise: (
                joint.log_evidence(jnp.append(nothing, surprise)) - before
            ),
        )
    # The new observations are many, so they go first, where they can use the prior's structure.
    first = solve(factorise(prior, "improper", cov.dtype), seen._replace(curvature=None), False)
    second = _from_gain(Conditioned(first.cov, cov.design, old_noise))

    def shift(surprise: Array) -> Array:
        moved = first.shift(surprise)
        return moved - second.shift(old.matmul_columns(moved))

    def log_evidence(surprise: Array) -> Array:
        image = old.matmul_columns(first.shift(surprise[:, None]))[:, 0]
        return first.log_evidence(surprise) + (second.log_evidence(image) - before)

    return Conditional(
        second.cov,
        shift,
        log_evidence,
        first.status + second.status,
        first.checks,
        of_evidence=first.of_evidence,
    )


def _averaged(cov: Conditioned, H: Any, noise: Any, before: Array) -> Conditional:
    """Two views of x itself tell as much as their weighted mean. Their difference is noise."""
    n, old, new = noise.n, cov.noise.scale, quotient(noise.scale, H.scale**2)
    weight = quotient(old, old + new)
    mean = _from_gain(Conditioned(cov.prior, None, ScaledIdentity(weight * new, n)))

    def log_evidence(surprise: Array) -> Array:
        x = surprise / H.scale
        of_difference = log_density(x, ScaledIdentity(old + new, n)) - H.logdet()
        return of_difference + (mean.log_evidence(weight * x) - before)

    return mean._replace(
        shift=lambda x: mean.shift(weight * x / H.scale), log_evidence=log_evidence
    )
