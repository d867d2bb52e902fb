"""The Rényi divergence between Gaussians.

With t = 1 − α, M = α Q + t P, δ for the difference of the means and L(t) = log det M − log det Q,

    D = ½ α δᵀ M⁻¹ δ + ½ (L(t) / t − L(1))

The same L serves for the precisions, with Q⁻¹ as P and P⁻¹ as Q. Their mixture is P⁻¹ M Q⁻¹.

Near α = 1, the quotient L(t) / t is made of rounding. It is also the mean of L′ from 0 to t, which
Gauss's quadrature gives well unless L′ changes fast. L(t) is then large, and the quotient serves.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.distributions.divergences.kl import check_pair, kl_divergence
from tangents.distributions.divergences.mixtures import (
    as_dense_pair,
    dense_mixture,
    structured_mixture,
)
from tangents.distributions.improper import densely_on_subspace, require_proper
from tangents.distributions.normal import MvNormal
from tangents.kernels.arrays import at_least, epsilon, in_any_member, nan_unless
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.blocks.matrix import same_blocks
from tangents.matrices.covariance.density import unless_infinite
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.refusals import with_density
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.inverse import inverted, unwrap_inverse
from tangents.matrices.reading.inputs import ArrayInput, as_array, in_common_precision
from tangents.matrices.reading.operands import as_matrix, operation

# Further than this from α = 1, the quotient loses under a digit.
NEAR = 1 / 8
NODES = 8


def _mean_slope(mixed: Callable[[Array], Factor], t: Array, n: int) -> tuple[Array, Array]:
    """The mean of L′ from 0 to t, and whether the quadrature has found it."""
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    last = weights * np.polynomial.legendre.Legendre.basis(NODES - 1)(nodes)
    nodes, weights, last = (x.astype(t.dtype) for x in ((nodes + 1) / 2, weights / 2, last))

    def slope(s: Array) -> Array:
        return jax.jvp(lambda s: mixed(s).logdet_in_parts().in_units, (s,), (jnp.ones_like(s),))[1]

    slopes = lax.map(jax.checkpoint(slope), t * nodes)
    # t L′ changes by about Σ (t λ)², over the eigenvalues λ of Q⁻¹ (P − Q). Many small ones can add
    # up, and then the last Legendre coefficient shows that none of them is large.
    is_steady = jnp.abs(t * (slopes[0] - slopes[-1])) < NEAR**2
    is_resolved = jnp.abs(t * jnp.sum(last * slopes)) < 16 * n * epsilon(t)
    return jnp.sum(weights * slopes), is_steady | is_resolved


def _quotient(mixed: Callable[[Array], Factor], t: Array, log_ratio: Array, n: int) -> Array:
    """L(t) / t, for a t that may be near zero."""
    is_near = jnp.abs(t) < NEAR
    slope, serves = lax.cond(
        in_any_member(is_near),
        lambda: _mean_slope(mixed, jnp.where(is_near, t, 0), n),
        lambda: (jnp.zeros_like(log_ratio), jnp.zeros_like(log_ratio, bool)),
    )
    return jnp.where(serves & is_near, slope, log_ratio / jnp.where(serves & is_near, 1, t))


def _with_parts(P: Any, Q: Any, offset: Array, alpha: Array, known: tuple[bool, bool]) -> Array:
    """It is NaN if M is not definite."""
    (is_positive, is_far), t, x = known, 1 - alpha, offset[:, None]
    P, Q = (unwrap_inverse(equivalent(as_matrix(A))) for A in (P, Q))
    if pair := same_blocks(P, Q):
        of_block = partial(_with_parts, alpha=alpha, known=known)
        return pair[0].sum_over_blocks(of_block, pair[1].blocks, pair[0].split_by_block(offset))

    mix: Any = partial(structured_mixture, is_positive=is_positive)
    first, second, left, right = P, Q, x, x
    if (M := mix(P, Q, t)) is None:
        first, second = unwrap_inverse(inverted(Q)), unwrap_inverse(inverted(P))
        if (M := mix(first, second, t)) is not None:
            left, right = (factorise(A).solve(x) for A in (P, Q))
        else:
            (first, second), mix = (
                as_dense_pair(factorise(P).matrix, factorise(Q).matrix),
                dense_mixture,
            )
            M = mix(first, second, t)

    at_zero = factorise(second).logdet_in_parts()
    rise = M.logdet_in_parts().minus(at_zero)
    quotient = rise / t if is_far else _quotient(partial(mix, first, second), t, rise, len(x))
    value = alpha * jnp.sum(left * M.solve(right)) + (
        quotient - factorise(first).logdet_in_parts().minus(at_zero)
    )
    return nan_unless(jnp.isfinite(rise), value / 2)


def _one_pair(known: tuple[bool, bool], p: MvNormal, q: MvNormal, alpha: Array) -> Array:
    P, Q, offset, is_apart = p.cov, q.cov, p.mean - q.mean, jnp.array(False)
    if holds_improper(P, Restricted) and holds_improper(Q, Restricted):
        P, Q, is_apart = densely_on_subspace(P, Q, p.mean, q.mean)
    valid = (factorise(P).status + factorise(Q).status).ok & (alpha > 0)
    valid &= jnp.isfinite(alpha) & ~jnp.any(jnp.isnan(offset))
    value = _with_parts(P, Q, offset, alpha, known)
    diverges = is_apart | (jnp.isnan(value) & (alpha > 1))
    return nan_unless(
        valid, -unless_infinite(diverges, -at_least(0.0, jnp.where(diverges, 0, value)))
    )


@operation
def _renyi_divergence(p: MvNormal, q: MvNormal, alpha: Array, known: tuple[bool, bool]) -> Array:
    p, q = in_common_precision(p, q)
    batch_shape([p, q, alpha[..., None, None]])
    return vectorize(partial(_one_pair, known), MATRIX, MATRIX, 0)(p, q, alpha.astype(p.mean.dtype))


def renyi_divergence(p: MvNormal, q: MvNormal, alpha: ArrayInput) -> Array:
    """log ∫ p^α q^(1 − α) / (α − 1), for any two covariance types.

    It is KL(p ‖ q) at α = 1, and is smooth through it. It is ∞ where the integral diverges, which
    needs α > 1 and a p that is wider than q. It keeps the structure wherever the covariances, or
    the precisions, have a structured sum. Other pairs are formed densely.

    Args:
        p: A Gaussian, or a batch of them.
        q: The same, of the same size.
        alpha: The order, above 0. Its axes broadcast with the batch. It has derivatives too.

    Raises:
        TangentError: If `alpha` is not positive and finite. Traced, the result is NaN.

    Examples:
        >>> import tangents as tg
        >>> round(float(tg.renyi_divergence(tg.MvNormal(0, [[1]]), tg.MvNormal(1, [[2]]), 2)), 4)
        0.4772
    """
    check_pair(p, q)
    order = None if is_traced(alpha) else np.asarray(alpha)
    alpha, known = as_array(alpha, "alpha"), (False, False)
    if jnp.iscomplexobj(alpha) or not (order is None or np.all((order > 0) & np.isfinite(order))):
        raise TangentError(
            f"alpha must be real, finite and above 0, but is {order}. For the divergence in the "
            "other direction, swap p and q."
        )
    if order is not None:
        if not order.ndim and order == 1:
            return kl_divergence(p, q)
        known = bool(np.all(order < 1)), bool(np.all(np.abs(order - 1) >= NEAR))
    for cov in (p.cov, q.cov):
        require_proper(cov, "Rényi divergence")
    found = _renyi_divergence(p, q, alpha, known)
    return with_density(found, "Rényi divergence", p.cov, q.cov, points=(p.mean, q.mean))
