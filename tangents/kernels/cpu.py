"""Steering XLA's CPU backend. Nothing here changes a result."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from tangents.kernels.arrays import matmul

UNROLLED_PRODUCT_UP_TO = 7

T = TypeVar("T")


def unfused(function: Callable[..., T], like: T, *args: Any) -> T:
    """`function(like, *args)`, whose result has the type of `like`, computed once and stored.

    XLA copies a cheap step into each later step that uses it, even past an optimisation barrier. In
    a recurrence, that repeats the early steps many times. It does not copy out of a branch, so the
    function is put in one that is always taken, behind a condition that XLA cannot read.
    """
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, function, lambda like, *_: like, like, *args)


def as_one_kernel(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, compiled as a whole, loops included. It is for use at lowering.

    XLA runs each operation of a loop's body as a task of its own, which costs more than the work of
    a small step. It compiles the very smallest loops whole, and marks them as here. The function
    must hold no LAPACK call, matrix product or large reduction, which go to other libraries.
    """
    return set_xla_metadata(
        jax.jit(function)(*arrays), xla_cpu_small_call="true", inlineable="false"
    )


def _sum_of_outer_products(a: Array, b: Array) -> Array:
    return reduce(add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])))


def product(a: Array, b: Array) -> Array:
    """`a @ b`, by the fastest route on the CPU.

    XLA sends a tiny product, or one whose left operand is a transpose, to a slow library. So a tiny
    one is written out, and barriers stop XLA from folding a transpose into the others.
    """
    if a.shape == b.shape and max(a.shape[-2:]) <= UNROLLED_PRODUCT_UP_TO:
        return _sum_of_outer_products(a, b)
    return lax.optimization_barrier(matmul(lax.optimization_barrier(a), b))


@jax.jit  # so that it is traced once for each shape
def tile_product(a: Array, b: Array) -> Array:
    """`a @ b` on any platform."""
    return lax.platform_dependent(a, b, cpu=product, default=matmul)
