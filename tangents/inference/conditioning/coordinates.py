"""Some coordinates of a Gaussian: their marginal, and the others given their values."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.errors import TangentError, require_formable
from tangents.core.trees import is_traced, to_numpy
from tangents.inference.conditioning.observation import Observation
from tangents.inference.conditioning.routes import find_posterior
from tangents.inference.conditioning.singular import REDUNDANT
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.definite import marginal_of
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.covariance.equivalents import equivalent
from tangents.matrices.covariance.factor import factorise, factorise_by_type
from tangents.matrices.covariance.refusals import refuse
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.covariance.validity import if_valid, is_covariance, nan_unless_valid
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.inverse import Inverse, inverted, unwrap_inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.reading.inputs import as_indices, in_common_dtype
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, operation
from tangents.matrices.sparse.algebra import holds_sparse
from tangents.matrices.sparse.symmetric import SparseSymmetric

Indices = range | Array
_REDUNDANT_COORDINATES = Fault(
    "The coordinates at indices are redundant: some follow from the others, or have no variance, "
    "so their covariance is singular. Give only independent ones."
)


def read_indices(indices: Any, n: int, name: str) -> Any:
    """A `range` for a slice with a step of 1, and otherwise a vector of integers.

    Structure follows from the argument's type, never its values, so only a slice keeps more.
    """
    if is_traced(indices):
        indices = jnp.asarray(indices)
        if indices.ndim != 1 or not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TangentError(
                "Traced indices must be a vector of integers, whose length is known."
            )
        # In a narrow or an unsigned dtype, arithmetic with n would wrap around. An unsigned index
        # that is too large for a signed one must stay outside.
        signed = indices.astype(int)
        return jnp.where((signed < 0) & (indices > 0), n, signed)
    run = range(n)[indices] if isinstance(indices, slice) else None
    chosen = to_numpy(indices if run is None else run)
    if chosen.dtype == bool and chosen.shape == (n,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not chosen.size:
        raise TangentError(
            f"{name} needs as indices a slice, a list of integers or a boolean mask of length {n}, "
            f"which selects something, but got {indices!r}. For one coordinate, pass [i]."
        )
    inside = chosen.min() >= -n and chosen.max() < n
    if not inside or len(np.unique(chosen.astype(int) % n)) < len(chosen):
        raise TangentError(
            f"{name} needs distinct indices below {n}, but got {chosen}. A repeated one would "
            "make the covariance singular."
        )
    return run if run is not None and run.step == 1 else chosen.astype(int) % n


def _faults(indices: Indices, n: int) -> tuple[Array, Array]:
    """Whether the indices lie inside, and are distinct. Traced ones could not be refused."""
    if isinstance(indices, range):
        return jnp.array(True), jnp.array(True)
    return jnp.all((indices >= -n) & (indices < n)), jnp.all(jnp.diff(jnp.sort(indices % n)) > 0)


def marginal(mean: Array, cov: Any, indices: Any) -> tuple[Array, Any]:
    return _marginal(mean, cov, read_indices(indices, mean.shape[-1], "marginal"))


@operation
def _marginal(mean: Array, cov: Any, indices: Indices) -> tuple[Array, Any]:
    n = mean.shape[-1]
    if isinstance(indices, range):
        part = vectorize(lambda A: marginal_of(A, indices), MATRIX)(as_matrix(cov))
        return if_valid(cov, mean[..., indices.start : indices.stop], part)
    # A repeated index leaves the mean right, but no density.
    inside, distinct = _faults(indices, n)
    part = vectorize(marginal_of, MATRIX, None)(as_matrix(cov), indices % n)
    part = nan_unless_valid(inside & distinct, part)
    return if_valid(cov, nan_unless(inside, mean[..., indices]), part)


def given(mean: Array, cov: Any, indices: Any, values: Any) -> tuple[Array, Any]:
    require_one_order({"indices": (indices, -1), "values": (values, -1)})
    n = mean.shape[-1]
    indices = read_indices(indices, n, "given")
    if len(indices) >= n:
        raise TangentError(
            f"given's indices fix all {n} coordinates, so none is left. For the density of those "
            "values, use `log_prob`."
        )
    values = as_real_vectors(values, "values", len(indices), "indices")
    mean, rest, status = _given(mean, cov, indices, values, _sparse_block(cov, indices, n))
    refuse(status.reworded(REDUNDANT, _REDUNDANT_COORDINATES), cov, valid=(cov,))
    return mean, rest


def _sparse_block(cov: Any, indices: Any, n: int) -> AbstractMatrix | None:
    """A sparse precision's block on the other coordinates. Its pattern needs concrete indices."""
    precision = equivalent(cov.operand) if isinstance(cov, Inverse) and holds_sparse(cov) else None
    if is_traced(indices) or not isinstance(precision, SparseSymmetric):
        return None
    return precision.block_on(np.setdiff1d(np.arange(n), indices))


def other_indices(indices: Indices, n: int) -> Indices:
    if isinstance(indices, range) and (indices.start == 0 or indices.stop == n):
        return range(indices.stop, n) if indices.start == 0 else range(indices.start)
    is_left = jnp.ones(n, bool).at[as_indices(indices)].set(False)
    return jnp.nonzero(is_left, size=n - len(indices))[0]


@operation
def _given(
    mean: Array, cov: Any, indices: Indices, values: Array, block: Any
) -> tuple[Array, Any, Status]:
    n = mean.shape[-1]
    mean, cov, values, block = in_common_dtype(mean, as_matrix(cov), values, block)
    rest, fixed = other_indices(indices, n), as_indices(indices) % n

    def one(cov: Any, block: Any, places: Any, surprise: Array) -> tuple[Array, Any, Status]:
        valid = jnp.logical_and(*_faults(places[0], n)) & is_covariance(cov)
        problem, status = (cov, places[1], places[2], surprise[:, None]), Status()
        if may_be_singular(cov):
            shift, part, status = _given_singular(*problem)
        else:
            shift, part = _given_definite(block, *problem)
        return nan_unless(valid, shift[:, 0]), nan_unless_valid(valid, part), status

    model, ranks = (cov, block, (indices, fixed, rest)), (MATRIX, MATRIX, None)
    shift, part, status = vectorize(one, *ranks, 1)(*model, plus(values, -mean[..., fixed]))
    if shift.shape[:-1] != batch_shape(cov):  # a batch of values shares one covariance
        unsurprised = partial(one, surprise=jnp.zeros(len(fixed), mean.dtype))
        part = vectorize(lambda *xs: unsurprised(*xs)[1], *ranks)(*model)
    return plus(mean[..., as_indices(rest)], shift), part, status


def _given_singular(
    cov: AbstractMatrix, fixed: Array, rest: Indices, surprise: Array
) -> tuple[Array, AbstractMatrix, Status]:
    n, m = cov.matrix_shape[0], len(fixed)
    require_formable((m, n), cov)
    H = as_matrix((fixed[:, None] == jnp.arange(n)[None]).astype(cov.dtype))
    seen = Observation(H, factorise_by_type(LowRank(jnp.zeros((m, 0), cov.dtype))), is_exact=True)
    found = find_posterior(factorise(cov, "improper", cov.dtype), seen, dense=True)
    return found.shift(surprise)[as_indices(rest)], marginal_of(found.cov, rest), found.status


def _structured_block(precision: AbstractMatrix, rest: Indices) -> AbstractMatrix | None:
    """The precision's block on `rest`, if it has a structure."""
    if (form := precision.marginal_form(rest)) is not None:
        return form
    width = precision.matrix_traits.half_bandwidth
    if isinstance(precision, BlockDiagonal) and precision.cost_of("entries") is Cost.LINEAR:
        width = max(block.matrix_shape[0] for block in precision.matrix_parts) - 1
    if width is None:
        return None
    # Leaving out rows and columns moves the other entries only nearer to the diagonal.
    places, count = as_indices(rest), len(rest)
    offsets, columns = jnp.indices((min(width + 1, count), count))
    rows = jnp.minimum(offsets + columns, count - 1)
    bands = equivalent(precision).entries(places[rows], places[columns])
    return SymmetricBanded(jnp.where(offsets + columns < count, bands, 0))


def _given_definite(
    block: AbstractMatrix | None, cov: AbstractMatrix, fixed: Array, rest: Indices, surprise: Array
) -> tuple[Array, AbstractMatrix]:
    """The precision of the rest is a block of the whole precision. Failing that, use a root."""
    precision, m = unwrap_inverse(inverted(cov)), len(fixed)
    block = block or _structured_block(precision, rest)
    if block is None and (form := equivalent(cov)) is not cov:
        return _given_definite(None, form, fixed, rest, surprise)
    if block is None and isinstance(cov, Inverse):
        block = marginal_of(precision, rest)
    if block is not None:
        scattered = jnp.zeros((cov.matrix_shape[0], 1), surprise.dtype).at[fixed].set(surprise)
        pull = factorise(precision).apply(scattered)[as_indices(rest)]
        part = unwrap_inverse(inverted(block))
        return -factorise(part).apply(pull), part
    # With the fixed coordinates first, the corner of the Cholesky factor is that of the rest.
    require_formable(cov.matrix_shape, cov)
    root = factorise(cov).root().to_dense()[jnp.concatenate([fixed, as_indices(rest)])]
    factor = orthonormalise(root.T, jnp.zeros_like(root[:, 0])).factor
    shift = matmul(factor[m:, :m], solve_triangular(factor[:m, :m], surprise))
    return shift, Cholesky(factor[m:, m:], lower=True)
