"""The mean and the evidence of a posterior whose precision is the sum Q + G, where G = Hᵀ R⁻¹ H.

The evidence holds log det (Q + G) − log det Q + log det R. As a prior variance vanishes, the first
two grow alike, and as the noise vanishes, so do the first and the third. Their gradients would then
cancel. So each matrix is differentiated in units that move with its diagonal, and what the units
add is summed in a form that subtracts nothing. The units have the value 1, so no factor changes.

For the noise, that needs a diagonal H. With any other, the gradient in it is NaN once it has
cancelled to rounding.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import flatten, held_fixed
from tangents.inference.conditioning.evidence import zero_unless_cancelled
from tangents.inference.conditioning.observation import Observation
from tangents.kernels.arrays import epsilon, varying_like, with_value
from tangents.kernels.singularity import largest_eigenvalue, least_share_with_digits, probes
from tangents.kernels.units import at_one, inverse_root, quotient
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.factorised import AbstractFactorised
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.covariance.density import normalising_constant
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.status import Fault
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.pairs import congruent
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.forms import balanced_squares
from tangents.matrices.improper.directions import SingularPrecision
from tangents.matrices.inverse import inverted, precision_of
from tangents.matrices.sparse.factor import FactorisedSparse
from tangents.matrices.sparse.symmetric import SparseSymmetric

# Forming Hᵀ R⁻¹ H squares the condition number. This many steps of refinement mend the mean.
REFINEMENTS = 2
TOO_VAGUE = Fault(
    "The posterior's precision is singular to rounding: the observations leave some direction "
    "open, and the prior is too vague to fix it. Tighten the prior, or use float64."
)
TOO_STRONG = Fault(
    "Rounding would decide the posterior: the data are so much stronger than the prior that this "
    "precision cannot hold the directions which they leave open. Use float64.",
    TangentError,
)


class Added(NamedTuple):
    posterior: Conditional
    apply: Callable[[Array], Array]  # multiplies by its covariance, through the same factor
    valid: Array  # whether the sum is definite


class _Sum(NamedTuple):
    prior: AbstractMatrix  # Q⁻¹, factorised
    precision: AbstractMatrix  # Q
    gained: AbstractMatrix  # G
    add: Callable[[AbstractMatrix, AbstractMatrix], AbstractMatrix]
    solved: AbstractMatrix  # (Q + G)⁻¹, factorised
    H: AbstractMatrix
    noise: AbstractMatrix  # R, factorised
    curvature: AbstractMatrix | None
    is_normalised: bool  # whether the caller has already put Q in units that move with it

    @property
    def is_entrywise(self) -> bool:
        are_diagonal = self.H.matrix_traits.diagonal and self.noise.matrix_traits.diagonal
        return are_diagonal and self.curvature is None

    def shift(self, surprise: Array) -> Array:
        if self.is_entrywise:
            return self._entrywise_shift(surprise)
        back = self.H.transpose()
        x = self.solved.matmul_columns(back.matmul_columns(self.noise.solve_columns(surprise)))
        if self.H.matrix_traits.diagonal:
            return x
        fixed, data = held_fixed(self), lax.stop_gradient(surprise)

        def refine(_: int, x: Array) -> Array:
            seen = fixed.H.matmul_columns(x)
            seen = seen if fixed.curvature is None else fixed.curvature.matmul_columns(seen)
            pull = fixed.H.transpose().matmul_columns(fixed.noise.solve_columns(data - seen))
            return x + fixed.solved.matmul_columns(pull - fixed.precision.matmul_columns(x))

        return with_value(lax.fori_loop(0, REFINEMENTS, refine, lax.stop_gradient(x)), x)

    def _entrywise_shift(self, surprise: Array) -> Array:
        """It is differentiated as the solution of (R Q + H²) x = H y, which holds no R⁻¹."""
        h, r = self.H.diagonal()[:, None], self.noise.diagonal()[:, None]
        solve = self.solved.matmul_columns
        return lax.custom_linear_solve(
            lambda x: r * self.precision.matmul_columns(x) + h * h * x,
            varying_like(h * surprise, solve(surprise)),
            lambda _, b: solve(b / r),
            lambda _, b: solve(b) / r,
        )

    def _squares(self, surprise: Array) -> Array:
        """yᵀ (H Q⁻¹ Hᵀ + R)⁻¹ y, as the sum of the noise's term and the prior's at the mean."""
        y, x = surprise[:, None], self.shift(surprise[:, None])
        if self.is_entrywise:
            # The residual y − h x is rounding beside a vanishing noise. So it is found from what
            # the other coordinates say of x, and x is found again to match.
            q, h, r = (A.diagonal()[:, None] for A in (self.precision, self.H, self.noise))
            others, spread = q * x - self.precision.matmul_columns(x), q * r + h * h
            pull, x = quotient(q * y - h * others, spread), quotient(r * others + h * y, spread)
            # That quotient's derivative cancels instead where it is the prior variance that
            # vanishes.
            is_weak = q * r > h * h
            pull = jnp.where(is_weak, quotient(y - h * x, jnp.where(is_weak, r, 1)), pull)
            of_noise = jnp.sum(r * pull * pull)
        else:
            of_noise = balanced_squares(self.noise, (y - self.H.matmul_columns(x))[:, 0])
        return of_noise + balanced_squares(self.prior, x[:, 0])

    def _log_volume(self) -> Array:
        """log det (H Q⁻¹ Hᵀ + R)."""
        Q, G, prior = self.precision, self.gained, self.prior
        units = jnp.ones(Q.matrix_shape[0], Q.dtype)
        if not (self.is_normalised or Q.matrix_traits.diagonal or _is_improper(prior)):
            units = at_one(inverse_root(Q.diagonal()))
            Q, G = _on_both_sides(Q, units), _on_both_sides(G, units)
            # Where the data add less than Q's rounding, the two gradients in Q are only rounding
            # apart, and a vanishing variance would magnify even that.
            is_lost = jnp.all(jnp.abs(G.diagonal()) < epsilon(units) * Q.diagonal())
            Q = jax.tree.map(lambda x: jnp.where(is_lost, lax.stop_gradient(x), x), Q)
            prior = _with_same_factors(inverted(Q), prior)
        of_noise = balanced_logdet(self.noise)
        if self.is_entrywise:
            r, seen = self.noise.diagonal(), (self.H.diagonal() * units) ** 2
            spread = at_one(r * Q.diagonal() + seen)
            Q = _on_both_sides(Q, jnp.sqrt(at_one(r) / spread))
            G = Diagonal(quotient(seen / spread, lax.stop_gradient(r)))
            of_noise = lax.stop_gradient(of_noise) + jnp.sum(jnp.log(spread))
        is_same = Q is self.precision
        solved = (
            self.solved if is_same else _with_same_factors(inverted(self.add(Q, G)), self.solved)
        )
        return of_noise + (balanced_logdet(prior) - balanced_logdet(solved))

    def log_evidence(self, surprise: Array) -> Array:
        return -(self._squares(surprise) + self._log_volume()) / 2 - normalising_constant(surprise)

    def keeps_digits(self) -> Array:
        """Whether rounding leaves the least eigenvalue of the scaled sum a few digits."""
        fixed = held_fixed(self)
        sizes = jnp.abs(fixed.precision.diagonal()) + jnp.abs(fixed.gained.diagonal())
        scale, apply = jnp.sqrt(sizes)[:, None], fixed.solved.matmul_columns
        start = probes(len(scale), scale.dtype)[:, :1] + jnp.ones_like(scale)
        start = varying_like(start, apply(start))
        largest = largest_eigenvalue(lambda x: scale * apply(scale * x), start)
        return largest * least_share_with_digits(largest) < 1


def _is_improper(prior: AbstractMatrix) -> bool:
    return any(isinstance(part, SingularPrecision) for part in innermost_parts(prior))


def _on_both_sides(A: AbstractMatrix, scale: Array) -> AbstractMatrix:
    if isinstance(A, SparseSymmetric):  # this keeps its pattern, and so the order of its values
        return FactorisedSparse.on_both_sides(A, scale)
    return congruent(A, Diagonal(scale))


def _with_same_factors(cov: AbstractMatrix, solved: AbstractMatrix) -> AbstractMatrix:
    """`cov` factorised, with the factors of `solved`, which has the same values."""
    found = factorise(cov).matrix
    if flatten(found)[1] != flatten(solved)[1]:
        return found

    def is_factorised(x: Any) -> bool:
        return isinstance(x, AbstractFactorised)

    def chosen(new: Any, old: Any) -> Any:
        return replace(old, matrix=new.matrix) if is_factorised(new) else new

    return jax.tree.map(chosen, found, solved, is_leaf=is_factorised)


def summed(
    prior: AbstractMatrix,
    seen: Observation,
    precision: AbstractMatrix,
    gained: AbstractMatrix,
    add: Callable[[AbstractMatrix, AbstractMatrix], AbstractMatrix],
    is_normalised: bool = False,
) -> Added:
    """The posterior whose precision is `add(precision, gained)`, for a factorised `prior`."""
    H, noise, W = seen.H, seen.noise.matrix, seen.curvature
    posterior = factorise(precision_of(add(precision, gained)))
    terms = _Sum(prior, precision, gained, add, posterior.matrix, H, noise, W, is_normalised)
    valid = posterior.status.ok

    def log_evidence(surprise: Array) -> Array:
        if W is not None or terms.is_entrywise:
            return terms.log_evidence(surprise)
        return terms.log_evidence(surprise) + zero_unless_cancelled(posterior.matrix, H, noise)

    found = Conditional(
        posterior.cov, terms.shift, log_evidence, TOO_VAGUE.unless(valid), (), W is not None
    )
    # A search stops where its steps do, so it cannot be trusted if the factor has lost a direction.
    if W is not None and not H.matrix_traits.diagonal:
        found = found._replace(checks=(lambda: TOO_STRONG.unless(terms.keeps_digits()),))
    return Added(found, posterior.apply, valid)
