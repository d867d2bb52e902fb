"""The image of a Gaussian under a linear map with noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import require_formable
from tangents.core.trees import held_fixed
from tangents.distributions.arguments import as_linear_map, as_noise, as_offset
from tangents.distributions.residuals import as_step
from tangents.distributions.singular import TOO_VAGUE_FOR_ENTRIES, refuse_nan, rooted
from tangents.distributions.validity import if_valid, may_be_singular
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.kernels.dense import semidefinite
from tangents.kernels.dense.semidefinite import Rooted
from tangents.matrices import (
    AbstractMatrix,
    Cholesky,
    Kronecker,
    LowRank,
    PDMat,
    ScaledIdentity,
    Semidefinite,
    SparseSymmetric,
    Symmetric,
)
from tangents.matrices.dispatch.guards import require_invertible_map
from tangents.matrices.dispatch.pairs import congruent, structured_congruence, structured_sum
from tangents.matrices.dispatch.table import Rules
from tangents.matrices.equivalents import factorised
from tangents.matrices.inverse import holds_inverse, opened
from tangents.matrices.lifted import with_roots
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_result,
    operation,
)

# The rules for A Σ Aᵀ, and for A Σ Aᵀ + noise, by the classes of Σ and A.
_EXACT_IMAGE, _NOISY_IMAGE = Rules("exact image"), Rules("noisy image")


def affine(mean: Array, cov: Any, A: Any, b: Any, noise: Any) -> tuple[Array, Any]:
    require_one_order({"A's rows": (A, 0), "b": (b, -1)} | both_axes("the noise", noise))
    A = as_linear_map(A, "A", mean.shape[-1])
    m = as_matrix(A).matrix_shape[0]
    b = as_offset(b, m)
    noise = None if noise is None else as_noise(noise, m, "A", must_be_definite=False)
    image, mapped = _image(mean, cov, A, noise)
    require_invertible_map(cov, A, mapped)
    if _is_stored_state(cov, as_matrix(A)):
        refuse_nan(mapped, (cov, A, noise), TOO_VAGUE_FOR_ENTRIES, valid=(cov, noise))
    elif noise is not None and isinstance(cov, Cholesky):
        message = (
            "The image is singular, because the noise does not fill what A leaves out, and a "
            "Cholesky cannot hold it. Start from a Semidefinite."
        )
        refuse_nan(mapped, (cov, A, noise), message)
    return image if b is None else plus(image, b), mapped


@operation
def _image(mean: Array, cov: Any, A: Any, noise: Any) -> tuple[Array, Any]:
    mean, cov, A, noise = in_common_precision(mean, cov, A, noise)
    cov, A = as_matrix(cov), as_matrix(A)
    return as_step(_mapped, cov)(mean, cov, A, noise)


def _mapped(mean: Array, cov: AbstractMatrix, A: AbstractMatrix, noise: Any) -> tuple[Array, Any]:
    image = A.matmul_columns(mean[..., None])[..., 0]
    if noise is None:
        return if_valid(cov, image, _EXACT_IMAGE(cov, A))
    return if_valid(noise, *if_valid(cov, image, _NOISY_IMAGE(cov, A, as_matrix(noise))))


def _is_stored_state(cov: Any, A: AbstractMatrix) -> bool:
    """Whether this may be a step of a recursion, on a state that is held as its entries."""
    return isinstance(cov, Semidefinite) and A.matrix_shape == cov.matrix_shape


def _dense_image(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix | None) -> Array:
    """A Σ Aᵀ + noise, as an array that rounding has left semidefinite."""
    m = A.matrix_shape[0]
    require_formable((m, m), cov, A)

    def one(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
        with jax.debug_nans(False):
            source = rooted(cov)
            if cov.matrix_traits.definite:
                # An earlier map without full rank may have left it singular. It still has an image.
                spare, failed = semidefinite.pivoted_root(source.matrix)[0], jnp.isnan(source.root)
                source = Rooted.of(
                    source.matrix, jnp.where(failed.any(), spare, source.root), False
                )
        step = source, A.checked_dense(), rooted(noise)
        found = semidefinite.image(*step)
        if _is_stored_state(cov, A):
            return nan_unless(semidefinite.holds_image(*step, found), found.matrix)
        return found.matrix

    noise = LowRank(jnp.zeros((m, 0), cov.dtype)) if noise is None else noise
    return vectorize(one, MATRIX, MATRIX, MATRIX)(cov, A, noise)


@_EXACT_IMAGE.built_in(AbstractMatrix, AbstractMatrix)
def _as_congruence(cov: AbstractMatrix, A: AbstractMatrix) -> Any:
    """`congruence`'s result, with a `Semidefinite` for a dense one that may be singular."""
    result, (m, n) = congruent(cov, A), A.matrix_shape
    holds_sums = isinstance(result, Symmetric | SparseSymmetric)
    if holds_sums and not isinstance(A, ScaledIdentity) and (m > n or may_be_singular(cov)):
        return Semidefinite(_dense_image(cov, A, None))
    return as_result(result)


@_EXACT_IMAGE.built_in(LowRank, AbstractMatrix)
def _by_mapping_factor(cov: LowRank, A: AbstractMatrix) -> Any:
    if not A.matrix_traits.stores_dense:
        return NotImplemented
    return LowRank(vectorize(semidefinite.mapped_root, 2, 2)(A.to_dense(), cov.factor))


@_EXACT_IMAGE.built_in(Kronecker, Kronecker)
def _factor_by_factor(cov: Kronecker, A: Kronecker) -> Any:
    if structured_congruence(cov, A) is None:  # their grids differ
        return NotImplemented
    return Kronecker(*map(_EXACT_IMAGE, cov.matrix_parts, A.matrix_parts))


@_NOISY_IMAGE.built_in(Cholesky, AbstractMatrix)
def _as_cholesky(cov: Cholesky, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    def factor(cov: Cholesky, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
        with jax.debug_nans(False):  # singular noise is valid here
            if noise.matrix_traits.stores_dense:  # its root and its check share one factorisation
                noise = with_roots(noise)
            is_definite = jnp.isfinite(factorised(held_fixed(noise)).logdet())
        lower = jnp.tril(cov.factor)
        return semidefinite.factor_of_image(lower, A.checked_dense(), rooted(noise), is_definite)

    return Cholesky(vectorize(factor, MATRIX, MATRIX, MATRIX)(cov, A, noise), lower=True)


@_NOISY_IMAGE.built_in(Semidefinite, AbstractMatrix)
def _as_semidefinite(cov: Semidefinite, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    return Semidefinite(_dense_image(cov, A, noise))


@_NOISY_IMAGE.built_in(AbstractMatrix, AbstractMatrix)
def _as_sum(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    (m, n), cov, noise = A.matrix_shape, opened(cov), opened(noise)
    # An inverse cannot hold a map with a zero on its diagonal, although the sum may be definite.
    # And with singular noise, the parts of a composite could be left singular in definite classes.
    unsafe = holds_inverse(cov) or (may_be_singular(noise) and bool(cov.stored_parts))
    mapped = None if unsafe else structured_congruence(cov, A)
    if mapped is None and m > n and noise.matrix_traits.diagonal and not may_be_singular(cov):
        mapped = LowRank(A.matmul_columns(with_roots(cov).smooth_root().checked_dense()))
    if (total := structured_sum(mapped, noise)) is not None:
        return total
    if may_be_singular(noise) or may_be_singular(cov):
        dense = _dense_image(cov, A, noise)
        return Semidefinite(dense) if may_be_singular(noise) else PDMat(dense)
    require_formable((m, m), cov, A)
    outer = A.checked_dense()
    return PDMat(plus(matmul(outer, cov.matmul_columns(outer.mT)), noise.checked_dense()))
