"""An accelerator's methods, run on the CPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import jax
import pytest

from tangents.kernels.xla import primitives


@contextmanager
def accelerator_methods():
    """Inside this, every kernel is lowered as for a TPU, whose methods include a GPU's."""
    target = primitives.Target

    def elsewhere(cpu=False, partitioned=False, tpu=False):
        return target(False, partitioned, tpu=True)

    def other_branch(*args, default=None, **branches):
        return branches.get("tpu", default)(*args)

    jax.clear_caches()
    try:
        with (
            patch.object(primitives, "Target", elsewhere),
            patch.object(jax.lax, "platform_dependent", other_branch),
        ):
            yield
    finally:
        jax.clear_caches()


platforms = pytest.mark.parametrize(
    "platform",
    [nullcontext, pytest.param(accelerator_methods, marks=pytest.mark.clears_caches)],
    ids=["cpu", "accelerator"],
)
