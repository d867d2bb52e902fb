"""Speed and memory, as ratios to peers in one run. Above 1, tangents is faster."""

import argparse
import itertools
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.timing import Workers
from benchmarks.workloads import Job

PEERS = ("PyTorch", "NumPyro")
HEADLINE = {
    "dense KL, n = 1024, float64": (Job("kl", 1024), PEERS),
    "dense KL, n = 1024, float32": (Job("kl", 1024, "float32"), PEERS),
    "dense log_prob, n = 1024, float64": (Job("log_prob", 1024), PEERS),
    "low-rank KL, n = 100,000, rank 16, float64": (Job("low rank/low rank", 10**5), PEERS[:1]),
    "100,000 KLs of size 3, float32": (Job("kl", 3, "float32", (10**5,)), PEERS),
    "10,000 KLs of size 8, float32": (Job("kl", 8, "float32", (10**4,)), PEERS),
}
PAIRS = [
    "low rank/low rank",
    "low rank/Kronecker",
    "low rank/banded precision",
    "Kronecker/Kronecker",
]
SWEEP_SIZES = (2, 3, 5, 8, 16, 50, 128, 300, 1000, 2048)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def check_agreement(job, ours, theirs):
    tolerance = 1e-3 if job.dtype == "float32" else 1e-7
    for a, b in zip(ours.sample, theirs.sample, strict=True):
        if not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
            raise SystemExit(f"The libraries disagree on {job}: {a[:4]} and {b[:4]}")


def compare(workers, job, peers):
    """Our timing, and a cell for each peer."""
    (ours,), cells = workers.time("tangents", job), []
    for peer in peers:
        (theirs,) = workers.time(peer, job)
        if theirs:
            check_agreement(job, ours, theirs)
        cells.append(
            f"{theirs.seconds / ours.seconds:.2f}× ({duration(theirs.seconds)})"
            if theirs
            else "timed out"
        )
    return ours, cells


def headline():
    header("Value and every gradient", "work", "tangents", "first call", *PEERS)
    for name, (job, peers) in HEADLINE.items():
        with Workers() as workers:
            ours, cells = compare(workers, job, peers)
        row(name, duration(ours.seconds), duration(ours.first_call), *[*cells, "no rule"][:2])


def eager():
    header("Without jit, n = 5", "work", "tangents", "NumPyro")
    with Workers() as workers:
        for work, mode in itertools.product(("kl", "log_prob"), ("eager value", "eager gradient")):
            ours, cells = compare(workers, Job(work, 5, mode=mode), ["NumPyro"])
            row(f"{work}, {mode}", duration(ours.seconds), *cells)


def scale():
    sizes = (10**4, 10**5, 10**6)
    header(
        "Structured KL and every gradient: time, peak memory", "p/q", *(f"n = {n:,}" for n in sizes)
    )
    for pair in PAIRS:
        cells = []
        for n in sizes:
            with Workers() as workers:  # a new process, so that the peak is this job's
                (ours,) = workers.time("tangents", Job(pair, n), budget=0.5)
            cells.append(f"{duration(ours.seconds)}, {ours.peak_gib:.2f} GiB")
        row(pair, *cells)


def eig():
    header("eig, with both outputs used", "work", "tangents", "PyTorch", "JAX")
    cases = [*itertools.product(["backward"], (10, 100, 1000)), ("gradient", 1000)]
    with Workers() as workers:
        for (mode, n), dtype in itertools.product(cases, ("float64", "complex128")):
            ours, cells = compare(workers, Job("eig", n, dtype, mode=mode), ["PyTorch", "JAX"])
            passes = "backward alone" if mode == "backward" else "both passes"
            row(f"{passes}, n = {n}, {dtype}", duration(ours.seconds), *cells)


def sweep_jobs():
    for n in SWEEP_SIZES:
        largest = min(10**5, 2**24 // n**2)
        for members in sorted({1, min(30, largest), 1000 if largest > 10**4 else 1, largest}):
            for mode, vmap in itertools.product(("value", "gradient"), (False, True)):
                if members > 1 or not vmap:
                    yield Job("kl", n, "float32", (members,) if members > 1 else (), mode, vmap)


def sweep():
    header(
        "Dense KL in float32: points that are slower than NumPyro by 10% and 20 µs",
        "n",
        "batch",
        "mode",
        "vmap",
        "near",
        "tangents",
        "ratio",
    )
    points, timeouts, slow = [], 0, 0
    with Workers() as workers:
        for job in sweep_jobs():
            timings = [
                workers.time(library, job, (False, True), 0.15)
                for library in ("tangents", "NumPyro")
            ]
            for near, ours, theirs in zip((False, True), *timings, strict=True):
                if theirs is None:
                    timeouts += 1
                    continue
                if not near:  # for nearly equal pairs, NumPyro's own result is rounding error
                    check_agreement(job, ours, theirs)
                points.append((job, near, theirs.seconds / ours.seconds))
                if ours.seconds > max(1.1 * theirs.seconds, theirs.seconds + 20e-6):
                    slow += 1
                    row(
                        job.n,
                        job.batch,
                        job.mode,
                        job.vmap,
                        near,
                        duration(ours.seconds),
                        f"{points[-1][2]:.2f}×",
                    )
    print(f"\n{slow} of {len(points)} points are slower. NumPyro timed out at {timeouts} more.")
    for mode in ("value", "gradient"):
        ratios = [ratio for job, _, ratio in points if job.mode == mode]
        print(f"{mode}: {min(ratios):.2f}× to {max(ratios):.1f}×, median {np.median(ratios):.2f}×")
    plot(points)


def plot(points, path=Path("build/sweep.png")):
    import matplotlib.pyplot as plt
    from matplotlib.colors import LogNorm

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for axis, mode, title in zip(
        axes, ("value", "gradient"), ("Value", "Value and gradients"), strict=True
    ):
        for vmap, marker, shift in ((False, "o", 0.96), (True, "^", 1.04)):
            chosen = [
                (job.n * shift, ratio, (job.batch or (1,))[0])
                for job, _, ratio in points
                if (job.mode, job.vmap) == (mode, vmap)
            ]
            x, y, members = zip(*chosen, strict=True)
            dots = axis.scatter(
                x,
                y,
                20,
                members,
                marker,
                norm=LogNorm(1, 1e5),
                label="vmap" if vmap else "batch axes",
            )
        axis.axhline(1, color="grey", linewidth=1)
        axis.set(xscale="log", yscale="log", xlabel="n", title=title)
    axes[0].set_ylabel("NumPyro's time / ours")
    axes[0].legend()
    figure.colorbar(dots, label="batch size")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"The plot is in {path}.")


def describe_machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ", ".join(f"{p} {version(p)}" for p in ("jax", "numpyro", "torch"))
    print(f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores, CPU only")
    print(f"Python {platform.python_version()}, {packages}")


def main():
    sections = {f.__name__: f for f in (headline, eager, scale, eig, sweep)}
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
