"""What the types that are built from other matrices have in common."""

import abc
from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.definite import definite
from tangents.matrices.abstract.overrides import whole_batch
from tangents.matrices.abstract.traits import Traits
from tangents.matrices.reading.operands import as_matrix, as_result, require_square


class AbstractComposite(AbstractMatrix):
    """The base of types that are built from matrices of any types, and are definite if those are.

    Its transpose and conjugate are taken part by part. As a covariance, each part is read, checked
    and kept positive as one. Parts are stored as users gave them, so a plain array stays one.

    Examples:
        >>> import tangents as tg
        >>> from tangents.protocol import AbstractComposite
        >>> class Hadamard(AbstractComposite):
        ...     parts: list
        ...     stored_parts = property(lambda self: self.parts)
        ...     def with_parts(self, parts):
        ...         return Hadamard(parts)
        ...     def to_dense(self):
        ...         a, b = self.matrix_parts
        ...         return a.to_dense() * b.to_dense()
        >>> Hadamard([tg.PDMat([[2.0]]), tg.PDMat([[3.0]])]).matrix_traits.definite
        True
    """

    conjugates_by_field = True

    @property
    @abc.abstractmethod
    def stored_parts(self) -> list[PyTree]:
        """The parts, as arrays or matrices."""

    @abc.abstractmethod
    def with_parts(self, parts: list[PyTree]) -> Self:
        """The same construction from other parts."""

    @property
    def matrix_parts(self) -> list[AbstractMatrix]:
        """The parts, each through `as_matrix`."""
        return [as_matrix(part) for part in self.stored_parts]

    def map_parts(self, function: Callable[[AbstractMatrix], AbstractMatrix]) -> Self:
        """The same construction from `function(part)` for each part."""
        return self.with_parts([as_result(function(part)) for part in self.matrix_parts])

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(part.dtype for part in self.matrix_parts))

    @property
    def matrix_traits(self) -> Traits:
        parts = [part.matrix_traits for part in self.matrix_parts]
        return Traits(
            hermitian=all(part.hermitian for part in parts),
            definite=all(part.definite for part in parts),
            taken_as_definite=all(part.taken_as_definite for part in parts),
            may_be_singular=any(part.may_be_singular for part in parts),
        )

    def transpose(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.transpose())

    @whole_batch()
    def conjugate_form(self) -> AbstractMatrix:
        return self.map_parts(lambda part: part.conjugate_form())

    @whole_batch()
    def covariance_form(self) -> AbstractMatrix:
        return self.map_parts(lambda part: definite(require_square(part, "A covariance")))

    def semidefiniteness(self) -> Array:
        return reduce(and_, (jnp.all(part.semidefiniteness()) for part in self.matrix_parts))


class AbstractPartwise(AbstractComposite):
    """A composite whose root is the same construction from its parts' roots, singular or not."""
