"""The matrix protocol: `to_dense`, and a default for everything else.

This file names no concrete type. Where a default must return one, it asks the dense twin.
"""

import abc
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy.sparse import sparray, spmatrix

from tangents.core.batching import batch_shape
from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import TangentError, is_formable, require_formable
from tangents.core.kinds import Natural
from tangents.core.structural import Structural
from tangents.core.terms import embedded_type
from tangents.core.trees import pull_back
from tangents.kernels.arrays import (
    diagonal,
    hermitian_part,
    matmul,
    times,
)
from tangents.kernels.chunks import entries_by_products
from tangents.kernels.linalg import general
from tangents.kernels.linalg.triangular import is_semidefinite
from tangents.kernels.units import log_of_power
from tangents.kernels.xla.exponents import power_of_two
from tangents.kernels.xla.internals import JAXSparse
from tangents.matrices.abstract.costs import (
    DELEGATES,
    MIRRORED,
    PRICED,
    Cost,
    traced_cost,
)
from tangents.matrices.abstract.operators import Operators
from tangents.matrices.abstract.overrides import (
    differentiable_solve,
    is_running,
    per_matrix,
    whole_batch,
)
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.reading.inputs import ArrayInput, common_dtype
from tangents.matrices.reading.operands import as_matrix, as_result, formed


class Balanced(NamedTuple):
    """One square matrix, written as S `matrix` S with S = diag(2 ** `unit`).

    Powers of two round nothing, so this is the same matrix in units that cannot overflow.

    Attributes:
        matrix: A matrix whose diagonal is near 1.
        unit: One integer for each coordinate.
        total: The sum of `unit`, as a float. A structure may know it without adding them up.

    Examples:
        >>> import tangents as tg
        >>> balanced = tg.Diagonal([1, 16]).balanced_form()
        >>> balanced.matrix.diag.tolist(), balanced.unit.tolist()
        ([1.0, 1.0], [0, 2])
    """

    matrix: "AbstractMatrix"
    unit: Array
    total: Array

    @classmethod
    def of(cls, matrix: "AbstractMatrix", unit: Array) -> "Balanced":
        """The same, with `total` worked out."""
        return cls(matrix, unit, jnp.sum(unit, dtype=jnp.finfo(matrix.dtype).dtype))

    def divided(self, x: Array) -> Array:
        """S⁻¹ x: a vector in the units of `matrix`."""
        return x * power_of_two(-self.unit, x.dtype)

    def logdet_of_units(self) -> Array:
        """What S adds to the log-determinant."""
        return log_of_power(2 * self.total, self.total.dtype)


class _NumberOfAxes:
    """`ndim`, which other libraries ask of a value. Unlike a property, it gives way to a field."""

    def __get__(self, matrix: Any, owner: type | None = None) -> int:
        if matrix is None:
            raise AttributeError("ndim")
        return len(matrix.shape)


def _dense_by_products(self: Any) -> Array:
    return self.matmul_columns(jnp.eye(self.matrix_shape[1], dtype=common_dtype(self)))


class AbstractMatrix(Operators):
    """The base of matrix types. A subclass that writes `to_dense` works in every operation.

    So does one that gives `matrix_shape` and `matmul_columns` in its place.

    Overriding any other method adds speed, or keeps the class in a result. Write each for a single
    matrix, except `transpose`. These methods are for implementers. To use a matrix, call
    `tg.solve`, `tg.logdet` and the rest, which check their input and carry derivative rules.

    Attributes:
        leaf_ranks: How many axes each field has in one matrix, as in `{"column": 1}`. A field that
            holds a matrix counts as 2. Further leading axes are then a batch, over which the
            library maps your methods. Without this, the type is batched only inside `jax.vmap`.
        method_costs: The `Cost` of each override, by name. The key `"*"` covers those not named.
        conjugates_by_field: True if the fields may be cast to a complex dtype, the matrix has
            their dtype, and conjugating them conjugates it.
        has_direct_solve: True if JAX can differentiate `solve_columns` as it is written. Otherwise
            a solver with a `while_loop` is found by tracing, and is differentiated implicitly.
        positive_fields: The names of the fields that must be positive, if that alone makes it a
            valid covariance and the rest are free. This is the short way to serve `unconstrained`.
        covariance_fields: The same, for fields that must themselves be covariances.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> class Rotation(tg.AbstractMatrix):
        ...     angle: jax.Array
        ...     def to_dense(self):
        ...         c, s = jnp.cos(self.angle), jnp.sin(self.angle)
        ...         return jnp.array([[c, -s], [s, c]])
        >>> float(tg.trace(Rotation(jnp.zeros(()))))
        2.0
    """

    leaf_ranks: ClassVar[Any] = None
    method_costs: ClassVar[Mapping[str, Cost]] = {}
    conjugates_by_field: ClassVar[bool] = False
    has_direct_solve: ClassVar[bool] = False
    positive_fields: ClassVar[tuple[str, ...] | None] = None
    covariance_fields: ClassVar[tuple[str, ...]] = ()
    _holds_defaults: ClassVar[bool] = True  # `implements` reads it from each class by itself
    ndim = _NumberOfAxes()

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        has_shape = (
            inspect.getattr_static(cls, "matrix_shape", None)
            is not vars(AbstractMatrix)["matrix_shape"]
        )
        has_shape |= "matrix_shape" in inspect.get_annotations(cls)
        if (
            "matmul_columns" in vars(cls)
            and has_shape
            and getattr(cls.to_dense, "__isabstractmethod__", False)
        ):
            cls.to_dense = _dense_by_products  # type: ignore[method-assign]
        for name, method in list(vars(cls).items()):
            ranks = getattr(getattr(super(cls, cls), name, None), "argument_ranks", None)
            if ranks is not None and callable(method) and not hasattr(method, "argument_ranks"):
                method = differentiable_solve(method) if name == "solve_columns" else method
                setattr(cls, name, per_matrix(*ranks, name=name)(method))

    # Questions. Their answers come from types and shapes, never from values.

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape, then rows and columns."""
        return (*batch_shape(self), *self.matrix_shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix. By default `to_dense` is traced to find them."""
        shape = embedded_type(self).shape[len(batch_shape(self)) :]
        if len(shape) != 2:
            raise TangentError(
                f"{type(self).__name__}.to_dense must give one matrix, but gave shape {shape}. "
                "To hold a batch, declare `leaf_ranks`, or use the value inside `jax.vmap`."
            )
        return shape

    @property
    def dtype(self) -> np.dtype:
        """That of `to_dense`."""
        return common_dtype(self) if self.conjugates_by_field else embedded_type(self).dtype

    @property
    def matrix_traits(self) -> Traits:
        """What the type promises. A subclass may set this as a constant."""
        return Traits()

    @property
    def stored_parts(self) -> list[PyTree]:
        """The arrays and matrices from which an `AbstractComposite` is built. Others have none."""
        return []

    def implements(self, *methods: str) -> bool:
        """Whether the type has its own version of any of these, for a default to call.

        One that is running does not count, so an override may itself call any default.
        """
        own = [vars(c) for c in type(self).__mro__ if "_holds_defaults" not in vars(c)]
        return any(any(m in names for names in own) and not is_running(self, m) for m in methods)

    def cost_of(self, method: str) -> Cost:
        """The cost of a method: as declared, or else that of the default that serves it.

        An override with no declaration is traced, to see whether it holds an n × n array.
        """
        if method not in PRICED:
            raise TangentError(f"cost_of takes one of {[*PRICED]}, but got {method!r}.")
        if self.matrix_traits.stores_dense:
            return Cost.DENSE
        if not self.implements(method):
            return self._cost_of_default(method)
        declared = self.method_costs.get(method, self.method_costs.get("*"))
        if declared is not None:
            return declared
        return traced_cost(self, lambda A: getattr(A, method)(*PRICED[method](A)))

    def _cost_of_default(self, method: str) -> Cost:
        if method in ("solve_columns", "inverse_entries") and self.implements("inverse_form"):
            inverse = self.inverse_form()
            if inverse is not None:
                return inverse.cost_of(MIRRORED[method])
        if method in ("entries", "inverse_entries"):
            product = "matmul_columns" if method == "entries" else "solve_columns"
            return max(Cost.CHUNKED, self.cost_of(product))
        return self.cost_of(DELEGATES[method]) if method in DELEGATES else Cost.DENSE

    def _has_own_logdet(self) -> bool:
        return self.implements("logdet")

    # Numbers

    @per_matrix()
    @abc.abstractmethod
    def to_dense(self) -> Array:
        """The matrix as an `(m, n)` array."""

    def checked_dense(self) -> Array:
        """`to_dense`, refused if the array would be over the size limit."""
        return formed(self)[0]

    @per_matrix()
    def inverse_dense(self) -> Array:
        """A⁻¹ as an array."""
        return self.solve_columns(jnp.eye(self.matrix_shape[0], dtype=self.dtype))

    @per_matrix(2)
    def matmul_columns(self, x: Array) -> Array:
        """A x, for x of shape `(n, k)`."""
        return matmul(self.checked_dense(), x)

    @per_matrix(2)
    def solve_columns(self, x: Array) -> Array:
        """A⁻¹ x, for x of shape `(n, k)`."""
        inverse = self.inverse_form() if self.implements("inverse_form") else None
        if inverse is not None:
            return inverse.matmul_columns(x)
        return general.solve(self.checked_dense(), x)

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
        return general.logdet(self.checked_dense())

    @whole_batch()
    def logdet_cotangent(self) -> PyTree:
        """The gradient of one matrix's `logdet`, as a cotangent of whichever kind is cheapest."""
        if has_dense_logdet(self):
            return Natural(self.inverse_dense().T)
        return Structural.of(pull_back(lambda A: A.logdet(), self, 1))

    @per_matrix()
    def trace(self) -> Array:
        """The sum of the diagonal."""
        return jnp.sum(self.diagonal())

    @per_matrix()
    def diagonal(self) -> Array:
        """The diagonal of A."""
        rows, columns = self.matrix_shape
        if self.implements("lower_bands") and rows == columns:
            return self.lower_bands(0)[0]
        if not self.implements("entries") and self.cost_of("matmul_columns") is Cost.DENSE:
            return diagonal(self.checked_dense())
        return self.entries(*[jnp.arange(min(rows, columns))] * 2)

    @per_matrix()
    def inverse_diagonal(self) -> Array:
        """The diagonal of A⁻¹."""
        return self.inverse_bands(0)[0]

    @per_matrix(None, None)
    def entries(self, rows: Array, columns: Array) -> Array:
        """`A[rows, columns]`, for two integer arrays of one shape."""
        if self.cost_of("matmul_columns") is Cost.DENSE:
            return self.checked_dense()[rows, columns]
        n = self.matrix_shape[1]
        return entries_by_products(self.matmul_columns, n, self.dtype, rows, columns)

    @per_matrix(None, None)
    def inverse_entries(self, rows: Array, columns: Array) -> Array:
        """The same entries of A⁻¹."""
        inverse = self.inverse_form() if self.implements("inverse_form") else None
        if inverse is not None:
            return inverse.entries(rows, columns)
        if self.cost_of("solve_columns") is Cost.DENSE:
            if not self.matrix_traits.stores_dense:
                require_formable(self.matrix_shape, self)
            return self.inverse_dense()[rows, columns]
        n = self.matrix_shape[0]
        return entries_by_products(self.solve_columns, n, self.dtype, rows, columns)

    @per_matrix(None)
    def lower_bands(self, width: int) -> Array:
        """The diagonal of A and `width` bands below it, stored as `SymmetricBanded` does."""
        if width == 0 and self.implements("diagonal"):
            return self.diagonal()[None]
        return _bands_of(self.entries, width, self.matrix_shape[0])

    @per_matrix(None)
    def inverse_bands(self, width: int) -> Array:
        """The same bands of A⁻¹."""
        if width == 0 and self.implements("inverse_diagonal"):
            return self.inverse_diagonal()[None]
        return _bands_of(self.inverse_entries, width, self.matrix_shape[0])

    @per_matrix()
    def semidefiniteness(self) -> Array:
        """Whether its values make it a covariance up to rounding, if perhaps a singular one."""
        traits = self.matrix_traits
        if traits.definite and not has_dense_logdet(self):
            return jnp.isfinite(self.logdet())
        if not traits.stores_dense and not is_formable(self.matrix_shape):
            return jnp.all(self.diagonal().real >= 0)  # all that can be checked at this size
        return is_semidefinite(hermitian_part(self.checked_dense()))

    # Other matrices. Where `None` is returned, the library builds the result from the above.

    @per_matrix()
    def cholesky(self) -> "AbstractMatrix":
        """The lower factor, with a positive diagonal, as a matrix type."""
        return as_matrix(self.checked_dense()).cholesky()

    @per_matrix()
    def root(self) -> "AbstractMatrix":
        """The R with R Rᴴ = A that whitening and sampling use, as a matrix type."""
        return self.cholesky()

    @per_matrix()
    def smooth_root(self) -> "AbstractMatrix":
        """A root for results that do not reveal it, with derivatives wherever A is definite."""
        return self.root()

    @per_matrix()
    def sampling_root(self) -> "AbstractMatrix":
        """The root that `sample` uses. It may have more columns than rows, and needs no solve."""
        return self.root()

    def transpose(self) -> "AbstractMatrix":
        """Aᵀ, as a matrix type. An override of this method alone sees the whole batch."""
        traits = self.matrix_traits
        if traits.symmetric:
            return self
        return self.conjugate_form() if traits.hermitian else as_matrix(self.checked_dense().mT)

    @property
    def mT(self) -> "AbstractMatrix | Array":
        """The transpose of each matrix."""
        return as_result(with_constraints(self).transpose())

    T = mT

    @property
    def H(self) -> "AbstractMatrix | Array":
        """The conjugate transpose of each matrix."""
        return with_constraints(self).conjugate_form().mT

    @whole_batch()
    def conjugate_form(self) -> "AbstractMatrix":
        """The matrix with each entry conjugated."""
        if self.conjugates_by_field:
            return jax.tree.map(jnp.conj, self)
        if not jnp.issubdtype(self.dtype, jnp.complexfloating):
            return self
        return as_matrix(self.checked_dense().conj())

    @whole_batch()
    def inverse_form(self) -> "AbstractMatrix | None":
        """A⁻¹ as a matrix with a structure of its own, where it has one."""
        return None

    @whole_batch()
    def sparse_form(self) -> "AbstractMatrix | None":
        """The matrix as a `SparseMatrix` or `SparseSymmetric`. A band need only say it is one."""
        return None

    def summands(self) -> "list[AbstractMatrix]":
        """The matrices that one matrix is the sum of, if it is stored as a sum."""
        return [self]

    @whole_batch()
    def covariance_form(self) -> "AbstractMatrix | None":
        """The matrix read as a covariance: one whose `logdet` is finite only if it is valid."""
        return self if self.matrix_traits.definite else None

    @whole_batch()
    def balanced_form(self) -> Balanced:
        """One square matrix in units that bring its diagonal near 1, if its class can hold that."""
        return Balanced.of(self, jnp.zeros(self.matrix_shape[0], jnp.int32))

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> "AbstractMatrix":
        """`factor` times A, for a scalar that is not negative.

        `root` is its square root, which the caller may know with a better derivative at zero.
        """
        multiple = as_matrix(times(factor[..., None, None], self.checked_dense()))
        return multiple.covariance_form() if self.matrix_traits.definite else multiple

    @whole_batch(None)
    def marginal_form(self, indices: range | Array) -> "AbstractMatrix | None":
        """One covariance's block on distinct, non-negative `indices`, where that has a structure.

        A slice with a step of 1 arrives as a `range`, and anything else as an array.
        """
        return None

    @whole_batch(None)
    def marginal_precision(self, indices: range | Array) -> "AbstractMatrix | None":
        """The same for a precision: the inverse of that block of A⁻¹."""
        return None

    @whole_batch(2)
    def positive_step(self, tangent: Self) -> Self | None:
        """A + `tangent` to first order, and positive definite for a step of any size.

        `retract` and `keep_positive` use it. By default they halve a step until it is safe.
        """
        return None

    # Free parameters, for `unconstrained`. Each of these sees one matrix.

    def to_free(self) -> PyTree:
        """Real arrays, with one number for each stored entry that is read."""
        raise NotImplementedError

    def from_free(self, free: PyTree) -> Self:
        """The inverse of `to_free`, and valid for any values. `self` holds shapes, not arrays."""
        raise NotImplementedError

    def free_log_jacobian(self, free: PyTree) -> Array | None:
        """log |det| of `from_free`, with `self` as there. By default autodiff finds it."""
        return None

    @per_matrix(None)
    def log_volume(self, inverted: bool) -> Array | None:
        """log |det| of the map from the stored entries to the free entries of A, or of A⁻¹.

        It is `None` unless those matrices fill a linear space, one for each value of the fields.
        """
        return None


# What an operation takes for a matrix, and what it gives. `eqx.Module` stands for any class that
# is registered with an embedding.
MatrixLike: TypeAlias = AbstractMatrix | ArrayInput | JAXSparse | sparray | spmatrix | eqx.Module
MatrixOrArray: TypeAlias = AbstractMatrix | Array


def has_dense_logdet(A: AbstractMatrix) -> bool:
    """Whether the log-determinant comes from the dense matrix, for want of a better way."""
    return A.matrix_traits.stores_dense or not A._has_own_logdet()


def _bands_of(entries: Callable[[Array, Array], Array], width: int, n: int) -> Array:
    offsets, columns = jnp.indices((width + 1, n))
    rows = offsets + columns
    return jnp.where(rows < n, entries(jnp.minimum(rows, n - 1), columns), 0)


as_matrix.register(AbstractMatrix, lambda matrix: matrix)


def may_be_singular(cov: Any) -> bool:
    return isinstance(cov, AbstractMatrix) and cov.matrix_traits.may_be_singular
