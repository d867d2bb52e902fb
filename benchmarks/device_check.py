"""Accuracy and speed on whichever device JAX finds, as one table.

The rows of accuracy are a covering set of the sweep, with one for each method that an accelerator
has to itself. The peer for speed is the textbook formula in plain JAX, on the same device.
"""

import argparse
import time
from functools import partial
from statistics import median

import jax
import numpy as np

from benchmarks.speed import HEADLINE
from benchmarks.tables import duration, header, row
from benchmarks.timing import jax_runner
from benchmarks.workloads import Job, function, inputs
from tests.adversarial.measure import BOUND
from tests.adversarial.sweep import rows

DRAWS = 10
# No row starts after this many seconds, so that the check ends within about eight minutes.
LAST_START = 420
SHORT = ["KL of dense to dense", "solve of banded", "log_prob of low_rank"]
COVERING = [
    *SHORT,
    "KL of cholesky to cholesky",
    "KL of low_rank to low_rank",
    "KL of kronecker to kronecker",
    "KL of inverse_sparse to inverse_sparse",
    "KL of low_rank to inverse_banded",
    "variance of inverse_sparse",
    "update: evidence of cholesky",
    "update, exact: covariance of dense",
    "wasserstein2 of dense",
    "log_prob of noisy_grid",
    "job: band of 300 rows: log_prob",
    "job: band of 300 rows: plain solve",
    "job: StateSpace for a level",
    "job: search with Poisson terms and a sparse model",
    "job: best Gaussian for binomial terms and a diagonal model",
]


def accuracy(name):
    worst = next(errors for _, title, errors in rows() if title.startswith(name))(DRAWS)
    return (
        f"{worst.value:.2g} uκ; gradient {worst.gradient:.2g} uκ",
        f"at most {BOUND} uκ",
        worst.passes,
    )


def timed(library, job):
    def once():
        start = time.perf_counter()
        return run()[0], time.perf_counter() - start

    run = jax_runner(function(library, job.work), job)(*inputs(job))
    value, first_call = once()
    return float(value), median(once()[1] for _ in range(5)), first_call


def speed(job):
    value, seconds, first_call = timed("tangents", job)
    ours = f"{duration(seconds)}; first call {duration(first_call)}"
    if job.work != "kl" or job.batch:  # the textbook's two batched factorisations can hang a CPU
        return ours, "", bool(np.isfinite(value))
    with jax.default_matmul_precision("highest"):
        exact, theirs, _ = timed("textbook", job)
    return ours, f"textbook: {theirs / seconds:.2f}× as long", abs(value / exact - 1) < 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a few rows, in under a minute")
    short, start = parser.parse_args().short, time.monotonic()
    jobs = {name: job for name, (job, _) in HEADLINE.items()}
    jobs = {"dense KL, n = 100, float64": Job("kl", 100)} if short else jobs
    checks = {name: partial(speed, job) for name, job in jobs.items()}
    checks |= {name: partial(accuracy, name) for name in (SHORT if short else COVERING)}

    device, verdicts = jax.devices()[0], []
    header(
        f"{device.device_kind} ({device.platform}), JAX {jax.__version__}",
        "check",
        "result",
        "against",
        "verdict",
    )
    for name, check in checks.items():
        jax.config.update("jax_enable_x64", True)  # the oracles need it, and a job may unset it
        *cells, passes = check() if time.monotonic() - start < LAST_START else ("", "", None)
        verdicts.append("not reached" if passes is None else "passed" if passes else "FAILED")
        row(name, *cells, verdicts[-1])
    seconds = time.monotonic() - start
    print(f"\n{verdicts.count('passed')} of {len(verdicts)} passed, in {seconds:.0f} s.")
    raise SystemExit(int(set(verdicts) != {"passed"}))


if __name__ == "__main__":
    main()
