"""The coarsest rule of quadrature that serves every term, and the terms that none serves.

Two rules can agree on a value by chance, as they do on a step near the mean. So the derivatives in
the mean and the deviation are compared too. The coarser rule finds them from the slopes of f, and
the finer from its values alone, by Stein's identities E f′ σ = E f z and E f′ z σ = E f (z² − 1).
Those also tell a jump, whose slopes miss it however fine the rule is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import epsilon, stack, while_loop
from tangents.kernels.quadrature import Quadrature, Terms, average, bend_of, density, slope_of

TOLERANCE = 1e-3  # of a term's root mean square
MOST_BLOCKS = 512
# A term that grows fast, such as an exponential, has its mass this many deviations out.
FAR_REACH = 12


class Refined(NamedTuple):
    rule: Quadrature
    has_value: Array  # for each term
    has_derivatives: Array


def size_of_parts(value: Array, eta: Array, slope: Array, bend: Array) -> Array:
    """What a term's rounding is relative to. Its derivatives show parts of it that cancel."""
    return jnp.abs(value) + jnp.abs(eta * slope) + jnp.abs(eta * bend * eta)


def _rounding(f: Terms, mean: Array) -> Array:
    """A saturated term, such as log(1 + e⁻ˣ), also has the rounding of its size elsewhere."""
    size = size_of_parts(f(mean), mean, slope_of(f)(mean), bend_of(f)(mean))
    own, elsewhere = (jnp.where(jnp.isfinite(x), x, 0) for x in (size, jnp.abs(f(0 * mean))))
    return epsilon(mean) * (16 * own + 4 * elsewhere)


def refined(f: Terms, mean: Array, variance: Array) -> Refined:
    """It has no derivative, and so its arguments must have none."""
    deviation, central, rounding = jnp.sqrt(variance), f(mean), _rounding(f, mean)
    central = jnp.where(jnp.isfinite(central), central, 0)

    def by_slopes(eta: Array, z: Array) -> tuple[Array, ...]:
        slope = deviation * slope_of(f)(eta)
        return f(eta) - central, slope, slope * z

    def by_values(eta: Array, z: Array) -> tuple[Array, ...]:
        change = f(eta) - central
        return change, change * z, change * (z * z - 1), jnp.abs(change)

    def compare(state: tuple[Quadrature, Refined, Array]) -> tuple[Quadrature, Refined, Array]:
        rule, finer = state[0], state[0].finer()
        assert rule.blocks is not None and finer.blocks is not None and rule.reach is not None
        coarse, (*fine, spread) = (
            average(rule, by_slopes, mean, deviation),
            average(finer, by_values, mean, deviation),
        )
        in_value, in_mean, in_deviation = (
            jnp.abs(a - b) for a, b in zip(coarse, fine, strict=True)
        )
        in_slopes, is_first = jnp.maximum(in_mean, in_deviation / 2), rule.blocks == 0
        ends = jax.vmap(lambda z: by_values(mean + deviation * z, z)[-1])(
            stack([-rule.reach, rule.reach])
        )
        is_cut = density(rule.reach) * jnp.max(ends, axis=0) > TOLERANCE / 2 * spread + rounding
        # The first rule is used if it passes. Any other gives way to the finer one that judged it.
        allowed = jnp.where(is_first, 2, 20).astype(mean.dtype) * TOLERANCE * spread + rounding
        is_rough = is_cut | (in_value > TOLERANCE / 2 * spread + rounding) | (in_slopes > allowed)
        # The root mean square is at least about this, and a jump's error is at most half a step.
        size = jnp.maximum(spread, jnp.abs(central + fine[0]))
        is_close = in_value / 4 + finer.spacing() * in_slopes / 2 <= 2 * TOLERANCE * size + rounding
        is_known = jnp.isfinite(fine[0]) & ~is_cut
        goes_on = jnp.any(is_rough) & (finer.blocks < MOST_BLOCKS)
        chosen = Quadrature(rule.points, jnp.where(is_first, 0, finer.blocks), rule.reach)
        following = Quadrature(
            rule.points, finer.blocks, jnp.where(jnp.any(is_cut), FAR_REACH, rule.reach)
        )
        return following, Refined(chosen, is_known & (~is_rough | is_close), ~is_rough), goes_on

    like = central + deviation
    first, passes = Quadrature.first(like), jnp.ones_like(like, bool)
    start = first, Refined(first, passes, passes), jnp.ones_like(like, bool, shape=())
    return while_loop(lambda state: state[2], compare, start)[1]
