"""The mean and the evidence from a root of the prior, with gradients that do not cancel.

Write x = μ + R z, for standard normal numbers z, so that y − H μ = B z + ε with B = H R. There are
two forms of the posterior of z.

- The form by *precisions* factorises I + Bᵀ W B, for the noise's precision W. It costs little for
  each row. But as a row's noise vanishes, that row's terms grow without bound and cancel.
- The form by *covariances* factorises B Bᵀ + W⁻¹, which is smooth there, but has a row for each
  observation.

So few rows go by covariances. Of many, only those can cancel that nearly fix their own fitted
value, and there are no more of them than z has entries. They go by covariances, after the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.kernels.arrays import diagonal, matmul
from tangents.kernels.linalg.orthonormal import Orthonormal, orthonormalise
from tangents.kernels.linalg.triangular import lower_half
from tangents.kernels.units import quotient, sum_of_logs
from tangents.kernels.xla.lasting import lasting_jvp, with_known_value
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.covariance.density import normalising_constant
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.implicit.observations import log_density_by_whitener


class Latent(NamedTuple):
    shift: Callable[[Array], Array]  # from columns of the surprise, to those of the mean of z
    log_evidence: Callable[[Array], Array]


class Shrunk(NamedTuple):
    """z given observations of B z with standard normal noise."""

    design: Array  # B
    seen: Array  # B K
    root: Array  # K, lower triangular, with K Kᵀ = (I + Bᵀ B)⁻¹

    @classmethod
    def of(cls, B: Array) -> "Shrunk":
        # Taking the columns in reverse makes K lower triangular.
        basis, _, inverse = orthonormalise(jnp.flip(B, 1), jnp.ones_like(B[0]))
        return cls(B, jnp.flip(basis, 1), jnp.flip(inverse))

    def shift(self, surprise: Array) -> Array:
        """Under a vague prior the surprise is huge, and its rounding leaks into the directions that
        were not observed. So the solution is refined once, from its residual, which is small."""
        B, seen, K = self
        z = matmul(K, matmul(seen.T, surprise))
        return z + matmul(K, matmul(seen.T, surprise - matmul(B, z)) - matmul(K.T, z))

    def log_evidence(self, surprise: Array) -> Array:
        z = self.shift(surprise[:, None])
        squares = jnp.sum((surprise[:, None] - matmul(self.design, z)) ** 2) + jnp.sum(z * z)
        return sum_of_logs(diagonal(self.root)) - squares / 2 - normalising_constant(surprise)


@lasting_jvp
def _steady_qr(a: Array, diag: Array) -> Orthonormal:
    """`orthonormalise`, where a row of the basis that dominates keeps its derivative's digits."""
    return orthonormalise(a, diag)


@_steady_qr.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Orthonormal, Any]:
    """The basis moves by a rotation, and by a part orthogonal to itself. In the row of a vague
    coordinate that part is a difference of large terms, so it is projected a second time."""
    (_, diag), (da, d_diag) = primals, tangents
    basis, factor, inverse = found = _steady_qr(*primals)
    moved = matmul(da, inverse)
    half, from_diag = matmul(basis.T, moved), matmul(inverse.T, d_diag[:, None] * inverse)
    away, below = moved - matmul(basis, half), jnp.tril(half, -1)
    left = matmul(basis.T, away) - matmul(matmul(inverse.T, diag[:, None] * inverse), half)
    d_basis = away + matmul(basis, below - below.T - left - lower_half(from_diag).T)
    change = lower_half(half + half.T + from_diag)
    return found, Orthonormal(d_basis, matmul(factor, change), -matmul(inverse, change.T))


def _by_covariances(B: Array, noise: Array) -> Latent:
    """`noise` is a vector of variances, or else a root of their covariance."""
    stacked = (
        (B.T, noise)
        if noise.ndim == 1
        else (jnp.vstack([B.T, noise.T]), jnp.zeros_like(noise[:, 0]))
    )
    found = _steady_qr(*stacked)
    return Latent(
        lambda surprise: matmul(found.basis[: B.shape[1]], matmul(found.inverse.T, surprise)),
        partial(log_density_by_whitener, found.inverse),
    )


def _in_two_stages(B: Array, variances: Array) -> Latent:
    """For many rows, with `variances` whose values are 1."""
    leverages = jnp.sum(Shrunk.of(lax.stop_gradient(B)).seen ** 2, axis=1)
    late = lax.top_k(leverages, B.shape[1])[1]
    is_late = jnp.zeros_like(leverages, bool).at[late].set(True)
    scales = jnp.where(is_late, 0, lax.rsqrt(variances))
    first = Shrunk.of(scales[:, None] * B)
    second = _by_covariances(matmul(B[late], first.root), variances[late])

    def staged(surprise: Array) -> tuple[Array, Array]:
        z = first.shift(scales[:, None] * surprise)
        return z, surprise[late] - matmul(B[late], z)

    def shift(surprise: Array) -> Array:
        z, left = staged(surprise)
        return z + matmul(first.root, second.shift(left))

    def log_evidence(surprise: Array) -> Array:
        left = staged(surprise[:, None])[1][:, 0]
        volume = jnp.sum(jnp.where(is_late, 0, jnp.log(variances))) / 2
        of_first = first.log_evidence(scales * surprise) + normalising_constant(left) - volume
        return of_first + second.log_evidence(left)

    return Latent(shift, log_evidence)


def latent_posterior(
    times_root: Callable[[Array], Array],
    H: Array,
    noise: AbstractMatrix,
    noise_root: AbstractMatrix,
    by_precisions: bool = False,
) -> Latent:
    """`times_root` multiplies by R on the right. The noise is definite, and factorised."""
    m, k = jax.eval_shape(times_root, H).shape
    is_tall = m > k and not noise.matrix_traits.stores_dense
    has_variances = noise.matrix_traits.diagonal
    # Many rows that share one variance cannot all fix their own values, so their sum is safe.
    by_precisions |= is_tall and (isinstance(noise, ScaledIdentity) or not has_variances or not k)
    # The other forms work in fixed units, in which the noise is 1, but still has its derivatives.
    root = noise_root if by_precisions else held_fixed(noise_root)
    B = times_root(root.solve_columns(H))
    found: Any
    if by_precisions:
        found = Shrunk.of(B)
    elif has_variances:
        variances = quotient(noise.diagonal(), lax.stop_gradient(noise.diagonal()))
        found = (_in_two_stages if is_tall else _by_covariances)(B, variances)
    else:
        moving = root.solve_columns(noise_root.checked_dense())
        found = _by_covariances(B, with_known_value(jnp.eye(m, dtype=B.dtype), moving))

    def log_evidence(surprise: Array) -> Array:
        # A dense root gives its pivots for nothing. A structure has a cheaper rule for its own.
        half = root.logdet() if root.matrix_traits.stores_dense else balanced_logdet(noise) / 2
        half = half if by_precisions else lax.stop_gradient(half)
        return found.log_evidence(root.solve_columns(surprise[:, None])[:, 0]) - half

    return Latent(lambda surprise: found.shift(root.solve_columns(surprise)), log_evidence)
