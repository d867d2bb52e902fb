"""JAX's `BCOO` and `BCSR`: their registration, and their adapter to the matrix protocol."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from tangents.core.custom_vjp import with_constraints
from tangents.core.registry import Shortcuts, register
from tangents.core.trees import flatten, is_float0
from tangents.kernels.arrays import times
from tangents.kernels.indexing import add_at, take, traced_stages
from tangents.kernels.xla.internals import BCOO, BCSR
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import adjoint_projection
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dispatch.coupling import project_by_trace
from tangents.matrices.dispatch.rescaled import paired, plan_by_asking
from tangents.matrices.dispatch.table import BY_ENTRIES, Plan, built_in
from tangents.matrices.reading.operands import as_matrix


def _is_one_matrix(x: BCOO | BCSR) -> bool:
    return x.ndim == x.n_sparse == 2


@final
class Sparse(AbstractMatrix):
    """Used inside the library only. Repeated places add up, as they do in JAX."""

    data: Array
    rows: Array
    columns: Array
    size: tuple[int, int] = eqx.field(static=True)

    method_costs = {"*": Cost.LINEAR}

    @classmethod
    def of(cls, x: BCOO | BCSR) -> "Sparse":
        if isinstance(x, BCOO):
            rows, columns = x.indices.T.astype(int)
        else:
            places = jnp.arange(len(x.data), dtype=x.indptr.dtype)
            rows = jnp.searchsorted(x.indptr, places, side="right").astype(int) - 1
            columns = x.indices.astype(int)
        inside = (rows < x.shape[0]) & (columns < x.shape[1])  # padding lies outside
        data = x.data if jnp.issubdtype(x.dtype, jnp.inexact) else x.data.astype(float)
        data, rows, columns = (jnp.where(inside, part, 0) for part in (data, rows, columns))
        return cls(data, rows, columns, (x.shape[0], x.shape[1]))

    def to_dense(self) -> Array:
        return jnp.zeros(self.size, self.data.dtype).at[self.rows, self.columns].add(self.data)

    def matmul_columns(self, x: Array) -> Array:
        for index, _ in reversed(traced_stages(self.columns, self.size[1])):
            x = take(x, index, axis=0)
        terms = times(self.data[:, None], x)
        for index, size in traced_stages(self.rows, self.size[0]):
            terms = add_at(jnp.zeros((size, x.shape[1]), terms.dtype), index, terms)
        return terms

    def lower_bands(self, width: int) -> Array:
        offsets = jnp.where(self.rows < self.columns, width + 1, self.rows - self.columns)
        bands = jnp.zeros((width + 1, min(self.size)), self.data.dtype)
        return bands.at[offsets, self.columns].add(self.data, mode="drop")

    def diagonal(self) -> Array:
        return self.lower_bands(0)[0]

    def transpose(self) -> AbstractMatrix:
        return Sparse(self.data, self.columns, self.rows, self.size[::-1])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.size

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return Sparse(self.data.conj(), self.rows, self.columns, self.size)


@as_matrix.register(BCOO | BCSR)
def _adapt(x: BCOO | BCSR) -> AbstractMatrix:
    return Sparse.of(with_constraints(x)) if _is_one_matrix(x) else as_matrix.dispatch(object)(x)


@built_in("trace_product", Sparse, AbstractMatrix, BY_ENTRIES)
def _by_entries(A: Sparse, B: AbstractMatrix) -> Plan:
    def ask(B: AbstractMatrix) -> Array:
        return paired(A.data, B.entries(A.columns, A.rows))

    return plan_by_asking("stored entries", B.cost_of("entries"), ask, B)


def _on_pattern(x: BCOO | BCSR, fields: BCOO | BCSR) -> Any:
    """The values of a gradient, at the places of its primal."""
    leaves, structure = flatten(x)
    return structure.unflatten([fields.data, *leaves[1:]])


def _project(x: BCOO | BCSR, natural: Any, weight: Any) -> Any:
    return project_by_trace(x, natural, weight) if _is_one_matrix(x) else NotImplemented


def _fit(x: BCOO | BCSR, direction: Any) -> Any:
    exact = x.unique_indices and _is_one_matrix(x)
    return adjoint_projection(x, direction) if exact else NotImplemented


for _format in (BCOO, BCSR):
    register(
        _format,
        embed=lambda x: x.todense(),
        shortcuts=Shortcuts(
            project=_project,
            project_tangent=_fit,
            to_natural=lambda x, g: _on_pattern(x, g) if x.unique_indices else NotImplemented,
            pushforward=_on_pattern,
            # A gradient has `float0` where a matrix has its indices.
            has_pattern=lambda x: x.indices is not None and not is_float0(x.indices),
            fields_are_entries=lambda _: True,
        ),
    )
