"""Steps that agree with addition to first order, and never leave the positive definite cone."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from tangents.core import registry
from tangents.core.batching import MATRIX, reduce_shared, shares_leaves, vectorize
from tangents.core.conversions import field_tangent
from tangents.core.kinds import Tangent
from tangents.core.staging import compiled
from tangents.core.terms import embedded_type
from tangents.core.trees import is_array, is_inexact, is_leaf, split
from tangents.distributions.free.roles import (
    FREE,
    Role,
    is_whole_covariance,
    map_fields,
    rewrapped,
    unwrapped,
)
from tangents.matrices import AbstractMatrix
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.optim.shortening import as_applied, map_floats, shortened

F = TypeVar("F", bound=Callable[..., object])


@singledispatch
def _hook(x: Any) -> Callable[[Any, Any], Any] | None:
    return None


def register_retraction(cls: type) -> Callable[[F], F]:
    """Decorate `fn(x, t) -> x` as the way that values of `cls` move along a field tangent.

    It must agree with addition to first order. Subclasses inherit it, and registering again
    replaces it.

    Examples:
        >>> import jax, jax.numpy as jnp, equinox as eqx, tangents as tg
        >>> from tangents.optim import register_retraction, retract
        >>> class Direction(eqx.Module):
        ...     unit: jax.Array
        >>> @register_retraction(Direction)
        ... def _(x, t):
        ...     return Direction((x.unit + t.unit) / jnp.linalg.norm(x.unit + t.unit))
        >>> moved = retract(Direction(jnp.array([1.0, 0])), tg.Structural(unit=[0, 0.75]))
        >>> round(float(moved.unit[0]), 4)
        0.8
    """

    def decorate(fn: F) -> F:
        _hook.register(cls, lambda _: fn)
        registry.invalidate()
        return fn

    return decorate


def has_hook(x: Any) -> bool:
    return _hook(x) is not None


def _add(x: PyTree, t: PyTree) -> PyTree:
    return map_floats(jnp.add, x, t)


def _step_definite(x: Any, t: Any) -> Any:
    if isinstance(x, AbstractMatrix) or is_array(x):
        moved = as_matrix(x).positive_step(as_matrix(t))
        if moved is not None:
            moved = as_result(moved)
            # A step that is written for one matrix moves a shared leaf once for each member.
            shapes = [list(map(jnp.shape, split(y, is_array)[0])) for y in (x, moved)]
            return moved if shapes[0] == shapes[1] else reduce_shared(x, moved, jnp.mean)
    # Any other type goes at most halfway to the cone's boundary.
    return keep_valid(x, _add(x, t), margin=2)


def keep_valid(old: Any, new: Any, margin: int = 1) -> Any:
    """`shortened`, for each member of a batch, or for all at once if they share a leaf."""
    if shares_leaves(old):
        return shortened(old, new, margin)
    return vectorize(lambda old, new: shortened(old, new, margin), MATRIX, MATRIX)(old, new)


def _lacks_a_field(x: Any) -> bool:
    """Whether a filter has frozen part of a matrix, and left too little to evaluate it."""
    nodes = jax.tree.leaves(x, is_leaf=lambda node: not jax.tree.leaves(node))
    if all(jax.tree.leaves(node) for node in nodes):
        return False
    try:
        embedded_type(x)
    except (TypeError, ValueError, AttributeError):
        return True
    return False  # the type has an optional field


def walk(visit: Callable[..., Any], x: PyTree, role: Role = FREE, *others: PyTree) -> PyTree:
    """Rebuild `x` from `visit(part, its role, *the others' parts)` for each part that moves whole.

    A matrix that lacks a field cannot be checked. Its other fields then move by their own roles.
    """
    if is_whole_covariance(x, role) and not _lacks_a_field(x):
        return visit(x, Role(is_covariance=True), *others)
    if is_leaf(x) or _hook(x):
        return visit(x, Role(above=role.above), *others)
    return map_fields(lambda *part: walk(visit, *part), x, role, *others)


def needs_retraction(x: Any, role: Role) -> bool:
    """False too for a matrix whose leaves have all been filtered out, as a frozen one's are."""
    return (not role.is_free or has_hook(x)) and any(map(is_inexact, jax.tree.leaves(x)))


def _step_above(bound: float, x: Array, t: Array) -> Array:
    moved = bound + step_entries(jnp.asarray(x) - bound, jnp.asarray(t))
    return jnp.where(as_applied(x, moved) <= bound, x, moved)  # rounding could reach the bound


def retract_part(x: Any, role: Role, t: Any) -> Any:
    if not needs_retraction(x, role):
        return _add(x, t) if jax.tree.leaves(t) else x
    if hook := _hook(x):
        return reduce_shared(x, vectorize(hook, MATRIX, MATRIX)(x, t), jnp.mean)
    return _step_definite(x, t) if role.above is None else _step_above(role.above, x, t)


_retract = compiled(lambda primal, tangent: walk(retract_part, primal, FREE, tangent))


def retract(primal: PyTree, tangent: Tangent) -> PyTree:
    """The point that `primal` reaches along a field tangent.

    This is addition to first order. Each `AbstractPDMatrix`, and each covariance or positive field
    of a distribution, stays so, up to rounding, for a step of any size. Everything else is plainly
    added, unless `register_retraction` says otherwise.

    Examples:
        >>> import tangents as tg
        >>> from tangents.optim import retract
        >>> A = retract(tg.PDMat([[0.1]]), tg.PDMat([[-0.5]]))
        >>> round(float(A.matrix[0, 0]), 4)
        0.0545
    """
    bare = unwrapped(primal)
    return rewrapped(_retract(bare, field_tangent(bare, unwrapped(tangent))), primal)
