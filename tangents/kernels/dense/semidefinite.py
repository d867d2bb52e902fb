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
    argmax,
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
    while_loop,
    with_value,
)
from tangents.kernels.dense.orthonormal import orthonormalise
from tangents.kernels.dense.triangular import (
    cholesky,
    is_semidefinite,
    solve_cholesky,
    solve_triangular,
)
from tangents.kernels.singularity import faint_share, least_nonzero_eigenvalue, rounding_of_root
from tangents.kernels.units import (
    in_units,
    power_of_two,
    sum_of_logs,
    unit_of_deviation,
    unit_of_variance,
)
from tangents.kernels.xla.lasting import lasting_jvp, valued


class Rooted(NamedTuple):
    """A real covariance, and a root of it that has no derivative. The root may have any width."""

    matrix: Array
    root: Array
    sizes: Array  # each entry of the root is known to within about an epsilon of this

    @classmethod
    def of(cls, matrix: Array, root: Array, is_definite: bool) -> "Rooted":
        """An entry of a singular matrix's root may be the rounding of the rest of its row."""
        beside_row = jnp.where(root != 0, _row_norms(root)[:, None], 0)
        return cls(matrix, root, jnp.abs(root) if is_definite else beside_row)


def _correlations(a: Array) -> tuple[Array, Array]:
    """`a` with a unit diagonal, and its deviations. A row with no variance is zero."""
    a = lax.stop_gradient(a)
    variances = diagonal(a).real
    scale = cast(jnp.where(variances > 0, lax.rsqrt(variances), 0), a.dtype)
    return a * scale[:, None] * scale[None], jnp.sqrt(jnp.maximum(variances, 0))


def is_singular(a: Array, below: float | None = None) -> Array:
    """Whether the correlation matrix has an eigenvalue `below` a limit, by inverse iteration."""
    # Any fixed start will do, as long as no structure makes it orthogonal to a null vector.
    x = cast(jnp.sin(jnp.arange(1, len(a) + 1, dtype=a.real.dtype) ** 1.5)[:, None], a.dtype)
    with jax.debug_nans(False):
        factor = cholesky(_correlations(a)[0])
        for _ in range(2):
            x = solve_cholesky(factor, x / cast(jnp.linalg.norm(x), a.dtype))
        # A factorisation that failed has left NaN, for which this comparison is false.
        return ~(jnp.linalg.norm(x) * (below or least_nonzero_eigenvalue(a)) <= 1)


def pivoted_root(a: Array, least: float | None = None) -> tuple[Array, Array]:
    """A square root of a semidefinite `a`, and a mask of rows on which the others depend.

    This is Cholesky's method, which takes next a row whose unexplained share of variance is large,
    and stops when all are rounding. Taking the first such row, and not the largest, keeps the
    choice from jumping at ties, such as those of the identity.
    """
    correlations, deviations = _correlations(a)
    places = jnp.arange(len(a), dtype=jnp.int32)
    least = least or len(a) ** 0.5 * least_nonzero_eigenvalue(a)

    def eliminate(state: tuple[Array, Array]) -> tuple[Array, Array]:
        root, shares = state
        pivot = argmax((shares >= 0.3 * jnp.max(shares)) & (shares > least))
        here = places == pivot
        column = correlations[:, pivot] - matmul(root, root[pivot].conj()[:, None])[:, 0]
        column *= cast(lax.rsqrt(shares[pivot]), a.dtype)
        shares = jnp.where(here, 0, shares - squared_magnitude(column))
        return jnp.where(here[None], column[:, None], root), shares

    start = jnp.zeros_like(correlations), diagonal(correlations).real
    root = while_loop(lambda state: jnp.max(state[1]) > least, eliminate, start)[0]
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


def has_root(a: Array) -> Array:
    """`is_semidefinite`, skipped if `a` has the plain factor that `any_root` finds anyway."""
    with jax.debug_nans(False):
        failed = jnp.isnan(cholesky(_correlations(a)[0])[0, 0])
        return lax.cond(in_any_member(failed), lambda: is_semidefinite(a), lambda: ~failed)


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


def _root_rounding(root: Array) -> float:
    """For a root that has been through a factorisation and a product."""
    return 2 * rounding_of_root(root, root.shape[1])


def without_rounding(rows: Array, sizes: Array) -> Array:
    """The rows of a root, with zero for each that is no larger than the rounding of its terms.

    Left in, such a row would pass for a tiny variance, and give a density made of rounding. Its
    derivatives are kept.
    """
    is_rounding = jnp.abs(lax.stop_gradient(rows)) <= _root_rounding(rows) * lax.stop_gradient(
        sizes
    )
    return jnp.where(jnp.all(is_rounding, axis=1, keepdims=True), with_value(0.0, rows), rows)


def mapped_root(A: Array, root: Array) -> Array:
    """A times the root of a singular matrix. A row of A in its null space gives exactly zero."""
    sizes = matmul(jnp.abs(A), _row_norms(lax.stop_gradient(root))[:, None])
    return without_rounding(matmul(A, root), sizes)


def independent_rows(root: Array, sizes: Array) -> tuple[Array, Array]:
    """A mask of rows on which the others depend, and whether that is so beyond doubt.

    A norm cannot tell this, since a vague coordinate would hide a precise one. So this is Gaussian
    elimination, which carries the size of each entry's terms. An entry is zero if it is within the
    rounding of that size, and a pivot is in doubt if it is not far above.
    """
    if not root.size:
        return jnp.zeros(len(root), bool), jnp.array(True)
    root, sizes = lax.stop_gradient((root, sizes))
    scale = power_of_two(-unit_of_deviation(jnp.max(sizes, axis=1)), root.dtype)[:, None]
    lost, certain = max(epsilon(root) ** 0.8, _root_rounding(root)), epsilon(root) ** 0.6

    def eliminate(state: tuple[Array, Array], _: None) -> tuple[Any, tuple[Array, Array]]:
        rest, sizes = state
        size = jnp.where(jnp.abs(rest) > lost * sizes, jnp.abs(rest), 0)
        is_certain = size > certain * sizes
        size = jnp.where(is_certain | ~jnp.any(is_certain), size, 0)
        i, j = jnp.divmod(argmax(size), size.shape[1])
        proceed, here = size[i, j] > 0, jnp.arange(len(rest), dtype=i.dtype) == i
        pivot = jnp.where(proceed, rest[i, j], jnp.inf)
        ratios, row = rest[:, j, None] / pivot, rest[i][None]
        moved = jnp.maximum(
            jnp.abs(ratios) * sizes[i][None], sizes[:, j, None] * jnp.abs(row / pivot)
        )
        rest = jnp.where(
            here[:, None] | (jnp.arange(size.shape[1], dtype=j.dtype) == j)[None],
            0,
            rest - ratios * row,
        )
        return (rest, jnp.maximum(sizes, moved)), (here & proceed, ~proceed | is_certain[i, j])

    kept, is_certain = lax.scan(eliminate, (scale * root, scale * sizes), length=min(root.shape))[1]
    return jnp.any(kept, axis=0), jnp.all(is_certain)


def _square(root: Array, matrix: Array) -> Array:
    """A covariance with its value from `root`, and its derivatives from `matrix`."""
    return symmetric_part(valued(matmul(root, root.T), matrix))


def image(x: Rooted, A: Array, noise: Rooted) -> Rooted:
    """The covariance of A x + noise."""
    fixed = lax.stop_gradient(A)
    sizes = matmul(jnp.abs(fixed), x.sizes)
    root = jnp.hstack([without_rounding(matmul(fixed, x.root), sizes), noise.root])
    matrix = _square(root, matmul(matmul(A, x.matrix), A.T) + noise.matrix)
    return Rooted(matrix, root, jnp.hstack([sizes, noise.sizes]))


def holds_image(x: Rooted, A: Array, noise: Rooted, found: Rooted) -> Array:
    """Whether an array can hold the state `found`, one step after `x`, for the steps to come.

    A square A can mix a vague coordinate into a precise one. The root of the image keeps both, but
    its square rounds the precise one away, and the next observation would reveal that. The loss
    does no harm in a coordinate that is not vague beside what the noise adds to it within n steps.
    Nor is it new if `x` already had a direction that was fading away.
    """
    x, A, noise, found = lax.stop_gradient((x, A, noise, found))
    variances, root_u = diagonal(found.matrix), epsilon(A) ** 0.5

    def rank(a: Array, least: float | None = None) -> Array:
        return jnp.sum(pivoted_root(a, least)[1])

    def double(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        added, power = state
        return added + matmul(matmul(power, added), power.T), matmul(power, power)

    def by_ranks(is_vague: Array) -> Array:
        root, sizes = (y[:, : x.root.shape[1]] for y in (found.root, found.sizes))
        real = jnp.sum(independent_rows(jnp.where(is_vague[:, None], root, 0), sizes)[0])
        held = rank(jnp.where(is_vague[:, None] & is_vague[None], found.matrix, 0), faint_share(A))
        return real - held <= rank(x.matrix) - rank(x.matrix, root_u)

    def if_vague(added: Array, check: Any) -> Array:
        is_vague = root_u * variances > diagonal(added)
        has_pair = jnp.sum(is_vague) > 1
        return lax.cond(in_any_member(has_pair), lambda: check(is_vague), lambda: ~has_pair)

    def after_n_steps(_: Array) -> Array:
        start = varying_like(noise.matrix, A), A
        return if_vague(lax.fori_loop(0, len(A).bit_length() + 1, double, start)[0], by_ranks)

    return if_vague(noise.matrix, after_n_steps)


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
        # A deviation may be too small or too large to square.
        unit = jnp.where(kept, unit_of_deviation(jnp.max(jnp.abs(root), axis=1, initial=0)), 0)
        scale, back = (power_of_two(e, root.dtype)[:, None] for e in (-unit, unit))
        basis, factor, inverse = orthonormalise((scale * root).T, (~kept).astype(root.dtype))
        return cls(basis, back * factor, jnp.where(kept[None], (scale * inverse).T, 0))

    def sensitivity(self, sizes: Array) -> Array:
        """The most that a pivot of F moves, relative to itself, as the root moves by its `sizes`.

        It is about 1 / u if a row depends on the others, and the pivot is what rounding left of it.
        """
        return jnp.max(
            jnp.sum(matmul(jnp.abs(self.whitener), sizes) * jnp.abs(self.basis.T), axis=1)
        )

    def apply(self, cov: Array) -> Array:
        return matmul(matmul(self.whitener, cov), self.whitener.T)


def _near_identity(whitened: Array) -> Array:
    return valued(jnp.eye(len(whitened), dtype=whitened.dtype), symmetric_part(whitened))


def _solve_near_identity(a: Array, b: Array) -> Array:
    """a⁻¹ b, for a symmetric `a` whose value is the identity. Only derivatives take any work."""
    a, b = varying_like(a, b), varying_like(b, a)
    return lax.custom_linear_solve(partial(matmul, a), b, lambda _, b: b, symmetric=True)


@lasting_jvp
def _factor_near_identity(a: Array) -> Array:
    """The Cholesky factor of the same, whose value is the identity too."""
    return jnp.where(True, identity_like(a), a)  # batched as `a` is, as in `valued`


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
    mapped = matmul(A, factor)
    total = _Whitened.of(jnp.hstack([mapped, noise.root]), jnp.ones(len(A), bool))
    whitened = valued(total.basis[: factor.shape[1]].T, matmul(total.whitener, mapped))
    moving = _near_identity(matmul(whitened, whitened.T) + total.apply(noise.matrix))
    sizes = jnp.hstack([matmul(jnp.abs(A), jnp.abs(factor)), noise.sizes])
    valid = is_definite | (
        total.sensitivity(lax.stop_gradient(sizes)) * 2 * rounding_of_root(A) < 1
    )
    return nan_unless(
        valid,
        valued(total.fixed_factor, matmul(total.fixed_factor, _factor_near_identity(moving))),
    )


class Regression(NamedTuple):
    """x given z = H x + noise."""

    cov: Array
    predicted: Rooted  # the covariance S of z
    gain: Array  # for z in whitened coordinates
    z: _Whitened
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
        squares = jnp.sum(fixed * _solve_near_identity(self.moving, fixed))
        pivots = diagonal(self.z.fixed_factor) * diagonal(_factor_near_identity(self.moving))
        return -squares / 2 - sum_of_logs(pivots)


def regress(x: Rooted, H: Array, noise: Rooted, kept: Array | None = None) -> Regression:
    """Condition on the `kept` entries of z, which must not depend on each other.

    The derivatives are those of Joseph's update, which factorises only the covariance of z.
    """
    predicted = image(x, H, noise)
    z = _Whitened.of(predicted.root, jnp.ones(len(H), bool) if kept is None else kept)
    width, H, added = x.root.shape[1], matmul(z.whitener, H), z.apply(noise.matrix)
    crossed = valued(matmul(x.root, z.basis[:width]), matmul(x.matrix, H.T))
    moving = _near_identity(matmul(H, crossed) + added)
    gain = _solve_near_identity(moving, crossed.T).T
    # What is left of x is orthogonal to z. A second pass takes out the rounding of the first.
    rest = jnp.pad(x.root, [(0, 0), (0, noise.root.shape[1])])
    for _ in range(2):
        rest -= matmul(matmul(rest, z.basis), z.basis.T)
    left = jnp.eye(len(gain), dtype=gain.dtype) - matmul(gain, H)
    joseph = matmul(matmul(left, x.matrix), left.T) + matmul(matmul(gain, added), gain.T)
    # The rounding of a column that z sees in full is projected away with it.
    unseen = jnp.sqrt(jnp.abs(1 - jnp.sum(z.basis * z.basis, axis=1)) + epsilon(H))[:, None]
    sizes = matmul(x.sizes, unseen[:width])
    sizes += matmul(jnp.abs(matmul(gain, z.whitener)), matmul(predicted.sizes, unseen))
    own, of_noise = without_rounding(rest[:, :width], sizes), rest[:, width:]
    cov = _square(jnp.hstack([own, of_noise]), joseph)

    # Rounding the prior's entries moves the variance of any aᵀx by up to u (|a|ᵀ deviations)². That
    # must be small beside S, and beside each posterior variance that the noise keeps above zero.
    deviations = _row_norms(x.root)[:, None]
    in_z, in_x = (faint_share(left) * matmul(jnp.abs(a), deviations)[:, 0] ** 2 for a in (H, left))
    noisy = _row_norms(of_noise) ** 2 > epsilon(H) ** 0.5 * diagonal(cov)
    noisy &= (
        _row_norms(of_noise)
        > _root_rounding(rest)
        * matmul(jnp.abs(matmul(gain, z.whitener)), _row_norms(noise.root)[:, None])[:, 0]
    )
    outlasts = ~jnp.any(noisy & (in_x > diagonal(cov))) & ~jnp.any(in_z > 1)
    return Regression(cov, predicted, gain, z, moving, outlasts)


def least_norm_regression(x: Rooted, H: Array, noise: Rooted) -> tuple[Array, Array]:
    """The gain and the covariance of x given z, even if entries of z depend on each other.

    A set of them that determines the rest gives one gain. Any other differs from it only on the
    combinations of z that are always zero, and the gain of least norm is zero on those.
    """
    kept, is_certain = independent_rows(*image(x, H, noise)[1:])
    found = regress(x, H, noise, kept)
    whitener, (predicted, seen, _) = found.z.whitener, found.predicted
    crossed = valued(matmul(seen, found.z.basis), matmul(predicted, whitener.T))
    explained = matmul(whitener.T, _solve_near_identity(found.moving, crossed.T))
    null = jnp.where(kept[None], 0, jnp.eye(len(H), dtype=H.dtype) - explained)
    null = orthonormalise(null, kept.astype(H.dtype)).basis
    gain = matmul(found.gain, whitener)
    gain -= matmul(matmul(gain, null), null.T)
    return nan_unless(is_certain, gain), nan_unless(is_certain, found.cov)


def magnifies_rounding(x: Rooted, A: Array, noise: Rooted, gain: Array, least: float) -> Array:
    """Whether a smoother that takes this backward step would magnify its rounding without bound.

    The gain divides by the predicted covariance. That is harmless where a vague start has left it
    ill-conditioned. It is not where a direction is becoming known, since each earlier step then
    magnifies the last one's error again. Such a direction has a share of variance below `least`,
    and either lies that far below what the noise adds to its coordinates, or has a gain whose
    powers grow faster than a trend's do.
    """
    x, A, noise, gain = lax.stop_gradient((x, A, noise, gain))
    predicted = image(x, A, noise)
    whitener = _Whitened.of(predicted.root, independent_rows(*predicted[1:])[0]).whitener
    deviations = _row_norms(predicted.root)
    of_own, of_noise = (
        jnp.sum((whitener * d[None]) ** 2) * least > 1 for d in (deviations, _row_norms(noise.root))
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
