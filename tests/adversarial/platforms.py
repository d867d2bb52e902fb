"""An accelerator's methods, run on the CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import jax

from tangents.kernels.xla import primitives


@contextmanager
def accelerator_methods():
    """Inside this, every kernel is lowered as it would be for a GPU or a TPU."""
    target = primitives.Target

    def elsewhere(cpu=False, partitioned=False):
        return target(False, partitioned)

    jax.clear_caches()
    try:
        with patch.object(primitives, "Target", elsewhere):
            yield
    finally:
        jax.clear_caches()
