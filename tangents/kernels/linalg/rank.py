"""The rank and the roots of a dense covariance that may be singular."""

from functools import partial
from typing import Any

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
    in_any_member,
    matmul,
    squared_magnitude,
    varying_like,
    while_loop,
    with_value,
)
from tangents.kernels.linalg.triangular import (
    cholesky,
    is_semidefinite,
    solve_cholesky,
    solve_triangular,
)
from tangents.kernels.singularity import (
    generic_column,
    largest_eigenvalue,
    least_nonzero_eigenvalue,
    rounding_of_root,
)
from tangents.kernels.units import in_units, unit_of_deviation, unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.kernel import Kernel


def _correlations(a: Array) -> tuple[Array, Array]:
    """`a` with a unit diagonal, and its deviations. A row with no variance is zero."""
    a = lax.stop_gradient(a)
    variances = diagonal(a).real
    scale = cast(jnp.where(variances > 0, lax.rsqrt(variances), 0), a.dtype)
    return a * scale[:, None] * scale[None], jnp.sqrt(jnp.maximum(variances, 0))


def is_singular(a: Array, below: float | None = None) -> Array:
    """Whether the correlation matrix has an eigenvalue `below` a limit, by inverse iteration."""
    start = varying_like(generic_column(len(a), a.dtype), a)
    with jax.debug_nans(False):
        solve = partial(solve_cholesky, cholesky(_correlations(a)[0]))
        largest = largest_eigenvalue(solve, start, unroll=True)
        # A factorisation that failed has left NaN, for which this comparison is false.
        return ~(largest * (below or least_nonzero_eigenvalue(a)) <= 1)


def pivoted_root(a: Array, least: float | None = None) -> tuple[Array, Array]:
    """A square root of a semidefinite `a`, and a mask of rows on which the others depend.

    This is Cholesky's method, which takes next a row whose unexplained share of variance is large,
    and stops when all are rounding. Taking the first such row, and not the largest, keeps the
    choice from jumping at ties, such as those of the identity.
    """
    least = least or len(a) ** 0.5 * least_nonzero_eigenvalue(a)
    root, kept = _pivoted_root(lax.stop_gradient(a), jnp.array(least, jnp.finfo(a.dtype).dtype))
    return root, kept


def _portable_pivoted_root(a: Array, least: Array) -> tuple[Array, Array]:
    correlations, deviations = _correlations(a)
    places = jnp.arange(len(a), dtype=jnp.int32)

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


def _portable_root(a: Array) -> tuple[Array, Array]:
    correlations, deviations = _correlations(a)
    with jax.debug_nans(False):
        factor = cholesky(correlations)
        is_close = ~jnp.all(diagonal(factor).real > epsilon(a) ** 0.125)
        plain, failed = cast(deviations, a.dtype)[:, None] * factor, jnp.any(jnp.isnan(factor[:1]))
        pivoted = lambda: jnp.where(is_close, pivoted_root(a)[0], plain)  # noqa: E731
        return (
            lax.cond(in_any_member(is_close), pivoted, lambda: plain),
            lax.cond(in_any_member(failed), lambda: is_semidefinite(a), lambda: ~failed),
        )


_pivoted_root = Kernel("dense_pivoted_root", "nn,->nn,?n", _portable_pivoted_root)
_root = Kernel("dense_root", "nn->nn,?", _portable_root)


def any_root(a: Array) -> Array:
    """A square root of a semidefinite `a`. Far from a singular one, that needs no pivoting."""
    return _root(lax.stop_gradient(a))[0]


def has_root(a: Array) -> Array:
    """`is_semidefinite`, skipped if `a` has the plain factor that `any_root` finds anyway."""
    return _root(lax.stop_gradient(a))[1]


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


def row_norms(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x * x, axis=1))


def rounding_of_product(root: Array) -> float:
    """For a root that has been through a factorisation and a product."""
    return 2 * rounding_of_root(root, root.shape[1])


def without_rounding(rows: Array, sizes: Array) -> Array:
    """The rows of a root, with zero for each that is no larger than the rounding of its terms.

    Left in, such a row would pass for a tiny variance, and give a density made of rounding. Its
    derivatives are kept.
    """
    is_rounding = jnp.abs(lax.stop_gradient(rows)) <= rounding_of_product(rows) * lax.stop_gradient(
        sizes
    )
    return jnp.where(jnp.all(is_rounding, axis=1, keepdims=True), with_value(0.0, rows), rows)


def mapped_root(A: Array, root: Array) -> Array:
    """A times the root of a singular matrix. A row of A in its null space gives exactly zero."""
    sizes = matmul(jnp.abs(A), row_norms(lax.stop_gradient(root))[:, None])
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
    lost, certain = max(epsilon(root) ** 0.8, rounding_of_product(root)), epsilon(root) ** 0.6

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
