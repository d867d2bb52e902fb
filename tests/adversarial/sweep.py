"""The whole sweep. Run as `python -m tests.adversarial.sweep [pattern for the rows' names]`."""

import re
import sys
from itertools import product
from multiprocessing import get_context

import jax

from benchmarks.tables import header, row
from tests.adversarial.measure import BOUND, kl_errors, operation_errors
from tests.adversarial.operations import OPERATIONS
from tests.adversarial.structures import TYPES, are_alike

DRAWS = 40


def rows():
    """The group and the name of each row, and how to measure it."""
    for name, operation in product(TYPES, OPERATIONS):
        yield operation.split(" ")[0].strip(",:"), f"{operation} of {name}", (name, operation)
    for first, second in product(TYPES, TYPES):
        group = "KL, like types" if are_alike(first, second) else "KL, unlike types"
        yield group, f"KL of {first} to {second}", (first, second)


def measure(arguments):
    jax.config.update("jax_enable_x64", True)
    errors = operation_errors if arguments[1] in OPERATIONS else kl_errors
    return errors(*arguments, DRAWS)


def main(pattern=""):
    chosen = [entry for entry in rows() if re.search(pattern, entry[1])]
    groups, missed = {}, 0
    header(f"Rows over {BOUND} uκ", "row", "value", "gradient")
    # Compiled programs pile up in a process, so each is replaced after a few rows.
    with get_context("spawn").Pool(2, maxtasksperchild=60) as pool:
        found = pool.imap(measure, [arguments for _, _, arguments in chosen])
        for (group, name, _), worst in zip(chosen, found, strict=True):
            groups.setdefault(group, []).append(worst)
            print(f"{sum(map(len, groups.values()))} of {len(chosen)}", end="\r", file=sys.stderr)
            if not worst.passes:
                missed += 1
                row(name, f"{worst.value:.3g}", f"{worst.gradient:.3g}")
    header(f"The worst of {DRAWS} draws in each row, in uκ", "work", "rows", "value", "gradient")
    for group, found in groups.items():
        row(group, len(found), *(f"{max(column):.2g}" for column in zip(*found, strict=True)))
    if missed:
        raise SystemExit(f"{missed} of {len(chosen)} rows are outside the bound.")


if __name__ == "__main__":
    main(*sys.argv[1:])
