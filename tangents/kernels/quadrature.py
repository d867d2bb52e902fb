"""E f(η) for η ~ N(mean, variance), entry by entry, by Gauss–Hermite quadrature.

The nodes are mean + σ z, for the deviation σ. So the derivative in the variance is a difference of
slopes over σ, which is made of rounding as σ vanishes. By Price's theorem it is also ½ E f″, which
has no such fault, but is the sum's own derivative only if the quadrature is exact. So E f″ is used
wherever the two agree to within the rounding of the first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy.special import roots_hermitenorm

from tangents.kernels.arrays import epsilon
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import lasting_jvp, with_derivatives_of

Terms = Callable[[Array], Array]


def slope_of(f: Terms) -> Terms:
    return jax.grad(lambda eta: jnp.sum(f(eta)))


def _bend_of(f: Terms) -> Terms:
    return lambda eta: jax.jvp(slope_of(f), (eta,), (jnp.ones_like(eta),))[1]


def _average(points: int, f: Callable[[Array, Array], Any], mean: Array, deviation: Array) -> Any:
    """Each result of `f(η, z)`, averaged over the nodes."""
    nodes, weights = roots_hermitenorm(points)
    weights /= weights.sum()
    counts = weights > np.finfo(mean.dtype).tiny  # the others could only give 0 times ∞
    nodes, weights = (x[counts].astype(mean.dtype) for x in (nodes, weights))
    found = jax.vmap(lambda z: f(mean + deviation * z, z))(nodes)
    return jax.tree.map(lambda x: jnp.sum(weights[:, None] * x, axis=0), found)


def plain_expectation(points: int, f: Terms, mean: Array, variance: Array) -> Array:
    """For use where the variance is not differentiated."""
    return _average(points, lambda eta, _: f(eta), mean, jnp.sqrt(variance))


def slope_and_bend(
    points: int, f: Terms, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """The derivative in the mean, twice that in the variance, and where the second is E f″."""

    def at_node(eta: Array, z: Array) -> tuple[Array, ...]:
        slope, bend = jax.jvp(slope_of(f), (eta,), (jnp.ones_like(eta),))
        size = jnp.abs(z) * (jnp.abs(slope) + jnp.abs(bend * eta))
        return slope, bend, z * slope, size, jnp.abs(bend - central)

    deviation, central, u = jnp.sqrt(variance), _bend_of(f)(mean), epsilon(mean)
    slope, bend, difference, size, wobble = _average(points, at_node, mean, deviation)
    # A slope may hide parts that cancel, and so have more rounding than its size shows. Where f″ is
    # nearly constant, the quadrature is exact, and only a kink could make the two differ much.
    hidden = jnp.where(wobble < jnp.abs(bend) / 16, 16 * u**0.5 * jnp.abs(bend * deviation), 0)
    agrees = (jnp.abs(difference - bend * deviation) <= 8 * u * size + hidden) & (points > 1)
    agrees |= variance == 0
    return slope, jnp.where(agrees, bend, difference / jnp.where(agrees, 1, deviation)), agrees


@partial(lasting_jvp, static=1)
def _second_order(points: int, change: Array, f: Terms, mean: Array, variance: Array) -> Array:
    """`change`² E f⁗ / 8, for a change whose value is zero. Only a second derivative finds f⁗."""
    return 0 * change


@_second_order.defjvp
def _(points: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    def slope(change: Array, f: Terms, mean: Array, variance: Array) -> Array:
        fixed = lax.stop_gradient(variance)
        return change * plain_expectation(points, _bend_of(_bend_of(f)), mean, fixed) / 4

    rate = with_derivatives_of(slope, 0 * primals[0], *primals)
    return _second_order(points, *primals), rate * tangents[0]


def _moving(points: int, f: Terms, mean: Array, variance: Array) -> Array:
    """The expectation, in a form whose derivatives hold as the variance vanishes."""
    fixed = lax.stop_gradient(variance)
    by_price = slope_and_bend(points, f, lax.stop_gradient(mean), fixed)[2]
    change = jnp.where(by_price, variance - fixed, 0)
    deviation = jnp.where(by_price, jnp.sqrt(fixed), jnp.sqrt(jnp.where(by_price, 1, variance)))
    terms, bend = _average(points, lambda eta, _: (f(eta), _bend_of(f)(eta)), mean, deviation)
    return terms + change * bend / 2 + _second_order(points, change, f, mean, fixed)


def expectation(points: int, f: Terms, mean: Array, variance: Array) -> Array:
    """It has derivatives in the mean, the variance, and whatever `f` closes over."""
    f = as_pytree(f, mean + variance)
    value = plain_expectation(points, f, mean, lax.stop_gradient(variance))
    return with_derivatives_of(partial(_moving, points), value, f, mean + 0 * variance, variance)


def moving_slope_and_bend(
    points: int, f: Terms, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """The first two results of `slope_and_bend`, with derivatives."""

    def reference(f: Terms, mean: Array, variance: Array) -> tuple[Array, Array]:
        by_price = slope_and_bend(points, f, *lax.stop_gradient((mean, variance)))[2]
        deviation = jnp.sqrt(jnp.where(by_price, 1, variance))
        nodes = jnp.where(by_price, 0, deviation)
        difference = _average(points, lambda eta, z: z * slope_of(f)(eta), mean, nodes)
        slope, bend = (expectation(points, g(f), mean, variance) for g in (slope_of, _bend_of))
        return slope, jnp.where(by_price, bend, difference / deviation)

    f = as_pytree(f, mean + variance)
    value = slope_and_bend(points, f, mean, lax.stop_gradient(variance))[:2]
    return with_derivatives_of(reference, value, f, mean + 0 * variance, variance)
