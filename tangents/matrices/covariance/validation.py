"""The checks on a covariance as a user gives it: errors if it is concrete, and NaN if it is traced.

Each call finds out from its own factorisation whether a traced covariance is definite. But it reads
only the symmetric part, so asymmetry must be caught here.
"""

from functools import reduce
from operator import or_
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import batch_shape
from tangents.core.conversions import field_tangent
from tangents.core.errors import NotPositiveDefiniteError
from tangents.core.staging import compiled
from tangents.core.trees import held_fixed, is_inexact, is_traced
from tangents.kernels.arrays import align, stack
from tangents.matrices.abstract.base import has_dense_logdet
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.equivalents import with_equivalents
from tangents.matrices.covariance.validity import has_image, is_covariance, nan_unless_valid
from tangents.matrices.dense.general import General
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.inverse import holds_inverse
from tangents.matrices.reading.inputs import is_nearly_symmetric
from tangents.matrices.reading.operands import as_matrix

_NOT_FINITE = "is not finite. Look for NaN or infinity in what it was computed from."
_TRIANGULAR = (
    "is triangular, not symmetric. If it is a Cholesky factor L, pass Cholesky(L), or "
    "Cholesky(L.T) for an upper one."
)
_ASYMMETRIC = "is not symmetric. If you mean its symmetric part, pass Symmetric(matrix)."
_NOT_DEFINITE = (
    "is not positive definite at this precision. Variances must be positive. If the matrix is "
    "singular by rounding, add a small multiple of the identity, or use float64. If it is "
    "singular by design, pass Semidefinite(matrix) for a covariance, or Intrinsic(matrix, "
    "null_space) for a precision."
)
_INDEFINITE = (
    "is not positive definite: it has a negative eigenvalue, beyond what rounding explains. If you "
    "computed it by subtraction, let `condition` or `given` do that, or pass a root of it as "
    "LowRank(root)."
)


def _as_written(A: Any) -> Array | None:
    """The array in which a part's asymmetry would show, if its type allows for any."""
    A = as_matrix(A)
    if isinstance(A, PDMat | General):
        return A.matrix
    is_formed = has_dense_logdet(with_equivalents(A)) and not A.implements("root", "cholesky")
    is_mirrored = A.matrix_traits.stores_dense or A.matrix_traits.may_be_singular
    return A.checked_dense() if is_formed and not is_mirrored else None


@compiled
def nan_unless_symmetric(A: Any) -> Any:
    """The covariance, with NaN in each member of a dense part that is not symmetric."""
    if isinstance(A, BlockDiagonal) and len(A.stored_parts) > 3:  # like blocks share one check
        return A.with_parts(A.map_blocks(nan_unless_symmetric))
    if isinstance(A, AbstractComposite):
        return A.with_parts(list(map(nan_unless_symmetric, A.stored_parts)))
    written = _as_written(held_fixed(A))
    return A if written is None else nan_unless_valid(is_nearly_symmetric(written), A)


def _asymmetries(A: Any) -> Array:
    """Whether a dense part is triangular, and whether it is asymmetric, for each member."""
    if isinstance(A, AbstractComposite):
        found, depth = map(_asymmetries, A.stored_parts), len(batch_shape(A))
        # A part may have axes beyond the batch, as stacked blocks do.
        return reduce(or_, align(*(jnp.any(x, range(depth, x.ndim - 1)) for x in found)))
    if (a := _as_written(A)) is None:
        return jnp.zeros((*batch_shape(A), 2), bool)
    is_one_sided = ~jnp.any(jnp.triu(a, 1), (-2, -1)) | ~jnp.any(jnp.tril(a, -1), (-2, -1))
    is_asymmetric = ~is_nearly_symmetric(a)
    return stack([is_asymmetric & is_one_sided, is_asymmetric], axis=-1)


@compiled
def _faults(cov: Any, must_be_definite: bool) -> Array:
    """Whether each member is triangular, asymmetric, or not valid."""
    cov = as_matrix(held_fixed(cov))
    valid = is_covariance(cov) if must_be_definite else has_image(cov)
    return jnp.concatenate([_asymmetries(cov), ~valid[..., None]], axis=-1)


def validated(cov: Any, validate: bool | None, name: str, *, must_be_definite: bool = False) -> Any:
    """The covariance, if it is semidefinite. Calls that need a density check for more."""
    if validate is not None and not validate:
        return cov
    if not is_traced(cov):
        _raise_first(cov, np.asarray(_faults(cov, must_be_definite)), name)
        return cov
    if not validate:
        return nan_unless_symmetric(cov)
    message = f"{name} is not a finite, symmetric, positive definite matrix."
    return eqx.error_if(cov, jnp.any(_faults(cov, must_be_definite)), message)


def _raise_first(cov: Any, faults: np.ndarray, name: str) -> None:
    if not faults.any():
        return
    *member, fault = np.argwhere(faults)[0].tolist()
    read = jax.tree.leaves(field_tangent(cov, cov))  # without the storage that is not read
    words = [_TRIANGULAR, _ASYMMETRIC, _NOT_DEFINITE][fault]
    if not all(np.isfinite(x).all() for x in read if is_inexact(x)):
        words = _NOT_FINITE
    elif fault == 2 and not holds_inverse(cov) and not has_image(cov).all():
        words = _INDEFINITE
    place = f" at batch index {tuple(member)}" if member else ""
    raise NotPositiveDefiniteError(f"{name}{place} {words}")
