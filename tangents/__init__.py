"""Natural and structural tangents for JAX, and the structured Gaussians that stand on them.

This is the whole public surface, with the modules `processes`, `protocol`, `testing`, `optim` and
`interop`.
"""

from tangents._moved import keep_old_paths as _keep_old_paths
from tangents.core import registry as _registry
from tangents.core.checks import check_tangent
from tangents.core.conversions import project_tangent, pushforward, to_dense, to_natural
from tangents.core.custom_jvp import custom_jvp
from tangents.core.custom_vjp import custom_vjp, projected
from tangents.core.errors import NotPositiveDefiniteError, TangentError, TangentMismatchError
from tangents.core.exporting import register_for_export as _register_for_export
from tangents.core.kinds import Natural, NoTangent, NotImplementedTangent, Outer, Thunk, ZeroTangent
from tangents.core.projection import accumulate, project
from tangents.core.registry import Shortcuts, register
from tangents.core.resolve import zero_tangent
from tangents.core.structural import Structural
from tangents.distributions.base import AbstractDistribution
from tangents.distributions.conditioning.conditioned import Conditioned
from tangents.distributions.conditioning.product import product
from tangents.distributions.divergences.kl import (
    cross_entropy,
    explain_kl,
    kl_divergence,
    register_kl,
)
from tangents.distributions.divergences.renyi import renyi_divergence
from tangents.distributions.divergences.wasserstein import wasserstein2
from tangents.distributions.free.parameters import constrained, log_jacobian, unconstrained
from tangents.distributions.improper.restricted import Restricted
from tangents.distributions.members import broadcast
from tangents.distributions.normal import MvNormal
from tangents.distributions.series.state_space import SmoothedPath, StateSpace
from tangents.distributions.series.stationary import stationary
from tangents.distributions.student import MvStudentT
from tangents.distributions.wishart import InverseWishart, Wishart
from tangents.kernels.xla.native import has_native_kernels
from tangents.matrices import (
    AbstractMatrix,
    AbstractPDMatrix,
    BlockDiagonal,
    BlockTridiagonal,
    Cholesky,
    Diagonal,
    Flat,
    Hermitian,
    Intrinsic,
    Inverse,
    Kronecker,
    LowRank,
    LowRankPlusDiagonal,
    PDMat,
    Quasiseparable,
    ScaledIdentity,
    Semidefinite,
    SparseMatrix,
    SparsePattern,
    SparseSymmetric,
    Symmetric,
    SymmetricBanded,
    Triangular,
    TriangularBanded,
)
from tangents.matrices.abstract.costs import Cost
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.dispatch.algebra import add, congruence, inv, matmul, scale, trace_product
from tangents.matrices.dispatch.table import register_pair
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
from tangents.sum_of_kroneckers import SumOfKroneckers

_registry.seal()
_keep_old_paths()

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
    "Conditioned",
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
    # Free parameters
    "unconstrained",
    "constrained",
    "log_jacobian",
]

_register_for_export("tangents", map(globals().get, __all__))
