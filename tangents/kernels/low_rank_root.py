"""The square root of U Uᴴ + diag(d) that sampling uses, computed without dividing by √d.

With W = U / √d and M the Cholesky factor of I + WᴴW, the root is R = √d + U (I + M)⁻¹ Wᴴ. W and M
are infinite where d is zero, but K = M⁻ᴴ and B = W K are not: stacked, their columns are
orthonormal. In those terms,

    R = √d + U (I + Kᴴ)⁻¹ Bᴴ        R⁻¹ = √d Σ⁻¹ + B (I + K)⁻¹ Uᴴ Σ⁻¹

`low_rank.split` gives K and B for the rows that it keeps. The others are taken in one at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    add_to_rows,
    adjoint,
    at_least,
    cast,
    epsilon,
    matmul,
    squared_magnitude,
    times,
)
from tangents.kernels.low_rank import Split, split
from tangents.kernels.triangular import invert_triangular


class Root(NamedTuple):
    parts: Split
    deviations: Array  # √d, weighted as `parts` is
    latent_root: Array  # K
    mixer: Array  # B (I + K)⁻¹

    def solve(self, x: Array) -> Array:
        """R⁻¹ x."""
        solved, latent, _ = self.parts.regress(self.parts.weighted(x))
        return times(self.deviations[:, None], solved) + matmul(self.mixer, latent)

    def solve_adjoint(self, x: Array) -> Array:
        """R⁻ᴴ x."""
        solved = self.parts.regress(times(self.deviations[:, None], x)).solved
        return self.parts.weighted(solved + self.parts.gain(matmul(adjoint(self.mixer), x)))


def _sums_before(x: Array) -> Array:
    """For each column, the sum of the columns before it."""
    return jnp.cumsum(jnp.pad(x, [(0, 0), (1, 0)])[:, :-1], axis=1)


def _take_in(rows: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
    """Carlson's update, for the row x of `rows` whose own variance is d.

    It multiplies by the triangular T with T Tᴴ = (I + xᴴx / d)⁻¹, and replaces x by x T / √d. The
    entries of both are products of the partial sums d + |x₁|² + … + |xⱼ|², so none cancels.
    """
    index, d = row
    x = lax.dynamic_slice_in_dim(rows, index, 1)
    squares = squared_magnitude(x)
    partial = d + _sums_before(squares)
    before, after = (cast(jnp.sqrt(s), x.dtype) for s in (partial, partial + squares))
    direction = x / after
    moved = rows * (before / after) - _sums_before(rows * x.conj()) / before * direction
    taken = direction * (cast(jnp.sqrt(d), x.dtype) / before)
    return lax.dynamic_update_slice_in_dim(moved, taken, index, 0), None


@jax.jit  # so that it is traced once for each shape
def root(factor: Array, diag: Array) -> Root:
    parts = split(factor, diag)
    count, identity = len(parts.aside), jnp.eye(factor.shape[1], dtype=factor.dtype)
    sizes = jnp.sum(squared_magnitude(parts.aside_rows), 1) + parts.aside_diag
    sizes = lax.stop_gradient(sizes)
    # The floor is far below rounding. It picks out the limit where the update would be 0 / 0.
    shares = at_least(epsilon(diag) ** 3, parts.aside_diag / sizes)
    rows = jnp.vstack([times(lax.rsqrt(sizes)[:, None], parts.aside_rows), identity])
    if count:
        rows = lax.scan(_take_in, rows, (jnp.arange(count), shares))[0]
    basis = add_to_rows(matmul(parts.basis, rows[count:]), parts.aside, rows[:count])
    latent_root = matmul(parts.latent_root, rows[count:])
    deviations = jnp.sqrt(shares) * jnp.sqrt(sizes)
    deviations = add_to_rows(parts.kept.astype(deviations.dtype), parts.aside, deviations)
    mixer = matmul(basis, invert_triangular(identity + latent_root, lower=False))
    return Root(parts, deviations, latent_root, mixer)
