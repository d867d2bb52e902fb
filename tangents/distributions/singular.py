"""Gaussians whose covariance may be singular: their dense forms, and refusals of what they lack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tangents.core.errors import NotPositiveDefiniteError
from tangents.core.staging import compiled
from tangents.core.trees import held_fixed, is_inexact, is_traced
from tangents.distributions.validity import has_image, may_be_singular
from tangents.kernels.dense.semidefinite import Rooted, any_root
from tangents.matrices import AbstractMatrix
from tangents.matrices.equivalents import factorised
from tangents.matrices.lifted import with_roots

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
        root = with_roots(fixed).smooth_root().checked_dense()
    else:
        root = any_root(fixed.checked_dense())
    return Rooted.of(cov.checked_dense(), root, traits.definite)


def _floats(tree: Any) -> list[np.ndarray]:
    return [np.asarray(x) for x in jax.tree.leaves(tree) if is_inexact(x)]


def holds_nan(tree: Any) -> bool:
    return any(np.isnan(x).any() for x in _floats(tree))


_has_image = compiled(lambda cov: jnp.all(has_image(cov)))


def refuse_nan(result: Any, sources: Any, message: str, valid: tuple[Any, ...] = ()) -> None:
    """Raise if a concrete `result` holds NaN, though its sources hold numbers and are `valid`."""
    if is_traced((result, sources)) or not holds_nan(result):
        return
    # A valid covariance may hold an infinite precision, and NaN in storage that is not read.
    checked = set(map(id, jax.tree.leaves(valid)))
    others = [x for x in jax.tree.leaves(sources) if id(x) not in checked]
    are_valid = all(cov is None or _has_image(cov) for cov in valid)
    if are_valid and all(np.isfinite(x).all() for x in _floats(others)):
        raise NotPositiveDefiniteError(message)


_is_definite = compiled(lambda cov: jnp.isfinite(factorised(cov).logdet()))


def with_density(result: Any, what: str, *covariances: Any, points: Any = None) -> Any:
    """The result of an operation that needs a density, unless a singular covariance spoiled it."""
    if is_traced((result, covariances, points)) or not holds_nan(result):
        return result
    for cov in covariances:
        faults = np.argwhere(~np.asarray(_is_definite(cov))).tolist()
        if not (faults or may_be_singular(cov)):
            continue
        place = f" at batch index {tuple(faults[0])}" if faults and faults[0] else ""
        refuse_nan(
            result,
            (covariances, points),
            f"This {type(cov).__name__} covariance{place} is singular to working precision, so its "
            f"Gaussian has no {what}. Take the marginal of coordinates that are independent, or "
            "add noise with `affine`. If it is not meant to be singular, use float64.",
            valid=covariances,
        )
    return result
