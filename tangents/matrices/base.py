"""The matrix interface: `to_dense`, and a default for everything else."""

import abc
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

# The defaults return concrete types, which in turn subclass these bases, so they are looked up
# on the package when they are called.
from tangents import matrices
from tangents.core.batching import MATRIX, batch_shape, vectorize
from tangents.core.custom_vjp import constrained
from tangents.core.errors import DENSE_LIMIT, TangentError, require_formable
from tangents.core.kinds import Natural
from tangents.core.structural import Structural
from tangents.core.terms import embedded_type
from tangents.core.trees import pull_back
from tangents.kernels import general
from tangents.kernels.arrays import (
    adjoint,
    diagonal,
    hermitian_part,
    matmul,
    squared_magnitude,
    times,
)
from tangents.kernels.chunks import entries_by_products
from tangents.kernels.triangular import cholesky, is_semidefinite
from tangents.kernels.units import log_of_power, power_of_two
from tangents.matrices.inputs import common_dtype, promote

F = TypeVar("F", bound=Callable[..., Any])


def per_matrix(*ranks: int | None) -> Callable[[F], F]:
    """Let a method, and every override of it, be written for one matrix in one dtype.

    Each of `ranks` is that of an argument; `None` marks one that is passed on untouched.
    """

    def decorate(method: F) -> F:
        @wraps(method)
        def batched(self: Any, *args: Any) -> Any:
            pairs = list(zip((constrained(self), *args), (MATRIX, *ranks), strict=True))
            promoted = iter(promote(*(x for x, rank in pairs if rank is not None)))
            ready = [x if rank is None else next(promoted) for x, rank in pairs]
            return vectorize(method, MATRIX, *ranks)(*ready)

        batched.argument_ranks = ranks  # type: ignore[attr-defined]
        return batched  # type: ignore[return-value]

    return decorate


class Balanced(NamedTuple):
    """One square matrix, as diag(2 ** unit) `matrix` diag(2 ** unit)."""

    matrix: "AbstractMatrix"
    unit: Array
    total: Array  # the sum of `unit`, which a structure may know without forming it

    @classmethod
    def of(cls, matrix: "AbstractMatrix", unit: Array) -> "Balanced":
        return cls(matrix, unit, jnp.sum(unit, dtype=jnp.finfo(matrix.dtype).dtype))

    def divided(self, x: Array) -> Array:
        """A vector, in the units of `matrix`."""
        return x * power_of_two(-self.unit, x.dtype)

    def logdet_of_units(self) -> Array:
        """What the units add to the log-determinant."""
        return log_of_power(2 * self.total, self.total.dtype)


class AbstractMatrix(eqx.Module):
    """The base of matrix types. A subclass that writes `to_dense` works in every operation.

    Overriding any other method here only adds speed. Write each for a single matrix. To have
    the library batch them, declare how many axes each field has in one matrix, as in
    `leaf_ranks = {"column": 1}`; without that, the type is batched only inside `jax.vmap`.

    These methods are for implementers. To use a matrix, call `tg.solve`, `tg.logdet` and the
    rest, which check their input and carry derivative rules.
    """

    leaf_ranks: ClassVar[Any] = None

    # True of the library's own types, whose embeddings commute with conjugation.
    _is_builtin: ClassVar[bool] = False

    __array_ufunc__ = None  # makes NumPy arrays defer to the operators below

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        for name, method in list(vars(cls).items()):
            inherited = getattr(super(cls, cls), name, None)
            if hasattr(inherited, "argument_ranks") and callable(method):
                setattr(cls, name, per_matrix(*inherited.argument_ranks)(method))  # type: ignore[union-attr]

    @per_matrix()
    @abc.abstractmethod
    def to_dense(self) -> Array:
        """The matrix as an `(m, n)` array."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape, then rows and columns."""
        return (*batch_shape(self), *self._size)

    @property
    def dtype(self) -> Any:
        return common_dtype(self) if self._is_builtin else embedded_type(self).dtype

    @property
    def mT(self) -> Any:
        """The transpose of each matrix."""
        return matrices.operators.transposed(self)

    T = mT

    @property
    def H(self) -> Any:
        """The conjugate transpose of each matrix."""
        return matrices.operators.transposed(constrained(self)._conj())

    @per_matrix(2)
    def matmul_columns(self, x: Array) -> Array:
        """A x, for x of shape `(n, k)`."""
        return matmul(self._dense(), x)

    @per_matrix(2)
    def solve_columns(self, x: Array) -> Array:
        """A⁻¹ x, for x of shape `(n, k)`."""
        return general.solve(self._dense(), x)

    @per_matrix(2)
    def quad_columns(self, x: Array) -> Array:
        """xᴴ A x for each of the k columns."""
        return jnp.sum(times(x.conj(), self.matmul_columns(x)), axis=0)

    @per_matrix(2)
    def invquad_columns(self, x: Array) -> Array:
        """xᴴ A⁻¹ x for each of the k columns."""
        return jnp.sum(times(x.conj(), self.solve_columns(x)), axis=0)

    @per_matrix()
    def logdet(self) -> Array:
        """log |det A|."""
        return general.logdet(self._dense())

    @per_matrix()
    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.sum(self.diagonal())

    @per_matrix()
    def diagonal(self) -> Array:
        """The diagonal of A."""
        if self._forms_dense("matmul_columns"):
            return diagonal(self._dense())
        return self.entries(*[jnp.arange(min(self._size))] * 2)

    @per_matrix()
    def inverse_diagonal(self) -> Array:
        """The diagonal of A⁻¹."""
        return self.inverse_bands(0)[0]

    @per_matrix(None, None)
    def entries(self, rows: Array, columns: Array) -> Array:
        """`A[rows, columns]`, for two integer arrays of one shape."""
        if self._forms_dense("matmul_columns"):
            return self._dense()[rows, columns]
        return entries_by_products(self.matmul_columns, self._size[1], self.dtype, rows, columns)

    @per_matrix(None)
    def lower_bands(self, width: int) -> Array:
        """The diagonal of A and `width` bands below it, stored as `SymmetricBanded` does."""
        return _bands_of(self.entries, width, self._size[0])

    @per_matrix(None)
    def inverse_bands(self, width: int) -> Array:
        """The same bands of A⁻¹."""
        return _bands_of(self._inverse_entries, width, self._size[0])

    @per_matrix()
    def cholesky(self) -> "AbstractMatrix":
        """The lower factor, with a positive diagonal, as a matrix type."""
        return matrices.Triangular(cholesky(hermitian_part(self._dense())))

    @per_matrix()
    def root(self) -> "AbstractMatrix":
        """The R with R Rᴴ = A that whitening and sampling use, as a matrix type."""
        return self.cholesky()

    def transpose(self) -> "AbstractMatrix":
        """Aᵀ, as a matrix type. Unlike the methods above, this sees the whole batch."""
        return self._conj() if self._is_hermitian else matrices.General(self._dense().mT)

    # What follows is the library's own, and sees the whole batch unless it says otherwise.

    @property
    def _size(self) -> tuple[int, int]:
        shape = embedded_type(self).shape[len(batch_shape(self)) :]
        if len(shape) != 2:
            raise TangentError(
                f"{type(self).__name__}.to_dense must give one matrix, but gave shape {shape}. "
                "To hold a batch, declare `leaf_ranks`, or use the value inside `jax.vmap`."
            )
        return shape

    @property
    def _stores_dense(self) -> bool:
        return False

    @property
    def _is_hermitian(self) -> bool:
        """Whether the type and dtype alone make it so."""
        return False

    @property
    def _is_linear(self) -> bool:
        """Whether the embedding is linear, so that arithmetic on fields is arithmetic on it."""
        return False

    @property
    def _fields_are_entries(self) -> bool:
        return False

    def _overrides(self, *methods: str) -> bool:
        bases = (AbstractMatrix, AbstractPDMatrix)
        return any(m in vars(c) for c in type(self).__mro__ if c not in bases for m in methods)

    def _forms_dense(self, method: str) -> bool:
        return self._stores_dense or not (self._is_builtin or self._overrides(method))

    def _dense(self) -> Array:
        if not self._stores_dense:
            require_formable(self._size, self)
        return self.to_dense()

    @per_matrix()
    def _inverse_dense(self) -> Array:
        return self.solve_columns(jnp.eye(self._size[0], dtype=self.dtype))

    @per_matrix(None, None)
    def _inverse_entries(self, rows: Array, columns: Array) -> Array:
        if self._forms_dense("solve_columns"):
            return matrices.Inverse(self)._dense()[rows, columns]
        inverse = self._inverted()
        if not isinstance(inverse, matrices.Inverse):
            return inverse.entries(rows, columns)
        return entries_by_products(self.solve_columns, self._size[0], self.dtype, rows, columns)

    def _inverted(self) -> "AbstractMatrix":
        """The inverse, with its structure in the open if it has any."""
        return matrices.Inverse(self)

    def _conj(self) -> "AbstractMatrix":
        if self._is_builtin:
            return jax.tree.map(jnp.conj, self)
        if not jnp.issubdtype(self.dtype, jnp.complexfloating):
            return self
        return matrices.General(self._dense().conj())

    def _definite(self) -> "AbstractMatrix":
        """The matrix read as a covariance: its `logdet` is finite only if it is a valid one."""
        return matrices.PDMat(self._unmirrored())

    def _unmirrored(self) -> Array:
        """An array whose Hermitian part is this matrix's, with as little rounding as can be."""
        return self._dense()

    @per_matrix()
    def _smooth_root(self) -> "AbstractMatrix":
        """Some root with derivatives wherever A is definite, for results that do not reveal it."""
        return self.root()

    @per_matrix()
    def _is_semidefinite(self) -> Array:
        """Whether it is a covariance up to rounding, if perhaps one with no density."""
        if isinstance(self, AbstractPDMatrix) and not self._forms_dense("logdet"):
            return jnp.isfinite(self.logdet())
        if not self._stores_dense and self._size[0] ** 2 > DENSE_LIMIT:
            return jnp.all(self.diagonal().real >= 0)  # all that can be checked at this size
        return is_semidefinite(hermitian_part(self._dense()))

    def _balanced(self) -> Balanced:
        """One square matrix, in units that bring its diagonal near 1 if its class can hold that."""
        return Balanced.of(self, jnp.zeros(self._size[0], jnp.int32))

    def _scaled(self, factor: Array, root: Array) -> "AbstractMatrix":
        """The matrix times a positive factor for each member of the batch.

        `root` is its square root, which the caller may know with a better derivative at zero.
        """
        return matrices.General(times(factor[..., None, None], self._dense()))

    def _logdet_gradient(self) -> Any:
        """The gradient of one matrix's `logdet`, of whichever kind is cheapest."""
        if self._forms_dense("logdet"):
            return Natural(self._inverse_dense().T)
        return Structural.of(pull_back(lambda A: A.logdet(), self, 1))

    def __matmul__(self, other: Any) -> Any:
        return matrices.products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matrices.products.matmul(other, self)

    def __add__(self, other: Any) -> Any:
        return matrices.operators.combine(self, other, 1)

    def __radd__(self, other: Any) -> Any:
        return matrices.operators.combine(other, self, 1)

    def __sub__(self, other: Any) -> Any:
        return matrices.operators.combine(self, other, -1)

    def __rsub__(self, other: Any) -> Any:
        return matrices.operators.combine(other, self, -1)

    def __mul__(self, scalar: Any) -> Any:
        return matrices.operators.multiply(self, scalar)

    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __truediv__(self, scalar: Any) -> Any:
        return self * (1 / scalar)


class AbstractPDMatrix(AbstractMatrix):
    """The base of positive definite types.

    Solves and determinants go through `root`, and are NaN if the matrix has none.
    """

    def solve_columns(self, x: Array) -> Array:
        root = self.root()
        return root._conj().transpose().solve_columns(root.solve_columns(x))

    def invquad_columns(self, x: Array) -> Array:
        if self._overrides("solve_columns"):
            return super().invquad_columns(x)
        return jnp.sum(squared_magnitude(self.root().solve_columns(x)), axis=0)

    def logdet(self) -> Array:
        return 2 * self.root().logdet()

    def inverse_diagonal(self) -> Array:
        if self._overrides("inverse_bands") or not self._forms_dense("solve_columns"):
            return super().inverse_diagonal()
        return jnp.sum(squared_magnitude(self.root()._inverse_dense()), axis=0).astype(self.dtype)

    @property
    def _is_hermitian(self) -> bool:
        return True

    def _forms_dense(self, method: str) -> bool:
        by_root = method in ("solve_columns", "logdet") and self._overrides("root", "cholesky")
        return self._stores_dense or (super()._forms_dense(method) and not by_root)

    def _inverse_dense(self) -> Array:
        if self._overrides("solve_columns"):
            return super()._inverse_dense()
        inverse_root = self.root()._inverse_dense()
        return matmul(adjoint(inverse_root), inverse_root)

    def _definite(self) -> AbstractMatrix:
        return self

    def _scaled(self, factor: Array, root: Array) -> AbstractMatrix:
        return matrices.PDMat(super()._scaled(factor, root).to_dense())


def _bands_of(entries: Callable[[Array, Array], Array], width: int, n: int) -> Array:
    offsets, columns = jnp.indices((width + 1, n))
    rows = offsets + columns
    return jnp.where(rows < n, entries(jnp.minimum(rows, n - 1), columns), 0)
