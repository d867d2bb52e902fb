"""The Kalman filter and smoother in covariance form, with derivatives of every order.

Given the predicted covariances P, every step's gain is found at once. All the rest is linear. With
L Lᵀ = H P Hᵀ + R, write H̃ = L⁻¹ H, K = P H̃ᵀ and G = F (I − K H̃). Then

    predicted means   a′ = G a + F K L⁻¹ y + drift
    innovations       e = L⁻¹ y − H̃ a
    smoothed means    a + P r,      where r = H̃ᵀ e + Gᵀ r′
    their covariance  P − P N P,    where N = H̃ᵀ H̃ + Gᵀ N′ G

Nothing is inverted but L, so this is smooth at singular states. But the last line can cancel, so
the covariances that users see take their values from `square_root.py`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, symmetric_part, varying_like
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.series.kernels.loops import (
    at_least_one,
    combination,
    in_rounds,
    over,
    prepended,
)
from tangents.matrices.series.kernels.recurrences import (
    RiccatiMap,
    checked_states,
    congruences,
    size_of_terms,
    vectors,
)

# The observations of one time are factorised in blocks, of this many or of the state's size.
LEAST_BLOCK = 16
# The leaves of a `Chain` and of a `Series`, as a kernel's signature has them.
CHAIN_AXES, SERIES_AXES = "dd,Fdd,Qdd,Hmd,Rm,tm", "dk,Dd,tm"


class Rows(NamedTuple):
    """Observations h · x + ε, with independent noise. Those that are not `seen` may hold NaN."""

    readout: Array  # (T or 1, m, d)
    variances: Array  # (T or 1, m)
    seen: Array  # (T, m)

    def inert(self) -> tuple[Array, Array]:
        """The readout and variances, with each hidden row as noise of variance 1 on nothing."""
        return jnp.where(self.seen[..., None], self.readout, 0), jnp.where(
            self.seen, self.variances, 1
        )


class Steps(NamedTuple):
    transition: Array  # (T − 1 or 1, d, d)
    noise: Array
    rows: Rows

    @classmethod
    def of(cls, transition: Array, noise: Array, rows: Rows) -> "Steps":
        return cls(at_least_one(transition), at_least_one(noise), rows)


class Chain(NamedTuple):
    """The covariances of a state-space model."""

    start: Array
    steps: Steps

    @classmethod
    def of_leaves(cls, start: Array, transition: Array, noise: Array, *rows: Array) -> "Chain":
        return cls(start, Steps(transition, noise, Rows(*rows)))

    @property
    def length(self) -> int:
        return len(self.steps.rows.seen)


class Series(NamedTuple):
    """Its means and data. The first column of `start` is the mean, and the others are directions
    in which it is unknown, which get no drift and no data."""

    start: Array  # (d, k)
    drift: Array  # (T − 1 or 1, d)
    data: Array  # (T, m), and zero where it is hidden

    def as_columns(self) -> tuple[Array, Array]:
        """The start and then each drift, and the data, with all k columns."""
        drift = as_first_column(over(self.drift, len(self.data) - 1), self.start.shape[1])
        return prepended(self.start, drift), as_first_column(self.data, self.start.shape[1])


def as_first_column(x: Array, count: int) -> Array:
    return jnp.pad(x[..., None], [(0, 0)] * x.ndim + [(0, count - 1)])


def observe(P: Array, h: Array, r: Array) -> tuple[Array, Array, Array]:
    """The covariance given one observation, then the gain and the observation's own variance."""
    crossed = combination(h, P)
    variance = jnp.sum(crossed * h) + r
    gain = crossed / variance
    return P - gain[:, None] * crossed[None], gain, variance


def predict(P: Array, F: Array, Q: Array) -> Array:
    # What rounding leaves asymmetric is moved by F alone, and would grow if F is unstable.
    return symmetric_part(matmul(matmul(F, P), F.T)) + Q


def kept_share(F: Array) -> Array:
    """About how much of the rounding in each variance is still there after a step."""
    return jnp.minimum(1, jnp.sum(F * F, axis=-1))


def is_above_rounding(variance: Array, h: Array, largest: Array) -> Array:
    """Whether an observation's variance stands out from the rounding of the `largest` so far.

    It does not if exact observations are redundant, or if the state was once far vaguer than now.
    """
    return variance > least_nonzero_eigenvalue(h) * jnp.sum(h * h * largest, axis=-1)


class Whitener(NamedTuple):
    """L⁻¹ for one time, held by blocks of rows so that its size is linear in their count.

    Each block is whitened given the blocks before it, whose news moves the state's mean.
    """

    factors: Array  # of each block's covariance, given those before it
    readouts: Array
    gains: Array  # of each block's whitened innovations

    @classmethod
    def of(cls, P: Array, H: Array, r: Array) -> "Whitener":
        def observe(P: Array, block: tuple[Array, Array]) -> tuple[Array, "Whitener"]:
            H, r = block
            crossed = matmul(H, P)
            factor = cholesky(matmul(crossed, H.T) + jnp.diag(r))
            gain = solve_triangular(factor, crossed).T
            return P - matmul(gain, gain.T), cls(factor, H, gain)

        count = -(-len(H) // max(LEAST_BLOCK, len(P)))
        return _scan(observe, P, (_in_blocks(H, count), _in_blocks(r, count, 1)))

    def apply(self, y: Array) -> Array:
        def whiten(mean: Array, inputs: tuple[Whitener, Array]) -> tuple[Array, Array]:
            (factor, H, gain), y = inputs
            y = y if len(self.factors) == 1 else y - matmul(H, mean)
            found = solve_triangular(factor, y)
            return mean + matmul(gain, found), found

        start = jnp.zeros_like(matmul(self.readouts[0, :1].T, y[:1]) * self.factors[0, 0, 0])
        found = _scan(whiten, start, (self, _in_blocks(y, len(self.factors))))
        return found.reshape(-1, y.shape[1])[: len(y)]


def _in_blocks(x: Array, count: int, fill: int = 0) -> Array:
    padded = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
    return padded.reshape(count, -1, *x.shape[1:])


def _scan(step: Any, state: Array, blocks: Any) -> Any:
    """The results of `lax.scan`, with no loop if there is one block."""
    if len(jax.tree.leaves(blocks)[0]) > 1:
        return lax.scan(step, varying_like(state, jax.tree.leaves(blocks)[0]), blocks)[1]
    return jax.tree.map(lambda x: x[None], step(state, jax.tree.map(lambda x: x[0], blocks))[1])


class Gains(NamedTuple):
    predicted: Array  # P
    whitener: Whitener  # L⁻¹
    readout: Array  # H̃
    gain: Array  # K
    transition: Array  # F
    closed: Array  # G

    @classmethod
    def of_step(cls, P: Array, step: Steps) -> "Gains":
        (H, r), F = step.rows.inert(), step.transition
        whitener = Whitener.of(P, H, r)
        readout = whitener.apply(H)
        gain = matmul(P, readout.T)
        return cls(P, whitener, readout, gain, F, F - matmul(matmul(F, gain), readout))

    def filtered(self) -> Array:
        return self.predicted - matmul(self.gain, self.gain.mT)

    def moved(self) -> Array:
        """The next predicted covariance, without its noise."""
        return symmetric_part(matmul(matmul(self.transition, self.filtered()), self.transition.mT))

    def variances(self) -> Array:
        """That of each observation, given those before it."""
        T, m, _ = self.readout.shape
        return diagonal(self.whitener.factors).reshape(T, -1)[:, :m] ** 2

    def innovations(self, drifts: Array, data: Array) -> tuple[Array, Array]:
        """The predicted means and the whitened innovations, for columns as `as_columns` gives."""
        data = jax.vmap(Whitener.apply)(self.whitener, data)
        pushed = matmul(self.transition, matmul(self.gain, data))[:-1]
        means = vectors(self.closed[:-1], drifts + jnp.pad(pushed, [(1, 0), (0, 0), (0, 0)]))
        return means, data - matmul(self.readout, means)

    def smoothed_means(self, predicted: Array, innovations: Array) -> Array:
        pulls = vectors(self.closed[:-1].mT, matmul(self.readout.mT, innovations), reverse=True)
        return predicted + matmul(self.predicted, pulls)

    def smoothed_covariances(self) -> tuple[Array, Array]:
        """Those of each state, and of each with the one before."""
        P, G = self.predicted, self.closed[:-1]
        explained = matmul(
            P, congruences(G.mT, matmul(self.readout.mT, self.readout), reverse=True)
        )
        crossed = matmul(G, P[:-1])
        return symmetric_part(P - matmul(explained, P)), crossed - matmul(explained[1:], crossed)


def _step(P: Array, step: Steps) -> Array:
    P = lax.scan(lambda P, row: (observe(P, *row)[0], None), P, step.rows.inert())[0]
    return predict(P, step.transition, step.noise)


def _in_rounds(start: Array, steps: Steps) -> tuple[Array, Array]:
    """An exact observation has an infinite precision W. So the recurrence is written for P less its
    newest noise, which then counts as noise on the observation."""
    newest = prepended(start, steps.noise)
    alone = jax.vmap(Gains.of_step)(newest[:-1], steps)
    maps = RiccatiMap(alone.closed, matmul(alone.readout.mT, alone.readout), alone.moved())
    found = newest + prepended(jnp.zeros_like(start), in_rounds(RiccatiMap.then, maps).Q)
    return found, size_of_terms(steps.transition, found[:-1], steps.noise)


def _portable_predictions(*arrays: Array) -> list[Array]:
    chain = Chain.of_leaves(*arrays)
    return [checked_states(_step, _in_rounds, chain.length, *chain)]


_predictions = Kernel("series_predictions", f"{CHAIN_AXES}->tdd", _portable_predictions)


@lasting_jvp
def _predicted(chain: Chain) -> Array:
    return _predictions(*jax.tree.leaves(chain))[0]


@_predicted.defjvp
def _(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    states, (change,) = _predicted(*primals), tangents

    def moved(steps: Steps) -> tuple[Array, Array]:
        steps = over(steps, len(states) - 1)
        found = jax.vmap(Gains.of_step)(states[:-1], steps)
        return found.moved() + steps.noise, found.closed

    _, forcing, G = jax.jvp(moved, (primals[0].steps,), (change.steps,), has_aux=True)
    return states, congruences(G, prepended(change.start, forcing))


@jax.jit  # so that it is traced once for each shape
def gains(chain: Chain) -> Gains:
    return jax.vmap(Gains.of_step)(_predicted(chain), over(chain.steps, chain.length))


def _running_largest(shares: Array, values: Array) -> list[Array]:
    """The largest of the values so far, where each step keeps its shares of the earlier ones."""

    def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * second[0], jnp.maximum(first[1] * second[0], second[1])

    return [in_rounds(combine, (shares, values))[1]]


_largest = Kernel("series_largest", "td,td->td", _running_largest)


def has_clear_variances(chain: Chain, predicted: Array, variances: Array) -> Array:
    """`is_above_rounding` for every observation, given the predicted variances of the state."""
    shares = kept_share(over(chain.steps.transition, chain.length - 1))
    shares = prepended(jnp.zeros_like(predicted[0]), shares)
    (largest,) = _largest(*lax.stop_gradient((shares, predicted)))
    return jnp.all(is_above_rounding(variances, chain.steps.rows.inert()[0], largest[:, None]))
