"""The Kronecker product of two matrices of any types."""

from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core.batching import align_batches
from tangents.kernels.arrays import is_at_most, plus, promote, times
from tangents.kernels.indexing import sum_into
from tangents.matrices.abstract.base import AbstractMatrix, Balanced, MatrixLike
from tangents.matrices.abstract.composite import AbstractPartwise
from tangents.matrices.abstract.costs import Cost, cost_of_parts
from tangents.matrices.abstract.definite import marginal_of
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dispatch.coupling import plan_trace
from tangents.matrices.dispatch.pairs import congruent, product_of
from tangents.matrices.dispatch.table import BY_PARTS, Plan, built_in
from tangents.matrices.inverse import inverted
from tangents.matrices.kronecker.kernels.forms import quadratic_forms
from tangents.matrices.reading.operands import as_operand, as_result, require_square
from tangents.matrices.sparse import patterns
from tangents.matrices.sparse.matrix import SparseMatrix, as_sparse, sparse_or_full


@final
class Kronecker(AbstractPartwise):
    """`jnp.kron(a, b)`, for arrays or matrices of any types, `Kronecker` included.

    `Kronecker(a, b, c)` is `Kronecker(a, Kronecker(b, c))`.
    Its root for whitening and sampling is the Kronecker product of theirs.

    Examples:
        >>> import tangents as tg
        >>> tg.diag(tg.Kronecker(tg.Diagonal([1, 2]), [[3, 1], [1, 4]])).tolist()
        [3.0, 4.0, 6.0, 8.0]
    """

    a: Any
    b: Any

    leaf_ranks = {"a": 2, "b": 2}
    has_direct_solve = True

    def __init__(self, a: MatrixLike, b: MatrixLike, *more: MatrixLike):
        b = Kronecker(b, *more) if more else b
        parts = [as_operand(a, "Kronecker's a"), as_operand(b, "Kronecker's b")]
        self.a, self.b = align_batches(parts, [2, 2])

    def _square_parts(self) -> list[AbstractMatrix]:
        return [require_square(part, "Each factor of this Kronecker") for part in self.matrix_parts]

    def _along_both(self, apply: Callable[[AbstractMatrix, Array], Array], x: Array) -> Array:
        """(a ⊗ b) vec(X) = vec(a X bᵀ), for each column."""
        a, b = self.matrix_parts
        (a_rows, a_columns), (b_rows, b_columns), k = a.matrix_shape, b.matrix_shape, x.shape[1]
        x = apply(a, x.reshape(a_columns, b_columns * k)).reshape(a_rows, b_columns, k)
        x = apply(b, x.swapaxes(0, 1).reshape(b_columns, a_rows * k)).reshape(b_rows, a_rows, k)
        return x.swapaxes(0, 1).reshape(a_rows * b_rows, k)

    def to_dense(self) -> Array:
        return jnp.kron(*promote(*(part.to_dense() for part in self.matrix_parts)))

    def matmul_columns(self, x: Array) -> Array:
        return self._along_both(lambda part, x: part.matmul_columns(x), x)

    def solve_columns(self, x: Array) -> Array:
        self._square_parts()
        return self._along_both(lambda part, x: part.solve_columns(x), x)

    def quad_columns(self, x: Array) -> Array:
        dense = all(part.matrix_traits.stores_dense for part in self.matrix_parts)
        if is_at_most(x.shape[1], 1) or not (dense and self.matrix_traits.hermitian):
            return super().quad_columns(x)
        # The factors meet many more columns than they have, so an inverse is worth forming.
        a, b = (part.to_dense() for part in self.matrix_parts)
        return quadratic_forms(a, b, x)

    def invquad_columns(self, x: Array) -> Array:
        many = not is_at_most(x.shape[1], 1) and self.matrix_traits.hermitian
        return self.inverse_form().quad_columns(x) if many else super().invquad_columns(x)

    def logdet(self) -> Array:
        a, b = self._square_parts()
        return b.matrix_shape[0] * a.logdet() + a.matrix_shape[0] * b.logdet()

    def diagonal(self) -> Array:
        a, b = self.matrix_parts
        if any(rows != columns for rows, columns in (a.matrix_shape, b.matrix_shape)):
            return super().diagonal()
        return times(a.diagonal()[:, None], b.diagonal()).ravel()

    def inverse_diagonal(self) -> Array:
        return self.inverse_form().diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        a, b = self.matrix_parts
        (i, k), (j, m) = jnp.divmod(rows, b.matrix_shape[0]), jnp.divmod(columns, b.matrix_shape[1])
        return times(a.entries(i, j), b.entries(k, m))

    def cholesky(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.cholesky())

    def root(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.root())

    def smooth_root(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.smooth_root())

    def sampling_root(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.sampling_root())

    @property
    def stored_parts(self) -> list[PyTree]:
        return [self.a, self.b]

    def with_parts(self, parts: list[PyTree]) -> "Kronecker":
        return Kronecker(*parts)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        a, b = (part.matrix_shape for part in self.matrix_parts)
        return a[0] * b[0], a[1] * b[1]

    def cost_of(self, method: str) -> Cost:
        if not self.implements(method):
            return super().cost_of(method)
        parts = self.matrix_parts
        method = {"quad_columns": "matmul_columns", "invquad_columns": "solve_columns"}.get(
            method, method
        )
        if method == "diagonal" and any(len(set(part.matrix_shape)) > 1 for part in parts):
            method = "entries"
        return cost_of_parts([part.cost_of(method) for part in parts], Cost.FACTORS)

    def marginal_form(self, indices: range | Array) -> AbstractMatrix | None:
        """A slice of whole rows of the grid keeps the second factor."""
        a, b = self.matrix_parts
        width = b.matrix_shape[0]
        if not isinstance(indices, range) or indices.start % width or indices.stop % width:
            return None
        rows = range(indices.start // width, indices.stop // width)
        return Kronecker(marginal_of(a, rows), self.b)

    @whole_batch()
    def inverse_form(self) -> AbstractMatrix:
        self._square_parts()
        return self.map_parts(inverted)

    def sparse_form(self) -> AbstractMatrix | None:
        if all(as_sparse(part) is None for part in self.matrix_parts):
            return None
        a, b = map(sparse_or_full, self.matrix_parts)
        pattern, index = patterns.kronecker(a.pattern, b.pattern)
        products = times(a.values[:, None], b.values).ravel()
        return SparseMatrix(sum_into(len(pattern), index, products), pattern)

    @whole_batch()
    def balanced_form(self) -> Balanced:
        a, b = (part.balanced_form() for part in self._square_parts())
        matrix = Kronecker(as_result(a.matrix), as_result(b.matrix))
        total = a.total * float(len(b.unit))
        return Balanced(
            matrix,
            (a.unit[:, None] + b.unit[None]).ravel(),
            plus(total, b.total * float(len(a.unit))),
        )

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return Kronecker(as_result(self.matrix_parts[0].positive_multiple(factor, root)), self.b)


def same_grid(A: Any, B: Any) -> tuple[Kronecker, Kronecker] | None:
    """Both, if they are products whose factors have the shapes of each other's, transposed."""
    if not (isinstance(A, Kronecker) and isinstance(B, Kronecker)):
        return None
    pairs = zip(A.matrix_parts, B.matrix_parts, strict=True)
    return (A, B) if all(a.matrix_shape == b.matrix_shape[::-1] for a, b in pairs) else None


def _factor_by_factor(operation: Callable[[Any, Any], Any], inner: tuple[int, int]) -> Any:
    """The rule for an operation that matches axis `inner[0]` of A with axis `inner[1]` of B."""

    def rule(A: Kronecker, B: Kronecker) -> Any:
        pairs = list(zip(A.matrix_parts, B.matrix_parts, strict=True))
        if any(a.matrix_shape[inner[0]] != b.matrix_shape[inner[1]] for a, b in pairs):
            return NotImplemented
        return Kronecker(*(as_result(operation(a, b)) for a, b in pairs))

    return rule


built_in("matmul", Kronecker, Kronecker, BY_PARTS)(_factor_by_factor(product_of, (1, 0)))
built_in("congruence", Kronecker, Kronecker, BY_PARTS)(_factor_by_factor(congruent, (0, 1)))


@built_in("trace_product", Kronecker, Kronecker, BY_PARTS)
def _by_factors(A: Kronecker, B: Kronecker) -> Any:
    if not same_grid(A, B):
        return NotImplemented
    pairs = list(zip(A.matrix_parts, B.matrix_parts, strict=True))
    first, second = (plan_trace(*pair) for pair in pairs)

    def in_units(unit: Array) -> Array:
        # The exponent of each point of the grid is one for its row plus one for its column.
        grid = unit.reshape(pairs[0][0].matrix_shape[0], -1)
        assert first.run_in_units and second.run_in_units
        of_rows = first.run_in_units(grid[:, 0] - jnp.max(grid[:, 0]))
        return times(of_rows, second.run_in_units(jnp.max(grid, axis=0)))

    return Plan(
        "factor by factor",
        cost_of_parts([first.cost, second.cost], Cost.FACTORS),
        lambda: times(first.run(), second.run()),
        in_units if first.run_in_units and second.run_in_units else None,
    )
