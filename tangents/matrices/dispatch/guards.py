"""Refusals of concrete results that their class cannot hold.

The class of a sum or congruence follows from the types of its operands, never from their values.
Unusual values can make that class the wrong one. Traced, its solves are then NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp

from tangents.core.errors import NotPositiveDefiniteError, TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_traced
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.inverse import Inverse
from tangents.matrices.reading.operands import as_matrix

_logdet = compiled(lambda A: A.logdet())
_diagonal = compiled(lambda A: as_matrix(A).diagonal())
_is_negative = compiled(lambda A: jnp.any(~A.semidefiniteness() & jnp.isfinite(A.trace())))


def _parts_with_traits(A: Any) -> list[tuple[AbstractMatrix, Traits]]:
    return [(x, x.matrix_traits) for x in innermost_parts(A) if isinstance(x, AbstractMatrix)]


def _has_negative_term(A: Any) -> bool:
    """Whether a part that is only taken on trust to be positive, such as a diagonal, is not."""
    return any(
        (traits.taken_as_definite or traits.diagonal) and not traits.definite and _is_negative(x)
        for x, traits in _parts_with_traits(A)
    )


def require_holdable(result: Any, terms: dict[str, Any]) -> Any:
    """The result, unless a negative term has left it in a definite class that cannot hold it."""
    if is_traced(result):
        return result
    claimed = [x for x, traits in _parts_with_traits(result) if traits.definite]
    negative = [name for name, term in terms.items() if claimed and _has_negative_term(term)]
    if negative and not all(jnp.isfinite(_logdet(x)).all() for x in claimed):
        raise NotPositiveDefiniteError(
            f"{negative[0]} is a {type(terms[negative[0]]).__name__} with a negative term, which "
            f"leaves a result that a positive definite {type(result).__name__} cannot hold. For a "
            "result that may be indefinite, pass that operand as Symmetric(to_dense(operand))."
        )
    return result


def _solved_as_definite(A: Any) -> list[AbstractMatrix]:
    if not isinstance(A, AbstractMatrix):
        return []
    inner = [x for part in A.stored_parts for x in _solved_as_definite(part)]
    return [A] if A.matrix_traits.solved_as_definite else inner


def require_solvable(result: Any, A: Any) -> Any:
    """The result of a solve or a determinant, unless a part that must be definite is not."""
    for part in [] if is_traced(result) else _solved_as_definite(A):
        failed = any(jnp.isnan(x).any() for x in jax.tree.leaves(result))
        if failed and jnp.isnan(_logdet(part)).any():
            raise NotPositiveDefiniteError(
                f"A {type(part).__name__} is solved by a Cholesky factorisation, but this one is "
                "not finite, or is indefinite or singular at this precision. Add a multiple of "
                "the identity, or use float64. For an indefinite system, pass `to_dense(A)`."
            )
    return result


def require_invertible_map(A: Any, B: Any, result: Any) -> None:
    """Refuse the infinite precision that a zero in a diagonal `B` gives to an `Inverse`."""
    if is_traced(result) or not _has_infinite_inverse(result) or _has_infinite_inverse(A):
        return
    if jnp.any(_diagonal(B) == 0):
        raise TangentError(
            "The map has a zero on its diagonal, so the result is singular, and an Inverse cannot "
            "hold it. To drop coordinates of a Gaussian, use `marginal`. To keep them at zero, "
            "pass the map as a dense array."
        )


def _has_infinite_inverse(A: Any) -> bool:
    if isinstance(A, Inverse):
        return not jnp.all(jnp.isfinite(_diagonal(A.operand)))
    return isinstance(A, AbstractMatrix) and any(map(_has_infinite_inverse, A.stored_parts))
