"""Covariances at scale, each beside the library that its users would otherwise take.

`python -m benchmarks.spatial LIBRARY N` runs the whole fit of a process on the plane.
"""

import math
import sys

import numpy as np
import scipy

WORK = ("Toeplitz", "Vecchia", "grid with gaps", "counts", "counts with effects")
NEIGHBOURS, NOISE, PROBES = 20, 0.1, 2


def series(n):
    lags = np.arange(n) / 30
    return (1 + lags) * np.exp(-lags) + NOISE * (lags == 0), np.random.default_rng(0).normal(size=n)


def plane(n):
    """Points of the unit square, and a rough field with noise, made of random waves."""
    rng = np.random.default_rng(0)
    points, y = rng.uniform(size=(n, 2)), NOISE**0.5 * rng.normal(size=n)
    for wave in 20 * rng.normal(size=(1000, 2)) / np.sqrt(rng.chisquare(3, (1000, 1))):
        y += np.cos(points @ wave + rng.uniform(0, 2 * np.pi)) / 500**0.5
    return points, y


def grid(n):
    """The distances along one side, a field, and a mask that hides a fifth of it."""
    rng, line = np.random.default_rng(0), np.arange(math.isqrt(n), dtype=float)
    y = np.outer(np.sin(line / 9), np.cos(line / 7)).ravel()
    return (
        np.abs(line[:, None] - line),
        y + NOISE**0.5 * rng.normal(size=len(y)),
        rng.uniform(size=len(y)) > 0.2,
    )


def _along_side(distances, length, exp):
    return (1 + distances / length) * exp(-distances / length)


def exact_on_grid(n):
    """The grid's log-density, by a dense matrix of the missing cells."""
    distances, y, seen = grid(n)
    values, vectors = np.linalg.eigh(_along_side(distances, 5, np.exp))
    side, (rows, columns) = len(values), np.divmod(np.flatnonzero(~seen), len(values))
    spectrum = np.outer(values, values) + NOISE
    pairs = (vectors[:, None] * vectors[None]).reshape(-1, side)
    hidden = (pairs @ (1 / spectrum)).reshape(side, side, side)
    block = np.vstack(
        [vectors[columns[rows == i]] @ (hidden[i][rows] * vectors[columns]).T for i in range(side)]
    )
    y = np.where(seen, y, 0)
    solved = (
        vectors @ (vectors.T @ y.reshape(side, side) @ vectors / spectrum) @ vectors.T
    ).ravel()
    factor = scipy.linalg.cholesky(block, lower=True, overwrite_a=True)
    removed = scipy.linalg.solve_triangular(factor, solved[~seen], lower=True)
    logdet = np.log(spectrum).sum() + 2 * np.log(np.diag(factor)).sum()
    return -(y @ solved - removed @ removed + logdet + seen.sum() * np.log(2 * np.pi)) / 2


def _ours(job):
    import jax
    import jax.numpy as jnp

    import tangents as tg
    from tangents.processes import Matern, Vecchia

    jax.config.update("jax_enable_x64", True)
    n, rng = job.n, np.random.default_rng(0)
    if job.work == "Toeplitz":
        args = [series(n)]

        def value(given):
            return tg.MvNormal(0, tg.Toeplitz(given[0])).log_prob(given[1])

    elif job.work == "Vecchia":
        points, y = plane(n)
        near, args = Vecchia(points, NEIGHBOURS, order=np.arange(n)), [np.array([NOISE, 1, 0.1]), y]

        def value(x, y):
            cov = near.covariance(Matern(1.5, x[1], x[2]), tg.ScaledIdentity(x[0], n))
            return tg.MvNormal(0, cov).log_prob(y)

    elif job.work == "grid with gaps":
        distances, y, seen = grid(n)
        args = [np.array([NOISE, 5, 5]), y, seen]

        def value(x, y, seen):
            K = tg.Kronecker(*(_along_side(distances, length, jnp.exp) for length in x[1:]))
            S = tg.Sum(K, tg.ScaledIdentity(x[0], len(y)))
            S = tg.Estimated(S, error=1e4, probes=PROBES, seed=job.width)
            return tg.MvNormal(0, S).log_prob(y, observed=seen)

    else:
        times, X = rng.exponential(0.3, n).cumsum(), rng.normal(size=(n, 5))
        args = [np.ones(2), times, rng.poisson(np.exp(np.sin(times) + X.sum(1) / 10)) * 1.0]
        H = scipy.sparse.hstack([X, scipy.sparse.eye_array(n)]) if "effects" in job.work else None
        args.append(None if H is None else tg.SparseMatrix.from_matrix(H))

        def value(x, times, y, H):
            K = Matern(1.5, x[0], x[1]).covariance(times)
            p = tg.MvNormal(0, K if H is None else tg.BlockDiagonal([tg.Flat(5), K]))
            return p.laplace(H, lambda eta: y * eta - jnp.exp(eta), dense=False)[1]

    run, args = jax.jit(jax.value_and_grad(value)), jax.device_put(args)
    return lambda: jax.tree.leaves(jax.block_until_ready(run(*args)))


def _gpboost(points, order):
    import gpboost

    return gpboost.GPModel(
        gp_coords=points,
        cov_function="matern",
        cov_fct_shape=1.5,
        gp_approx="vecchia",
        num_neighbors=NEIGHBOURS,
        vecchia_ordering=order,
    )


def _gpytorch(job):
    """Its own way with gaps: a masked operator, with its default settings."""
    import gpytorch
    import torch
    from linear_operator import operators

    distances, y, seen = map(torch.tensor, grid(job.n))

    def run():
        torch.manual_seed(job.width)
        x = torch.tensor([NOISE, 5, 5], dtype=torch.float64, requires_grad=True)
        K = operators.KroneckerProductLinearOperator(
            *(_along_side(distances, length, torch.exp) for length in x[1:])
        )
        S = operators.MaskedLinearOperator(K, seen, seen).add_diagonal(x[0])
        value = gpytorch.distributions.MultivariateNormal(0 * y[seen], S).log_prob(y[seen])
        return [value, *torch.autograd.grad(value, x)]

    return run


def prepare(library, job):
    """For the grid, the job's `width` is the seed of the probes."""
    if library == "SciPy":
        given = series(job.n)
        return lambda: [scipy.linalg.solve_toeplitz(*given)]
    if library == "GPBoost":
        points, y = plane(job.n)
        model = _gpboost(points, "none")
        return lambda: [-model.neg_log_likelihood(np.array([NOISE, 1, 0.1]), y)]
    return _gpytorch(job) if library == "GPyTorch" else _ours(job)


def whole_fit(library, n):
    """Prints the seconds from the data to the estimates and their errors, and the maximum."""
    import resource
    import time

    points, y = plane(n)
    start = time.perf_counter()
    if library == "GPBoost":
        model = _gpboost(points, "random").fit(y)
        table, value = model.get_cov_pars(std_err=True), -model.get_current_neg_log_likelihood()
    else:
        import tangents as tg
        from tangents.processes import Matern, Vecchia

        near = Vecchia(points, NEIGHBOURS)
        guess = Matern(1.5, y.var() / 2, 0.2), tg.ScaledIdentity(y.var() / 2, n)
        table = tg.fit(lambda p, y: tg.MvNormal(0, near.covariance(*p)).log_prob(y), guess, y)
        value = table.value
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{table}\n{time.perf_counter() - start} {peak} {value}")


if __name__ == "__main__":
    whole_fit(sys.argv[1], int(sys.argv[2]))
