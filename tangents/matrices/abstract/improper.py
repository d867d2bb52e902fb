"""The base of the types whose Gaussians have a density on a subspace, or none that integrates."""

import abc
from typing import Any

from jaxtyping import DTypeLike

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.operators import innermost_parts
from tangents.matrices.abstract.traits import Traits


class AbstractImproper(AbstractMatrix):
    """`matrices/improper` holds the algebra of these."""

    matrix_traits = Traits(hermitian=True, symmetric=True, may_be_singular=True)
    has_direct_solve = True

    @abc.abstractmethod
    def as_prior(self, dtype: DTypeLike) -> Any:
        """The `Factor` of the one covariance that this stands for, with its `directions`."""


def holds_improper(A: Any, cls: type = AbstractImproper) -> bool:
    return any(isinstance(part, cls) for part in innermost_parts(A))
