"""The errors and warnings for a concrete covariance that is not valid."""

import warnings
from functools import reduce
from operator import or_
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import batch_shape, vectorize
from tangents.core.conversions import field_tangent
from tangents.core.errors import NotPositiveDefiniteError, SingularCovarianceWarning
from tangents.core.staging import compiled
from tangents.core.trees import held_fixed, is_inexact, is_traced
from tangents.distributions.validity import is_covariance, may_be_singular
from tangents.kernels.arrays import align, diagonal, symmetric_part
from tangents.kernels.dense.semidefinite import is_singular
from tangents.kernels.singularity import least_definite_eigenvalue
from tangents.kernels.units import inverse_root
from tangents.matrices import (
    AbstractMatrix,
    General,
    PDMat,
)
from tangents.matrices.abstract.base import has_dense_logdet
from tangents.matrices.equivalents import with_equivalents
from tangents.matrices.reading.inputs import ASYMMETRY_TOLERANCE
from tangents.matrices.reading.operands import as_matrix

_FAULTS = (
    "is not finite. Look for NaN or infinity in what it was computed from.",
    "is triangular, not symmetric. If it is a Cholesky factor L, pass Cholesky(L), or "
    "Cholesky(L.T) for an upper one.",
    "is not symmetric. If you mean its symmetric part, pass Symmetric(matrix).",
    "is not positive definite at this precision. Variances must be positive. If the matrix is "
    "singular by rounding, add a small multiple of the identity, or use float64. If it is "
    "singular by design, pass Semidefinite(matrix) for a covariance, or Intrinsic(matrix, "
    "null_space) for a precision.",
)
_INDEFINITE = (
    "has a negative eigenvalue, beyond what rounding explains. If you computed it by subtraction, "
    "let `condition` or `given` do that, or pass a root of it as LowRank(root)."
)


def _findings_of_array(a: Array) -> Array:
    scale = inverse_root(jnp.abs(diagonal(a)))
    difference = jnp.abs(a - a.T) * scale[:, None] * scale[None]
    asymmetric = jnp.any(difference > ASYMMETRY_TOLERANCE)
    one_sided = ~jnp.any(jnp.triu(a, 1)) | ~jnp.any(jnp.tril(a, -1))
    singular = is_singular(symmetric_part(a), least_definite_eigenvalue(a))
    return jnp.stack([asymmetric & one_sided, asymmetric, singular])


def _dense_findings(A: AbstractMatrix, may_form: bool = True) -> Array:
    """Whether a dense part is triangular, asymmetric or singular, on a last axis of each member.

    With `may_form`, that includes a part which has no way to be factorised but to be made dense.
    """
    if parts := A.stored_parts:
        found = [_dense_findings(as_matrix(part), may_form) for part in parts]
        # A part may have axes beyond the batch, as stacked blocks do.
        depth = len(batch_shape(A))
        return reduce(or_, align(*(jnp.any(x, range(depth, x.ndim - 1)) for x in found)))
    if A.matrix_traits.may_be_singular:
        return jnp.zeros((*batch_shape(A), 3), bool)
    if isinstance(A, PDMat | General):  # asymmetry shows only in the array as it is stored
        return vectorize(_findings_of_array, 2)(A.matrix)
    if may_form and has_dense_logdet(A) and not A.implements("root", "cholesky"):
        return vectorize(_findings_of_array, 2)(A.checked_dense())
    return jnp.zeros((*batch_shape(A), 3), bool)


@compiled
def _findings(cov: Any) -> Array:
    """Which of the last three `_FAULTS` each member has, and whether it is singular."""
    cov = held_fixed(cov)
    invalid = ~is_covariance(as_matrix(cov))[..., None]
    found = _dense_findings(with_equivalents(as_matrix(cov)))
    return jnp.concatenate([found[..., :2], invalid, found[..., 2:]], axis=-1)


def validated(cov: Any, validate: bool | None, name: str) -> Any:
    if is_traced(cov):
        if not validate:
            return cov
        message = f"{name} is not a finite, symmetric, positive definite matrix."
        return eqx.error_if(cov, jnp.any(_findings(cov)[..., :-1]), message)
    if validate is None or validate:
        found = np.asarray(_findings(cov))
        _raise_first(cov, found[..., :-1], name)
        _warn_if_singular(found[..., -1], name)
    return cov


def require_symmetric(a: Array, name: str) -> None:
    """For a concrete array that is to be read as a `Semidefinite`, which would hide the fault."""
    if not is_traced(a):
        found = np.asarray(_findings(PDMat(a)))
        _raise_first(PDMat(a), found[..., :2], name)


def _member(index: list[int]) -> str:
    return f" at batch index {tuple(index)}" if index else ""


def _warn_if_singular(singular: np.ndarray, name: str) -> None:
    if singular.any():
        warnings.warn(
            f"{name}{_member(np.argwhere(singular)[0].tolist())} is singular to working "
            "precision. It can be sampled, but its density, entropy and KL divergence are made "
            "of rounding. Drop the redundant coordinates, add a larger multiple of the identity, "
            "or use float64.",
            SingularCovarianceWarning,
            stacklevel=6,  # past the constructor, to its caller
        )


def warn_if_rank_is_lost(source: Any, image: Any) -> None:
    """A map's image keeps a definite class whatever the map's rank, so rounding can hide a loss."""
    if is_traced((source, image)):
        return
    lost = np.asarray(_has_singular_part(image))
    if lost.any() and (lost := lost & ~np.asarray(_has_singular_part(source))).any():
        warnings.warn(
            f"The image{_member(np.argwhere(lost)[0].tolist())} is singular to working precision, "
            "as it is if the rows of A depend on each other. Its density, entropy and KL "
            "divergence are made of rounding, and its samples may be NaN. Drop the redundant "
            "rows, pass `noise`, or start from a Semidefinite.",
            SingularCovarianceWarning,
            stacklevel=5,  # past `MvNormal.affine`, to its caller
        )


@compiled
def _has_singular_part(cov: Any) -> Array:
    """An invalid member does not count, since its results are NaN."""
    A = as_matrix(cov)
    return _dense_findings(A, may_form=False)[..., -1] & A.semidefiniteness()


def _raise_first(cov: Any, faults: np.ndarray, name: str) -> None:
    if not faults.any():
        return
    *member, fault = np.argwhere(faults)[0].tolist()
    read = jax.tree.leaves(field_tangent(cov, cov))  # without the storage that is not read
    finite = all(np.isfinite(x).all() for x in read if is_inexact(x))
    words = _INDEFINITE if fault == 2 and may_be_singular(cov) else _FAULTS[fault + 1]
    raise NotPositiveDefiniteError(f"{name}{_member(member)} {words if finite else _FAULTS[0]}")
