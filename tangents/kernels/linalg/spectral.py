"""The pieces of spectral derivatives: gauges, gaps, divided differences, Lyapunov solves."""

from collections.abc import Callable
from math import sqrt

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, argmax, cast, epsilon, matmul, squared_magnitude


def rounding_tolerance(n: int, like: Array) -> float:
    """How far, relative to the matrix's norm, rounding moves well-conditioned eigenvalues."""
    return (8 + 2 * sqrt(n)) * epsilon(like)


def complex_matmul(a: Array, b: Array) -> Array:
    """`a @ b`. On the CPU, three real products take half the time of one complex one."""

    def by_parts(a: Array, b: Array) -> Array:
        real, imaginary = matmul(a.real, b.real), matmul(a.imag, b.imag)
        mixed = matmul(a.real + a.imag, b.real + b.imag)
        return lax.complex(real - imaginary, mixed - real - imaginary)

    return (
        matmul(a, b) if len(a) < 128 else lax.platform_dependent(a, b, cpu=by_parts, default=matmul)
    )


def fix_gauge(vectors: Array) -> Array:
    """Each column with norm 1, and with its largest component (the first, in a tie) positive."""
    size = squared_magnitude(vectors)
    tied = size >= jnp.max(size, axis=0, keepdims=True) * (1 - 64 * epsilon(size))
    pivots = jnp.take_along_axis(vectors, argmax(tied, axis=0)[None], axis=0)
    norms = jnp.sqrt(jnp.sum(size, axis=0, keepdims=True))
    return vectors * pivots.conj() / cast(jnp.abs(pivots) * norms, vectors.dtype)


def gauge_pullback(vectors: Array, ct: Array) -> Array:
    """The pullback of `fix_gauge`, at `vectors` that it has already fixed.

    Stretching a column, or turning its phase, does not change the result. So the parts of `ct`
    that would reward either are removed.
    """
    along = jnp.sum(ct * vectors, axis=0, keepdims=True)
    ct = ct - cast(along.real, ct.dtype) * vectors.conj()
    if not jnp.iscomplexobj(vectors):
        return ct
    is_pivot = (
        jnp.arange(len(vectors), dtype=jnp.int32)[:, None] == argmax(vectors.real, axis=0)[None]
    )
    pivots = jnp.sum(jnp.where(is_pivot, vectors.real, 0), axis=0, keepdims=True)
    return ct - jnp.where(is_pivot, 1j * cast(along.imag / pivots, ct.dtype), 0)


def solve_self_adjoint(
    operator: Callable[[Array], Array], b: Array, solve: Callable[[Array], Array]
) -> Array:
    """`solve(b)`, differentiated implicitly through the Hermitian `operator` that it inverts."""
    return lax.custom_linear_solve(
        operator,
        b,
        solve=lambda _, b: solve(b),
        transpose_solve=lambda _, b: solve(b.conj()).conj(),
    )


def solve_lyapunov(
    a: Array, b: Array, values: Array, vectors: Array, least: Array | float = 0
) -> Array:
    """The x with a x + x a = b, given the eigenpairs of the positive definite `a`.

    The eigenpairs are never differentiated, so repeated eigenvalues do no harm at any order.
    If `a` is singular, x is zero between eigenvectors whose eigenvalues add up to `least` or less.
    """
    values, vectors = lax.stop_gradient((values, vectors))
    sums = values[:, None] + values[None]
    sums = cast(jnp.where(sums <= least, jnp.finfo(sums.dtype).max, sums), b.dtype)

    def solve(b: Array) -> Array:
        rotated = matmul(adjoint(vectors), matmul(b, vectors))
        return matmul(vectors, matmul(rotated / sums, adjoint(vectors)))

    return solve_self_adjoint(lambda x: matmul(a, x) + matmul(x, a), b, solve)


def divided_differences(f: Callable[[Array], Array], w: Array) -> Array:
    """The matrix of (f(a) − f(b)) / (a − b) over pairs from `w`, for a real scalar function.

    The quotient cancels for close pairs. But it is also the mean of f′ over the gap, which Gauss's
    three-point rule gives well for just those pairs. A fixed threshold for "close" would depend on
    the scale of f. So Gauss's rule is used where it agrees with the quotient to within the
    quotient's own rounding error, or where the gap is tiny and Simpson's rule confirms it.
    """
    u = epsilon(w)
    slope = jax.vmap(jax.vmap(jax.grad(f)))
    values, slopes = jax.vmap(f)(w), slope(w[None])[0]
    gap = w[:, None] - w[None]
    middle = w[:, None] / 2 + w[None] / 2
    centre, reach = slope(middle), gap * sqrt(0.15)
    gauss = (8 * centre + 5 * slope(middle - reach) + 5 * slope(middle + reach)) / 18
    simpson = (4 * centre + slopes[:, None] + slopes[None]) / 6

    safe_gap = jnp.where(gap == 0, 1, gap)
    quotient = (values[:, None] - values[None]) / safe_gap
    noise = 4 * u * (jnp.abs(values) + jnp.abs(w * slopes))
    agrees = jnp.abs((gauss - quotient) * gap) <= noise[:, None] + noise[None]
    tiny = jnp.abs(gap) <= sqrt(u) * jnp.max(jnp.abs(w))
    converged = jnp.abs(gauss - simpson) < sqrt(u) * jnp.abs(gauss)
    return jnp.where((gap == 0) | agrees | (tiny & converged), gauss, quotient)
