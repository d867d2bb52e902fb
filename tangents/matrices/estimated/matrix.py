"""A covariance that is known through its products, and whose determinant is an estimate."""

from functools import partial
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import TangentError, require_formable
from tangents.core.trees import is_number, is_traced
from tangents.kernels.arrays import nan_unless
from tangents.kernels.conjugate_gradients import MOST_STEPS
from tangents.kernels.indexing import identity_columns
from tangents.matrices.abstract.base import AbstractMatrix, MatrixLike
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.factorised import AbstractWithOwnProducts, on_real_columns
from tangents.matrices.abstract.improper import holds_improper
from tangents.matrices.abstract.iterative import AbstractIterative
from tangents.matrices.abstract.linear import is_real
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.blocks.matrix import BlockDiagonal, listed_blocks
from tangents.matrices.covariance.arguments import as_covariance
from tangents.matrices.covariance.refusals import refuse_unsolved
from tangents.matrices.covariance.status import Fault, Status
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dispatch.table import BY_CLASS, built_in
from tangents.matrices.estimated import methods
from tangents.matrices.estimated.mapped import Mapped, mapped, multiple
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.matrices.sparse.matrix import SparseMatrix
from tangents.matrices.sparse.patterns import SparsePattern
from tangents.matrices.sums.matrix import Sum

_NOT_SOLVED = Fault(
    f"An iteration with this Estimated did not converge within {MOST_STEPS:,} steps: the matrix is "
    "not symmetric and positive definite, or is too ill-conditioned for this precision. Add noise "
    "to it, or use float64."
)
_TOO_FEW_PROBES = Fault(
    "The standard error of this Estimated's log-determinant is above its `error`. Raise `probes`: "
    "four times as many halve it. Or accept a larger `error`. `standard_error()` gives its size.",
    TangentError,
)


@final
class Estimated(AbstractIterative):
    """A definite matrix of any type, of which only products are used.

    Its solves are by preconditioned conjugate gradients, and its samples by Lanczos's method. Both
    are right, or are no number. Its `logdet` is a stochastic estimate, with fixed probes, so that
    is smooth in the parameters. The gradient is that of the estimate. Sums with it, masks, and
    `update` with `dense=False` stay estimated. As a prior for those, it may be singular.

    Args:
        A: A real matrix. A type of your own needs only `matrix_shape` and `matmul_columns`.
        error: The largest standard error that you accept in a log-determinant. A log-density has
            half of it. Above it there is no number.
        probes: How many random vectors the estimate takes. With n or more, it is exact.
        seed: Chooses them.

    Examples:
        >>> import jax.numpy as jnp, tangents as tg
        >>> exact = tg.Toeplitz(0.5 ** jnp.arange(200))
        >>> A = tg.Estimated(exact, error=3)
        >>> bool(abs(tg.logdet(A) - tg.logdet(exact)) < 3 * A.standard_error())
        True
    """

    operand: Any
    error: float = eqx.field(static=True)
    probes: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    leaf_ranks = {"operand": 2}
    covariance_fields = ("operand",)
    matrix_traits = Traits(hermitian=True, symmetric=True, may_be_singular=True)
    has_direct_solve = True
    failure = _NOT_SOLVED

    def __init__(self, A: MatrixLike, *, error: float, probes: int = 32, seed: int = 0):
        is_known = not is_traced((error, probes, seed))
        if not (is_known and is_number(error) and np.ndim(error) == 0 and error > 0):
            raise TangentError(
                f"Estimated's error must be a positive number that is known while tracing, but is "
                f"{error!r}. It is the largest standard error that you accept in a log-determinant."
            )
        if not all(isinstance(x, int | np.integer) for x in (probes, seed)) or probes < 2:
            raise TangentError(
                "Estimated needs whole numbers for `seed` and `probes`, and at least two probes to "
                f"find a standard error, but got {seed!r} and {probes!r}."
            )
        A = as_covariance(A.operand if isinstance(A, Estimated) else A, "Estimated's matrix")
        if holds_improper(A):
            raise TangentError(
                "Estimated needs a proper covariance. Keep a Flat block beside it, as in "
                "BlockDiagonal([Flat(k), Estimated(A, error=…)])."
            )
        self.operand, self.error, self.probes, self.seed = A, float(error), int(probes), int(seed)

    def like(self, A: AbstractMatrix) -> "Estimated":
        """Another matrix, with the same settings."""
        return Estimated(A, error=self.error, probes=self.probes, seed=self.seed)

    @property
    def _wrapped(self) -> AbstractMatrix:
        return as_matrix(self.operand)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self._wrapped.matrix_shape

    @property
    def dtype(self) -> np.dtype:
        return self._wrapped.dtype

    def cost_of(self, method: str) -> Cost:
        if method == "smooth_root" or not self.implements(method):
            return Cost.DENSE if method == "smooth_root" else self._cost_of_default(method)
        if method in ("diagonal", "entries"):
            return self._wrapped.cost_of(method)
        product = self._wrapped.cost_of("matmul_columns")
        return product if method == "matmul_columns" else max(product, Cost.SPARSE)

    def to_dense(self) -> Array:
        return self._wrapped.to_dense()

    def matmul_columns(self, x: Array) -> Array:
        return self._wrapped.matmul_columns(x)

    def diagonal(self) -> Array:
        return self._wrapped.diagonal()

    def entries(self, rows: Array, columns: Array) -> Array:
        return self._wrapped.entries(rows, columns)

    def solve_columns(self, x: Array) -> Array:
        return on_real_columns(partial(methods.solve, self._wrapped), x)

    def logdet(self) -> Array:
        return self.covariance_form().logdet()

    def standard_error(self) -> Array:
        """That of the log-determinant of each member of the batch, even above `error`."""
        found = self.covariance_form().standard_error
        refuse_unsolved(found, self)
        return found

    def covariance_form(self) -> "FactorisedEstimate":
        estimate = methods.estimate(self._wrapped, self.probes, self.seed)
        return FactorisedEstimate(self, self.semidefiniteness(), *estimate)

    def semidefiniteness(self) -> Array:
        return methods.is_valid(self._wrapped)

    def root(self) -> AbstractMatrix:
        """Terms that have cheap roots are drawn by those, even if they are singular."""
        terms = self._wrapped.summands()
        is_cheap = all(map(methods.has_cheap_root, terms))
        return Sum(*terms).root() if is_cheap else methods.LanczosRoot(self._wrapped)

    def smooth_root(self) -> AbstractMatrix:
        """Only dense results use it."""
        return Semidefinite(self.checked_dense()).root()

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self

    @whole_batch(0, 0)
    def positive_multiple(self, factor: Array, root: Array) -> AbstractMatrix:
        return self.like(multiple(self._wrapped, factor, root))

    def marginal_form(self, indices: range | Array) -> AbstractMatrix:
        n, m = self.matrix_shape[0], len(indices)
        if isinstance(indices, range):
            rows = SparseMatrix(
                jnp.ones(m, self.dtype), SparsePattern(np.arange(m), np.array(indices), (m, n))
            )
            return self.like(Mapped(self._wrapped, rows))
        require_formable((n, m), self)
        return Semidefinite(self.matmul_columns(identity_columns(n, indices, self.dtype))[indices])


@final
class FactorisedEstimate(AbstractWithOwnProducts):
    """An `Estimated` with its log-determinant. A program that never reads that does not run it."""

    value: Array
    standard_error: Array
    leaf_ranks = {"matrix": 2, "valid": 0, "value": 0, "standard_error": 0}
    matrix_traits = Traits(definite=True, symmetric=True)

    def faults(self) -> Status:
        is_solved = _NOT_SOLVED.unless(jnp.isfinite(self.value))
        return is_solved + _TOO_FEW_PROBES.unless(self.standard_error <= self.matrix.error)

    def cost_of(self, method: str) -> Cost:
        own = self.implements(method) and method != "smooth_root"
        return self.matrix.cost_of(method) if own else self._cost_of_default(method)

    def logdet(self) -> Array:
        return nan_unless(self.faults().ok, self.value)

    def solve_columns(self, x: Array) -> Array:
        return self.matrix.solve_columns(x)

    def root(self) -> AbstractMatrix:
        return methods.LanczosRoot(as_matrix(self.matrix.operand))

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self


@built_in("add", Estimated, AbstractMatrix)
def _add(A: Estimated, B: AbstractMatrix) -> Any:
    if B.matrix_traits.triangle or not is_real(B):
        return NotImplemented
    if isinstance(B, Estimated):
        error, probes = min(A.error, B.error), max(A.probes, B.probes)
        return Estimated(Sum(A.operand, B.operand), error=error, probes=probes, seed=A.seed)
    return A.like(Sum(A.operand, as_result(B)))


@built_in("congruence", Estimated, AbstractMatrix, BY_CLASS + 2)
def _map(A: Estimated, B: AbstractMatrix) -> Any:
    return A.like(mapped(as_matrix(A.operand), B)) if is_real(B) else NotImplemented


@built_in("congruence", BlockDiagonal, AbstractMatrix, BY_CLASS + 2)
def _map_blocks(A: BlockDiagonal, B: AbstractMatrix) -> Any:
    """A map that mixes an estimated block with the others gives an estimated whole."""
    blocks = listed_blocks(A)
    found = [block for block in blocks if isinstance(block, Estimated)]
    if not found or B.matrix_traits.diagonal or not is_real(B):
        return NotImplemented
    bare = [block.operand if isinstance(block, Estimated) else block for block in blocks]
    return found[0].like(Mapped(BlockDiagonal(bare), B))
