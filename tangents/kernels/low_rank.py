"""KL divergence between two low-rank-plus-diagonal Gaussians, with its gradients in closed form.

Write P = U Uᵀ + diag(p) and Q = V Vᵀ + diag(q), and C = I + Vᵀ V / q for a capacitance. Then
Q⁻¹ V = V C⁻¹ / q, and Q⁻¹ x = (x − V z) / q, where z = C⁻¹ Vᵀ x / q. The time goes on passes
over n × k arrays, which the gradients here share with the value.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, nan_unless
from tangents.kernels.scalar import variance_divergence
from tangents.kernels.triangular import cholesky, solve_cholesky


class Divergence(NamedTuple):
    value: Array
    solved: Array  # a = Q⁻¹ (μp − μq)
    coefficients: Array  # Vᵀ a
    p_factor: Array
    p_diag: Array
    # Without the means' terms, so that Gaussians that share their covariances can share these.
    q_factor: Array
    q_diag: Array


def _capacitance(factor: Array, weighted: Array) -> tuple[Array, Array, Array]:
    """The Cholesky factor of C, its inverse C⁻¹, and half its log-determinant."""
    identity = jnp.eye(factor.shape[1], dtype=factor.dtype)
    root = cholesky(identity + matmul(weighted.T, factor))
    return root, solve_cholesky(root, identity), jnp.sum(jnp.log(diagonal(root)))


def divergence(offset: Array, u: Array, p: Array, v: Array, q: Array) -> Divergence:
    u_over_p, v_over_q = u / p[:, None], v / q[:, None]
    _, p_inverse, p_half_logdet = _capacitance(u, u_over_p)
    q_root, q_inverse, q_half_logdet = _capacitance(v, v_over_q)

    def regress(x: Array) -> tuple[Array, Array, Array]:
        """Q⁻¹ x, z, and the trace of xᵀ Q⁻¹ x as a sum of squares, which cannot cancel."""
        z = solve_cholesky(q_root, matmul(v_over_q.T, x))
        residual = x - matmul(v, z)
        solved = residual / q[:, None]
        return solved, z, jnp.sum(residual * solved) + jnp.sum(z * z)

    solved_u, z_u, factor_term = regress(u)
    solved_offset, z_offset, mean_term = regress(offset[:, None])
    own_u, own_v = matmul(u_over_p, p_inverse), matmul(v_over_q, q_inverse)  # P⁻¹ U and Q⁻¹ V
    # The diagonal of Q⁻¹ is (1 − leverage) / q.
    p_leverage, q_leverage = jnp.sum(own_u * u, axis=1), jnp.sum(own_v * v, axis=1)
    diagonal_terms, difference = variance_divergence(p, q)
    ratio = p / q
    value = (
        jnp.sum(diagonal_terms - ratio * q_leverage / 2)
        + (factor_term + mean_term) / 2
        + (q_half_logdet - p_half_logdet)
    )

    # Q⁻¹ diag(p) Q⁻¹ V = ratio · Q⁻¹ V − coupled.
    coupled = matmul(own_v, matmul(v.T, ratio[:, None] * own_v))
    sandwich = (ratio * (1 - 2 * q_leverage) + jnp.sum(coupled * v, axis=1)) / q  # its diagonal
    valid = nan_unless(jnp.all(jnp.isfinite(jnp.log(p) + jnp.log(q))), jnp.ones((), p.dtype))
    valid = nan_unless(jnp.isfinite(p_half_logdet + q_half_logdet), valid)
    results = Divergence(
        value,
        solved_offset[:, 0],
        z_offset[:, 0],
        solved_u - own_u,
        (difference / p + p_leverage / p - q_leverage / q) / 2,
        coupled - difference[:, None] * own_v - matmul(solved_u, z_u.T),
        ((1 - q_leverage) / q - sandwich - jnp.sum(solved_u * solved_u, axis=1)) / 2,
    )
    return Divergence(*(x * valid for x in results))
