"""A user's function of H x, and the check that each of its terms depends on its own entry."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import held_fixed, is_inexact, is_traced
from tangents.inference.conditioning.masks import scaled_rows
from tangents.kernels.arrays import epsilon, varying_like
from tangents.kernels.xla.closures import as_pytree
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.covariance.arguments import as_linear_map
from tangents.matrices.covariance.status import Fault
from tangents.matrices.diagonal.matrix import ScaledIdentity
from tangents.matrices.reading.inputs import in_common_dtype
from tangents.matrices.reading.labels import require_one_order
from tangents.matrices.reading.operands import as_matrix, as_real_vectors

Likelihood = Callable[[Array], Array]


def read_terms(
    mean: Array, cov: Any, H: Any, function: Likelihood, name: str, width: int = 1
) -> tuple[Array, Any, Any, Likelihood]:
    """The Gaussian and H in one dtype, and the function as one of `(m, width)` in that dtype."""
    n = mean.shape[-1]
    H = ScaledIdentity(jnp.ones((), mean.dtype), n) if H is None else as_linear_map(H, "H", n)
    mean, cov, H = in_common_dtype(mean, as_matrix(cov), as_matrix(H))
    rows = H.matrix_shape[0]
    if not isinstance(width, int | np.integer) or width < 1 or rows % width:
        raise TangentError(
            f"width must be a whole number that divides the {rows} rows of H x, but is {width!r}."
        )
    shape = (rows,) if width == 1 else (rows // width, int(width))
    result = jax.eval_shape(lambda eta: function(eta), jax.ShapeDtypeStruct(shape, mean.dtype))
    if getattr(result, "shape", None) != shape[:1]:
        raise TangentError(
            f"{name} must give one term for each {'entry' if width == 1 else 'group'} of H x, of "
            f"shape {shape[:1]}, but gave {getattr(result, 'shape', result)}. Do not sum the terms."
        )
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TangentError(f"{name} must be real. Take its real and imaginary parts in turn.")
    mean, cov, H, _ = in_common_dtype(mean, cov, H, jnp.zeros((), result.dtype))
    return mean, cov, H, lambda eta: function(eta.reshape(shape)).astype(eta.dtype)


def _filled(x: Array) -> Array:
    """Data with one of their own values in each gap. The least suits a count of any trials."""
    if not is_inexact(x) or not x.size or (not is_traced(x) and not np.isnan(x).any()):
        return x
    return jnp.where(jnp.isnan(x), lax.stop_gradient(jnp.nanmin(x)), x)


def without_hidden(
    H: AbstractMatrix, terms: Likelihood, observed: Array, like: Array
) -> tuple[AbstractMatrix, Likelihood]:
    """H with zeros in its hidden rows, and terms that are zero there.

    Masking a NaN term would still leave 0 × NaN in the gradient of a parameter that all the terms
    share. So the gaps in the function's data are filled too, unless a term that counts sees them.
    """
    rows = jnp.repeat(observed, H.matrix_shape[0] // len(observed))
    H = scaled_rows(H, rows.astype(like.dtype))
    eta = H.matmul_columns(like[:, None])[:, 0] + probe(rows.astype(like.dtype)) / 4
    given = as_pytree(terms, eta, with_known=True)
    filled = jax.tree.map(_filled, given)
    before, after = held_fixed((given(eta), filled(eta)))
    is_same = jnp.all(
        ~observed
        | (before == after)
        | (jnp.abs(before - after) <= 8 * epsilon(eta) * jnp.abs(before))
    )
    safe = jax.tree.map(lambda x, y: x if x is y else jnp.where(is_same, y, x), given, filled)

    def seen_terms(eta: Array) -> Array:
        return jnp.where(observed, safe(jnp.where(rows, eta.ravel(), 1)), 0)

    return H, seen_terms


def as_varied_as(terms: Likelihood, mean: Array, H: AbstractMatrix) -> Array:
    """The mean, marked under `shard_map` as differing wherever the terms do.

    JAX would otherwise add up every device's slopes, as it does for a shared parameter.
    """
    return varying_like(mean, terms(H.matmul_columns(mean[:, None])[:, 0]))


def read_start(start: Any, H: Any, n: int) -> Array | None:
    require_one_order({"H's columns": (H, -1), "start": (start, -1)})
    return None if start is None else as_real_vectors(start, "start", n, "the Gaussian")


def coupling_fault(name: str, advice: str = "") -> Fault:
    return Fault(
        f"{name} must act entry by entry, but one of its terms depends on several entries of H x. "
        f"Put any mixing of the coordinates into H.{advice}",
        TangentError,
    )


def probe(like: Array) -> Array:
    """Positive numbers with no pattern that a user's function could cancel."""
    waves = jnp.cos(jnp.arange(like.size, dtype=like.dtype)).reshape(like.shape)
    return 2 + waves * jnp.ones_like(like)


def mixes_rows(linear: Likelihood, x: Array, sizes: Array, is_symmetric: bool) -> Array:
    """Whether a linear map carries some row of x into another, by more than rounding of `sizes`.

    Any two rows differ in some bit of their indices. So two probes for each bit find every ordered
    pair, and one is enough for a symmetric map.
    """
    places = jnp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1))

    def leaks(count: Array) -> Array:
        is_moved = (places >> (count // 2)) % 2 == count % 2
        leak = linear(jnp.where(is_moved, x, 0))
        return jnp.any(~is_moved & (jnp.abs(leak) > epsilon(x) ** 0.5 * sizes))

    counts = jnp.arange(int(is_symmetric), 2 * (len(x) - 1).bit_length(), 1 + is_symmetric)
    return jnp.any(lax.map(leaks, counts))
