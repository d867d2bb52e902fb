"""Small array operations that hold under strict promotion, batching and sharding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, DTypeLike

from tangents.kernels.xla.long_products import has_long_sums, long_product, plain_product


def is_at_most(size: int, bound: int) -> bool:
    """`size <= bound`. A size that `jax.export` leaves symbolic counts as large."""
    return not jax.export.is_symbolic_dim(size) and size <= bound


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`x` in `dtype`: its real part, if `dtype` is real."""
    keeps_phase = jnp.issubdtype(dtype, jnp.complexfloating) or not jnp.iscomplexobj(x)
    return lax.convert_element_type(x if keeps_phase else lax.real(x), dtype)


def promote(*arrays: Array) -> list[Array]:
    """The arrays in their common dtype, whatever JAX's promotion setting."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays)
    return [jnp.asarray(x, dtype) for x in arrays]


def align(*arrays: Array) -> list[Array]:
    """The arrays in one dtype and, by leading axes of size 1, one rank."""
    rank = max(np.ndim(x) for x in arrays)
    return [lax.broadcast_to_rank(x, rank) for x in promote(*arrays)]


def times(x: Array, y: Array) -> Array:
    """`x * y`, with NumPy's promotion of rank and JAX's standard one of dtype."""
    x, y = align(x, y)
    return x * y


def plus(x: Array, y: Array) -> Array:
    """`x + y`, promoted as in `times`."""
    x, y = align(x, y)
    return x + y


def _is_tiny(a: Array, b: Array) -> bool:
    """Whether a library's call costs more than one product. XLA writes out the very smallest.

    A stack of products is left to the library, since it may be a long series, whose terms would
    take several times its memory. So is a vector's, since a batch of them makes one large product.
    """
    sizes = *a.shape, b.shape[-1]
    is_small = a.ndim == 2 and all(is_at_most(size, 4) for size in sizes)
    return is_small and min(sizes) > 1 and max(sizes) > 2


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` for `(..., m, n)` and `(..., n, k)`, at full precision on every platform."""
    a, b = align(a, b)
    if a.shape[-1] == 1 and is_at_most(a.shape[-2], 32) and is_at_most(b.shape[-1], 32):
        # A small outer product. As a matmul, XLA would call a library for each member of a batch.
        return a * b
    a_spec, b_spec = jax.typeof(a).sharding.spec, jax.typeof(b).sharding.spec
    # With explicit sharding, JAX will not guess where a sum over a sharded axis belongs.
    summed_across_devices = a_spec[-1] is not None and b_spec[-2] is not None
    if summed_across_devices:
        result = jax.typeof(a).sharding.update(spec=PartitionSpec(*a_spec[:-1], b_spec[-1]))
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, out_sharding=result)
    if _is_tiny(a, b) and not any((*a_spec, *b_spec)):
        return jnp.sum(a[:, :, None] * b[None], axis=1, dtype=a.dtype)
    if has_long_sums(a, b) and not any((*a_spec, *b_spec)):
        return long_product(a, b)
    return plain_product(a, b)


def take_rows(x: Array, indices: Array) -> Array:
    """`x[indices]`. With explicit sharding, every device gets the rows."""
    sharding = jax.typeof(x).sharding
    if sharding.spec[0] is None:
        return x[indices]
    return x.at[indices].get(out_sharding=sharding.update(spec=(None, *sharding.spec[1:])))


def add_to_rows(x: Array, indices: Array, rows: Array) -> Array:
    """`x` with `rows` added at those `indices` that lie within it, and its sharding unchanged."""
    sharding = jax.typeof(x).sharding
    sharding = None if sharding.spec[0] is None else sharding
    return x.at[indices].add(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)


@custom_vmap
def largest_in_batch(x: Array) -> Array:
    """The scalar `x`, or under `vmap` its largest value among the members."""
    return x


@largest_in_batch.def_vmap
def _(_members: int, _batched: list[bool], xs: Array) -> tuple[Array, bool]:
    return largest_in_batch(jnp.max(xs, initial=xs.dtype.type(0))), False


def in_any_member(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it is true for any member.

    `vmap` runs both branches of a `cond` whose flag varies over the batch. This flag does not.
    """
    return largest_in_batch(flag)


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def hermitian_part(a: Array) -> Array:
    half = a / 2  # halved first, so that the sum cannot overflow
    return half + adjoint(half)


def symmetric_part(a: Array) -> Array:
    half = a / 2
    return half + half.mT


def diagonal(a: Array) -> Array:
    """The main diagonal, as a strided slice: cheaper to compile and transpose than a gather."""
    *batch, rows, columns = a.shape
    flat = a.reshape(*batch, rows * columns)
    return lax.slice_in_dim(flat, 0, min(rows * columns, columns**2), columns + 1, axis=-1)


def diagonal_matrix(d: Array) -> Array:
    on_diagonal = lax.broadcast_to_rank(jnp.eye(d.shape[-1], dtype=bool), d.ndim + 1)
    return jnp.where(on_diagonal, d[..., None], 0)


def identity_like(a: Array) -> Array:
    """Identity matrices with the batch axes of `a`, and their sharding."""
    return jnp.ones_like(a) * lax.broadcast_to_rank(jnp.eye(a.shape[-1], dtype=a.dtype), a.ndim)


def varying_like(b: Array, a: Array) -> Array:
    """`b`, marked under `shard_map` as differing between all the devices between which `a` does.

    JAX requires the solution of a linear solve to have the type of its right side. If the matrix
    differs between devices, so does the solution, and so the right side must say that it does.
    """
    return b * jnp.ones_like(a, b.dtype, shape=())


def squared_magnitude(x: Array) -> Array:
    """|x|², smooth at zero."""
    return (x.conj() * x).real


def nan_unless(ok: Array, x: Array) -> Array:
    """`x` where `ok`, and elsewhere NaN in both value and derivatives.

    `jnp.where(ok, x, nan)` would give an invalid point the plausible derivative zero.

    Examples:
        >>> import jax.numpy as jnp
        >>> from tangents.protocol import nan_unless
        >>> nan_unless(jnp.array([True, False]), jnp.ones(2)).tolist()
        [1.0, nan]
    """
    # The factor is chosen as an integer's bits, since a constant NaN would set off
    # `jax.debug_nans`. They are a float32's, since a TPU cannot read 64 bits as a float.
    one, nan = np.array([1, np.nan], np.float32).view(np.int32)
    return times(x, lax.bitcast_convert_type(jnp.where(ok, one, nan), np.float32).astype(x.dtype))


def with_value(value: ArrayLike, x: Array) -> Array:
    """The number `value`, with the derivatives of `x`.

    This serves where two formulas give one quantity, and the more accurate has no derivative.
    """
    return (x - lax.stop_gradient(x)) + lax.stop_gradient(value)


def at_least(floor: ArrayLike, x: Array) -> Array:
    """`max(floor, x)`, with the derivatives of `x`, which only rounding takes below it."""
    return jnp.where(x < floor, with_value(floor, x), x)


def epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def argmax(x: Array, axis: int | None = None) -> Array:
    """As an int32, since JAX cannot lower a wider one once `jax.enable_x64` has ended."""
    return lax.argmax(x.ravel() if axis is None else x, axis or 0, jnp.int32)


def while_loop(goes_on: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop`, for a state that may start from constants.

    Under `vmap`, the whole state is batched if the condition is, and on a mesh with explicit axes
    JAX cannot batch a constant. So each part first takes on the type of the condition.
    """
    flag = goes_on(state)
    return lax.while_loop(goes_on, step, jax.tree.map(lambda x: jnp.where(flag, x, x), state))


def stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    """`jnp.stack`, which JAX 0.10 cannot map along a mesh's explicit axis if a part is constant."""
    return jnp.concatenate([jnp.expand_dims(x, axis) for x in arrays], axis)


def halved_while(is_too_long: Callable[[Array], Array], length: Array) -> Array:
    """The first of `length`, half of it, a quarter, … that is not too long, or has underflowed."""
    tiny = jnp.finfo(length.dtype).tiny
    return while_loop(lambda t: is_too_long(t) & (t > tiny), lambda t: t / 2, length)


def without_derivatives(function: Callable[..., Any], *examples: Array) -> Callable[..., Any]:
    """The same function with no derivative in what it closes over, so a loop on it needs none."""
    closed, constants = jax.closure_convert(function, *examples)
    return lambda *args: closed(*args, *lax.stop_gradient(constants))
