"""The covariance of a Gaussian that is restricted to a subspace."""

from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import align_batches, vectorize
from tangents.core.errors import require_formable
from tangents.distributions.arguments import as_covariance, as_linear_map
from tangents.distributions.improper.anchoring import Anchored, anchored
from tangents.distributions.improper.subspace import Subspace
from tangents.kernels.arrays import epsilon, matmul, nan_unless, symmetric_part, times, with_value
from tangents.kernels.singularity import probes
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import AbstractImproper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.diagonal import ScaledIdentity
from tangents.matrices.pdmat import PDMat
from tangents.matrices.reading.inputs import as_indices, common_dtype, in_common_precision
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.matrices.semidefinite import Semidefinite


class Reading(NamedTuple):
    """One covariance that holds a restriction, as a proper one and the way back from that."""

    anchored: Anchored
    cov: AbstractMatrix
    solved: AbstractMatrix
    subspace: Subspace
    is_proper: Array

    @classmethod
    def of(cls, A: AbstractMatrix, dtype: Any) -> "Reading":
        read = anchored(A, dtype)
        cov, solved, released = read.tied_down()
        return cls(read, cov, solved, *read.subspace(cov, solved, released))

    @property
    def valid(self) -> Array:
        return self.anchored.valid & self.subspace.valid

    def if_proper(self, x: Array) -> Array:
        return nan_unless(self.valid & self.is_proper, x)

    def variances(self, of_base: Array, apply: Any, sizes: Array) -> Array:
        """Those of M x, from the proper Gaussian's and a function for M.

        `sizes` are the squared norms of the rows of M, in the subspace's units. What the
        restrictions fix has a variance of exactly zero. Any other is NaN if the subtraction would
        leave under a third of its digits.
        """
        subspace, least = self.subspace, epsilon(sizes) ** (2 / 3)
        points = subspace.projected(subspace.units * probes(len(subspace.units), sizes.dtype))
        removed, added, moved = (
            jnp.sum(apply(x) ** 2, axis=1) for x in (subspace.removed, subspace.added, points)
        )
        rest, is_fixed = of_base - removed + added, moved <= least**2 * sizes
        has_digits = is_fixed | (rest >= least * of_base)
        return self.if_proper(
            nan_unless(has_digits, jnp.where(is_fixed, with_value(0.0, rest), rest))
        )


@final
class Restricted(AbstractImproper):
    """The covariance of x given `rows` x = 0, as `MvNormal.restrict` and its posteriors hold it.

    It forms no n × n array in its products, its variances or its samples.

    Args:
        cov: A covariance of any type, which may hold `Flat` and `Intrinsic` parts.
        rows: Shape `(..., r, n)`. They are stored dense.
        released: Rows V, `(..., k, n)`, for which Vᵀ V is taken out of the precision. That is how
            a posterior that is proper only under its restriction is held.

    Examples:
        >>> import tangents as tg
        >>> [round(x, 4) for x in tg.diag(tg.Restricted(tg.Diagonal([1, 1]), [[1, 1]])).tolist()]
        [0.5, 0.5]
    """

    cov: Any
    rows: Array
    released: Array

    leaf_ranks = {"cov": 2, "rows": 2, "released": 2}
    covariance_fields = ("cov",)

    def __init__(self, cov: MatrixLike, rows: MatrixLike, released: MatrixLike | None = None):
        cov = as_covariance(cov, "The covariance")
        n = as_matrix(cov).matrix_shape[0]
        A = as_matrix(as_linear_map(rows, "A", n)).checked_dense()
        V = (
            A[..., :0, :]
            if released is None
            else as_matrix(as_linear_map(released, "released", n)).checked_dense()
        )
        self.cov, self.rows, self.released = align_batches(
            in_common_precision(cov, A, V), [2, 2, 2]
        )

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.rows.shape[-1], self.rows.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return common_dtype(self)

    def cost_of(self, method: str) -> Cost:
        if not self.implements(method):
            return self._cost_of_default(method)
        return as_matrix(self.cov).cost_of("matmul_columns" if method == "quad_columns" else method)

    def to_dense(self) -> Array:
        return symmetric_part(self.matmul_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype)))

    def matmul_columns(self, x: Array) -> Array:
        read = Reading.of(self, self.dtype)
        K, Z, x = read.subspace.removed, read.subspace.added, read.subspace.along(x)
        found = (
            read.solved.matmul_columns(x) - matmul(K, matmul(K.T, x)) + matmul(Z, matmul(Z.T, x))
        )
        return read.if_proper(read.subspace.projected(found))

    def quad_columns(self, x: Array) -> Array:
        read = Reading.of(self, self.dtype)
        return read.variances(
            read.solved.quad_columns(x),
            lambda y: matmul(x.T, y),
            jnp.sum((x * read.subspace.units) ** 2, axis=0),
        )

    def diagonal(self) -> Array:
        read = Reading.of(self, self.dtype)
        return read.variances(read.solved.diagonal(), lambda y: y, read.subspace.units[:, 0] ** 2)

    def root(self) -> AbstractMatrix:
        return _RestrictedRoot(self)

    def semidefiniteness(self) -> Array:
        return Reading.of(self, self.dtype).valid

    def covariance_form(self) -> AbstractMatrix:
        if len(self.rows):  # singular whatever its values, so every result and derivative is NaN
            return ScaledIdentity(jnp.nan * jnp.sum(self.rows), self.matrix_shape[0])
        return PDMat(self.checked_dense())

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        cov = as_result(as_matrix(self.cov).positive_multiple(factor, root))
        return Restricted(cov, self.rows, times(self.released, 1 / root[..., None, None]))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        n, indices = self.matrix_shape[0], as_indices(indices).astype(int)
        require_formable((n, len(indices)), self)
        chosen = (jnp.arange(n)[:, None] == indices[None]).astype(self.dtype)
        has_digits = ~jnp.any(jnp.isnan(self.quad_columns(chosen)))
        return Semidefinite(nan_unless(has_digits, self.matmul_columns(chosen)[indices]))


@anchored.register
def _(A: Restricted, dtype: Any) -> Anchored:
    inner = anchored(as_matrix(A.cov), dtype)
    rows, released = jnp.vstack([inner.rows, A.rows]), jnp.vstack([inner.released, A.released])
    return inner._replace(whole=None, rows=rows, released=released)


@final
class _RestrictedRoot(AbstractMatrix):
    """A draw of the proper Gaussian is held to the subspace, and then gains what was released."""

    square: Restricted

    leaf_ranks = {"square": 2}

    @property
    def matrix_shape(self) -> tuple[int, int]:
        def width(A: Restricted) -> Array:
            _, solved, released = anchored(A, A.dtype).tied_down()
            return jnp.zeros(solved.sampling_root().matrix_shape[1] + len(released))

        return self.square.matrix_shape[0], jax.eval_shape(vectorize(width, 2), self.square).shape[
            -1
        ]

    @property
    def dtype(self) -> np.dtype:
        return self.square.dtype

    def to_dense(self) -> Array:
        return self.matmul_columns(jnp.eye(self.matrix_shape[1], dtype=self.dtype))

    def matmul_columns(self, x: Array) -> Array:
        read = Reading.of(self.square, self.dtype)
        root = read.solved.sampling_root()
        own, rest = jnp.split(x, [root.matrix_shape[1]])
        draws = read.subspace.held(root.matmul_columns(own))[0] + matmul(read.subspace.added, rest)
        return read.if_proper(read.subspace.projected(draws))
