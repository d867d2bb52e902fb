"""Cotangents of any kind to canonical form: Jᵀ, where J is the Jacobian of the embedding."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from tangents.core.batching import MATRIX, batch_shape, reduce_shared, vectorize
from tangents.core.errors import Site
from tangents.core.kinds import Tangent
from tangents.core.registry import is_embedded, lookup
from tangents.core.resolve import Reading, resolve
from tangents.core.terms import Term, densify, embed, embedded_type
from tangents.core.trees import pull_back
from tangents.kernels.arrays import cast, plus


def project_naturals(primal: Any, terms: list[Term]) -> list[PyTree]:
    """Project what can be projected unformed; add up the rest, and project it once."""
    registration = lookup(primal)
    unformed = registration.shortcuts.project
    results: list[PyTree] = []
    dense = []
    for term in terms:
        result = NotImplemented
        if unformed and is_embedded(term.value):
            result = unformed(primal, term.value, 1 if term.weight is None else term.weight)
        if result is NotImplemented:
            dense.append(densify(term))
        else:
            results.append(result)
    if not dense:
        return results
    natural = reduce(plus, dense)
    if registration.project is None:
        return [*results, pull_back(embed, primal, natural)]
    if is_embedded(primal):
        natural = cast(natural, embedded_type(primal).dtype)
    rank = natural.ndim - len(batch_shape(primal))
    per_member = vectorize(registration.project, MATRIX, rank)(primal, natural)
    return [*results, reduce_shared(primal, per_member, jnp.sum)]


COTANGENT = Reading(project_naturals, is_cotangent=True)


def project(primal: PyTree, cotangent: Tangent) -> PyTree:
    """A cotangent of any kind in canonical form: what `jax.grad` would return for `primal`.

    For a natural `G` this is the gradient of `jnp.sum(G * to_dense(primal)).real`. The result
    has the primal's tree, shapes and dtypes, with `float0` for integers and `None` for leaves
    that are not numbers. Projecting it again changes nothing.

    Examples:
        >>> import tangents as tg
        >>> float(tg.project(tg.ScaledIdentity(2.0, 2), [[1, 7], [7, 4]]).scale)
        5.0

    Raises:
        TangentMismatchError: If the cotangent does not fit. Shapes are never adjusted.
    """
    return accumulate(primal, cotangent)


def accumulate(primal: PyTree, *cotangents: Tangent) -> PyTree:
    """The canonical sum of cotangents of any kinds, in any order.

    Contributions to one view are added first, so that its pullback runs once.

    Examples:
        >>> import tangents as tg
        >>> A = tg.ScaledIdentity(1, 2)
        >>> float(tg.accumulate(A, [[1, 7], [7, 4]], tg.Structural(scale=10)).scale)
        15.0
    """
    return resolve(primal, [Term(cotangent) for cotangent in cotangents], COTANGENT, Site())
