"""Speed and memory, as ratios to peers in one run."""

import argparse
import itertools
import os
import platform
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import spatial
from benchmarks.growth import TYPES
from benchmarks.series import PROCESSES
from benchmarks.sweep import sweep
from benchmarks.tables import duration, header, row
from benchmarks.timing import Workers, check_agreement
from benchmarks.variational import MODELS, RATES, descent
from benchmarks.whole import JOBS, plane_fit, seconds_and_maximum
from benchmarks.workloads import FILTERS, STEPS, Job

PEERS = ("PyTorch", "NumPyro")
HEADLINE = {
    "dense KL, n = 1024, float64": (Job("kl", 1024), PEERS),
    "dense KL, n = 1024, float32": (Job("kl", 1024, "float32"), PEERS),
    "dense log_prob, n = 1024, float64": (Job("log_prob", 1024), PEERS),
    "low-rank KL, n = 100,000, rank 16, float64": (Job("low rank/low rank", 10**5), PEERS[:1]),
    "100,000 KLs of size 3, float32": (Job("kl", 3, "float32", (10**5,)), PEERS),
    "10,000 KLs of size 8, float32": (Job("kl", 8, "float32", (10**4,)), PEERS),
}
FIRST_CALLS = {
    "dense KL, n = 200": Job("kl", 200),
    "dense KL, n = 1024": Job("kl", 1024),
    "10,000 KLs of size 8": Job("kl", 8, batch=(10**4,)),
    "low-rank log_prob, n = 1000, rank 5": Job("low-rank log_prob", 1000, width=5),
    "KL of two such": Job("low rank/low rank", 1000, width=5),
    "KL of two Kronecker products, 20 × 30": Job("Kronecker/Kronecker", 600, width=20),
    "a filter of single steps from a Cholesky, 4 states": Job("Cholesky", 4),
    "StateSpace.log_prob, 4 states, dense noise on 2": Job(
        "series, dense noise", STEPS, batch=(4, 2)
    ),
    "REML with an intercept and six groups": Job("REML", 30),
    "log_prob of a 50 × 50 field": Job("field", 50**2),
    "its laplace with Poisson terms": Job("Poisson field", 50**2),
    "log_prob of a 316 × 316 field": Job("field", 316**2),
    "variational of 1,000 binary outcomes under a Matérn process": Job(
        "variational: binary outcomes under a Matérn process", 1000
    ),
}
TRAINING = {
    "128 of low rank, n = 32, rank 4": "low-rank step",
    "a Kronecker product of two factors of size 64": "Kronecker step",
    "32 posteriors of a chain of 100 blocks of size 8": "chain step",
}
STATE_SIZES = [(2, 1), (4, 1), (8, 4), (13, 1), (32, 16)]
BANDS = [(10**6, 1), (10**6, 4), (10**5, 16), (10**4, 100), (90_000, 300)]
SPARSE = {
    "log_prob, 316 × 316 grid": Job("field", 316**2, mode="value"),
    "the same with every gradient": Job("field", 316**2),
    "all its variances": Job("field variances", 316**2, mode="value"),
    "1000 × 1000, with every gradient": Job("field", 1000**2),
    "InstEval's evidence": Job("InstEval", 4114, mode="value"),
}
AT_SCALE = [
    ("Toeplitz", 20_000, "SciPy"),
    ("Vecchia", 10**5, "GPBoost"),
    ("grid with gaps", 200**2, "GPyTorch"),
    ("counts with effects", 10**5, "counts"),
]
PAIRS = [
    "low rank/low rank",
    "low rank/Kronecker",
    "low rank/banded precision",
    "Kronecker/Kronecker",
]


def compare(workers, job, peers, **options):
    """Our timing, and a cell for each peer."""
    ours, *others = workers.time(["tangents", *peers], job, **options)
    cells = []
    for theirs in others:
        if theirs is None:
            cells.append("timed out")
            continue
        check_agreement(job, ours, theirs)
        cells.append(f"{theirs.seconds[0] / ours.seconds[0]:.2f}× ({duration(theirs.seconds[0])})")
    return ours, cells


def headline():
    header("Value and every gradient", "work", "tangents", "first call", *PEERS)
    for name, (job, peers) in HEADLINE.items():
        with Workers() as workers:
            ours, cells = compare(workers, job, peers)
        row(name, duration(ours.seconds[0]), duration(ours.first_call), *[*cells, "no rule"][:2])


def first_calls():
    def seconds(library, job):
        with Workers() as workers:
            return workers.time([library], job, turns=1, budget=0)[0].first_call

    header("First calls, with every gradient", "work", "time", "over the textbook KL's at n = 200")
    for name, job in FIRST_CALLS.items():
        pairs = [(seconds("tangents", job), seconds("textbook", Job("kl", 200))) for _ in range(3)]
        ours, unit = map(median, zip(*pairs, strict=True))
        row(name, duration(ours), f"{ours / unit:.1f}×")


def eager():
    header("Without jit, n = 5", "work", "tangents", "NumPyro")
    with Workers() as workers:
        for work, mode in itertools.product(("kl", "log_prob"), ("eager value", "eager gradient")):
            ours, cells = compare(workers, Job(work, 5, mode=mode), ["NumPyro"])
            row(f"{work}, {mode}", duration(ours.seconds[0]), *cells)


def training():
    title = "A sample and the KL to the prior, with every gradient, in float32"
    header(title, "q", "tangents", "first call", "ours over the same by hand")
    for name, work in TRAINING.items():
        with Workers() as workers:
            job = Job(work, 0, "float32")
            ours, theirs = workers.time(["tangents", "by hand"], job)
        check_agreement(job, ours, theirs)
        row(name, *_costs(ours)[:2], _times_as_long(ours, theirs))


def scale():
    sizes = (10**4, 10**5, 10**6)
    header(
        "Structured KL and every gradient: time, peak memory", "p/q", *(f"n = {n:,}" for n in sizes)
    )
    for pair in PAIRS:
        cells = []
        for n in sizes:
            with Workers() as workers:  # a new process, so that the peak is this job's
                (ours,) = workers.time(["tangents"], Job(pair, n), turns=3, budget=0.2)
            cells.append(f"{duration(ours.seconds[0])}, {ours.peak_gib:.2f} GiB")
        row(pair, *cells)


def grid():
    title = "SumOfKroneckers: log_prob and every gradient, float64"
    header(title, "grid", "tangents", "first call", "peak memory", "by hand in JAX")
    for side in (200, 1000):
        with Workers() as workers:
            ours, cells = compare(workers, Job("grid", side**2), ["by hand"])
        times = map(duration, (ours.seconds[0], ours.first_call))
        row(f"{side} × {side}", *times, f"{ours.peak_gib:.2f} GiB", *cells)


def filters():
    title = f"A Kalman filter over {STEPS:,} steps: the evidence and every gradient, float64"
    header(title, "state", "size", "tangents", "first call", "Joseph's form in JAX")
    for state, n in itertools.product(FILTERS, (2, 8, 32)):
        with Workers() as workers:
            ours, cells = compare(workers, Job(state, n), ["by hand"], turns=3)
        row(state, n, duration(ours.seconds[0]), duration(ours.first_call), *cells)


def series():
    title = f"StateSpace over {STEPS:,} steps in float64: our time over statsmodels'"
    header(title, "state, observed", "log_prob, every gradient", "over the value", "smooth", "over")
    for sizes in STATE_SIZES:
        cells = []
        for work in ("series", "smoother"):
            with Workers() as workers:
                ours, theirs = workers.time(
                    ["tangents", "statsmodels"], Job(work, STEPS, batch=sizes), turns=3
                )
            cells += [duration(ours.seconds[0]), _times_as_long(ours, theirs)]
        row(sizes, *cells)
    header("A million steps with 4 states, and every gradient", "time", "first call", "peak memory")
    with Workers() as workers:
        row(*_costs(*workers.time(["tangents"], Job("series", 10**6, batch=(4, 1)), turns=1)))
    peers = ["tinygp", "dynamax", "celerite2"]
    title = "A Gaussian process at 100,000 times, with its gradient: our time over a peer's"
    header(title, "kernel", "tangents", "first call", "peak memory", *peers)
    for work, count in zip(PROCESSES, (3, 2), strict=True):
        with Workers() as workers:
            ours, *others = workers.time(["tangents", *peers[:count]], Job(work, 10**5), turns=3)
        row(work, *_costs(ours), *[*(_times_as_long(ours, x) for x in others), "has no kernel"][:3])


def bands():
    title = "A banded precision: log_prob and every gradient, over LAPACK's time for the value"
    header(title, "n", "bandwidth", "tangents", "first call", "peak memory", "ours over LAPACK's")
    for n, width in BANDS:
        with Workers() as workers:
            job = Job("band", n, width=width)
            ours, theirs = workers.time(["tangents", "LAPACK"], job, turns=3)
        row(f"{n:,}", width, *_costs(ours), _times_as_long(ours, theirs))


def sparse():
    peers = ["splu", *["CHOLMOD"] * bool(find_spec("sksparse"))]
    title = "Sparse precisions in float64: our time over a peer's for the value alone"
    header(title, "work", "tangents", "first call", "peak memory", *peers)
    for name, job in SPARSE.items():
        with Workers() as workers:
            ours, *others = workers.time(["tangents", *peers], job, turns=1 if job.n > 10**5 else 3)
        for theirs in others if job.work != "field variances" else []:
            check_agreement(job, ours._replace(sample=ours.sample[:1]), theirs)
        row(name, *_costs(ours), *(_times_as_long(ours, theirs) for theirs in others))
    header("A restricted 200 × 200 field: the evidence and its gradient", "time", "over a ridge's")
    with Workers() as first, Workers() as second:
        (ours,) = first.time(["tangents"], Job("restricted field", 200**2), turns=3)
        (ridged,) = second.time(["tangents"], Job("ridged field", 200**2), turns=3)
    row(duration(ours.seconds[0]), _times_as_long(ours, ridged))


def whole_fits():
    """It needs R, with conda-forge's `r-lme4` and `r-glmmtmb`."""
    header("Whole processes, to a table with errors", "job", "tangents", "peer", "ours over its")
    for job, (arguments, peer, command) in JOBS.items():
        commands = [[sys.executable, *arguments], *[command] * bool(shutil.which(command[0]))]
        turns = [list(map(seconds_and_maximum, commands)) for _ in range(3)]
        (ours, maximum), *others = np.median(turns, axis=0)
        if any(abs(maximum - expected) > 1e-3 for _, expected in others):
            raise SystemExit(f"The maxima of {job} disagree: {turns}")
        cells = [f"{ours / theirs:.2f}× ({duration(theirs)})" for theirs, _ in others]
        row(job, duration(ours), peer, *cells or ["R is not installed"])


def at_scale():
    def timed(job, *libraries):
        with Workers() as workers:
            return workers.time(libraries or ["tangents"], job, turns=3)

    unit = timed(Job("kl", 200), "textbook")[0].first_call
    title = "Covariances at scale, with every gradient. The peers of the first two give no gradient"
    columns = "tangents", "first call", "peak memory", "first call, over the textbook KL's"
    header(title, "work", *columns, "ours over the peer's", "n", "growth from a tenth of that")
    for work, n, peer in AT_SCALE:
        if peer in spatial.WORK:
            (ours,), (theirs,) = timed(Job(work, n)), timed(Job(peer, n))
        else:
            ours, theirs = timed(Job(work, n), "tangents", peer)
        if peer == "GPBoost" and abs(ours.sample[0] / theirs.sample[0] - 1) > 1e-9:
            raise SystemExit(f"The likelihoods disagree: {ours.sample[0]}, {theirs.sample[0]}")
        growth = ours.seconds[0] / timed(Job(work, n // 10))[0].seconds[0]
        cells = f"{ours.first_call / unit:.1f}×", f"{_times_as_long(ours, theirs)} of {peer}"
        row(work, *_costs(ours), *cells, f"{n:,}", f"{growth:.0f}×")

    header("The grid's log-density: root mean square error over five seeds", "library", "error")
    # A worker inherits this process's peak memory, so the large array is made in another.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        exact = pool.submit(spatial.exact_on_grid, 200**2).result()
    for library in ("tangents", "GPyTorch"):
        with Workers() as workers:
            jobs = [Job("grid with gaps", 200**2, width=seed) for seed in range(5)]
            found = [workers.time([library], job, turns=1, budget=0)[0].sample[0] for job in jobs]
        row(library, f"{np.sqrt(np.mean((np.array(found) - exact) ** 2)):.1f}")

    header("A whole fit to 100,000 points of a plane", "library", "time", "peak memory", "maximum")
    for library in ("tangents", "GPBoost"):
        seconds, peak, maximum = plane_fit(library, 10**5)
        row(library, duration(seconds), f"{peak:.2f} GiB", f"{maximum:.1f}")


def variational():
    title = "variational with its gradient, in float64, and the same over laplace's"
    header(
        title, "model", "time", "first call", "peak memory", "over: time", "first call", "memory"
    )
    for model, n in MODELS.items():
        with Workers() as first, Workers() as second:
            (ours,) = first.time(["tangents"], Job(f"variational: {model}", n), turns=3)
            (mode,) = second.time(["tangents"], Job(f"laplace: {model}", n), turns=3)
        ratios = ours.first_call / mode.first_call, ours.peak_gib / mode.peak_gib
        row(
            f"{model}, n = {n:,}",
            *_costs(ours),
            _times_as_long(ours, mode),
            *(f"{x:.2f}×" for x in ratios),
        )

    title = "From a low-rank q to a KL of 1e-3, at n = 1000 and rank 5"
    header(title, "optimiser", "best rate", "steps", "time", "first call")
    for name in RATES:
        rate, steps, *seconds = descent(name)
        row(name, rate, steps, *map(duration, seconds))


def growth():
    title = "Ten times the size: log_prob with every gradient, the variances and a sample"
    header(title, "type", "dimension", "time", "grows by", "arithmetic grows by", "first call")
    for name, dimensions in TYPES.items():
        usual = {key: size for key, (size, _) in dimensions.items()}
        jobs = [usual, *(usual | {key: 10 * size} for key, size in usual.items())]
        with Workers() as workers:
            small, *large = (
                workers.time(["tangents"], Job(name, 0, sizes=(*x.values(),)), turns=1)[0]
                for x in jobs
            )
        for (key, (size, power)), timing in zip(dimensions.items(), large, strict=True):
            factors = (f"{x:.0f}×" for x in (timing.seconds[0] / small.seconds[0], 10**power))
            time, first_call, _ = _costs(timing)
            row(name, f"{key} = {10 * size:,}", time, *factors, first_call)


def _costs(timing):
    return duration(timing.seconds[0]), duration(timing.first_call), f"{timing.peak_gib:.2f} GiB"


def _times_as_long(ours, theirs):
    return f"{ours.seconds[0] / theirs.seconds[0]:.2f}× ({duration(theirs.seconds[0])})"


def eig():
    header("eig, with both outputs used", "work", "tangents", "PyTorch", "JAX")
    cases = [*itertools.product(["backward"], (10, 100, 1000)), ("gradient", 1000)]
    with Workers() as workers:
        for (mode, n), dtype in itertools.product(cases, ("float64", "complex128")):
            job = Job("eig", n, dtype, mode=mode)
            ours, cells = compare(workers, job, ["PyTorch", "JAX"], turns=3)
            passes = "backward alone" if mode == "backward" else "both passes"
            row(f"{passes}, n = {n}, {dtype}", duration(ours.seconds[0]), *cells)


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ", ".join(f"{p} {version(p)}" for p in ("jax", "numpyro", "torch"))
    print(f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores, CPU only")
    print(f"Python {platform.python_version()}, {packages}")


def main():
    functions = (
        headline,
        first_calls,
        eager,
        training,
        scale,
        grid,
        bands,
        sparse,
        whole_fits,
        at_scale,
        filters,
        series,
        variational,
        growth,
        eig,
        sweep,
    )
    sections = {f.__name__: f for f in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {list(sections)}")
    chosen = parser.parse_args().sections or sections
    if unknown := set(chosen) - set(sections):
        parser.error(f"unknown sections {sorted(unknown)}: choose from {list(sections)}")
    os.environ["JAX_PLATFORMS"] = "cpu"  # where PyTorch's tensors are
    describe_machine()
    for name in chosen:
        sections[name]()


if __name__ == "__main__":
    main()
