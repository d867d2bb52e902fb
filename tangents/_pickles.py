"""Where pickles find our classes. Only unpickling needs this file.

A pickle names a public class by its public module, as in `tangents.MvNormal`. Earlier releases
named the file that defined it, and those files have moved.
"""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tangents.distributions.divergences.kl import KLExplanation
from tangents.distributions.free.parameters import FreeMatrix, FreeNumber, Template
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.dense.general import General
from tangents.matrices.low_rank.signed import SignedLowRank
from tangents.matrices.low_rank.thin import Thin
from tangents.matrices.series.factor import FactorisedSeries, QuasiseparableFactor
from tangents.matrices.sparse.jax_sparse import Sparse
from tangents.matrices.sparse.patterns import with_order
from tangents.matrices.sparse.symmetric import SparseSymmetric

# Each path that a released pickle may hold, and the names that it may look for there.
_RELEASED = {
    "core.terms": "to_dense",
    "distributions.conditioning": "Posterior",
    "distributions.conditioning.conditioned": "Conditioned",
    "distributions.conditioning.posterior": "Posterior",
    "distributions.conditioning.product": "product",
    "distributions.free": "FreeMatrix FreeNumber Template constrained log_jacobian unconstrained",
    "distributions.improper.restricted": "Restricted",
    "distributions.kl": "KLExplanation cross_entropy explain_kl kl_divergence register_kl",
    "distributions.series.state_space": "SmoothedPath StateSpace",
    "distributions.series.stationary": "stationary",
    "distributions.wasserstein": "wasserstein2",
    "kernels.lasting": "lasting_jvp",
    "matrices.abstract.base": "AbstractPDMatrix",
    "matrices.algebra": "add congruence inv matmul scale trace_product",
    "matrices.banded": "SymmetricBanded TriangularBanded",
    "matrices.base": "AbstractMatrix AbstractPDMatrix Balanced",
    "matrices.block_diagonal": "BlockDiagonal",
    "matrices.block_tridiagonal": "BlockTridiagonal",
    "matrices.cholesky": "Cholesky",
    "matrices.composite": "AbstractComposite",
    "matrices.costs": "Cost",
    "matrices.coupling": "plan_trace",
    "matrices.definite": "definite marginal_of",
    "matrices.diagonal": "Diagonal ScaledIdentity",
    "matrices.flat": "Flat",
    "matrices.general": "General",
    "matrices.gram": "LowRank",
    "matrices.intrinsic": "Intrinsic",
    "matrices.jax_sparse": "Sparse",
    "matrices.kronecker": "Kronecker",
    "matrices.linear": "AbstractLinearMatrix",
    "matrices.low_rank": "LowRank LowRankPlusDiagonal",
    "matrices.low_rank_plus_diagonal": "LowRankPlusDiagonal",
    "matrices.operands": "as_matrix as_result",
    "matrices.overrides": "whole_batch",
    "matrices.patterns": "SparsePattern with_order",
    "matrices.pdmat": "PDMat",
    "matrices.quasiseparable": "FactorisedSeries Quasiseparable QuasiseparableFactor",
    "matrices.rescaled": "plan_by_asking",
    "matrices.semidefinite": "Semidefinite",
    "matrices.signed_low_rank": "SignedLowRank",
    "matrices.sparse": "Sparse",
    "matrices.sparse_matrix": "SparseMatrix",
    "matrices.sparse_symmetric": "SparseSymmetric",
    "matrices.symmetric": "Hermitian Symmetric",
    "matrices.table": "Plan register_pair",
    "matrices.thin": "Thin",
    "matrices.traits": "Traits",
    "matrices.triangular": "Triangular",
    "sum_of_kroneckers": "SumOfKroneckers",
}
# Those of the names that are not public.
_INTERNAL: list[Any] = [
    *(FreeMatrix, FreeNumber, Template, KLExplanation, General, Sparse, Thin, SignedLowRank),
    *(QuasiseparableFactor, FactorisedSeries, with_order),
]
# The classes that `protocol.definite` gave, whose fields have changed, and the matrix in each.
_REBUILT: dict[str, Callable[..., Any]] = {
    "matrices.definite.Definite": lambda matrix: matrix,
    "matrices.banded.DefiniteBanded": lambda bands, **_: SymmetricBanded(bands),
    "matrices.banded.FactorisedBand": lambda matrix, **_: matrix,
    "matrices.sparse_symmetric.DefiniteSparse": lambda values, pattern, **_: SparseSymmetric(
        values, pattern
    ),
    "matrices.sparse_symmetric.FactorisedSparse": lambda matrix, **_: matrix,
}


def _stand_in(name: str, rebuild: Callable[..., Any]) -> type:
    """A class whose pickles open as what `definite` gives today."""

    def become(self: Any, fields: dict[str, Any]) -> None:
        matrix = definite(rebuild(**fields))
        vars(self).update(vars(matrix))
        object.__setattr__(self, "__class__", type(matrix))

    return type(name, (AbstractPDMatrix,), {"to_dense": None, "__setstate__": become})


def _place(path: str, name: str, value: Any) -> None:
    path = f"tangents.{path}"
    setattr(sys.modules.setdefault(path, ModuleType(path)), name, value)


def open_released_pickles(public: Mapping[str, Any]) -> None:
    """Put each name back where those pickles look for it."""
    found = {**public, **{x.__name__: x for x in _INTERNAL}}
    for path, names in _RELEASED.items():
        for name in names.split():
            _place(path, name, found[name])
    for full_name, rebuild in _REBUILT.items():
        path, _, name = full_name.rpartition(".")
        _place(path, name, _stand_in(name, rebuild))
