"""Errors of the value and the gradient, in machine epsilons u, beside NumPyro and PyTorch.

Each figure is the worst over the draws, against an exact answer for the same rounded inputs.
"""

import itertools
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

import tangents as tg
from benchmarks import oracles
from benchmarks.tables import header, row
from benchmarks.timing import as_numpy, runner
from benchmarks.workloads import Job

DISTANCES = (1e-6, 1e-4, 1e-2, 0.3, 1, 1e3)
DTYPES = ("float32", "float64")
WORST_CONDITION = {"float32": 1e5, "float64": 1e12}
EXTREME_SCALE = {"float32": 1e23, "float64": 1e293}


class Case(NamedTuple):
    form: str
    n: int
    dtype: str
    condition: float = 10
    scale: float = 1
    kernel: bool = False

    @property
    def bound(self):
        if self.condition <= 10:
            return np.array([50, 100])
        return np.full(
            2, 10 * self.condition if self.form == "dense" else 100 * self.condition**0.5
        )

    def draws(self, count, distances=DISTANCES):
        rng = np.random.default_rng(0)
        make = oracles.kernel_matrix if self.kernel else oracles.conditioned
        for distance, _ in itertools.product(distances, range(count)):
            yield oracles.draw_pair(
                rng, self.form, self.n, distance, self.dtype, self.condition, self.scale, make
            )


def has_oracle(case):
    """Large float64 cases need extended precision, which can check only the looser bounds."""
    if case.n <= oracles.EXACT_UP_TO:
        return True
    if case.form == "diagonal" or case.scale != 1:
        return False
    return case.dtype == "float32" or (case.condition > 10 and oracles.HAS_EXTENDED)


def cases(sizes):
    for form, n, dtype in itertools.product(("dense", "cholesky", "diagonal"), sizes, DTYPES):
        scales = (1, 1 / EXTREME_SCALE[dtype], EXTREME_SCALE[dtype])
        found = [Case(form, n, dtype, scale=scale) for scale in scales]
        if form != "diagonal":
            found += [Case(form, n, dtype, WORST_CONDITION[dtype], kernel=k) for k in (False, True)]
        yield from filter(has_oracle, found)


@jax.jit
def our_kl(p, q):
    value, gradients = jax.value_and_grad(tg.kl_divergence, (0, 1))(p, q)
    return [value, *jax.tree.leaves(gradients)]


def ours(form, p_mean, p, q_mean, q):
    wrap = {"dense": tg.PDMat, "cholesky": tg.Cholesky, "diagonal": tg.Diagonal}[form]
    return our_kl(*(tg.MvNormal(m, wrap(A), validate=False) for m, A in ((p_mean, p), (q_mean, q))))


@cache
def peer(library, form):
    # The job's dtype only turns JAX's float64 on; the arrays keep their own.
    prepare = runner(library, Job("factor_kl" if form == "cholesky" else "kl", 0))
    read = {"dense": np.asarray, "cholesky": np.tril, "diagonal": np.diag}[form]

    def run(*args):
        square = [np.diag(x) if form == "diagonal" and i % 2 else x for i, x in enumerate(args)]
        results = map(as_numpy, prepare(*square)())
        return [read(x) if x.ndim == 2 else x for x in results]

    return run


def worst_errors(case, count, peers=(), distances=DISTANCES):
    """A row for us and for each peer: the errors of the value and of the gradient."""
    table = []
    for args in case.draws(count, distances):
        results = [ours(case.form, *args), *(peer(library, case.form)(*args) for library in peers)]
        exact = oracles.exact_kl(case.form, *args)
        table.append([oracles.errors(result, exact, case.dtype) for result in results])
    return np.max(table, axis=0)


@jax.jit
def our_log_prob(*args):
    value, gradients = jax.value_and_grad(lambda m, A, x: tg.MvNormal(m, A).log_prob(x), (0, 1, 2))(
        *args
    )
    return [value, *gradients]


def log_prob_errors(case, count):
    """A row for us, and one for SciPy's `cho_solve`."""
    table = []
    for x, _, mean, cov in case.draws(count, [1]):
        exact = oracles.exact_log_prob(mean, cov, x)
        results = our_log_prob(mean, cov, x), oracles.log_prob_by_scipy(mean, cov, x)
        table.append([oracles.errors(result, exact, case.dtype) for result in results])
    return np.max(table, axis=0)


def structured_covariances(rng, dtype, n=12):
    """One of each structure, then two whose low-rank part is 10⁴ times their diagonal."""

    def spd(m, *batch):
        return np.reshape(
            [oracles.conditioned(rng, m, 3) for _ in np.ndindex(batch)], (*batch, m, m)
        )

    bands = np.vstack([rng.uniform(1, 2, n), rng.uniform(-0.2, 0.2, (2, n))])
    factor, diag = rng.normal(size=(n, 2)) / n**0.5, rng.uniform(0.5, 1, n)
    plain = [tg.PDMat(spd(n)), tg.Diagonal(diag), tg.LowRankPlusDiagonal(factor, diag)]
    plain += [
        tg.Kronecker(spd(3), spd(n // 3)),
        tg.BlockDiagonal(spd(3, n // 3)),
        tg.SymmetricBanded(bands),
    ]
    groups = plain, [tg.LowRankPlusDiagonal(100 * factor, diag)]
    return [jax.tree.map(lambda x: x.astype(dtype), [*g, *map(tg.Inverse, g)]) for g in groups]


@jax.jit
def dense_in_float64(A):
    return tg.to_dense(jax.tree.map(lambda x: x.astype(float), A))


def absolute_error(P, Q):
    """The error of KL over u (n + KL), and the value, for float32 covariances."""
    value = float(tg.kl_divergence(tg.MvNormal(0, P), tg.MvNormal(0, Q)))
    p, q = (np.asarray(dense_in_float64(A)) for A in (P, Q))
    exact = (
        np.trace(np.linalg.solve(q, p)) - len(p) + np.linalg.slogdet(q)[1] - np.linalg.slogdet(p)[1]
    ) / 2
    return abs(value - exact) / (np.finfo("float32").eps * (len(p) + exact)), value


def describe(case):
    kind = "kernel" if case.kernel else "random" if case.scale == 1 else f"× {case.scale:.0e}"
    return case.form, case.n, case.dtype, f"{case.condition:.0e}", kind


def cell(pair):
    return " / ".join(f"{x:.1e}" if not x < 1000 else f"{x:.1f}" for x in pair)


def main(count=20):
    jax.config.update("jax_enable_x64", True)
    columns, peers, missed = ("form", "n", "dtype", "κ", "matrices"), ("NumPyro", "PyTorch"), 0
    header("KL: value / gradient, in u", *columns, "bound", "tangents", *peers)
    for case in cases(sizes=(3, 8, 100, 300)):
        slow_oracle = case.n == 300 and case.dtype == "float64"
        table = worst_errors(case, count // 5 if slow_oracle else count, peers)
        missed += not np.all(table[0] <= case.bound)
        row(*describe(case), cell(case.bound), *map(cell, table))
    header("log_prob: value / gradient, in u", *columns, "tangents", "cho_solve")
    for case in cases(sizes=(3, 8, 100, 300)):
        if case.form == "dense" and case.scale == 1:
            table = log_prob_errors(case, count)
            missed += not np.all(table[0] <= 10 * table[1])
            row(*describe(case), *map(cell, table))
    if missed:
        raise SystemExit(f"{missed} rows are outside their bounds.")


if __name__ == "__main__":
    main()
