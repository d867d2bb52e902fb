"""The hidden steps at the front of a series whose start is flat.

Over those steps the noise piles up, and the flat directions turn towards each other, so that a
filter would meet its first observation with few digits left. But neither matters: a flat direction
that is moved, and has noise added to it, is as flat as before. Only its density changes, by the
determinant of the move. So the front is replaced by steps in which the flat coordinates a stand
still, and the others b move as they did.

That needs the flat directions to stay on their own coordinates, which holds if F_ba is zero. If it
is not, they become the columns of [I; X], where

    X′ = (F_ba + F_bb X) D⁻¹        D = F_aa + F_ab X

The value of X is zero wherever the front is replaced, but derivatives in F_ba need it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from tangents.kernels.arrays import argmax, identity_like, matmul, with_value
from tangents.kernels.linalg import general
from tangents.kernels.singularity import least_nonzero_eigenvalue
from tangents.kernels.xla.lasting import lasting_jvp
from tangents.matrices.series.kernels.loops import over
from tangents.matrices.series.kernels.recurrences import congruences, vectors

# A smoother from a start that is only partly flat loses derivatives, so it waits for a longer
# front.
LONG_FRONT = 16


@lasting_jvp
def _inverse_near_identity(change: Array) -> Array:
    """(I + change)⁻¹, for a stack of changes whose values are zero."""
    return identity_like(change)


@_inverse_near_identity.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse_near_identity(*primals)
    return inverse, -matmul(matmul(inverse, *tangents), inverse)


@lasting_jvp
def _logdet_near_identity(change: Array) -> Array:
    return jnp.zeros_like(change[:, 0, 0])


@_logdet_near_identity.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    slopes = _inverse_near_identity(*primals).mT
    return _logdet_near_identity(*primals), jnp.sum(slopes * tangents[0], axis=(1, 2))


class Front(NamedTuple):
    """Every matrix here is d × d, with zeros outside the block that it stands for."""

    is_flat: Array  # (d,)
    steps: Array  # (T − 1,): whether each is replaced
    inverse: Array  # F_aa⁻¹, for each step or for all
    logdets: Array

    @classmethod
    def of(cls, F: Array, Q: Array, seen: Array, is_flat: np.ndarray, smooths: bool) -> "Front":
        flat = jnp.asarray(is_flat)
        own, identity = (flat[:, None] & flat[None])[None], jnp.eye(len(flat), dtype=F.dtype)[None]
        steps = jnp.arange(len(seen) - 1, dtype=jnp.int32) < argmax(jnp.any(seen, axis=1))
        block = jnp.where(own, F, identity)
        with jax.debug_nans(False):
            fixed = lax.stop_gradient(block)
            spread = jnp.sum(jnp.abs(fixed * jax.vmap(general.invert)(fixed).mT), axis=(1, 2))
        is_invertible = spread * least_nonzero_eigenvalue(F) < 1
        across = flat[:, None] != flat[None]
        leaks = jnp.any((across if smooths else across & flat[None])[None] & (F != 0), axis=(1, 2))
        faults = over(leaks | ~is_invertible, len(steps))
        if smooths and not is_flat.all():
            faults |= over(jnp.any(across[None] & (Q != 0), axis=(1, 2)), len(steps))
            steps &= jnp.sum(steps) > LONG_FRONT
        block = jnp.where(is_invertible[:, None, None], block, identity)
        inverse = jnp.where(own, jax.vmap(general.invert)(block), 0)
        return cls(flat, steps & ~jnp.any(steps & faults), inverse, jax.vmap(general.logdet)(block))

    def only_there(self, x: Array, otherwise: Array | float = 0) -> Array:
        x = over(x, len(self.steps))
        return jnp.where(self.steps.reshape(-1, *[1] * (x.ndim - 1)), x, otherwise)

    def replaced(self, F: Array, Q: Array, drift: Array, is_all_flat: bool) -> tuple[Array, ...]:
        """F, Q and the drift of each step, and what the front adds to the log evidence."""
        (F, Q, drift), logdets = over((F, Q, drift), len(self.steps)), self.only_there(self.logdets)
        on_flat = jnp.diag(self.is_flat.astype(F.dtype))[None]
        if is_all_flat:
            still = on_flat, 0 * on_flat, 0 * on_flat[:, 0]
            return *map(self.only_there, still, (F, Q, drift)), -jnp.sum(logdets)
        X = _tilts(self, self.only_there(F))
        logdets += _logdet_near_identity(matmul(matmul(self.inverse, F), X[:-1]))
        spanned = on_flat + X[1:]
        rest = identity_like(F) - spanned
        moved = (
            matmul(rest, F) + spanned,
            matmul(matmul(rest, Q), rest.mT),
            matmul(rest, drift[..., None])[..., 0],
        )
        return *map(self.only_there, moved, (F, Q, drift)), -jnp.sum(self.only_there(logdets))

    def backwards(self, F: Array, Q: Array) -> tuple[Array, Array, Array]:
        """What takes a replaced model's smoothed states back to the true ones, in which a moves.

        Given the next state, a = F_aa⁻¹ (a′ − drift − noise). The results are that inverse for each
        step, its product from each time to the end of the front, and a number to add to the flat
        coordinates there. That is zero, with an infinite derivative in whatever would couple a to
        b.
        """
        G, on_flat = self.only_there(self.inverse), jnp.diag(self.is_flat.astype(F.dtype))
        is_past = jnp.pad(~self.steps, (0, 1), constant_values=True)[:, None, None]
        products = vectors(G, jnp.where(is_past, on_flat[None], 0), reverse=True)
        across, huge = self.is_flat[:, None] != self.is_flat[None], jnp.finfo(F.dtype).max
        couplings = jnp.where(across[None], self.only_there(F) + self.only_there(Q), 0)
        unknown = jnp.sum(lax.optimization_barrier(with_value(0.0, couplings) * huge) * huge)
        unknown = jnp.where(~is_past & self.is_flat[None, :, None], unknown, 0)
        return G, products + jnp.diag((~self.is_flat).astype(F.dtype))[None], unknown


@lasting_jvp
def _tilts(front: Front, F: Array) -> Array:
    """X at each time."""
    return jnp.zeros_like(F, shape=(len(F) + 1, *F.shape[1:]))


@_tilts.defjvp
def _(primals: tuple[Front, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    """dX′ = (Π dF [I; X] + Π F dX) D⁻¹, where Π = [0 0; −X′ I]: one block of a congruence."""
    (front, F), X = primals, _tilts(*primals)
    on_flat = jnp.diag(front.is_flat.astype(F.dtype))[None]
    rest = identity_like(F) - on_flat - X[1:]
    inverse = matmul(
        _inverse_near_identity(matmul(matmul(front.inverse, F), X[:-1])), front.inverse
    )
    forcing = matmul(matmul(matmul(rest, tangents[1]), on_flat + X[:-1]), inverse)
    G = front.only_there(matmul(matmul(rest, F), identity_like(F) - on_flat) + inverse.mT)
    return X, congruences(G, jnp.pad(front.only_there(forcing), [(1, 0), (0, 0), (0, 0)]))
