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
from tangents.kernels.linalg import general
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import faint_share
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import with_derivatives_of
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


def _conditioned(F: Array, Q: Array, J: Array) -> tuple[Array, Array, Array]:
    """M F, M Q and log det M. For Q = C Cᵀ, M Q is taken as the square C (I + Cᵀ J C)⁻¹ Cᵀ."""
    transition, noise = jnp.split(solve_shifted(Q, J, jnp.hstack([F, Q])), 2, axis=1)
    root, identity = any_root(Q), jnp.eye(len(Q), dtype=Q.dtype)
    factor = cholesky(identity + matmul(root.T, matmul(jax.lax.stop_gradient(J), root)))
    half, logdet = (
        solve_triangular(factor, root.T),
        -2 * jnp.sum(jnp.log(diagonal(factor))),
    )

    def moving(noise: Array, Q: Array, J: Array) -> tuple[Array, Array]:
        return symmetric_part(noise), -general.logdet(jnp.eye(len(Q), dtype=Q.dtype) + matmul(Q, J))

    noise, logdet = with_derivatives_of(moving, (matmul(half.T, half), logdet), noise, Q, J)
    return transition, noise, logdet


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
    F, noise, logdets = jax.vmap(_conditioned)(prepended(jnp.zeros_like(start), F), Q, J)
    # Rounding the entries of J moves each result by about u Σ |M Q| |J| of itself.
    noise = nan_unless(
        jnp.max(jnp.sum(jnp.abs(noise * J), axis=(1, 2))) * faint_share(start) < 1, noise
    )
    return noise[0], F[1:], noise[1:], jnp.sum(logdets) / 2
