"""When rounding makes a matrix singular. Every such limit is here, with its reason.

Each is for a matrix whose diagonal is scaled to 1, and is a multiple of the machine epsilon u.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import argmax, cast, epsilon, squared_magnitude

PROBES = 4


def least_definite_eigenvalue(a: Array) -> float:
    """A smaller eigenvalue of a definite type could be zero, moved by one factorisation."""
    return 8 * epsilon(a)


def least_nonzero_eigenvalue(a: Array) -> float:
    """The same for a type that is singular by design, whose entries are rounded sums of products.

    Its null space carries that rounding too, and must never pass for a small variance.
    """
    return 32 * epsilon(a)


def most_negative_eigenvalue(a: Array, terms: int) -> float:
    """How far below zero rounding can push an eigenvalue, with `terms` non-zero entries in a row.

    Refusing a valid matrix is the harm here, so this is twice as far, and grows with the size.
    """
    return 2 * terms**0.5 * least_nonzero_eigenvalue(a)


def faint_share(a: Array) -> float:
    """A stored covariance holds no more than a few digits of a share of variance below this."""
    return max(epsilon(a) ** 0.8, most_negative_eigenvalue(a, len(a)))


def rounding_of_root(root: Array, terms: int = 1) -> float:
    """An entry of a root could be zero if it is a smaller part than this of its `terms` terms.

    A root is not squared, so this bounds a deviation, where the limits above bound a variance.
    """
    return 4 * max(terms, 1) ** 0.5 * epsilon(root)


def probes(n: int, dtype: Any) -> Array:
    """A few fixed columns whose entries have variance 1, for `is_clear_of_rounding`."""
    if n <= PROBES:
        return jnp.eye(n, dtype=dtype) * n**0.5
    # The entries are a hash of their places, since a constant would grow the program with n.
    x = lax.optimization_barrier(jnp.arange(1, n * PROBES + 1, dtype=jnp.uint32))
    for odd in np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32):
        x = (x ^ (x >> 15)) * odd
    return ((x >> 24).astype(jnp.float32) * (12**0.5 / 255) - 3**0.5).astype(dtype).reshape(n, -1)


def is_clear_of_rounding(solve: Callable[[Array, bool], Array], n: int, dtype: Any) -> Array:
    """Whether a matrix is definite by more than rounding. `solve(x, transposed)` gives L⁻¹ x.

    A singular matrix often has a Cholesky factor L, with a pivot that is made of rounding. The
    pivot alone does not show that, since its error grows with n. But no row of L⁻¹ has a squared
    norm above 1 / λ, for the least eigenvalue λ, and that pivot's row has about this much. The
    probes measure all the rows at once, to within a small factor. The largest is found exactly.
    """
    rough = jnp.mean(squared_magnitude(solve(probes(n, dtype), False)), axis=1)
    limit = 1 / least_definite_eigenvalue(rough)
    if n <= PROBES:  # they are then the identity's columns, and exact
        return jnp.all(rough < limit)
    largest = (jnp.arange(n, dtype=jnp.int32) == argmax(rough)).astype(dtype)[:, None]
    return jnp.all(rough < 8 * limit) & (jnp.sum(squared_magnitude(solve(largest, True))) < limit)


def least_share_with_digits(a: Array) -> float:
    """What is left of 1 by a subtraction keeps two digits only if it is at least this."""
    return 100 * epsilon(a)


def generic_column(n: int, dtype: Any) -> Array:
    """A fixed column to which no common structure makes an eigenvector orthogonal."""
    return cast(jnp.sin(jnp.arange(1, n + 1, dtype=jnp.finfo(dtype).dtype) ** 1.5)[:, None], dtype)


def largest_eigenvalue(
    apply: Callable[[Array], Array], start: Array, unroll: bool = False
) -> Array:
    """A lower bound on it, from two steps of power iteration.

    For the inverse of a nearly singular matrix it is close, since that eigenvalue dwarfs the rest.
    Under `shard_map`, `start` must vary between devices wherever the matrix does.
    """

    def step(_: Any, x: Array) -> Array:
        return apply(x / cast(jnp.linalg.norm(x), x.dtype))

    return jnp.linalg.norm(lax.fori_loop(0, 2, step, start, unroll=unroll))


def least_share_left(x: Array) -> float:
    """A subtraction that leaves less of a variance than this keeps under a third of its digits."""
    return epsilon(x) ** (2 / 3)
