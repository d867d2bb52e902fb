"""KL between two Kronecker products, from the KLs of their factors."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless, stack
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import with_known_value
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.derivatives import fused_rule
from tangents.matrices.covariance.density import log_density
from tangents.matrices.dense.gaussian import dense_arguments, dense_cotangents, is_dense
from tangents.matrices.dispatch.closed_forms import KLTerms, as_kl
from tangents.matrices.forms import mean_term
from tangents.matrices.kronecker.kernels import kronecker_divergence
from tangents.matrices.kronecker.matrix import Kronecker


def _log_sizes(ps: list[AbstractMatrix], qs: list[AbstractMatrix]) -> Array:
    """For each pair of factors, log₂ of the mean ratio of their variances."""
    sizes = [q.matrix_shape[0] for q in qs]
    ratios = [jnp.log2(p.diagonal()) - jnp.log2(q.diagonal()) for p, q in zip(ps, qs, strict=True)]
    # As the rows of one array, the two pairs share their compiled kernels.
    rows = stack([jnp.pad(x, (0, max(sizes) - len(x)), constant_values=-inf) for x in ratios])
    largest = jnp.max(rows, axis=1)
    sums = jnp.sum(jnp.exp2(rows - largest[:, None]), axis=1)
    return largest + jnp.log2(sums / jnp.array(sizes, sums.dtype))


def _with_scale_moved(P: Kronecker, Q: Kronecker) -> list[AbstractMatrix]:
    """P's factors, as (a / c, c b) if one is too large for Q's and the other too small.

    (a / c) ⊗ (c b) is the same matrix for every c. But if a is larger than Q's first factor, and b
    smaller than its second, the terms of KL are large and cancel. So the excess that they share is
    moved out. A power of two moves exactly. The `rest` of c rounds the factors, so it is moved only
    where the cancellation would lose more than that rounding.
    """
    a, b = _log_sizes(*lax.stop_gradient((P.matrix_parts, Q.matrix_parts)))
    shared = jnp.where(a * b < 0, jnp.sign(a) * jnp.minimum(jnp.abs(a), jnp.abs(b)), 0)
    whole = jnp.round(shared / 2)
    rest = shared - 2 * whole
    rest = jnp.where(rest * rest > jnp.abs(a + b) + jnp.finfo(a.dtype).eps, rest, 0)

    # The whole of c may be beyond the range of the dtype, so it is applied in two steps.
    first = jnp.floor(whole / 2)
    signs = jnp.array([[-1], [1]], a.dtype)
    exponents = (signs * stack([first, whole - first])[None]).astype(jnp.int32)
    fractions = signs * stack([0 * rest, rest / 2])[None]
    roots = power_of_two(exponents, a.dtype) * jnp.exp2(fractions)

    def moved(A: AbstractMatrix, roots: Array) -> AbstractMatrix:
        for root in roots:
            A = A.positive_multiple(root * root, root)
        return A

    return list(map(moved, P.matrix_parts, roots))


def kronecker_kl(
    offset: Array, P: Kronecker, Q: Kronecker, of_factors: Callable[[Any, Any], KLTerms]
) -> KLTerms:
    """n_b KL_a + n_a KL_b + ½ e_a e_b, where e is each factor's `excess`, and the means' term.

    `of_factors(p, q)` is the KL between two factors, with no term for the means.
    """
    moved = _with_scale_moved(P, Q)
    if all(map(is_dense, moved)):
        (*a, a_factors), (*b, b_factors) = map(dense_arguments, moved, Q.matrix_parts)
        value, excess = _dense_rule(offset, *a, *b, (a_factors, b_factors))
    else:
        value, excess = _by_autodiff(offset, moved, Q, of_factors)
    # One bad factor spoils the other's gradient.
    return KLTerms(nan_unless(~jnp.isnan(value), value), excess)


def _dense_pullback(factors: Any, kl: kronecker_divergence.KroneckerKL, cts: KLTerms) -> Any:
    in_a, in_b = map(partial(dense_cotangents, ct=cts.value), factors, (kl.a, kl.b))
    return cts.value * kl.solved, *in_a, *in_b


_dense_rule = fused_rule(kronecker_divergence.divergence, _dense_pullback, as_kl, (5,))


def _by_autodiff(
    offset: Array, moved: list[AbstractMatrix], Q: Kronecker, of_factors: Callable[..., KLTerms]
) -> KLTerms:
    def terms(p: AbstractMatrix, q: AbstractMatrix) -> tuple[Array, Array]:
        value, excess = of_factors(p, q)
        return value, with_known_value(excess, 2 * value + _logdet(p) - _logdet(q))

    (a, e_a), (b, e_b) = list(map(terms, moved, Q.matrix_parts))
    n_a, n_b = (part.matrix_shape[0] for part in Q.matrix_parts)
    value = n_b * a + n_a * b + e_a * e_b / 2 + mean_term(offset, Q.balanced_form())
    return KLTerms(value, lax.stop_gradient(n_b * e_a + n_a * e_b + e_a * e_b))


def _logdet(A: AbstractMatrix) -> Array:
    """log det A, plus a constant. The density at zero finds it in balanced units."""
    return -2 * log_density(jnp.zeros(A.matrix_shape[0], A.dtype), A)
