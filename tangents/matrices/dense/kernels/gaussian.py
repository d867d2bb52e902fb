"""KL divergence and log-density of dense Gaussians, with their gradients in closed form.

Write L for a Cholesky factor, W = L⁻¹, and Δ = Wq Lp − I, which is lower triangular with
diagonal e = r − 1. With z = Wq (μp − μq), each term of

    KL = ½‖Δ‖² + Σ (e − log r) + ½‖z‖²

is non-negative, and each gradient is a product with Δ as a factor:

    ∂/∂Σp = ½ sym((Wq + Wp)ᵀ Δ Wp)    since Δ Wp = Wq − Wp
    ∂/∂Σq = −½ Wqᵀ (M + z zᵀ) Wq      M = Δ + Δᵀ + Δ Δᵀ

So everything is as accurate as Δ, and exactly zero when Δ is. Results that a caller does not
use are not computed.
"""

from functools import partial
from math import log, pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, diagonal_matrix, matmul, nan_unless, symmetric_part
from tangents.kernels.linalg.triangular import (
    cholesky,
    invert_triangular,
    lower_half,
    solve_triangular,
)
from tangents.kernels.scalar import excess_over_log
from tangents.kernels.singularity import least_definite_eigenvalue
from tangents.kernels.units import log_of_power, unit_of_deviation, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp


class Gradients(NamedTuple):
    """What the gradients in p and q are made of.

    The caller adds the term of the means to `q`, so a batch that differs only in its means computes
    the rest once. For a matrix, it then multiplies the rows and columns by `q_scale`. Doing that
    first could make one of the two terms underflow.
    """

    p: Array
    q: Array
    q_scale: Array
    whitened: Array  # z, as a column. With several columns, their terms add up.
    solved: Array  # Wqᵀ z, in the units of `q_scale`


class DenseKL(NamedTuple):
    value: Array
    excess: Array  # tr(Σq⁻¹ Σp) − n
    gradients: Gradients
    q_whitener: Array  # Wq, in the units of `q_scale`


class Density(NamedTuple):
    value: Array
    solved: Array  # Σ⁻¹ (x − μ)
    precision: Array


class _Root(NamedTuple):
    """The factor of Σ, and its inverse, after each coordinate is multiplied by `scale`.

    `scale` is 2 ** −`unit`, and brings the variances near 1.
    """

    unit: Array
    scale: Array
    factor: Array
    inverse: Array
    valid: Array  # whether Σ is definite by more than rounding

    @classmethod
    def of(cls, matrix: Array, is_factor: bool) -> "_Root":
        unit = (unit_of_deviation if is_factor else unit_of_variance)(diagonal(matrix))
        scale = power_of_two(-unit, matrix.dtype)
        factor = (
            scale[:, None] * jnp.tril(matrix) if is_factor else cholesky(_in_units(matrix, scale))
        )
        # Gradients multiply by W from the left, so it is W L − I that must be small, or they lose
        # digits on ill-conditioned matrices. Solving L W = I would round differently.
        inverse = invert_triangular(factor.T, lower=False).T
        valid = jnp.all(jnp.isfinite(diagonal(factor)) & (diagonal(factor) > 0))
        # A pivot that is made of rounding shows in the norm of its row of W. A factor that the user
        # holds has lost nothing to a factorisation.
        if not is_factor:
            valid &= jnp.all(jnp.sum(inverse**2, axis=1) < 1 / least_definite_eigenvalue(matrix))
        return cls(unit, scale, factor, inverse, valid)

    def divide(self, x: Array) -> Array:
        """x L⁻¹."""
        return solve_triangular(self.factor.T, x.T, lower=False).T

    def whiten(self, offsets: Array) -> tuple[Array, Array, Array]:
        """For each row x: ½‖z‖² with z = W x, then z, and Wᵀ z."""
        z = matmul(offsets * nan_unless(self.valid, self.scale)[None], self.inverse.T)
        return jnp.sum(z * z, axis=1) / 2, z, matmul(z, self.inverse)


def _half_in_units(matrix: Array, scale: Array) -> Array:
    return matrix * (scale[:, None] * (scale / 2)[None])


def _deviation_of_matrices(
    p: Array, q: Array, p_root: _Root, q_root: _Root, ratios: Array, to_q_units: Array
) -> Array:
    """Δ, for covariances that are stored as matrices.

    Near p = q, the rounding of the two factors is larger than Δ itself, so Δ must come from the
    difference of the matrices. Wq (Σp − Σq) Wpᵀ equals Δ below the diagonal, and r − 1/r on it.

    That form cancels where a ratio r is small. There Σq is left out, since Wq Σp Wpᵀ = Δ + I. The
    two forms differ only in the factor of Σq, −1 or 0, so choosing needs no branch.
    """
    is_near = jnp.sum(1 / (ratios * ratios)) < 4 * len(p)
    # The symmetric part of each matrix would be rounded, which could hide their difference. So they
    # are subtracted first.
    of_p, of_q = (_half_in_units(x, q_root.scale) for x in (p, q))
    half = of_p - is_near.astype(p.dtype) * of_q
    whitened = jnp.tril(matmul(q_root.inverse, half + half.T)) / to_q_units[None]
    both = solve_triangular(p_root.factor, whitened.T).T
    excess = jnp.where(is_near, diagonal(both) * (ratios / (1 + ratios)), ratios - 1)
    return jnp.tril(both, -1) + diagonal_matrix(excess)


def _portable_kl(
    offsets: Array, p: Array, q: Array, *, p_is_factor: bool, q_is_factor: bool
) -> tuple[Array, ...]:
    p_root, q_root = _Root.of(p, p_is_factor), _Root.of(q, q_is_factor)
    q_root = q_root._replace(valid=p_root.valid & q_root.valid)
    # The value and every gradient are made of Δ, so a NaN in Δ marks them all as invalid.
    to_q_units = nan_unless(q_root.valid, power_of_two(p_root.unit - q_root.unit, p.dtype))
    ratios, wq = diagonal(p_root.factor) / diagonal(q_root.factor) * to_q_units, q_root.inverse
    if p_is_factor or q_is_factor:
        deviation = matmul(wq, to_q_units[:, None] * p_root.factor - q_root.factor)
    else:
        deviation = _deviation_of_matrices(p, q, p_root, q_root, ratios, to_q_units)
    e, squares = diagonal(deviation), jnp.sum(deviation * deviation)
    value = squares / 2 + jnp.sum(excess_over_log(e, jnp.log(ratios)))

    if p_is_factor:
        in_p = q_root.scale[:, None] * jnp.tril(matmul(wq.T, deviation))
        in_p += diagonal_matrix(e * (p_root.scale / diagonal(p_root.factor)))
    else:
        difference = p_root.divide(deviation)  # Wq − Wp
        mean = wq * to_q_units[None] - difference / 2
        in_p = _in_units(matmul(mean.T, difference), p_root.scale)
    half_m = deviation + lower_half(matmul(deviation, deviation.T))
    if q_is_factor:
        in_q = -q_root.scale[:, None] * jnp.tril(matmul(wq.T, half_m + half_m.T))
    else:
        in_q = -symmetric_part(matmul(wq.T, matmul(half_m, wq)))
    return value, squares + 2 * jnp.sum(e), *q_root.whiten(offsets), in_p, in_q, q_root.scale, wq


_kl = Kernel("dense_kl", "kn,nn,nn->,,k,kn,kn,nn,nn,n,nn", _portable_kl, columns="k")


def _in_units(matrix: Array, scale: Array) -> Array:
    """The symmetric part, with both sides scaled."""
    half = _half_in_units(matrix, scale)
    return half + half.T


def _sandwich(outer: Array, middle: Array) -> Array:
    return matmul(matmul(outer, middle), outer.T)


@lasting_jvp
def _kl_of_matrices(offsets: Array, p: Array, q: Array) -> list[Array]:
    return _kl(offsets, p, q, p_is_factor=False, q_is_factor=False)


@_kl_of_matrices.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
    """Autodiff of the portable method would take twice as long. With K = Σq⁻¹, the gradients are
    (K − Σp⁻¹) / 2 and −K (Σp − Σq) K / 2, and K moves by −K dΣq K. Nothing cancels at p = q."""
    found = _kl_of_matrices(*primals)
    _, _, _, z, solved, in_p, in_q, scale, wq = found
    dx, (dp, dq) = tangents[0] * scale[None], (_in_units(x, scale) for x in tangents[1:])
    precision, of_p = (
        matmul(wq.T, wq),
        _density_terms(jnp.zeros((0, len(wq)), wq.dtype), primals[1])[3],
    )
    pulled = matmul(precision, dq)
    lost, half = matmul(pulled, precision), matmul(pulled, in_q)
    turn, moved = lower_half(_sandwich(wq, dq)), matmul(solved, dq)  # the first is Wq dLq
    return found, [
        jnp.sum(in_p * tangents[1] + in_q * dq),
        jnp.sum(precision * dp + (2 * in_q - precision) * dq),
        jnp.sum(solved * (dx - moved / 2), axis=1),
        matmul(dx, wq.T) - matmul(z, turn.T),
        matmul(dx - moved, precision),
        symmetric_part(_sandwich(of_p, tangents[1]) / 2 - _half_in_units(lost, scale)),
        symmetric_part((lost - _sandwich(precision, dp)) / 2 - 2 * half),
        jnp.zeros_like(scale),
        -matmul(turn, wq),
    ]


@lasting_jvp
def _kl_of_factors(offsets: Array, p: Array, q: Array) -> list[Array]:
    return _kl(offsets, p, q, p_is_factor=True, q_is_factor=True)


@_kl_of_factors.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
    """With R = Wq Lp, the gradients are Wqᵀ R − Wpᵀ and Wqᵀ (I − R Rᵀ), in their lower parts."""
    found = _kl_of_factors(*primals)
    _, _, _, z, _, in_p, in_q, scale, wq = found
    p, dp, dq = (scale[:, None] * jnp.tril(x) for x in (primals[1], *tangents[1:]))
    ratio, turn = matmul(wq, p), matmul(wq, dq)
    moved = matmul(wq, dp) - matmul(turn, ratio)
    dz = matmul(tangents[0] * scale[None], wq.T) - matmul(z, turn.T)
    pulled = moved - matmul(turn.T, ratio)
    half = matmul(pulled, ratio.T) + matmul(ratio, moved.T) + turn.T
    of_pivots = diagonal_matrix(diagonal(dp) / diagonal(p) / diagonal(p))
    return found, [
        jnp.sum(in_p * jnp.tril(tangents[1]) + in_q * jnp.tril(tangents[2])),
        2 * jnp.sum(ratio * moved),
        jnp.sum(z * dz, axis=1),
        dz,
        matmul(dz - matmul(z, turn), wq),
        scale[:, None] * (jnp.tril(matmul(wq.T, pulled)) + of_pivots),
        -scale[:, None] * jnp.tril(matmul(wq.T, half)),
        jnp.zeros_like(scale),
        -matmul(turn, wq),
    ]


@partial(jax.jit, static_argnums=3)  # so that it is traced once for each shape
def divergence(offset: Array, p: Array, q: Array, factors: tuple[bool, bool]) -> DenseKL:
    """KL(N(offset, Σp) ‖ N(0, Σq)), and its gradients in `p` and `q`.

    Each is a matrix, of which the symmetric part is read, or, as `factors` says, a lower
    triangular factor with a positive diagonal.
    """
    mixed = partial(_kl, p_is_factor=factors[0], q_is_factor=factors[1])
    run: Any = _kl_of_factors if all(factors) else mixed if any(factors) else _kl_of_matrices
    value, excess, of_means, whitened, solved, in_p, in_q, scale, whitener = run(offset[None], p, q)
    gradients = Gradients(in_p, in_q, scale, whitened.T, solved.T)
    return DenseKL(value + of_means[0], excess, gradients, whitener)


def _portable_density(offsets: Array, covariance: Array) -> tuple[Array, ...]:
    root = _Root.of(covariance, is_factor=False)
    half_logdet = log_of_power(jnp.sum(root.unit, dtype=offsets.dtype), offsets.dtype)
    half_logdet += jnp.sum(jnp.log(diagonal(root.factor)))
    half_squares, _, solved = root.whiten(offsets)
    scale = nan_unless(root.valid, root.scale)
    precision = matmul(root.inverse.T, root.inverse) * (scale[:, None] * scale[None])
    return nan_unless(root.valid, half_logdet), half_squares, solved * scale[None], precision


_density = Kernel("dense_density", "kn,nn->,k,kn,nn", _portable_density, columns="k")


@lasting_jvp
def _density_terms(offsets: Array, covariance: Array) -> list[Array]:
    return _density(offsets, covariance)


@_density_terms.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
    _, _, solved, precision = found = _density_terms(*primals)
    dx, change = tangents[0], symmetric_part(tangents[1])
    moved = matmul(solved, change)
    return found, [
        jnp.sum(precision * change) / 2,
        jnp.sum(solved * (dx - moved / 2), axis=1),
        matmul(dx - moved, precision),
        -_sandwich(precision, change),
    ]


@jax.jit
def log_density(offset: Array, covariance: Array) -> Density:
    """log N(offset; 0, Σ), with what its gradients are made of."""
    half_logdet, half_squares, solved, precision = _density_terms(offset[None], covariance)
    value = -half_squares[0] - half_logdet - len(offset) * log(2 * pi) / 2
    return Density(value, solved[0], precision)
