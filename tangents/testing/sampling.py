"""Random directions that are valid for a type."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from tangents.core.batching import MATRIX, reduce_shared, vectorize
from tangents.core.registry import lookup
from tangents.core.resolve import zero_tangent
from tangents.core.trees import flatten, is_inexact, is_leaf, open_node


def restrict(x: PyTree, g: PyTree) -> PyTree:
    """Apply the registered masks and constraints directly, innermost first."""
    if is_leaf(x):
        return g
    node, registration = open_node(x), lookup(x)
    g = node.structure.unflatten(map(restrict, node.children, open_node(g).children))
    if registration.mask:
        g = reduce_shared(x, vectorize(registration.mask, MATRIX)(g), jnp.mean)
    if registration.constrain:
        g = reduce_shared(x, vectorize(registration.constrain, MATRIX, MATRIX)(x, g), jnp.mean)
    return g


def random_like(key: PRNGKeyArray, x: PyTree) -> PyTree:
    """Standard normal numbers in every floating-point leaf, read or not."""
    leaves, structure = flatten(x)

    def draw(index: int, leaf: Any) -> Any:
        if not is_inexact(leaf):
            return zero_tangent(leaf)
        aval = jax.typeof(leaf)
        return jax.random.normal(jax.random.fold_in(key, index), aval.shape, aval.dtype)

    return structure.unflatten(draw(index, leaf) for index, leaf in enumerate(leaves))


def random_tangent(key: PRNGKeyArray, x: PyTree) -> PyTree:
    """A random field tangent of `x`: symmetric, triangular or constrained, as its types ask.

    Examples:
        >>> import jax, jax.numpy as jnp, tangents as tg
        >>> from tangents.testing import random_tangent
        >>> t = random_tangent(jax.random.key(0), tg.Cholesky(jnp.eye(2)))
        >>> float(t.factor[0, 1])
        0.0
    """
    return restrict(x, random_like(key, x))
