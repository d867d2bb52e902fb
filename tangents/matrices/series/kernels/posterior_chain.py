"""A Markov chain given observations of it, which is a Markov chain again.

Let J be the precision that the observations from a time onwards give its state. Then, given them,
that state follows the one before with the transition M F and the noise M Q, where M = (I + Q J)⁻¹.
Going backwards, J = W + Fᵀ J′ M F for the precision W of that time's own observation, which is
Riccati's recurrence with the roles of noise and precision swapped. Q is never inverted.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, nan_unless, promote, symmetric_part
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import faint_share
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.series.kernels.kalman import predict
from tangents.matrices.series.kernels.loops import backwards, in_rounds, prepended
from tangents.matrices.series.kernels.recurrences import (
    RiccatiMap,
    checked_states,
    congruences,
    size_of_terms,
    solve_shifted,
)


def _step(P: Array, step: RiccatiMap) -> Array:
    return predict(solve_shifted(P, step.W, P), step.F, step.Q)


def _in_rounds(start: Array, steps: RiccatiMap) -> tuple[Array, Array]:
    zero = jnp.zeros_like(start)
    found = in_rounds(RiccatiMap.then, prepended(RiccatiMap(zero, zero, start), steps)).Q
    return found, size_of_terms(jnp.zeros_like(steps.F), found[:-1], found[1:])


def _at_one_time(F: Array, Q: Array, root: Array, J: Array) -> tuple[Array, ...]:
    """For Q = C Cᵀ, M Q is taken as the square C (I + Cᵀ J C)⁻¹ Cᵀ."""
    identity = jnp.eye(len(Q), dtype=Q.dtype)
    transition, M = jnp.split(solve_shifted(Q, J, jnp.hstack([F, identity])), 2, axis=1)
    factor = cholesky(identity + matmul(root.T, matmul(J, root)))
    half, logdet = solve_triangular(factor, root.T), -2 * jnp.sum(jnp.log(diagonal(factor)))
    noise = matmul(half.T, half)
    return transition, noise, logdet, M, solve_shifted(J, Q, J), jnp.sum(jnp.abs(noise * J))


def _precisions(readout: Array, weights: Array) -> Array:
    return weights[:, None, None] * readout[:, :, None] * readout[:, None]


def _portable(F: Array, Q: Array, roots: Array, *observations: Array) -> tuple[Array, ...]:
    W = _precisions(*observations)
    maps = backwards(RiccatiMap(F[1:].mT, Q[1:], W[:-1]))
    J = checked_states(_step, _in_rounds, len(W), W[-1], maps)[::-1]
    return jax.vmap(_at_one_time)(F, Q, roots, J)


_kernel = Kernel("series_posterior", "tdd,tdd,tdd,td,t->tdd,tdd,t,tdd,tdd,t", _portable)


@lasting_jvp
def _conditioned(F: Array, Q: Array, readout: Array, weights: Array) -> list[Array]:
    """M F, M Q, log det M, M and J M at each time, and Σ |M Q| |J|. The first F is zero."""
    return _kernel(F, Q, jax.vmap(any_root)(Q), readout, weights)


@_conditioned.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """M moves by −M (dQ J + Q dJ) M. A singular Q has no root that could be differentiated."""
    F, (dF, dQ) = primals[0], tangents[:2]
    transition, noise, _, M, JM, doubts = found = _conditioned(*primals)
    pulled = matmul(JM, F)
    lost = matmul(dQ, pulled)
    from_later = symmetric_part(matmul(pulled.mT, 2 * dF - lost))[1:]
    dW = jax.jvp(_precisions, primals[2:], tangents[2:])[1]
    dJ = congruences(transition[1:].mT, dW + jnp.pad(from_later, [(0, 1), (0, 0), (0, 0)]), True)
    of_noise, of_data = matmul(M, dQ), matmul(noise, dJ)
    return found, [
        matmul(M, dF - lost) - matmul(of_data, transition),
        symmetric_part(matmul(of_noise, M.mT) - matmul(of_data, noise)),
        -jnp.sum(JM.mT * dQ + noise * dJ, axis=(1, 2)),
        -matmul(of_noise, JM) - matmul(of_data, M),
        matmul(matmul(M.mT, dJ), M) - matmul(matmul(JM, dQ), JM),
        jnp.zeros_like(doubts),
    ]


@jax.jit  # so that it is traced once for each shape
def conditioned(F: Array, sources: Array, readout: Array, weights: Array) -> Any:
    """The start, the transitions and the noise, given each readout · x with a precision `weights`.

    The fourth result is the logarithm of the share of the chain's volume that is left. A weight may
    be negative, as long as the result is still a Gaussian. The noise is NaN if it is not, or
    if the observations leave so small a share of a variance that rounding hides it.
    """
    F = prepended(jnp.zeros_like(sources[0]), F)
    F, noise, logdets, *_, doubts = _conditioned(*promote(F, sources, readout, weights))
    # Rounding the entries of J moves each result by about u Σ |M Q| |J| of itself.
    noise = nan_unless(jnp.max(doubts) * faint_share(noise[0]) < 1, noise)
    return noise[0], F[1:], noise[1:], jnp.sum(logdets) / 2
