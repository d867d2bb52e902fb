"""What the types that are built from other matrices have in common."""

import abc
from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.matrices.base import AbstractMatrix
from tangents.matrices.operands import as_matrix, as_result, require_square


class AbstractComposite(AbstractMatrix):
    """Its parts are stored as users gave them, so that a plain array stays one."""

    _is_builtin = True

    @property
    @abc.abstractmethod
    def _stored(self) -> list[Any]: ...

    @abc.abstractmethod
    def _rebuilt(self, parts: list[Any]) -> Any: ...

    @property
    def _parts(self) -> list[AbstractMatrix]:
        return [as_matrix(part) for part in self._stored]

    def _map_parts(self, function: Callable[[AbstractMatrix], AbstractMatrix]) -> Any:
        return self._rebuilt([as_result(function(part)) for part in self._parts])

    @property
    def dtype(self) -> Any:
        return np.result_type(*(part.dtype for part in self._parts))

    @property
    def _is_hermitian(self) -> bool:
        return all(part._is_hermitian for part in self._parts)

    def transpose(self) -> AbstractMatrix:
        return self._map_parts(lambda part: part.transpose())

    def _conj(self) -> AbstractMatrix:
        return self._map_parts(lambda part: part._conj())

    def _is_semidefinite(self) -> Array:
        return reduce(and_, (jnp.all(part._is_semidefinite()) for part in self._parts))

    def _definite(self) -> AbstractMatrix:
        return self._map_parts(lambda part: require_square(part, "A covariance")._definite())
