"""The gradients of a low-rank KL, in the letters of `low_rank_divergence.py` and `woodbury.py`.

Given a few small sums over all the rows, each row's gradients stand alone. So the compiled method
takes a few rows at a time, and holds no tall array but its results.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tangents.kernels.arrays import add_to_rows, matmul
from tangents.kernels.xla.kernel import Kernel
from tangents.matrices.low_rank.kernels.woodbury import Split


class Summary(NamedTuple):
    """Four tall arrays are needed: P⁻¹ U, Q⁻¹ V, Q⁻¹ δ and Q⁻¹ diag(e) Q⁻¹ V."""

    # Their coefficients in the basis B. Then Vᵀ Q⁻¹ V, δᵀ Q⁻¹ V, and the M for which B M Bᵀ is the
    # thin part of Q⁻¹ diag(e) Q⁻¹.
    squares: Array
    aside_rows: Array  # their rows that are set aside
    aside_entries: Array  # the diagonals of P⁻¹, Q⁻¹ and Q⁻¹ diag(e) Q⁻¹ in those rows


class _Rows(NamedTuple):
    kept: Array
    weights: Array
    basis: Array
    aside: Array

    def completed(self, in_kept: Array, in_aside: Array) -> Array:
        kept = self.kept if in_kept.ndim == 1 else self.kept[:, None]
        return add_to_rows(jnp.where(kept, in_kept, 0), self.aside, in_aside)


def _row_products(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1)


def _portable(u: Array, v: Array, e: Array, *arrays: Array) -> tuple[Array, ...]:
    p, q, (squares, rows, entries) = _Rows(*arrays[:4]), _Rows(*arrays[4:8]), arrays[8:]
    explained, crossed, middle = squares[4:]
    p_gain = p.completed(matmul(p.basis, squares[0]), rows[0])
    q_gain = q.completed(matmul(q.basis, squares[1]), rows[1])
    solved = q.completed(q.weights[:, None] * (u - v) - matmul(q.basis, squares[2]), rows[2])
    in_v = q.completed(e[:, None] * q_gain - matmul(q.basis, squares[3]), rows[3])
    solved_u = solved + q_gain
    in_v += matmul(solved, explained) + matmul(solved_u, crossed)
    # The diagonal of each weighted inverse, less the 1 of a kept row, which would hide its digits.
    p_correction = p.completed(-p.weights * _row_products(u, p_gain), entries[0])
    q_correction = q.completed(-q.weights * _row_products(v, q_gain), entries[1])
    thin = _row_products(matmul(q.basis, middle), q.basis)
    in_q = q.completed(e * (1 + 2 * q_correction) + thin, entries[2])
    in_q += _row_products(solved, q_gain + solved_u)
    # The gradient in p begins with 1 / q − 1 / p, which cancels when p is near q. In a row that
    # both factorisations keep, it is computed as (p − q) / (p q) instead.
    p_squares, q_squares = p.weights**2, q.weights**2
    leading = jnp.where(q.kept, q_squares, 0) - jnp.where(p.kept, p_squares, 0)
    leading = jnp.where(p.kept & q.kept, e * p_squares, leading)
    return (
        q.weights[:, None] * solved_u - p.weights[:, None] * p_gain,
        (leading + q_correction * q_squares - p_correction * p_squares) / 2,
        -q.weights[:, None] * in_v,
        -in_q * q_squares / 2,
        jnp.sum(jnp.where(q.kept, _row_products(solved, solved), 0)),
        jnp.sum(e * q_correction),
    )


_kernel = Kernel("low_rank_rows", "nk,nk,n,n,n,nk,a,n,n,nk,a,7kk,4ak,3a->nk,n,nk,n,,", _portable)


def by_rows(u: Array, v: Array, e: Array, p: Split, q: Split, summary: Summary) -> list[Array]:
    """The gradients in U, p, V and q, the kept rows' tr(δᵀ Q⁻¹ δ), and Σ e (Q⁻¹ᵢᵢ − kept)."""
    of_p, of_q = (_Rows(x.kept, x.weights, x.basis, x.aside) for x in (p, q))
    return _kernel(u, v, e, *of_p, *of_q, *summary)
