"""x given z = H x + noise, where either covariance may be singular.

As in `images.py`, values come from roots. Derivatives come from Joseph's form of the update.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, epsilon, matmul, nan_unless
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.rank import (
    independent_rows,
    rounding_of_product,
    row_norms,
    without_rounding,
)
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.kernels.singularity import faint_share, least_nonzero_eigenvalue
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.lasting import with_known_value
from tangents.matrices.dense.kernels.images import (
    Whitening,
    WithRoot,
    at_identity,
    dense_image,
    factor_at_identity,
    solve_at_identity,
    square_with_derivatives,
)


class Regression(NamedTuple):
    """x given z = H x + noise."""

    cov: Array
    predicted: WithRoot  # the covariance S of z
    gain: Array  # for z in whitened coordinates
    z: Whitening
    moving: Array  # S in those coordinates, whose value is the identity
    outlasts_rounding: Array  # whether it would stand if the entries of x's covariance were rounded

    def has_independent_entries(self) -> Array:
        """Whether S is definite, as the roots show it. That needs the root of a definite x."""
        return (
            self.z.sensitivity(self.predicted.sizes) ** 2 * least_nonzero_eigenvalue(self.cov) < 1
        )

    def shift(self, surprise: Array) -> Array:
        """How the mean of x moves, for each column of z − E z."""
        return matmul(self.gain, matmul(self.z.whitener, surprise))

    def log_evidence(self, surprise: Array) -> Array:
        """The log-density of one vector z − E z, without its constant."""
        fixed = solve_triangular(self.z.fixed_factor, surprise[:, None])
        squares = jnp.sum(fixed * solve_at_identity(self.moving, fixed))
        pivots = diagonal(self.z.fixed_factor) * diagonal(factor_at_identity(self.moving))
        return -squares / 2 - sum_of_logs(pivots)


def regress(x: WithRoot, H: Array, noise: WithRoot, kept: Array | None = None) -> Regression:
    """Condition on the `kept` entries of z, which must not depend on each other.

    The derivatives are those of Joseph's update, which factorises only the covariance of z.
    """
    predicted = dense_image(x, H, noise)
    z = Whitening.of(predicted.root, jnp.ones(len(H), bool) if kept is None else kept)
    width, given, H, added = x.root.shape[1], H, matmul(z.whitener, H), z.apply(noise.matrix)
    crossed = with_known_value(matmul(x.root, z.basis[:width]), matmul(x.matrix, H.T))
    moving = at_identity(matmul(H, crossed) + added)
    gain = solve_at_identity(moving, crossed.T).T
    # What is left of x is orthogonal to z. A second pass takes out the rounding of the first.
    both = block_diag(x.root, noise.root)
    for _ in range(2):
        both -= matmul(matmul(both, z.basis), z.basis.T)
    # Nothing is left of z itself. So H times the rest shows its rounding, which would swamp the
    # correlations of a coordinate that is measured well.
    rest, of_z = jnp.split(both, [len(gain)])
    whole_gain = matmul(gain, z.whitener)
    rest -= matmul(whole_gain, matmul(given, rest) + of_z)
    left = jnp.eye(len(gain), dtype=gain.dtype) - matmul(gain, H)
    joseph = matmul(matmul(left, x.matrix), left.T) + matmul(matmul(gain, added), gain.T)
    # The rounding of a column that z sees in full is projected away with it.
    unseen = jnp.sqrt(jnp.abs(1 - jnp.sum(z.basis * z.basis, axis=1)) + epsilon(H))[:, None]
    sizes = matmul(x.sizes, unseen[:width])
    sizes += matmul(jnp.abs(whole_gain), matmul(predicted.sizes, unseen))
    of_noise = rest[:, width:]
    corrected = matmul(jnp.abs(left), sizes) + matmul(
        jnp.abs(whole_gain), matmul(jnp.abs(given), row_norms(rest)[:, None])
    )
    has_noise = row_norms(of_noise)[:, None] > rounding_of_product(rest) * sizes
    own = without_rounding(
        rest[:, :width], jnp.where(has_noise, jnp.minimum(sizes, corrected), sizes)
    )
    cov = square_with_derivatives(jnp.hstack([own, of_noise]), joseph)

    # Rounding the prior's entries moves the variance of any aᵀx by up to u (|a|ᵀ deviations)². That
    # must be small beside S, and beside each posterior variance that the noise keeps above zero.
    deviations = row_norms(x.root)[:, None]
    in_z, in_x = (faint_share(left) * matmul(jnp.abs(a), deviations)[:, 0] ** 2 for a in (H, left))
    noisy = row_norms(of_noise) ** 2 > epsilon(H) ** 0.5 * diagonal(cov)
    noisy &= (
        row_norms(of_noise)
        > rounding_of_product(rest)
        * matmul(jnp.abs(whole_gain), row_norms(noise.root)[:, None])[:, 0]
    )
    outlasts = ~jnp.any(noisy & (in_x > diagonal(cov))) & ~jnp.any(in_z > 1)
    return Regression(cov, predicted, gain, z, moving, outlasts)


def least_norm_regression(x: WithRoot, H: Array, noise: WithRoot) -> tuple[Array, Array]:
    """The gain and the covariance of x given z, even if entries of z depend on each other.

    A set of them that determines the rest gives one gain. Any other differs from it only on the
    combinations of z that are always zero, and the gain of least norm is zero on those.
    """
    kept, is_certain = independent_rows(*dense_image(x, H, noise)[1:])
    found = regress(x, H, noise, kept)
    whitener, (predicted, seen, _) = found.z.whitener, found.predicted
    crossed = with_known_value(matmul(seen, found.z.basis), matmul(predicted, whitener.T))
    explained = matmul(whitener.T, solve_at_identity(found.moving, crossed.T))
    null = jnp.where(kept[None], 0, jnp.eye(len(H), dtype=H.dtype) - explained)
    null = orthonormalise(null, kept.astype(H.dtype)).basis
    gain = matmul(found.gain, whitener)
    gain -= matmul(matmul(gain, null), null.T)
    return nan_unless(is_certain, gain), nan_unless(is_certain, found.cov)


def magnifies_rounding(x: WithRoot, A: Array, noise: WithRoot, gain: Array, least: float) -> Array:
    """Whether a smoother that takes this backward step would magnify its rounding without bound.

    The gain divides by the predicted covariance. That is harmless where a vague start has left it
    ill-conditioned. It is not where a direction is becoming known, since each earlier step then
    magnifies the last one's error again. Such a direction has a share of variance below `least`,
    and either lies that far below what the noise adds to its coordinates, or has a gain whose
    powers grow faster than a trend's do.
    """
    x, A, noise, gain = lax.stop_gradient((x, A, noise, gain))
    predicted = dense_image(x, A, noise)
    whitener = Whitening.of(predicted.root, independent_rows(*predicted[1:])[0]).whitener
    deviations = row_norms(predicted.root)
    of_own, of_noise = (
        jnp.sum((whitener * d[None]) ** 2) * least > 1 for d in (deviations, row_norms(noise.root))
    )

    def square(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """The power, over its size; the logarithm of that size; and of its last growth."""
        power = matmul(state[0], state[0])
        size = jnp.maximum(jnp.max(jnp.abs(power)), jnp.finfo(power.dtype).tiny)
        return power / size, 2 * state[1] + jnp.log(size), state[1] + jnp.log(size)

    scale = jnp.where(deviations > 0, deviations, 1)
    zero = jnp.zeros_like(gain, shape=())
    growth = lax.fori_loop(0, 10, square, (gain * scale[None] / scale[:, None], zero, zero))[2]
    return of_noise | (of_own & (growth > 3))
