"""The covariance of a Gaussian that is restricted to a subspace."""

from dataclasses import replace
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, DTypeLike

from tangents.core.batching import align_batches
from tangents.kernels.arrays import matmul, times
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.improper import AbstractImproper
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.covariance.arguments import as_covariance, as_linear_map
from tangents.matrices.covariance.factor import Factor, factorise
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.implicit.base import AbstractImplicit
from tangents.matrices.improper.constrained import on_subspace
from tangents.matrices.reading.inputs import in_common_precision
from tangents.matrices.reading.operands import as_matrix, as_result


@final
class Restricted(AbstractImproper, AbstractImplicit):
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
    base_field = "cov"
    lost_digits = Fault(
        "Rounding would decide these variances: the restrictions leave too small a share of a "
        "vague prior's. Use float64, or a Flat prior in place of a large variance."
    )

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

    def cost_of(self, method: str) -> Cost:
        if not self.implements(method):
            return self._cost_of_default(method)
        return as_matrix(self.cov).cost_of("matmul_columns" if method == "quad_columns" else method)

    def matmul_columns(self, x: Array) -> Array:
        read = on_subspace(self, self.dtype)
        K, Z, x = read.subspace.removed, read.subspace.added, read.subspace.along(x)
        found = (
            read.proper.matrix.matmul_columns(x)
            - matmul(K, matmul(K.T, x))
            + matmul(Z, matmul(Z.T, x))
        )
        return read.if_proper(read.subspace.projected(found))

    def quad_columns(self, x: Array) -> Array:
        read = on_subspace(self, self.dtype)
        return read.variances(
            read.proper.matrix.quad_columns(x),
            lambda y: matmul(x.T, y),
            jnp.sum((x * read.subspace.units) ** 2, axis=0),
        )

    def diagonal(self) -> Array:
        read = on_subspace(self, self.dtype)
        return read.variances(
            read.proper.matrix.diagonal(), lambda y: y, read.subspace.units[:, 0] ** 2
        )

    def as_prior(self, dtype: DTypeLike) -> Factor:
        inner = factorise(self.cov, "improper", dtype)
        own = inner.all_directions(dtype)
        rows, released = (
            jnp.vstack([own.rows, self.rows]),
            jnp.vstack([own.released, self.released]),
        )
        return replace(inner, directions=own._replace(whole=None, rows=rows, released=released))

    def normals_per_draw(self) -> int:
        proper, anchors = self.as_prior(self.dtype).tied_down()
        return proper.matrix.sampling_root().matrix_shape[1] + len(anchors)

    def draws_from(self, normals: Array) -> Array:
        """A draw of the proper Gaussian is held to the subspace, and gains what was released."""
        read = on_subspace(self, self.dtype)
        root = read.proper.matrix.sampling_root()
        own, rest = jnp.split(normals, [root.matrix_shape[1]])
        draws = read.subspace.held(root.matmul_columns(own))[0] + matmul(read.subspace.added, rest)
        return read.if_proper(read.subspace.projected(draws))

    def semidefiniteness(self) -> Array:
        return on_subspace(self, self.dtype).valid

    def covariance_form(self) -> AbstractMatrix:
        if len(self.rows):  # singular whatever its values, so every result and derivative is NaN
            return ScaledIdentity(jnp.nan * jnp.sum(self.rows), self.matrix_shape[0])
        return PDMat(self.checked_dense())

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        cov = as_result(as_matrix(self.cov).positive_multiple(factor, root))
        return Restricted(cov, self.rows, times(self.released, 1 / root[..., None, None]))
