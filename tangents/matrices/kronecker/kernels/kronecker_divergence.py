"""KL between Kronecker products of two dense factors each, with its gradients in closed form.

Write e = tr(Q⁻¹ P) − n for the excess of a pair of factors, W for the whitener of its Q, and X for
the difference of the means as a grid. With Z = W_a X W_bᵀ,

    KL = n_b KL_a + n_a KL_b + ½ e_a e_b + ½‖Z‖²

The gradient of e is that of 2 KL + log det P − log det Q. So everything comes from the four
factorisations that KL_a and KL_b make anyway.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul
from tangents.matrices.dense.kernels import gaussian


class KroneckerKL(NamedTuple):
    value: Array
    excess: Array
    solved: Array  # the gradient in the difference of the means
    a: gaussian.Gradients
    b: gaussian.Gradients


def _gradients(
    own: gaussian.DenseKL, p: Array, factors: tuple[bool, bool], z: Array, other_excess: Array
) -> gaussian.Gradients:
    """For one pair of factors. `z` is Z, turned so that it has a row for each of theirs."""
    alone, n, e = own.gradients, z.shape[1], other_excess
    scale, half = alone.q_scale, e / 2 * matmul(own.q_whitener.T, own.q_whitener)
    if factors[0]:
        in_p = (n + e) * alone.p + diagonal_matrix(e / diagonal(p))
    else:
        in_p = n * alone.p + half * (scale[:, None] * scale[None])
    of_volume = diagonal_matrix(e * diagonal(own.q_whitener) * scale) if factors[1] else half
    in_q = (n + e) * alone.q - of_volume
    return gaussian.Gradients(in_p, in_q, scale, z, matmul(own.q_whitener.T, z))


def divergence(
    offset: Array,
    p_a: Array,
    q_a: Array,
    p_b: Array,
    q_b: Array,
    factors: tuple[tuple[bool, bool], tuple[bool, bool]],
) -> KroneckerKL:
    """Each pair of arrays, with its `factors`, is read as `gaussian.divergence` reads it."""
    n_a, n_b = len(q_a), len(q_b)
    zeros = (jnp.zeros(n, offset.dtype) for n in (n_a, n_b))
    a, b = map(gaussian.divergence, zeros, (p_a, p_b), (q_a, q_b), factors)
    (e_a, a_scale), (e_b, b_scale) = [(x.excess, x.gradients.q_scale) for x in (a, b)]
    # The scales are applied in turn, because their product may be out of range.
    grid = offset.reshape(n_a, n_b) * a_scale[:, None] * b_scale[None]
    z = matmul(matmul(a.q_whitener, grid), b.q_whitener.T)
    in_a, in_b = _gradients(a, p_a, factors[0], z, e_b), _gradients(b, p_b, factors[1], z.T, e_a)
    return KroneckerKL(
        n_b * a.value + n_a * b.value + (e_a * e_b + jnp.sum(z * z)) / 2,
        n_b * e_a + n_a * e_b + e_a * e_b,
        (matmul(in_a.solved, b.q_whitener) * a_scale[:, None] * b_scale[None]).ravel(),
        in_a,
        in_b,
    )
