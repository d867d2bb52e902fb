"""E f(η) for η ~ N(mean, variance), entry by entry, by quadrature.

The first rule is Gauss–Hermite's, which is best if f is smooth on the scale of the deviation. More
of its points bring them closer only slowly, so the finer rules have even spacing.

The nodes are mean + σ z, for the deviation σ. So the derivative in the variance is a difference of
slopes over σ, which is made of rounding as σ vanishes. By Price's theorem it is also ½ E f″, which
has no such fault, but is the sum's own derivative only if the quadrature is exact. So E f″ is used
wherever the two agree to within the rounding of the first.
"""

from collections.abc import Callable
from functools import reduce
from math import pi
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy.special import roots_hermitenorm

from tangents.kernels.arrays import epsilon
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import lasting_jvp, with_derivatives_of
from tangents.kernels.xla.traced_sums import sum_over

Terms = Callable[[Array], Array]

POINTS = 20
REACH = 8  # in deviations


def slope_of(f: Terms) -> Terms:
    return jax.grad(lambda eta: jnp.sum(f(eta)))


def bend_of(f: Terms) -> Terms:
    return lambda eta: jax.jvp(slope_of(f), (eta,), (jnp.ones_like(eta),))[1]


class Quadrature(eqx.Module):
    """Gauss–Hermite's rule, or one of `blocks` times as many even steps out to ± `reach`.

    `blocks` is 0 for the first, or `None` if the rule is never to be refined.
    """

    points: int = eqx.field(static=True)
    blocks: Array | None = None
    reach: Array | None = None

    @classmethod
    def first(cls, like: Array) -> "Quadrature":
        return cls(
            POINTS, jnp.zeros_like(like, jnp.int32, shape=()), jnp.full_like(like, REACH, shape=())
        )

    def finer(self) -> "Quadrature":
        if self.blocks is None:
            return Quadrature(2 * self.points)
        return Quadrature(self.points, jnp.maximum(4 * self.blocks, 2), self.reach)

    def spacing(self) -> Array:
        assert self.blocks is not None and self.reach is not None
        return 2 * self.reach / (self.points * jnp.maximum(self.blocks, 1).astype(self.reach.dtype))


def density(z: Array) -> Array:
    return jnp.exp(-z * z / 2) / (2 * pi) ** 0.5


def hermite_rule(side: int, k: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The points `(k, count)` of Gauss–Hermite's product rule, and their weights."""
    nodes, weights = roots_hermitenorm(side)
    weights = reduce(np.multiply.outer, [weights / weights.sum()] * k).ravel()
    points = np.reshape(np.meshgrid(*[nodes] * k, indexing="ij"), (k, -1))
    counts = weights > np.finfo(dtype).tiny  # the others could only give 0 times ∞
    return points[:, counts].astype(dtype), weights[counts].astype(dtype)


def average(
    rule: Quadrature, f: Callable[[Array, Array], Any], mean: Array, deviation: Array
) -> Any:
    """Each result of `f(η, z)`, averaged over the nodes."""
    (nodes,), weights = hermite_rule(rule.points, 1, mean.dtype)

    def weighted(nodes: Any, weights: Any) -> Any:
        found = jax.vmap(lambda z: f(mean + deviation * z, z))(nodes)
        return jax.tree.map(lambda x: jnp.sum(weights[:, None] * x, axis=0), found)

    if rule.blocks is None:
        return weighted(nodes, weights)
    blocks, spacing = rule.blocks, lax.stop_gradient(rule.spacing())
    count = jnp.maximum(blocks, 1)

    def block(i: Array) -> Any:
        # Under `vmap`, a member with fewer blocks than the others repeats its last, at no weight.
        places = jnp.minimum(i, count - 1) + count * (
            jnp.arange(rule.points, dtype=i.dtype) - rule.points // 2
        )
        z = (places.astype(mean.dtype) + 0.5) * spacing
        own = jnp.where(blocks == 0, weights, spacing * density(z))
        return weighted(jnp.where(blocks == 0, nodes, z), jnp.where(i < count, own, 0))

    return sum_over(count, block)


def plain_expectation(rule: Quadrature, f: Terms, mean: Array, variance: Array) -> Array:
    """For use where the variance is not differentiated."""
    return average(rule, lambda eta, _: f(eta), mean, jnp.sqrt(variance))


def slope_and_bend(
    rule: Quadrature, f: Terms, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """The derivative in the mean, twice that in the variance, and where the second is E f″."""

    def at_node(eta: Array, z: Array) -> tuple[Array, ...]:
        slope, bend = jax.jvp(slope_of(f), (eta,), (jnp.ones_like(eta),))
        size = jnp.abs(z) * (jnp.abs(slope) + jnp.abs(bend * eta))
        return slope, bend, z * slope, size, jnp.abs(bend - central)

    deviation, central, u = jnp.sqrt(variance), bend_of(f)(mean), epsilon(mean)
    slope, bend, difference, size, wobble = average(rule, at_node, mean, deviation)
    # A slope may hide parts that cancel, and so have more rounding than its size shows. Where f″ is
    # nearly constant, the quadrature is exact, and only a kink could make the two differ much.
    hidden = jnp.where(wobble < jnp.abs(bend) / 16, 16 * u**0.5 * jnp.abs(bend * deviation), 0)
    agrees = (jnp.abs(difference - bend * deviation) <= 8 * u * size + hidden) & (rule.points > 1)
    agrees |= variance == 0
    return slope, jnp.where(agrees, bend, difference / jnp.where(agrees, 1, deviation)), agrees


@lasting_jvp
def _second_order(rule: Quadrature, change: Array, f: Terms, mean: Array, variance: Array) -> Array:
    """`change`² E f⁗ / 8, for a change whose value is zero. Only a second derivative finds f⁗."""
    return 0 * change


@_second_order.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def slope(rule: Quadrature, change: Array, f: Terms, mean: Array, variance: Array) -> Array:
        fixed = lax.stop_gradient(variance)
        return change * plain_expectation(rule, bend_of(bend_of(f)), mean, fixed) / 4

    rate = with_derivatives_of(slope, 0 * primals[1], *primals)
    return _second_order(*primals), rate * tangents[1]


def _moving(rule: Quadrature, f: Terms, mean: Array, variance: Array) -> Array:
    """The expectation, in a form whose derivatives hold as the variance vanishes."""
    fixed = lax.stop_gradient(variance)
    by_price = slope_and_bend(rule, f, lax.stop_gradient(mean), fixed)[2]
    change = jnp.where(by_price, variance - fixed, 0)
    deviation = jnp.where(by_price, jnp.sqrt(fixed), jnp.sqrt(jnp.where(by_price, 1, variance)))
    terms, bend = average(rule, lambda eta, _: (f(eta), bend_of(f)(eta)), mean, deviation)
    return terms + change * bend / 2 + _second_order(rule, change, f, mean, fixed)


def expectation(rule: Quadrature, f: Terms, mean: Array, variance: Array) -> Array:
    """It has derivatives in the mean, the variance, and whatever `f` closes over."""
    f = as_pytree(f, mean + variance)
    value = plain_expectation(rule, f, mean, lax.stop_gradient(variance))
    return with_derivatives_of(_moving, value, rule, f, mean + 0 * variance, variance)


def moving_slope_and_bend(
    rule: Quadrature, f: Terms, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """The first two results of `slope_and_bend`, with derivatives."""

    def reference(rule: Quadrature, f: Terms, mean: Array, variance: Array) -> tuple[Array, Array]:
        by_price = slope_and_bend(rule, f, *lax.stop_gradient((mean, variance)))[2]
        deviation = jnp.sqrt(jnp.where(by_price, 1, variance))
        nodes = jnp.where(by_price, 0, deviation)
        difference = average(rule, lambda eta, z: z * slope_of(f)(eta), mean, nodes)
        slope, bend = (expectation(rule, g(f), mean, variance) for g in (slope_of, bend_of))
        return slope, jnp.where(by_price, bend, difference / deviation)

    f = as_pytree(f, mean + variance)
    value = slope_and_bend(rule, f, mean, lax.stop_gradient(variance))[:2]
    return with_derivatives_of(reference, value, rule, f, mean + 0 * variance, variance)
