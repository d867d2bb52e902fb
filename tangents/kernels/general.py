"""Solves and determinants of general matrices, by LU on the triangular solve that cannot hang."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels import lapack
from tangents.kernels.arrays import diagonal, matmul, promote
from tangents.kernels.triangular import solve_triangular


def solve(a: Array, b: Array) -> Array:
    """`a⁻¹ b` for one matrix and `b` of shape `(n, k)`."""
    a, b = promote(a, b)
    if len(a) == 0:
        return b
    packed, _, order = lapack.lu(a)
    lower, upper = jnp.tril(packed, -1) + jnp.eye(len(a), dtype=a.dtype), jnp.triu(packed)

    def forward(_: object, b: Array) -> Array:
        return solve_triangular(upper, solve_triangular(lower, b[order]), lower=False)

    def transposed(_: object, b: Array) -> Array:
        x = solve_triangular(lower.T, solve_triangular(upper.T, b), lower=False)
        return x[jnp.argsort(order)]

    b = b * jnp.ones_like(a[:1, :1])  # under `shard_map`, b must vary wherever a does
    return lax.custom_linear_solve(lambda x: matmul(a, x), b, forward, transposed)


def invert(a: Array) -> Array:
    return solve(a, jnp.eye(len(a), dtype=a.dtype))


@jax.custom_jvp
def logdet(a: Array) -> Array:
    """log |det a| for one matrix."""
    return jnp.sum(jnp.log(jnp.abs(diagonal(lapack.lu(a)[0]))))


logdet.defjvps(lambda da, _, a: jnp.sum(invert(a).T * da).real)
