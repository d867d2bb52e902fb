"""Whole processes, from their start to a table of estimates, with no compilation cache."""

import re
import subprocess
import sys
import time
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
# For each job: our arguments to Python, the peer's name, and its command.
JOBS = {
    "grouseticks": (
        ["-m", "examples.mixed_models", "grouseticks"],
        "glmmTMB",
        ["Rscript", PEERS / "grouseticks.R"],
    ),
    "Seatbelts": (
        ["-m", "examples.seatbelts"],
        "statsmodels",
        [sys.executable, PEERS / "seatbelts.py"],
    ),
    "InstEval": (
        ["-m", "examples.mixed_models", "insteval"],
        "lme4",
        ["Rscript", PEERS / "insteval.R"],
    ),
}


def seconds_and_maximum(command):
    start = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, float(re.findall(r"maximum (-?[\d.]+)", printed)[-1])


def plane_fit(library, n):
    """The seconds, the peak memory in GiB, and the maximum. Making the data is not timed."""
    command = [sys.executable, "-m", "benchmarks.spatial", library, str(n)]
    return list(map(float, subprocess.check_output(command, text=True).splitlines()[-1].split()))
