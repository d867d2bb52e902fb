"""A plain array behind the matrix protocol: the dense twin, and the last resort of each rule."""

from typing import Any, final

from jaxtyping import Array

from tangents.core.custom_vjp import with_constraints
from tangents.core.errors import require_formable
from tangents.core.terms import Term, densify
from tangents.kernels.arrays import adjoint, hermitian_part, matmul
from tangents.kernels.linalg.triangular import cholesky
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.linear import AbstractDenseMatrix
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.dense.pdmat import PDMat, hermitian_result
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.dispatch.table import LAST_RESORT, built_in
from tangents.matrices.reading.operands import as_matrix, as_result, formed_sum


@final
class General(AbstractDenseMatrix):
    """Used inside the library only: users pass and receive the array itself."""

    def to_dense(self) -> Array:
        return self.matrix

    def cholesky(self) -> AbstractMatrix:
        return Triangular(cholesky(hermitian_part(self.matrix)))

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        return PDMat(self.matrix)


as_matrix.register(object, lambda x: General(densify(Term(with_constraints(x)))))
as_result.register(General, lambda A: A.matrix)


@built_in("add", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _dense_sum(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    dense, a, b = formed_sum(A, B), A.matrix_traits, B.matrix_traits
    if not (a.hermitian and b.hermitian):
        return General(dense)
    return hermitian_result(dense, a.taken_as_definite and b.taken_as_definite)


@built_in("congruence", AbstractMatrix, AbstractMatrix, LAST_RESORT)
def _dense_congruence(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix:
    (rows, columns), traits = B.matrix_shape, A.matrix_traits
    require_formable((rows, rows), A, B)
    outer = B.checked_dense()
    dense = matmul(outer, A.matmul_columns(adjoint(outer)))
    if not traits.hermitian:
        return General(dense)
    return hermitian_result(dense, traits.taken_as_definite and rows <= columns)


@built_in("matmul", General, AbstractMatrix, LAST_RESORT)
def _act_on_rows(A: General, B: AbstractMatrix) -> Any:
    """A B = (Bᵀ Aᵀ)ᵀ, so B need not be formed."""
    if B.matrix_traits.stores_dense:
        return NotImplemented
    return General(B.transpose().matmul_columns(A.matrix.mT).mT)
