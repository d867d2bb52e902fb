"""Which parts of a model must stay valid: the one walk behind `retract` and `unconstrained`."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from tangents.core.registry import is_registered
from tangents.core.trees import is_array, is_leaf, open_node
from tangents.distributions.base import AbstractModel
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.abstract.composite import AbstractComposite
from tangents.matrices.abstract.positive import AbstractPDMatrix


class Role(NamedTuple):
    is_covariance: bool = False
    above: float | None = None  # the bound on a number that must be positive

    @property
    def is_free(self) -> bool:
        return self == Role()


FREE, COVARIANCE = Role(), Role(is_covariance=True)


@singledispatch
def retraction_of(x: Any) -> Callable[[Any, Any], Any] | None:
    """What `register_retraction` gave its class."""
    return None


def has_hook(x: Any) -> bool:
    return retraction_of(x) is not None


def holds_hook(tree: PyTree) -> bool:
    """Whether it, or any value within it, moves by a registered retraction."""
    return any(map(has_hook, jax.tree.leaves(tree, is_leaf=has_hook)))


def role_of_field(x: Any, name: str, role: Role) -> Role:
    """That of a field of `x`, which itself has this `role`."""
    if not isinstance(x, AbstractModel | AbstractMatrix) or isinstance(x, AbstractComposite):
        return role
    if role.is_free and not isinstance(x, AbstractModel | AbstractPDMatrix):
        return role  # outside a covariance, a `Diagonal` may be negative
    if name in (x.positive_fields or ()):
        return Role(above=x.lower_bound(name) if isinstance(x, AbstractModel) else 0.0)
    return Role(is_covariance=name in x.covariance_fields)


def map_fields(visit: Callable[..., Any], x: PyTree, role: Role, *others: PyTree) -> PyTree:
    """`x` rebuilt from `visit(field, its role, *the others' fields)`. Those may be `None`."""
    node = open_node(x)
    theirs = [
        open_node(y).children if jax.tree.leaves(y) else [None] * len(node.names) for y in others
    ]
    return node.structure.unflatten(
        visit(child, role_of_field(x, name, role), *rest)
        for name, child, *rest in zip(node.names, node.children, *theirs, strict=True)
    )


def is_whole_covariance(x: Any, role: Role) -> bool:
    """Whether `x` must be positive definite, and is not just a holder of parts that must."""
    if isinstance(x, AbstractPDMatrix):
        return True
    is_matrix = is_array(x) or is_registered(x)
    return role.is_covariance and is_matrix and not isinstance(x, AbstractComposite)


def _is_wrapped_array(x: Any) -> bool:
    if is_leaf(x) or is_registered(x) or not hasattr(type(x), "__jax_array__"):
        return False
    return list(map(is_array, open_node(x).children)) == [True]


def unwrapped(tree: PyTree) -> PyTree:
    """The tree with bare arrays in place of wrappers around one, such as Flax's `nnx.Param`."""

    def bare(x: Any) -> Any:
        return jax.tree.leaves(x)[0] if _is_wrapped_array(x) else x

    return jax.tree.map(bare, tree, is_leaf=_is_wrapped_array)


def rewrapped(bare: PyTree, like: PyTree) -> PyTree:
    """`bare`, with each array in the wrapper that `like` has at its place, if it has one."""

    def wrap(wrapper: Any, x: Any) -> Any:
        return jax.tree.map(lambda _: x, wrapper) if _is_wrapped_array(wrapper) else x

    is_plain = not any(map(_is_wrapped_array, jax.tree.leaves(like, is_leaf=_is_wrapped_array)))
    return bare if is_plain else jax.tree.map(wrap, like, bare, is_leaf=_is_wrapped_array)
