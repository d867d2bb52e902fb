"""The search for the sites that maximise the bound.

Each q proposes the sites that `sites.py` gives for its means and variances. A move towards those is
a Fisher step, so a short enough one raises the bound. Anderson's method speeds the moves up, and
any that lowers the bound is dropped for a shorter, plain one. The search starts from the mode.

A term that is not concave may leave the bound several maxima, and the nearest to the mode can be
poor. A wide Gaussian averages over all the peaks of a term, so a second search starts from one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.inference.approximate.expansion import Model
from tangents.inference.approximate.mode import searched_mode
from tangents.inference.approximate.sites import Candidate, Sites
from tangents.kernels.arrays import epsilon, stack, while_loop, without_derivatives
from tangents.kernels.fixed_points import History, Progress
from tangents.kernels.quadrature import (
    POINTS,
    Quadrature,
    average,
    bend_of,
    plain_expectation,
    slope_and_bend,
)
from tangents.kernels.refinement import MOST_BLOCKS, size_of_parts

MOST_STEPS = 500
REMEMBERED_STEPS = 5
# No step multiplies the precision of an entry of η by much more than this.
MOST_GAIN = 8
# With the finer rule, m terms may change by this many nats in all, times √m.
QUADRATURE_TOLERANCE = 1e-3
# The wide start keeps this share of the precision that the terms have at the mode.
WIDE_SHARE = 1e-5


class Point(NamedTuple):
    sites: Array  # W stacked on b
    residual: Array  # the proposed sites, less those
    moved: Array
    variances: Array
    bound: Array
    doubt: Array  # the rounding of the bound
    promise: Array  # at least what a whole step would gain, to second order
    units: Array  # for each term, what makes a change in its slope relative

    def relative(self, changes: Array) -> Array:
        """Changes in the sites, in units in which every term has the same rounding."""
        of_W, of_b = changes[..., 0, :], changes[..., 1, :]
        deviations, moved, units = (
            lax.broadcast_to_rank(x, of_W.ndim)
            for x in (jnp.sqrt(self.variances), self.moved, self.units)
        )
        return stack([units * (deviations * of_W), units * (of_b - moved * of_W)], axis=-2)


class Search(NamedTuple):
    best: Point
    trial: Array
    rate: Array
    history: History
    progress: Progress
    met_infinity: Array  # the likelihood was not finite at the last trial that was dropped
    steps: Array


class Optimum(NamedTuple):
    best: Point
    rule: Quadrature
    error: Array  # how far the finer rule would move the bound, over the tolerance
    converged: Array
    met_infinity: Array


def _evaluated(model: Model, rule: Quadrature, sites: Array) -> tuple[Point, Array]:
    q = Candidate.of(model, Sites(*sites), is_search=True)
    variances, eta, u = q.variances(), q.eta, epsilon(sites)
    slope, bend, _ = slope_and_bend(rule, model.terms, eta, variances)
    if not q.posterior.has_curvature:
        bend = jnp.minimum(bend, 0)
    residual = stack(Sites.matching(q.moved, slope, bend)) - sites
    bound, size = q.bound(rule, variances)
    is_finite = jnp.isfinite(bound + jnp.sum(residual))
    # This is 1 / W, for a W that counts as no less than an equal share of η's precision.
    give = variances / (jnp.abs(sites[0]) * variances + 1 / len(eta))
    bound, doubt = jnp.where(is_finite, bound, -jnp.inf), u**0.8 * size
    point = Point(sites, residual, q.moved, variances, bound, doubt, doubt, jnp.sqrt(give))
    promise = jnp.sum(point.relative(residual) ** 2)
    # Rounding moves η by a share of itself, and by what a share of the slope would.
    reach = jnp.sqrt(variances) + jnp.abs(eta) + jnp.abs(q.moved) + give * jnp.abs(slope)
    point = point._replace(promise=promise, units=jnp.where(variances > 0, give / reach, 0))
    return point, ~is_finite & jnp.all(jnp.isfinite(variances))


def _step(model: Model, rule: Quadrature, state: Search) -> Search:
    old, (new, met_infinity) = state.best, _evaluated(model, rule, state.trial)
    # Close to the optimum the bound changes by less than its rounding, and the residual decides.
    before, after = (jnp.linalg.norm(old.relative(x.residual)) for x in (old, new))
    gain, is_close = new.bound - old.bound, old.promise + new.promise < old.doubt
    is_kept = jnp.where(is_close | (jnp.abs(gain) <= old.doubt), after <= 2 * before, gain > 0)
    is_kept &= jnp.isfinite(new.bound)
    best = jax.tree.map(partial(jnp.where, is_kept), new, old)
    has_start = jnp.isfinite(best.bound)

    rate = jnp.where(is_kept, jnp.minimum(1, 1.5 * state.rate), state.rate / 2)
    longest = MOST_GAIN / jnp.max(jnp.abs(best.residual[0]) * best.variances)
    is_near = is_kept & jnp.isfinite(old.bound) & (longest >= rate)
    history = state.history.after(new.sites - old.sites, new.residual - old.residual, is_near)
    rate = jnp.minimum(rate, longest)
    trial = best.sites + history.step(best.residual, rate, best.relative)

    # Until some q has a finite bound, it is narrowed about the mode, which `old` then holds.
    W = jnp.abs(state.trial[0])
    W = 4 * jnp.where(new.variances > 0, jnp.maximum(W, 1 / new.variances), W)
    narrowed = stack([W, state.trial[1] + (W - state.trial[0]) * old.moved])
    # Each term is judged alone, so that none can hide another.
    error = jnp.max(jnp.abs(best.relative(best.residual)))
    return Search(
        best,
        jnp.where(has_start, trial, narrowed),
        jnp.where(has_start, rate, 1),
        history,
        state.progress.after(jnp.where(has_start, error, jnp.inf)),
        jnp.where(is_kept, state.met_infinity, met_infinity),
        jnp.where(~has_start & (state.steps >= 30), MOST_STEPS, state.steps + 1),
    )


def _searched(model: Model, rule: Quadrature, sites: Array, moved: Array) -> Search:
    """The end of one search. If the `sites` give no bound, it narrows about `moved`."""
    zero, nothing = jnp.zeros_like(sites, shape=()), _unsearched(rule, sites, moved).best
    history, progress = History.empty(sites, REMEMBERED_STEPS), Progress.start(sites)
    return while_loop(
        lambda state: ~state.progress.is_done() & (state.steps < MOST_STEPS),
        partial(_step, model, rule),
        Search(nothing, sites, zero + 1, history, progress, zero > 0, zero.astype(int)),
    )


def _quadrature_error(model: Model, rule: Quadrature, at: Point) -> Array:
    """How far the best bound would move with the finer rule, beyond rounding, over the tolerance.

    Two rules can agree by chance at one q. So this adds what a step with the finer one would gain.
    """
    terms, eta, v = model.terms, model.image(model.mean)[:, 0] + at.moved, at.variances
    (coarse, *before), (fine, slope, bend) = (
        (plain_expectation(x, terms, eta, v), *slope_and_bend(x, terms, eta, v)[:2])
        for x in (rule, rule.finer())
    )
    gain = (slope - before[0]) ** 2 * v / 2 + ((bend - before[1]) * v) ** 2 / 4
    rounding = 16 * epsilon(v) * size_of_parts(fine, eta, slope, bend)
    error = jnp.sum(jnp.maximum(jnp.abs(fine - coarse) + gain - rounding, 0))
    return error / (QUADRATURE_TOLERANCE * len(eta) ** 0.5)


def _optimum(model: Model, rule: Quadrature, sites: Array, moved: Array) -> Optimum:
    """The end of a search that goes on with a finer rule for as long as it needs one."""

    def search(rule: Quadrature, sites: Array, moved: Array) -> Optimum:
        found = _searched(model, rule, sites, moved)
        error = _quadrature_error(model, rule, found.best)
        return Optimum(found.best, rule, error, found.progress.is_done(), found.met_infinity)

    if rule.blocks is None:
        return search(rule, sites, moved)

    def refine(state: tuple[Optimum, Quadrature]) -> tuple[Optimum, Quadrature]:
        last, rule = state
        return search(rule, last.best.sites, last.best.moved), rule.finer()

    def goes_on(state: tuple[Optimum, Quadrature]) -> Array:
        blocks: Any = state[1].blocks
        return (state[0].error > 1) & (blocks < MOST_BLOCKS)

    return while_loop(goes_on, refine, (_unsearched(rule, sites, moved), rule))[0]


def _unsearched(rule: Quadrature, sites: Array, moved: Array) -> Optimum:
    zero = jnp.zeros_like(sites, shape=())
    nothing = Point(sites, 0 * sites, moved, 0 * moved, zero - jnp.inf, zero, zero, 0 * moved)
    return Optimum(nothing, rule, zero + jnp.inf, zero > 0, zero > 0)


def _is_concave(model: Model, eta: Array, variances: Array) -> Array:
    """Whether every term is so near η, and out to the width of the wide start."""

    def convexity(eta: Array, _: Array) -> tuple[Array, Array]:
        bend = bend_of(model.terms)(eta)
        bend = jnp.where(jnp.isfinite(bend), bend, 0)
        return jnp.maximum(bend, 0), jnp.abs(bend)

    def at_width(width: Array) -> tuple[Array, Array]:
        return average(Quadrature(POINTS), convexity, eta, width * jnp.sqrt(variances))

    convex, sizes = lax.map(at_width, jnp.geomspace(1, WIDE_SHARE**-0.5, 5, dtype=eta.dtype))
    return ~jnp.any(convex > epsilon(eta) ** 0.5 * jnp.maximum(sizes, sizes[:1]))


def best_sites(model: Model, points: int | None, start: Array | None) -> Optimum:
    """The better end of the searches, which has no derivative."""

    def search() -> Optimum:
        shift = searched_mode(model, start).shift
        eta, moved = model.image(model.mean + shift), model.image(shift)[:, 0]
        bend = -jnp.abs(model.curvature(eta)[:, 0, 0])
        at_mode = stack(Sites.matching(moved, model.slope(eta)[:, 0], bend))
        rule = Quadrature.first(at_mode) if points is None else Quadrature(points)

        def from_next_start(state: tuple[Optimum, Array]) -> tuple[Optimum, Array]:
            old, is_wide = state[0], state[1] > 0
            wide = WIDE_SHARE * stack(Sites.matching(moved, 0 * moved, bend))
            new = _optimum(model, rule, jnp.where(is_wide, wide, at_mode), moved)
            gain = new.best.bound - old.best.bound
            is_better = (gain > old.best.doubt + QUADRATURE_TOLERANCE) & (
                (new.error <= 1) | (old.error > 1)
            )
            kept = jax.tree.map(partial(jnp.where, ~is_wide | is_better), new, old)
            is_last = is_wide | _is_concave(
                model, eta[:, 0] - moved + new.best.moved, new.best.variances
            )
            return kept, jnp.where(is_last, 2, 1).astype(state[1].dtype)

        first = _unsearched(rule, at_mode, moved), jnp.zeros_like(at_mode, int, shape=())
        return while_loop(lambda state: state[1] < 2, from_next_start, first)[0]

    return without_derivatives(search)()
