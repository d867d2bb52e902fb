"""Sparse work. The peers factorise the same matrix, and give the value alone."""

import math

import numpy as np
import scipy.sparse

ON_GRIDS = ("Poisson field", "restricted field", "ridged field")
WORK = ("field", "field variances", "InstEval", "REML", *ON_GRIDS)


def field(n):
    side = math.isqrt(n)
    line = scipy.sparse.diags_array([-1, 2.05, -1], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, "csc"), np.random.default_rng(0).normal(size=side**2)


def _evidence(job):
    """That of data at every point of a grid, with its gradient in the parameters."""
    import jax
    import jax.numpy as jnp

    import tangents as tg

    n, side = job.n, math.isqrt(job.n)
    grid = scipy.sparse.linalg.LaplacianNd((side, side), boundary_conditions="neumann")
    G, y = tg.SparseSymmetric.from_matrix(-grid.tosparse()), np.random.default_rng(0).poisson(2, n)

    def evidence(x, y):
        if job.work == "restricted field":
            p = tg.MvNormal.from_precision(0, tg.Intrinsic(x[0] * G, np.ones(n))).restrict(
                np.ones((1, n))
            )
        else:
            p = tg.MvNormal.from_precision(0, x[0] * G + tg.ScaledIdentity(0.1, n))
        if job.work == "Poisson field":
            return p.laplace(None, lambda eta: y * (eta + x[1]) - jnp.exp(eta + x[1]))[1]
        return p.update(None, y, tg.ScaledIdentity(x[1], n))[1]

    return jax.value_and_grad(evidence), [np.ones(2), y.astype(float)]


def _reml(rows, groups=6):
    """The restricted likelihood of an intercept and a few groups, with its gradient."""
    import jax

    import tangents as tg

    design = np.column_stack([np.ones(rows), np.eye(groups)[np.arange(rows) % groups]])
    H = tg.SparseMatrix.from_matrix(design)

    def evidence(variances, y):
        cov = tg.BlockDiagonal([tg.Flat(1), tg.ScaledIdentity(variances[0], groups)])
        return tg.MvNormal(0, cov).update(H, y, tg.ScaledIdentity(variances[1], rows))[1]

    return jax.value_and_grad(evidence), [np.ones(2), np.random.default_rng(0).normal(size=rows)]


def _ours(job):
    import jax

    import tangents as tg

    jax.config.update("jax_enable_x64", True)
    if job.work == "InstEval":
        from examples.mixed_models import ratings

        y, X, Z, _ = ratings()
        Z = tg.SparseMatrix.from_matrix(Z)

        def run(variances, y):
            prior = tg.MvNormal(0, tg.Diagonal(variances))
            return [prior.update(Z, y, tg.ScaledIdentity(1, len(y)))[1]]

        args = [np.ones(Z.shape[1]), np.asarray(y - X @ np.linalg.lstsq(X, y)[0], float)]
    elif job.work == "REML":
        run, args = _reml(job.n)
    elif job.work in ON_GRIDS:
        run, args = _evidence(job)
    else:
        precision, x = field(job.n)
        args = [0 * x, tg.SparseSymmetric.from_matrix(precision), x]

        def value(mean, precision, x):
            p = tg.MvNormal.from_precision(mean, precision)
            return p.log_prob(x) if job.work == "field" else p.variance()

        def run(*args):
            both = jax.value_and_grad(value, (0, 1, 2))
            return jax.tree.leaves((both if job.mode == "gradient" else value)(*args))

    run, args = jax.jit(run), jax.device_put(args)
    return lambda: jax.block_until_ready(run(*args))


def _factorised(library, A):
    """The log-determinant, and a function that solves."""
    if library == "CHOLMOD":
        from sksparse.cholmod import cholesky

        factor = cholesky(scipy.sparse.csc_matrix(A))
        return factor.logdet(), factor
    from scipy.sparse.linalg import splu

    lu = splu(A, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return np.log(lu.U.diagonal()).sum(), lu.solve


def _theirs(library, job):
    if job.work != "InstEval":
        precision, x = field(job.n)
        rest = x @ precision @ x + len(x) * math.log(2 * math.pi)
        return lambda: [(_factorised(library, precision)[0] - rest) / 2]
    from examples.mixed_models import ratings

    y, X, Z, _ = ratings()
    residual = y - X @ np.linalg.lstsq(X, y)[0]
    precision, pull = (Z.T @ Z + scipy.sparse.eye_array(Z.shape[1])).tocsc(), Z.T @ residual

    def evidence():
        logdet, solve = _factorised(library, precision)
        squares = residual @ residual - pull @ solve(pull)
        return [-(logdet + squares + len(y) * math.log(2 * math.pi)) / 2]

    return evidence


def prepare(library, job):
    return _ours(job) if library == "tangents" else _theirs(library, job)
