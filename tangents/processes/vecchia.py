"""Vecchia's approximation, in which each point depends only on its nearest earlier neighbours.

The density is then a product of regressions. Each gives one column of a sparse factor of the
precision: 1 at the point and minus the weights at its neighbours, over the residual's deviation.
"""

from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import TangentError
from tangents.kernels.arrays import at_least, nan_unless, times
from tangents.kernels.indexing import take
from tangents.kernels.singularity import least_nonzero_eigenvalue, most_negative_eigenvalue
from tangents.kernels.units import inverse_root
from tangents.matrices.abstract.base import MatrixLike
from tangents.matrices.covariance.refusals import refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.inputs import ArrayInput, in_common_precision
from tangents.matrices.reading.labels import both_axes, require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, operation
from tangents.matrices.sparse.cholesky import SparseCholesky
from tangents.matrices.sparse.patterns import SparsePattern, require_few_terms
from tangents.processes import neighbours as geometry
from tangents.processes.kernel import AbstractKernel, as_diagonal_noise
from tangents.processes.regressions import KernelFunction, dtype_of, regressions

_SINGULAR = Fault(
    "The covariance of some point and its neighbours is singular at this precision. Points that "
    "repeat, or that a smooth kernel cannot tell apart, need noise: pass some, merge those points, "
    "or use float64. Check too that the kernel is finite and positive definite."
)


@final
@jax.tree_util.register_static
class Vecchia:
    """The geometry of Vecchia's approximation to a Gaussian process at `points`, in any dimension.

    It is static, as a `SparsePattern` is, so it can be passed through `jit`. With m neighbours, a
    covariance costs n m³ time and n m memory. With n − 1 neighbours or more, all is exact.

    Args:
        points: Concrete coordinates `(n, d)`. A large origin costs no digits.
        neighbours: On how many earlier points each one depends: the nearest, in these coordinates.
        order: A permutation, whose entry i is the point that comes i-th. By default the early
            points are spread out.

    Examples:
        >>> import tangents as tg
        >>> from tangents.processes import Matern, Vecchia
        >>> cov = Vecchia([[0, 0], [3, 4]]).covariance(Matern(0.5, 1, 5))
        >>> round(float(tg.to_dense(cov)[0, 1]), 4)  # 1 / e
        0.3679
    """

    def __init__(
        self, points: ArrayInput, neighbours: int = 20, *, order: ArrayInput | None = None
    ):
        self.points = geometry.as_points(points, "points")
        n = len(self.points)
        if not isinstance(neighbours, int | np.integer) or neighbours < 1 or not n:
            raise TangentError(
                f"Vecchia needs some points, and a whole number of neighbours above 0, but got {n} "
                f"points and {neighbours!r}."
            )
        self.neighbours, width = int(neighbours), max(min(int(neighbours), n - 1), 1)
        require_few_terms(n * (width + 1), "This approximation")
        self.order = (
            geometry.spread_order(self.points) if order is None else geometry.as_order(order, n)
        )
        earlier = geometry.nearest_earlier(self.points[self.order], width)
        groups = np.column_stack([np.where(earlier < 0, -1, self.order[earlier]), self.order])
        self._groups, is_given = groups.astype(np.int32), groups >= 0
        self.pattern = SparsePattern(
            groups[is_given], np.repeat(self.order, is_given.sum(1)), (n, n)
        )
        self.points.flags.writeable = self.order.flags.writeable = False
        self._digest = blake2b(self.points.tobytes()).digest()

    def _key(self) -> tuple[Any, ...]:
        return self._digest, self.pattern, self.neighbours

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vecchia) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        n, d = self.points.shape
        return f"Vecchia({n:,} points in {d} dimensions, {self.neighbours} neighbours)"

    def covariance(self, kernel: KernelFunction, noise: MatrixLike | None = None) -> Inverse:
        """That of the process plus noise, as an `Inverse(SparseCholesky)`, in the points' order.

        Args:
            kernel: A `Matern`, a sum or product of those, or any JAX function of two points `(d,)`.
            noise: A diagonal covariance, such as `ScaledIdentity(variance, n)`, or `None`.

        Raises:
            NotPositiveDefiniteError: If points repeat and have no noise. Traced, the result is NaN.
        """
        kernel, noise = _as_kernel(kernel), as_diagonal_noise(noise, len(self.points), "points")
        # A plain function is traced afresh at each call, since what it closes over may have
        # changed.
        values = (_compiled_values if isinstance(kernel, AbstractKernel) else _values)(
            self, kernel, noise
        )
        refuse_nan(values, (kernel, noise), _SINGULAR)
        return Inverse(SparseCholesky(values, self.pattern))

    def predict(
        self,
        kernel: KernelFunction,
        y: ArrayInput,
        noise: MatrixLike | None,
        new_points: ArrayInput,
    ) -> tuple[Array, Array]:
        """`(mean, variance)` of the process at `new_points`, each given its nearest observations.

        Args:
            kernel: As for `covariance`.
            y: The process plus noise at the points, `(..., n)`. The process has mean zero.
            noise: As for `covariance`.
            new_points: Concrete coordinates `(m, d)`.
        """
        require_one_order({"y": (y, -1)} | both_axes("the noise", noise))
        (n, d), new = self.points.shape, geometry.as_points(new_points, "new_points")
        if new.shape[1] != d:
            raise TangentError(f"new_points must have shape (m, {d}), but have shape {new.shape}.")
        kernel, noise = _as_kernel(kernel), as_diagonal_noise(noise, n, "points")
        y = as_real_vectors(y, "y", n, "points")
        if not len(new):
            return (jnp.zeros((*y.shape[:-1], 0), dtype_of(kernel, noise, y)),) * 2
        near = geometry.nearest(
            self.points, new, n if self.neighbours >= n - 1 else self.neighbours
        )
        groups = np.column_stack([near, n + np.arange(len(new))])
        points, dtype = np.vstack([self.points, new]), dtype_of(kernel, noise, y)

        def regress(kernel: KernelFunction, noise: Any) -> tuple[Array, Array]:
            variances = jnp.pad(_variances(noise, n, dtype), (0, len(new)))
            weights, left, sizes = regressions(kernel, points, variances, groups)
            valid = jnp.all(left >= -most_negative_eigenvalue(left, near.shape[1]) * sizes)
            return nan_unless(valid, weights), nan_unless(valid, at_least(0.0, left))

        weights, variance = _mapped(regress, kernel, noise)
        refuse_nan(variance, (kernel, noise), _SINGULAR)
        mean = jnp.sum(
            times(weights, take(y.astype(dtype), lax.optimization_barrier(near))), axis=-1
        )
        return mean, jnp.broadcast_to(variance, mean.shape)


def _as_kernel(kernel: Any) -> KernelFunction:
    # A kernel of tinygp takes lists of points when it is called, and two points in `evaluate`.
    kernel = getattr(kernel, "evaluate", kernel)
    if not callable(kernel):
        raise TangentError(
            f"kernel must be a function of two points, but is a {type(kernel).__name__}."
        )
    return kernel


def _variances(noise: Any, n: int, dtype: Any) -> Array:
    found = jnp.zeros(n, dtype) if noise is None else as_matrix(noise).diagonal().astype(dtype)
    return nan_unless(jnp.all(found >= 0), found)


def _mapped(function: Callable[..., Any], kernel: KernelFunction, noise: Any) -> Any:
    """`function(kernel, noise)` for each member of their batch. A plain function has no batch."""
    if isinstance(kernel, AbstractKernel):
        return vectorize(function, MATRIX, MATRIX)(*in_common_precision(kernel, noise))
    return vectorize(partial(function, kernel), MATRIX)(noise)


def _factor(near: Vecchia, kernel: KernelFunction, noise: Any) -> Array:
    """The values on the pattern, which lists each group in turn."""
    variances, groups = _variances(noise, len(near.points), dtype_of(kernel, noise)), near._groups
    weights, left, sizes = regressions(kernel, near.points, variances, groups)
    scale = nan_unless(jnp.all(left > least_nonzero_eigenvalue(left) * sizes), inverse_root(left))
    columns = scale[:, None] * jnp.pad(-weights, [(0, 0), (0, 1)], constant_values=1)
    short = groups.shape[1] - 1  # only so many lack a neighbour
    return jnp.append(
        take(columns[:short].ravel(), np.flatnonzero(groups[:short] >= 0)), columns[short:]
    )


def _values(near: Vecchia, kernel: KernelFunction, noise: Any) -> Array:
    return _mapped(partial(_factor, near), kernel, noise)


_compiled_values = operation(_values)
