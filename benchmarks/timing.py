"""Timing a job in a process that holds one library alone."""

import multiprocessing
import os
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks import growth, series, sparse, spatial, training, variational
from benchmarks.workloads import function, inputs

TIME_LIMIT = 180


class Timing(NamedTuple):
    seconds: np.ndarray  # the median, for each kind of input
    first_call: float  # tracing and compiling included
    sample: list  # of each result, to check that libraries agree
    peak_gib: float  # of the whole process


def eig_loss(values, vectors):
    """It uses both outputs, and depends on neither their order nor their phase."""
    return (abs(values) ** 2).sum() + (abs(vectors) ** 4).sum()


def jax_runner(f, job):
    import jax

    jax.config.update("jax_enable_x64", job.dtype in ("float64", "complex128"))
    if job.work == "eig":
        forward = jax.jit(lambda a: jax.vjp(f, a))
        backward = jax.jit(lambda pullback, ct: pullback(ct))
        both = jax.jit(jax.grad(lambda a: eig_loss(*f(a))))

        def prepare(a):
            if job.mode != "backward":
                return lambda: [both(a).block_until_ready()]
            out, pullback = forward(a)
            ct = jax.grad(lambda out: eig_loss(*out))(out)
            return lambda: jax.block_until_ready(backward(pullback, ct))

        return prepare

    def value(*args):
        return (jax.vmap(f) if job.vmap else f)(*args).sum()

    def gradient(*args):
        out, gradients = jax.value_and_grad(value, range(len(args)))(*args)
        return [out, *gradients]

    run = gradient if "gradient" in job.mode else lambda *args: [value(*args)]
    run = run if "eager" in job.mode else jax.jit(run)

    def prepare(*arrays):
        args = jax.block_until_ready(jax.device_put(arrays))
        return lambda: jax.block_until_ready(run(*args))

    return prepare


def torch_runner(f, job):
    import torch

    def prepare(*arrays):
        args = [torch.tensor(x, requires_grad=True) for x in arrays]
        if job.mode == "backward":
            out = f(*args)
            ct = torch.autograd.grad(eig_loss(*out), out)
            return lambda: [torch.autograd.grad(out, args, ct, retain_graph=True)[0].conj()]

        def run():
            if job.work == "eig":
                return [torch.autograd.grad(eig_loss(*f(*args)), args)[0].conj()]
            out = f(*args).sum()
            return [out, *torch.autograd.grad(out, args)]

        return run

    return prepare


def runner(library, job):
    """A function from NumPy inputs to a function that does the work once."""
    if job.sizes:
        return lambda: growth.prepare(job)
    if job.work in sparse.WORK:
        return lambda: sparse.prepare(library, job)
    if job.work in spatial.WORK:
        return lambda: spatial.prepare(library, job)
    if job.work in series.WORK:
        return lambda: series.prepare(library, job)
    if job.work in variational.WORK:
        return lambda: variational.prepare(job)
    if job.work in training.WORK:
        return lambda: training.prepare(library, job)
    if library == "LAPACK":
        return lambda *arrays: lambda: [function(library, job.work)(*arrays)]
    return (torch_runner if library == "PyTorch" else jax_runner)(function(library, job.work), job)


def as_numpy(x):
    return x.detach().resolve_conj().numpy() if hasattr(x, "detach") else np.asarray(x)


@contextmanager
def watchdog():
    """End this process if it runs too long, or stops using the CPU, as a deadlock does."""
    done = threading.Event()

    def watch():
        deadline, used = time.monotonic() + TIME_LIMIT, time.process_time()
        while not done.wait(1):
            if time.monotonic() > deadline or time.process_time() - used < 0.01:
                os._exit(1)
            used = time.process_time()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


# A worker's state: a run of the present job for each kind of input.
_runs = []


def load(library, job, nearness):
    """Prepare the job, and give the time of its first call and a sample of the results."""
    with watchdog():
        prepare = runner(library, job)
        sections = sparse, spatial, series, training, variational
        own_inputs = job.sizes or any(job.work in section.WORK for section in sections)
        _runs[:] = [prepare() if own_inputs else prepare(*inputs(job, near)) for near in nearness]
        start = time.perf_counter()
        results = _runs[0]()
        return time.perf_counter() - start, [as_numpy(x).ravel()[::97].copy() for x in results]


def take_turn(budget):
    """The median time of each run, and the peak memory so far."""
    time.sleep(0.05)  # until the last library's threads have stopped spinning
    medians = []
    with watchdog():
        for run in _runs:
            times, deadline = [], time.perf_counter() + budget
            while (start := time.perf_counter()) < deadline or not times:
                run()
                times.append(time.perf_counter() - start)
            medians.append(np.median(times))
    return medians, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Workers:
    """One process for each library, started again after a time-out."""

    def __init__(self):
        self.pools = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pool in self.pools.values():
            pool.shutdown()

    def time(self, libraries, job, nearness=(False,), turns=7, budget=0.5):
        """A `Timing` for each library, or `None` after a time-out.

        They take turns, so that a change in the machine's speed affects them alike.
        """
        for library in set(libraries) - set(self.pools):
            self.pools[library] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        loaded = {name: self._call(name, load, name, job, nearness) for name in libraries}
        taken = [
            {name: self._call(name, take_turn, budget) for name in libraries} for _ in range(turns)
        ]

        def timing(name):
            medians, peaks = zip(*(turn[name] for turn in taken), strict=True)
            return Timing(np.median(medians, axis=0), *loaded[name], max(peaks))

        return [timing(name) if name in self.pools else None for name in libraries]

    def _call(self, library, function, *args):
        if library not in self.pools:
            return None
        try:
            return self.pools[library].submit(function, *args).result()
        except BrokenProcessPool:
            if library == "tangents":
                raise
            self.pools.pop(library).shutdown()
            return None


def check_agreement(job, ours, theirs):
    tolerance = 1e-3 if job.dtype == "float32" else 1e-7
    for a, b in zip(ours.sample, theirs.sample, strict=True):
        if not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
            raise SystemExit(f"The libraries disagree on {job}: {a[:4]} and {b[:4]}")
