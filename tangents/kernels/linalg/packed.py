"""Many small positive definite systems, side by side.

Each is one column of an array, so that arithmetic on an entry runs along all of them at once. A
matrix is its lower triangle, row after row.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, nan_unless, varying_like
from tangents.kernels.indexing import add_at, take
from tangents.kernels.linalg.triangular import cholesky, solve_cholesky
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp


def _places(width: int) -> np.ndarray:
    """Where each entry of a whole matrix is in its triangle."""
    rows, columns = np.indices((width, width))
    return np.maximum(rows, columns) * (np.maximum(rows, columns) + 1) // 2 + np.minimum(
        rows, columns
    )


def _portable_solve(triangles: Array, b: Array) -> list[Array]:
    matrices = jnp.moveaxis(take(triangles, _places(len(b)), axis=0), 2, 0)
    factors = cholesky(matrices)
    is_clear = diagonal(factors) ** 2 > least_nonzero_eigenvalue(b) * diagonal(matrices)
    return [
        nan_unless(
            jnp.all(is_clear, axis=1)[None], solve_cholesky(factors, b.T[..., None])[..., 0].T
        )
    ]


_solve = Kernel("packed_solve", "tc,wc->wc", _portable_solve)


@lasting_jvp
def solve_packed(triangles: Array, b: Array) -> Array:
    """Each solution, or NaN where a matrix is not definite by more than rounding."""
    return _solve(triangles, b)[0]


@solve_packed.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """dx = K⁻¹ (db − dK x), so no factorisation is differentiated."""
    triangles, x = primals[0], solve_packed(*primals)
    return x, lax.custom_linear_solve(
        partial(_multiply, triangles),
        varying_like(tangents[1] - _multiply(tangents[0], x), triangles),
        lambda _, b: _solve(triangles, b)[0],
        symmetric=True,
    )


def _multiply(triangles: Array, x: Array) -> Array:
    """Its transpose in the triangles is then two gathers, where another form would scatter."""
    rows, columns = np.tril_indices(len(x))
    halves = triangles * np.where(rows == columns, 0.5, 1).astype(x.dtype)[:, None]
    found = add_at(jnp.zeros_like(x), rows, halves * take(x, columns, axis=0))
    return add_at(found, columns, halves * take(x, rows, axis=0))
