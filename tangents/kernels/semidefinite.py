"""Covariances that may be singular: their rank, their roots, and regression on them.

Two forms of the algebra each fail at a singular point. Roots have no derivative there, because a
variance that grows from zero moves its root infinitely fast. Covariances have derivatives of every
order, but their sums cancel, and leave rounding where a variance should be zero. So each result
takes its value from roots, which makes it semidefinite, and its derivatives from covariances.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    adjoint,
    cast,
    diagonal,
    epsilon,
    identity_like,
    in_any_member,
    matmul,
    nan_unless,
    squared_magnitude,
    symmetric_part,
    varying_like,
    with_derivatives,
    with_value,
)
from tangents.kernels.lasting import lasting_jvp
from tangents.kernels.orthonormal import orthonormalise
from tangents.kernels.triangular import cholesky, solve_cholesky, solve_triangular
from tangents.kernels.units import in_units, power_of_two, sum_of_logs, unit_of_variance

# An eigenvalue of a correlation matrix below this many machine epsilons has no correct digit.
SINGULAR_BELOW = 32


class Rooted(NamedTuple):
    """A real covariance, and a root of it that has no derivative. The root may have any width."""

    matrix: Array
    root: Array


def _correlations(a: Array) -> tuple[Array, Array]:
    """`a` with a unit diagonal, and its deviations. A row with no variance is zero."""
    a = lax.stop_gradient(a)
    variances = diagonal(a).real
    scale = cast(jnp.where(variances > 0, lax.rsqrt(variances), 0), a.dtype)
    return a * scale[:, None] * scale[None], jnp.sqrt(jnp.maximum(variances, 0))


def is_singular(a: Array, below: int = SINGULAR_BELOW) -> Array:
    """Whether the correlation matrix has an eigenvalue `below` epsilons, by inverse iteration."""
    # Any fixed start will do, as long as no structure makes it orthogonal to a null vector.
    x = cast(jnp.sin(jnp.arange(1, len(a) + 1, dtype=a.real.dtype) ** 1.5)[:, None], a.dtype)
    with jax.debug_nans(False):
        factor = cholesky(_correlations(a)[0])
        for _ in range(2):
            x = solve_cholesky(factor, x / cast(jnp.linalg.norm(x), a.dtype))
        # A factorisation that failed has left NaN, for which this comparison is false.
        return ~(jnp.linalg.norm(x) * (below * epsilon(a)) <= 1)


def pivoted_root(a: Array) -> tuple[Array, Array]:
    """A square root of a semidefinite `a`, and a mask of rows on which the others depend.

    This is Cholesky's method, which takes next a row whose unexplained share of variance is large,
    and stops when all are rounding. Taking the first such row, and not the largest, keeps the
    choice from jumping at ties, such as those of the identity.
    """
    correlations, deviations = _correlations(a)
    places = jnp.arange(len(a))
    least = SINGULAR_BELOW * len(a) ** 0.5 * epsilon(a)

    def eliminate(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        root, shares = state
        pivot = jnp.argmax(shares >= 0.3 * jnp.max(shares))
        proceed, here = shares[pivot] > least, places == pivot
        column = correlations[:, pivot] - matmul(root, root[pivot].conj()[:, None])[:, 0]
        column = jnp.where(proceed, column * cast(lax.rsqrt(shares[pivot]), a.dtype), 0)
        shares = jnp.where(here, 0, shares - squared_magnitude(column))
        return (jnp.where(here[None] & proceed, column[:, None], root), shares), None

    start = jnp.zeros_like(correlations), diagonal(correlations).real
    root = lax.scan(eliminate, start, length=len(a))[0][0]
    return cast(deviations, a.dtype)[:, None] * root, diagonal(root) != 0


def any_root(a: Array) -> Array:
    """A square root of a semidefinite `a`. Far from a singular one, that needs no pivoting."""
    correlations, deviations = _correlations(a)
    with jax.debug_nans(False):
        factor = cholesky(correlations)
        is_close = ~jnp.all(diagonal(factor).real > epsilon(a) ** 0.125)
        plain = cast(deviations, a.dtype)[:, None] * factor
        pivoted = lambda: jnp.where(is_close, pivoted_root(a)[0], plain)  # noqa: E731
        return lax.cond(in_any_member(is_close), pivoted, lambda: plain)


def _on_rows(a: Array, kept: Array) -> Array:
    """The block of `a` on the kept rows and columns, and the identity elsewhere."""
    return jnp.where(kept[:, None] & kept[None], a, jnp.eye(len(a), dtype=a.dtype))


def sampling_root(a: Array) -> Array:
    """A root with derivatives along every change that keeps the rank.

    With S for the independent rows, and L Lᴴ for their block, it is a[:, S] L⁻ᴴ. At full rank that
    is the Cholesky factor.
    """
    unit, kept = unit_of_variance(diagonal(a)), pivoted_root(a)[1]
    a = in_units(a, unit)
    root = adjoint(solve_triangular(cholesky(_on_rows(a, kept)), jnp.where(kept[:, None], a, 0)))
    return power_of_two(unit, a.dtype)[:, None] * root


def _row_norms(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x * x, axis=1))


def without_rounding(rows: Array, size_of_terms: Array) -> Array:
    """The rows of a root, with zero for each that is no larger than the rounding of its terms.

    Left in, such a row would pass for a tiny variance, and give a density made of rounding. Its
    derivatives are kept.
    """
    rounding = 8 * max(rows.shape[1], 1) ** 0.5 * epsilon(rows) * size_of_terms
    negligible = _row_norms(lax.stop_gradient(rows)) <= lax.stop_gradient(rounding)
    return jnp.where(negligible[:, None], with_value(0.0, rows), rows)


def mapped_root(A: Array, root: Array) -> Array:
    """A times a root. A row of A that lies in its null space gives exactly zero."""
    size_of_terms = matmul(jnp.abs(A), _row_norms(lax.stop_gradient(root))[:, None])[:, 0]
    return without_rounding(matmul(A, root), size_of_terms)


def _valued(value: Array, x: Array) -> Array:
    return with_derivatives(varying_like(lax.stop_gradient(value), x), varying_like(x, value))


def _rooted(root: Array, matrix: Array) -> Rooted:
    """A covariance with its value from `root`, and its derivatives from `matrix`."""
    root = lax.stop_gradient(root)
    return Rooted(symmetric_part(_valued(matmul(root, root.T), matrix)), root)


def image(x: Rooted, A: Array, noise: Rooted) -> Rooted:
    """The covariance of A x + noise."""
    root = jnp.hstack([mapped_root(A, x.root), noise.root])
    return _rooted(root, matmul(matmul(A, x.matrix), A.T) + noise.matrix)


class _Whitened(NamedTuple):
    """A covariance S, in the fixed coordinates in which its value is the identity.

    A QR factorisation of a root gives S = F Fᵀ without squaring anything, but has no derivative
    where a part of that root vanishes. F⁻¹ S F⁻ᵀ, with F held constant, has all the derivatives.
    """

    basis: Array  # (F⁻¹ root)ᵀ, which is orthonormal
    fixed_factor: Array  # F
    whitener: Array  # F⁻¹

    @classmethod
    def of(cls, root: Array, kept: Array) -> "_Whitened":
        """Rows that are not `kept` are replaced by independent ones of variance 1."""
        root = jnp.where(kept[:, None], lax.stop_gradient(root), 0)
        basis, factor, inverse = orthonormalise(root.T, (~kept).astype(root.dtype))
        return cls(basis, factor, jnp.where(kept[None], inverse.T, 0))

    def apply(self, cov: Array) -> Array:
        return matmul(matmul(self.whitener, cov), self.whitener.T)


def _near_identity(whitened: Array) -> Array:
    return _valued(jnp.eye(len(whitened), dtype=whitened.dtype), symmetric_part(whitened))


def _solve_near_identity(a: Array, b: Array) -> Array:
    """a⁻¹ b, for a symmetric `a` whose value is the identity. Only derivatives take any work."""
    a, b = varying_like(a, b), varying_like(b, a)
    return lax.custom_linear_solve(partial(matmul, a), b, lambda _, b: b, symmetric=True)


@lasting_jvp
def _factor_near_identity(a: Array) -> Array:
    """The Cholesky factor of the same, whose value is the identity too."""
    return jnp.where(True, identity_like(a), a)  # batched as `a` is, as in `with_derivatives`


@_factor_near_identity.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL solves dL Lᵀ + L dLᵀ = da. As a linear system, it has the higher derivatives too."""
    factor = _factor_near_identity(*primals)

    def apply(x: Array) -> Array:
        half = matmul(jnp.tril(x), factor.T)
        return jnp.tril(half + half.T) + jnp.triu(x, 1)

    def solve(_: Any, b: Array) -> Array:
        return b - b * jnp.eye(len(b), dtype=b.dtype) / 2

    return factor, lax.custom_linear_solve(apply, jnp.tril(*tangents), solve, solve)


def factor_of_image(factor: Array, A: Array, noise: Rooted, is_definite: Array) -> Array:
    """The Cholesky factor of A L Lᵀ Aᵀ + noise, for any noise: all NaN if the sum is singular.

    It cannot be singular if the noise `is_definite`, however vague the state is beside it.
    """
    mapped = mapped_root(A, factor)
    total = _Whitened.of(jnp.hstack([mapped, noise.root]), jnp.ones(len(A), bool))
    whitened = _valued(total.basis[: factor.shape[1]].T, matmul(total.whitener, mapped))
    moving = _near_identity(matmul(whitened, whitened.T) + total.apply(noise.matrix))
    # If a row depends on the others, F⁻¹ divides by what rounding has left of it.
    terms = matmul(jnp.abs(A), _row_norms(factor)[:, None])[:, 0] + _row_norms(noise.root)
    sensitivity = jnp.max(jnp.abs(total.whitener * lax.stop_gradient(terms)[None]))
    valid = is_definite | (sensitivity * 8 * epsilon(A) < 1)
    return nan_unless(
        valid,
        _valued(total.fixed_factor, matmul(total.fixed_factor, _factor_near_identity(moving))),
    )


class Regression(NamedTuple):
    """x given z = H x + noise."""

    cov: Array
    predicted: Array  # the covariance S of z
    gain: Array  # for z in whitened coordinates
    z: _Whitened
    moving: Array  # S in those coordinates, whose value is the identity
    seen: Array  # a root of S

    def shift(self, surprise: Array) -> Array:
        """How the mean of x moves, for each column of z − E z."""
        return matmul(self.gain, matmul(self.z.whitener, surprise))

    def log_evidence(self, surprise: Array) -> Array:
        """The log-density of one vector z − E z, without its constant."""
        fixed = solve_triangular(self.z.fixed_factor, surprise[:, None])
        squares = jnp.sum(fixed * _solve_near_identity(self.moving, fixed))
        pivots = diagonal(self.z.fixed_factor) * diagonal(_factor_near_identity(self.moving))
        return -squares / 2 - sum_of_logs(pivots)


def regress(x: Rooted, H: Array, noise: Rooted, kept: Array | None = None) -> Regression:
    """Condition on the `kept` entries of z, which must not depend on each other.

    The derivatives are those of Joseph's update, which factorises only the covariance of z.
    """
    predicted, seen = image(x, H, noise)
    z = _Whitened.of(seen, jnp.ones(len(H), bool) if kept is None else kept)
    width, H, added = x.root.shape[1], matmul(z.whitener, H), z.apply(noise.matrix)
    crossed = _valued(matmul(x.root, z.basis[:width]), matmul(x.matrix, H.T))
    moving = _near_identity(matmul(H, crossed) + added)
    gain = _solve_near_identity(moving, crossed.T).T
    # What is left of x is orthogonal to z. A second pass takes out the rounding of the first.
    rest = jnp.pad(x.root, [(0, 0), (0, noise.root.shape[1])])
    for _ in range(2):
        rest -= matmul(matmul(rest, z.basis), z.basis.T)
    rest = jnp.hstack([without_rounding(rest[:, :width], _row_norms(x.root)), rest[:, width:]])
    left = jnp.eye(len(gain), dtype=gain.dtype) - matmul(gain, H)
    joseph = matmul(matmul(left, x.matrix), left.T) + matmul(matmul(gain, added), gain.T)
    return Regression(_rooted(rest, joseph).matrix, predicted, gain, z, moving, seen)


def least_norm_regression(x: Rooted, H: Array, noise: Rooted) -> tuple[Array, Array]:
    """The gain and the covariance of x given z, even if entries of z depend on each other.

    A set of them that determines the rest gives one gain. Any other differs from it only on the
    combinations of z that are always zero, and the gain of least norm is zero on those.
    """
    kept = pivoted_root(image(x, H, noise).matrix)[1]
    found = regress(x, H, noise, kept)
    whitener = found.z.whitener
    crossed = _valued(matmul(found.seen, found.z.basis), matmul(found.predicted, whitener.T))
    explained = matmul(whitener.T, _solve_near_identity(found.moving, crossed.T))
    null = jnp.where(kept[None], 0, jnp.eye(len(H), dtype=H.dtype) - explained)
    null = orthonormalise(null, kept.astype(H.dtype)).basis
    gain = matmul(found.gain, whitener)
    return gain - matmul(matmul(gain, null), null.T), found.cov
