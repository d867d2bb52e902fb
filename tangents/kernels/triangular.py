"""Cholesky factorisation and triangular solves that neither hang nor gather.

JAX's own have two faults on the CPU. A batch can deadlock (see `lapack.py`), and a
solve gathers right-hand sides that are sharded over devices. The remedy depends on the
platform and on the whole batch, `vmap`'s axes included, which are known only at lowering.
That is why these are primitives. Each has the derivative of the operation it stands for.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from tangents.kernels import lapack
from tangents.kernels.arrays import adjoint, align, diagonal, matmul, nan_unless
from tangents.kernels.triangular_methods import choose

_cholesky_p = Primitive("tangents_cholesky")
_solve_p = Primitive("tangents_triangular_solve")


def cholesky(a: Array) -> Array:
    """The lower factor of a Hermitian `a`: all NaN, unless `a` is finite and positive definite."""
    factor = unchecked_cholesky(a)
    # A bad entry anywhere reaches the diagonal, but LAPACK reports only a negative pivot.
    pivots = diagonal(factor).real
    return nan_unless(jnp.all(jnp.isfinite(pivots) & (pivots > 0), -1)[..., None, None], factor)


def unchecked_cholesky(a: Array) -> Array:
    """The same, for a caller that checks the diagonal itself."""
    return _cholesky_p.bind(a)


def solve_triangular(a: Array, b: Array, *, lower: bool = True) -> Array:
    """`a⁻¹ b`, for `a` with zeros in its other triangle and `b` of shape `(..., n, k)`."""
    a, b = align(a, b)
    if a.shape[-1] == 0:
        return b
    b = b * jnp.ones_like(a[..., :1, :1])  # takes on the batch axes of `a`, and their sharding
    return _solve_p.bind(jnp.broadcast_to(a, b.shape[:-2] + a.shape[-2:]), b, lower=lower)


def invert_triangular(a: Array, *, lower: bool = True) -> Array:
    return solve_triangular(a, jnp.eye(a.shape[-1], dtype=a.dtype), lower=lower)


def solve_cholesky(factor: Array, b: Array) -> Array:
    """`(L Lᴴ)⁻¹ b`."""
    return solve_triangular(adjoint(factor), solve_triangular(factor, b), lower=False)


def factor_tangent(factor: Array, whitened: Array) -> Array:
    """dL, given L⁻¹ dA L⁻ᴴ. That is L⁻¹ dL plus its adjoint, and L⁻¹ dL is lower triangular."""
    return matmul(factor, (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2)


@jax.custom_jvp
def gram_cholesky(x: Array) -> Array:
    """The lower factor of xᵀx for a real, tall `x`, by QR, which does not square its condition."""
    upper = lapack.qr_triangle(x)
    return upper.mT * jnp.sign(diagonal(upper))[..., None, :]


@gram_cholesky.defjvp
def _gram_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    factor = gram_cholesky(x)
    half = matmul(solve_triangular(factor, dx.mT), solve_triangular(factor, x.mT).mT)
    return factor, factor_tangent(factor, half + half.mT)


def _cholesky_jvp(da: Array, factor: Array, a: Array) -> Array:
    return factor_tangent(factor, solve_triangular(factor, adjoint(solve_triangular(factor, da))))


def _solve_jvp(
    primals: tuple[Array, Array], tangents: tuple[Any, Any], *, lower: bool
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    x = _solve_p.bind(a, b, lower=lower)
    if not isinstance(da, ad.Zero):
        shift = matmul(jnp.tril(da) if lower else jnp.triu(da), x)
        db = -shift if isinstance(db, ad.Zero) else db - shift
    return x, solve_triangular(a, ad.instantiate_zeros(db), lower=lower)


def _solve_transpose(ct: Any, a: Array, b: Any, *, lower: bool) -> list[Any]:
    return [None, ct if isinstance(ct, ad.Zero) else solve_triangular(a.mT, ct, lower=not lower)]


def _cholesky_batch(args: tuple[Array], axes: tuple[int]) -> tuple[Array, int]:
    return unchecked_cholesky(jnp.moveaxis(args[0], axes[0], 0)), 0


def _solve_batch(
    args: tuple[Array, Array], axes: tuple[Any, Any], *, lower: bool
) -> tuple[Array, int]:
    (a, b), (a_axis, b_axis) = args, axes
    if a_axis is None:  # one matrix for the whole batch: more columns, not more solves
        b = jnp.moveaxis(b, b_axis, -2)
        x = solve_triangular(a, b.reshape(*b.shape[:-2], prod(b.shape[-2:])), lower=lower)
        return x.reshape(b.shape), b.ndim - 2
    b = b if b_axis is None else jnp.moveaxis(b, b_axis, 0)
    return solve_triangular(jnp.moveaxis(a, a_axis, 0), b, lower=lower), 0


def _lower_cholesky(a: Array, *, cpu: bool = False, partitioned: bool = False) -> Array:
    return choose(a, cpu, partitioned).cholesky(a)


def _lower_solve(
    a: Array, b: Array, *, lower: bool, cpu: bool = False, partitioned: bool = False
) -> Array:
    solve = choose(a, cpu, partitioned).solve
    if partitioned and a.ndim == 2:  # a product, unlike a solve, can be split by columns
        return matmul(solve(a, jnp.eye(a.shape[-1], dtype=a.dtype), lower), b)
    return solve(a, b, lower)


def _define(primitive: Primitive, implementation: Callable[..., Array]) -> None:
    def lowering(cpu: bool, context: Any, *args: Any, **params: Any) -> Any:
        # Inside `shard_map` the context counts no devices: each one sees only its own shard.
        devices = getattr(context.module_context.axis_context, "num_devices", 1)
        chosen = partial(implementation, cpu=cpu, partitioned=devices > 1)
        return mlir.lower_fun(chosen, multiple_results=False)(context, *args, **params)

    primitive.def_impl(implementation)
    primitive.def_abstract_eval(lambda *avals, **params: avals[-1].update(weak_type=False))
    mlir.register_lowering(primitive, partial(lowering, False))
    mlir.register_lowering(primitive, partial(lowering, True), platform="cpu")


_define(_cholesky_p, _lower_cholesky)
_define(_solve_p, _lower_solve)
ad.defjvp2(_cholesky_p, _cholesky_jvp)
ad.primitive_jvps[_solve_p] = _solve_jvp
ad.primitive_transposes[_solve_p] = _solve_transpose
batching.primitive_batchers[_cholesky_p] = _cholesky_batch
batching.primitive_batchers[_solve_p] = _solve_batch
