"""The covariance of A x + noise, where that of x or of the noise may be singular.

Two forms of the algebra each fail at a singular point. Roots have no derivative there, because a
variance that grows from zero moves its root infinitely fast. Covariances have derivatives of every
order, but their sums cancel, and leave rounding where a variance should be zero. So each result
takes its value from roots, which makes it semidefinite, and its derivatives from covariances.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    diagonal,
    epsilon,
    identity_like,
    in_any_member,
    matmul,
    nan_unless,
    symmetric_part,
    varying_like,
)
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.rank import independent_rows, pivoted_root, row_norms, without_rounding
from tangents.kernels.singularity import faint_share, rounding_of_root
from tangents.kernels.units import unit_of_deviation
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.lasting import lasting_jvp, with_known_value


class WithRoot(NamedTuple):
    """A real covariance, and a root of it that has no derivative. The root may have any width."""

    matrix: Array
    root: Array
    sizes: Array  # each entry of the root is known to within about an epsilon of this

    @classmethod
    def of(cls, matrix: Array, root: Array, is_definite: bool) -> "WithRoot":
        """An entry of a singular matrix's root may be the rounding of the rest of its row."""
        beside_row = jnp.where(root != 0, row_norms(root)[:, None], 0)
        return cls(matrix, root, jnp.abs(root) if is_definite else beside_row)


def square_with_derivatives(root: Array, matrix: Array) -> Array:
    """A covariance with its value from `root`, and its derivatives from `matrix`."""
    return symmetric_part(with_known_value(matmul(root, root.T), matrix))


def dense_image(x: WithRoot, A: Array, noise: WithRoot) -> WithRoot:
    """The covariance of A x + noise."""
    fixed = lax.stop_gradient(A)
    sizes = matmul(jnp.abs(fixed), x.sizes)
    root = jnp.hstack([without_rounding(matmul(fixed, x.root), sizes), noise.root])
    matrix = square_with_derivatives(root, matmul(matmul(A, x.matrix), A.T) + noise.matrix)
    return WithRoot(matrix, root, jnp.hstack([sizes, noise.sizes]))


def holds_image(x: WithRoot, A: Array, noise: WithRoot, found: WithRoot) -> Array:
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


class Whitening(NamedTuple):
    """A covariance S, in the fixed coordinates in which its value is the identity.

    A QR factorisation of a root gives S = F Fᵀ without squaring anything, but has no derivative
    where a part of that root vanishes. F⁻¹ S F⁻ᵀ, with F held constant, has all the derivatives.
    """

    basis: Array  # (F⁻¹ root)ᵀ, which is orthonormal
    fixed_factor: Array  # F
    whitener: Array  # F⁻¹

    @classmethod
    def of(cls, root: Array, kept: Array) -> "Whitening":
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


def at_identity(whitened: Array) -> Array:
    return with_known_value(jnp.eye(len(whitened), dtype=whitened.dtype), symmetric_part(whitened))


def solve_at_identity(a: Array, b: Array) -> Array:
    """a⁻¹ b, for a symmetric `a` whose value is the identity. Only derivatives take any work."""
    a, b = varying_like(a, b), varying_like(b, a)
    return lax.custom_linear_solve(partial(matmul, a), b, lambda _, b: b, symmetric=True)


@lasting_jvp
def factor_at_identity(a: Array) -> Array:
    """The Cholesky factor of the same, whose value is the identity too."""
    return jnp.where(True, identity_like(a), a)  # batched as `a` is, as in `with_known_value`


@factor_at_identity.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL solves dL Lᵀ + L dLᵀ = da. As a linear system, it has the higher derivatives too."""
    factor = factor_at_identity(*primals)

    def apply(x: Array) -> Array:
        half = matmul(jnp.tril(x), factor.T)
        return jnp.tril(half + half.T) + jnp.triu(x, 1)

    def solve(_: Any, b: Array) -> Array:
        return b - b * jnp.eye(len(b), dtype=b.dtype) / 2

    return factor, lax.custom_linear_solve(apply, jnp.tril(*tangents), solve, solve)


def factor_of_image(factor: Array, A: Array, noise: WithRoot, is_definite: Array) -> Array:
    """The Cholesky factor of A L Lᵀ Aᵀ + noise, for any noise: all NaN if the sum is singular.

    It cannot be singular if the noise `is_definite`, however vague the state is beside it.
    """
    mapped = matmul(A, factor)
    total = Whitening.of(jnp.hstack([mapped, noise.root]), jnp.ones(len(A), bool))
    whitened = with_known_value(total.basis[: factor.shape[1]].T, matmul(total.whitener, mapped))
    moving = at_identity(matmul(whitened, whitened.T) + total.apply(noise.matrix))
    sizes = jnp.hstack([matmul(jnp.abs(A), jnp.abs(factor)), noise.sizes])
    valid = is_definite | (
        total.sensitivity(lax.stop_gradient(sizes)) * 2 * rounding_of_root(A) < 1
    )
    return nan_unless(
        valid,
        with_known_value(
            total.fixed_factor, matmul(total.fixed_factor, factor_at_identity(moving))
        ),
    )
