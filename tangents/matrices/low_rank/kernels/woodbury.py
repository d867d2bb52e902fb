"""A factorisation of Σ = U Uᴴ + diag(d) that stays accurate as d falls to zero, in O(n k²).

Woodbury's formula divides by d, so its error grows with 1 / d even where Σ is well conditioned.
But at most k entries of d can lie below Σ's smallest eigenvalue. Those rows are set aside, and
Woodbury's formula is used on the rows that are kept.

Think of Σ as the covariance of x = U z + √d ε, for standard normal z and ε. Each row is first
multiplied by a weight, 1 / √d if it is kept and about 1 / √Σᵢᵢ if not, which removes the units.
With W for the weighted rows of U:

1. Given the kept rows, z has covariance K Kᴴ = (I + W_keptᴴ W_kept)⁻¹. Write B = W_kept K.
2. Given the kept rows, the others have covariance T = X Xᴴ + d_aside, where X = W_aside K. Nothing
   is subtracted. Write J Jᴴ = T⁻¹ and Y = Xᴴ J.

Both steps are QR factorisations, so no condition number is squared. With E for the columns of the
identity at the rows set aside, and Z = E J − B Y, the weighted inverse is I_kept − B Bᴴ + Z Zᴴ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import (
    add_to_rows,
    adjoint,
    cast,
    diagonal,
    matmul,
    nan_unless,
    squared_magnitude,
    take_rows,
    times,
)
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.singularity import rounding_of_root
from tangents.kernels.units import inverse_root, sum_of_logs
from tangents.kernels.xla.kernel import Kernel


class Fit(NamedTuple):
    in_basis: Array  # K⁻¹ z
    solved_aside: Array
    latent: Array  # z
    squares: Array  # of z, and of ε in the rows set aside


class Solution(NamedTuple):
    solved: Array  # Σ⁻¹ x, weighted
    latent: Array  # Uᴴ Σ⁻¹ x
    squares: Array  # xᴴ Σ⁻¹ x for each column


class Split(NamedTuple):
    """The factorisation. Its methods take and give weighted arrays unless they say otherwise."""

    kept: Array  # a mask over the rows
    aside: Array  # the indices of the others
    pivots: Array  # 1 / weights²
    weights: Array  # NaN unless Σ is valid
    basis: Array  # B, which is zero in the rows set aside
    latent_root: Array  # K
    aside_rows: Array  # X
    aside_diag: Array
    aside_basis: Array  # Y
    aside_factor: Array  # J⁻ᴴ
    aside_inverse: Array  # J
    weighted_logdet: Array

    def weighted(self, x: Array) -> Array:
        return times(self.weights[:, None], x)

    def logdet(self) -> Array:
        """log det Σ, for Σ as it was given, before it was weighted."""
        return self.weighted_logdet + sum_of_logs(self.pivots)

    def fit(self, from_kept: Array, x_aside: Array) -> Fit:
        """The k × k work of `regress`, given `from_kept` = Bᴴ x and the rows of x set aside."""
        surprise = matmul(adjoint(self.aside_inverse), x_aside - matmul(self.aside_rows, from_kept))
        from_all = from_kept + matmul(self.aside_basis, surprise)
        aside, latent = matmul(self.aside_inverse, surprise), matmul(self.latent_root, from_all)
        in_aside = self.aside_diag[:, None] * squared_magnitude(aside)
        return Fit(
            from_all, aside, latent, jnp.sum(in_aside, 0) + jnp.sum(squared_magnitude(latent), 0)
        )

    def solved(self, x: Array, fit: Fit) -> Array:
        """Σ⁻¹ x. In the kept rows it is the residual, ε."""
        residual = jnp.where(self.kept[:, None], x - matmul(self.basis, fit.in_basis), 0)
        return add_to_rows(residual, self.aside, fit.solved_aside)

    def regress(self, x: Array) -> Solution:
        """The most likely z and ε for each column of `x`."""
        fit = self.fit(matmul(adjoint(self.basis), x), take_rows(x, self.aside))
        solved = self.solved(x, fit)
        # Woodbury's formula gives xᴴ Σ⁻¹ x as a difference, which cancels when U dwarfs d. The same
        # number is ‖z‖² + ‖ε‖² at the most likely z and ε, and that has no negative term.
        in_kept = jnp.sum(jnp.where(self.kept[:, None], squared_magnitude(solved), 0), 0)
        return Solution(solved, fit.latent, in_kept + fit.squares)

    def gain_terms(self, coefficients: Array | None = None) -> tuple[Array, Array]:
        """C and D, for which `gain` is B C in the kept rows, and D in the rows set aside."""
        right = adjoint(self.latent_root)
        right = right if coefficients is None else matmul(right, coefficients)
        seen = matmul(adjoint(self.aside_basis), right)
        return right - matmul(self.aside_basis, seen), matmul(self.aside_inverse, seen)

    def gain(self, coefficients: Array | None = None) -> Array:
        """Σ⁻¹ U, or its product with `coefficients`, with none of a solve's cancellation."""
        in_basis, aside = self.gain_terms(coefficients)
        return add_to_rows(matmul(self.basis, in_basis), self.aside, aside)

    def added_factor(self) -> Array:
        """Z, of the inverse's term Z Zᴴ."""
        return add_to_rows(-matmul(self.basis, self.aside_basis), self.aside, self.aside_inverse)

    def inverse_diagonal(self) -> Array:
        added = jnp.sum(squared_magnitude(self.added_factor()), 1)
        return jnp.where(self.kept, 1 - jnp.sum(squared_magnitude(self.basis), 1), 0) + added


def _places_of_smallest(scores: Array, *, k: int) -> list[Array]:
    """One at a time, since `top_k` would gather an axis that is sharded."""
    places, largest = jnp.arange(len(scores), dtype=jnp.int32), jnp.finfo(scores.dtype).max

    def pick(scores: Array, _: None) -> tuple[Array, Array]:
        place = jnp.min(
            places, where=scores == jnp.min(scores, initial=jnp.inf), initial=len(scores)
        )
        return jnp.where(places == place, jnp.inf, scores), place

    return [lax.scan(pick, jnp.fmin(scores, largest), length=k)[1]]


_smallest_kernel = Kernel("places_of_smallest", "n->#k", _places_of_smallest)


def _smallest(scores: Array, count: int) -> tuple[Array, Array]:
    """A mask that leaves out the `count` smallest scores, and their indices."""
    (indices,) = _smallest_kernel(lax.stop_gradient(scores), k=count)
    # The zeros give the places the sharding of the scores.
    places = jnp.arange(len(scores), dtype=jnp.int32) + jnp.zeros_like(scores, jnp.int32)
    return jnp.all(places[:, None] != indices[None], axis=1), indices


def _split_by(scores: Array, factor: Array, diag: Array, variances: Array) -> Split:
    rank = factor.shape[1]
    kept, aside = _smallest(scores, min(factor.shape))
    pivots = jnp.where(kept, diag, variances)
    weights = inverse_root(pivots)
    first = orthonormalise(
        times(jnp.where(kept, weights, 0)[:, None], factor), jnp.ones(rank, diag.dtype)
    )
    aside_weights = take_rows(weights, aside)
    aside_rows = matmul(times(aside_weights[:, None], take_rows(factor, aside)), first.inverse)
    aside_diag = take_rows(diag, aside) * aside_weights * aside_weights
    second = orthonormalise(adjoint(aside_rows), aside_diag)
    # A row with d = 0 owes its pivot to U alone. If that pivot is no larger than its rounding
    # error, the row depends on the others, and Σ is singular.
    first_pivots, second_pivots = (diagonal(step.factor).real for step in (first, second))
    rounding = rounding_of_root(diag) * jnp.sqrt(jnp.sum(squared_magnitude(aside_rows), 1))
    logdet = 2 * (jnp.sum(jnp.log(first_pivots)) + jnp.sum(jnp.log(second_pivots)))
    valid = jnp.all((aside_diag > 0) | (second_pivots > rounding)) & jnp.isfinite(logdet)
    valid &= jnp.all((diag >= 0) & (pivots > 0) & jnp.isfinite(variances))
    return Split(
        kept,
        aside,
        pivots,
        nan_unless(valid, weights),
        first.basis,
        first.inverse,
        aside_rows,
        aside_diag,
        second.basis,
        second.factor,
        second.inverse,
        nan_unless(valid, logdet),
    )


def _variances(factor: Array, diag: Array) -> Array:
    return lax.stop_gradient(jnp.sum(squared_magnitude(factor), 1) + diag)


@jax.jit  # so that it is traced once for each shape
def split(factor: Array, diag: Array) -> Split:
    """Factorise U Uᴴ + diag, setting aside the rows in which `diag` is the smallest share."""
    variances = _variances(factor, diag.real)
    return _split_by(diag.real / variances, factor, diag.real, variances)


@jax.jit
def split_for_entries(factor: Array, diag: Array) -> Split:
    """The same, chosen so that each entry of Σ⁻¹ is accurate beside its own two variances.

    A kept row's entries have an error of u / dᵢ, which may dwarf Σ⁻¹ᵢᵢ: think of the one
    well-measured coordinate of a vague prior. The products dᵢ Σ⁻¹ᵢᵢ lie in [0, 1] and add up to at
    least n − k, so once the k smallest are set aside, the rest are at least 1 / (k + 1).
    """
    if factor.shape[1] >= len(factor):  # every row is set aside anyway
        return split(factor, diag)
    diag = diag.real
    rough = split(*lax.stop_gradient((factor, diag)))
    shares = rough.inverse_diagonal() * (diag / rough.pivots)
    return _split_by(shares, factor, diag, _variances(factor, diag))


def logdet_gradient(factor: Array, diag: Array) -> tuple[Array, Array]:
    """The gradient of log det Σ in U and in d."""
    parts = split(factor, diag)
    in_diag = parts.inverse_diagonal() * parts.weights * parts.weights
    return 2 * parts.weighted(parts.gain()).conj(), cast(in_diag, diag.dtype)


class Density(NamedTuple):
    value: Array  # without its constant
    solved: Array  # a = Σ⁻¹ x
    latent: Array  # Uᵀ a
    gain: Array  # Σ⁻¹ U
    inverse_diagonal: Array


def density_terms(x: Array, factor: Array, diag: Array) -> Density:
    """log N(x; 0, Σ) for a real Σ, with what its gradients are made of, from one factorisation."""
    parts = split(factor, diag)
    found = parts.regress(parts.weighted(x[:, None]))
    return Density(
        -(found.squares[0] + parts.logdet()) / 2,
        parts.weighted(found.solved)[:, 0],
        found.latent[:, 0],
        parts.weighted(parts.gain()),
        parts.inverse_diagonal() * parts.weights * parts.weights,
    )
