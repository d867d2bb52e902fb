"""Steps that agree with addition to first order, and never leave the positive definite cone."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from tangents.core import registry
from tangents.core.batching import MATRIX, reduce_shared, shares_leaves, vectorize
from tangents.core.conversions import field_tangent
from tangents.core.kinds import Tangent
from tangents.core.staging import compiled
from tangents.core.trees import is_array, is_inexact, is_leaf, open_node, split
from tangents.distributions.normal import MvNormal
from tangents.matrices import AbstractMatrix, AbstractPDMatrix
from tangents.matrices.composite import AbstractComposite
from tangents.matrices.operands import as_matrix, as_result
from tangents.optim.shortening import map_floats, shortened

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


def walk(
    x: PyTree, t: PyTree, visit: Callable[[Any, Any, bool], Any], in_covariance: bool = False
) -> PyTree:
    """Rebuild `x` from `visit(part, its tangent, whether it must stay definite)` for each part."""
    definite = isinstance(x, AbstractPDMatrix) or (
        in_covariance and not isinstance(x, AbstractComposite | list) and x is not None
    )
    if definite or is_leaf(x) or _hook(x):
        return visit(x, t, definite)
    node = open_node(x)
    tangents = [None] * len(node.names) if t is None else open_node(t).children
    return node.structure.unflatten(
        walk(child, part, visit, in_covariance or (isinstance(x, MvNormal) and name == "cov"))
        for name, child, part in zip(node.names, node.children, tangents, strict=True)
    )


def needs_retraction(x: Any, definite: bool) -> bool:
    """False too for a matrix whose leaves have all been filtered out, as a frozen one's are."""
    return (definite or _hook(x) is not None) and any(map(is_inexact, jax.tree.leaves(x)))


def retract_part(x: Any, t: Any, definite: bool) -> Any:
    if not needs_retraction(x, definite):
        return _add(x, t)
    if hook := _hook(x):
        return reduce_shared(x, vectorize(hook, MATRIX, MATRIX)(x, t), jnp.mean)
    return _step_definite(x, t)


_retract = compiled(lambda primal, tangent: walk(primal, tangent, retract_part))


def retract(primal: PyTree, tangent: Tangent) -> PyTree:
    """The point that `primal` reaches along a field tangent.

    This is addition to first order. Each `AbstractPDMatrix`, and each covariance of an
    `MvNormal`, stays positive definite, up to rounding, for a step of any size. Everything else
    is plainly added, unless `register_retraction` says otherwise.

    Examples:
        >>> import tangents as tg
        >>> from tangents.optim import retract
        >>> A = retract(tg.PDMat([[0.1]]), tg.PDMat([[-0.5]]))
        >>> round(float(A.matrix[0, 0]), 4)
        0.0545
    """
    return _retract(primal, field_tangent(primal, tangent))
