"""The matrix protocol, and one file for each type, with its fields, its methods and its rules."""

# These hold no public type. They register adapters for `as_matrix`, and the table's last resorts.
from tangents.matrices import jax_sparse, sparse_algebra, thin  # noqa: F401
from tangents.matrices.abstract.base import AbstractMatrix, AbstractPDMatrix
from tangents.matrices.banded import SymmetricBanded, TriangularBanded
from tangents.matrices.block_diagonal import BlockDiagonal
from tangents.matrices.block_tridiagonal import BlockTridiagonal
from tangents.matrices.cholesky import Cholesky
from tangents.matrices.diagonal import Diagonal, ScaledIdentity
from tangents.matrices.dispatch import coupling  # noqa: F401
from tangents.matrices.flat import Flat
from tangents.matrices.general import General
from tangents.matrices.intrinsic import Intrinsic
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker import Kronecker
from tangents.matrices.low_rank import LowRank
from tangents.matrices.low_rank_plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.patterns import SparsePattern
from tangents.matrices.pdmat import PDMat
from tangents.matrices.quasiseparable import Quasiseparable
from tangents.matrices.semidefinite import Semidefinite
from tangents.matrices.sparse_matrix import SparseMatrix
from tangents.matrices.sparse_symmetric import SparseSymmetric
from tangents.matrices.symmetric import Hermitian, Symmetric
from tangents.matrices.triangular import Triangular

__all__ = [
    "AbstractMatrix",
    "AbstractPDMatrix",
    "BlockDiagonal",
    "BlockTridiagonal",
    "Cholesky",
    "Diagonal",
    "Flat",
    "General",
    "Hermitian",
    "Intrinsic",
    "Inverse",
    "Kronecker",
    "LowRank",
    "LowRankPlusDiagonal",
    "PDMat",
    "Quasiseparable",
    "ScaledIdentity",
    "Semidefinite",
    "SparseMatrix",
    "SparsePattern",
    "SparseSymmetric",
    "Symmetric",
    "SymmetricBanded",
    "Triangular",
    "TriangularBanded",
]
