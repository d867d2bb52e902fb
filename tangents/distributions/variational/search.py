"""The search for the sites that maximise the bound.

Each q proposes the sites that `sites.py` gives for its means and variances. A move towards those is
a Fisher step, so a short enough one raises the bound. Anderson's method speeds the moves up, and
any that lowers the bound is dropped for a shorter, plain one. The search starts from the mode.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.distributions.conditioning.expansion import Model
from tangents.distributions.conditioning.mode import searched_mode
from tangents.distributions.conditioning.posterior import CurvedPosterior
from tangents.distributions.variational.sites import Candidate, Sites
from tangents.kernels.arrays import epsilon
from tangents.kernels.fixed_points import History, Progress
from tangents.kernels.quadrature import slope_and_bend

MOST_STEPS = 500
REMEMBERED_STEPS = 5
# No step multiplies the precision of an entry of η by much more than this.
MOST_GAIN = 8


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
        return jnp.stack([units * (deviations * of_W), units * (of_b - moved * of_W)], axis=-2)


class Search(NamedTuple):
    best: Point
    trial: Array
    rate: Array
    history: History
    progress: Progress
    met_infinity: Array  # the likelihood was not finite at the last trial that was dropped
    steps: Array


def _evaluated(model: Model, points: int, sites: Array) -> tuple[Point, Array]:
    q = Candidate.of(model, Sites(*sites), is_search=True)
    variances, eta, u = q.variances(), q.eta, epsilon(sites)
    slope, bend, _ = slope_and_bend(points, model.terms, eta, variances)
    if not isinstance(q.posterior, CurvedPosterior):
        bend = jnp.minimum(bend, 0)
    residual = jnp.stack(Sites.matching(q.moved, slope, bend)) - sites
    bound, size = q.bound(points, variances)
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


def _step(model: Model, points: int, state: Search) -> Search:
    old, (new, met_infinity) = state.best, _evaluated(model, points, state.trial)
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
    narrowed = jnp.stack([W, state.trial[1] + (W - state.trial[0]) * old.moved])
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


def best_sites(model: Model, points: int) -> Search:
    """The state at the end of the search, which has no derivative."""

    def search() -> Search:
        shift = searched_mode(model, None).shift
        eta, moved = model.image(model.mean + shift), model.image(shift)[:, 0]
        bend = -jnp.abs(model.curvature(eta)[:, 0, 0])
        sites = jnp.stack(Sites.matching(moved, model.slope(eta)[:, 0], bend))
        zero = jnp.zeros_like(sites, shape=())
        nothing = Point(sites, 0 * sites, moved, 0 * moved, zero - jnp.inf, zero, zero, 0 * moved)
        history, progress = History.empty(sites, REMEMBERED_STEPS), Progress.start(sites)
        return lax.while_loop(
            lambda state: ~state.progress.is_done() & (state.steps < MOST_STEPS),
            partial(_step, model, points),
            Search(nothing, sites, zero + 1, history, progress, zero > 0, zero.astype(int)),
        )

    closed, constants = jax.closure_convert(search)
    return closed(*lax.stop_gradient(constants))
