"""Arrays as users bring them, to arrays that the library can compute with."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike, DTypeLike, PyTree

from tangents.core.errors import TangentError, require_formable
from tangents.core.registry import is_registered
from tangents.core.trees import is_array, is_inexact, is_number, is_traced, to_jax, to_numpy
from tangents.kernels.arrays import diagonal
from tangents.matrices.reading.labels import both_axes, require_one_order, without_missing

ASYMMETRY_TOLERANCE = 1e-3  # of the product of the two deviations that an entry joins


class SupportsArray(Protocol):
    """Anything that NumPy can read, such as a data frame."""

    def __array__(self) -> np.ndarray: ...


ArrayInput: TypeAlias = ArrayLike | SupportsArray | Sequence["ArrayInput"]


def as_numpy_numbers(x: Any) -> np.ndarray:
    """Data frames with mixed or nullable columns arrive as objects, and become floats."""
    values = to_numpy(x)
    return (
        without_missing(values).astype(float) if values.dtype == object and values.ndim else values
    )


def as_array(x: Any, name: str, *, widens_halves: bool = True) -> Array:
    """A JAX array. Integers stay so, and take the dtype of whatever they are used with.

    Data in half precision become float32. A matrix's own fields are refused instead, since that
    rounding can leave it indefinite.
    """
    if scipy.sparse.issparse(x):  # a dense field or a vector was asked for, so it is to be formed
        require_formable(x.shape, x)
        x = x.toarray()
    try:
        if not (is_number(x) or is_traced(x)):
            x = as_numpy_numbers(x)
        array = to_jax(x)
    except TangentError:
        raise
    except (TypeError, ValueError) as error:
        raise TangentError(
            f"{name} must be a rectangular array of numbers, but this {type(x).__name__} is not "
            f"({error}). Convert it, and fill or drop any missing values."
        ) from None
    if is_inexact(array) and jnp.finfo(array.dtype).bits < 32:
        if widens_halves:
            return array.astype(jnp.float32)
        raise TangentError(
            f"{name} has dtype {array.dtype}. Half precision is too coarse for linear algebra: "
            "cast it with `.astype(jnp.float32)`."
        )
    return array


def as_field(x: Any, name: str, shape: str, *, square: bool = False) -> Array:
    """A floating-point array with the trailing axes that `shape`, such as `"n, k"`, names."""
    if square:
        require_one_order(both_axes(name, x))
    array = as_array(x, name, widens_halves=False)
    rank = len(shape.split(",")) if shape else 0
    if array.ndim < rank or (square and array.shape[-1] != array.shape[-2]):
        raise TangentError(f"{name} must have shape (..., {shape}), but has shape {array.shape}.")
    if is_inexact(array):
        return array
    return array + 0.0 if array.weak_type else array.astype(float)


def common_dtype(tree: PyTree) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(float, *filter(is_inexact, jax.tree.leaves(tree)))


def with_precision(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """Floating-point arrays in the precision of `dtype`, each still real or complex."""
    real = jnp.finfo(dtype).dtype

    def convert(x: Any) -> Any:
        if not (is_array(x) and is_inexact(x)):
            return x
        return _as_dtype(x, np.result_type(real, np.complex64) if jnp.iscomplexobj(x) else real)

    return jax.tree.map(convert, tree)


def in_common_precision(*values: Any) -> tuple[Any, ...]:
    return with_precision(values, common_dtype(values))


def _as_dtype(x: Any, dtype: DTypeLike) -> Array:
    already = isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type
    return x if already else jax.lax.convert_element_type(x, dtype)


def in_common_dtype(*values: Any) -> tuple[Any, ...]:
    """Matrices and arrays in one dtype.

    A type that does not set `conjugates_by_field` gets the precision alone, since its real
    parameters may mean nothing as complex numbers.
    """
    dtype = common_dtype(values)

    def is_foreign(x: Any) -> bool:
        return is_registered(x) and not getattr(x, "conjugates_by_field", False)

    def convert(x: Any) -> Any:
        return with_precision(x, dtype) if is_foreign(x) else _as_dtype(x, dtype)

    return jax.tree.map(convert, values, is_leaf=is_foreign)


def as_indices(indices: range | Array) -> Array:
    return jnp.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def is_nearly_symmetric(a: Array) -> Array:
    """Whether each matrix of a batch `(..., n, n)` equals its transpose, within the tolerance."""
    a = jax.lax.stop_gradient(a)
    deviations = jnp.sqrt(jnp.abs(diagonal(a)))
    allowed = ASYMMETRY_TOLERANCE * deviations[..., None] * deviations[..., None, :]
    return ~jnp.any(jnp.abs(a - a.mT) > allowed, axis=(-2, -1))
