"""Steering XLA's CPU backend. Nothing here changes a result."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul

UNROLLED_PRODUCT_UP_TO = 7

T = TypeVar("T")


def unfused(function: Callable[..., T], like: T, *args: Any) -> T:
    """`function(like, *args)`, whose result has the type of `like`, computed once and stored.

    XLA would fuse cheap steps into each later use, and so repeat them, barrier or no barrier.
    It does not fuse across a branch whose outcome it cannot see.
    """
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, function, lambda like, *_: like, like, *args)


def _sum_of_outer_products(a: Array, b: Array) -> Array:
    return reduce(add, (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(a.shape[-1])))


def product(a: Array, b: Array) -> Array:
    """`a @ b`, kept off the slow library that XLA uses for tiny or transposed left operands."""
    if a.shape == b.shape and max(a.shape[-2:]) <= UNROLLED_PRODUCT_UP_TO:
        return _sum_of_outer_products(a, b)
    return lax.optimization_barrier(matmul(lax.optimization_barrier(a), b))


@jax.jit  # so that it is traced once for each shape
def tile_product(a: Array, b: Array) -> Array:
    """`a @ b` on any platform."""
    return lax.platform_dependent(a, b, cpu=product, default=matmul)
