"""Steering XLA's CPU backend. Nothing here changes a result."""

from collections.abc import Callable
from functools import reduce
from operator import add, and_
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import ad
from jaxtyping import Array

from tangents.kernels.arrays import is_at_most, matmul, promote, times
from tangents.kernels.xla.primitives import Target, define, define_batching

UNROLLED_PRODUCT_UP_TO = 7
# In a batch with many entries, products of these sizes are written out and then stored.
STORED_PRODUCTS = range(5, 17)
MANY_ENTRIES = 2**14

T = TypeVar("T")


def unfused(function: Callable[..., T], like: T, *args: Any) -> T:
    """`function(like, *args)`, whose result has the type of `like`, as a program of its own.

    This is `stored` for one step of a recurrence. It keeps earlier work out of the step too, and it
    holds in a partitioned program. XLA does not fuse across a branch, so the function is put in one
    that is always taken, behind a condition that XLA cannot read.
    """
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, function, lambda like, *_: like, like, *args)


def stored(arrays: T) -> T:
    """The same arrays. On one CPU, each is computed once and stored, and so is its cotangent.

    XLA copies a cheap step into each later step that uses it, even past an optimisation barrier. It
    then compiles and runs every copy. It cannot see through a call that it must not inline, and a
    call that returns its argument costs no kernel and no copy.
    """
    return jax.tree.map(lambda x: _stored.bind(x) if isinstance(x, jax.Array) else x, arrays)


def _through_a_call(target: Target, x: Array) -> Array:
    if not target.cpu or target.partitioned:
        return x
    return set_xla_metadata(_unchanged(x), inlineable="false")


@jax.jit
def _unchanged(x: Array) -> Array:
    return x


_stored = define("tangents_stored", _through_a_call)
_stored.def_impl(lambda x: x)
_stored.def_abstract_eval(lambda x: x)
ad.deflinear2(_stored, lambda ct, _: [stored(ct)])
define_batching(_stored, lambda xs, axes: (stored(xs[0]), axes[0]))


def as_one_kernel(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, compiled as a whole, loops included. It is for use at lowering.

    XLA runs each operation of a loop's body as a task of its own, which costs more than the work of
    a small step. It compiles the very smallest loops whole, and marks them as here. The function
    must hold no LAPACK call, matrix product or large reduction, which go to other libraries.

    XLA aborts if such a kernel leaves an argument unread. So the kernel also gives the first entry
    of each. XLA would copy a constant argument inside, and so a barrier hides the constants.
    """
    leaves, structure = jax.tree.flatten(args)
    if not any(x.size for x in leaves):  # an empty batch has no entry to read
        return function(*args)

    def kernel(arrays: dict[int, Array]) -> tuple[T, Array]:
        whole = [arrays[i] if x.size else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(leaves)]
        firsts = [x[(0,) * x.ndim].astype(bool) for x in arrays.values()]
        return function(*jax.tree.unflatten(structure, whole)), reduce(and_, firsts)

    arrays = lax.optimization_barrier({i: x for i, x in enumerate(leaves) if x.size})
    result, read = jax.jit(kernel)(arrays)
    read = set_xla_metadata(read, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((result, read))[0]


def sum_of_outer_products(a: Array, b: Array) -> Array:
    return reduce(add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])))


def _may_be_stored(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.shape[-1] in STORED_PRODUCTS


def fastest_product(a: Array, b: Array) -> Array:
    """`a @ b`, by the fastest route on the CPU.

    XLA sends a small product, or one whose left operand is a transpose, to a slow library. So small
    ones are written out, and barriers stop XLA from folding a transpose into the others.
    """
    if _may_be_stored(a, b) and not is_at_most(a.size, MANY_ENTRIES):
        return unfused(sum_of_outer_products, a, b)
    if a.shape == b.shape and max(a.shape[-2:]) <= UNROLLED_PRODUCT_UP_TO:
        return sum_of_outer_products(a, b)
    return lax.optimization_barrier(matmul(lax.optimization_barrier(a), b))


@jax.jit  # so that it is traced once for each shape
def _on_any_platform(a: Array, b: Array) -> Array:
    return lax.platform_dependent(a, b, cpu=fastest_product, default=matmul)


def tile_product(a: Array, b: Array) -> Array:
    """`a @ b` on any platform."""
    if _may_be_stored(a, b):  # that depends on the whole batch, which only a primitive sees
        # The result has the type of `b`, so `b` takes on the dtype and the devices of `a`.
        return _small_product.bind(*promote(a, times(b, jnp.ones_like(a[..., :1, :1]))))
    return _on_any_platform(a, b)


def _batch(args: tuple[Array, Array], axes: tuple[Any, Any]) -> tuple[Array, int]:
    if None in axes:  # a shared operand makes this one large product
        return jax.vmap(_on_any_platform, axes)(*args), 0
    a, b = (jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True))
    return _small_product.bind(a, b), 0


def _transpose(ct: Array, a: Any, b: Any) -> tuple[Any, Any]:
    return (matmul(ct, b.mT), None) if ad.is_undefined_primal(a) else (None, matmul(a.mT, ct))


_small_product = define(
    "tangents_small_product", lambda target, a, b: (fastest_product if target.cpu else matmul)(a, b)
)
ad.defjvp(_small_product, lambda da, _, b: matmul(da, b), lambda db, a, _: matmul(a, db))
ad.primitive_transposes[_small_product] = _transpose
define_batching(_small_product, _batch)
