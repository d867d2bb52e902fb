"""The portable methods, run on this CPU: as one with no compiler runs them, and as a TPU would."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import jax
import pytest

from tangents.kernels.xla import native, primitives
from tangents.matrices.sparse.analysis import plan_of


def forget_methods():
    jax.clear_caches()
    plan_of.cache_clear()


@contextmanager
def portable_methods():
    """Inside this, the library behaves as if its kernels had not been compiled."""
    forget_methods()
    try:
        with (
            patch.object(native, "library", lambda: None),
            patch.object(native, "warn_of_absence", lambda: None),
        ):
            yield
    finally:
        forget_methods()


@contextmanager
def accelerator_methods():
    """Inside this, every kernel is lowered as for a TPU, whose methods include a GPU's."""
    target = primitives.Target

    def elsewhere(_cpu, partitioned, _tpu, exported):
        return target(False, partitioned, True, exported)

    def other_branch(*args, default=None, **branches):
        return branches.get("tpu", default)(*args)

    with (
        portable_methods(),
        patch.object(primitives, "Target", elsewhere),
        patch.object(jax.lax, "platform_dependent", other_branch),
    ):
        yield


def _beside_native(other, ids):
    slow = pytest.param(other, marks=pytest.mark.clears_caches)
    return pytest.mark.parametrize("platform", [nullcontext, slow], ids=ids)


platforms = _beside_native(accelerator_methods, ["cpu", "accelerator"])
methods = _beside_native(portable_methods, ["native", "portable"])
