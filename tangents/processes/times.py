"""Times as users bring them, and the gaps between them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tangents.core.errors import TangentError
from tangents.core.trees import is_inexact, is_traced, to_numpy
from tangents.matrices.reading.inputs import as_array


def as_times(times: Any, name: str) -> Any:
    """Numbers `(..., T)`. Concrete ones stay in NumPy, where a large origin costs no digits."""
    read = None if is_traced(times) else to_numpy(times)
    is_date = read is not None and any(
        hasattr(x, "strftime") or hasattr(x, "total_seconds") for x in read.flat[:1]
    )
    if read is not None and (read.dtype.kind in "Mm" or is_date):
        raise TangentError(
            f"{name} holds dates or durations, and a kernel's lengths need a unit. Convert them to "
            'numbers, as in (dates - dates.min()) / np.timedelta64(1, "D") for days.'
        )
    array = as_array(times, name)
    if not array.ndim or jnp.iscomplexobj(array):
        raise TangentError(
            f"{name} must be real, of shape (..., T), but is {array.dtype} of shape {array.shape}."
        )
    if read is None or read.dtype.kind not in "iuf":
        return array if is_inexact(array) else array.astype(int)
    if not np.isfinite(read).all():
        raise TangentError(f"{name} holds NaN or infinity. Drop those times.")
    return read.astype(np.int64) if read.dtype.kind in "iu" else read


def gaps_of(times: Any) -> Array:
    """The gap after each time but the last. Whole numbers stay so, and take the kernel's dtype."""
    if not times.shape[-1]:
        raise TangentError("times is empty. A covariance needs at least one time.")
    later, earlier = times[..., 1:], times[..., :-1]
    if not is_traced(times) and np.any(np.asarray(later) < np.asarray(earlier)):
        raise TangentError(
            "times must be sorted, though they may tie. Sort them, and the data with them, by "
            "`order = np.argsort(times)`. `predict` takes times in any order."
        )
    return as_array(later - earlier, "times")
