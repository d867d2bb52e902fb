"""Which pairs of covariances have one structure, so that their KL need not cancel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from tangents.core.batching import vectorize
from tangents.core.trees import Packed
from tangents.kernels.orthonormal import orthonormalise
from tangents.matrices import (
    AbstractMatrix,
    BlockDiagonal,
    Cholesky,
    Inverse,
    Kronecker,
    LowRankPlusDiagonal,
    PDMat,
    Triangular,
    TriangularBanded,
)
from tangents.matrices.banded import BandedCholesky, DefiniteBanded
from tangents.matrices.block_diagonal import same_blocks
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.coupling import opened
from tangents.matrices.diagonal import AbstractDiagonal

# Up to this size, two of a user's matrices are formed even if their types could avoid it.
FORMED_UP_TO = 32

DENSE, BANDED = (PDMat, Cholesky), (DefiniteBanded, BandedCholesky)

Pair = tuple[Any, Any]


def alike(P: AbstractMatrix, Q: AbstractMatrix) -> Pair | None:
    """Two definite matrices as built-in types of one structure, at every depth, if they can be."""
    if isinstance(P, Inverse) and isinstance(Q, Inverse):
        return _by_parts(P, Q)
    P, Q = _as_built_in(opened(P), opened(Q))
    if isinstance(P, Inverse) and isinstance(Q, Inverse):
        return _by_parts(P, Q)
    if pair := same_blocks(P, Q):
        return _by_parts(*pair)
    if isinstance(P, Kronecker) and isinstance(Q, Kronecker):
        return _by_parts(P, Q) if P._parts[0]._size == Q._parts[0]._size else None
    families = (DENSE, BANDED, AbstractDiagonal, LowRankPlusDiagonal)
    return (P, Q) if any(isinstance(P, kind) and isinstance(Q, kind) for kind in families) else None


def _by_parts(P: AbstractComposite, Q: AbstractComposite) -> Pair | None:
    pairs = [pair for pair in map(alike, P._parts, Q._parts) if pair]
    if len(pairs) < len(P._parts):
        return None
    return P._rebuilt([p for p, _ in pairs]), Q._rebuilt([q for _, q in pairs])


def _as_built_in(P: AbstractMatrix, Q: AbstractMatrix) -> Pair:
    """Each user's type through its factor, or as a dense matrix where that costs no more."""
    p, q = (A if A._is_builtin else _through_factor(A) for A in (P, Q))
    can_be_dense = all(isinstance(A, DENSE) or not A._is_builtin for A in (P, Q))
    one_is_dense = any(A._forms_dense("logdet") and not isinstance(A, Inverse) for A in (p, q))
    both_small = not (p._is_builtin or q._is_builtin) and P._size[0] <= FORMED_UP_TO
    return (_formed(p), _formed(q)) if can_be_dense and (one_is_dense or both_small) else (p, q)


def _formed(A: AbstractMatrix) -> AbstractMatrix:
    if isinstance(A, DENSE):
        return A
    return Cholesky(A.cholesky()._dense()) if A._is_builtin else PDMat(A._dense())


def _through_factor(A: AbstractMatrix) -> AbstractMatrix:
    if not A._overrides("cholesky", "root"):
        return A
    factor = A.cholesky() if A._overrides("cholesky") else A.root()
    if factor._stores_dense and _factorises(A):
        # The factor is then a rounded function of a matrix, which is known more exactly.
        return PDMat(A._dense())
    return _square_of(factor) or A


def _factorises(A: AbstractMatrix) -> bool:
    """Whether the type finds its root by a Cholesky factorisation."""

    def inside(jaxpr: Any) -> bool:
        return any(
            "cholesky" in step.primitive.name or any(map(inside, jaxprs_in_params(step.params)))
            for step in jaxpr.eqns
        )

    return inside(jax.make_jaxpr(lambda A: Packed.of(A.unpack().root()))(Packed.of(A)).jaxpr)


def _square_of(root: AbstractMatrix) -> AbstractMatrix | None:
    """R Rᵀ as a built-in type that stores R, if there is one."""
    match root:
        case Triangular(lower=True):
            return Cholesky(root.to_dense())._definite()
        case TriangularBanded(lower=True):
            return BandedCholesky(root.bands)
        case AbstractDiagonal():
            return BandedCholesky(root.diagonal()[..., None, :])
        case Inverse():
            square = _square_of(root._inner.transpose())
            return square and Inverse(square)
        case Kronecker() | BlockDiagonal():
            parts = list(map(_square_of, root._parts))
            return None if any(part is None for part in parts) else root._rebuilt(parts)
    if not root._stores_dense:
        return None
    triangle = vectorize(lambda R: orthonormalise(R.T, jnp.zeros_like(R[:, 0])).factor, 2)
    return Cholesky(triangle(root.to_dense()))._definite()
