"""Division by a triangular block whose inverse is known, with the accuracy of a solve.

Multiplying by the inverse, x = b L⁻¹, is fast. But its error grows with the condition number of L,
enough to make the rest of a Gaussian-process kernel indefinite. One step of refinement,
x + (b − x L) L⁻¹, removes that error. It triples the cost, so it is skipped if L is well
conditioned in every member of the batch.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul
from tangents.kernels.xla import cpu
from tangents.kernels.xla.internals import ad
from tangents.kernels.xla.primitives import Target, define, define_batching

# The spread of L is the mean eigenvalue of L Lᵀ times that of its inverse. It is a cheap stand-in
# for the condition number: 1 for the identity, and about 1.5 at a condition number of 10.
REFINED_FROM_SPREAD = 2


def divide(b: Array, factor: Array, inverse: Array, *, transposed: bool = False) -> Array:
    """`b` L⁻¹, or `b` L⁻ᵀ."""
    return _primitive.bind(factor, inverse, b, transposed=transposed)


def _mean_eigenvalue(root: Array) -> Array:
    return jnp.sum(root * root, axis=(-2, -1)) / root.shape[-1]


def _lower(_: Target, factor: Array, inverse: Array, b: Array, *, transposed: bool) -> Array:
    def applied(x: Array, triangle: Array) -> Array:
        return cpu.fastest_product(x, triangle.mT if transposed else triangle)

    def refine(first: Array) -> Array:
        return first + applied(b - applied(first, factor), inverse)

    well_conditioned = jnp.all(
        _mean_eigenvalue(factor) * _mean_eigenvalue(inverse) < REFINED_FROM_SPREAD
    )
    return lax.cond(
        well_conditioned, lambda: applied(b, inverse), lambda: refine(applied(b, inverse))
    )


def _jvp(primals: tuple[Array, ...], tangents: Any, *, transposed: bool) -> tuple[Array, Array]:
    factor, inverse, b = primals
    d_factor, _, db = map(ad.instantiate_zeros, tangents)
    x = divide(b, factor, inverse, transposed=transposed)
    if transposed:
        d_factor, inverse = d_factor.mT, inverse.mT
    return x, matmul(db - matmul(x, d_factor), inverse)


def _batch(args: tuple[Array, ...], axes: tuple[Any, ...], *, transposed: bool) -> Any:
    factor, inverse, b = (
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    )
    b = b * jnp.ones_like(factor[..., :1, :1])  # takes on the batch axes of `factor`
    return divide(b, factor, inverse, transposed=transposed), 0


_primitive = define("tangents_divide", _lower)
ad.primitive_jvps[_primitive] = _jvp
define_batching(_primitive, _batch)
