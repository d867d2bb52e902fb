"""Rules for the eigenpairs and functions of one Hermitian array.

They stand below the matrix types, because a dense type's `positive_step` is such a function.
"""

from collections.abc import Callable
from functools import partial
from math import sqrt
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.core.custom_vjp import rule
from tangents.core.kinds import Outer, Thunk
from tangents.core.trees import pull_back
from tangents.kernels.arrays import adjoint, cast, diagonal, epsilon, matmul, nan_unless
from tangents.kernels.linalg.spectral import (
    divided_differences,
    fix_gauge,
    gauge_pullback,
    solve_self_adjoint,
)
from tangents.kernels.xla import lapack


def _as_array(chosen: range) -> Array:
    return chosen.start + chosen.step * jnp.arange(len(chosen))


@partial(rule, nondiff_argnums=(1, 2))
def eigh_rule(a: Array, chosen: range, tolerance: float) -> tuple[Array, Array]:
    """The chosen eigenpairs. Eigenvalues within a relative `tolerance` count as repeated."""
    values, vectors = lapack.eigh(a)
    picks = _as_array(chosen)
    return values[picks], fix_gauge(vectors[:, picks])


def _eigh_forward(a: Array, chosen: range, tolerance: float) -> tuple[Any, Any]:
    values, vectors = eigh_rule(a, chosen, tolerance)
    return (values, vectors), (a, values, vectors)


@jax.debug_nans(False)  # the NaN for a repeated eigenvalue is unused if its vector is
def _eigh_pullback(chosen: range, tolerance: float, residuals: Any, cts: Any) -> tuple[Any]:
    """dw = vᴴ dA v, and dv solves (w − A) dv = dA v away from v.

    That solve is differentiated implicitly, so the eigenvectors that were not chosen, which may
    belong to repeated eigenvalues, are never differentiated.
    """
    (a, values, vectors), (ct_values, ct_vectors) = residuals, cts
    spectrum, basis = lapack.eigh(a)
    size = jnp.max(jnp.abs(spectrum))
    unit = jnp.where(size > 0, size, 1)  # stands in for the zero gap between w and itself
    itself = jnp.arange(len(a))[:, None] == _as_array(chosen)[None]
    gaps = jnp.where(itself, unit, lax.stop_gradient(values)[None] - spectrum[:, None])
    # The NaN goes in before the solve, whose transpose JAX may run even for an unused vector.
    is_apart = jnp.abs(gaps) > tolerance * size
    ct_vectors = nan_unless(jnp.all(is_apart, axis=0, keepdims=True), ct_vectors)
    gaps = cast(jnp.where(is_apart, gaps, unit), a.dtype)

    def along(x: Array) -> Array:
        return vectors * jnp.sum(vectors.conj() * x, axis=0, keepdims=True)

    def shifted(x: Array) -> Array:
        return x * cast(values, a.dtype)[None] - matmul(a, x) + cast(unit, a.dtype) * along(x)

    target = gauge_pullback(vectors, ct_vectors).conj()
    moved = solve_self_adjoint(
        shifted, target - along(target), lambda b: matmul(basis, matmul(adjoint(basis), b) / gaps)
    )
    scaled = vectors * cast(ct_values, a.dtype)[None]
    return (Outer.from_factors((scaled + moved).conj(), vectors),)


eigh_rule.defvjp(_eigh_forward, _eigh_pullback)


Scalar = Callable[[Array], Array]


def from_eigenpairs(vectors: Array, values: Array) -> Array:
    return matmul(vectors * cast(values, vectors.dtype)[None], adjoint(vectors))


@rule
def function_rule(a: Array, f: Scalar) -> Array:
    values, vectors = lapack.eigh(a)
    return from_eigenpairs(vectors, jax.vmap(f)(values))


def _function_pullback(residuals: Any, ct: Array) -> tuple[Any, Any]:
    """In the eigenbasis, each entry of dA is scaled by a divided difference (Daleckii–Krein).

    A second derivative differentiates that basis, and loses u/gap of its accuracy. So it is
    NaN for relative gaps below √u.
    """
    a, f = residuals
    values, vectors = eigh_rule(a, range(len(a)), sqrt(epsilon(a)))
    rotated = matmul(vectors.T, matmul(ct, vectors.conj()))

    def in_a() -> Array:
        scaled = rotated * cast(divided_differences(f, values), ct.dtype)
        return matmul(vectors.conj(), matmul(scaled, vectors.T))

    return Thunk(in_a), Thunk(
        lambda: pull_back(lambda f: jax.vmap(f)(values), f, diagonal(rotated))
    )


function_rule.defvjp(lambda a, f: (function_rule(a, f), (a, f)), _function_pullback)
