"""Whether a covariance is valid, and NaN for the members of a batch that are not."""

from functools import reduce
from operator import and_
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, leaf_batches
from tangents.core.trees import flatten, is_inexact
from tangents.kernels.arrays import align, nan_unless
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.covariance.factor import factorise, factorise_by_type
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.operands import (
    as_matrix,
)


def nan_unless_valid(valid: Array, x: Any, rank: int = MATRIX) -> Any:
    """`x`, with NaN in the members of its batch that are not `valid`, and its shapes unchanged.

    A leaf that several members share becomes NaN only if none of them is valid.
    """
    leaves, structure = flatten(x)

    def masked(leaf: Any, batch: tuple[int, ...] | None) -> Any:
        if not is_inexact(leaf):
            return leaf
        batch = batch or ()
        ok = lax.broadcast_to_rank(valid, max(valid.ndim, len(batch)))
        ok = jnp.any(ok, range(ok.ndim - len(batch)))
        ok = jnp.any(ok, [axis for axis, size in enumerate(batch) if size == 1], keepdims=True)
        return nan_unless(ok[(..., *[None] * (jnp.ndim(leaf) - len(batch)))], jnp.asarray(leaf))

    return structure.unflatten(map(masked, leaves, leaf_batches([x], [rank])))


def if_valid(source: Any, mean: Array, cov: Any) -> tuple[Array, Any]:
    """The result, or NaN if `source` is no covariance, since the result need not show that.

    A singular `source`, such as a projection leaves, has no density but does have an image.
    """
    valid = has_image(source)
    return nan_unless_valid(valid, mean, 1), nan_unless_valid(valid, cov)


def is_covariance(cov: AbstractMatrix) -> Array:
    """Whether its values are valid for its type: semidefinite if that is allowed, else definite."""
    return factorise_by_type(cov).status.ok


def has_image(cov: Any) -> Array:
    """Whether it is semidefinite, which is all that mapping or sampling its Gaussian needs."""
    A = as_matrix(cov)
    if isinstance(A, AbstractPartwise):
        depth = len(batch_shape(A))
        found = (jnp.all(x, range(depth, x.ndim)) for x in map(has_image, A.stored_parts))
        return reduce(and_, align(*found))
    has_own_check = A.implements("semidefiniteness") and not isinstance(A, Inverse)
    return A.semidefiniteness() if has_own_check else factorise(A, "singular").status.ok
