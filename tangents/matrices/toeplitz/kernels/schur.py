"""The recursions of Schur and Durbin, which factorise a Toeplitz matrix T in O(n) memory.

Schur's holds one column of the Cholesky factor L, and a second vector, the `rest`. To get the next
column, it moves the first down by one place, and turns the pair by the hyperbolic rotation that
clears one more entry of the `rest`. That rotation's parameter is a partial autocorrelation, here
called the reflection. T is definite if each is between −1 and 1.

The same rotations take Durbin's pair from one order to the next. Those are a row of L⁻¹, and that
row reversed. The last reversed row is the `predictor`, from which `spectra.py` gives all of T⁻¹.
"""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import matmul, varying_like
from tangents.kernels.xla.kernel import Kernel

Pair = tuple[Array, Array]


def _moved_down(x: Array) -> Array:
    return jnp.pad(x[:-1], (1, 0))


def _rotated(first: Array, second: Array, reflection: Array) -> Pair:
    """The second vector is found from the new first one, which is the stable way."""
    shrink = jnp.sqrt((1 - reflection) * (1 + reflection))
    first = (first - reflection * second) / shrink
    return first, shrink * second - reflection * first


def _entry(x: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(x, k, 0, False, allow_negative_indices=False)


def _first_column(column: Array) -> Pair:
    factor = column * lax.rsqrt(column[0])
    return factor, jnp.where(jnp.arange(len(column)) > 0, factor, 0)


def _next_column(pair: Pair, k: Array) -> tuple[Pair, Array]:
    """The pair after that of column k, and the reflection. Past the end, both are zero."""
    factor, rest = _moved_down(pair[0]), pair[1]
    is_inside = k + 1 < len(factor)
    reflection = jnp.where(is_inside, _entry(rest, k + 1), 0)
    reflection /= jnp.where(is_inside, _entry(factor, k + 1), 1)
    factor, rest = _rotated(factor, rest, reflection)
    return (factor, jnp.where(jnp.arange(len(rest), dtype=k.dtype) > k + 1, rest, 0)), reflection


def _first_row(column: Array) -> Pair:
    row = jnp.where(jnp.arange(len(column)) == 0, lax.rsqrt(column[0]), 0)
    return row, row


def _scan(step: Callable[..., Any], state: Any, count: int, inputs: Any = None) -> Any:
    """`step(state, k, inputs[k])` for each k below `count`, and a few more with inputs of zero.

    A plain scan would store n states for its reverse pass, which is a whole matrix. Three nested
    ones store 3 ∛n of them, and compute the others again.
    """
    side = max(ceil(count ** (1 / 3)), 1)

    def nested(x: Array) -> Array:
        padded = jnp.pad(x, [(0, side**3 - count)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(side, side, side, *x.shape[1:])

    def innermost(state: Any, both: Any) -> Any:
        return step(state, *both)

    places = jnp.arange(side**3, dtype=jnp.int32).reshape(side, side, side)
    loop = jax.checkpoint(partial(lax.scan, jax.checkpoint(partial(lax.scan, innermost))))
    state, found = lax.scan(loop, state, (places, jax.tree.map(nested, inputs)))
    return state, jax.tree.map(lambda x: x.reshape(side**3, *x.shape[3:])[:count], found)


def _portable_predictor(column: Array) -> Pair:
    def step(state: tuple[Pair, Pair], k: Array) -> tuple[Any, Array]:
        (pair, reflection), (row, reversed_row) = _next_column(state[0], k), state[1]
        return (pair, _rotated(_moved_down(row), reversed_row, reflection)), _entry(pair[0], k + 1)

    start = _first_column(column), _first_row(column)
    last, pivots = lax.scan(step, start, jnp.arange(len(column) - 1, dtype=jnp.int32))
    return last[1][1], jnp.append(start[0][0][:1], pivots)


# The predictor, and the diagonal of L. Both hold NaN unless T is definite.
predictor_and_pivots = Kernel(
    "toeplitz_predictor", "n->n,n", _portable_predictor, finds_every_result=True
)


@partial(jax.jit, static_argnames="transposed")  # so that it is traced once for each shape
def times_factor(column: Array, x: Array, transposed: bool) -> Array:
    """L x or Lᵀ x."""

    def forwards(state: tuple[Pair, Array], k: Array, row: Array) -> tuple[Any, None]:
        pair, total = state
        return (_next_column(pair, k)[0], total + pair[0][:, None] * row[None]), None

    def backwards(pair: Pair, k: Array, _: None) -> tuple[Pair, Array]:
        return _next_column(pair, k)[0], matmul(pair[0][None], x)[0]

    pair, n = _first_column(column), len(column)
    if transposed:
        return _scan(backwards, pair, n)[1]
    return _scan(forwards, (pair, varying_like(jnp.zeros_like(x), column)), n, x)[0][1]


def reflections_of(column: Array) -> Array:
    """The n − 1 partial autocorrelations."""
    return _scan(lambda pair, k, _: _next_column(pair, k), _first_column(column), len(column) - 1)[
        1
    ]


def correlations_of(reflections: Array) -> Array:
    """The column that starts with 1 and has these partial autocorrelations."""
    places = jnp.arange(len(reflections) + 1, dtype=jnp.int32)

    def step(state: tuple[Array, Pair], k: Array, reflection: Array) -> tuple[Any, None]:
        column, (row, reversed_row) = state
        row, leading = _moved_down(row), reversed_row[0]
        entry = (reflection / leading - jnp.sum(row * column)) / leading
        column = jnp.where(places == k + 1, entry, column)
        return (column, _rotated(row, reversed_row, reflection)), None

    start = varying_like((places == 0).astype(reflections.dtype), reflections)
    return _scan(step, (start, _first_row(start)), len(reflections), reflections)[0][0]
