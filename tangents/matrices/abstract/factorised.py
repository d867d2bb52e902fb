"""A factorisation as a value, which an operation builds once and passes on.

It is the `covariance_form` of a type that must be factorised to be solved or checked. It lives
only inside an operation. No user's matrix holds one, so no update can leave it stale.
"""

import abc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from tangents.core.batching import batch_shape
from tangents.kernels.arrays import nan_unless, varying_like
from tangents.kernels.units import unit_of_variance
from tangents.kernels.xla.exponents import power_of_two
from tangents.matrices.abstract.base import AbstractMatrix, Balanced
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.covariance.status import Status


class AbstractChecked(AbstractPDMatrix):
    """A matrix, and whether it is definite. Its products and entries are that matrix's own."""

    matrix: Any
    valid: Array

    has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.matrix.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def matrix_traits(self) -> Traits:
        traits = self.matrix.matrix_traits
        return replace(traits, definite=True, linear=False, fields_are_entries=False)

    def to_dense(self) -> Array:
        return self.matrix.to_dense()

    @whole_batch()
    def semidefiniteness(self) -> Array:
        return self.valid

    def faults(self) -> Status:
        """Why its `logdet` may be NaN although the matrix is definite."""
        return Status()


def faults_of(A: AbstractMatrix) -> Status:
    """Those of each part of a factorised matrix, for each member of its batch."""
    parts = [x for x in innermost_parts(A) if isinstance(x, AbstractChecked)]
    depth, found = len(batch_shape(A)), sum((x.faults() for x in parts), Status())
    # A part may have axes beyond the batch, as stacked blocks do.
    return jax.tree.map(lambda x: jnp.all(x, range(depth, x.ndim)), found)


def has_solves(A: AbstractMatrix) -> Array:
    """Whether a factorised matrix is definite. This may need less than its `logdet` does."""
    return A.valid if isinstance(A, AbstractChecked) else jnp.isfinite(A.logdet())


def on_real_columns(function: Callable[[Array], Array], x: Array) -> Array:
    if not jnp.iscomplexobj(x):
        return function(x)
    return lax.complex(*jnp.split(function(jnp.hstack([x.real, x.imag])), 2, axis=1))


class AbstractWithOwnProducts(AbstractChecked):
    """One whose products and entries come from the matrix's own methods, and not from a factor."""

    def matmul_columns(self, x: Array) -> Array:
        return self.matrix.matmul_columns(x)

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self.matrix.entries(rows, columns)


class AbstractFactorised(AbstractWithOwnProducts):
    """A matrix with real values, and the Cholesky factor of it in units that balance its diagonal.

    Attributes:
        matrix: The only field with derivatives. The methods differentiate through it.
        valid: Whether it is definite. If not, whatever is made from the factor is NaN.
        factor: The factor, laid out as the subclass's kernels need it.
        unit: The exponents of the units, or `None` once the matrix is itself in them.
    """

    factor: PyTree
    unit: Array | None

    @staticmethod
    @abc.abstractmethod
    def on_both_sides(matrix: Any, scale: Array) -> Any:
        """diag(scale) A diag(scale)."""

    @staticmethod
    @abc.abstractmethod
    def checked_factor(matrix: Any) -> tuple[PyTree, Array]:
        """The `factor` and `valid` of a real, balanced matrix."""

    @abc.abstractmethod
    def logdet_in_units(self, matrix: Any) -> Array:
        """The log-determinant, where `matrix` is the one that `in_units` gives."""

    @abc.abstractmethod
    def substitute(self, b: Array) -> Array:
        """The solve with that matrix, which needs no derivative."""

    @classmethod
    def of(cls, matrix: Any) -> Self:
        unit = unit_of_variance(matrix.diagonal())
        real = jax.tree.map(jnp.real, lax.stop_gradient(matrix))
        factor, valid = cls.checked_factor(cls.on_both_sides(real, power_of_two(-unit, real.dtype)))
        return cls(matrix, valid, factor, unit)

    def in_units(self) -> tuple[Any, Array]:
        """The real matrix whose factor this holds, and the exponents of its units."""
        balanced: Any = self.balanced_form()
        return jax.tree.map(jnp.real, balanced.matrix.matrix), balanced.unit

    @whole_batch()
    def balanced_form(self) -> Balanced:
        if self.unit is None:
            return super().balanced_form()
        matrix = self.on_both_sides(self.matrix, power_of_two(-self.unit, self.dtype))
        return Balanced.of(replace(self, matrix=matrix, unit=None), self.unit)

    def logdet(self) -> Array:
        matrix, unit = self.in_units()
        value = self.logdet_in_units(matrix) + Balanced.of(matrix, unit).logdet_of_units()
        return nan_unless(self.valid, value)

    def solve_columns(self, x: Array) -> Array:
        matrix, unit = self.in_units()
        scale = nan_unless(self.valid, power_of_two(-unit, matrix.dtype))[:, None]

        def solve(b: Array) -> Array:
            b = varying_like(scale * b, *jax.tree.leaves(matrix))
            return scale * lax.custom_linear_solve(
                matrix.matmul_columns, b, lambda _, b: self.substitute(b), symmetric=True
            )

        return on_real_columns(solve, x).astype(np.result_type(x.dtype, self.dtype))

    def quad_columns(self, x: Array) -> Array:
        return self.matrix.quad_columns(x)

    def lower_bands(self, width: int) -> Array:
        return self.matrix.lower_bands(width)

    def cost_of(self, method: str) -> Cost:
        return self.matrix.cost_of(method)

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self

    @whole_batch()
    def sparse_form(self) -> AbstractMatrix | None:
        return self.matrix.sparse_form()

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.matrix.positive_multiple(factor, root).covariance_form()

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        return self.matrix.marginal_form(indices)
