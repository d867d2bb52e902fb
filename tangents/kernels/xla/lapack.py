"""Decompositions of one matrix that can be batched without a hang. None is differentiable.

Before JAX 0.11.1, a batched LAPACK call waits for helpers from the thread pool that it runs on,
so two independent calls can deadlock. There, on the CPU, a batch is run as a loop instead.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from tangents.kernels.arrays import is_at_most

BATCHES_CAN_HANG = jax.__version_info__ < (0, 11, 1)
# Those versions call for helpers once a batch holds this many multiplications.
SERIAL_WORK = 200_000


def cholesky_work(n: int) -> int:
    """The multiplications that jaxlib counts for factorising one matrix, rounded up."""
    return n * (n * n // 3 + 1)


def in_safe_chunks(function: Callable[..., Any], work: int, *arrays: Array) -> Any:
    """Run a batched `function`, whose LAPACK calls each do at most `work` for one member.

    The batch is cut into chunks that are too small to call for helpers. Each result of `function`
    must have the shape and dtype of the last array.
    """
    batch = arrays[0].shape[:-2]
    members, work = prod(batch), work * (4 if jnp.iscomplexobj(arrays[0]) else 1)
    if not BATCHES_CAN_HANG or members == 1 or is_at_most(members * work, SERIAL_WORK - 1):
        return function(*arrays)
    count, chunk = members, 1
    if not jax.export.is_symbolic_dim(members * work):
        count = -(-members // max(1, (SERIAL_WORK - 1) // work))
        chunk = -(-members // count)
    flat = [x.reshape(prod(batch), *x.shape[-2:]) for x in arrays]

    def run(start: Any) -> Any:
        take = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return function(*(take(x, start, chunk) for x in flat))

    def store(index: Array, results: Any) -> Any:
        # A loop needs chunks of one shape. XLA moves the last one back, to overlap the one before.
        start = index * chunk
        put = partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
        return jax.tree.map(lambda x, new: put(x, new, start), results, run(start))

    empty = jax.tree.map(lambda _: jnp.zeros_like(flat[-1]), jax.eval_shape(run, 0))
    results = lax.fori_loop(0, count, store, empty)
    return jax.tree.map(lambda x: x.reshape(arrays[-1].shape), results)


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
