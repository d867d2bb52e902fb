"""The likelihood, the filter, the smoother and samples, for one model and one series."""

from functools import reduce
from math import log, pi
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from tangents.kernels.arrays import matmul, nan_unless, symmetric_part, with_value
from tangents.kernels.linalg.rank import sampling_root
from tangents.kernels.singularity import least_nonzero_eigenvalue, rounding_of_root
from tangents.kernels.units import root_or_zero
from tangents.matrices.blocks.matrix import listed_blocks
from tangents.matrices.covariance.density import unless_infinite
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.improper.flat import Flat
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.series.kernels import kalman, likelihood, regression, square_root
from tangents.matrices.series.kernels.front import Front
from tangents.matrices.series.kernels.kalman import Chain, Rows, Series, Steps
from tangents.matrices.series.kernels.loops import at_least_one, over, prepended
from tangents.matrices.series.kernels.recurrences import congruences, vectors
from tangents.matrices.series.kernels.start import Start, divided, is_reached
from tangents.matrices.series.matrix import Quasiseparable


class _Hidden(NamedTuple):
    """A front that `front.py` has replaced, with the model's own steps."""

    front: Front
    transition: Array
    noise: Array
    drift: Array
    log_volume: Array

    def moments(self, means: Array, covs: Array, crossed: Array) -> tuple[Array, Array, Array]:
        G, products, unknown = self.front.backwards(self.transition, self.noise)
        last = [(0, 1), (0, 0), (0, 0)]
        shifts = vectors(G, jnp.pad(-matmul(G, over(self.drift, len(G))[..., None]), last), True)
        added = congruences(
            G, jnp.pad(matmul(matmul(G, over(self.noise, len(G))), G.mT), last), True
        )
        return (
            (matmul(products, means[..., None]) + shifts + unknown)[..., 0],
            symmetric_part(matmul(matmul(products, covs), products.mT) + added + unknown),
            matmul(matmul(products[1:], crossed), products[:-1].mT)
            + matmul(added[1:], G.mT)
            + unknown[:-1].mT,
        )

    def errors(self, errors: Array, draws: Array) -> Array:
        """Given the first state after the front, its noise is as it was before any data."""
        G, products, unknown = self.front.backwards(self.transition, self.noise)
        shocks = matmul(over(jax.vmap(sampling_root)(self.noise), len(G)), draws)
        added = vectors(G, jnp.pad(matmul(G, shocks), [(0, 1), (0, 0), (0, 0)]), True)
        return matmul(products, errors) + added + unknown


class Arrays(NamedTuple):
    """One model as the kernels take it. Observation noise that is not diagonal joins the state."""

    steps: Steps
    mean: Array
    drift: Array
    offset: Array
    first_noise: Array  # the covariance of what the state gains, at the first time
    valid: Array
    hidden: "_Hidden | None"

    @classmethod
    def of(
        cls, model: Any, seen: Array, starts_hidden: bool = False, smooths: bool = False
    ) -> "Arrays":
        mean, m, d = model.start.mean, seen.shape[1], len(model.start.mean)

        def read(name: str, shape: tuple[int, ...], as_array: Any = lambda x: x) -> Array:
            x = getattr(model, name)
            x = jnp.zeros(shape, mean.dtype) if x is None else as_array(x)
            return at_least_one(x) if name in model.varying else x[None]

        def dense(x: Any) -> Array:
            return as_matrix(x).checked_dense()

        F, H, drift = (
            read("transition", (), dense),
            read("observation", (), dense),
            read("drift", (d,)),
        )
        Q, R = symmetric_part(read("noise", (d, d), dense)), model.observation_noise
        covs = [x for x in (model.start.cov, model.noise, R) if x is not None]
        valid = reduce(and_, (jnp.all(has_image(x)) for x in covs))
        hidden, is_flat = None, _flat_coordinates(model.start.cov)
        if starts_hidden and is_flat.any() and len(seen) > 1:
            front, own = Front.of(F, Q, seen, is_flat, smooths), (F, Q, drift)
            F, Q, drift, log_volume = front.replaced(*own, bool(is_flat.all()))
            hidden = _Hidden(front, *own, log_volume)
        if R is None or m == 1 or as_matrix(R).matrix_traits.diagonal:
            rows = Rows(H, read("observation_noise", (m,), lambda x: as_matrix(x).diagonal()), seen)
            return cls(
                Steps(F, Q, rows), mean, drift, read("offset", (m,)), Q[0, :0, :0], valid, hidden
            )
        R = symmetric_part(read("observation_noise", (), dense))
        later = R[1:] if len(R) > 1 else R
        Q = jax.vmap(block_diag)(*over((Q, later), max(len(Q), len(later))))
        F, H = (
            jnp.pad(F, [(0, 0), (0, m), (0, m)]),
            jnp.concatenate([H, over(jnp.eye(m, dtype=H.dtype)[None], len(H))], 2),
        )
        steps = Steps(F, Q, Rows(H, jnp.zeros((1, m), H.dtype), seen))
        return cls(
            steps,
            jnp.pad(mean, (0, m)),
            jnp.pad(drift, [(0, 0), (0, m)]),
            read("offset", (m,)),
            R[0],
            valid,
            hidden,
        )

    def whole_start(self, cov: Array) -> Array:
        return block_diag(symmetric_part(cov), self.first_noise)


def _flat_coordinates(cov: Any) -> np.ndarray:
    blocks = listed_blocks(as_matrix(cov))
    return np.concatenate([np.full(A.matrix_shape[0], isinstance(A, Flat)) for A in blocks])


def _finite_part(cov: Any, dtype: Any) -> Array:
    """One covariance with zeros in its flat coordinates."""
    blocks = [
        jnp.zeros(A.matrix_shape, dtype) if isinstance(A, Flat) else A.checked_dense()
        for A in listed_blocks(as_matrix(cov))
    ]
    return block_diag(*blocks)


class Problem(NamedTuple):
    chain: Chain
    series: Series
    start: Start
    valid: Array
    is_infinite: Array  # whether the data are. The series then holds zeros in their place.
    is_reached: Array
    hidden: _Hidden | None
    offset: Array

    @classmethod
    def of(
        cls, model: Any, ys: Array, seen: Array, starts_hidden: bool, smooths: bool = False
    ) -> "Problem":
        arrays, cov = Arrays.of(model, seen, starts_hidden, smooths), model.start.cov
        is_root = isinstance(cov, Cholesky | LowRank)  # it holds digits that its entries would not
        finite = cov.root().to_dense() if is_root else symmetric_part(_finite_part(cov, ys.dtype))
        is_flat = _flat_coordinates(cov)
        start = divided(finite, is_root, is_flat, arrays.steps)
        d, data = len(model.start.mean), jnp.where(seen, ys - arrays.offset, 0)
        series = Series(
            jnp.hstack([arrays.mean[:, None], start.columns]),
            arrays.drift,
            jnp.where(jnp.isinf(data), 0, data),
        )
        chain = Chain(start.cov + jnp.pad(arrays.first_noise, (d, 0)), arrays.steps)
        if arrays.hidden:  # the first of the start's unknowns is flat
            start = start._replace(
                log_constants=start.log_constants.at[0].add(arrays.hidden.log_volume)
            )
        is_infinite, reached = jnp.any(jnp.isinf(data)), is_reached(arrays.steps, is_flat)
        return cls(
            chain, series, start, arrays.valid, is_infinite, reached, arrays.hidden, arrays.offset
        )

    def with_reach(self, faults: Array) -> Array:
        """Those of a pass, where a flat coordinate that no observation reaches is left flat."""
        return faults | ((jnp.arange(len(faults)) == 1) & ~self.is_reached)

    def rounding(self, states: square_root.States) -> Array:
        return regression.squared_rounding(
            self.chain.steps, states.means[..., 1:], states.variances
        )

    def constants(self) -> Array:
        """Those of the observations' densities, at each time."""
        return jnp.sum(self.chain.steps.rows.seen, axis=1).astype(self.series.data.dtype) * (
            -log(2 * pi) / 2
        )

    def total(self, evidence: likelihood.Evidence) -> tuple[Array, Array]:
        """The log evidence, and its faults."""
        value = evidence.value + jnp.sum(self.start.log_constants) + jnp.sum(self.constants())
        faults = self.with_reach(evidence.faults > 0)
        return unless_infinite(
            self.is_infinite, nan_unless(self.valid & ~jnp.any(faults), value)
        ), faults


def log_prob(model: Any, ys: Array, seen: Array, starts_hidden: bool) -> tuple[Array, Array]:
    problem = Problem.of(model, ys, seen, starts_hidden)
    return problem.total(
        likelihood.log_likelihood(problem.chain, problem.series, problem.start.precisions)
    )


def filtered(model: Any, ys: Array, seen: Array, starts_hidden: bool) -> tuple[Any, Array]:
    """The means, the covariances and the terms of the evidence, and then the faults."""
    problem, d = Problem.of(model, ys, seen, starts_hidden), len(model.start.mean)
    states, is_clear = square_root.states(problem.chain, problem.series, smooths=False)
    fit, columns = (
        regression.running_fit(
            states.innovations, problem.start.precisions, problem.rounding(states)
        ),
        states.means[:, :d, 1:],
    )

    def beyond_rounding(directions: Array, share: float) -> Array:
        return jnp.abs(matmul(columns, directions)) > share * matmul(
            jnp.abs(columns), jnp.abs(directions)
        )

    # A vague direction that does not reach a coordinate still leaves its rounding there.
    spread = matmul(columns, fit.root)
    spread = jnp.where(
        beyond_rounding(fit.root, rounding_of_root(ys, d)), spread, with_value(0.0, spread)
    )
    means = states.means[:, :d, 0] + matmul(columns, fit.mean)[..., 0]
    covs = states.covs[:, :d, :d] + matmul(spread, spread.mT)
    is_flat = jnp.any(beyond_rounding(fit.flat, least_nonzero_eigenvalue(ys) ** 0.5), axis=2)
    infinite = jnp.where(jnp.eye(d, dtype=bool), jnp.inf, 0).astype(ys.dtype)[None]
    covs = jnp.where(is_flat[:, :, None] | is_flat[:, None], infinite, covs)

    terms = fit.changes - jnp.sum(jnp.log(states.variances), axis=1) / 2 + problem.constants()
    is_open = jnp.arange(len(ys)) < jnp.max(
        jnp.where(jnp.any(fit.flat != 0, axis=(1, 2)), jnp.arange(len(ys)) + 1, 0)
    )
    was_open = prepended(jnp.any(problem.start.precisions == 0), is_open[:-1])
    of_flat = jnp.sum(jnp.where(problem.start.precisions == 0, problem.start.log_constants, 0))
    held_back = jnp.sum(jnp.where(was_open, terms, 0)) + of_flat
    terms = jnp.where(is_open, 0, jnp.where(was_open, held_back, terms))
    faults = problem.with_reach(prepended(~is_clear, fit.faults))
    valid = problem.valid & ~jnp.any(faults) & ~problem.is_infinite
    return tuple(nan_unless(valid, x) for x in (means, covs, terms)), faults


def smoothed(model: Any, ys: Array, seen: Array, starts_hidden: bool) -> tuple[Any, Array]:
    """The means, the covariances, those across a step and the evidence, and then the faults."""
    problem, d = Problem.of(model, ys, seen, starts_hidden, smooths=True), len(model.start.mean)
    states, is_clear = square_root.states(problem.chain, problem.series, smooths=True)
    fit, columns = (
        regression.fit(states.innovations, problem.start.precisions, problem.rounding(states)),
        states.means[:, :d, 1:],
    )
    evidence, faults = problem.total(likelihood.evidence_of(fit, states.variances, is_clear))
    flat = columns.reshape(len(ys) * d, len(fit.mean))
    spread, crossed = matmul(flat, fit.root).reshape(columns.shape), states.crossed
    assert crossed is not None
    found = (
        states.means[:, :d, 0] + matmul(flat, fit.mean).reshape(len(ys), d),
        states.covs[:, :d, :d] + matmul(spread, spread.mT),
        crossed[:, :d, :d] + matmul(spread[1:], spread[:-1].mT),
    )
    found = problem.hidden.moments(*found) if problem.hidden else found
    valid = problem.valid & ~jnp.any(faults) & ~problem.is_infinite
    return (*(nan_unless(valid, x) for x in found), evidence), faults


def count_of_draws(model: Any, T: int) -> int:
    """How many standard normal numbers one draw of a series or a path could need."""
    m, d = as_matrix(model.observation).matrix_shape
    root = model.start.cov.factor.shape[-1] if isinstance(model.start.cov, LowRank) else d
    return T * (d + 2 * m) + root + T * d * bool(_flat_coordinates(model.start.cov).any())


def _sources(chain: Chain, draws: Array) -> tuple[Array, Array, Array]:
    """From columns of draws: what each time adds to the state, then ε, then the unused draws."""
    (T, m), d, k = chain.steps.rows.seen.shape, len(chain.start), draws.shape[1]
    of_state, of_rows, rest = jnp.split(draws, [T * d, T * (d + m)])
    roots = prepended(
        sampling_root(chain.start), over(jax.vmap(sampling_root)(chain.steps.noise), T - 1)
    )
    deviations = root_or_zero(chain.steps.rows.variances)[..., None]
    return matmul(roots, of_state.reshape(T, d, k)), deviations * of_rows.reshape(T, m, k), rest


def drawn_series(
    model: Any, seen: Array, draws: Array, _starts_hidden: bool
) -> tuple[Array, Array]:
    """The states `(T, d, k)` and the series `(T, m, k)`, for k columns of draws."""
    arrays, T = Arrays.of(model, seen), len(seen)
    chain = Chain(arrays.whole_start(as_matrix(model.start.cov).checked_dense()), arrays.steps)
    shocks, noise, _ = _sources(chain, draws)
    means = prepended(arrays.mean, over(arrays.drift, T - 1))[..., None]
    states = nan_unless(arrays.valid, vectors(over(arrays.steps.transition, T - 1), means + shocks))
    ys = matmul(arrays.steps.rows.readout, states) + arrays.offset[..., None] + noise
    return states[:, : len(model.start.mean)], ys


def drawn_errors(model: Any, seen: Array, draws: Array, starts_hidden: bool) -> Array:
    """Draws `(T, d, k)` of the states less their smoothed means.

    A draw of the model less its own smoothed mean has that distribution. Both can grow without
    bound, so their difference is filtered instead: the shocks are its drift, and −ε its data.
    """
    problem = Problem.of(
        model, jnp.zeros(seen.shape, draws.dtype), seen, starts_hidden, smooths=True
    )
    columns, (shocks, noise, rest) = problem.start.columns, _sources(problem.chain, draws)
    k, gains = columns.shape[1], kalman.gains(problem.chain)
    drifts = jnp.concatenate(
        [jnp.pad(columns[None], [(0, len(seen) - 1), (0, 0), (0, 0)]), shocks], axis=2
    )
    predicted, innovations = gains.innovations(
        drifts, jnp.pad(jnp.where(seen[..., None], -noise, 0), [(0, 0), (0, 0), (k, 0)])
    )
    of_start, errors = jnp.split(gains.smoothed_means(predicted, innovations), [k], axis=2)
    of_unknowns = jnp.pad(innovations[..., :k], [(0, 0), (0, 0), (1, 0)])
    root = regression.fit(of_unknowns, problem.start.precisions, jnp.zeros_like(columns)).root
    (T, _), d = seen.shape, len(model.start.mean)
    errors = (errors + matmul(of_start, matmul(root, rest[:k])))[:, :d]
    if not problem.hidden:
        return errors
    return problem.hidden.errors(
        errors, rest[k : k + (T - 1) * d].reshape(T - 1, d, draws.shape[1])
    )


def covariance(model: Any, seen: Array) -> Quasiseparable:
    """Each entry of an observation is a time of its own. Between them the state stands still."""
    arrays, (T, m) = Arrays.of(model, seen), seen.shape
    start = nan_unless(arrays.valid, arrays.whole_start(as_matrix(model.start.cov).checked_dense()))
    F, Q, rows = over(arrays.steps, T)
    is_last, d = (jnp.arange(m) == m - 1)[None, :, None, None], len(start)
    F, Q = (
        jnp.where(is_last, x[:, None], still[None, None]).reshape(T * m, d, d)[:-1]
        for x, still in [(F, jnp.eye(d, dtype=F.dtype)), (Q, jnp.zeros_like(start))]
    )
    return Quasiseparable(start, F, Q, rows.readout.reshape(T * m, d), rows.variances.ravel())
