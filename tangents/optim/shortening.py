"""Halving a step until it leaves a covariance valid."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from tangents.core.trees import is_inexact, split
from tangents.kernels.arrays import halved_while, without_derivatives
from tangents.matrices.abstract.iterative import iterative_parts
from tangents.matrices.covariance.factor import factorise
from tangents.matrices.covariance.validity import has_image


def is_valid(cov: Any) -> Array:
    # An estimated determinant is costly, and may be refused for a valid matrix.
    return jnp.all(has_image(cov) if iterative_parts(cov) else factorise(cov).status.ok)


def map_floats(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """`tree`, with `function` applied to its floating-point leaves and theirs in `others`."""
    return jax.tree.map(lambda x, *ys: function(x, *ys) if is_inexact(x) else x, tree, *others)


def as_applied(old: PyTree, new: PyTree) -> PyTree:
    """What `optax.apply_updates` will make of the update `new − old`, after both roundings."""
    # The barrier stops XLA from simplifying old + (new − old).
    return map_floats(lambda x, y: x + lax.optimization_barrier(y - x), old, new)


def longest_valid(start: Any, candidate: Callable[[Array], Any], margin: int = 1) -> Array:
    """The first of 1, ½, ¼, … at which `candidate(margin * fraction)` is a valid covariance.

    A step that is invalid however short it is has a NaN in it, or began from an invalid point.
    It is taken in full, so that the fault shows.
    """
    one = jnp.ones_like(split(start, is_inexact)[0][0].real, shape=())
    serves = without_derivatives(lambda f: is_valid(candidate(margin * f)), one)
    hopeless = ~serves(0 * one)
    return halved_while(lambda f: ~(serves(f) | hopeless), one)
