"""The structure that a sum of covariances has, where the table's rules know one."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import promote
from tangents.matrices.abstract.base import AbstractMatrix, may_be_singular
from tangents.matrices.diagonal.matrix import Diagonal
from tangents.matrices.dispatch.pairs import structured_sum
from tangents.matrices.dispatch.table import ADD_NOISE
from tangents.matrices.inverse import unwrap_inverse
from tangents.matrices.low_rank.gram import LowRank
from tangents.matrices.low_rank.plus_diagonal import LowRankPlusDiagonal


class Structure(NamedTuple):
    """The sum is `base` + U Uᵀ, for U = `thin`, if that is given."""

    base: AbstractMatrix
    thin: Array | None = None


def as_one_matrix(A: AbstractMatrix, B: AbstractMatrix) -> AbstractMatrix | None:
    """A + B for two covariances, if some rule holds it as one matrix that is not dense."""
    A, B = unwrap_inverse(A), unwrap_inverse(B)
    if (found := structured_sum(A, B)) is not None:
        return found
    # A rule for noise may count on that being definite.
    pairs = [(signal, noise) for signal, noise in ((A, B), (B, A)) if not may_be_singular(noise)]
    return next((found[0] for pair in pairs if (found := ADD_NOISE(*pair))), None)


def structure_of(terms: list[AbstractMatrix]) -> Structure | None:
    """That of single matrices. Low rank is set aside first, or it would take up the noise."""
    columns = []
    rest: list[AbstractMatrix] = []
    for term in map(unwrap_inverse, terms):
        if isinstance(term, LowRank | LowRankPlusDiagonal):
            columns.append(term.factor)
            rest += [Diagonal(term.diag)] if isinstance(term, LowRankPlusDiagonal) else []
        else:
            rest.append(term)
    thin = jnp.hstack(promote(*columns)) if columns else None
    if not rest:
        return Structure(LowRank(thin))  # type: ignore[arg-type]
    base: Any
    base, *others = sorted(rest, key=lambda term: not term.matrix_traits.diagonal)
    for term in others:
        if (base := as_one_matrix(base, term)) is None:
            return None
    if thin is not None and base.matrix_traits.diagonal:
        return Structure(LowRankPlusDiagonal(thin, base.diagonal()))
    return Structure(base, thin)
