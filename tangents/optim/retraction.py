"""Steps that agree with addition to first order, and never leave the positive definite cone."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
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
    has_hook,
    holds_hook,
    is_whole_covariance,
    map_fields,
    retraction_of,
    rewrapped,
    unwrapped,
)
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.steps import step_entries
from tangents.matrices.reading.operands import as_matrix, as_result
from tangents.optim.shortening import as_applied, longest_valid, map_floats

F = TypeVar("F", bound=Callable[..., object])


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
        retraction_of.register(cls, lambda _: fn)
        registry.invalidate()
        return fn

    return decorate


def _add(x: PyTree, t: PyTree) -> PyTree:
    return map_floats(jnp.add, x, t)


def _step_definite(x: Any, t: Any) -> Any:
    moved = None
    if isinstance(x, AbstractMatrix) or is_array(x):
        moved = as_result(as_matrix(x).positive_step(as_matrix(t)))
    if moved is not None:
        # A step that is written for one matrix moves a shared leaf once for each member.
        shapes = [list(map(jnp.shape, split(y, is_array)[0])) for y in (x, moved)]
        moved = moved if shapes[0] == shapes[1] else reduce_shared(x, moved, jnp.mean)
    if moved is not None and not holds_hook(x):
        return moved
    # Any other type goes at most halfway to the cone's boundary.
    return keep_valid(x, _add(x, t) if moved is None else moved, 2 if moved is None else 1, t)


def _with_hooks(plain: Any, old: Any, t: Any) -> Any:
    """`plain`, in which each part with a retraction has instead moved from `old` along `t`."""

    def chosen(old: Any, plain: Any, t: Any) -> Any:
        return retract_part(old, FREE, t) if has_hook(old) else plain

    return jax.tree.map(chosen, old, plain, t, is_leaf=has_hook)


def keep_valid(old: Any, new: Any, margin: int, t: Any) -> Any:
    """A covariance on the way from `old` to `new`, as far along as stays valid.

    The way is a line, except for parts with a retraction, which follow that along the tangent `t`.
    """

    def shortened(old: Any, new: Any, t: Any) -> Any:
        def along(fraction: Array) -> Any:
            def moved(x: Array, y: Array) -> Array:
                return x + fraction.astype(x.dtype) * lax.optimization_barrier(y - x)

            part = map_floats(lambda x: fraction.astype(x.dtype) * x, t)
            return _with_hooks(map_floats(moved, old, new), old, part)

        return along(longest_valid(old, along, margin))

    # Members that share a leaf take one step together.
    t = t if holds_hook(old) else old
    return (shortened if shares_leaves(old) else vectorize(shortened, *[MATRIX] * 3))(old, new, t)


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
    if is_leaf(x) or has_hook(x):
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
    if hook := retraction_of(x):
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
