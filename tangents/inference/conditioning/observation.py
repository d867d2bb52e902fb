"""One linear observation, as the routes of conditioning take it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import held_fixed
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.factor import Factor
from tangents.matrices.dispatch.posterior import Conditional
from tangents.matrices.improper.directions import typical_variances
from tangents.matrices.inverse import unwrap_inverse
from tangents.matrices.sparse.matrix import as_sparse

KEEP_IMPLICIT = "Pass dense=False to keep the posterior implicit"


class NoStructure(TangentError):
    """With `dense=False`, no route can avoid an n × n array."""


class Observation(NamedTuple):
    """y = H x + ε. The routes need no y, since they give the mean as a function of it.

    Attributes:
        noise: The covariance of ε. It is read as definite unless its type may be singular.
        is_direct: The user gave no H. The manual promises such a posterior more structure.
        is_exact: The user gave no noise.
        curvature: A W with eigenvalues of at most 1, for which the precision is to gain Hᵀ W H.
            The noise is then I. `laplace` gives it, and `curvature.py` explains it.
    """

    H: AbstractMatrix
    noise: Factor
    is_direct: bool = False
    is_exact: bool = False
    curvature: AbstractMatrix | None = None

    @property
    def is_entrywise(self) -> bool:
        """Whether each coordinate is observed by itself, with noise of its own."""
        return all(unwrap_inverse(A).matrix_traits.diagonal for A in (self.H, self.noise.matrix))


# `routes.route_posterior`, for a route that reduces its problem to another.
Solver = Callable[[Factor, Observation, bool], Conditional]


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
