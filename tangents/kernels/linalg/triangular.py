"""Cholesky factorisation and triangular solves that neither hang nor gather.

JAX's own have two faults on the CPU. A batch can deadlock (see `lapack.py`), and a
solve gathers right-hand sides that are sharded over devices. The remedy depends on the
platform and on the whole batch, so these are primitives. Each has the derivative of the operation
it stands for.
"""

from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import adjoint, align, cast, diagonal, matmul, nan_unless
from tangents.kernels.linalg import triangular_methods
from tangents.kernels.singularity import is_clear_of_rounding, most_negative_eigenvalue
from tangents.kernels.units import in_units, unit_of_variance
from tangents.kernels.xla import native
from tangents.kernels.xla.internals import ad
from tangents.kernels.xla.kernel import Kernel
from tangents.kernels.xla.primitives import Target, define, define_batching


def cholesky(a: Array) -> Array:
    """The lower factor of a Hermitian `a`: all NaN, unless `a` is finite and positive definite."""
    return _cholesky_p.bind(a)


def has_clear_pivots(factor: Array) -> Array:
    """Whether the matrix that was factorised to give this is definite by more than rounding."""
    return _clear_pivots(lax.stop_gradient(factor))[0]


def _portable_clear_pivots(factor: Array) -> list[Array]:
    deviations = cast(jnp.max(jnp.abs(factor), axis=1, keepdims=True, initial=0), factor.dtype)
    balanced = factor / deviations
    norms = cast(jnp.linalg.norm(balanced, axis=1, keepdims=True), factor.dtype)
    balanced /= norms

    def solve(x: Array, transposed: bool) -> Array:
        return solve_triangular(
            adjoint(balanced) if transposed else balanced, x, lower=not transposed
        )

    return [is_clear_of_rounding(solve, len(factor), factor.dtype)]


_clear_pivots = Kernel("dense_clear_pivots", "nn->?", _portable_clear_pivots)


def is_semidefinite(a: Array) -> Array:
    """Whether one Hermitian matrix is finite, and has no negative eigenvalue beyond rounding."""
    # A variance may have underflowed to zero, while its covariances have not.
    a += len(a) * float(jnp.finfo(a.dtype).tiny) * jnp.eye(len(a), dtype=a.dtype)
    balanced = in_units(a, unit_of_variance(diagonal(a)))
    lifted = balanced + most_negative_eigenvalue(a, len(a)) * jnp.eye(len(a), dtype=a.dtype)
    return jnp.all(jnp.isfinite(diagonal(cholesky(lifted))))


def solve_triangular(a: Array, b: Array, *, lower: bool = True) -> Array:
    """`a⁻¹ b`, for `a` with zeros in its other triangle and `b` of shape `(..., n, k)`."""
    a, b = align(a, b)
    if a.shape[-1] == 0:
        return b
    b = b * jnp.ones_like(a[..., :1, :1])  # takes on the batch axes of `a`, and their sharding
    a = jnp.broadcast_to(a, b.shape[:-2] + a.shape[-2:])
    return _solve_p.bind(a, b, lower=lower)


def invert_triangular(a: Array, *, lower: bool = True) -> Array:
    return solve_triangular(a, jnp.eye(a.shape[-1], dtype=a.dtype), lower=lower)


def solve_cholesky(factor: Array, b: Array) -> Array:
    """`(L Lᴴ)⁻¹ b`."""
    return solve_triangular(adjoint(factor), solve_triangular(factor, b), lower=False)


def lower_half(a: Array) -> Array:
    """The lower triangular matrix that gives a Hermitian `a` when added to its adjoint."""
    return (jnp.tril(a) + jnp.tril(a, -1)) / 2


def factor_tangent(factor: Array, whitened: Array) -> Array:
    """dL, given L⁻¹ dA L⁻ᴴ. That is L⁻¹ dL plus its adjoint, and L⁻¹ dL is lower triangular."""
    return matmul(factor, lower_half(whitened))


def _cholesky_jvp(da: Array, factor: Array, a: Array) -> Array:
    solve = partial(solve_triangular, factor)
    return factor_tangent(factor, solve(adjoint(solve(da))))


def _solve_jvp(
    primals: tuple[Array, Array], tangents: tuple[Any, Any], **options: bool
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    x = _solve_p.bind(a, b, **options)
    if not isinstance(da, ad.Zero):
        shift = matmul(jnp.tril(da) if options["lower"] else jnp.triu(da), x)
        db = -shift if isinstance(db, ad.Zero) else db - shift
    return x, solve_triangular(a, ad.instantiate_zeros(db), **options)


def _solve_transpose(ct: Any, a: Array, b: Any, *, lower: bool) -> list[Any]:
    if isinstance(ct, ad.Zero):
        return [None, ct]
    return [None, solve_triangular(a.mT, ct, lower=not lower)]


def _cholesky_batch(args: tuple[Array], axes: tuple[int]) -> tuple[Array, int]:
    return _cholesky_p.bind(jnp.moveaxis(args[0], axes[0], 0)), 0


def _solve_batch(
    args: tuple[Array, Array], axes: tuple[Any, Any], **options: bool
) -> tuple[Array, int]:
    (a, b), (a_axis, b_axis) = args, axes
    if a_axis is None:
        # The batch shares one matrix, so its right-hand sides become the columns of one solve.
        b = jnp.moveaxis(b, b_axis, -2)
        x = solve_triangular(a, b.reshape(*b.shape[:-2], prod(b.shape[-2:])), **options)
        return x.reshape(b.shape), b.ndim - 2
    b = b if b_axis is None else jnp.moveaxis(b, b_axis, 0)
    return solve_triangular(jnp.moveaxis(a, a_axis, 0), b, **options), 0


def _takes_native(target: Target, a: Array) -> bool:
    """XLA fuses the few operations of a tiny matrix with others, which a call would prevent."""
    return a.shape[-1] > triangular_methods.WRITTEN_OUT_UP_TO and target.has_native(a.dtype)


def _natively(kernel: str, *arrays: Array, **options: bool) -> Array:
    like = jax.ShapeDtypeStruct(arrays[-1].shape, arrays[-1].dtype)
    return native.call(kernel, arrays, [like], like.ndim - 2, **options)[0]


def _lower_cholesky(target: Target, a: Array) -> Array:
    if _takes_native(target, a):
        return _natively("dense_cholesky", a)
    factor = triangular_methods.cholesky(target, a)
    # LAPACK reports a negative pivot, but not a NaN or an infinity. One of those anywhere in the
    # matrix spoils the pivot of its row, so it is enough to check the pivots.
    pivots = diagonal(factor).real
    valid = jnp.all(jnp.isfinite(pivots) & (pivots > 0), -1)
    return nan_unless(valid[..., None, None], factor)


def _lower_solve(target: Target, a: Array, b: Array, *, lower: bool) -> Array:
    if _takes_native(target, a):
        return _natively("dense_solve", a, b, lower=lower)
    return triangular_methods.solve(target, a, b, lower)


_cholesky_p = define("tangents_cholesky", _lower_cholesky, plain_types=lambda *_, **__: True)
_solve_p = define("tangents_triangular_solve", _lower_solve, plain_types=lambda *_, **__: True)
ad.defjvp2(_cholesky_p, _cholesky_jvp)
ad.primitive_jvps[_solve_p] = _solve_jvp
ad.primitive_transposes[_solve_p] = _solve_transpose
define_batching(_cholesky_p, _cholesky_batch)
define_batching(_solve_p, _solve_batch)
