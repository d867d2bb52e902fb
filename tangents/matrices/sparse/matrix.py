"""A sparse matrix with a static pattern, and what it shares with the symmetric one."""

import abc
from dataclasses import replace
from functools import singledispatch
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array

from tangents.core.batching import vectorize
from tangents.core.errors import TangentError
from tangents.core.registry import Shortcuts, adopted, is_embedded, register
from tangents.core.staging import eagerly_if_known
from tangents.core.trees import is_traced
from tangents.kernels.arrays import varying_like
from tangents.kernels.indexing import search_rows, sum_into, take, take_or_zero
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.internals import BCOO, BCSR
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.linear import AbstractLinearMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.kernels import band_factor
from tangents.matrices.dense.triangular import refuse_factor
from tangents.matrices.inverse import unwrap_inverse
from tangents.matrices.reading.inputs import ArrayInput, as_field
from tangents.matrices.reading.operands import as_matrix
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.kernels import products, substitution
from tangents.matrices.sparse.patterns import SparsePattern


class AbstractSparse(AbstractLinearMatrix):
    values: Array
    pattern: SparsePattern = eqx.field(static=True)

    leaf_ranks = {"values": 1}
    method_costs = {"*": Cost.LINEAR}
    has_direct_solve = True

    @abc.abstractmethod
    def as_general(self) -> "SparseMatrix":
        """The same matrix, with a value for every entry."""

    def values_on(self, pattern: SparsePattern) -> Array:
        """The entries at the places of another pattern."""
        if pattern == self.pattern:
            return self.values
        mirrored = self.matrix_traits.symmetric
        return take_or_zero(self.values, patterns.located(pattern, self.pattern, mirrored))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @whole_batch()
    def sparse_form(self) -> AbstractMatrix:
        return self

    def to_dense(self) -> Array:
        A = self.as_general()
        return (
            jnp.zeros(A.matrix_shape, A.dtype).at[A.pattern.rows, A.pattern.columns].add(A.values)
        )

    def matmul_columns(self, x: Array) -> Array:
        terms = _terms_of(self.pattern, not isinstance(self, SparseMatrix))
        return products.multiply(terms, self.matrix_shape[0], self.values, x)

    def entries(self, rows: Array, columns: Array) -> Array:
        if self.matrix_traits.symmetric:
            rows, columns = jnp.maximum(rows, columns), jnp.minimum(rows, columns)
        order, starts = patterns.by_rows(self.pattern)
        found = search_rows(starts, self.pattern.columns[order], rows, columns)
        return take_or_zero(take(self.values, order), found)

    def diagonal(self) -> Array:
        return self.lower_bands(0)[0]

    def lower_bands(self, width: int) -> Array:
        n, offsets = min(self.matrix_shape), self.pattern.rows - self.pattern.columns
        (kept,) = np.nonzero((offsets >= 0) & (offsets <= width))
        places = offsets[kept] * n + self.pattern.columns[kept]
        return sum_into((width + 1) * n, places, take(self.values, kept)).reshape(width + 1, n)


@patterns.cached
def _terms_of(pattern: SparsePattern, is_mirrored: bool) -> products.Terms:
    rows, columns = pattern.rows, pattern.columns
    (mirrored,) = np.nonzero((rows != columns) & is_mirrored)
    return products.Terms(
        np.append(rows, columns[mirrored]),
        np.append(columns, rows[mirrored]),
        np.append(np.arange(len(pattern)), mirrored),
    )


def summed_terms(terms: products.Terms, pattern: SparsePattern, a: Array, b: Array) -> Array:
    """The values on `pattern` that the terms make of two vectors, or of two batches of them."""

    def one(a: Array, b: Array) -> Array:
        return products.multiply(terms, len(pattern), a, b[:, None])[:, 0]

    return vectorize(one, 1, 1)(a, b)


@patterns.cached
def _transposition(pattern: SparsePattern) -> tuple[SparsePattern, products.Terms]:
    """As a product, since XLA would take seconds to move constant values while it compiles."""
    transposed, index = patterns.transposed(pattern)
    return transposed, products.Terms(index, np.zeros_like(index), np.arange(len(index)))


@singledispatch
def symmetrised(A: AbstractSparse) -> AbstractSparse:
    """(A + Aᵀ) / 2 as a `SparseSymmetric`, whose file registers the method for `SparseMatrix`."""
    return A


def read_values(values: Any, pattern: Any, name: str) -> Array:
    if not isinstance(pattern, SparsePattern):
        raise TangentError(
            f"{name} takes the values, and then a SparsePattern, but got a "
            f"{type(pattern).__name__}. To convert a whole matrix, call {name}.from_matrix."
        )
    with eagerly_if_known(values):
        values = as_field(values, f"{name}'s values", "entries")
    if values.shape[-1] != len(pattern):
        raise TangentError(
            f"{name}'s values have the wrong length: the pattern has {len(pattern)} entries, but "
            f"values has shape {values.shape}. Give one for each entry, along the last axis."
        )
    return values


@final
class SparseMatrix(AbstractSparse):
    """The matrix with `values`, of shape `(..., len(pattern))`, at the places of `pattern`.

    It may be rectangular. Its `solve` and `logdet` form the dense matrix, unless the pattern is
    triangular in some order of the coordinates.
    As a covariance or a precision, it is read as a `SparseSymmetric`.

    Examples:
        >>> import scipy.sparse, tangents as tg
        >>> D = tg.SparseMatrix.from_matrix(scipy.sparse.csr_array([[1, -1, 0], [0, 1, -1]]))
        >>> (D.T @ D).values.tolist()
        [1.0, -1.0, -1.0, 2.0, -1.0, -1.0, 1.0]
    """

    def __init__(self, values: ArrayInput, pattern: SparsePattern):
        self.values, self.pattern = read_values(values, pattern, "SparseMatrix"), pattern

    @classmethod
    def from_matrix(cls, A: MatrixLike) -> "SparseMatrix":
        """Read a SciPy sparse matrix, a `BCOO`, a `BCSR`, a concrete array or a matrix type.

        Duplicates are summed, and stored zeros are kept. A dense array gives its non-zero entries.
        """
        with eagerly_if_known(A):
            if isinstance(A, AbstractMatrix) and (form := as_sparse(A)) is not None:
                return form.as_general()
            values, rows, columns, shape = _triplets(A)
            pattern, index = patterns.gathered(rows, columns, shape)
            return cls(sum_into(len(pattern), index, as_field(values, "A", "entries")), pattern)

    def as_general(self) -> "SparseMatrix":
        return self

    def transposed_product(self, x: Array) -> Array:
        """Aᵀ x for one matrix, with no need for the transpose's pattern."""
        terms = _terms_of(self.pattern, False)
        return products.multiply(terms, self.matrix_shape[1], self.values, x, transposed=True)

    @property
    def matrix_traits(self) -> Traits:
        traits = super().matrix_traits
        return replace(traits, fields_are_entries=True, triangle=_triangle(self.pattern))

    def cost_of(self, method: str) -> Cost:
        dense = method in ("solve_columns", "logdet") and not triangle_of(self.pattern)
        return Cost.DENSE if dense else super().cost_of(method)

    def transpose(self) -> AbstractMatrix:
        pattern, terms = _transposition(self.pattern)
        values = summed_terms(terms, pattern, self.values, jnp.ones(1, self.dtype))
        return SparseMatrix(values, pattern)

    def solve_columns(self, x: Array) -> Array:
        if not triangle_of(self.pattern):
            return super().solve_columns(x)
        return lax.custom_linear_solve(
            self.matmul_columns,
            varying_like(x, self.values),
            solve=lambda _, b: _substitute(self, b, False),
            transpose_solve=lambda _, b: _substitute(self, b, True),
        )

    def logdet(self) -> Array:
        return sum_of_logs(self.diagonal()) if triangle_of(self.pattern) else super().logdet()

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix | None:
        if self.matrix_traits.triangle:
            refuse_factor(self)
        return symmetrised(self).covariance_form()


@patterns.cached
def _triangle(pattern: SparsePattern) -> Any:
    """The side on which a square pattern has entries, if it has them on just one."""
    below, above = np.any(pattern.rows > pattern.columns), np.any(pattern.rows < pattern.columns)
    if pattern.shape[0] != pattern.shape[1] or below == above:
        return None
    return "lower" if below else "upper"


@patterns.cached
def triangle_of(pattern: SparsePattern) -> substitution.Triangle | None:
    """How to solve with a pattern by substitution, if some order makes it triangular."""
    m, n = pattern.shape
    return substitution.Triangle.of(pattern.rows, pattern.columns, n) if m == n else None


def _substitute(A: Any, b: Array, transposed: bool) -> Array:
    """A long, narrow triangle has a deep graph, and is taken as a band."""
    rows, columns, side = A.pattern.rows, A.pattern.columns, _triangle(A.pattern)
    width = int(np.abs(rows - columns).max(initial=0))
    if side and width < min(48, len(b) // 8) and width * len(b) <= 8 * len(rows):
        bands = (A if side == "lower" else A.transpose()).lower_bands(width)
        return band_factor.solve_triangular(bands, b, (side == "lower") != transposed)
    plan: Any = triangle_of(A.pattern)
    return substitution.substitute(plan, A.values, A.diagonal(), b, transposed)


def _scipy_triplets(A: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if A.format == "dia":  # its `tocoo` drops stored zeros, so the places are found from ones
        places = type(A)((np.ones(A.data.shape), A.offsets), A.shape).tocoo()
        return (
            np.ravel(A.tocsr()[places.row, places.col]) if places.nnz else places.data,
            places.row,
            places.col,
        )
    A = A.tocoo(copy=True)
    if A.dtype == bool:  # as in `toarray`, True and True give True
        A.sum_duplicates()
    return A.data, A.row, A.col


def _triplets(A: Any) -> tuple[Any, np.ndarray, np.ndarray, tuple[int, int]]:
    """Values, with their rows and columns, which may repeat, and the shape."""
    if scipy.sparse.issparse(A) or isinstance(A, BCOO | BCSR):
        if len(A.shape) != 2 or getattr(A, "n_sparse", 2) != 2:
            raise TangentError(
                "from_matrix takes one sparse matrix, with two sparse axes, but got shape "
                f"{A.shape}. For a batch, give the constructor one pattern, and values with "
                "leading axes."
            )
        if scipy.sparse.issparse(A):
            return (*_scipy_triplets(A), A.shape)
        if is_traced(A.indices):
            patterns.read_places(A.indices, "indices", 0)  # which refuses them
        indices = np.asarray(A.indices).T if isinstance(A, BCOO) else (A.indptr, A.indices)
        rows, columns = (patterns.read_places(x, "indices", 2**31) for x in indices)
        if isinstance(A, BCSR):
            rows = np.searchsorted(rows, np.arange(len(columns)), side="right") - 1
        (inside,) = np.nonzero((rows < A.shape[0]) & (columns < A.shape[1]))  # the rest is padding
        return take(jnp.asarray(A.data), inside), rows[inside], columns[inside], A.shape
    if is_traced(A):
        raise TangentError(
            "from_matrix reads the pattern from a dense matrix's zeros, but this one is traced. "
            "Build the pattern outside `jit`, `grad` and `vmap`, and give the constructor the "
            "values."
        )
    dense = np.asarray(as_matrix(A).checked_dense() if is_embedded(A) else as_field(A, "A", "m, n"))
    rows, columns = np.nonzero(np.any(dense != 0, axis=tuple(range(dense.ndim - 2))))
    return dense[..., rows, columns], rows, columns, dense.shape[-2:]


def as_sparse(A: AbstractMatrix) -> AbstractSparse | None:
    """A matrix as a sparse type, if its own type says where its zeros are."""
    A = unwrap_inverse(A)
    form, traits = A.sparse_form(), A.matrix_traits
    if form is not None or (width := traits.half_bandwidth) is None:
        return form  # type: ignore[return-value]
    sides = (width * (traits.triangle != side) for side in ("upper", "lower"))
    pattern = patterns.band(A.matrix_shape[0], *sides)
    return SparseMatrix(A.entries(*traced_places(pattern)), pattern)


def sparse_or_full(A: AbstractMatrix) -> SparseMatrix:
    """A part of a larger matrix, with every entry stored if its type promises no zeros."""
    if (form := as_sparse(A)) is not None:
        return form.as_general()
    pattern, dense = patterns.full(A.matrix_shape), A.to_dense()
    return SparseMatrix(dense.reshape(*dense.shape[:-2], len(pattern)), pattern)


def traced_places(pattern: SparsePattern) -> tuple[Array, Array]:
    """Its rows and columns, behind a barrier, so that XLA does no work on them as it compiles."""
    return lax.optimization_barrier((pattern.rows.astype(int), pattern.columns.astype(int)))


adopted.register(scipy.sparse.sparray | scipy.sparse.spmatrix, SparseMatrix.from_matrix)
register(AbstractSparse, shortcuts=Shortcuts(has_pattern=lambda x: x.pattern))
