"""Decompositions of one matrix that can be batched without a hang. None is differentiable.

Before JAX 0.11.1, a batched LAPACK call waits for helpers from the thread pool that it runs on,
so two independent calls can deadlock. There, on the CPU, a batch is run as a loop instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

BATCHES_CAN_HANG = jax.__version_info__ < (0, 11, 1)


def _guarded(decompose: Callable[[Array], Any]) -> Callable[[Array], Any]:
    @custom_vmap
    def in_turn(stack: Array) -> Any:
        return lax.map(decompose, stack)

    @in_turn.def_vmap
    def _(members: int, _: Any, stacks: Array) -> tuple[Any, Any]:
        # Every batch axis joins one loop. XLA mixes up the axes of a product of nested loops.
        flat = in_turn(stacks.reshape(members * stacks.shape[1], *stacks.shape[2:]))
        found = jax.tree.map(lambda x: x.reshape(*stacks.shape[:2], *x.shape[1:]), flat)
        return found, jax.tree.map(lambda _: True, found)

    def on_cpu(a: Array) -> Any:
        return jax.tree.map(lambda x: x[0], in_turn(a[None]))

    def guarded(a: Array) -> Any:
        a = lax.stop_gradient(a)
        if not BATCHES_CAN_HANG:
            return decompose(a)
        return lax.platform_dependent(a, cpu=on_cpu, default=lambda a: decompose(a))

    return guarded


lu = _guarded(lax.linalg.lu)
svd = _guarded(partial(jnp.linalg.svd, full_matrices=False))
eig = _guarded(partial(lax.linalg.eig, compute_left_eigenvectors=False))
eigh = _guarded(partial(jnp.linalg.eigh, symmetrize_input=False))
triangle = _guarded(partial(jnp.linalg.qr, mode="r"))
