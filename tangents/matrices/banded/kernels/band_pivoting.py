"""Solves and determinants of a symmetric band that need not be definite, and has balanced units.

The compiled method is Gaussian elimination with pivoting. The portable one is cyclic reduction.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import promote
from tangents.kernels.units import sum_of_logs
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.banded.kernels import banded, cyclic_reduction


def _reduced(bands: Array) -> cyclic_reduction.Reduction:
    return cyclic_reduction.of_band(banded.masked(bands), banded.masked(bands))


def _logdet_and_gradient(bands: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(lambda x: sum_of_logs(_reduced(x).pivots))(bands)
    return value.astype(bands.dtype), gradient


_solve = Kernel(
    "band_pivoted_solve", "pn,nk->nk", lambda bands, b: [_reduced(bands).solve(b)], columns="k"
)
_logdet = Kernel("band_pivoted_logdet", "pn->,pn", _logdet_and_gradient)


def solve(bands: Array, b: Array) -> Array:
    return _solve(*promote(bands, b))[0]


@lasting_jvp
def logdet(bands: Array) -> Array:
    return _logdet(bands)[0].real


@logdet.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, gradient = _logdet(*primals)
    return value.real, jnp.sum(gradient * banded.masked(*tangents)).real
