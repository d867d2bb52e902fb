"""A check on a traced array that a constructor can make, even on a tangent.

A pullback may build a matrix from its cotangent, and forward mode then transposes that pullback. A
comparison of values has no transpose. So the check is a primitive, whose transpose checks nothing.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import nan_unless
from tangents.kernels.xla.internals import ad
from tangents.kernels.xla.primitives import define, define_batching


def nan_unless_passes(check: Callable[[Array], Array], x: Array) -> Array:
    """`nan_unless(check(x), x)`, for a `check` that takes any leading axes as a batch."""
    return _primitive.bind(x, check=check)


def _jvp(primals: tuple[Array], tangents: tuple[Array], *, check: Any) -> tuple[Array, Array]:
    passes = check(lax.stop_gradient(primals[0]))
    return nan_unless(passes, *primals), nan_unless(passes, *tangents)


def _batch(arrays: tuple[Array], axes: tuple[int], *, check: Any) -> tuple[Array, int]:
    return nan_unless_passes(check, jnp.moveaxis(arrays[0], axes[0], 0)), 0


_primitive = define("tangents_nan_unless_passes", lambda _, x, check: nan_unless(check(x), x))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = lambda ct, _, check: [ct]
define_batching(_primitive, _batch)
