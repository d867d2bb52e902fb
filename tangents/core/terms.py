"""Any tangent as a flat list of weighted terms, and natural terms as dense arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core import registry
from tangents.core.batching import MATRIX, vectorize
from tangents.core.errors import Site, TangentError, require_formable
from tangents.core.kinds import (
    AbstractTangent,
    Natural,
    NotImplementedTangent,
    Outer,
    Scaled,
    Sum,
    Thunk,
    is_zero,
    weigh_matrices,
)
from tangents.core.registry import adopted, is_embedded, lookup, register
from tangents.core.staging import switch
from tangents.core.trees import Packed, describe, is_inexact, is_number, to_jax
from tangents.kernels.arrays import matmul, times

# The embedding defines the Jacobian J, to which a constraint must not be applied.
is_embedding = switch("is_embedding", False)


class Term(NamedTuple):
    """`weight * value`. The weight is applied last: it may be complex while the primal is real."""

    value: Any
    weight: Any = None
    natural: bool = False  # marked so by `Natural`
    structural: bool = False  # part of a value that was read as fields
    masked: bool = False  # came through the embedding, so its unread storage is already clear


class Canonical(AbstractTangent):
    """A cotangent that is known to be canonical, and need not be masked again."""

    value: Any


def expand(term: Term, site: Site) -> Iterator[Term]:
    """The non-zero terms of a tangent, with thunks forced."""
    value = term.value
    if isinstance(value, NotImplementedTangent):
        raise TangentError(
            f"The derivative {site} is needed, but is not implemented: {value.reason}. Implement "
            "it, or hold that value constant with `jax.lax.stop_gradient`."
        )
    if isinstance(value, Thunk):
        yield from expand(term._replace(value=value.fn()), site)
    elif isinstance(value, Natural):
        yield from expand(term._replace(value=value.value, natural=True), site)
    elif isinstance(value, Canonical):
        yield from expand(term._replace(value=value.value, masked=True), site)
    elif isinstance(value, Sum):
        for part in value.terms:
            yield from expand(term._replace(value=part), site)
    elif isinstance(value, Scaled):
        weight = value.weight if term.weight is None else times(term.weight, value.weight)
        yield from expand(term._replace(value=value.term, weight=weight), site)
    elif (own := adopted(value)) is not value:
        yield term._replace(value=own, natural=True)
    elif not is_zero(value):
        yield term


def embed(x: Any) -> Array:
    """The dense array for a registered value, or for each member of a batch."""
    function = lookup(x).embed
    assert function is not None
    token = is_embedding.set(True)
    try:
        return jnp.asarray(vectorize(function, MATRIX)(x))
    finally:
        is_embedding.reset(token)


def embedded_type(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the dense array, which is not computed."""
    if not is_embedded(x):
        return jax.typeof(x)
    # Without their sharding: a matrix whose vectors are sharded may have no valid one itself.
    packed = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype), Packed.of(x)
    )
    return _embed_packed.eval_shape(registry.revision, packed)


@partial(jax.jit, static_argnums=0)
def _embed_packed(_revision: int, packed: Packed) -> Array:
    return embed(packed.unpack())


def as_natural(term: Term, expected: str, site: Site) -> Term:
    """The term with a JAX array or a registered value in it."""
    value = term.value
    if is_embedded(value):
        return term
    listed = isinstance(value, list | tuple) and all(map(is_number, jax.tree.leaves(value)))
    if listed or is_number(value):
        return term._replace(value=to_jax(value))
    if hasattr(value, "__array__"):
        value = np.asarray(value)
        if is_number(value):
            return term._replace(value=to_jax(value))
        raise site.mismatch("dtype", "numbers", value.dtype, "Convert it to floating point.")
    remedy = "Give an array or a registered matrix; `register` teaches the library a new class."
    raise site.mismatch("tree", expected, describe(value), remedy)


def natural_shape(term: Term) -> tuple[int, ...]:
    shape = embedded_type(term.value).shape
    if np.ndim(term.weight):
        return jnp.broadcast_shapes((*term.weight.shape, 1, 1), shape)
    return shape


def densify(term: Term, *, insist: bool = False) -> Array:
    value = term.value
    if is_embedded(value):
        if not insist:
            require_formable(embedded_type(value).shape, value)
        # Run step by step, an embedding with a loop would compile that loop again at each call.
        value = _embed_packed(registry.revision, Packed.of(value))
    return value if term.weight is None else weigh_matrices(term.weight, value)


def is_kind(x: Any) -> bool:
    return isinstance(x, AbstractTangent)


def _outer_product(x: Outer) -> Array:
    has_floats = is_inexact(x.left) or is_inexact(x.right)  # a product of integers could wrap
    return matmul(x.left if has_floats else x.left.astype(float), x.right.mT)


register(Outer, embed=_outer_product, ranks={"left": 2, "right": 2})
