"""The search for a posterior's mode, by Newton's method with a search along each step.

It carries the `pull` a, for which Σ⁻¹ (x − μ) = Hᵀ a. The prior's term in the objective is then
−½ aᵀ H (x − μ), which needs no solve, and holds for a singular or improper prior too.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.inference.approximate.expansion import Model, Weights, applied, curvature_floor
from tangents.kernels.arrays import epsilon, halved_while, while_loop, without_derivatives
from tangents.kernels.xla.closures import plain_partial

MOST_STEPS = 100
# After one step on which the quadratic model holds, each further one squares the error.
CALM_STEPS = 2


class _Search(NamedTuple):
    shift: Array  # x − μ
    pull: Array
    knows_pull: Array  # from a chosen start, it does not until it has taken a whole step
    ceiling: Array  # on the curvature that a step may use
    is_cautious: Array  # the true curvature has just failed to give a definite precision
    calm_steps: Array  # how many in a row the quadratic model has held for
    steps: Array


def _along(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1)


def _gain(model: Model, eta: Array, move: Array) -> Array:
    """How much the log-likelihood rises along a move.

    A large term rounds away the change in a small one, or in itself. So wherever a term hardly
    bends, its change is found from its slopes, by Simpson's rule.
    """
    first, middle, last = (model.slope(eta + t * move) for t in (0, 0.5, 1))
    change = model.terms(eta + move) - model.terms(eta)
    bend = _along(jnp.abs(move), jnp.abs(first - middle) + jnp.abs(middle - last))
    simpson = _along(move, first + 4 * middle + last) / 6
    return jnp.sum(jnp.where((bend < 0.1) & jnp.isfinite(change), simpson, change))


def _length(model: Model, eta: Array, move: Array, pull: Array, pulled: Array) -> Array:
    """The multiple of a step: doubled while the objective rises, or halved until it does."""
    # The pull is a difference of terms as large as the slope, and is known only to their rounding.
    u = epsilon(eta)
    doubt = u**0.5 * (jnp.abs(pull) + jnp.abs(pulled)) + 4 * u * jnp.abs(model.slope(eta))
    doubt = jnp.sum(doubt * jnp.abs(move))

    def rise(t: Array | float) -> Array:
        return jnp.sum((model.slope(eta + t * move) - pull - t * pulled) * move)

    def is_too_long(t: Array) -> Array:
        gain = _gain(model, eta, t * move) - t * jnp.sum((pull + t / 2 * pulled) * move)
        return ~(gain >= jnp.minimum(t, 1) * start / 10 - t * doubt)

    start = rise(0.0)
    t = while_loop(
        lambda t: (rise(2 * t) > 2 * t * doubt) & (t < 2**10), lambda t: 2 * t, jnp.ones_like(start)
    )
    return halved_while(is_too_long, t)


def _is_quadratic(model: Model, eta: Array, move: Array, resolution: Array) -> Array:
    """Whether every term keeps its curvature along a step, which then ends at the mode.

    Each term is judged alone, and by ratios with no units, so that none can hide another.
    """
    u, (curvature, drift) = epsilon(eta), jax.jvp(model.curvature, (eta,), (move,))

    def size(W: Array) -> Array:
        return _along(applied(jnp.abs(W), jnp.abs(move)), jnp.abs(move))

    # Unlike the derivative, the difference sees a kink. Unlike the difference, the derivative does
    # not jump with the rounding of a saturated term.
    holds = (size(model.curvature(eta + move) - curvature) <= u**0.5) & (
        size(drift) <= u**0.25 * size(curvature)
    )
    ends = jnp.abs(model.slope(eta + move) - model.slope(eta) + applied(curvature, move))
    holds &= _along(ends, jnp.abs(move)) <= u**0.5 + u**0.25 * size(curvature)
    return jnp.all(holds | jnp.all(jnp.abs(move) <= resolution, axis=1))


def _step(model: Model, state: _Search) -> _Search:
    """One of Newton's steps, with a search along its line."""
    eta, u = model.image(model.mean + state.shift), epsilon(state.shift)
    slope, curvature = model.slope(eta), model.curvature(eta)
    # Far from the mode, the curvature can swamp the prior, and leave a sparse precision singular.
    # The likelihood is then given less weight, which hardly turns the step.
    largest = jnp.max(jnp.abs(curvature), initial=curvature_floor(eta))
    weight = jnp.minimum(1, state.ceiling / largest)
    true = Weights.of(weight * curvature)
    is_concave = jnp.all(true.shape == true.made_positive(jnp.array(True)).shape)
    is_cautious = (state.is_cautious | ~state.knows_pull) & ~is_concave
    end, used = model.newton(true.made_positive(is_cautious), state.shift, weight)
    failed = ~jnp.all(jnp.isfinite(end))
    step = jnp.where(failed, 0, end - state.shift)
    move = model.image(step)
    pull_at_end = jnp.where(failed, state.pull, weight * slope - applied(used.whole(), move))
    # The prior's pull can only grow along a step. If it seems to fall, the old one is rounding.
    is_stale = ~state.knows_pull | (jnp.sum((pull_at_end - state.pull) * move) < 0)
    pull = jnp.where(is_stale, pull_at_end, state.pull)
    pulled = pull_at_end - pull

    resolution = 4 * u * (jnp.abs(eta) + jnp.abs(model.image(state.shift)))
    is_calm = _is_quadratic(model, eta, move, resolution) & (weight == 1) & ~failed & ~is_cautious
    t = jnp.where(is_calm, 1, _length(model, eta, jnp.where(is_calm, 0, move), pull, pulled))
    t = jnp.where(state.knows_pull, t, jnp.minimum(t, 1))
    is_finite = jnp.all(jnp.isfinite(slope)) & jnp.isfinite(largest)
    is_singular = failed & (is_concave | is_cautious)
    return _Search(
        state.shift + t * step,
        pull + t * pulled,
        state.knows_pull | ((t == 1) & ~failed),
        jnp.where(is_singular, jnp.minimum(state.ceiling, largest) * u**0.5, 2 * state.ceiling),
        failed,
        jnp.where(is_calm, state.calm_steps + 1, 0),
        jnp.where(~is_finite | (failed & (state.ceiling == 0)), MOST_STEPS, state.steps + 1),
    )


def searched_mode(model: Model, start: Array | None) -> _Search:
    """The state at the end of the search. It must not be differentiated."""
    # Under `shard_map`, the state must differ between devices wherever any of the model does.
    shift = 0 * model.mean if start is None else start - model.mean
    like = model.newton(Weights.of(model.curvature(model.image(shift))), shift)[0]
    zero = jnp.zeros_like(like, shape=())
    pull, flag, count = jnp.zeros_like(model.image(like)), zero > 0, zero.astype(int)
    return while_loop(
        lambda state: (state.calm_steps < CALM_STEPS) & (state.steps < MOST_STEPS),
        partial(_step, model),
        _Search(shift + zero, pull, flag | (start is None), zero + jnp.inf, flag, count, count),
    )


def mode(model: Model, start: Array | None) -> tuple[Array, Array]:
    """x − μ at the mode, differentiated by the optimality condition, and whether it was found."""
    found = without_derivatives(lambda: searched_mode(model, start))()
    weights = lax.stop_gradient(Weights.of(model.curvature(model.image(model.mean + found.shift))))

    # The mode is a fixed point of Newton's step with any curvature. With its own, the step does not
    # depend on where it starts, so the residual's Jacobian is −I, and needs no solve.
    def negate(_: Any, b: Array) -> Array:
        return -b

    shift = lax.custom_root(
        lambda shift: model.newton(weights, shift)[0] - shift,
        lax.stop_gradient(found.shift),
        solve=lambda _, shift: shift,
        tangent_solve=lambda linear, b: lax.custom_linear_solve(
            plain_partial(linear), b, negate, negate
        ),
    )
    return shift, found.calm_steps == CALM_STEPS
