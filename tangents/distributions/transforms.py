"""The mean and covariance of an affine image, and of a marginal."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.core.trees import is_traced
from tangents.distributions.covariance import spoiled_unless
from tangents.kernels.arrays import nan_unless, plus
from tangents.matrices.algebra import unchecked_congruence
from tangents.matrices.definite import marginal_of
from tangents.matrices.guards import require_invertible_map
from tangents.matrices.inputs import as_array
from tangents.matrices.labels import require_one_order
from tangents.matrices.operands import as_matrix, as_operand, as_vectors, operation


def as_linear_map(A: Any, name: str, n: int) -> Any:
    A = as_operand(A, name)
    if as_matrix(A).matrix_shape[1] != n or jnp.issubdtype(as_matrix(A).dtype, jnp.complexfloating):
        raise TangentError(
            f"{name} must be real, of shape (..., m, {n}) to match the Gaussian, but is "
            f"{as_matrix(A).dtype} of shape {as_matrix(A).shape}."
        )
    return A


def affine(mean: Array, cov: Any, A: Any, b: Any) -> tuple[Array, Any]:
    require_one_order({"A's rows": (A, 0), "b": (b, -1)})
    A = as_linear_map(A, "A", mean.shape[-1])
    image, mapped = _image(mean, cov, A)
    require_invertible_map(cov, A, mapped)
    if b is not None:
        b = as_array(b, "b")
        image = plus(image, as_vectors(b, "b", image.shape[-1], "A's rows") if b.ndim else b)
    return image, mapped


def _if_valid(source: Any, mean: Array, cov: Any) -> tuple[Array, Any]:
    """The result, or NaN if `source` is no covariance, since the result need not show that.

    A singular `source`, such as a projection leaves, has no density but does have an image.
    """
    valid = as_matrix(source).semidefiniteness()
    return spoiled_unless(valid, mean, 1), spoiled_unless(valid, cov)


@operation
def _image(mean: Array, cov: Any, A: Any) -> tuple[Array, Any]:
    return _if_valid(cov, (as_matrix(A) @ mean[..., None])[..., 0], unchecked_congruence(cov, A))


def marginal(mean: Array, cov: Any, indices: Any) -> tuple[Array, Any]:
    n = mean.shape[-1]
    if is_traced(indices):
        return _marginal(mean, cov, jnp.asarray(indices))
    run = range(n)[indices] if isinstance(indices, slice) else None
    chosen = np.asarray(indices if run is None else run)
    _check_indices(chosen, n)
    # Structure follows from the argument's type, never its values, so only a slice keeps more.
    if run is not None and run.step == 1:
        return _marginal(mean, cov, run)
    return _marginal(mean, cov, np.arange(n)[chosen])


def _check_indices(indices: np.ndarray, n: int) -> None:
    if indices.dtype == bool and indices.shape == (n,) and indices.any():
        return
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise TangentError(
            f"marginal needs a slice, a list of integers or a boolean mask of length {n}, which "
            f"selects something, but got {indices!r}. For one coordinate, pass [i]."
        )
    if (
        indices.min() < -n
        or indices.max() >= n
        or len(np.unique(indices.astype(int) % n)) < len(indices)
    ):
        raise TangentError(
            f"marginal needs distinct indices below {n}, but got {indices}. A repeated one would "
            "make the covariance singular."
        )


@operation
def _marginal(mean: Array, cov: Any, indices: range | Array) -> tuple[Array, Any]:
    n = mean.shape[-1]
    if isinstance(indices, range):
        part = vectorize(lambda A: marginal_of(A, indices), MATRIX)(as_matrix(cov))
        return _if_valid(cov, mean[..., indices.start : indices.stop], part)
    if indices.ndim != 1 or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TangentError("Traced indices must be a vector of integers, whose length is known.")
    # Traced indices cannot be refused. A repeated one leaves the mean right, but no density.
    inside = jnp.all((indices >= -n) & (indices < n))
    distinct = jnp.all(jnp.diff(jnp.sort(indices % n)) > 0)
    part = vectorize(lambda A: marginal_of(A, indices % n), MATRIX)(as_matrix(cov))
    part = spoiled_unless(inside & distinct, part)
    return _if_valid(cov, nan_unless(inside, mean[..., indices]), part)
