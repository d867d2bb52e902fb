"""Laplace's approximation, for a likelihood that acts entry by entry on η = H x.

With g and −w for the first and second derivatives of the log-likelihood, its quadratic expansion is
a Gaussian observation of √w η with unit noise. So a step of Newton's method is an `update`, and
keeps whatever structure that does.

The search carries the `pull` a, for which Σ⁻¹ (x − μ) = Hᵀ a. The prior's term in the objective is
then −½ aᵀ H (x − μ), which needs no solve, and holds for a singular prior too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.distributions.arguments import as_linear_map
from tangents.distributions.conditioning.masks import scaled_rows
from tangents.distributions.conditioning.posterior import (
    Posterior,
    Request,
    find_posterior,
    normalising_constant,
)
from tangents.distributions.conditioning.updating import unchanged
from tangents.distributions.validity import may_be_singular, spoiled_unless
from tangents.kernels.arrays import at_least, epsilon, nan_unless
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices import AbstractMatrix, ScaledIdentity
from tangents.matrices.reading.inputs import in_common_dtype
from tangents.matrices.reading.operands import as_matrix, operation
from tangents.rules.linalg import invquad_rule

MOST_STEPS = 100
# After one step on which the quadratic model holds, each further one squares the error.
CALM_STEPS = 2

Likelihood = Callable[[Array], Array]

_FAULTS = (
    "log_likelihood must act entry by entry, but one of its terms depends on several entries of "
    "H x. Put any mixing of the coordinates into H.",
    "log_likelihood is not concave where the search ended, so Laplace's approximation does not "
    "apply. Check its sign: it is a log-likelihood, not a loss.",
    f"The search for the mode did not converge in {MOST_STEPS} steps. Check that log_likelihood is "
    "smooth, and is finite at the prior's mean. A very vague prior may need float64.",
)


class _Search(NamedTuple):
    shift: Array  # x − μ
    pull: Array
    ceiling: Array  # on the curvature that a step may use
    calm_steps: Array  # how many in a row the quadratic model has held for
    steps: Array


class _Model(NamedTuple):
    mean: Array
    cov: AbstractMatrix
    H: AbstractMatrix
    terms: Likelihood
    request: Request

    def image(self, x: Array) -> Array:
        return self.H.matmul_columns(x[:, None])[:, 0]

    def slope(self, eta: Array) -> Array:
        return jax.grad(lambda eta: jnp.sum(self.terms(eta)))(eta)

    def curvature(self, eta: Array) -> Array:
        return -jax.jvp(self.slope, (eta,), (jnp.ones_like(eta),))[1]

    def posterior(self, root: Array) -> Posterior:
        """Given unit noise on `root` times each entry of η."""
        noise = ScaledIdentity(jnp.ones((), root.dtype), len(root))
        return find_posterior(self.cov, scaled_rows(self.H, root), noise, self.request)

    def newton(self, root: Array, shift: Array, weight: Array | float = 1.0) -> Array:
        """The shift after one step, with `root`² for the curvature. The mode is a fixed point."""
        surprise = (
            root * self.image(shift) + weight * self.slope(self.image(self.mean + shift)) / root
        )
        return self.posterior(root).shift(surprise[:, None])[:, 0]


def _floored(curvature: Array) -> Array:
    return at_least(jnp.finfo(curvature.dtype).tiny ** 0.75, curvature)


@lasting_jvp
def _root(curvature: Array) -> Array:
    """√w. A term with no curvature may still have a slope, so w is kept just above zero."""
    return jnp.sqrt(_floored(curvature))


@_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """At w = 0, second derivatives through a root are made of rounding, if w moves at all.

    So there, the slope's own derivative is scaled until it overflows, unless it is exactly zero.
    """
    (w,), root = primals, _root(*primals)
    fixed = lax.stop_gradient(_floored(w))
    change = (w - lax.stop_gradient(w)) / fixed * jnp.where(w > 0, 1, jnp.finfo(w.dtype).max)
    return root, tangents[0] * (lax.rsqrt(fixed) / 2 * lax.rsqrt(1 + change))


def _gain(model: _Model, eta: Array, move: Array) -> Array:
    """How much the log-likelihood rises along a move.

    A large term rounds away the change in a small one, or in itself. So wherever a term hardly
    bends, its change is found from its slopes, by Simpson's rule.
    """
    first, middle, last = (model.slope(eta + t * move) for t in (0, 0.5, 1))
    change = model.terms(eta + move) - model.terms(eta)
    bend = jnp.abs(move) * (jnp.abs(first - middle) + jnp.abs(middle - last))
    simpson = move * (first + 4 * middle + last) / 6
    return jnp.sum(jnp.where((bend < 0.1) & jnp.isfinite(change), simpson, change))


def _length(model: _Model, eta: Array, move: Array, pull: Array, pulled: Array) -> Array:
    """The multiple of a step: doubled while the objective rises, or halved until it does."""
    # The pull is a difference of terms as large as the slope, and is known only to their rounding.
    u = epsilon(eta)
    doubt = u**0.5 * (jnp.abs(pull) + jnp.abs(pulled)) + 4 * u * jnp.abs(model.slope(eta))
    doubt = jnp.sum(doubt * jnp.abs(move))

    def rise(t: Array | float) -> Array:
        return jnp.sum((model.slope(eta + t * move) - pull - t * pulled) * move)

    def is_too_long(t: Array) -> Array:
        gain = _gain(model, eta, t * move) - t * jnp.sum((pull + t / 2 * pulled) * move)
        is_enough = gain >= jnp.minimum(t, 1) * start / 10 - t * doubt
        return ~is_enough & (t > jnp.finfo(t.dtype).tiny)

    start = rise(0.0)
    t = lax.while_loop(
        lambda t: (rise(2 * t) > 2 * t * doubt) & (t < 2**10), lambda t: 2 * t, jnp.ones_like(start)
    )
    return lax.while_loop(is_too_long, lambda t: t / 2, t)


def _is_quadratic(model: _Model, eta: Array, move: Array, resolution: Array) -> Array:
    """Whether every term keeps its curvature along a step, which then ends at the mode.

    Each term is judged alone, and by ratios with no units, so that none can hide another.
    """
    u, (curvature, drift) = epsilon(eta), jax.jvp(model.curvature, (eta,), (move,))
    # Unlike the derivative, the difference sees a kink. Unlike the difference, the derivative does
    # not jump with the rounding of a saturated term.
    cubic = jnp.abs(model.curvature(eta + move) - curvature) * move * move
    holds = (cubic <= u**0.5) & (jnp.abs(drift) <= u**0.25 * jnp.abs(curvature))
    ends = jnp.abs(model.slope(eta + move) - model.slope(eta) + curvature * move)
    holds &= ends * jnp.abs(move) <= u**0.5 + u**0.25 * jnp.abs(curvature) * move * move
    return jnp.all(holds | (jnp.abs(move) <= resolution))


def _step(model: _Model, state: _Search) -> _Search:
    """One of Newton's steps, with a search along its line."""
    eta, u = model.image(model.mean + state.shift), epsilon(state.shift)
    slope, curvature = model.slope(eta), _floored(model.curvature(eta))
    # Far from the mode, the curvature can swamp the prior, and leave a sparse precision singular.
    # The likelihood is then given less weight, which hardly turns the step.
    largest = jnp.max(curvature)
    weight = jnp.minimum(1, state.ceiling / largest)
    root = jnp.sqrt(_floored(weight * curvature))
    step = model.newton(root, state.shift, weight) - state.shift
    failed = ~jnp.all(jnp.isfinite(step))
    step = jnp.where(failed, 0, step)
    move = model.image(step)
    pull_at_end = jnp.where(failed, state.pull, weight * slope - root * root * move)
    # The prior's pull can only grow along a step. If it seems to fall, the old one is rounding.
    pull = jnp.where(jnp.sum((pull_at_end - state.pull) * move) < 0, pull_at_end, state.pull)
    pulled = pull_at_end - pull
    resolution = 4 * u * (jnp.abs(eta) + jnp.abs(model.image(state.shift)))
    is_calm = _is_quadratic(model, eta, move, resolution) & (weight == 1) & ~failed
    t = jnp.where(is_calm, 1, _length(model, eta, jnp.where(is_calm, 0, move), pull, pulled))
    is_hopeless = ~jnp.all(jnp.isfinite(slope + curvature)) | (failed & (state.ceiling == 0))
    return _Search(
        state.shift + t * step,
        pull + t * pulled,
        jnp.where(failed, jnp.minimum(state.ceiling, largest) * u**0.5, 2 * state.ceiling),
        jnp.where(is_calm, state.calm_steps + 1, 0),
        jnp.where(is_hopeless, MOST_STEPS, state.steps + 1),
    )


def _mode(model: _Model) -> tuple[Array, Array]:
    """x − μ at the mode, differentiated by the optimality condition, and whether it was found."""

    def search() -> _Search:
        # Under `shard_map`, the state must differ between devices wherever any of the model does.
        start = model.newton(jnp.ones(model.H.matrix_shape[0], model.mean.dtype), 0 * model.mean)
        zero = jnp.zeros_like(start, shape=())
        pull = jnp.zeros_like(model.image(start))
        state = _Search(jnp.zeros_like(start), pull, zero + jnp.inf, *[zero.astype(int)] * 2)
        return lax.while_loop(
            lambda state: (state.calm_steps < CALM_STEPS) & (state.steps < MOST_STEPS),
            partial(_step, model),
            state,
        )

    closed, constants = jax.closure_convert(search)
    found = closed(*lax.stop_gradient(constants))
    root = lax.stop_gradient(_root(model.curvature(model.image(model.mean + found.shift))))

    # The mode is a fixed point of Newton's step with any curvature. With its own, the step does not
    # depend on where it starts, so the residual's Jacobian is −I, and needs no solve.
    def negate(_: Any, b: Array) -> Array:
        return -b

    shift = lax.custom_root(
        lambda shift: model.newton(root, shift) - shift,
        lax.stop_gradient(found.shift),
        solve=lambda _, shift: shift,
        tangent_solve=lambda linear, b: lax.custom_linear_solve(linear, b, negate, negate),
    )
    return shift, found.calm_steps == CALM_STEPS


def _is_coupled(model: _Model, eta: Array, curvature: Array) -> Array:
    """Whether moving some entries of η changes the slope in the others.

    Any two entries differ in some bit of their indices, so one probe for each bit finds every pair.
    The others' slopes then stay exactly as they are, however much each term rounds.
    """
    places, root = (
        jnp.arange(len(eta)),
        jnp.sqrt(jnp.maximum(jnp.abs(curvature), epsilon(eta) ** 4)),
    )
    probe = (2 + jnp.cos(places.astype(eta.dtype))) / root

    def leaks(bit: Array) -> Array:
        is_moved = (places >> bit) % 2 == 1
        leak = jax.jvp(model.slope, (eta,), (jnp.where(is_moved, probe, 0),))[1]
        return jnp.any(~is_moved & (jnp.abs(leak) > epsilon(eta) ** 0.5 * root))

    return jnp.any(lax.map(leaks, jnp.arange((len(eta) - 1).bit_length())))


def _approximate(model: _Model) -> tuple[Array, Any, Array, Array]:
    shift, converged = _mode(model)
    eta = model.image(model.mean + shift)
    curvature = model.curvature(eta)
    found = model.posterior(_root(curvature))
    if may_be_singular(model.cov):
        squares = jnp.sum(model.slope(eta) * model.image(shift))
    else:
        balanced = model.request.prior.balanced_form()
        squares = invquad_rule(balanced.matrix, balanced.divided(shift))
    # With no surprise, a Gaussian observation's evidence is what it takes from the prior's volume.
    assert found.log_evidence
    volume = found.log_evidence(jnp.zeros_like(eta)) + normalising_constant(eta)
    evidence = jnp.sum(model.terms(eta)) - squares / 2 + volume

    eta, curvature = lax.stop_gradient((eta, curvature))
    # A saturated term can round to a negative curvature. That counts only if it would change the
    # posterior's precision, which shows in how far it moves the mean.
    probe, root = 2 + jnp.cos(jnp.arange(len(eta), dtype=eta.dtype)), _root(curvature)
    negative = jnp.sqrt(jnp.maximum(-curvature, 0))
    moved = negative * model.image(found.shift((probe * negative / root)[:, None])[:, 0])
    coupled, convex = (
        _is_coupled(model, eta, curvature),
        jnp.any(jnp.abs(moved) > epsilon(eta) ** 0.25),
    )
    faults = jnp.stack([coupled, convex, ~(converged & jnp.isfinite(evidence))])
    valid = ~jnp.any(faults)
    mean = nan_unless(valid, model.mean + shift)
    return mean, spoiled_unless(valid, found.cov), nan_unless(valid, evidence), faults


def laplace(
    mean: Array, cov: Any, H: Any, log_likelihood: Likelihood, dense: bool
) -> tuple[Array, Any, Array]:
    direct, n = H is None, mean.shape[-1]
    H = ScaledIdentity(jnp.ones((), mean.dtype), n) if direct else as_linear_map(H, "H", n)
    mean, cov, H = in_common_dtype(mean, as_matrix(cov), as_matrix(H))
    argument = jax.ShapeDtypeStruct(H.matrix_shape[:1], mean.dtype)
    result = jax.eval_shape(lambda eta: log_likelihood(eta), argument)
    if getattr(result, "shape", None) != argument.shape:
        raise TangentError(
            f"log_likelihood must give one term for each entry of H x, of shape {argument.shape}, "
            f"but gave {getattr(result, 'shape', result)}. Do not sum the terms."
        )
    mean, cov, H, _ = in_common_dtype(mean, cov, H, jnp.zeros((), result.dtype))

    if H.matrix_shape[0] == 0:
        return unchanged(mean, cov, [H])

    # This is a new function at each call, and so is traced afresh: the data may have changed.
    def one(mean: Array, cov: Any, H: Any) -> tuple[Array, Any, Array, Array]:
        def terms(eta: Array) -> Array:
            return log_likelihood(eta).astype(eta.dtype)

        return _approximate(
            _Model(mean, cov, H, terms, Request.of(cov, direct=direct, dense=dense))
        )

    *found, faults = operation(vectorize(one, 1, MATRIX, MATRIX))(mean, cov, H)
    if not is_traced(faults) and faults.any():
        raise TangentError(_FAULTS[int(jnp.argmax(faults.reshape(-1, 3).any(axis=0)))])
    return found[0], found[1], found[2]
