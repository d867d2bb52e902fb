"""A Gaussian's arguments as users bring them: covariances, noise, linear maps and offsets."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.registry import adopted, is_embedded
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_array
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.validation import validated
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.triangular import refuse_factor
from tangents.matrices.reading.inputs import as_array
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_operand,
    as_vectors,
    require_square,
)
from tangents.matrices.sparse.matrix import SparseMatrix
from tangents.matrices.sparse.symmetric import SparseSymmetric


def as_covariance(cov: Any, name: str) -> Any:
    """The covariance as it is stored: real and square, with each general matrix made symmetric.

    A plain array becomes a `PDMat`, and a sparse matrix a `SparseSymmetric`.
    """
    cov = adopted(cov)
    if not is_embedded(cov):
        require_one_order(both_axes(name, cov))
        cov = as_array(cov, name, widens_halves=False)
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
    if isinstance(cov, SparseMatrix):
        cov = SparseSymmetric.from_matrix(cov)
    if isinstance(cov, AbstractMatrix) and cov.matrix_traits.triangle:
        refuse_factor(cov)
    if isinstance(cov, BlockDiagonal) and not cov.is_stacked:
        # A model may have no coordinates of some kind, as one with no differences has no flat ones.
        filled = [x for x in cov.blocks if as_matrix(x).matrix_shape != (0, 0)]
        cov = BlockDiagonal(filled) if 0 < len(filled) < len(cov.blocks) else cov
    if isinstance(cov, AbstractComposite):
        return cov.with_parts([_with_arrays_definite(part, name) for part in cov.stored_parts])
    if 0 in require_square(as_matrix(cov), name).matrix_shape:
        raise TangentError(f"{name} has size 0. A Gaussian needs at least one dimension.")
    return PDMat(cov) if is_array(cov) else cov


def as_noise(noise: Any, size: int, of: str, *, must_be_definite: bool = True) -> Any:
    """The checked covariance of the noise on `size` rows of the map named `of`."""
    with eagerly_if_known(noise):
        noise = as_covariance(noise, "The noise")
        noise = validated(noise, None, "The noise", must_be_definite=must_be_definite)
    if (A := as_matrix(noise)).matrix_shape[0] != size:
        raise TangentError(
            f"The noise must be {size} × {size}, as {of} has {size} rows, but has shape {A.shape}."
        )
    return noise


def as_linear_map(A: Any, name: str, n: int) -> Any:
    A = as_operand(A, name)
    if as_matrix(A).matrix_shape[1] != n or jnp.issubdtype(as_matrix(A).dtype, jnp.complexfloating):
        raise TangentError(
            f"{name} must be real, of shape (..., m, {n}) to match the Gaussian, but is "
            f"{as_matrix(A).dtype} of shape {as_matrix(A).shape}."
        )
    return A


def as_offset(b: Any, size: int) -> Array | None:
    if b is None:
        return None
    b = as_array(b, "b")
    return as_vectors(b, "b", size, "A's rows") if b.ndim else b
