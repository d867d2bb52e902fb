"""Any matrix read as a covariance, and the marginals of one."""

from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import require_formable
from tangents.core.trees import held_fixed
from tangents.kernels import definiteness
from tangents.kernels.arrays import nan_unless
from tangents.kernels.indexing import identity_columns
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import PRICED, Cost
from tangents.matrices.abstract.factorised import AbstractChecked
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.reading.inputs import as_indices
from tangents.matrices.reading.operands import as_matrix

# Up to this size, a type with no factor is formed to see whether it is definite, which is exact.
FORMED_TO_CHECK_UP_TO = 1024


@final
class Checked(AbstractChecked):
    """A type with fast methods but no claim to be definite, with a `logdet` that shows if it is."""

    leaf_ranks = {"matrix": 2, "valid": 0}

    def implements(self, *methods: str) -> bool:
        return self.matrix.implements(*methods)

    def cost_of(self, method: str) -> Cost:
        own = self.matrix.cost_of(method) if self.implements(method) else None
        return self._cost_of_default(method) if own is None else own

    def logdet(self) -> Array:
        A = self.matrix
        return nan_unless(self.valid, A.logdet() if A.implements("logdet") else super().logdet())


def _is_definite(A: AbstractMatrix) -> Array:
    A = held_fixed(A)
    if A.matrix_traits.diagonal:
        return jnp.all(A.diagonal().real > 0)
    fast = A.implements("matmul_columns") and A.cost_of("diagonal") < Cost.CHUNKED
    variances = A.diagonal().real if fast else jnp.ones(A.matrix_shape[0], A.dtype).real
    valid = jnp.all(variances > 0)
    if A.implements("matmul_columns"):
        valid &= definiteness.is_hermitian(A.matmul_columns, variances, A.dtype)
    if A.implements("root", "cholesky"):
        return valid & jnp.isfinite(A.root().logdet())
    return valid & definiteness.is_definite(A.matmul_columns, variances, A.dtype)


def _delegate(name: str) -> None:
    default = getattr(AbstractPDMatrix, name)

    def method(self: Checked, *args: Any) -> Any:
        return getattr(self.matrix, name)(*args) if self.implements(name) else default(self, *args)

    setattr(Checked, name, whole_batch(*default.argument_ranks)(method))


for _name in PRICED.keys() - {"logdet"}:
    _delegate(_name)


def definite(cov: PyTree) -> AbstractMatrix:
    """A matrix read as a covariance: the form of it whose `logdet` is finite only if it is valid.

    That is its own `covariance_form` if it has one. Otherwise its fast methods are kept where
    they allow it to be checked, and it becomes a `PDMat` where they do not.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import definite
        >>> float(definite(tg.Diagonal([1, -1])).logdet())
        nan
    """
    A = as_matrix(cov)
    if (form := A.covariance_form()) is not None:
        return form
    has_fast_algebra = all(map(A.implements, ("matmul_columns", "solve_columns", "logdet")))
    checkable = A.matrix_traits.diagonal or A.matrix_shape[0] > FORMED_TO_CHECK_UP_TO
    has_factor = A.implements("root", "cholesky") and A.cost_of("root") is not Cost.DENSE
    if has_factor or (has_fast_algebra and checkable):
        return Checked(A, vectorize(_is_definite, MATRIX)(A))
    return PDMat(A.checked_dense())


def marginal_of(A: AbstractMatrix, indices: range | Array) -> AbstractMatrix:
    """One covariance's block on `indices`: its `marginal_form` if it has one, or else a `PDMat`.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import marginal_of
        >>> marginal_of(tg.PDMat([[2, 1], [1, 3]]), range(1, 2)).matrix.tolist()
        [[3.0]]
    """
    n, m = A.matrix_shape[0], len(indices)
    if isinstance(indices, range) and m == n:
        return A
    if (form := A.marginal_form(indices)) is not None:
        return form
    require_formable((m, m), A)
    # A singular matrix has marginals too, so only one that must be solved is read as definite.
    A = definite(A) if A.implements("inverse_form") or not A.matrix_traits.stores_dense else A
    indices = as_indices(indices)
    if A.cost_of("entries") is not Cost.CHUNKED:
        return PDMat(A.entries(*jnp.meshgrid(indices, indices, indexing="ij")))
    # One product with the chosen columns costs less than a pass over all of them.
    require_formable((n, m), A)
    return PDMat(A.matmul_columns(identity_columns(n, indices.astype(int), A.dtype))[indices])
