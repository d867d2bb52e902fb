"""The base of the types whose Gaussians have a density on a subspace, or none that integrates."""

from typing import Any

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.abstract.traits import Traits


class AbstractImproper(AbstractMatrix):
    """`distributions/improper` holds the algebra of these. No other code may factorise one."""

    matrix_traits = Traits(hermitian=True, symmetric=True, may_be_singular=True)
    has_direct_solve = True


def holds_improper(A: Any, cls: type = AbstractImproper) -> bool:
    return any(isinstance(part, cls) for part in innermost_parts(A))
