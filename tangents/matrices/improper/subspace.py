"""A proper Gaussian, held to a subspace and then released along a few directions.

An improper precision Q is made definite by anchors: Q′ = Q + Vᵀ V, for a V of few rows. That keeps
its structure, so Σ = Q′⁻¹ can be applied and updated as any covariance can. The Gaussian that is
meant comes back exactly, in two steps of low rank.

1. Hold it to A x = 0. With A Σ Aᵀ = L Lᵀ and K = Σ Aᵀ L⁻ᵀ, that leaves Σ − K Kᵀ.
2. Take the anchors out. With Y = (Σ − K Kᵀ) Vᵀ, I − V Y = C Cᵀ and Z = Y C⁻ᵀ, that adds Z Zᵀ.

If B is an orthonormal basis of the subspace, det(Bᵀ Q B) is det Q′ (det L det C)² / det(A Aᵀ).
"""

from collections.abc import Callable
from math import log, pi
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import diagonal, matmul, nan_unless, stack, symmetric_part, with_value
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.rank import is_singular
from tangents.kernels.linalg.triangular import cholesky, solve_triangular
from tangents.kernels.singularity import least_nonzero_eigenvalue, least_share_with_digits
from tangents.kernels.units import sum_of_logs


def _factor(a: Array) -> tuple[Array, Array]:
    """A Cholesky factor of any size, even 0, and the logarithm of its determinant."""
    if not len(a):
        return a, jnp.zeros((), a.dtype)
    factor = cholesky(symmetric_part(a))
    return factor, sum_of_logs(diagonal(factor))


def row_basis(rows: Array, inert: Array | None = None) -> tuple[Array, Array, Array]:
    """Orthonormal columns that span the rows, ½ log det(A Aᵀ), and whether they are independent."""
    if not len(rows):
        return rows.T, jnp.zeros((), rows.dtype), jnp.array(True)
    basis, factor, _ = orthonormalise(
        rows.T, jnp.zeros_like(rows[:, 0]) if inert is None else inert
    )
    floors = least_nonzero_eigenvalue(rows) ** 0.5 * jnp.linalg.norm(
        lax.stop_gradient(factor), axis=1
    )
    return basis, sum_of_logs(diagonal(factor)), jnp.all(diagonal(factor) > floors)


class Subspace(NamedTuple):
    rows: Array  # A
    released: Array  # V
    factor: Array  # L
    removed: Array  # K
    slack: Array  # C
    added: Array  # Z
    # Angles and distances are measured in units of about each coordinate's deviation, as a column.
    units: Array
    basis: Array  # orthonormal, of the rows of A in those units
    # What turns log det Σ into the number that a density on the subspace has in its place.
    correction: Array
    valid: Array

    @classmethod
    def of(
        cls,
        apply: Callable[[Array], Array],
        rows: Array,
        released: Array,
        units: Array | None = None,
        used: Array | None = None,
    ) -> "Subspace":
        """`apply` multiplies by Σ. Rows that are not `used` must be zero."""
        r = len(rows)
        inert = jnp.zeros(r, rows.dtype) if used is None else (~used).astype(rows.dtype)
        crossed, pulled = jnp.split(apply(jnp.vstack([rows, released]).T), [r], axis=1)
        seen = matmul(rows, crossed) + jnp.diag(inert)
        factor, of_factor = _factor(seen)
        removed = solve_triangular(factor, crossed.T).T
        pulled -= matmul(removed, matmul(removed.T, released.T))
        slack, of_slack = _factor(
            jnp.eye(len(released), dtype=rows.dtype) - matmul(released, pulled)
        )
        units = jnp.ones(rows.shape[1], rows.dtype) if units is None else units
        (basis, _, valid), of_rows = row_basis(rows * units[None], inert), row_basis(rows, inert)[1]
        correction = 2 * (of_rows - of_factor - of_slack) - jnp.sum(1 - inert) * log(2 * pi)
        valid &= jnp.isfinite(correction) & (~is_singular(seen) if r > 1 else True)
        if len(released):
            valid &= jnp.all(diagonal(slack) ** 2 > least_share_with_digits(rows))
        added = solve_triangular(slack, pulled.T).T
        return cls(
            rows,
            released,
            factor,
            removed,
            slack,
            added,
            units[:, None],
            basis,
            nan_unless(valid, correction),
            valid,
        )

    def projected(self, x: Array) -> Array:
        """Columns that lie in the subspace, without the rounding that took them out of it."""
        return x - self.units * matmul(self.basis, matmul(self.basis.T, x / self.units))

    def along(self, x: Array) -> Array:
        """Columns of weights, without the part that gives zero for every point of the subspace."""
        return x - matmul(self.basis, matmul(self.basis.T, x * self.units)) / self.units

    def held(self, x: Array) -> tuple[Array, Array]:
        """A mean or a draw after step 1, and how far off it was, in deviations."""
        miss = solve_triangular(self.factor, matmul(self.rows, x))
        return x - matmul(self.removed, miss), miss

    def mean(self, x: Array) -> tuple[Array, Array]:
        """A mean of the proper Gaussian after both steps, and what they add to −2 log evidence."""
        x, miss = self.held(x)
        pull = solve_triangular(self.slack, matmul(self.released, x))
        return self.projected(x + matmul(self.added, pull)), jnp.sum(miss * miss, 0) - jnp.sum(
            pull * pull, 0
        )


def offset_within(rows: Array, units: Array, x: Array, mean: Array) -> tuple[Array, Array]:
    """x − `mean` as a column, and whether x is further from the subspace than rounding explains.

    The offset has the derivatives of its orthogonal projection, so a gradient lies in the subspace.
    """
    offset, basis = (x - mean)[:, None], row_basis(lax.stop_gradient(rows) * units[None])[0]
    miss = lax.stop_gradient(matmul(basis.T, offset / units[:, None]))
    size = jnp.linalg.norm(lax.stop_gradient(stack([x, mean]) / units[None]), axis=1).sum()
    plain = row_basis(rows)[0]
    moving = offset - matmul(plain, matmul(plain.T, offset))
    within = with_value(offset - units[:, None] * matmul(basis, miss), moving)
    return within, jnp.linalg.norm(miss) > 2 * least_nonzero_eigenvalue(x) * size
