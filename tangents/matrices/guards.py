"""Refusals of concrete results that their class cannot hold.

The class of a sum or congruence follows from the types of its operands, never from their values.
Unusual values can make that class the wrong one. Traced, its solves are then NaN.
"""

from typing import Any

import jax.numpy as jnp

from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_traced
from tangents.matrices.banded import SymmetricBanded
from tangents.matrices.base import AbstractPDMatrix
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.diagonal import AbstractDiagonal
from tangents.matrices.inverse import Inverse
from tangents.matrices.operands import as_matrix

_logdet = compiled(lambda A: A.logdet())
_diagonal = compiled(lambda A: A.diagonal())
_is_negative = compiled(lambda A: jnp.any(~A._is_semidefinite() & jnp.isfinite(A.trace())))


def _keeps_its_claims(A: Any) -> bool:
    """Whether each part that is of a definite class is definite."""
    if isinstance(A, AbstractComposite):
        return all(map(_keeps_its_claims, A._stored))
    return not isinstance(A, AbstractPDMatrix) or bool(jnp.isfinite(_logdet(A)).all())


def _has_negative_term(A: Any) -> bool:
    """Whether a diagonal or banded part, which is taken on trust to be positive, is not."""
    if isinstance(A, AbstractComposite):
        return any(map(_has_negative_term, A._stored))
    return isinstance(A, AbstractDiagonal | SymmetricBanded) and bool(_is_negative(A))


def judged(result: Any, terms: dict[str, Any]) -> Any:
    """The result, unless a negative term has left it in a definite class that cannot hold it."""
    if is_traced(result) or not isinstance(result, AbstractPDMatrix | AbstractComposite):
        return result
    negative = [name for name, term in terms.items() if _has_negative_term(term)]
    if negative and not _keeps_its_claims(result):
        raise NotPositiveDefiniteError(
            f"{negative[0]} is a {type(terms[negative[0]]).__name__} with a negative term, which "
            f"leaves a result that a positive definite {type(result).__name__} cannot hold. For a "
            "result that may be indefinite, pass that operand as Symmetric(to_dense(operand))."
        )
    return result


def require_invertible_map(A: Any, B: Any, result: Any) -> None:
    """Refuse the infinite precision that a zero in a diagonal `B` gives to an `Inverse`."""
    if is_traced(result) or not _has_infinite_inverse(result) or _has_infinite_inverse(A):
        return
    if jnp.any(_diagonal(as_matrix(B)) == 0):
        raise TangentError(
            "The map has a zero on its diagonal, so the result is singular, and an Inverse cannot "
            "hold it. To drop coordinates of a Gaussian, use `marginal`. To keep them at zero, "
            "pass the map as a dense array."
        )


def _has_infinite_inverse(A: Any) -> bool:
    if isinstance(A, Inverse):
        return not jnp.all(jnp.isfinite(_diagonal(A._inner)))
    return isinstance(A, AbstractComposite) and any(map(_has_infinite_inverse, A._stored))
