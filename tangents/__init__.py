"""Natural and structural tangents for JAX, and the structured Gaussians that stand on them.

This is the whole public surface, with the modules `processes`, `protocol`, `testing`, `optim` and
`interop`.
"""

from tangents import protocol as _protocol
from tangents._pickles import open_released_pickles as _open_released_pickles
from tangents.core import registry as _registry
from tangents.core.checks import check_tangent
from tangents.core.conversions import project_tangent, pushforward, to_dense, to_natural
from tangents.core.custom_jvp import custom_jvp
from tangents.core.custom_vjp import custom_vjp, projected
from tangents.core.errors import NotPositiveDefiniteError, TangentError, TangentMismatchError
from tangents.core.exporting import publish as _publish
from tangents.core.exporting import register_for_export as _register_for_export
from tangents.core.kinds import Natural, NoTangent, NotImplementedTangent, Outer, Thunk, ZeroTangent
from tangents.core.projection import accumulate, project
from tangents.core.registry import Shortcuts, register
from tangents.core.resolve import zero_tangent
from tangents.core.structural import Structural
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.divergences.kl import (
    cross_entropy,
    explain_kl,
    kl_divergence,
    register_kl,
)
from tangents.distributions.divergences.renyi import renyi_divergence
from tangents.distributions.divergences.wasserstein import wasserstein2
from tangents.distributions.free.parameters import constrained, log_jacobian, unconstrained
from tangents.distributions.members import broadcast
from tangents.distributions.normal import MvNormal
from tangents.distributions.product import product
from tangents.distributions.state_space import SmoothedPath, StateSpace
from tangents.distributions.student import MvStudentT
from tangents.distributions.wishart import InverseWishart, Wishart
from tangents.fitting.failures import FitError
from tangents.fitting.fit import Fit, fit
from tangents.inference.series.stationary import stationary
from tangents.kernels.xla.native import has_native_kernels
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.positive import AbstractPDMatrix
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.banded.block_tridiagonal import BlockTridiagonal
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.banded.triangular import TriangularBanded
from tangents.matrices.blocks.matrix import BlockDiagonal
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dense.semidefinite import Semidefinite
from tangents.matrices.dense.symmetric import Hermitian, Symmetric
from tangents.matrices.dense.triangular import Triangular
from tangents.matrices.diagonal.matrix import Diagonal, ScaledIdentity
from tangents.matrices.dispatch.algebra import add, congruence, inv, matmul, scale, trace_product
from tangents.matrices.dispatch.table import register_pair
from tangents.matrices.estimated.matrix import Estimated
from tangents.matrices.implicit.conditioned import Conditioned
from tangents.matrices.implicit.effects import WithEffects
from tangents.matrices.implicit.restricted import Restricted
from tangents.matrices.improper.flat import Flat
from tangents.matrices.improper.intrinsic import Intrinsic
from tangents.matrices.inverse import Inverse
from tangents.matrices.kronecker.matrix import Kronecker
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal
from tangents.matrices.series.matrix import Quasiseparable
from tangents.matrices.sparse.cholesky import SparseCholesky
from tangents.matrices.sparse.matrix import SparseMatrix
from tangents.matrices.sparse.patterns import SparsePattern
from tangents.matrices.sparse.symmetric import SparseSymmetric
from tangents.matrices.sums.matrix import Sum
from tangents.matrices.toeplitz.matrix import Toeplitz
from tangents.rules.eigen import eig, eigh
from tangents.rules.functions import expmh, funmh, logmh, powmh, sqrtmh
from tangents.rules.inner import dot, vdot
from tangents.rules.linalg import (
    cholesky,
    diag,
    invquad,
    logdet,
    quad,
    solve,
    trace,
    unwhiten,
    whiten,
)

# isort: split
# It is written on the names above, as a type of your own would be.
from tangents.sum_of_kroneckers.matrix import SumOfKroneckers

_registry.seal()

__all__ = [  # noqa: RUF022 (grouped by topic)
    # Tangent kinds
    "Natural",
    "Outer",
    "Structural",
    "ZeroTangent",
    "NoTangent",
    "Thunk",
    "NotImplementedTangent",
    # Between fields and matrices
    "project",
    "accumulate",
    "zero_tangent",
    "to_natural",
    "pushforward",
    "project_tangent",
    "projected",
    "check_tangent",
    # Rules and types of your own
    "custom_vjp",
    "custom_jvp",
    "register",
    "Shortcuts",
    "AbstractMatrix",
    "AbstractPDMatrix",
    "Traits",
    "Cost",
    "register_pair",
    # Errors
    "TangentError",
    "TangentMismatchError",
    "NotPositiveDefiniteError",
    # Matrices
    "PDMat",
    "Cholesky",
    "Diagonal",
    "ScaledIdentity",
    "Symmetric",
    "Hermitian",
    "Triangular",
    "Inverse",
    "LowRankPlusDiagonal",
    "LowRank",
    "Semidefinite",
    "Kronecker",
    "SumOfKroneckers",
    "Toeplitz",
    "Sum",
    "Estimated",
    "Conditioned",
    "WithEffects",
    "BlockDiagonal",
    "SymmetricBanded",
    "TriangularBanded",
    "BlockTridiagonal",
    "Quasiseparable",
    "Flat",
    "Intrinsic",
    "Restricted",
    "SparsePattern",
    "SparseMatrix",
    "SparseSymmetric",
    "SparseCholesky",
    # Operations
    "to_dense",
    "matmul",
    "solve",
    "logdet",
    "trace",
    "trace_product",
    "diag",
    "quad",
    "invquad",
    "inv",
    "cholesky",
    "whiten",
    "unwhiten",
    "add",
    "scale",
    "congruence",
    # Complex and spectral
    "dot",
    "vdot",
    "eig",
    "eigh",
    "sqrtmh",
    "logmh",
    "expmh",
    "powmh",
    "funmh",
    # Gaussians
    "MvNormal",
    "product",
    "broadcast",
    "has_native_kernels",
    "kl_divergence",
    "cross_entropy",
    "renyi_divergence",
    "wasserstein2",
    "explain_kl",
    "register_kl",
    # Time series
    "StateSpace",
    "SmoothedPath",
    "stationary",
    # Other distributions
    "MvStudentT",
    "Wishart",
    "InverseWishart",
    "AbstractDistribution",
    # Whole fits
    "fit",
    "Fit",
    "FitError",
    # Free parameters
    "unconstrained",
    "constrained",
    "log_jacobian",
]

_publish(globals())
_open_released_pickles(vars(_protocol) | globals())
_register_for_export("tangents", map(globals().get, __all__))
