"""A user's type as the built-in one that it says it equals, so that it has that type's costs.

A type says so by its `sparse_form`, by a band in its traits, or by its `covariance_form`.
"""

from collections.abc import Callable
from operator import is_
from typing import Any

from tangents.matrices.abstract.base import AbstractMatrix, has_dense_logdet
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.factorised import AbstractChecked, AbstractFactorised
from tangents.matrices.abstract.linear import is_symmetric
from tangents.matrices.banded.block_tridiagonal import BlockTridiagonal
from tangents.matrices.banded.symmetric import SymmetricBanded
from tangents.matrices.banded.triangular import AbstractBanded
from tangents.matrices.sparse.algebra import lower_triangle
from tangents.matrices.sparse.matrix import AbstractSparse, as_sparse


def _map_innermost(function: Callable[[AbstractMatrix], AbstractMatrix], A: Any) -> Any:
    if not isinstance(A, AbstractComposite):
        return function(A) if isinstance(A, AbstractMatrix) else A
    parts = [_map_innermost(function, part) for part in A.stored_parts]
    return A if all(map(is_, parts, A.stored_parts)) else A.with_parts(parts)


def _equivalent(A: AbstractMatrix) -> AbstractMatrix:
    traits = A.matrix_traits
    is_own = isinstance(A, AbstractBanded | BlockTridiagonal | AbstractSparse | AbstractFactorised)
    if is_own or traits.diagonal or traits.stores_dense or traits.may_be_singular:
        return A
    if isinstance(A, AbstractChecked):
        return A if (form := _equivalent(A.matrix)) is A.matrix else form
    if traits.half_bandwidth is not None and is_symmetric(A):
        return SymmetricBanded(A.lower_bands(min(traits.half_bandwidth, A.matrix_shape[0] - 1)))
    if A.implements("sparse_form") and (sparse := as_sparse(A)) is not None:
        return lower_triangle(sparse)
    read = A.covariance_form() if A.implements("covariance_form") else None
    if read is None or read.matrix_traits.stores_dense:
        return A
    return A if type(form := without_factors(read)) is type(A) else form


def without_factors(A: AbstractMatrix) -> AbstractMatrix:
    """The same matrix with no factorisation in it, as users may hold it."""
    return _map_innermost(lambda x: x.matrix if isinstance(x, AbstractChecked) else x, A)


def equivalent(cov: Any) -> Any:
    """A covariance with a built-in type for each part that has one. If none has, it is `cov`."""
    return _map_innermost(_equivalent, cov)


def with_equivalents(cov: AbstractMatrix) -> AbstractMatrix:
    """The same, but only for each part whose own `logdet` would be dense."""
    return _map_innermost(lambda A: _equivalent(A) if has_dense_logdet(A) else A, cov)
