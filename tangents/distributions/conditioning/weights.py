"""Roughly how much the observations say, for choices that change only the rounding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.trees import held_fixed
from tangents.distributions.improper.anchoring import typical_variances
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.sparse_matrix import as_sparse


def row_weights(noise: AbstractMatrix) -> Array:
    """About the precision of each observation. An exact one counts as one of the others."""
    variances = typical_variances(held_fixed(noise))
    return 1 / jnp.where(
        variances > 0, variances, jnp.where(jnp.any(variances > 0), jnp.mean(variances), 1)
    )


def column_weights(H: AbstractMatrix, weights: Array) -> Array:
    """The diagonal of Hᵀ diag(weights) H."""
    if (H := held_fixed(H)).matrix_traits.diagonal:
        return weights * H.diagonal() ** 2
    if (form := as_sparse(H)) is None:
        return jnp.sum(weights[:, None] * H.checked_dense() ** 2, axis=0)
    squares = jax.tree.map(jnp.square, form.transpose())
    return squares.matmul_columns(weights[:, None])[:, 0]
