"""The one walk that turns tangents of any kind into the primal's own pytree.

Cotangents and tangents take the same walk. They differ in how a natural term becomes fields,
Jᵀ for one and J⁺ for the other, and in that only cotangents know views and constraints.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from tangents.core.batching import MATRIX, reduce_shared, vectorize
from tangents.core.checks import check_devices, check_same_node, check_shape
from tangents.core.errors import Site
from tangents.core.kinds import require_scalar
from tangents.core.registry import is_embedded, is_guarded, lookup
from tangents.core.structural import Structural
from tangents.core.terms import (
    Term,
    as_natural,
    densify,
    embedded_type,
    expand,
    is_kind,
    natural_shape,
)
from tangents.core.trees import Node, describe, is_inexact, is_leaf, is_number, open_node, split
from tangents.kernels.arrays import cast


@dataclass(frozen=True)
class Reading:
    # Turns natural terms into values with the primal's structure. `None` refuses them.
    from_naturals: Callable[[Any, list[Term]], list[PyTree]] | None
    is_cotangent: bool


def zero_tangent(primal: PyTree) -> PyTree:
    """The canonical zero: zeros for floats, `float0` for integers, `None` for other leaves.

    Examples:
        >>> import tangents as tg
        >>> tg.zero_tangent(tg.Diagonal([1, 2])).diag.tolist()
        [0.0, 0.0]
    """

    def zero(leaf: Any) -> Any:
        if is_inexact(leaf):
            return jnp.zeros_like(leaf)
        return np.zeros(np.shape(leaf), jax.dtypes.float0) if is_number(leaf) else None

    return jax.tree.map(zero, primal)


def resolve(
    primal: PyTree,
    terms: Sequence[Term],
    reading: Reading,
    site: Site,
    needed: Sequence[bool] | None = None,
) -> PyTree:
    """The sum of the terms in canonical form. Leaves that are not `needed` may be left zero."""
    if needed is None:
        needed = [is_inexact(leaf) for leaf in jax.tree.leaves(primal)]
    terms = [part for term in terms for part in expand(term, site)] if any(needed) else []
    if not terms:
        return zero_tangent(primal)
    if is_leaf(primal):
        return reduce(add, (_resolve_leaf(primal, term, reading, site) for term in terms))

    node = open_node(primal)
    terms = _as_fields(primal, terms, reading, site)
    by_name: dict[str, list[Term]] = {}
    for term in terms:
        for name, part in _fields_of(primal, node, term, site):
            by_name.setdefault(name, []).append(part)
    for name in [name for name in by_name if name not in node.names]:
        pulled = _through_view(primal, node, name, by_name.pop(name), reading, site)
        for field, part in _fields_of(primal, node, pulled, site):
            by_name.setdefault(field, []).append(part)

    flags = iter(needed)
    result = node.structure.unflatten(
        resolve(child, by_name.get(name, []), reading, site.child(step), _take(flags, child))
        for name, step, child in zip(node.names, node.steps, node.children, strict=True)
    )
    registration = lookup(primal)
    if registration.mask and not all(term.masked for term in terms):
        result = reduce_shared(primal, vectorize(registration.mask, MATRIX)(result), jnp.mean)
    if registration.constrain and reading.is_cotangent:
        result = _constrain(registration.constrain, primal, result, site)
    return result


def _take(flags: Any, child: PyTree) -> list[bool]:
    return list(islice(flags, len(jax.tree.leaves(child))))


def _resolve_leaf(primal: Any, term: Term, reading: Reading, site: Site) -> Any:
    if is_embedded(term.value) and (term.structural or reading.from_naturals is None):
        remedy = "Give this field's own array."
        raise site.mismatch("tree", describe(primal), describe(term.value), remedy)
    term = as_natural(term, describe(primal), site)
    check_shape(np.shape(primal), natural_shape(term), site)
    check_devices(primal, term.value, site)
    return cast(densify(term), jax.typeof(primal).dtype)


def _is_structural(primal: Any, term: Term, site: Site) -> bool:
    """Whether a term for this node holds fields. Otherwise it is natural."""
    value, name = term.value, type(primal).__name__
    if term.natural or isinstance(value, Structural):
        return not term.natural
    registration = lookup(primal)
    has_pattern = registration.shortcuts.has_pattern
    if type(value) is not type(primal):
        takes_naturals = registration.embed or registration.project
        if takes_naturals and (is_kind(value) or not term.structural):
            return False
        remedy = "Follow the primal's structure, or name its fields with Structural(...)."
        if term.structural:
            remedy = "To give a matrix of the primal's class, wrap all of it in Natural(...)."
        raise site.mismatch("tree", describe(primal), describe(value), remedy)
    pattern = has_pattern(value) if has_pattern and not term.structural else False
    if pattern is True or (has_pattern and pattern is not False and pattern != has_pattern(primal)):
        return False
    if site.rule and is_guarded(primal) and not term.structural:
        remedy = (
            f"A {name} reads differently as fields and as a matrix. Return Natural(...) if it is "
            "the matrix of derivatives, or Structural.of(...) if it holds one for each field."
        )
        raise site.mismatch("tree", "a declared kind", f"a bare {name}", remedy)
    return True


def _as_fields(primal: Any, terms: list[Term], reading: Reading, site: Site) -> list[Term]:
    """The terms, with the natural ones converted to structural."""
    fields: list[Term] = []
    naturals: list[Term] = []
    for term in terms:
        (fields if _is_structural(primal, term, site) else naturals).append(term)
    if not naturals:
        return fields
    if reading.from_naturals is None:
        remedy = "Convert a matrix direction with `project_tangent` first."
        raise site.mismatch("tree", "a field tangent", "a natural one", remedy)
    if not (is_embedded(primal) or (reading.is_cotangent and lookup(primal).project)):
        remedy = "Name its fields with Structural(...), or register its class with `embed`."
        raise site.mismatch("tree", describe(primal), "a natural tangent", remedy)
    naturals = [as_natural(term, f"{describe(primal)} or a matrix", site) for term in naturals]
    for term in naturals:
        check_devices(primal, term.value, site)
        if is_embedded(primal):
            check_shape(embedded_type(primal).shape, natural_shape(term), site)
    converted = reading.from_naturals(primal, naturals)
    return fields + [Term(value, structural=True, masked=True) for value in converted]


def _fields_of(primal: Any, node: Node, term: Term, site: Site) -> list[tuple[str, Term]]:
    value = term.value
    require_scalar(term.weight, value)
    if isinstance(value, Structural):
        if value._source is not None:
            check_same_node(primal, node.structure, value._source, site)
        return [(k, Term(v, term.weight, masked=term.masked)) for k, v in value._fields.items()]
    if type(value) is not type(primal):  # what a user's hook returned
        remedy = "A registered function must return a value of the primal's class."
        raise site.mismatch("tree", describe(primal), describe(value), remedy)
    own = open_node(value)
    check_same_node(primal, node.structure, own.structure, site)
    term = term._replace(structural=term.structural or is_embedded(primal))
    return [
        (k, term._replace(value=part)) for k, part in zip(node.names, own.children, strict=True)
    ]


def _through_view(
    primal: Any, node: Node, name: str, terms: list[Term], reading: Reading, site: Site
) -> Term:
    """Add up the contributions to a view, then pull their sum back to the fields."""
    views = lookup(primal).views
    if name not in views or not reading.is_cotangent:
        known = node.names + (list(views) if reading.is_cotangent else [])
        remedy = "A view stands only in a cotangent." if name in views else "Check the spelling."
        raise site.mismatch("field", f"one of {known} for {describe(primal)}", repr(name), remedy)
    leaves, rebuild = split(primal, is_inexact)
    view, vjp = jax.vjp(lambda leaves: vectorize(views[name], MATRIX)(rebuild(leaves)), leaves)
    (pulled,) = vjp(resolve(view, terms, reading, site.child(f".{name}")))
    return Term(rebuild(pulled, alone=True), structural=True, masked=True)


def _constrain(constrain: Callable[..., Any], primal: Any, result: PyTree, site: Site) -> PyTree:
    constrained = reduce_shared(
        primal, vectorize(constrain, MATRIX, MATRIX)(primal, result), jnp.mean
    )
    # Resolved as a plain field tangent, so that a faulty constraint is reported, not passed on.
    return resolve(primal, [Term(constrained, structural=True, masked=True)], FIELDS, site)


FIELDS = Reading(from_naturals=None, is_cotangent=False)
