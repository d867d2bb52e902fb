"""Inner products. The rule knows no dtype: projection gives each argument its own."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.batching import batch_shape, vectorize
from tangents.core.custom_vjp import rule
from tangents.core.errors import TangentError
from tangents.core.staging import compiled
from tangents.core.trees import is_inexact, is_traced
from tangents.kernels.arrays import times
from tangents.matrices.reading.inputs import ArrayInput, as_array
from tangents.matrices.reading.labels import require_one_order


@rule
def dot_rule(x: Array, y: Array) -> Array:
    return jnp.sum(times(x, y))


dot_rule.defvjp(
    lambda x, y: (dot_rule(x, y), (x, y)),
    lambda saved, ct: (times(ct, saved[1]), times(ct, saved[0])),
)

_dot = compiled(vectorize(dot_rule, 1, 1))


def _widened(x: Array, y: Array) -> tuple[Array, Array]:
    """Integers in a dtype that holds their inner product: JAX's widest, or else floats.

    Traced values could overflow any integer, so they are always taken as floats.
    """
    batch_shape([x, y], 1)
    fits = not is_traced((x, y)) and np.all(
        np.sum(np.abs(np.asarray(x, float) * np.asarray(y, float)), -1)
        < np.iinfo(jnp.result_type(int)).max / 2
    )
    return x.astype(int if fits else float), y.astype(int if fits else float)


def dot(x: ArrayInput, y: ArrayInput) -> Array:
    """Σ xᵢ yᵢ over the last axis, for any mix of dtypes. Leading axes are a batch.

    Examples:
        >>> import tangents as tg
        >>> complex(tg.dot([1j, 2], [1j, 1]))
        (1+0j)
    """
    require_one_order({"x": (x, -1), "y": (y, -1)})
    x, y = as_array(x, "x"), as_array(y, "y")
    if 0 in (x.ndim, y.ndim) or x.shape[-1] != y.shape[-1]:
        raise TangentError(
            f"An inner product needs two shapes (..., n), but got {x.shape} and {y.shape}. For a "
            "matrix product, use `@`."
        )
    if not (is_inexact(x) or is_inexact(y)):
        x, y = _widened(x, y)
    return _dot(x, y)


def vdot(x: ArrayInput, y: ArrayInput) -> Array:
    """Σ x̄ᵢ yᵢ: `dot`, with the first argument conjugated.

    Examples:
        >>> import tangents as tg
        >>> complex(tg.vdot([1j, 2], [1j, 1]))
        (3+0j)
    """
    require_one_order({"x": (x, -1), "y": (y, -1)})
    return dot(as_array(x, "x").conj(), y)
