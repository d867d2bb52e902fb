"""Whether a matrix is a covariance, if it is known only by its products with vectors.

Both tests work in units in which the given variances are 1, and start from fixed pseudo-random
vectors. They can be fooled only by a matrix whose fault is orthogonal to those.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike

from tangents.kernels.arrays import cast, epsilon, squared_magnitude, while_loop
from tangents.kernels.conjugate_gradients import Iterate, Product

# Conjugate gradients ends within n steps in exact arithmetic. Rounding delays that.
MOST_STEPS_PER_ROW = 100
RESIDUAL = 1e-9


def _in_units(multiply: Product, variances: Array, dtype: DTypeLike) -> tuple[Product, Array]:
    scale = cast(lax.rsqrt(variances), dtype)[:, None]
    probes = jax.random.normal(jax.random.key(0), (len(scale), 2), dtype) * jnp.ones_like(scale)
    return lambda x: scale * multiply(scale * x), probes


def is_hermitian(multiply: Product, variances: Array, dtype: DTypeLike) -> Array:
    """Whether yᴴ A x equals (A y)ᴴ x, to the square root of the precision."""
    product, probes = _in_units(multiply, variances, dtype)
    (x, y), (ax, ay) = probes.T, product(probes).T
    difference = jnp.abs(jnp.sum(y.conj() * ax - ay.conj() * x))
    return difference <= epsilon(x) ** 0.5 * jnp.sqrt(jnp.sum(squared_magnitude(ax)))


def is_definite(multiply: Product, variances: Array, dtype: DTypeLike) -> Array:
    """Whether conjugate gradients converges without meeting a direction d with dᴴ A d ≤ 0.

    While it meets none, the residual is p(A) b for a polynomial with p(0) = 1 and positive roots.
    So the part of b along an eigenvalue ≤ 0 cannot shrink, and convergence rules one out.
    """
    product, probes = _in_units(multiply, variances, dtype)
    start = product(probes[:, :1]) * 0 + probes[:, :1]  # NaN if any entry of A is not finite

    most = min(MOST_STEPS_PER_ROW * len(start), 2**30)
    last, _ = while_loop(
        lambda state: state[0].is_positive & (state[0].squares > RESIDUAL**2) & (state[1] < most),
        lambda state: (state[0].advanced(lambda x: product(x[:, None])[:, 0]), state[1] + 1),
        (Iterate.start(start[:, 0]), 0),
    )
    return last.is_positive & (last.squares <= RESIDUAL**2)
