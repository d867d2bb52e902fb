"""Checks, solves, roots and determinants of the matrix that an `Estimated` wraps."""

from functools import reduce
from operator import and_
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.staging import compiled
from tangents.core.trees import Packed, held_fixed
from tangents.kernels import definiteness
from tangents.kernels.arrays import nan_unless, varying_like
from tangents.kernels.units import inverse_root
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.derivatives import balanced_logdet
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.validity import has_image
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.estimated.functions import (
    Estimate,
    estimate_of_logdet,
    inverse_root_times,
    product_with,
)
from tangents.matrices.estimated.kernels import krylov
from tangents.matrices.estimated.mapped import Mapped
from tangents.matrices.estimated.preconditioners import (
    by_diagonal,
    is_small_grid,
    preconditioned,
    rough_diagonal,
)
from tangents.matrices.reading.inputs import is_nearly_symmetric

# A term with no cheap factor is taken to be semidefinite if so many steps find nothing negative.
CHECKED_STEPS = 100


def has_cheap_root(A: AbstractMatrix) -> bool:
    return is_small_grid(A) or A.cost_of("root") <= Cost.SPARSE


def _is_symmetric(A: AbstractMatrix) -> Array:
    """Every method here takes that on trust, so it is checked unless the type promises it."""

    def of_term(term: AbstractMatrix) -> Array:
        if isinstance(term, Mapped):
            return _is_symmetric(term.matrix)
        written = [x.matrix for x in innermost_parts(term) if isinstance(x, PDMat)]
        found = reduce(and_, (jnp.all(is_nearly_symmetric(x)) for x in written), jnp.array(True))
        if term.matrix_traits.hermitian:
            return found
        variances = rough_diagonal(term)
        variances = jnp.where(variances > 0, variances, 1)
        return found & definiteness.is_hermitian(term.matmul_columns, variances, term.dtype)

    return reduce(and_, map(of_term, held_fixed(A).summands()))


def _is_semidefinite(A: AbstractMatrix) -> Array:
    if isinstance(A, Mapped):
        return _is_semidefinite(A.matrix)
    if isinstance(A, BlockDiagonal) and not A.is_stacked:
        return reduce(and_, map(_is_semidefinite, A.matrix_parts))
    if len(terms := A.summands()) > 1 or terms[0] is not A:
        return reduce(and_, map(_is_semidefinite, terms))
    if has_cheap_root(A):
        return has_image(A)
    variances = rough_diagonal(A)
    scale = Diagonal(inverse_root(jnp.where(variances > 0, variances, 1)))
    like = jnp.ones((len(variances), 1), A.dtype)
    apply = product_with(Mapped(A, scale), like)
    return jnp.all(variances >= 0) & krylov.shows_no_negative_curvature(apply, like, CHECKED_STEPS)


@compiled
def is_valid(A: AbstractMatrix) -> Array:
    return _is_symmetric(A) & _is_semidefinite(held_fixed(A))


@compiled
def solve(A: AbstractMatrix, b: Array) -> Array:
    def iterate(_: Any, b: Array) -> Array:
        found = preconditioned(held_fixed(A))
        x = found.solve(b, lambda y: krylov.solve(product_with(found.core, y), y))
        return nan_unless(_is_symmetric(A), x)

    b = varying_like(b, A.matmul_columns(b))
    return lax.custom_linear_solve(A.matmul_columns, b, iterate, symmetric=True)


@compiled
def estimate(A: AbstractMatrix, probes: int, seed: int) -> Estimate:
    """That of log det A. With as many probes as rows, they are the identity's, and it is exact."""
    n = A.matrix_shape[0]
    if n <= probes:
        value = balanced_logdet(PDMat(A.matmul_columns(jnp.eye(n, dtype=A.dtype))))
        found = Estimate(value, 0 * lax.stop_gradient(value))
    else:
        core, log_volume, _ = preconditioned(A)
        found = estimate_of_logdet(probes, seed, Packed.of(core))
        found = found._replace(value=found.value + log_volume())
    return found._replace(value=nan_unless(_is_symmetric(A), found.value))


@final
class LanczosRoot(AbstractMatrix):
    """C^(1/2) / r, or its transpose, where C = r A r is the `square` A with a diagonal near 1."""

    square: AbstractMatrix
    transposed: bool = eqx.field(static=True, default=False)
    leaf_ranks = {"square": 2}
    method_costs = {"*": Cost.SPARSE}
    has_direct_solve = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.square.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return self.square.dtype

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype))

    def matmul_columns(self, x: Array) -> Array:
        core, scale = by_diagonal(self.square)
        x = core.matmul_columns(
            inverse_root_times(core, x / scale[:, None] if self.transposed else x)
        )
        return x if self.transposed else x / scale[:, None]

    def solve_columns(self, x: Array) -> Array:
        core, scale = by_diagonal(self.square)
        x = inverse_root_times(core, x if self.transposed else scale[:, None] * x)
        return scale[:, None] * x if self.transposed else x

    def transpose(self) -> AbstractMatrix:
        return LanczosRoot(self.square, not self.transposed)
