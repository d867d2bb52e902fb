"""Solves and determinants of general matrices, by LU.

JAX's own solve can deadlock in a batch (see `lapack.py`), so these use our triangular solve.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, promote, varying_like
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.kernels.units import in_units, sum_of_logs, unit_of_matrix
from tangents.kernels.xla import lapack
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp


def solve(a: Array, b: Array) -> Array:
    """`a⁻¹ b` for one matrix and `b` of shape `(n, k)`."""
    a, b = promote(a, b)
    if len(a) == 0:
        return b
    # Pivoting picks the largest entry, which is the right choice only if all have the same units.
    unit = unit_of_matrix(a)
    scale = power_of_two(-unit, a.dtype)[:, None]
    a, b = in_units(a, unit), scale * b
    packed, _, order = lapack.lu(a)
    lower, upper = jnp.tril(packed, -1) + jnp.eye(len(a), dtype=a.dtype), jnp.triu(packed)

    def forward(_: object, b: Array) -> Array:
        return solve_triangular(upper, solve_triangular(lower, b[order]), lower=False)

    def transposed(_: object, b: Array) -> Array:
        x = solve_triangular(lower.T, solve_triangular(upper.T, b), lower=False)
        return x[jnp.argsort(order)]

    b = varying_like(b, a)
    return scale * lax.custom_linear_solve(lambda x: matmul(a, x), b, forward, transposed)


def invert(a: Array) -> Array:
    return solve(a, jnp.eye(len(a), dtype=a.dtype))


@lasting_jvp
def logdet(a: Array) -> Array:
    """log |det a| for one matrix."""
    unit = unit_of_matrix(a)
    units = power_of_two(unit, a.dtype)
    return sum_of_logs(jnp.hstack([diagonal(lapack.lu(in_units(a, unit))[0]), units, units]))


@logdet.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return logdet(*primals), jnp.sum(invert(*primals).T * tangents[0]).real


@partial(lasting_jvp, static=1)
def pseudoinverse(rtol: float, a: Array) -> Array:
    """That of one real matrix. Singular values below `rtol` of the largest count as zero."""
    left, values, right = lapack.svd(a)
    kept = values > rtol * jnp.max(values, initial=0)
    return matmul(right.T * jnp.where(kept, 1 / jnp.where(kept, values, 1), 0)[None], left.T)


@pseudoinverse.defjvp
def _(rtol: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Golub and Pereyra's formula, for changes that keep the rank."""
    (a,), (da,) = primals, tangents
    p = pseudoinverse(rtol, a)
    beyond_range = da.T - matmul(matmul(da.T, a), p)
    beyond_rows = da.T - matmul(matmul(p, a), da.T)
    within = matmul(matmul(p, da), p)
    return p, matmul(matmul(p, p.T), beyond_range) + matmul(matmul(beyond_rows, p.T), p) - within
