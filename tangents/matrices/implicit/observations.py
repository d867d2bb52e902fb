"""The covariance of the observations, S = H Σ Hᵀ + R, factorised from roots and never formed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul
from tangents.kernels.linalg.orthonormal import Orthonormal, orthonormalise
from tangents.kernels.linalg.triangular import lower_half
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.density import log_density
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.inverse import Inverse


class Whitened(NamedTuple):
    factor: Array  # L, lower triangular, with L Lᵀ = S
    whitener: Array  # W = L⁻ᵀ
    crossed: Array  # Σ Hᵀ W, the covariance of x with the whitened observations


def log_density_by_whitener(whitener: Array, surprise: Array) -> Array:
    """log N(surprise; 0, S), for the upper triangular W with W Wᵀ = S⁻¹.

    The gradient would cancel beside a vague coordinate if it went through a solve with S's factor.
    """
    # Taking the observations in reverse makes W lower triangular.
    return log_density(jnp.flip(surprise), Inverse(Cholesky(jnp.flip(whitener), lower=True)))


def stacked_qr(seen: Array, noise_root: Array) -> Orthonormal:
    """The QR factorisation of a root of S, where `seen` is H times the prior's root, transposed."""
    return orthonormalise(jnp.vstack([seen, noise_root.T]), jnp.zeros_like(seen[0]))


@lasting_jvp
def whitened_observations(prior: AbstractMatrix, H: Array, noise_root: Array) -> Whitened:
    """Forming S would round the noise away beside a vague prior, and a QR of the roots does not."""
    root = prior.smooth_root()
    seen = root.transpose().matmul_columns(H.T)
    basis, factor, whitener = stacked_qr(seen, noise_root)
    return Whitened(factor, whitener, root.matmul_columns(basis[: len(seen)]))


@whitened_observations.defjvp
def _whitened_observations_jvp(primals: tuple, tangents: tuple) -> tuple[Whitened, Whitened]:
    """The derivative of Σ's root grows without bound as a variance vanishes, so it is not taken.

    Instead, L⁻¹ dL is the lower half of Wᵀ dS W, and S is linear in Σ. Beside a vague coordinate,
    each projection below is a difference of large terms. Repeating it takes out their rounding.
    """
    (prior, H, noise_root), (d_prior, dH, d_noise_root) = primals, tangents
    root = prior.smooth_root()
    to_latent = root.transpose().matmul_columns
    seen, d_seen = jax.jvp(to_latent, (H.T,), (dH.T,))
    basis, factor, whitener = stacked_qr(seen, noise_root)
    of_prior, of_noise = jnp.split(basis, [len(seen)])

    # H and the noise rotate the basis, and move it in a direction orthogonal to itself. Their
    # products stand apart, so that the large ones are dropped if H is not differentiated.
    moved = matmul(d_seen, whitener), matmul(d_noise_root.T, whitener)
    half = matmul(of_prior.T, moved[0]) + matmul(of_noise.T, moved[1])
    away, below = jnp.vstack(moved) - matmul(basis, half), jnp.tril(half, -1)
    d_basis = away + matmul(basis, below - below.T - matmul(basis.T, away))
    crossed, d_crossed = jax.jvp(root.matmul_columns, (of_prior,), (d_basis[: len(seen)],))

    # Σ acts on Hᵀ W, which cancels in a vague coordinate's row. The basis shows by how much.
    pulled = matmul(H.T, whitener)
    error = matmul(of_prior.T, to_latent(pulled) - of_prior)
    pulled -= lax.stop_gradient(matmul(pulled, jnp.triu(error)))
    pushed = jax.jvp(lambda A: A.matmul_columns(pulled), (prior,), (d_prior,))[1]
    from_prior = matmul(pulled.T, pushed)
    rest = pushed - matmul(crossed, from_prior)
    expected = matmul(matmul(of_noise.T, of_noise), from_prior)
    rest -= matmul(crossed, matmul(pulled.T, rest) - expected)
    d_crossed += rest + matmul(crossed, lower_half(from_prior))

    change = lower_half(half + half.T + from_prior)
    tangent = Whitened(matmul(factor, change), -matmul(whitener, change.T), d_crossed)
    return Whitened(factor, whitener, crossed), tangent
