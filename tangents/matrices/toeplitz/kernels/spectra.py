"""Products with a Toeplitz matrix T and with its inverse, by the fast Fourier transform.

Let a be the first column of T⁻¹ over the root of its first entry, which `schur.py` calls the
predictor, and let b = (0, aₙ₋₁, …, a₁). Gohberg and Semencul's formula is T⁻¹ = A Aᵀ − B Bᵀ, for
the lower triangular Toeplitz matrices whose first columns are a and b.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array
from scipy.fft import next_fast_len

from tangents.kernels.arrays import stack, times, varying_like
from tangents.matrices.abstract.factorised import on_real_columns


def _length(n: int) -> int:
    """Long enough that no product wraps around."""
    return next_fast_len(2 * n, real=True)


def _spectrum(x: Array) -> Array:
    return jnp.fft.rfft(x, _length(len(x)), axis=0)


def _signal(spectrum: Array, n: int) -> Array:
    return jnp.fft.irfft(spectrum, _length(n), axis=0)[:n]


def multiply(column: Array, x: Array) -> Array:
    """T x, for columns x."""
    if jnp.iscomplexobj(x):
        real, imaginary = (
            on_real_columns(partial(multiply, y), x) for y in (column.real, column.imag)
        )
        return real + 1j * imaginary
    eigenvalues = 2 * _spectrum(column).real - column[0]
    return _signal(times(eigenvalues[:, None], _spectrum(x)), len(x))


def _generators(predictor: Array) -> Array:
    return stack([predictor, jnp.pad(predictor[:0:-1], (1, 0))], axis=1)


def solve(column: Array, predictor: Array, b: Array) -> Array:
    """T⁻¹ b. The formula is a difference, so its result is refined once from the residual."""
    spectra, n = _spectrum(_generators(predictor))[:, :, None], len(b)

    def step(_: int, x: Array) -> Array:
        halves = _signal(spectra.conj() * _spectrum(b - multiply(column, x))[:, None], n)
        terms = spectra * _spectrum(halves)
        return x + _signal(terms[:, 0] - terms[:, 1], n)

    return lax.fori_loop(0, 2, step, varying_like(jnp.zeros_like(b), column))


def diagonal_sums(predictor: Array) -> Array:
    """The sum of each diagonal of T⁻¹, which for the k-th is Σⱼ (n − k − 2j) aⱼ aⱼ₊ₖ."""
    n = len(predictor)
    weighted = (n - 2 * jnp.arange(n, dtype=predictor.dtype)) * predictor
    spectra = _spectrum(stack([predictor, weighted], axis=1))
    crossed = (spectra[:, 0] * spectra[:, 1].conj()).real
    return _signal(lax.complex(crossed, jnp.zeros_like(crossed)), n)


def inverse_bands(predictor: Array, width: int) -> Array:
    """Each band is a running sum. It reads the same backwards, so only its first half is used."""
    n, both = len(predictor), _generators(predictor)
    offsets, columns = jnp.indices((width + 1, n))
    products = both[jnp.minimum(offsets + columns, n - 1)] * both[None]
    sums = jnp.cumsum(products[..., 0] - products[..., 1], axis=1)
    nearer = jnp.clip(n - 1 - offsets - columns, 0, columns)
    return jnp.where(offsets + columns < n, jnp.take_along_axis(sums, nearer, axis=1), 0)
