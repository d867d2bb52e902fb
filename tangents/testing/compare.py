"""Normwise comparison, with tolerances that follow the precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from tangents.core.errors import TangentError
from tangents.core.trees import is_inexact


def floats(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def coarsest_epsilon(tree: PyTree) -> float:
    dtypes = [jax.typeof(leaf).dtype for leaf in floats(tree)]
    if not dtypes:
        raise AssertionError("There is nothing to check: no leaf is a floating-point number.")
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)


def flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(leaf) for leaf in floats(tree))])


def norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x))


def assert_close(
    what: str, actual: PyTree, expected: PyTree, rtol: float, floor: float = 0
) -> None:
    shapes = [[np.shape(leaf) for leaf in floats(tree)] for tree in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise AssertionError(f"{what}: got shapes {shapes[0]}, but expected {shapes[1]}.")
    got, wanted = flat(actual), flat(expected)
    if not norm(got - wanted) <= rtol * max(norm(wanted), floor):
        raise AssertionError(
            f"{what}: the error is {norm(got - wanted):.3g} on a norm of {norm(wanted):.3g}, over "
            f"the tolerance of {rtol:.3g}.\ngot      {got[:8]}\nexpected {wanted[:8]}"
        )


@contextmanager
def errors_as_failures() -> Iterator[None]:
    try:
        yield
    except TangentError as error:
        raise AssertionError(str(error)) from error
