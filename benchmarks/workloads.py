"""Each piece of work: its inputs as plain arrays, and how each library would compute it."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Job(NamedTuple):
    work: str  # a name from `tangents_function` or `sparse.WORK`, or two structures as "p/q"
    n: int
    dtype: str = "float64"
    batch: tuple[int, ...] = ()
    mode: str = "gradient"  # or "value", "eager value", "eager gradient", "backward"
    vmap: bool = False
    width: int = 0  # of a band, a low-rank factor or a first Kronecker factor
    sizes: tuple[int, ...] = ()  # the dimensions of a type from `growth.TYPES`


RANK, BANDWIDTH, STEPS = 16, 4, 10_000
FILTERS = ("Cholesky", "Semidefinite")


def covariances(rng, n, batch=()):
    x = rng.standard_normal((*batch, n, n), dtype="float32").astype(float)
    return x @ x.mT / n + np.eye(n)


def structure_fields(rng, structure, job):
    n = job.n
    if structure == "low rank":
        return [rng.normal(size=(n, job.width or RANK)) / math.sqrt(n), rng.uniform(1, 2, n)]
    if structure == "Kronecker":
        m = job.width or max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
        return [covariances(rng, m), covariances(rng, n // m)]
    return [np.vstack([rng.uniform(2, 3, n), rng.uniform(-0.2, 0.2, (BANDWIDTH, n))])]


def inputs(job, near=False):
    return _inputs(job._replace(mode="", vmap=False), near)


@lru_cache(maxsize=2)
def _inputs(job, near):
    rng = np.random.default_rng(0)
    m, other = rng.normal(size=(2, *job.batch, job.n))
    if job.work == "eig":
        a = rng.normal(size=(2, job.n, job.n))
        arrays = [a[0] + 1j * a[1] if "complex" in job.dtype else a[0]]
    elif job.work == "log_prob":
        arrays = [m, covariances(rng, job.n, job.batch), other]
    elif job.work == "low-rank log_prob":
        arrays = [m, *structure_fields(rng, "low rank", job), other]
    elif job.work == "grid":  # smooth kernels, most of whose eigenvalues are zero to rounding
        points = np.linspace(0, 1, math.isqrt(job.n))
        distances = (points[:, None] - points) ** 2
        arrays = [m, np.exp(-distances / 0.02), np.exp(-distances / 0.005), np.array(0.1), other]
    elif job.work in FILTERS:
        n, seen = job.n, job.n // 2
        F, H = 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(seen, n))
        arrays = [F, covariances(rng, n), H, covariances(rng, seen), rng.normal(size=(STEPS, seen))]
    elif job.work == "band":
        below = rng.uniform(-1, 1, (job.width, job.n)) / job.width
        arrays = [m, np.vstack([np.full(job.n, 3), below]), other]
    elif job.work == "kl":
        P, Q = covariances(rng, job.n, (2, *job.batch))
        arrays = [m, P, m + 1e-4 * other, P + 1e-4 * (Q - P)] if near else [m, P, other, Q]
    else:
        first, second = job.work.split("/")
        arrays = [
            m,
            *structure_fields(rng, first, job),
            other,
            *structure_fields(rng, second, job),
        ]
    return [x.astype(job.dtype) for x in arrays]


def tangents_function(work):
    import jax
    import jax.numpy as jnp

    import tangents as tg

    def normal(mean, cov):
        return tg.MvNormal(mean, cov, validate=False)

    def structured(m, *fields):
        build = {
            "low rank": tg.LowRankPlusDiagonal,
            "Kronecker": tg.Kronecker,
            "banded precision": lambda bands: tg.Inverse(tg.SymmetricBanded(bands)),
        }
        first, second = (build[name] for name in work.split("/"))
        return tg.kl_divergence(
            normal(m, first(*fields[:2])), normal(fields[2], second(*fields[3:]))
        )

    def filtered(F, Q, H, R, ys):
        def step(p, y):
            p, evidence = p.update(H, y, R, observed=~jnp.isnan(y))
            return p.affine(F, noise=Q), evidence

        return jax.lax.scan(step, normal(0, getattr(tg, work)(jnp.eye(len(F)))), ys)[1]

    return {
        **dict.fromkeys(FILTERS, filtered),
        "kl": lambda m, P, k, Q: tg.kl_divergence(normal(m, P), normal(k, Q)),
        "factor_kl": lambda m, P, k, Q: tg.kl_divergence(
            normal(m, tg.Cholesky(P)), normal(k, tg.Cholesky(Q))
        ),
        "log_prob": lambda m, P, x: normal(m, P).log_prob(x),
        "low-rank log_prob": lambda m, U, d, x: normal(m, tg.LowRankPlusDiagonal(U, d)).log_prob(x),
        "grid": lambda m, A, B, noise, x: normal(
            m, tg.SumOfKroneckers(tg.Kronecker(A, B), tg.ScaledIdentity(noise, len(m)))
        ).log_prob(x),
        "band": lambda m, bands, x: normal(m, tg.Inverse(tg.SymmetricBanded(bands))).log_prob(x),
        "eig": tg.eig,
    }.get(work, structured)


def peer_function(work, dist):
    """NumPyro's and PyTorch's distributions have one interface."""

    def normal(mean, **cov):
        return dist.MultivariateNormal(mean, **cov, validate_args=False)

    def low_rank(*fields):
        return dist.LowRankMultivariateNormal(*fields, validate_args=False)

    return {
        "kl": lambda m, P, k, Q: dist.kl_divergence(
            normal(m, covariance_matrix=P), normal(k, covariance_matrix=Q)
        ),
        "factor_kl": lambda m, P, k, Q: dist.kl_divergence(
            normal(m, scale_tril=P), normal(k, scale_tril=Q)
        ),
        "log_prob": lambda m, P, x: normal(m, covariance_matrix=P).log_prob(x),
        "low rank/low rank": lambda *xs: dist.kl_divergence(low_rank(*xs[:3]), low_rank(*xs[3:])),
    }[work]


def textbook_kl(m, P, k, Q):
    """Two factorisations and two triangular solves. Its first call is the unit for the others."""
    import jax.numpy as jnp
    from jax.scipy.linalg import solve_triangular

    p, q = jnp.linalg.cholesky(P), jnp.linalg.cholesky(Q)
    squares = sum(jnp.sum(solve_triangular(q, x, lower=True) ** 2) for x in (p, m - k))
    return (squares - len(m)) / 2 + jnp.sum(jnp.log(jnp.diag(q) / jnp.diag(p)))


def grid_by_hand():
    """log N(x; m, A ⊗ B + noise I) in plain JAX, with its gradients in closed form."""
    import jax
    import jax.numpy as jnp

    def forward(m, A, B, noise, x):
        (a, U), (b, V) = jnp.linalg.eigh(A), jnp.linalg.eigh(B)
        reciprocals = 1 / (jnp.outer(a, b) + noise)
        rotated = U.T @ (x - m).reshape(len(a), len(b)) @ V
        terms = rotated**2 * reciprocals - jnp.log(reciprocals) + math.log(2 * math.pi)
        return -terms.sum() / 2, (A, B, a, b, U, V, reciprocals, U @ (rotated * reciprocals) @ V.T)

    def backward(saved, ct):
        A, B, a, b, U, V, reciprocals, solved = saved
        in_a = solved @ B @ solved.T - U * (reciprocals @ b) @ U.T
        in_b = solved.T @ A @ solved - V * (a @ reciprocals) @ V.T
        in_noise, in_mean = jnp.sum(solved**2 - reciprocals), ct * solved.ravel()
        return in_mean, ct * in_a / 2, ct * in_b / 2, ct * in_noise / 2, -in_mean

    log_prob = jax.custom_vjp(lambda *args: forward(*args)[0])
    log_prob.defvjp(forward, backward)
    return log_prob


def joseph_filter(F, Q, H, R, ys):
    """The evidence of each step, by Joseph's form in plain JAX. It has no mask and no checks."""
    import jax
    import jax.numpy as jnp

    Q, R, identity = (Q + Q.T) / 2, (R + R.T) / 2, jnp.eye(len(F))

    def step(state, y):
        mean, cov = state
        factor = jnp.linalg.cholesky(H @ cov @ H.T + R)
        gain, surprise = jax.scipy.linalg.cho_solve((factor, True), H @ cov).T, y - H @ mean
        whitened = jax.scipy.linalg.solve_triangular(factor, surprise, lower=True)
        evidence = -(whitened**2 + math.log(2 * math.pi)) / 2 - jnp.log(jnp.diag(factor))
        left = identity - gain @ H
        cov = left @ cov @ left.T + gain @ R @ gain.T
        return (F @ (mean + gain @ surprise), F @ cov @ F.T + Q), evidence.sum()

    return jax.lax.scan(step, (jnp.zeros(len(F)), identity), ys)[1]


def band_by_lapack(m, bands, x):
    """The cost of one factorisation and one solve, `pbtrf` and `pbtrs`."""
    from scipy.linalg import cho_solve_banded, cholesky_banded

    factor = cholesky_banded(bands, lower=True, check_finite=False)
    cho_solve_banded((factor, True), x - m, check_finite=False)
    return factor[0]


def function(library, work):
    if library == "LAPACK":
        return band_by_lapack
    if library == "tangents":
        return tangents_function(work)
    if library == "PyTorch":
        import torch

        return torch.linalg.eig if work == "eig" else peer_function(work, torch.distributions)
    if library == "textbook":
        return textbook_kl
    if library == "by hand":
        return joseph_filter if work in FILTERS else grid_by_hand()
    if library == "JAX":
        from jax.lax.linalg import eig

        return lambda a: eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)
    import numpyro.distributions

    return peer_function(work, numpyro.distributions)
