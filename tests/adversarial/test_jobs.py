"""A part of the sweep over whole jobs, and over an accelerator's methods."""

import jax
import numpy as np
import pytest
import scipy.linalg

import tangents as tg
from tangents.matrices.banded.kernels import band_blocks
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
from tests.adversarial.platforms import accelerator_methods
from tests.zoo import assert_close

pytestmark = pytest.mark.usefixtures("standard_promotion")  # the oracles are in float64

DRAWS = 15
ROWS = series.ROWS | whole_series.ROWS | searches.ROWS | long_bands.ROWS | improper.ROWS
ROWS |= variational.ROWS | extremes.ROWS


@pytest.mark.covering(
    "filter for a moving*",
    "smoother for an auto*",
    "search with binomial*diagonal*",
    "StateSpace for a level*",
    "uncentred regressor in filter",
    "mixed units in a dense*",
)
@pytest.mark.parametrize("name", ROWS)
def test_job_is_within_the_bound(name):
    worst = ROWS[name](DRAWS)
    assert worst.passes, worst


@pytest.mark.covering("*1,000,000*sparse*diagonal*")
@pytest.mark.parametrize("name", tall.ROWS)
@pytest.mark.usefixtures("optimised")
def test_tall_problem_is_within_the_bound(name):
    worst = tall.ROWS[name](DRAWS)
    assert worst.passes, worst


@pytest.mark.covering("*triangular solve")
@pytest.mark.parametrize("name", long_bands.ROWS)
@pytest.mark.clears_caches
def test_accelerators_method_is_within_the_bound(name):
    with accelerator_methods():
        worst = long_bands.ROWS[name](DRAWS)
    assert worst.passes, worst


@pytest.mark.whole
@pytest.mark.clears_caches
def test_accelerators_solve_of_a_stiff_smoother():
    differences = np.diff(np.eye(512), 3, axis=0)
    a, b = differences.T @ differences + 1e-6 * np.eye(512), np.cos(np.arange(512) / 30)
    A = tg.SymmetricBanded([np.pad(np.diag(a, -k), (0, k)) for k in range(4)])
    with accelerator_methods():
        found = jax.jit(lambda A: tg.MvNormal(b, A).natural()[0])(A)
    assert_close(found, scipy.linalg.solveh_banded(A.bands, b, lower=True), 1e-8)


def test_eager_call_takes_its_own_platforms_method(monkeypatch):
    monkeypatch.delattr(band_blocks, "substitute")  # so that the accelerator's method would raise
    row = np.poly([0.7] * 6)
    A, b = tg.TriangularBanded(np.outer(row, np.ones(512))), np.ones((512, 1))
    assert_close(A.solve_columns(b), scipy.linalg.solve_banded((6, 0), A.bands, b), 1e-9)
