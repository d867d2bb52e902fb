"""Dense KL against NumPyro over sizes and batches, in search of a cliff."""

import csv
import itertools
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.tables import duration, header, row
from benchmarks.timing import Workers, check_agreement
from benchmarks.workloads import Job

SIZES = (2, 3, 5, 8, 16, 30, 50, 100, 300, 1000, 2048)
BATCHES = (1, 4, 30, 1000, 100_000)  # each is cut to fit MOST_ENTRIES
MOST_ENTRIES = 2**24
MODES = {"value": "The value alone", "gradient": "The value and every gradient"}


class Point(NamedTuple):
    n: int
    batch: int
    mode: str
    vmap: bool
    near: bool
    ours: float
    theirs: float  # NaN after a time-out

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def is_slower(self):
        return self.ours > 1.1 * self.theirs and self.ours > self.theirs + 20e-6


def jobs():
    for n in SIZES:
        for members in sorted({min(batch, MOST_ENTRIES // n**2) for batch in BATCHES}):
            for mode, vmap in itertools.product(MODES, (False, True)):
                if members > 1 or not vmap:
                    yield Job("kl", n, "float32", (members,) if members > 1 else (), mode, vmap)


def measure(workers, job):
    nearness = (False, True)
    ours, theirs = workers.time(["tangents", "NumPyro"], job, nearness, turns=3, budget=0.04)
    if theirs:  # on the distant pair: for a nearly equal one, NumPyro's result is rounding error
        check_agreement(job, ours, theirs)
    times = zip(nearness, ours.seconds, theirs.seconds if theirs else [np.nan] * 2, strict=True)
    return [Point(job.n, (job.batch or (1,))[0], job.mode, job.vmap, *point) for point in times]


def sweep(folder=Path("build")):
    title = "Dense KL in float32: points that are slower than NumPyro by both 10% and 20 µs"
    header(title, *Point._fields[:5], "tangents", "ratio")
    points = []
    with Workers() as workers:
        for point in itertools.chain.from_iterable(measure(workers, job) for job in jobs()):
            points.append(point)
            if point.is_slower:
                row(*point[:5], duration(point.ours), f"{point.ratio:.2f}×")
    header("All points", "work", "compared", "timed out", "slower", "least", "median", "most")
    for mode, name in MODES.items():
        alike = [point for point in points if point.mode == mode]
        ratios = [point.ratio for point in alike if not np.isnan(point.theirs)]
        counts = len(ratios), len(alike) - len(ratios), sum(point.is_slower for point in alike)
        row(name, *counts, *(f"{x:.2f}×" for x in np.quantile(ratios, [0, 0.5, 1])))
    path = folder / f"sweep-jax-{version('jax')}.csv"
    folder.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([Point._fields, *points])
    plot(points, path.with_suffix(".png"))
    print(f"\nThe points are in {path}, with a plot beside them.")


def plot(points, path):
    import matplotlib.pyplot as plt
    from matplotlib.colors import LogNorm

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    colours = {"norm": LogNorm(1, max(BATCHES)), "cmap": "viridis"}
    top = 1.4 * np.nanmax([point.ratio for point in points])
    for axis, (mode, title) in zip(axes, MODES.items(), strict=True):
        chosen = [point for point in points if point.mode == mode]
        # Batches are spread sideways, so that they do not hide each other.
        x, y, batch, vmap = np.array(
            [(p.n * p.batch**0.025, p.ratio, p.batch, p.vmap) for p in chosen]
        ).T
        timed_out = np.isnan(y)
        for label, marker, shown in (
            ("batch axes", "o", ~timed_out & (vmap == 0)),
            ("vmap", "^", ~timed_out & (vmap == 1)),
            ("NumPyro timed out", "x", timed_out),
        ):
            if shown.any():
                heights = np.where(timed_out, top, y)[shown]
                dots = axis.scatter(
                    x[shown], heights, 16, batch[shown], marker, label=label, **colours
                )
        axis.axhline(1, color="grey", linewidth=1)
        axis.set(xscale="log", yscale="log", xlabel="n", title=title)
        axis.set_xticks(SIZES, map(str, SIZES), fontsize=8)
        axis.minorticks_off()
    ticks = [tick for tick in (0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20, 50) if tick < top]
    axes[0].set_yticks(ticks, [f"{tick}×" for tick in ticks])
    axes[0].set_ylabel("NumPyro's time / ours")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.colorbar(dots, label="batch size")
    figure.suptitle(f"Dense KL in float32, JAX {version('jax')}")
    figure.savefig(path, dpi=100)
