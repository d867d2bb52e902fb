"""`factorise`, the one way in which Gaussians read a covariance.

Each family does its own numerical work, in its `covariance_form`. That gives a matrix which holds
the factorisation, and a composite holds one in each part, so the table's rules still see the
structure. A `Factor` lives only inside one operation, so no update can leave it stale.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.kernels.linalg.rank import any_root
from tangents.kernels.units import log_of_power
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.derivatives import balanced_logdet, logdet_rule
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.blocks.matrix import BlockDiagonal, as_listed
from tangents.matrices.covariance.density import log_density
from tangents.matrices.covariance.equivalents import with_equivalents
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.factor import FactorisedDense
from tangents.matrices.dense.kernels.images import WithRoot
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import AbstractDiagonal
from tangents.matrices.improper.directions import Directions
from tangents.matrices.inverse import Inverse, held_precision, unwrap_inverse
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.reading.operands import as_matrix, require_square
from tangents.matrices.sparse.symmetric import SparseSymmetric

NO_DENSITY = Fault(
    "The covariance is singular to working precision, so its Gaussian has no density. Add noise "
    "with `affine`. If it is not meant to be singular, use float64."
)
SINGULAR_PRIOR = Fault(
    "The prior is singular, so the posterior is too, and its class cannot hold that. Pass the "
    "singular part of the prior as a Semidefinite or a LowRank. Or keep the prior at I, and put a "
    "root of it into H."
)


class LogDet(NamedTuple):
    """A log-determinant in two parts, so that the difference of two does not cancel."""

    in_units: Array  # that of the matrix with its diagonal near 1
    exponent: Array  # of the power of two that the units add

    def minus(self, other: "LogDet") -> Array:
        of_units = log_of_power(self.exponent - other.exponent, self.in_units.dtype)
        return (self.in_units - other.in_units) + of_units


@dataclass(frozen=True)
class Factor:
    """A covariance Σ, factorised. The methods that work in units take one matrix, not a batch.

    Attributes:
        cov: Σ as it was given.
        matrix: Σ with its factorisation. Its own methods give entries of Σ and of its inverse.
        is_definite: Whether Σ was read as definite. Otherwise it need only be semidefinite.
        directions: Those in which Σ is flat or restricted, if it has any. `matrix` is then the
            covariance that the anchors of `improper/subspace.py` make proper.
        known_status: A prior's status is found once, since a search asks for it again and again.
    """

    cov: AbstractMatrix
    matrix: AbstractMatrix
    is_definite: bool
    directions: Directions | None = None
    known_status: Status | None = None

    @property
    def status(self) -> Status:
        if self.known_status is not None:
            return self.known_status
        if self.is_definite:
            return NO_DENSITY.unless(jnp.isfinite(self.matrix.logdet()))
        return SINGULAR_PRIOR.unless(self.matrix.semidefiniteness())

    def as_definite(self) -> "Factor":
        """The same, for work that needs a density. What is already factorised is not so again."""
        return self if self.is_definite else Factor(self.cov, _definite_form(self.matrix), True)

    def apply(self, x: Array) -> Array:
        """Σ x, for columns x."""
        return self.matrix.matmul_columns(x)

    def solve(self, x: Array) -> Array:
        """Σ⁻¹ x, for columns x."""
        return self.matrix.solve_columns(x)

    def logdet(self) -> Array:
        return balanced_logdet(self.matrix)

    def logdet_in_parts(self) -> LogDet:
        balanced = self.matrix.balanced_form()
        return LogDet(logdet_rule(balanced.matrix), 2 * balanced.total)

    def log_density(self, offset: Array) -> Array:
        """log N(offset; 0, Σ)."""
        return log_density(offset, self.matrix)

    def root(self) -> AbstractMatrix:
        """An R with R Rᵀ = Σ, for a result that any root would give."""
        return self.matrix.smooth_root()

    def dense_with_root(self) -> WithRoot:
        """Σ as an array, with the most accurate root that its type offers."""
        traits = self.cov.matrix_traits
        if traits.diagonal:
            root = jnp.diag(jnp.sqrt(held_fixed(self.cov).diagonal()))
        elif traits.definite or (traits.may_be_singular and not traits.stores_dense):
            root = held_fixed(self.matrix).smooth_root().checked_dense()
        else:
            root = any_root(held_fixed(self.cov).checked_dense())
        return WithRoot.of(self.cov.checked_dense(), root, traits.definite)

    def all_directions(self, dtype: Any) -> Directions:
        """`directions`, or for a proper covariance, empty ones."""
        whole = None if may_be_singular(self.cov) else self.matrix
        return self.directions or Directions.empty(self.cov, whole, dtype)

    def tied_down(self, weights: Array | float = 0.0) -> tuple["Factor", Array]:
        """The proper covariance that anchors make of this one, and the anchors' rows.

        `weights` are about the precisions that observations will add to the coordinates.
        """
        assert self.directions is not None
        (cov, matrix), anchors = self.directions.tied_down(self.matrix, weights)
        return Factor(cov, matrix, False, known_status=self.known_status), anchors


def factorise(
    cov: Any, may_be: Literal["singular", "improper"] | None = None, dtype: Any = None
) -> Factor:
    """A covariance of any type as a `Factor`, whose status says whether it is valid.

    Args:
        cov: An array or a matrix, or a batch of them.
        may_be: By default it must be definite, as a density needs. Sampling and mapping allow a
            `"singular"` one. A prior may also be `"improper"`: flat along some directions, or
            restricted to a subspace. That takes one matrix.
        dtype: That of the work, for an improper covariance, since `Flat` has none of its own.
    """
    cov = as_matrix(cov)
    if may_be is None:
        return Factor(cov, _definite_form(cov), True)
    if may_be == "improper" and holds_improper(cov):
        return replace(_improper_factor(cov, dtype), cov=cov)
    found = Factor(cov, _semidefinite_form(cov), False)
    return replace(found, known_status=found.status) if may_be == "improper" else found


def factorise_by_type(cov: AbstractMatrix) -> Factor:
    """`factorise`, which allows a singular covariance only if the type says that it may be so."""
    return factorise(cov, "singular" if may_be_singular(cov) else None)


def _definite_form(cov: AbstractMatrix) -> AbstractMatrix:
    return definite(with_equivalents(cov))


def _semidefinite_form(cov: AbstractMatrix) -> AbstractMatrix:
    if isinstance(cov, AbstractPartwise):
        return cov.map_parts(lambda part: _semidefinite_form(require_square(part, "A covariance")))
    if may_be_singular(cov) or isinstance(cov, AbstractDiagonal | Cholesky):
        return cov  # it has a root as it stands
    if holds_zero_as_infinity(cov):
        # Such a variance is read as the least that can be factorised.
        largest = jnp.finfo(cov.dtype).max / 64
        cov = jax.tree.map(lambda x: jnp.where(x == jnp.inf, largest, x), cov)
    form = _definite_form(cov)
    return FactorisedDense.of(form) if isinstance(form, PDMat) else form


def _improper_factor(cov: AbstractMatrix, dtype: Any) -> Factor:
    cov = unwrap_inverse(cov)
    held: Any = held_precision(cov) or cov
    if not held.stored_parts:
        return held.as_prior(dtype)
    parts = [factorise(part, "improper", dtype) for part in as_listed(held).matrix_parts]
    return Factor(
        cov,
        BlockDiagonal([part.matrix for part in parts]),
        False,
        Directions.joined([part.all_directions(dtype) for part in parts]),
        sum((part.status for part in parts), Status()),
    )


def holds_zero_as_infinity(cov: AbstractMatrix) -> bool:
    """Whether it is stored as a precision, in which a variance of zero is an infinite entry."""
    operand = cov.operand if isinstance(cov, Inverse) else None
    return isinstance(operand, SparseSymmetric | LowRankPlusDiagonal)
