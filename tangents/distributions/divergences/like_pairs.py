"""Which pairs of covariances have one structure, so that their KL need not cancel."""

from typing import Any

import jax.numpy as jnp

from tangents.core.batching import vectorize
from tangents.core.staging import traced_steps
from tangents.kernels.linalg.orthonormal import orthonormalise
from tangents.matrices.abstract.base import AbstractMatrix, has_dense_logdet
from tangents.matrices.abstract.composite import AbstractComposite, AbstractPartwise
from tangents.matrices.abstract.costs import trace_member
from tangents.matrices.abstract.definite import definite
from tangents.matrices.banded.symmetric import BandedCholesky
from tangents.matrices.blocks.matrix import same_blocks
from tangents.matrices.dense.cholesky import Cholesky
from tangents.matrices.dense.gaussian import is_dense
from tangents.matrices.dense.pdmat import PDMat
from tangents.matrices.dispatch.closed_forms import CLOSED_FORMS
from tangents.matrices.inverse import Inverse, held_precision, unwrap_inverse
from tangents.matrices.kronecker.matrix import same_grid
from tangents.matrices.reading.operands import as_matrix

# Up to this size, two matrices of other types are formed even if their types could avoid it.
FORMED_UP_TO = 32


Pair = tuple[Any, Any]


def alike(P: AbstractMatrix, Q: AbstractMatrix) -> Pair | None:
    """Two definite matrices as built-in types of one structure, at every depth, if they can be."""
    if not (held_precision(P) and held_precision(Q)):
        P, Q = _as_built_in(unwrap_inverse(P), unwrap_inverse(Q))
    if pair := _precisions(P, Q) or same_blocks(P, Q) or same_grid(P, Q):
        return _by_parts(*pair)
    return (P, Q) if CLOSED_FORMS(P, Q) else None


def _is_foreign(A: AbstractMatrix) -> bool:
    """Whether no closed form reads this type as it is stored."""
    return not (CLOSED_FORMS(A, A) or isinstance(A, Inverse | AbstractPartwise))


def _precisions(P: AbstractMatrix, Q: AbstractMatrix) -> Pair | None:
    """Both as the inverses of their precisions, if those are what they hold."""
    if not (held_precision(P) and held_precision(Q)):
        return None
    p, q = (Inverse(definite(A.inverse_form())) if _is_foreign(A) else A for A in (P, Q))
    return p, q


def _by_parts(P: AbstractComposite, Q: AbstractComposite) -> Pair | None:
    pairs = [pair for pair in map(alike, P.matrix_parts, Q.matrix_parts) if pair]
    if len(pairs) < len(P.matrix_parts):
        return None
    return P.with_parts([p for p, _ in pairs]), Q.with_parts([q for _, q in pairs])


def _as_built_in(P: AbstractMatrix, Q: AbstractMatrix) -> Pair:
    """Each foreign type through its factor, or as a dense matrix where that costs no more."""
    p, q = (_through_factor(A) if _is_foreign(A) else A for A in (P, Q))
    can_be_dense = all(is_dense(A) or _is_foreign(A) for A in (P, Q))
    one_is_dense = any(has_dense_logdet(A) and not isinstance(A, Inverse) for A in (p, q))
    both_small = _is_foreign(p) and _is_foreign(q) and P.matrix_shape[0] <= FORMED_UP_TO
    return (_formed(p), _formed(q)) if can_be_dense and (one_is_dense or both_small) else (p, q)


def _formed(A: AbstractMatrix) -> AbstractMatrix:
    if is_dense(A):
        return A
    return (
        PDMat(A.checked_dense())
        if _is_foreign(A)
        else Cholesky(A.cholesky().checked_dense(), lower=True)
    )


def _through_factor(A: AbstractMatrix) -> AbstractMatrix:
    if not A.implements("cholesky", "root"):
        return A
    factor = A.cholesky() if A.implements("cholesky") else A.root()
    if factor.matrix_traits.stores_dense and _factorises(A):
        # The factor is then a rounded function of a matrix, which is known more exactly.
        return PDMat(A.checked_dense())
    return _square_of(factor) or A


def _factorises(A: AbstractMatrix) -> bool:
    """Whether the type finds its root by a Cholesky factorisation."""
    steps = traced_steps(trace_member(lambda A: A.root(), A))
    return any("cholesky" in step.primitive.name for step, _ in steps)


def _square_of(root: AbstractMatrix) -> AbstractMatrix | None:
    """R Rᵀ as a built-in type that stores R, if there is one."""
    traits = root.matrix_traits
    is_lower = traits.triangle == "lower" or traits.diagonal
    if is_lower and traits.half_bandwidth is not None:
        return BandedCholesky(root.lower_bands(traits.half_bandwidth))
    if isinstance(root, Inverse):
        square = _square_of(as_matrix(root.operand).transpose())
        return square and Inverse(square)
    if isinstance(root, AbstractPartwise):
        parts = list(map(_square_of, root.matrix_parts))
        return None if any(part is None for part in parts) else root.with_parts(parts)
    if not traits.stores_dense:
        return None
    triangle = vectorize(lambda R: orthonormalise(R.T, jnp.zeros_like(R[:, 0])).factor, 2)
    return definite(
        Cholesky(root.to_dense() if is_lower else triangle(root.to_dense()), lower=True)
    )
