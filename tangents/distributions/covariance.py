"""Reading a user's argument as a covariance, and checking its values."""

from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import batch_shape
from tangents.core.conversions import field_tangent
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.registry import is_embedded
from tangents.core.staging import compiled
from tangents.core.trees import is_array, is_inexact, is_traced
from tangents.kernels.arrays import plus
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    General,
    PDMat,
    Triangular,
    TriangularBanded,
)
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.inputs import as_array
from tangents.matrices.operands import as_matrix, require_square
from tangents.matrices.triangular import refuse_factor

ASYMMETRY_TOLERANCE = 1e-3

_FAULTS = (
    "is not finite. Look for NaN or infinity in what it was computed from.",
    "is triangular, not symmetric. If it is a Cholesky factor L, pass Cholesky(L), or "
    "Cholesky(L.T) for an upper one.",
    "is not symmetric. If you mean its symmetric part, pass Symmetric(matrix).",
    "is not positive definite at this precision. Variances must be positive. If the matrix is "
    "singular by rounding, add a small multiple of the identity, or use float64.",
)


def as_covariance(cov: Any, name: str) -> Any:
    """The covariance as it is stored: real and square, with each plain array made a `PDMat`."""
    if not is_embedded(cov):
        cov = as_array(cov, name)
        if cov.ndim < 2:
            raise TangentError(
                f"{name} has shape {cov.shape}, and a vector or scalar could mean variances or "
                "deviations. Pass Diagonal(variances), ScaledIdentity(variance, n) or a matrix."
            )
    cov = _with_arrays_definite(cov, name)
    if jnp.issubdtype(as_matrix(cov).dtype, jnp.complexfloating):
        raise TangentError(
            f"{name} is complex, but MvNormal is real. Stack the real and imaginary parts."
        )
    return cov


def _with_arrays_definite(cov: Any, name: str) -> Any:
    if isinstance(cov, Triangular | TriangularBanded):
        refuse_factor(cov)
    if isinstance(cov, AbstractComposite):
        return cov._rebuilt([_with_arrays_definite(part, name) for part in cov._stored])
    if 0 in require_square(as_matrix(cov), name)._size:
        raise TangentError(f"{name} has size 0. A Gaussian needs at least one dimension.")
    return PDMat(cov) if is_array(cov) else cov


def definite(cov: Any) -> AbstractMatrix:
    """A stored covariance, in the form whose `logdet` is finite only if it is a valid one."""
    return as_matrix(cov)._definite()


def _asymmetry(A: AbstractMatrix) -> Array:
    """Whether each member is triangular, and whether it is asymmetric, on a last axis."""
    if isinstance(A, AbstractComposite):
        found = [_asymmetry(part) for part in A._parts]
        if isinstance(A, BlockDiagonal) and A._is_stacked:
            return jnp.any(found[0], axis=-2)
        return reduce(plus, found)  # a sum of booleans is their `or`
    if isinstance(A, PDMat | General):
        a = A.matrix
    elif not A._is_builtin and A._forms_dense("logdet"):
        a = A._dense()
    else:
        return jnp.zeros((*batch_shape(A), 2), bool)

    def largest(x: Array) -> Array:
        return jnp.max(jnp.abs(x), axis=(-2, -1))

    asymmetric = largest(a - a.mT) > ASYMMETRY_TOLERANCE * largest(a)
    one_sided = (largest(jnp.triu(a, 1)) == 0) | (largest(jnp.tril(a, -1)) == 0)
    return jnp.stack([asymmetric & one_sided, asymmetric], axis=-1)


@compiled
def _faults(cov: Any) -> Array:
    """Which of `_FAULTS` each member has, on a last axis."""
    cov = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_array(x) else x, cov)
    invalid = ~jnp.isfinite(definite(cov).logdet())[..., None]
    return jnp.concatenate([_asymmetry(as_matrix(cov)), invalid], axis=-1)


def eagerly_if_known(cov: Any) -> AbstractContextManager[Any]:
    """Keep a constant's values known inside `jit`, where converting it would trace it."""
    return nullcontext() if is_traced(cov) else jax.core.eval_context()


def validated(cov: Any, validate: bool | None, name: str) -> Any:
    if is_traced(cov):
        if not validate:
            return cov
        message = f"{name} is not a finite, symmetric, positive definite matrix."
        return eqx.error_if(cov, jnp.any(_faults(cov)), message)
    if validate is None or validate:
        _raise_first(cov, np.asarray(_faults(cov)), name)
    return cov


def _raise_first(cov: Any, faults: np.ndarray, name: str) -> None:
    if not faults.any():
        return
    *member, fault = np.argwhere(faults)[0].tolist()
    read = jax.tree.leaves(field_tangent(cov, cov))  # without the storage that is not read
    finite = all(np.isfinite(x).all() for x in read if is_inexact(x))
    where = f" at batch index {tuple(member)}" if member else ""
    raise NotPositiveDefiniteError(f"{name}{where} {_FAULTS[fault + 1 if finite else 0]}")
