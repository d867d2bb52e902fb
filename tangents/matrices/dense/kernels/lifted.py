"""A Cholesky factor for a dense covariance that rounding may have left singular.

A smooth kernel has many eigenvalues that are zero to working precision, and rounding pushes some of
them below zero. Adding enough to the diagonal to cover those would bias every result. So a pivoted
factorisation leaves them out instead. The triangular factor is then taken from that root, beside a
diagonal as small as the matrix's own rounding, which serves only to keep derivatives finite.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, epsilon, in_any_member, matmul, varying_like
from tangents.kernels.linalg.rank import pivoted_root
from tangents.kernels.linalg.triangular import (
    cholesky,
    factor_tangent,
    has_clear_pivots,
    is_semidefinite,
    solve_triangular,
)
from tangents.kernels.singularity import least_definite_eigenvalue, probes
from tangents.kernels.units import in_units, unit_of_variance
from tangents.kernels.xla import lapack
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp


class Lifted(NamedTuple):
    factor: Array
    is_definite: Array  # by more than rounding
    is_semidefinite: Array


def lifted_cholesky(a: Array) -> Lifted:
    """That of one real, symmetric matrix. It has no derivative."""
    unit = unit_of_variance(diagonal(a))
    a = in_units(lax.stop_gradient(a), unit)

    def by_pivoting() -> tuple[Array, Array]:
        root = pivoted_root(a, least_definite_eigenvalue(a))[0]
        lift = jnp.diag(jnp.sqrt(epsilon(a) * jnp.abs(diagonal(a))))
        upper = lapack.triangle(jnp.vstack([root.T, lift]))
        factor = upper.T * jnp.where(diagonal(upper) < 0, -1, 1).astype(a.dtype)[None]
        return jnp.where(is_definite, plain, factor), is_definite | is_semidefinite(a)

    with jax.debug_nans(False):
        plain = cholesky(a)
        is_definite = has_clear_pivots(plain)
        factor, valid = lax.cond(
            in_any_member(~is_definite), by_pivoting, lambda: (plain, is_definite)
        )
    return Lifted(power_of_two(unit, a.dtype)[:, None] * factor, is_definite, valid)


@lasting_jvp
def moving_factor(a: Array, factor: Array) -> Array:
    """The known Cholesky factor of `a`, with derivatives in it."""
    return factor


@moving_factor.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    factor = moving_factor(*primals)
    whitened = solve_triangular(factor, solve_triangular(factor, tangents[0]).T)
    return factor, factor_tangent(factor, whitened)


@lasting_jvp
def moving_root(a: Array, factor: Array) -> Array:
    """The same array, for a result that any root of `a` would give.

    A root that need not stay triangular can move by ½ da L⁻ᵀ. That divides by L once, where the
    Cholesky factor's derivative divides twice, and so it keeps half its digits at a singular `a`.
    """
    return factor


@moving_root.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    root, factor = moving_root(*primals), lax.stop_gradient(primals[1])
    solved = lax.custom_linear_solve(
        partial(matmul, root),
        varying_like(tangents[0], root),
        lambda _, b: solve_triangular(factor, b),
        lambda _, b: solve_triangular(factor.T, b, lower=False),
    )
    return root, solved.T / 2


def without_least_direction(factor: Array, deviations: Array, is_lifted: Array) -> Array:
    """A factor with a pivot of exactly zero, if its least variance `is_lifted` from that.

    Its Gaussian then has no density, as it should not. For the least right singular vector v, the
    result is the factor times that of I − v vᵀ, which has a closed form in the tails of Σ vᵢ².
    """
    balanced = lax.stop_gradient(factor / deviations[:, None])
    v = probes(len(factor), factor.dtype)[:, :1] + 1 / 3
    for is_transposed in (False, True, False):
        v = solve_triangular(balanced.T if is_transposed else balanced, v, lower=not is_transposed)
        v /= jnp.max(jnp.abs(v))
    v = jnp.where(is_lifted & (jnp.abs(v[:, 0]) > epsilon(v)), v[:, 0], 0)
    tails = lax.cumsum(v * v, reverse=True)
    later = jnp.pad(tails[1:], (0, 1))
    pivots = jnp.where(tails > 0, jnp.sqrt(later / jnp.where(tails > 0, tails, 1)), 1)
    weights = jnp.where(later > 0, v * pivots / jnp.where(later > 0, later, 1), 0)
    return matmul(factor, jnp.diag(pivots) - jnp.tril(v[:, None] * weights[None], -1))
