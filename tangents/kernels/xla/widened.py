"""A function that runs in float64, derivatives included, within a program in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import times
from tangents.kernels.xla.lasting import lasting_jvp


def in_float64(function: Callable[[Array, Any], Array], parameters: Array, data: Any) -> Array:
    """`function(parameters, data)` in float32, with derivatives in a short vector of `parameters`.

    JAX would run a reverse pass after `enable_x64` has ended, and round it. So the Jacobian is
    found forwards, by this same function, and only its product with the tangent is in float32.
    """

    @lasting_jvp
    def run(parameters: Array, data: Any) -> Array:
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return function(parameters.astype(jnp.float64), data).astype(jnp.float32)

    @run.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        jacobian = in_float64(jax.jacfwd(function), *primals)
        return run(*primals), jnp.sum(times(jacobian, tangents[0]), axis=-1)

    return run(parameters, data)
