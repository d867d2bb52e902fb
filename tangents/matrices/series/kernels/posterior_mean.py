"""The means of a Markov chain's states, given one observation y = h · x + ε of each.

With Q for what each time adds to the state, and R for the variance of ε, they are the x of

    r − F′ᵀ r′ + h β = c        x − F x₋ − Q r = b        h · x − R β = y

where b = c = 0, a prime marks the next time, and a minus the last. The system is symmetric and
inverts nothing. So every derivative is another solve of it, with some b and c, and no loop is
differentiated. A solve is Kalman's filter, which carries c forwards, and then a pass backwards.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul, promote, varying_like
from tangents.kernels.xla.kernel import Kernel
from tangents.matrices.series.kernels import kalman
from tangents.matrices.series.kernels.recurrences import vectors


def _parts(stacked: Array) -> list[Array]:
    """x, r and β, or else c, b and y."""
    d = stacked.shape[1] // 2
    return jnp.split(stacked, [d, 2 * d], axis=1)


def _from_last(F: Array, x: Array) -> Array:
    return jnp.pad(matmul(F, x[:-1]), [(1, 0), (0, 0), (0, 0)])


def _from_next(F: Array, r: Array) -> Array:
    return jnp.pad(matmul(F.mT, r[1:]), [(0, 1), (0, 0), (0, 0)])


def _portable(F: Array, Q: Array, h: Array, R: Array, sides: Array) -> list[Array]:
    rows = kalman.Rows(h[:, None], R[:, None], jnp.ones((len(R), 1), bool))
    gains = kalman.gains(kalman.Chain(Q[0], kalman.Steps.of(F, Q[1:], rows)))
    (c, b, y), P, K, whitened = _parts(sides), gains.predicted, gains.gain, gains.readout
    unexplained = c - matmul(whitened.mT, matmul(K.mT, c))
    predicted, innovations = gains.innovations(b + _from_last(F, matmul(P, unexplained)), y)
    r = vectors(gains.closed[:-1].mT, unexplained + matmul(whitened.mT, innovations), reverse=True)
    beta = (matmul(K.mT, c + _from_next(F, r)) - innovations) / gains.whitener.factors[:, 0]
    return [jnp.concatenate([predicted + matmul(P, r), r, beta], axis=1)]


_solve = Kernel("series_means", "Gdd,tdd,td,t,twk->twk", _portable, columns="k")


@jax.jit  # so that it is traced once for each shape
def state_means(F: Array, Q: Array, h: Array, R: Array, y: Array) -> Array:
    """Those `(T, d, k)` for each of the k columns of y. Each Q must be symmetric."""
    F, Q, h, R, y = promote(F, Q, h, R, y)

    def sides_of(solution: Array) -> Array:
        x, r, beta = _parts(solution)
        c = r - _from_next(F, r) + h[:, :, None] * beta
        b = x - _from_last(F, x) - matmul(Q, r)
        y = jnp.sum(h[:, :, None] * x, axis=1, keepdims=True) - R[:, None, None] * beta
        return jnp.concatenate([c, b, y], axis=1)

    sides = jnp.pad(y[:, None], [(0, 0), (2 * h.shape[1], 0), (0, 0)])
    for array in (F, Q, h, R):
        sides = varying_like(sides, array)
    solution = lax.custom_linear_solve(
        sides_of, sides, lambda _, sides: _solve(F, Q, h, R, sides)[0], symmetric=True
    )
    return _parts(solution)[0]
