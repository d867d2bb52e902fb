"""Every type at a usual size, and at ten times that in each dimension, in search of a cliff."""

import math

import numpy as np

from benchmarks import sparse

# For each type: its usual dimensions, and for each the power by which its arithmetic should grow.
TYPES = {
    "PDMat": {"n": (200, 3), "batch": (3, 1)},
    "Cholesky": {"n": (200, 3), "batch": (3, 1)},
    "Semidefinite": {"n": (100, 3)},
    "Diagonal": {"n": (10**5, 1)},
    "ScaledIdentity": {"n": (10**5, 1)},
    "LowRankPlusDiagonal": {"n": (10**4, 1), "rank": (10, 2)},
    "Kronecker": {"first": (50, 3), "second": (50, 3)},
    "SumOfKroneckers": {"first": (50, 3), "second": (50, 3)},
    "BlockDiagonal": {"blocks": (1000, 1), "size": (4, 3)},
    "SymmetricBanded": {"n": (10**4, 1), "width": (4, 2)},
    "BlockTridiagonal": {"blocks": (1000, 1), "size": (4, 3)},
    "SparseSymmetric": {"n": (10**4, 1.5)},
}


def _covariance(name, size):
    import tangents as tg

    rng = np.random.default_rng(0)

    def dense(n, *batch):
        x = rng.normal(size=(*batch, n, n))
        return x @ x.mT / n + np.eye(n)

    match name, size:
        case "PDMat" | "Semidefinite", _:
            return getattr(tg, name)(dense(*size))
        case "Cholesky", _:
            return tg.Cholesky(np.linalg.cholesky(dense(*size)))
        case "Diagonal", (n,):
            return tg.Diagonal(rng.uniform(1, 2, n))
        case "ScaledIdentity", (n,):
            return tg.ScaledIdentity(2.0, n)
        case "LowRankPlusDiagonal", (n, rank):
            return tg.LowRankPlusDiagonal(rng.normal(size=(n, rank)), rng.uniform(1, 2, n))
        case "Kronecker", _:
            return tg.Kronecker(*map(dense, size))
        case "SumOfKroneckers", _:
            noise = tg.ScaledIdentity(2.0, math.prod(size))
            return tg.SumOfKroneckers(tg.Kronecker(*map(dense, size)), noise)
        case "BlockDiagonal", (blocks, d):
            return tg.BlockDiagonal(dense(d, blocks))
        case "SymmetricBanded", (n, width):
            bands = np.vstack([np.full(n, 3), rng.uniform(-1, 1, (width, n)) / width])
            return tg.Inverse(tg.SymmetricBanded(bands))
        case "BlockTridiagonal", (blocks, d):
            below = rng.uniform(-1, 1, (blocks - 1, d, d)) / (3 * d)
            return tg.Inverse(tg.BlockTridiagonal(dense(d, blocks), below))
    return tg.Inverse(tg.SparseSymmetric.from_matrix(sparse.field(*size)[0]))


def prepare(job):
    """`log_prob` with every gradient, the variances, and a sample."""
    import jax

    import tangents as tg

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def run(p, x):
        gradient = jax.grad(lambda p: p.log_prob(x).sum())(p)
        return jax.tree.leaves((gradient, p.variance(), p.sample(jax.random.key(0))))

    p = tg.MvNormal(0, _covariance(job.work, job.sizes), validate=False)
    args = jax.device_put((p, np.cos(np.arange(p.event_size))))
    return lambda: jax.block_until_ready(run(*args))
