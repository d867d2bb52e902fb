"""E f(η) for groups η ~ N(mean, cov) of a few entries each, by a product rule or by draws.

The nodes are mean + L z, for a Cholesky factor L, and derivatives go through them. That fails for
an entry whose deviation is too small to move the slope of f by much. Such a *narrow*
entry's derivatives come from Price's theorem instead: that in the covariance is ½ E ∇²f. So do
those in L's columns, from the first whose entry nearly follows from the ones before.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, epsilon, matmul, nan_unless
from tangents.kernels.linalg.triangular import cholesky
from tangents.kernels.quadrature import Terms, density, hermite_rule, slope_of
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.lasting import lasting_jvp, nan_derivative_unless, with_derivatives_of
from tangents.kernels.xla.traced_sums import sum_over

TOLERANCE = 1e-3  # of a term's root mean square
LEAST_OWN_SHARE = 1e-3  # of an entry's variance, given the entries before it
FIRST_SIDE, MOST_NODES, NODES_PER_BLOCK = 12, 2**20, 48


class Nodes(NamedTuple):
    """Standard points, `(count, m or 1, k)`, and their weights."""

    points: Array
    weights: Array

    @classmethod
    def hermite(cls, side: int, k: int, dtype: Any) -> "Nodes":
        points, weights = hermite_rule(side, k, dtype)
        return cls(jnp.asarray(points.T[:, None]), jnp.asarray(weights))

    def average(self, f: Callable[[Array], Any], like: Array) -> Any:
        found = jax.vmap(f)(self.points)
        return jax.tree.map(lambda x: jnp.sum(jax.vmap(jnp.multiply)(self.weights, x), 0), found)


class Lattice(NamedTuple):
    """Even steps, `side` along each axis. It is turned, so no jump in f runs along its rows."""

    side: Array

    def finer(self) -> "Lattice":
        return Lattice(self.side * 3 // 2)

    def average(self, f: Callable[[Array], Any], like: Array) -> Any:
        k, dtype, side = like.shape[-1], like.dtype, self.side
        turn = np.linalg.qr(np.cos(np.arange(1, k * k + 1) ** 2).reshape(k, k))[0].astype(dtype)
        steps = side.astype(dtype)
        spacing = 2 * jnp.minimum(5 + steps / 16, 9) / steps

        def block(i: Array) -> Any:
            places = i * NODES_PER_BLOCK + jnp.arange(NODES_PER_BLOCK, dtype=i.dtype)
            digits = jnp.stack([places // side**axis % side for axis in range(k)], axis=1)
            z = matmul((digits.astype(dtype) - steps / 2 + 0.382) * spacing, jnp.asarray(turn))
            weights = jnp.where(places < side**k, jnp.prod(spacing * density(z), axis=1), 0)
            # The corners count for nothing, and f may overflow there.
            is_inside = jnp.sum(z * z, axis=1, keepdims=True) < 81
            return Nodes(jnp.where(is_inside, z, 0)[:, None], weights).average(f, like)

        return sum_over(-(-(side**k) // NODES_PER_BLOCK), block)


Rule = Nodes | Lattice


def _roots(cov: Array) -> Array:
    """Of covariances that may be singular. A zero variance gets no spread, and no derivative."""
    own, identity = diagonal(cov), jnp.eye(cov.shape[-1], dtype=cov.dtype)[None]
    deviations = jnp.sqrt(jnp.where(own > 0, own, 1))[..., None]
    nudge = 16 * cov.shape[-1] * epsilon(cov)
    correlations = jnp.where(identity == 1, 1, cov / deviations / deviations.mT * (1 - nudge))
    return jnp.where(own[..., None] > 0, deviations, 0) * cholesky(correlations)


def _over(rule: Rule, f: Callable[[Array, Array], Any], mean: Array, roots: Array) -> Any:
    return rule.average(lambda z: f(mean + jnp.sum(roots * z[:, None], axis=2), z), mean)


def _axes(like: Array) -> Array:
    """`(k, m, k)`: for each entry, a step of 1 in it for every group."""
    return jnp.eye(like.shape[1], dtype=like.dtype)[:, None] * jnp.ones_like(like)[None]


def _diffused(f: Terms, change: Array) -> Terms:
    """½ tr(change ∇²f), for each group."""

    def at(eta: Array) -> Array:
        rows = jax.vmap(lambda axis: jax.jvp(slope_of(f), (eta,), (axis,))[1], out_axes=1)(
            _axes(eta)
        )
        return jnp.sum(rows * change, axis=(1, 2)) / 2

    return at


@lasting_jvp
def _second_order(change: Array, rule: Rule, f: Terms, mean: Array, roots: Array) -> Array:
    """Price's term in `change`², whose value is zero. Only a second derivative traces it."""
    return 0 * change[:, 0, 0]


@_second_order.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    def slope(change: Array, rule: Rule, f: Terms, mean: Array, roots: Array) -> Array:
        def half_hessians(eta: Array, _: Array) -> Array:
            return jax.grad(lambda x: jnp.sum(_diffused(_diffused(f, change), x)(eta)))(change)

        return _over(rule, half_hessians, mean, roots)

    rate = with_derivatives_of(slope, 0 * primals[0], *primals)
    return _second_order(*primals), jnp.sum(rate * tangents[0], axis=(1, 2))


def _moving(rule: Rule, f: Terms, mean: Array, cov: Array) -> Array:
    """The expectation, in a form whose derivatives hold as a variance vanishes."""
    fixed, centre = lax.stop_gradient((cov, mean))
    reach, slope = 8 * jnp.sqrt(diagonal(fixed)), slope_of(lax.stop_gradient(f))

    ahead, behind = (
        jax.vmap(slope, out_axes=1)(centre[None] + sign * reach[None] * _axes(centre))
        for sign in (1, -1)
    )
    is_narrow = jnp.abs(diagonal(ahead - behind)) <= jnp.max(jnp.abs(ahead), axis=1) / 32
    by_price = is_narrow[:, None] | is_narrow[..., None]
    roots = _roots(jnp.where(by_price, fixed, cov))
    is_wide = jnp.cumsum(diagonal(roots) ** 2 < LEAST_OWN_SHARE * diagonal(fixed), axis=1) == 0
    roots = jnp.where(is_wide[:, None], roots, lax.stop_gradient(roots))
    rest = cov - matmul(roots, roots.mT)
    is_late = ~is_wide[:, None] & ~is_wide[..., None]
    change = jnp.where(by_price | is_late, rest - lax.stop_gradient(rest), 0)
    found = _over(rule, lambda eta, _: f(eta) + _diffused(f, change)(eta), mean, roots)
    return found + _second_order(change, rule, f, mean, roots)


def expectation(rule: Rule, f: Terms, mean: Array, cov: Array) -> Array:
    """It has derivatives in the means, the covariances, and whatever `f` closes over."""
    f = as_pytree(f, mean)
    value = _over(rule, lambda eta, _: f(eta), mean, _roots(lax.stop_gradient(cov)))
    return with_derivatives_of(_moving, value, rule, f, mean, cov)


def judged_expectation(f: Terms, mean: Array, cov: Array) -> tuple[Array, Array]:
    """On the first lattice that agrees with the one before, and whether each term has settled."""
    fixed, centre, roots = lax.stop_gradient((as_pytree(f, mean), mean, _roots(cov)))

    def measures(eta: Array, z: Array) -> tuple[Array, Array, Array]:
        # By Stein's lemma the last has mean zero, unless f has a jump that its slope cannot see.
        terms, slopes = fixed(eta), jnp.sum(slope_of(fixed)(eta)[..., None] * roots, axis=1)
        return terms, terms * terms, terms[:, None] * z - slopes

    def refine(state: Any) -> Any:
        rule, before, _, _ = state
        value, square, stein = _over(rule.finer(), measures, centre, roots)
        limit = TOLERANCE * jnp.sqrt(square)
        is_smooth = jnp.max(jnp.abs(stein), axis=1) <= 10 * limit
        return rule.finer(), value, ~(jnp.abs(value - before) > limit / 2), is_smooth

    def goes_on(state: Any) -> Array:
        return ~jnp.all(state[2]) & (
            state[0].finer().side <= int(MOST_NODES ** (1 / mean.shape[1]))
        )

    first, no = Lattice(jnp.int32(FIRST_SIDE)), jnp.zeros_like(centre[:, 0], bool)
    start = first, _over(first, lambda eta, _: fixed(eta), centre, roots), no, no
    rule, _, is_settled, is_smooth = lax.while_loop(goes_on, refine, start)
    found = expectation(rule, f, mean, cov) + 0 * mean[:, 0]
    return nan_unless(is_settled, nan_derivative_unless(is_smooth, found)), is_settled
