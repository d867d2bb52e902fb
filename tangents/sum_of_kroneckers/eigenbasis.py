"""Products and solves with M = K₁ ⊗ … ⊗ K_d + c I, on plain arrays.

If Kᵢ = Vᵢ diag(λᵢ) Vᵢᴴ, then M has eigenvectors V₁ ⊗ … ⊗ V_d and eigenvalues λ₁ ⊗ … ⊗ λ_d + c.
That gives every value cheaply. But kernels have repeated and zero eigenvalues, at which the basis
has no derivative. So the basis is never differentiated, and a solve is differentiated implicitly.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

import tangents as tg
from tangents.protocol import nan_unless

Factors = list[Array]


precise_dot = partial(jnp.matmul, precision="highest")


class Core(NamedTuple):
    factors: Factors
    shift: Array  # c, which is real


class Spectrum(NamedTuple):
    values: Factors
    vectors: Factors
    products: Array  # λ₁ ⊗ … ⊗ λ_d as a grid: all NaN, unless M is positive definite


def hermitian_factor(a: Array) -> Array:
    return a / 2 + a.mT.conj() / 2


def adjoints(factors: Factors) -> Factors:
    return [a.T.conj() for a in factors]


def identities(core: Core) -> Factors:
    return [jnp.eye(len(a), dtype=a.dtype) for a in core.factors]


def congruent_factors(maps: Factors, factors: Factors) -> Factors:
    return [precise_dot(precise_dot(w, a), w.T.conj()) for w, a in zip(maps, factors, strict=True)]


def outer_grid(vectors: Factors) -> Array:
    """The outer product of the vectors, with one axis for each."""
    return reduce(
        lambda grid, v: grid[..., None] * lax.broadcast_to_rank(v, grid.ndim + 1), vectors
    )


def apply_factors(factors: Factors, x: Array) -> Array:
    """The Kronecker product of the factors, times columns. With no factors, that is `x`."""
    grid = x.reshape(*(a.shape[1] for a in factors), -1)
    for axis, a in enumerate(factors):
        grid = jnp.moveaxis(jnp.tensordot(a, grid, (1, axis), precision="highest"), 0, axis)
    return grid.reshape(x.shape)


def multiply_by_core(core: Core, x: Array) -> Array:
    return apply_factors(core.factors, x) + core.shift.astype(x.dtype) * x


def spectrum_of(core: Core) -> Spectrum:
    factors, shift = lax.stop_gradient(core)
    values, vectors = map(list, zip(*map(tg.eigh, factors), strict=True))
    products = outer_grid(values)
    # With no noise, an eigenvalue that is made of rounding means that M is singular.
    rounding = jnp.where(shift > 0, 0, 4 * jnp.finfo(shift.dtype).eps * jnp.max(products))
    valid = jnp.all(jnp.isfinite(products + shift) & (products + shift > rounding))
    return Spectrum(values, vectors, nan_unless(valid, products))


def power_of_core(core: Core, spectrum: Spectrum, exponent: float, x: Array) -> Array:
    """The value of M ** exponent times `x`."""
    weights = (spectrum.products.reshape(-1, 1) + core.shift) ** exponent
    rotated = apply_factors(adjoints(spectrum.vectors), x)
    return apply_factors(spectrum.vectors, weights.astype(x.dtype) * rotated)


def solve_with_core(core: Core, spectrum: Spectrum, x: Array) -> Array:
    return lax.custom_linear_solve(
        partial(multiply_by_core, core),
        x * jnp.ones_like(spectrum.products, x.dtype, shape=()),  # varies as M does in `shard_map`
        solve=lambda _, b: power_of_core(core, spectrum, -1, b),
        transpose_solve=lambda _, b: power_of_core(core, spectrum, -1, b.conj()).conj(),
    )
