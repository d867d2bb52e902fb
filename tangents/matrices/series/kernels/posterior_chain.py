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

from tangents.kernels.arrays import diagonal, matmul, nan_unless, symmetric_part
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import faint_share
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.series.kernels.kalman import predict
from tangents.matrices.series.kernels.loops import backwards, in_rounds, prepended
from tangents.matrices.series.kernels.recurrences import (
    Riccati,
    RiccatiMap,
    checked_states,
    riccati,
    size_of_terms,
    solve_shifted,
)


def _step(P: Array, step: RiccatiMap) -> Array:
    return predict(solve_shifted(P, step.W, P), step.F, step.Q)


def _linearised(P: Array, step: RiccatiMap) -> tuple[Array, Array]:
    return _step(P, step), solve_shifted(step.W, P, step.F.T).T


def _in_rounds(start: Array, steps: RiccatiMap) -> tuple[Array, Array]:
    zero = jnp.zeros_like(start)
    found = in_rounds(RiccatiMap.then, prepended(RiccatiMap(zero, zero, start), steps)).Q
    return found, size_of_terms(jnp.zeros_like(steps.F), found[:-1], found[1:])


def _portable_states(start: Array, *maps: Array, t: int) -> list[Array]:
    return [checked_states(_step, _in_rounds, t, start, RiccatiMap(*maps))]


_states = Kernel("series_riccati", "dd,Gdd,Gdd,Gdd->tdd", _portable_states)
_INFORMATION = Riccati(lambda P, maps: _states(P, *maps, t=len(maps.F) + 1)[0], _linearised)


@lasting_jvp
def _conditioned(F: Array, Q: Array, J: Array) -> tuple[Array, Array, Array, Array]:
    """M F, M Q, log det M and M. For Q = C Cᵀ, M Q is taken as the square C (I + Cᵀ J C)⁻¹ Cᵀ."""
    root, identity = any_root(Q), jnp.eye(len(Q), dtype=Q.dtype)
    transition, M = jnp.split(solve_shifted(Q, J, jnp.hstack([F, identity])), 2, axis=1)
    factor = cholesky(identity + matmul(root.T, matmul(J, root)))
    half = solve_triangular(factor, root.T)
    return transition, matmul(half.T, half), -2 * jnp.sum(jnp.log(diagonal(factor))), M


@_conditioned.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    """M moves by −M (dQ J + Q dJ) M. A singular Q has no root that could be differentiated."""
    (_, _, J), (dF, dQ, dJ) = primals, tangents
    transition, noise, _, M = found = _conditioned(*primals)
    of_noise, of_data = matmul(M, dQ), matmul(noise, dJ)
    shrinking = matmul(of_noise, J) + of_data
    return found, (
        matmul(M, dF) - matmul(shrinking, transition),
        symmetric_part(matmul(of_noise, M.T) - matmul(of_data, noise)),
        -jnp.sum(diagonal(shrinking)),
        -matmul(shrinking, M),
    )


@jax.jit  # so that it is traced once for each shape
def conditioned(start: Array, F: Array, Q: Array, readout: Array, weights: Array) -> Any:
    """The start, the transitions and the noise, given each readout · x with a precision `weights`.

    The fourth result is the logarithm of the share of the chain's volume that is left. A weight may
    be negative, as long as the result is still a Gaussian. The noise is NaN if it is not, or
    if the observations leave so small a share of a variance that rounding hides it.
    """
    W = weights[:, None, None] * readout[:, :, None] * readout[:, None]
    J = riccati(_INFORMATION, W[-1], backwards(RiccatiMap(F.mT, Q, W[:-1])))[::-1] if len(F) else W
    Q = prepended(start, Q)
    F, noise, logdets, _ = jax.vmap(_conditioned)(prepended(jnp.zeros_like(start), F), Q, J)
    # Rounding the entries of J moves each result by about u Σ |M Q| |J| of itself.
    noise = nan_unless(
        jnp.max(jnp.sum(jnp.abs(noise * J), axis=(1, 2))) * faint_share(start) < 1, noise
    )
    return noise[0], F[1:], noise[1:], jnp.sum(logdets) / 2
