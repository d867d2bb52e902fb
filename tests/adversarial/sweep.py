"""The whole sweep, with XLA's default flags.

Run it as `python -m tests.adversarial.sweep [pattern for the rows' names]`.
"""

import re
import sys
from functools import partial
from itertools import product
from multiprocessing import get_context

import jax

from benchmarks.tables import header, row
from tests.adversarial import (
    extremes,
    improper,
    long_bands,
    searches,
    series,
    tall,
    variational,
    whole_series,
)
from tests.adversarial.measure import BOUND, kl_errors, operation_errors
from tests.adversarial.operations import OPERATIONS
from tests.adversarial.platforms import accelerator_methods
from tests.adversarial.structures import TYPES, are_alike

DRAWS = 40
JOBS = {
    "filters and smoothers": series.ROWS,
    "whole series": whole_series.ROWS,
    "Laplace's searches": searches.ROWS,
    "improper priors and any likelihood": improper.ROWS,
    "variational inference": variational.ROWS,
    "uncentred regressors, large counts and mixed units": extremes.ROWS,
    "tall problems": tall.ROWS,
    "long bands": long_bands.ROWS,
}
# The operations that reach every kernel with a method of its own for accelerators.
ON_ACCELERATORS = ["solve", "cholesky", "whiten", "log_prob", "variance", "update: evidence"]


def on_accelerator(errors, draws):
    with accelerator_methods():
        return errors(draws)


def rows():
    """The group and the name of each row, and its errors as a function of the count of draws."""
    again = dict(long_bands.ROWS | series.ROWS | whole_series.ROWS)
    for name, operation in product(TYPES, OPERATIONS):
        title, errors = f"{operation} of {name}", partial(operation_errors, name, operation)
        yield operation.split(" ")[0].strip(",:"), title, errors
        if operation in ON_ACCELERATORS:
            again[title] = errors
    for first, second in product(TYPES, TYPES):
        group = "KL, like types" if are_alike(first, second) else "KL, unlike types"
        title, errors = f"KL of {first} to {second}", partial(kl_errors, first, second)
        yield group, title, errors
        if first == second:
            again[title] = errors
    for group, jobs in JOBS.items():
        for title, errors in jobs.items():
            yield group, f"job: {title}", errors
    for title, errors in again.items():
        yield "an accelerator's methods", f"accelerator: {title}", partial(on_accelerator, errors)


def measure(title):
    jax.config.update("jax_enable_x64", True)
    return next(errors for _, name, errors in rows() if name == title)(DRAWS)


def main(pattern=""):
    chosen = [(group, name) for group, name, _ in rows() if re.search(pattern, name)]
    groups, missed = {}, 0
    header(f"Rows over {BOUND} uκ", "row", "value", "gradient", "refused")
    # Compiled programs pile up in a process, so each is replaced after a few rows.
    with get_context("spawn").Pool(2, maxtasksperchild=60) as pool:
        found = pool.imap(measure, [name for _, name in chosen])
        for (group, name), worst in zip(chosen, found, strict=True):
            groups.setdefault(group, []).append(worst)
            print(f"{sum(map(len, groups.values()))} of {len(chosen)}", end="\r", file=sys.stderr)
            if not worst.passes:
                missed += 1
                row(name, *(f"{x:.3g}" for x in worst))
    header(
        f"The worst of {DRAWS} draws in each row, in uκ",
        "work",
        "rows",
        "value",
        "gradient",
        "refused",
    )
    for group, found in groups.items():
        row(group, len(found), *(f"{max(column):.2g}" for column in zip(*found, strict=True)))
    if missed:
        raise SystemExit(f"{missed} of {len(chosen)} rows are outside the bound.")


if __name__ == "__main__":
    main(*sys.argv[1:])
