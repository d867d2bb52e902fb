"""Times as users bring them, and the gaps between them.

Times often have a large origin, and a float32 holds 1.7e9 only to the nearest 128. So each time is
kept as the sum of two numbers until the gaps are taken. Floats that were rounded before they came
here cannot be mended, and each gap goes on with a bound on that rounding.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import is_inexact, is_traced, to_numpy
from tangents.kernels.doubled import Doubled, two_sum
from tangents.matrices.reading.inputs import as_array
from tangents.matrices.reading.labels import without_missing


class Gaps(NamedTuple):
    sizes: Array
    doubt: Array | None


def _refuse_dates(read: np.ndarray, name: str) -> None:
    is_date = any(hasattr(x, "strftime") or hasattr(x, "total_seconds") for x in read.flat[:1])
    if read.dtype.kind in "Mm" or is_date:
        raise TangentError(
            f"{name} holds dates or durations, and a kernel's lengths need a unit. Convert them to "
            'numbers, as in (dates - dates.min()) / np.timedelta64(1, "D") for days.'
        )


def as_times(times: Any, name: str) -> Any:
    """Numbers `(..., T)`. Concrete ones stay in NumPy, where a large origin costs no digits."""
    read = None if is_traced(times) else to_numpy(times)
    if read is not None:
        _refuse_dates(read, name)
    array = as_array(times, name, widens_halves=False)
    if not array.ndim or jnp.iscomplexobj(array):
        raise TangentError(
            f"{name} must be real, of shape (..., T), but is {array.dtype} of shape {array.shape}."
        )
    if read is None:
        return array.astype(int) if array.dtype == bool else array
    if read.dtype == object:  # as a data frame with mixed columns gives
        is_whole = all(isinstance(x, int | np.integer) and abs(int(x)) < 2**63 for x in read.flat)
        read = without_missing(read).astype(np.int64 if is_whole else float)
    if not np.isfinite(read).all():
        raise TangentError(f"{name} holds NaN or infinity. Drop those times.")
    return read.astype(np.int64) if read.dtype.kind in "biu" else read


def _doubt(times: Any, is_sorted: bool = False) -> Any:
    """The spacing of the floats at each time, or zero if the times are whole numbers, held exactly.

    Where the spacing nears 1, rounding would make any times whole, but it would make some tie too.
    """
    lib: Any = jnp if is_traced(times) else np
    if not jnp.issubdtype(times.dtype, jnp.floating):
        return lib.zeros(times.shape, np.float32)
    times = lax.stop_gradient(times) if is_traced(times) else times
    spacing = lib.abs(lib.nextafter(times, np.array(np.inf, times.dtype)) - times)
    gaps = lib.diff(times if is_sorted else lib.sort(times, axis=-1), axis=-1)
    is_whole = lib.all(times % 1 == 0, axis=-1, keepdims=True)
    is_apart, is_even = (
        lib.all(x, axis=-1, keepdims=True) for x in (gaps > 0, gaps == gaps[..., :1])
    )
    is_exact = (is_whole & (spacing < 1 / 4)) | (is_apart & (is_even | (is_whole & (spacing <= 1))))
    return lib.where(is_exact & (gaps.shape[-1] > 1), 0, spacing)


def _as_pair(times: Any, dtype: Any) -> Doubled:
    """Two floats of this dtype that add up to each time, of which the first is the nearest."""
    if not is_traced(times):
        high = times.astype(dtype)
        return jnp.asarray(high), jnp.asarray((times - high.astype(times.dtype)).astype(dtype))
    if jnp.issubdtype(times.dtype, jnp.floating):
        return times.astype(dtype), jnp.zeros_like(times, dtype)
    low = times % 2 ** (4 * times.dtype.itemsize - 1)  # each half of the bits is exact as a float
    return two_sum((times - low).astype(dtype), low.astype(dtype))


def is_negligible(sizes: Any, doubt: Any) -> Any:
    """Whether the rounding is so small beside every gap that no kernel need be asked about it."""
    lib: Any = jnp if is_traced((sizes, doubt)) else np
    return lib.all(doubt <= 3e-5 * lib.where(sizes != 0, sizes, sizes.sum() / (sizes.size or 1)))


def _gaps(sizes: Any, doubt: Any) -> Gaps:
    lib: Any = jnp if is_traced(doubt) else np
    doubt = lib.maximum(doubt[..., 1:], doubt[..., :-1])
    if not is_traced((sizes, doubt)) and is_negligible(sizes, doubt):
        return Gaps(as_array(sizes, "times"), None)
    return Gaps(as_array(sizes, "times"), as_array(doubt, "times"))


def gaps_of(times: Any) -> Gaps:
    """The gap after each time but the last. Whole numbers stay so, and take the kernel's dtype."""
    if not times.shape[-1]:
        raise TangentError("times is empty. A covariance needs at least one time.")
    later, earlier = times[..., 1:], times[..., :-1]
    if not is_traced(times) and np.any(later < earlier):
        raise TangentError(
            "times must be sorted, though they may tie. Sort them, and the data with them, by "
            "`order = np.argsort(times)`. `predict` takes times in any order."
            + " If the rows are points of a plane, use `Vecchia`."
            * (times.ndim > 1)
        )
    if is_traced(times) and jnp.issubdtype(times.dtype, jnp.integer):
        # A difference that wraps around, or is negative, becomes −1, and so gives NaN.
        sizes = later.astype(int) - earlier.astype(int)
        return Gaps(jnp.where(later < earlier, -1, sizes), None)
    return _gaps(later - earlier, _doubt(times, is_sorted=True))


def merged(times: Any, new_times: Any) -> tuple[Gaps, Array]:
    """The gaps between both lists in one sorted run, and the order that sorts them."""
    batch = jnp.broadcast_shapes(times.shape[:-1], new_times.shape[:-1])
    lib: Any = jnp if is_traced((times, new_times)) else np

    def joined(*parts: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return lib.concatenate([lib.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], -1)

    doubt = joined(_doubt(times), _doubt(new_times))
    if lib is np:
        both = joined(times, new_times)
        order: Any = np.argsort(both, axis=-1, stable=True)
        both, doubt = (np.take_along_axis(x, order, -1) for x in (both, doubt))
        return _gaps(np.diff(both, axis=-1), doubt), jnp.asarray(order)
    traced = [x.dtype for x in (times, new_times) if is_traced(x) and is_inexact(x)]
    dtype = np.result_type(*traced) if len(traced) == 2 else jnp.result_type(float)
    high, low = map(joined, _as_pair(times, dtype), _as_pair(new_times, dtype))
    order = jnp.lexsort(lax.stop_gradient((low, high)), axis=-1)
    high, low, doubt = (jnp.take_along_axis(x, order, -1) for x in (high, low, doubt))
    sizes = jnp.diff(high, axis=-1) + jnp.diff(low, axis=-1)
    return _gaps(sizes, doubt), order
