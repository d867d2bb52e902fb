"""The filter and the smoother from square roots, whose covariances cannot come out indefinite.

The textbook smoother divides by each predicted covariance, and magnifies rounding without bound
once a direction of the state is known. This one works in whitened coordinates. Given the data so
far, write x = a + L z with z standard normal. A step of the filter rotates z and the new noise into
the next z′ and a remainder ξ, and each observation then shrinks z′. So

    z = c + B z′ + N ξ

where [B N] has a norm of at most 1. Run backwards, that never magnifies anything.

Roots have no derivative at a singular state, so derivatives come from `kalman.py`. So do the
portable method's values, in O(log T) rounds, unless they would cancel there.

A root is held as its transpose, with a row for each source of randomness.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, symmetric_part
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import with_derivatives_of
from tangents.matrices.series.kernels import kalman
from tangents.matrices.series.kernels.kalman import (
    CHAIN_AXES,
    SERIES_AXES,
    Chain,
    Series,
    as_first_column,
)
from tangents.matrices.series.kernels.loops import at, combination, in_turn, over, prepended

# The covariance form serves for values if it leaves at least this share of each predicted variance.
LEAST_SHARE = 0.01


class States(NamedTuple):
    """Each state given the data up to its time or, if smoothed, given all of them."""

    means: Array  # (T, d, k)
    covs: Array
    innovations: Array  # (T, m, k), whitened
    variances: Array  # of each observation, given those before it
    crossed: Array | None = None  # if smoothed: the covariance of each state with the one before
    signals: Array | None = None  # if smoothed: the variance of each h · x


def _rotated(rows: Array, count: int) -> Array:
    """The rows, reflected until the first `count` columns are zero below the diagonal."""
    places = jnp.arange(len(rows))

    def reflect(j: Array, rows: Array) -> Array:
        x = jnp.where(places >= j, lax.dynamic_index_in_dim(rows, j, 1, False), 0)
        # The root of a state that is nearly known has entries whose squares would underflow.
        x *= power_of_two(-unit_of_deviation(jnp.max(jnp.abs(x))), x.dtype)
        norm, pivot = jnp.sqrt(jnp.sum(x * x)), at(x, j)
        v = jnp.where(places == j, pivot + jnp.where(pivot < 0, -norm, norm), x)
        size = norm * (norm + jnp.abs(pivot))
        weights = jnp.where(size > jnp.finfo(x.dtype).tiny, v / size, 0)
        return rows - v[:, None] * matmul(weights[None], rows)

    return lax.fori_loop(0, count, reflect, rows)


def _filter(chain: Chain, series: Series, smooths: bool, needed: Array) -> Any:
    """`chain` holds roots. Beside the columns of x, `root` and `means` hold those of the last z."""
    d, k = series.start.shape
    carried = d * smooths

    def step(state: Any, t: Array) -> tuple[Any, Any]:
        (root, means, largest, is_clear), (F, noise, rows) = state, at(chain.steps, t)
        largest = jnp.maximum(largest, jnp.sum(root[:, :d] ** 2, axis=0))

        def observe(state: Any, row: Any) -> tuple[Any, Any]:
            """Potter's update, which shrinks z along the direction that the row sees."""
            (root, means, is_clear), (h, r, y) = state, row
            seen = jnp.sum(root[:, :d] * h[None], axis=1)
            variance, crossed = jnp.sum(seen * seen) + r, combination(seen, root)
            deviation = jnp.sqrt(variance)
            innovation = (as_first_column(y, k) - combination(h, means[:d])) / deviation
            root -= (seen / (deviation + jnp.sqrt(r)))[:, None] * (crossed / deviation)[None]
            means += (crossed / deviation)[:, None] * innovation[None]
            return (root, means, is_clear & kalman.is_above_rounding(variance, h, largest)), (
                innovation,
                variance,
            )

        inputs = *rows.inert(), at(series.data, t)
        (root, means, is_clear), found = lax.scan(observe, (root, means, is_clear), inputs)
        moved = jnp.vstack([matmul(root[:, :d], F.T), noise])
        turned = _rotated(jnp.hstack([moved, jnp.eye(2 * d, carried, dtype=F.dtype)]), d)
        mean = matmul(F, means[:d]) + as_first_column(at(series.drift, t), k)
        state = (
            turned[:d],
            jnp.pad(mean, [(0, carried), (0, 0)]),
            largest * kalman.kept_share(F),
            is_clear,
        )
        return state, (found, root, means, turned[d:, d:])

    root, means = (
        jnp.pad(chain.start, [(0, 0), (0, carried)]),
        jnp.pad(series.start, [(0, carried), (0, 0)]),
    )
    end, found = in_turn(
        step,
        (root, means, jnp.zeros_like(root[:, 0]), jnp.array(True)),
        chain.length,
        needed=needed,
    )
    return found, end[3]


def _by_roots(chain: Chain, series: Series, smooths: bool, needed: Array) -> Any:
    (found, roots, means, remainders), is_clear = _filter(chain, series, smooths, needed)
    d = len(series.start)

    def square(rows: Array) -> Array:
        return matmul(rows.T, rows)

    def filtered(_: None, t: Array) -> tuple[None, Array]:
        return None, square(at(roots, t))

    def step(state: tuple[Array, Array], t: Array) -> tuple[Any, Any]:
        """The state is the mean and the root of z at this time, given all the data."""
        (mean, root), (own, centre), before = state, at((roots, means), t), jnp.maximum(t - 1, 0)
        mean, root = centre + matmul(own.T, mean), matmul(root, own)
        of_x, of_z = root[:, :d], root[:, d:]
        crossed = matmul(of_x.T, matmul(of_z, at(roots, before)[:, :d]))
        signal = lambda h: jnp.sum(jnp.sum(of_x * h[None], axis=1) ** 2)  # noqa: E731
        earlier = _rotated(jnp.vstack([of_z, at(remainders, before)]), d)[:d]
        return (mean[d:], earlier), (
            mean[:d],
            square(of_x),
            crossed,
            lax.map(signal, at(chain.steps.rows.readout, t)),
        )

    if not smooths:
        return States(
            means, in_turn(filtered, None, chain.length, needed=needed)[1], *found
        ), is_clear
    last = jnp.zeros_like(series.start), jnp.eye(d, dtype=roots.dtype)
    means, covs, crossed, signals = in_turn(step, last, chain.length, reverse=True, needed=needed)[
        1
    ]
    return States(means, covs, *found)._replace(crossed=crossed, signals=signals), is_clear


def _by_covariances(smooths: bool, chain: Chain, series: Series) -> States:
    gains = kalman.gains(chain)
    predicted, innovations = gains.innovations(*series.as_columns())
    if not smooths:
        means = predicted + matmul(gains.gain, innovations)
        return States(means, symmetric_part(gains.filtered()), innovations, gains.variances())
    (covs, crossed), H = gains.smoothed_covariances(), over(chain.steps.rows.readout, chain.length)
    return States(
        gains.smoothed_means(predicted, innovations),
        covs,
        innovations,
        gains.variances(),
        prepended(jnp.zeros_like(chain.start), crossed),
        jnp.sum(matmul(H, covs) * H, axis=2),
    )


def _portable(*arrays: Array, smooths: bool) -> list[Array]:
    chain, (start, noise), series = Chain.of_leaves(*arrays[:6]), arrays[6:8], Series(*arrays[8:])
    roots = Chain(start, chain.steps._replace(noise=noise))
    found, predicted = (
        _by_covariances(smooths, chain, series),
        diagonal(kalman.gains(chain).predicted),
    )
    holds = jnp.all(diagonal(found.covs) >= LEAST_SHARE * predicted)
    holds &= kalman.has_clear_variances(chain, predicted, found.variances)
    serial = _by_roots(roots, series, smooths, ~holds)
    found, is_clear = jax.tree.map(partial(jnp.where, holds), (found, holds), serial)
    return [is_clear, *jax.tree.leaves(found)]


_FILTERED = f"{CHAIN_AXES},dd,Qdd,{SERIES_AXES}->?,tdk,tdd,tmk,tm"
_filtered = Kernel("series_states", _FILTERED, _portable)
_smoothed = Kernel("series_states", f"{_FILTERED},tdd,tm", _portable)


@partial(jax.jit, static_argnames="smooths")  # so that it is traced once for each shape
def states(chain: Chain, series: Series, smooths: bool) -> tuple[States, Array]:
    """The states, and whether every observation's variance stands out from rounding."""
    fixed, fixed_series = lax.stop_gradient((chain, series))
    roots = any_root(fixed.start).T, jax.vmap(any_root)(fixed.steps.noise).mT
    kernel = _smoothed if smooths else _filtered
    is_clear, *values = kernel(*jax.tree.leaves((fixed, roots, fixed_series)), smooths=smooths)
    found = with_derivatives_of(partial(_by_covariances, smooths), States(*values), chain, series)
    return found._replace(crossed=found.crossed[1:]) if smooths else found, is_clear
