"""Matrix products whose sums are long, taken in blocks so that rounding does not pile up.

XLA adds the terms of a narrow product one after another. Each addition rounds, so a million equal
terms lose five digits. Blocks are short enough to lose little, and their sums are added as a tree.

The gradient of a product with a tall matrix is a long sum too. So this is a primitive, whose
transposes are products of the same kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from tangents.kernels.xla.primitives import Target, define, define_batching

BLOCK = 256
LONG_FROM = 16 * BLOCK
# XLA hands a wider product to a library that already sums in blocks.
NARROW_UP_TO = 7


def plain_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def has_long_sums(a: Array, b: Array) -> bool:
    """Whether `a @ b`, or one of its gradients, is a long and narrow product."""
    sizes = (*a.shape[-2:], b.shape[-1])
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    return max(sizes) >= LONG_FROM and min(sizes) <= NARROW_UP_TO


def long_product(a: Array, b: Array) -> Array:
    """`a @ b`, for arrays of one rank and dtype."""
    # Under `shard_map`, JAX sums a cotangent over devices only if it sees its primal start to vary.
    one = jnp.ones_like(a, shape=()) * jnp.ones_like(b, shape=())
    return _primitive.bind(a * one, b * one)


def _lower(target: Target, a: Array, b: Array) -> Array:
    (rows, length), columns = a.shape[-2:], b.shape[-1]
    if length < LONG_FROM or min(rows, columns) > NARROW_UP_TO:
        return plain_product(a, b)
    if target.partitioned:  # the long axis may be sharded, and cutting it would gather it
        return jnp.sum(a[..., None] * b[..., None, :, :], axis=-2)
    count, whole = length // BLOCK, length - length % BLOCK
    left = a.mT[..., :whole, :].reshape(*a.shape[:-2], count, BLOCK, rows)
    right = b[..., :whole, :].reshape(*b.shape[:-2], count, BLOCK, columns)
    of_blocks = jnp.sum(plain_product(left.mT, right), axis=-3)
    return of_blocks + plain_product(a[..., whole:], b[..., whole:, :])


def _transpose(ct: Any, a: Any, b: Any) -> tuple[Any, Any]:
    def summed_to(x: Array, like: Any) -> Array:
        shared = [axis for axis, size in enumerate(like.aval.shape[:-2]) if size == 1]
        return jnp.sum(x, shared, keepdims=True)

    ct = ad.instantiate_zeros(ct)
    if ad.is_undefined_primal(a):
        return summed_to(long_product(ct, b.mT), a), None
    return None, summed_to(long_product(a.mT, ct), b)


def _batch(args: tuple[Array, Array], axes: tuple[Any, Any]) -> tuple[Array, int]:
    if axes[0] is None:  # the batch shares one matrix, so its members become columns
        b = jnp.moveaxis(args[1], axes[1], -2)
        found = long_product(args[0], b.reshape(*b.shape[:-2], b.shape[-2] * b.shape[-1]))
        return found.reshape(*found.shape[:-1], *b.shape[-2:]), found.ndim - 1
    b = args[1][None] if axes[1] is None else jnp.moveaxis(args[1], axes[1], 0)
    return long_product(jnp.moveaxis(args[0], axes[0], 0), b), 0


def _result(a: Any, b: Any) -> Any:
    shape = (*jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return b.update(shape=shape, weak_type=False)


_primitive = define("tangents_long_product", _lower)
_primitive.def_abstract_eval(_result)
ad.defjvp(_primitive, lambda da, _, b: long_product(da, b), lambda db, a, _: long_product(a, db))
ad.primitive_transposes[_primitive] = _transpose
define_batching(_primitive, _batch)
