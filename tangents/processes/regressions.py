"""The process at each of many points, regressed on its values at that point's neighbours.

A group is a point's w neighbours and then the point itself. With K for the neighbours' covariance
and k for theirs with the point, the weights are K⁻¹ k, and the variance that they leave is the
point's own less kᵀ K⁻¹ k. Groups lie along the last axis, and are taken in chunks that stay in the
cache. The reverse pass finds each chunk again, so no pass holds every covariance.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import is_inexact, split
from tangents.kernels.indexing import take
from tangents.kernels.linalg.packed import solve_packed
from tangents.kernels.xla.closures import as_pytree
from tangents.kernels.xla.widened import in_float64
from tangents.matrices.reading.inputs import common_dtype
from tangents.processes.kernel import AbstractKernel

ENTRIES_PER_CHUNK = 2**17
# Coordinates are far from their origin if that costs float32 more than this factor of their range.
FAR = 8
MOST_WIDE_PARAMETERS = 64

KernelFunction = Callable[[Array, Array], Array]
# From the coordinates of a chunk's groups, `(…, w + 1, c)`, to the lower triangles `(t, c)`.
Triangles = Callable[[Array], Array]


def _at_pairs(kernel: KernelFunction, groups: Array) -> Array:
    def one(x: Array, y: Array) -> Array:
        value = jnp.asarray(kernel(x, y))
        if value.size != 1 or jnp.iscomplexobj(value):
            raise TangentError(
                f"The kernel must give one real number for two points of shape {x.shape}, but gave "
                f"{value.dtype} of shape {value.shape}."
            )
        return value.reshape(())

    first, second = (groups[:, places] for places in np.tril_indices(groups.shape[1]))
    return jax.vmap(jax.vmap(one, 1), 1)(first, second)


def _in_float64(kernel: KernelFunction, like: Array) -> Triangles:
    """For coordinates that come as two float32s, whose sum is exact."""

    def evaluate(pairs: Array) -> Array:
        high, low = pairs.astype(jnp.float64)
        return _at_pairs(kernel, high + low)

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        function = as_pytree(evaluate, like)
    leaves = split(function, is_inexact)[0]
    if (count := sum(x.size for x in leaves)) > MOST_WIDE_PARAMETERS:
        raise TangentError(
            f"These points are too far from their origin for float32, and the kernel has {count} "
            "parameters, too many to evaluate it in float64. Subtract the origin, or use float64."
        )
    others, with_others = split(function, lambda x: not is_inexact(x))
    parameters, unravel = ravel_pytree(leaves)

    def at(parameters: Array, data: Any) -> Array:
        with_parameters = split(with_others(data[1]), is_inexact)[1]
        return with_parameters(unravel(parameters.astype(jnp.float32)))(data[0])

    return lambda pairs: in_float64(at, parameters, (pairs, others))


def dtype_of(kernel: KernelFunction, *others: Any) -> np.dtype:
    """That of the work. A plain function has no dtype of its own, and takes JAX's default."""
    if isinstance(kernel, AbstractKernel):
        return common_dtype((kernel, others))
    return jnp.result_type(float)


def _coordinates(kernel: KernelFunction, points: np.ndarray, dtype: Any) -> np.ndarray:
    """As `(d, n)`, or as two such arrays that add up to them if one would lose their digits."""
    if isinstance(kernel, AbstractKernel):  # it is stationary, so the origin can move
        points = points - (points.min(axis=0) + points.max(axis=0)) / 2
    high = points.T.astype(dtype)
    is_far = np.abs(points).max() > FAR * np.ptp(points, axis=0).max()
    return (
        np.stack([high, (points.T - high).astype(dtype)])
        if is_far and dtype != np.float64
        else high
    )


class Regressions(NamedTuple):
    weights: Array  # (count, w), which are zero where there is no neighbour
    variances: Array  # (count,)
    sizes: Array  # of the terms that were subtracted to give each of those


def regressions(
    kernel: KernelFunction, points: np.ndarray, noise: Array, groups: np.ndarray
) -> Regressions:
    """`groups` index the points and their `noise`, with −1 for a neighbour that is missing."""
    count, width = groups.shape[0], groups.shape[1] - 1
    rows, columns = np.tril_indices(width + 1)
    size = min(count, max(16, ENTRIES_PER_CHUNK // len(rows) // 16 * 16))
    chunks = np.pad(groups, [(0, -count % size), (0, 0)], "edge").reshape(-1, size, width + 1).mT
    # The barrier stops XLA from gathering every group while it compiles.
    constants: Any = _coordinates(kernel, points, noise.dtype), chunks.astype(np.int32)
    coordinates, chunks = lax.optimization_barrier(constants)
    triangles_of: Callable[..., Array] = partial(_at_pairs, kernel)
    if coordinates.ndim == 3:
        triangles_of = _in_float64(
            kernel, jnp.zeros((2, points.shape[1], width + 1, size), noise.dtype)
        )
    is_diagonal = (rows == columns)[:, None]

    @jax.checkpoint
    def chunk(group: Array) -> Regressions:
        is_given, group = group >= 0, jnp.where(group >= 0, group, group[-1:])
        own = jnp.where(is_given, take(noise, group), 1)
        found = triangles_of(take(coordinates, group)).astype(noise.dtype)
        found = jnp.where(is_given[rows] & is_given[columns], found, 0)
        found += jnp.where(is_diagonal, own[rows], 0)
        among, crossed, total = found[: -width - 1], found[-width - 1 : -1], found[-1]
        weights = solve_packed(among, crossed)
        variances = among[np.flatnonzero(is_diagonal)[:-1]]
        sizes = lax.stop_gradient(total + jnp.sum(weights * variances * weights, axis=0))
        return Regressions(weights.T, total - jnp.sum(weights * crossed, axis=0), sizes)

    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], lax.map(chunk, chunks))
