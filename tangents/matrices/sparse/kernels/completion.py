"""The diagonal that gives a sparse matrix's Cholesky factor the pivots that are asked for.

Any entries off the diagonal, with any positive pivots, make exactly one positive definite matrix.
So these are free parameters for a pattern, whatever its fill.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul
from tangents.kernels.indexing import take
from tangents.kernels.linalg.triangular import factor_tangent, solve_triangular
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.sparse.kernels.fronts import Analysis, Group
from tangents.matrices.sparse.kernels.multifrontal import by_coordinate, eliminate, staged


@lasting_jvp
def _factor_with(pivots: Array, a: Array) -> Array:
    """A batch of factors L with these pivots, whose L Lᵀ equal `a` off the diagonal."""
    rows = jnp.arange(a.shape[-1])[None]

    def add_column(factor: Array, j: Array) -> tuple[Array, None]:
        rest = a[..., j] - jnp.sum(factor * factor[:, j, None], axis=-1)
        column = jnp.where(rows > j, rest / pivots[:, j, None], jnp.where(rows == j, pivots, 0))
        return factor.at[..., j].set(column), None

    return lax.scan(add_column, jnp.zeros_like(a * pivots[..., None]), rows[0])[0]


@_factor_with.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Autodiff of the loop would store every step, so this finds how the diagonal of L Lᵀ moves.

    With W = L⁻¹, the diagonal of W d(L Lᵀ) Wᵀ is twice the pivots' relative change. That is a
    triangular system, with the squares of W's entries for its matrix.
    """
    factor, (d_pivots, da) = _factor_with(*primals), tangents
    inverse = solve_triangular(factor, jnp.eye(factor.shape[-1], dtype=da.dtype))
    whitened = matmul(matmul(inverse, da), inverse.mT)
    lacking = 2 * d_pivots / primals[0] - diagonal(whitened)
    change = solve_triangular(inverse * inverse, lacking[..., None])
    return factor, factor_tangent(factor, whitened + matmul(inverse, change * inverse.mT))


@staged
def diagonal_for(analysis: Analysis, values: Array, pivots: Array) -> Array:
    """The diagonal, for `values` that are zero on it."""
    pivots = jnp.append(pivots, jnp.ones_like(pivots[:1]))  # for padding

    def step(group: Group, corner: Array, side: Array) -> tuple[Array, Array]:
        factor = _factor_with(take(pivots, group.pivots), corner)
        above = solve_triangular(factor, side.mT)
        # The corner's diagonal holds what the earlier columns subtract, so that is added back.
        return jnp.sum(factor * factor, axis=-1) - diagonal(corner), matmul(above.mT, above)

    return by_coordinate(analysis, eliminate(analysis, values, step))
