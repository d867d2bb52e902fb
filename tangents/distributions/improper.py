"""`restrict`, and the density, entropy and KL divergence of improper and restricted Gaussians."""

from math import log, pi
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_traced
from tangents.kernels.arrays import matmul, nan_unless, plus
from tangents.kernels.linalg.triangular import solve_triangular
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.covariance.arguments import as_linear_map
from tangents.matrices.covariance.density import log_density, unless_infinite
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.refusals import refuse_nan
from tangents.matrices.covariance.status import Fault
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dispatch.table import BUILT_IN, KL, Plan, built_in
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.constrained import Constrained, on_subspace
from tangents.matrices.improper.subspace import row_basis
from tangents.matrices.reading.inputs import as_array, common_dtype, in_common_dtype
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors, operation


def restrict(mean: Array, cov: Any, A: Any, values: Any) -> tuple[Array, Restricted]:
    require_one_order({"A's rows": (A, 0), "values": (values, -1)})
    A = as_linear_map(A, "A", mean.shape[-1])
    r, n = as_matrix(A).matrix_shape
    if not 0 < r < n:
        raise TangentError(
            f"restrict needs from 1 to {n - 1} rows in A, so that something is left to vary, but A "
            f"has shape {as_matrix(A).shape}. Each row is one restriction."
        )
    values = as_array(0 if values is None else values, "values")
    values = as_real_vectors(
        values if values.ndim else jnp.broadcast_to(values, (r,)), "values", r, "A's rows"
    )
    result = _restrict(mean, cov, A, values)
    fault = Fault(
        "The restrictions are redundant: some rows of A follow from the others, or from what the "
        "Gaussian already fixes, at this precision. Give only independent ones, or use float64."
    )
    refuse_nan(result[0], (mean, cov, A, values), fault)
    return result


@operation
def _restrict(mean: Array, cov: Any, A: Any, values: Array) -> tuple[Array, Restricted]:
    mean, cov, A, values = in_common_dtype(mean, cov, as_matrix(A).checked_dense(), values)
    rows, released = A, None
    if isinstance(cov, Restricted):
        rows, released = (
            vectorize(lambda *parts: jnp.vstack(parts), 2, 2)(cov.rows, A),
            cov.released,
        )
    restricted = Restricted(cov.cov if isinstance(cov, Restricted) else cov, rows, released)

    def moved(cov: Restricted, miss: Array) -> Array:
        """The new rows are the last, before those of the directions that stay flat."""
        read = on_subspace(cov, miss.dtype)
        subspace, stop = read.subspace, len(read.directions.rows)
        target = jnp.pad(miss, (stop - len(miss), len(subspace.rows) - stop))[:, None]
        x = matmul(subspace.removed, solve_triangular(subspace.factor, target))
        x += matmul(subspace.added, solve_triangular(subspace.slack, matmul(subspace.released, x)))
        return nan_unless(read.valid, x[:, 0])

    miss = plus(values, -matmul(A, mean[..., None])[..., 0])
    return plus(mean, vectorize(moved, MATRIX, 1)(restricted, miss)), restricted


def improper_log_density(x: Array, mean: Array, cov: AbstractMatrix) -> Array:
    """That of one Gaussian, for each unit of volume in its subspace."""
    if not holds_improper(cov, Restricted):
        whole = factorise(cov, "improper", x.dtype).all_directions(x.dtype).whole
        if whole is not None:
            return log_density(x - mean, whole)
    read, infinite = on_subspace(cov, x.dtype), jnp.isinf(x)
    offset, is_off = read.offset(jnp.where(infinite, 0, x), mean)
    value = -(read.squares(offset)[0] + read.logdet() + len(x) * log(2 * pi)) / 2
    return unless_infinite(jnp.any(infinite) | is_off, nan_unless(read.valid, value))


def restricted_entropy(mean: Array, cov: AbstractMatrix) -> Array:
    read, n = on_subspace(cov, mean.dtype), len(mean)
    return read.if_proper((read.logdet() + n * log(2 * pi) + n - len(read.directions.rows)) / 2)


def _are_apart(p: Constrained, q: Constrained, p_mean: Array, q_mean: Array) -> Array:
    """Whether two Gaussians lie on different subspaces."""
    ours, theirs = (
        row_basis(lax.stop_gradient(x.directions.rows * q.subspace.units.T))[0] for x in (p, q)
    )
    turn = jnp.linalg.norm(theirs - matmul(ours, matmul(ours.T, theirs)))
    is_turned = turn > least_nonzero_eigenvalue(p_mean) ** 0.5
    return (
        is_turned | q.offset(p_mean, q_mean)[1] | (len(p.directions.rows) != len(q.directions.rows))
    )


def densely_on_subspace(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> tuple[PDMat, PDMat, Array]:
    """Two definite matrices with the same divergence as these, and whether their subspaces differ.

    Each gains the same variance across the subspace, where it had none.
    """
    p, q = (on_subspace(A, p_mean.dtype) for A in (P, Q))
    across = matmul(q.subspace.removed, q.subspace.removed.T)
    first, second = (PDMat(A.checked_dense() + across) for A in (P, Q))
    is_apart = _are_apart(p, q, p_mean, q_mean)
    return PDMat(jnp.where(is_apart, second.matrix, first.matrix)), second, is_apart


@built_in("kl", object, object, BUILT_IN + 0.5)
def _on_one_subspace(P: Any, Q: Any, p_mean: Array, q_mean: Array) -> Any:
    """The KL of the two proper Gaussians, and what the terms of low rank change in it."""
    if not (holds_improper(P, Restricted) and holds_improper(Q, Restricted)):
        return NotImplemented
    p, q, zero = on_subspace(P, p_mean.dtype), on_subspace(Q, p_mean.dtype), jnp.zeros_like(p_mean)
    proper = KL(p.proper.cov, q.proper.cov, zero, zero)

    def run() -> Array:
        K, Z, V = p.subspace.removed, p.subspace.added, q.subspace.released
        solved, offset = q.proper.as_definite().matrix, q.offset(p_mean, q_mean)[0]
        in_trace = jnp.sum(solved.invquad_columns(Z)) - jnp.sum(solved.invquad_columns(K))
        of_anchors = (
            jnp.sum(p.proper.matrix.quad_columns(V.T))
            + jnp.sum(matmul(V, Z) ** 2)
            - jnp.sum(matmul(V, K) ** 2)
        )
        changes = (
            len(p.directions.rows)
            + in_trace
            - of_anchors
            + (q.subspace.correction - p.subspace.correction)
        )
        value = p.if_proper(q.if_proper(proper.run() + (changes + q.squares(offset)[0]) / 2))
        return -unless_infinite(_are_apart(p, q, p_mean, q_mean), -value)

    return Plan(f"on a subspace: {proper.method}", proper.cost, run)


@compiled
def _stays_flat(cov: Any) -> Array:
    def one(cov: AbstractMatrix) -> Array:
        read = on_subspace(cov, common_dtype(cov))
        return read.valid & ~read.is_proper

    return jnp.any(vectorize(one, MATRIX)(cov))


def require_proper(cov: Any, what: str) -> None:
    """A `Flat` or an `Intrinsic` refuses by itself. Under a restriction, the values decide."""
    if holds_improper(cov, Restricted) and not is_traced(cov) and _stays_flat(cov):
        raise NotPositiveDefiniteError(
            f"This Gaussian is improper: it is still flat along a direction that its restrictions "
            f"allow, so it has no {what}. Restrict that direction too, or call `update` first."
        )
