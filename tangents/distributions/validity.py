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
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Inverse,
    Kronecker,
)
from tangents.matrices.equivalents import factorised
from tangents.matrices.lifted import with_roots
from tangents.matrices.reading.operands import (
    as_matrix,
)


def spoiled_unless(valid: Array, x: Any, rank: int = MATRIX) -> Any:
    """`x`, with NaN in the members of its batch that are not `valid`, and its shapes unchanged.

    A leaf that several members share is spoiled only if none of them is valid.
    """
    leaves, structure = flatten(x)

    def spoiled(leaf: Any, batch: tuple[int, ...] | None) -> Any:
        if not is_inexact(leaf):
            return leaf
        batch = batch or ()
        ok = lax.broadcast_to_rank(valid, max(valid.ndim, len(batch)))
        ok = jnp.any(ok, range(ok.ndim - len(batch)))
        ok = jnp.any(ok, [axis for axis, size in enumerate(batch) if size == 1], keepdims=True)
        return nan_unless(ok[(..., *[None] * (jnp.ndim(leaf) - len(batch)))], jnp.asarray(leaf))

    return structure.unflatten(map(spoiled, leaves, leaf_batches([x], [rank])))


def if_valid(source: Any, mean: Array, cov: Any) -> tuple[Array, Any]:
    """The result, or NaN if `source` is no covariance, since the result need not show that.

    A singular `source`, such as a projection leaves, has no density but does have an image.
    """
    valid = has_image(source)
    return spoiled_unless(valid, mean, 1), spoiled_unless(valid, cov)


def may_be_singular(cov: Any) -> bool:
    return isinstance(cov, AbstractMatrix) and cov.matrix_traits.may_be_singular


def is_covariance(cov: AbstractMatrix) -> Array:
    """Whether its values are valid for its type: semidefinite if that is allowed, else definite."""
    return (
        cov.semidefiniteness() if may_be_singular(cov) else jnp.isfinite(factorised(cov).logdet())
    )


def has_image(cov: Any) -> Array:
    """Whether it is semidefinite, which is all that mapping or sampling its Gaussian needs."""
    A = as_matrix(cov)
    if isinstance(A, BlockDiagonal | Kronecker):
        depth = len(batch_shape(A))
        found = (jnp.all(x, range(depth, x.ndim)) for x in map(has_image, A.stored_parts))
        return reduce(and_, align(*found))
    has_own_check = A.implements("semidefiniteness") and not isinstance(A, Inverse)
    return (A if has_own_check else with_roots(A)).semidefiniteness()
