"""Steps that agree with addition to first order, but cannot cross zero.

A relative step s = t / x is kept if it grows x. If it shrinks x, it becomes s / (1 − 2s), which is
never below −½. So x at most halves, however long the step.
"""

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, cast, hermitian_part, matmul
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.matrices.dense.spectral import function_rule


def _bounded(s: Array) -> Array:
    return s / (1 - 2 * jnp.minimum(s, 0))


def step_entries(x: Array, t: Array) -> Array:
    """The step for each entry by itself."""
    inward = cast(jnp.minimum((t / jnp.where(x == 0, 1, x)).real, 0), x.dtype)
    return jnp.where(inward.real > -1e30, x + t / (1 - 2 * inward), x / 2)


def step_matrix(x: Array, t: Array) -> Array:
    """The step for each eigenvalue of L⁻¹ t L⁻ᴴ, where x = L Lᴴ."""
    root = cholesky(hermitian_part(x))
    relative = hermitian_part(solve_triangular(root, adjoint(solve_triangular(root, t))))
    bounded = function_rule(relative, Partial(_bounded))
    return x + hermitian_part(matmul(root, matmul(bounded, adjoint(root))))
