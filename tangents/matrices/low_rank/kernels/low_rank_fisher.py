"""Solving with the Fisher information of Σ = U Uᵀ + diag(d), in O(n k²) for each step.

Write V = Σ⁻¹ U and K = Uᵀ V. The information takes changes X in U and y in d to

    (Σ⁻¹ X K + V Xᵀ V + Σ⁻¹ diag(y) V,   diag(Σ⁻¹ X Vᵀ) + ½ (Σ⁻¹ ∘ Σ⁻¹) y)

The block for U has a closed inverse. Eliminating it leaves ½ P ∘ P for d, with P = Σ⁻¹ − V K⁻¹ Vᵀ.
That is close to its own diagonal, so conjugate gradients take few steps.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, epsilon, matmul, symmetric_part
from tangents.kernels.conjugate_gradients import solve_iteratively
from tangents.kernels.linalg.spectral import solve_lyapunov
from tangents.kernels.xla import lapack
from tangents.matrices.low_rank.kernels import woodbury


def _pseudo_inverse(K: Array) -> Array:
    """A column of U that is zero, or follows from the others, has no information."""
    sizes = lax.stop_gradient(diagonal(K))
    scales = jnp.where(sizes > 0, lax.rsqrt(sizes), 0)
    values, vectors = lapack.eigh(jnp.nan_to_num(scales[:, None] * K * scales[None]))
    vectors = scales[:, None] * vectors
    inverse = matmul(vectors * jnp.where(values > 32 * epsilon(K), 1 / values, 0)[None], vectors.T)
    identity = jnp.eye(len(K), dtype=K.dtype)
    return lax.custom_linear_solve(
        partial(matmul, K), identity, lambda _, b: matmul(inverse, b), symmetric=True
    )


def without_rotation(U: Array, X: Array) -> Array:
    """X, less its projection on the changes U Ω with a skew Ω, which leave U Uᵀ as it is."""
    size = lax.stop_gradient(jnp.max(jnp.abs(U)))
    U = U / jnp.where(size > 0, size, 1)
    gram, crossed = matmul(U.T, U), matmul(U.T, X)
    values, vectors = lapack.eigh(jnp.nan_to_num(gram))
    return X - matmul(U, solve_lyapunov(gram, crossed - crossed.T, values, vectors, epsilon(U)))


def solve(
    U: Array, d: Array, in_factor: Array, in_diag: Array, rate: Array | None
) -> tuple[Array, Array]:
    """One X and y for a gradient. With a `rate`, a d that is near zero stays positive.

    That is done by adding information to the entries that would pass zero, so that X still fits the
    change that d makes. A descent then ends where each entry of d is zero, or its gradient is.
    """
    parts, entries = woodbury.split(U, d), woodbury.split_for_entries(U, d)

    def inverse(x: Array) -> Array:
        return parts.weighted(parts.regress(parts.weighted(x)).solved)

    V = inverse(U)
    reciprocal = _pseudo_inverse(symmetric_part(matmul(U.T, V)))

    def of_factor(R: Array) -> Array:
        crossed = matmul(U.T, R)
        spread = d[:, None] * R + matmul(U, crossed - matmul(reciprocal, crossed) / 2)
        return matmul(spread, reciprocal)

    # P is diag(a) + left rightᵀ.
    removed, added = entries.weighted(entries.basis), entries.weighted(entries.added_factor())
    a = entries.kept.astype(d.dtype) * entries.weights**2
    left, right = (
        jnp.hstack([added, -removed, -matmul(V, reciprocal)]),
        jnp.hstack([added, removed, V]),
    )
    of_thin = jnp.sum(left * right, axis=1)
    rest = in_diag - jnp.sum(inverse(of_factor(in_factor)) * V, axis=1)
    own, barrier = (a + of_thin) ** 2 / 2, jnp.zeros_like(d)
    if rate is not None:
        barrier = jnp.maximum(2 * rate * rest / jnp.maximum(d, epsilon(d) ** 2) - own, 0)
        barrier = jnp.where(d * entries.inverse_diagonal() * entries.weights**2 < 1 / 4, barrier, 0)

    def squared(y: Array) -> Array:
        thin = jnp.sum(matmul(left, matmul(right.T, y[:, None] * right)) * left, axis=1)
        return (a * (a + 2 * of_thin) * y + thin) / 2 + barrier * y

    # An entry with a share of P this small is one that U alone can change.
    is_free = a + of_thin > 32 * epsilon(d) * (a + jnp.sum(jnp.abs(left * right), axis=1))
    y = solve_iteratively(squared, rest, jnp.where(is_free, own + barrier, 0))
    return of_factor(in_factor - inverse(y[:, None] * V)), y
