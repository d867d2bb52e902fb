"""Sums of products at places that are known while tracing, as in a product with a sparse matrix."""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.kernels.arrays import promote
from tangents.kernels.indexing import add_at, sum_into, take
from tangents.kernels.xla.kernel import Kernel


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it can be a static argument
class Terms:
    """Term e is value `places[e]` times row `columns[e]`, and is added to row `rows[e]`."""

    rows: np.ndarray
    columns: np.ndarray
    places: np.ndarray

    @cached_property
    def tables(self) -> list[np.ndarray]:
        return [np.stack([self.rows, self.columns, self.places]).astype(np.int32)]


def _sides(plan: Terms, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    return (plan.columns, plan.rows) if transposed else (plan.rows, plan.columns)


def _portable_product(
    values: Array, x: Array, *, plan: Terms, transposed: bool, m: int, **_: int
) -> list[Array]:
    rows, columns = _sides(plan, transposed)
    terms = take(values, plan.places)[:, None] * take(x, columns, axis=0)
    return [add_at(jnp.zeros_like(terms, shape=(m, x.shape[1])), rows, terms)]


def _portable_gradient(
    y: Array, x: Array, *, plan: Terms, transposed: bool, v: int, **_: int
) -> list[Array]:
    """That of Σ y · (A x), in the values of A."""
    rows, columns = _sides(plan, transposed)
    return [sum_into(v, plan.places, jnp.sum(take(y, rows, 0) * take(x, columns, 0), axis=1))]


def _transposed_product(
    values: Array, y: Array, *, transposed: bool, m: int, n: int, **rest: object
) -> Array:
    return _product(values, y, transposed=not transposed, m=n, n=m, **rest)[0]


_product: Kernel = Kernel(
    "sparse_product",
    "v,nk->mk",
    _portable_product,
    columns="k",
    transposes={0: lambda *xs, **options: _gradient(*xs, **options)[0], 1: _transposed_product},
)
_gradient: Kernel = Kernel(
    "sparse_product_gradient",
    "mk,nk->v",
    _portable_gradient,
    transposes={
        0: lambda *xs, **options: _product(*xs, **options)[0],
        1: lambda y, ct, **options: _transposed_product(ct, y, **options),
    },
)


def multiply(terms: Terms, count: int, values: Array, x: Array, transposed: bool = False) -> Array:
    """The `count` rows of A x or Aᵀ x, for the A that these terms make of the values."""
    sizes = {"v": len(values), "m": count, "n": len(x)}
    return _product(*promote(values, x), plan=terms, transposed=transposed, **sizes)[0]
