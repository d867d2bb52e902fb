"""The logarithm and the inverse root of a definite matrix A, by Lanczos's method, with derivatives.

Both are integrals of solves with A + t I, which all share one run of `krylov.py`:

    log x = log c + ∫ (1 / (c + t) − 1 / (x + t)) dt        1 / √x = ∫ dt / (π √t (x + t))

For a spectrum within [a, b], put v = log ((t + b) / (t + a)), which runs over [0, log (b / a)]. The
poles are then π away from that interval, so Gauss's rules in v need only a few nodes at any
condition number.

The mean of zᵀ log(A) z over random signs z is log det A. The derivative of that very estimate is
∫ xᵀ dA x dt, for x = (A + t I)⁻¹ z. So a line search sees a value and a slope that agree.
"""

from functools import partial
from math import pi
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from scipy.special import roots_legendre

from tangents.core.staging import compiled
from tangents.core.trees import Packed, held_fixed, push_forward
from tangents.kernels.arrays import epsilon, nan_unless
from tangents.kernels.conjugate_gradients import Product
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.abstract.base import AbstractMatrix
from tangents.matrices.estimated.kernels import krylov

# The forms need only a few numbers for each node, but each solution is as large as the probes.
NODES_FOR_VALUE = 64
NODES_FOR_SLOPE = {"float32": 8, "float64": 12}
NODES_FOR_ROOT = {"float32": 10, "float64": 28}


def product_with(A: AbstractMatrix, like: Array) -> Product:
    """`matmul_columns` for columns like these. What it needs of A alone is found once, here."""
    return jax.linearize(held_fixed(A).matmul_columns, lax.stop_gradient(like))[1]


def _shifts(spectrum: krylov.Spectrum, nodes: np.ndarray) -> tuple[Array, Array]:
    """t at these nodes of [−1, 1], and the size of its derivative there."""
    a, b, _ = spectrum
    half = jnp.log(b / a) / 2
    below, above = (half * x.astype(half.dtype) for x in (1 + nodes, 1 - nodes))
    shifts = -a * jnp.expm1(above) / jnp.expm1(-below)
    return shifts, half * (shifts + a) * ((shifts + b) / (b - a))


def _stacked_product(A: AbstractMatrix, x: Array) -> Array:
    return A.matmul_columns(x.reshape(len(x), -1)).reshape(x.shape)


@lasting_jvp
def _shifted_solutions(packed: Packed, shifts: Array, b: Array, known: Array) -> Array:
    """The `known` (A + t I)⁻¹ b for each shift, with derivatives in A and b."""
    return known


@_shifted_solutions.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    A, dA, x = primals[0].unpack(), tangents[0].unpack(), _shifted_solutions(*primals)
    moved = tangents[2][:, None] - push_forward(partial(_stacked_product, x=x), A, dA)
    shifts = jnp.repeat(primals[1], x.shape[2])[None]

    def solve(_: Any, b: Array) -> Array:
        apply = product_with(A, b)
        return krylov.solve(lambda y: apply(y) + shifts * y, b)

    change = lax.custom_linear_solve(
        lambda y: A.matmul_columns(y) + shifts * y, moved.reshape(len(x), -1), solve, symmetric=True
    )
    return x, change.reshape(x.shape)


def _spectrum_of(A: AbstractMatrix) -> krylov.Spectrum:
    like = jnp.ones((A.matrix_shape[0], 1), A.dtype)
    return krylov.spectrum(product_with(A, like), like)


@compiled
def inverse_root_times(A: AbstractMatrix, x: Array) -> Array:
    """A^(−1/2) x, or NaN unless the run converged to rounding."""
    spectrum, count = _spectrum_of(A), NODES_FOR_ROOT[x.dtype.name]
    angles = (np.arange(count) + 0.5) * (pi / count)
    shifts, slopes = _shifts(spectrum, np.cos(angles))
    weights = slopes * lax.rsqrt(shifts) * (np.sin(angles) / count).astype(x.dtype)
    found = krylov.solve_shifted(
        product_with(A, x), lax.stop_gradient(x), shifts, count, epsilon(x)
    )
    solutions = _shifted_solutions(Packed.of(A), shifts, x, found.solutions)
    total = jnp.sum(weights[None, :, None] * solutions, axis=1)
    return nan_unless(spectrum.is_definite & found.converged, total)


class Estimate(NamedTuple):
    """Both are NaN if a run did not converge."""

    value: Array
    standard_error: Array


class _Slope(NamedTuple):
    shifts: Array
    weights: Array
    probes: Array
    solutions: Array


def probes_of(n: int, count: int, seed: int, dtype: Any) -> Array:
    """The same signs in either precision."""
    return jax.random.rademacher(jax.random.key(seed), (n, count), jnp.int8).astype(dtype)


def _run(A: AbstractMatrix, count: int, seed: int, kept: int) -> tuple[Estimate, _Slope]:
    n, spectrum = A.matrix_shape[0], _spectrum_of(A)
    rules = [roots_legendre(size) for size in (kept, NODES_FOR_VALUE) if size]
    nodes, on_unit = map(np.concatenate, zip(*rules, strict=True))
    (shifts, slopes), probes = _shifts(spectrum, nodes), probes_of(n, count, seed, A.dtype)
    weights = slopes * on_unit.astype(A.dtype)
    # A form's error is the square of its residual.
    found = krylov.solve_shifted(
        product_with(A, probes), probes, shifts, kept, epsilon(probes) ** 0.4
    )
    centre = jnp.sqrt(spectrum.least * spectrum.most)
    terms = weights[:, None] * (n / (centre + shifts[:, None]) - found.forms)
    draws = nan_unless(spectrum.is_definite & found.converged, jnp.sum(terms[kept:], axis=0))
    estimate = Estimate(n * jnp.log(centre) + jnp.mean(draws), jnp.std(draws, ddof=1) / count**0.5)
    return estimate, _Slope(shifts[:kept], weights[:kept], probes, found.solutions)


@lasting_jvp
def _with_slope(packed: Packed, slope: _Slope, known: Array) -> Array:
    return known


@_with_slope.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    packed, (shifts, weights, probes, solutions), _ = primals
    x = _shifted_solutions(packed, shifts, probes, solutions)
    change = push_forward(partial(_stacked_product, x=x), packed.unpack(), tangents[0].unpack())
    return _with_slope(*primals), jnp.sum(weights[None, :, None] / x.shape[2] * x * change)


@partial(lasting_jvp, static=2)
def estimate_of_logdet(count: int, seed: int, packed: Packed) -> Estimate:
    return _run(packed.unpack(), count, seed, 0)[0]


@estimate_of_logdet.defjvp
def _(count: int, seed: int, primals: Any, tangents: Any) -> tuple[Estimate, Estimate]:
    A = held_fixed(primals[0].unpack())
    found, slope = _run(A, count, seed, NODES_FOR_SLOPE[A.dtype.name])
    return jax.jvp(
        lambda x: found._replace(value=_with_slope(x, slope, found.value)), primals, tangents
    )
