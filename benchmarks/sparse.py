"""Sparse work. The peers factorise the same matrix, and give the value alone."""

import math

import numpy as np
import scipy.sparse

WORK = ("field", "field variances", "InstEval")


def field(n):
    side = math.isqrt(n)
    line = scipy.sparse.diags_array([-1, 2.05, -1], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, "csc"), np.random.default_rng(0).normal(size=side**2)


def _ours(job):
    import jax

    import tangents as tg

    jax.config.update("jax_enable_x64", True)
    if job.work == "InstEval":
        from examples.mixed_models import insteval

        log_likelihood, start = insteval()
        start["log_deviations"] *= 0
        run, args = lambda x: [log_likelihood(**x)], [start]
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
    from examples.mixed_models import indicators, ratings

    y, X, groups = ratings()
    Z, y = scipy.sparse.hstack(list(map(indicators, groups))), np.asarray(y, float)
    residual = y - X @ np.linalg.lstsq(X, y)[0]
    precision, pull = (Z.T @ Z + scipy.sparse.eye_array(Z.shape[1])).tocsc(), Z.T @ residual

    def evidence():
        logdet, solve = _factorised(library, precision)
        squares = residual @ residual - pull @ solve(pull)
        return [-(logdet + squares + len(y) * math.log(2 * math.pi)) / 2]

    return evidence


def prepare(library, job):
    return _ours(job) if library == "tangents" else _theirs(library, job)
