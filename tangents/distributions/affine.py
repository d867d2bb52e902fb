"""The image of a Gaussian under a linear map with noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import require_formable
from tangents.core.trees import held_fixed
from tangents.inference.residuals import as_step
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.kernels.linalg.rank import mapped_root, pivoted_root
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.covariance.arguments import as_linear_map, as_noise, as_offset
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import TOO_VAGUE_FOR_ENTRIES, refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.covariance.validity import if_valid
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.kernels.images import (
    WithRoot,
    dense_image,
    factor_of_image,
    holds_image,
)
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dense.symmetric import Symmetric
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.dispatch.guards import require_invertible_map
from tangents.matrices.dispatch.pairs import congruent, structured_congruence, structured_sum
from tangents.matrices.dispatch.table import Rules
from tangents.matrices.inverse import holds_inverse, unwrap_inverse
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import (
    as_matrix,
    as_result,
    operation,
)
from tangents.matrices.sparse.symmetric import SparseSymmetric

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
        fault = Fault(
            "The image is singular, because the noise does not fill what A leaves out, and a "
            "Cholesky cannot hold it. Start from a Semidefinite."
        )
        refuse_nan(mapped, (cov, A, noise), fault)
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
    if (noise := as_matrix(noise)).matrix_traits.stores_dense and isinstance(cov, Cholesky):
        with jax.debug_nans(False):  # singular noise is valid here
            noise = factorise(noise, "singular").matrix  # so its root and its checks share the work
    return if_valid(noise, *if_valid(cov, image, _NOISY_IMAGE(cov, A, noise)))


def _is_stored_state(cov: Any, A: AbstractMatrix) -> bool:
    """Whether this may be a step of a recursion, on a state that is held as its entries."""
    return isinstance(cov, Semidefinite) and A.matrix_shape == cov.matrix_shape


def _image_as_array(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix | None) -> Array:
    """A Σ Aᵀ + noise, as an array that rounding has left semidefinite."""
    m = A.matrix_shape[0]
    require_formable((m, m), cov, A)

    def one(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
        with jax.debug_nans(False):
            source = factorise(cov, "singular").dense_with_root()
            if cov.matrix_traits.definite:
                # An earlier map without full rank may have left it singular. It still has an image.
                spare, failed = pivoted_root(source.matrix)[0], jnp.isnan(source.root)
                source = WithRoot.of(
                    source.matrix, jnp.where(failed.any(), spare, source.root), False
                )
        step = source, A.checked_dense(), factorise(noise, "singular").dense_with_root()
        found = dense_image(*step)
        if _is_stored_state(cov, A):
            return nan_unless(holds_image(*step, found), found.matrix)
        return found.matrix

    noise = LowRank(jnp.zeros((m, 0), cov.dtype)) if noise is None else noise
    return vectorize(one, MATRIX, MATRIX, MATRIX)(cov, A, noise)


@_EXACT_IMAGE.built_in(AbstractMatrix, AbstractMatrix)
def _as_congruence(cov: AbstractMatrix, A: AbstractMatrix) -> Any:
    """`congruence`'s result, with a `Semidefinite` for a dense one that may be singular."""
    result, (m, n) = congruent(cov, A), A.matrix_shape
    holds_sums = isinstance(result, Symmetric | SparseSymmetric)
    if holds_sums and not isinstance(A, ScaledIdentity) and (m > n or may_be_singular(cov)):
        return Semidefinite(_image_as_array(cov, A, None))
    return as_result(result)


@_EXACT_IMAGE.built_in(LowRank, AbstractMatrix)
def _by_mapping_factor(cov: LowRank, A: AbstractMatrix) -> Any:
    if not A.matrix_traits.stores_dense:
        return NotImplemented
    return LowRank(vectorize(mapped_root, 2, 2)(A.to_dense(), cov.factor))


@_EXACT_IMAGE.built_in(Kronecker, Kronecker)
def _factor_by_factor(cov: Kronecker, A: Kronecker) -> Any:
    if structured_congruence(cov, A) is None:  # their grids differ
        return NotImplemented
    return Kronecker(*map(_EXACT_IMAGE, cov.matrix_parts, A.matrix_parts))


@_NOISY_IMAGE.built_in(Cholesky, AbstractMatrix)
def _as_cholesky(cov: Cholesky, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    def factor(cov: Cholesky, A: AbstractMatrix, noise: AbstractMatrix) -> Array:
        with jax.debug_nans(False):  # singular noise is valid here
            shocks = factorise(noise, "singular")
            is_definite = factorise(held_fixed(shocks.matrix)).status.ok
        lower = jnp.tril(cov.factor)
        return factor_of_image(lower, A.checked_dense(), shocks.dense_with_root(), is_definite)

    return Cholesky(vectorize(factor, MATRIX, MATRIX, MATRIX)(cov, A, noise), lower=True)


@_NOISY_IMAGE.built_in(Semidefinite, AbstractMatrix)
def _as_semidefinite(cov: Semidefinite, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    return Semidefinite(_image_as_array(cov, A, noise))


@_NOISY_IMAGE.built_in(AbstractMatrix, AbstractMatrix)
def _as_sum(cov: AbstractMatrix, A: AbstractMatrix, noise: AbstractMatrix) -> AbstractMatrix:
    (m, n), cov, noise = A.matrix_shape, unwrap_inverse(cov), unwrap_inverse(noise)
    # An inverse cannot hold a map with a zero on its diagonal, although the sum may be definite.
    # And with singular noise, the parts of a composite could be left singular in definite classes.
    unsafe = holds_inverse(cov) or (may_be_singular(noise) and bool(cov.stored_parts))
    mapped = None if unsafe else structured_congruence(cov, A)
    if mapped is None and m > n and noise.matrix_traits.diagonal and not may_be_singular(cov):
        mapped = LowRank(A.matmul_columns(factorise(cov, "singular").root().checked_dense()))
    if (total := structured_sum(mapped, noise)) is not None:
        return total
    has_root = cov.matrix_traits.stores_dense or cov.cost_of("smooth_root") is not Cost.DENSE
    if may_be_singular(noise) or (may_be_singular(cov) and has_root):
        dense = _image_as_array(cov, A, noise)
        return Semidefinite(dense) if may_be_singular(noise) else PDMat(dense)
    require_formable((m, m), cov, A)
    outer = A.checked_dense()
    return PDMat(plus(matmul(outer, cov.matmul_columns(outer.mT)), noise.checked_dense()))
