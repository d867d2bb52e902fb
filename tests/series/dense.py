"""A state-space model as one dense Gaussian over all its steps, straight from the definitions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag

import tangents as tg
from tests.zoo import state_map, twin


class Dense(NamedTuple):
    log_prob: jax.Array
    means: jax.Array
    cov: jax.Array  # (T, d, T, d)

    @property
    def marginals(self):
        return jnp.einsum("tatb->tab", self.cov)

    @property
    def crossed(self):
        return jnp.einsum("tatb->tab", self.cov[1:, :, :-1])


def _start(cov):
    if isinstance(cov, tg.Flat):
        return jnp.zeros((cov.n, cov.n)), np.ones(cov.n, bool)
    if isinstance(cov, tg.BlockDiagonal) and isinstance(cov.blocks, list):
        blocks, masks = zip(*map(_start, cov.blocks), strict=True)
        return block_diag(*blocks), np.concatenate(masks)
    return twin(cov), np.zeros(len(twin(cov)), bool)


def joint(model, T):
    """The states' mean, covariance and flat columns, and the series' H, offset and noise."""
    m, d = np.shape(model.observation)[-2:]

    def each(name, count, *shape):
        x, read = getattr(model, name), twin if len(shape) == 2 else jnp.asarray
        if x is None:
            return jnp.zeros((count, *shape))
        return (
            jax.vmap(read)(x)
            if name in model.varying
            else jnp.tile(read(x)[None], (count,) + (1,) * len(shape))
        )

    spread, (start, is_flat) = (
        state_map(each("transition", T - 1, d, d)).reshape(T * d, -1),
        _start(model.start.cov),
    )
    mean = spread @ jnp.append(model.start.mean, each("drift", T - 1, d))
    cov = spread @ block_diag(start, *each("noise", T - 1, d, d)) @ spread.T
    H, R = (
        block_diag(*each("observation", T, m, d)),
        block_diag(*each("observation_noise", T, m, m)),
    )
    return mean, cov, spread[:, np.flatnonzero(is_flat)], H, each("offset", T, m).ravel(), R


def smoothed(model, ys, seen):
    """By generalised least squares for the flat states. The mask `seen` is concrete."""
    mean, cov, flat, H, offset, R = joint(model, len(ys))
    kept, d = np.flatnonzero(seen), len(model.start.mean)
    H, surprise = H[kept], (ys.ravel() - offset)[kept] - H[kept] @ mean
    # Any variance can be added along a flat direction, and this keeps exact observations definite.
    cov = cov + flat @ flat.T
    S, X = H @ cov @ H.T + R[kept][:, kept], H @ flat
    precision = jnp.linalg.inv(S)
    information, gain = X.T @ precision @ X, cov @ H.T @ precision
    z = jnp.linalg.solve(information, X.T @ precision @ surprise)
    rest, left = surprise - X @ z, flat - gain @ X
    logdets = jnp.linalg.slogdet(S)[1] + jnp.linalg.slogdet(information)[1]
    log_prob = -(rest @ precision @ rest + logdets + (len(kept) - len(z)) * np.log(2 * np.pi)) / 2
    cov = cov - gain @ H @ cov + left @ jnp.linalg.solve(information, left.T)
    return Dense(
        log_prob,
        (mean + flat @ z + gain @ rest).reshape(-1, d),
        cov.reshape(len(ys), d, len(ys), d),
    )


def _covariances(rng, *shape):
    roots = rng.normal(size=(*shape, shape[-1]))
    return roots @ roots.mT + 0.3 * np.eye(shape[-1])


def example(name, T=6, seed=0):
    """A small model of each kind, with data and a mask."""
    rng = np.random.default_rng(seed)
    normal, cov = rng.standard_normal, lambda *shape: _covariances(rng, *shape)
    F, H, mean, R = normal((3, 3)) / 2, normal((2, 3)), normal(3), tg.Diagonal([0.5, 2])
    model = {
        "plain": lambda: tg.StateSpace(
            tg.MvNormal(mean, cov(3)), F, cov(3), H, R, drift=normal(3), offset=normal(2)
        ),
        "dense noise": lambda: tg.StateSpace(
            tg.MvNormal(mean, tg.Cholesky(9 * np.tril(cov(3)))),
            F,
            tg.LowRank(normal((3, 1))),
            H,
            cov(2),
        ),
        "flat": lambda: tg.StateSpace(
            tg.MvNormal(mean, tg.BlockDiagonal([tg.Flat(2), 100 * cov(1)])),
            F,
            tg.Diagonal([1, 0, 2]),
            H[:1],
            [[0.5]],
        ),
        "exact": lambda: tg.StateSpace(
            tg.MvNormal(0, tg.Flat(3)), F, tg.LowRank(normal((3, 1))), H[:1], None
        ),
        "known start": lambda: tg.StateSpace(
            tg.MvNormal(mean, tg.Semidefinite(np.zeros((3, 3)))), F, np.diag([1.0, 0, 0]), H, R
        ),
        "no noise": lambda: tg.StateSpace(
            tg.MvNormal(mean, tg.Diagonal([50, 1, 900])), F, None, H, R
        ),
        "varying": lambda: tg.StateSpace(
            tg.MvNormal(mean, 30 * cov(3)),
            normal((T - 1, 3, 3)) / 2,
            cov(T - 1, 3),
            normal((T, 2, 3)),
            cov(T, 2),
            drift=normal((T - 1, 3)),
            offset=normal((T, 2)),
            varying=("transition", "noise", "observation", "observation_noise", "drift", "offset"),
        ),
    }[name]()
    ys = normal((T, np.shape(model.observation)[-2]))
    seen = np.ones(ys.shape, bool)
    seen[1:2], seen[3:4, 0] = False, False
    return model, np.where(seen, ys, np.nan), seen


EXAMPLES = ["plain", "dense noise", "flat", "exact", "known start", "no noise", "varying"]
