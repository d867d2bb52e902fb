"""Decompositions of one matrix that can be batched without a hang. None is differentiable.

Before JAX 0.12, a batched LAPACK call waits for helpers from the thread pool that it runs on,
so two independent calls can deadlock. There, on the CPU, a batch is run as a loop instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

BATCHES_CAN_HANG = jax.__version_info__ < (0, 12)


def _guarded(decompose: Callable[[Array], Any]) -> Callable[[Array], Any]:
    def single(a: Array) -> Any:
        return decompose(a)

    def guarded(a: Array) -> Any:
        a = lax.stop_gradient(a)
        if not BATCHES_CAN_HANG:
            return single(a)
        return lax.platform_dependent(a, cpu=sequential_vmap(single), default=single)

    return guarded


lu = _guarded(lax.linalg.lu)
svd = _guarded(jnp.linalg.svd)
qr_triangle = _guarded(partial(jnp.linalg.qr, mode="r"))
eig = _guarded(partial(lax.linalg.eig, compute_left_eigenvectors=False))
eigh = _guarded(partial(jnp.linalg.eigh, symmetrize_input=False))
