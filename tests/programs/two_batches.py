"""Factorises two large batches at once, over and over. With JAX 0.10's own calls, this hangs."""

import sys

import jax
import numpy as np

import tangents as tg
from tangents.kernels.xla import native


def kl(a, b):
    return tg.kl_divergence(tg.MvNormal(0, a), tg.MvNormal(1, b)).sum()


def one_sided(a):
    p, x = tg.MvNormal(0, a), a[..., 0]
    low_rank = tg.LowRankPlusDiagonal(a, x**2 + 1)
    results = [p.log_prob(x), p.entropy(), p.sample(jax.random.key(0)), tg.logdet(low_rank)]
    return sum(r.sum() for r in [*results, tg.solve(a, a), tg.logdet(a), tg.invquad(p.cov, x)])


def spectral(a, b):
    p, q = tg.MvNormal(0, a), tg.MvNormal(1, b)
    seen = sum(r.condition(a[0], a[0, 0], b[0]).entropy() for r in (p, q))
    return (tg.wasserstein2(p, q) + seen).sum() + (tg.logmh(a) + tg.sqrtmh(b)).sum()


# Each function, and how many times it is run.
WORK = {
    "kl": (kl, 40),
    "few": (lambda a, b: kl(a[:11], b[:11]), 200),
    "mapped": (lambda a, b: jax.vmap(kl)(a, b).sum(), 10),
    "one_sided": (lambda a, b: one_sided(a) + one_sided(b), 10),
    "spectral": (spectral, 3),
}


def main(work, methods):
    if methods == "portable":
        native.library_path = lambda: None
    factors = np.random.default_rng(0).normal(size=(2, 1000, 32, 64)).astype("float32") / 8
    a, b = factors @ factors.mT
    f, repeats = WORK[work]
    gradient = jax.jit(jax.grad(f, (0, 1)))
    for _ in range(repeats):
        assert all(np.isfinite(g).all() for g in gradient(a, b))
    print("finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
