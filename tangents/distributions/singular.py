"""Gaussians whose covariance may be singular: their dense forms, and refusals of what they lack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.errors import NotPositiveDefiniteError
from tangents.core.trees import held_fixed, is_inexact, is_traced
from tangents.distributions.validity import may_be_singular
from tangents.kernels.dense.semidefinite import Rooted, any_root
from tangents.matrices import AbstractMatrix

TOO_VAGUE_FOR_ENTRIES = (
    "Rounding would decide the rank of the result: this Semidefinite is so much vaguer in some "
    "directions than in others that its entries cannot hold both. Start from a Cholesky, which "
    "holds a root, or use float64 or a tighter prior. If the noise is meant to be zero, pass "
    "noise=None."
)


def rooted(cov: AbstractMatrix) -> Rooted:
    """One covariance as an array, with the most accurate root that its type offers."""
    fixed = held_fixed(cov)
    traits = cov.matrix_traits
    if traits.diagonal:
        root = jnp.diag(jnp.sqrt(fixed.diagonal()))
    elif traits.definite or (traits.may_be_singular and not traits.stores_dense):
        root = fixed.smooth_root().checked_dense()
    else:
        root = any_root(fixed.checked_dense())
    return Rooted.of(cov.checked_dense(), root, traits.definite)


def refuse_nan(result: Any, sources: Any, message: str, valid: tuple[Any, ...] = ()) -> None:
    """Raise if a concrete `result` holds NaN, though its sources are finite and `valid`."""

    def floats(tree: Any) -> list[np.ndarray]:
        return [np.asarray(x) for x in jax.tree.leaves(tree) if is_inexact(x)]

    if is_traced((result, sources)) or not any(np.isnan(x).any() for x in floats(result)):
        return
    are_valid = all(cov is None or jnp.all(cov.semidefiniteness()) for cov in valid)
    if are_valid and all(np.isfinite(x).all() for x in floats(sources)):
        raise NotPositiveDefiniteError(message)


def with_density(result: Any, what: str, *covariances: Any, points: Any = None) -> Any:
    """The result of an operation that needs a density, unless a singular covariance spoiled it."""
    if singular := [type(cov).__name__ for cov in covariances if may_be_singular(cov)]:
        refuse_nan(
            result,
            (covariances, points),
            f"This {singular[0]} covariance is singular, so its Gaussian has no {what}. Take the "
            "marginal of coordinates that are independent, or add noise with `affine`.",
        )
    return result
