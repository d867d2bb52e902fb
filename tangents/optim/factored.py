"""Adaptive optimisers, run on the Cholesky factor of a matrix that is stored by its entries.

Adam divides each entry's step by the size of that entry's recent gradients. Near a singular matrix,
the gradient along its smallest eigenvector is huge, and is spread over all the entries. Every step
then shrinks, and the fit stalls far from the optimum. In the factor, that direction has a pivot to
itself. The factor has the matrix's own shape, so the optimiser's state is laid out as it would be.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.core.trees import is_array
from tangents.kernels.arrays import adjoint, hermitian_part, matmul
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.linear import AbstractDenseMatrix, is_real
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.banded.kernels import banded
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.reading.operands import as_matrix


def has_factor(x: Any) -> bool:
    """Whether a covariance is stored as its entries, in the shape of its Cholesky factor."""
    if not (is_array(x) or isinstance(x, AbstractDenseMatrix | SymmetricBanded)):
        return False
    return is_real(as_matrix(x)) and not as_matrix(x).matrix_traits.may_be_singular


def factor_of(x: Any) -> Array:
    return jax.tree.leaves(definite(x).cholesky())[0]


def _square(x: Any, factor: Array) -> Array:
    if isinstance(x, SymmetricBanded):
        return vectorize(banded.gram, 2)(banded.masked(factor))
    return hermitian_part(matmul(jnp.tril(factor), adjoint(jnp.tril(factor))))


def gradient_in_factor(x: Any, gradient: Array) -> Array:
    return jax.vjp(lambda factor: _square(x, factor), factor_of(x))[1](gradient)[0]


def change_of_entries(x: Any, step: Array) -> Array:
    """How the matrix moves when its factor takes this step, in which pivots stay positive."""
    factor = factor_of(x)
    if isinstance(x, SymmetricBanded):
        pivots = step_entries(factor[..., 0, :], step[..., 0, :])
        moved = (factor + step).at[..., 0, :].set(pivots)
    else:
        moved = Cholesky(factor, lower=True).positive_step(Cholesky(step, lower=True)).factor
    # L' L'ᵀ − L Lᵀ is the derivative of the square at the midpoint, which does not cancel.
    return jax.jvp(lambda L: _square(x, L), ((factor + moved) / 2,), (moved - factor,))[1]
