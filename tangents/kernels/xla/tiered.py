"""A program that is compiled in haste, and again with care only if it then runs for long.

Most of a small fit is the wait for XLA. Without its optimisations that wait is a third as long,
and work that is mostly in the compiled kernels runs about as fast.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import jax
import numpy as np

from tangents.kernels.xla.closures import as_pytree

HASTY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # the older code generator, while it exists, is the quicker
    HASTY["xla_cpu_use_fusion_emitters"] = False


class Tiered:
    """A function of NumPy arrays like `example`, traced once.

    The arrays that it closes over become arguments, or XLA would fold them slowly.
    """

    def __init__(self, function: Callable[[Any], Any], example: Any):
        self._closed = jax.device_put(as_pytree(function, example, with_known=True))
        self._lowered = jax.jit(lambda closed, x: closed(x)).lower(self._closed, example)
        start, is_hasty = perf_counter(), jax.default_backend() == "cpu"
        self._run = self._lowered.compile(HASTY if is_hasty else None)
        # Once it has run for as long as the careful compilation would take, that is worth its cost.
        self._seconds_left = max(4 * (perf_counter() - start), 5) if is_hasty else np.inf

    def __call__(self, x: Any) -> Any:
        if self._seconds_left < 0:
            self._run, self._seconds_left = self._lowered.compile(), np.inf
        start = perf_counter()
        found = jax.tree.map(np.asarray, self._run(self._closed, x))
        self._seconds_left -= perf_counter() - start
        return found
