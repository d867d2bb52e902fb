"""A part of the sweep in which every type and every operation appears. `make accuracy` runs all."""

from itertools import cycle

import pytest

import tangents as tg
from tests.adversarial import measure
from tests.adversarial.measure import kl_errors, operation_errors
from tests.adversarial.operations import OPERATIONS, Operation
from tests.adversarial.structures import TYPES
from tests.zoo import STRUCTURES

pytestmark = pytest.mark.usefixtures("standard_promotion")  # the oracle is in float64

DRAWS = 15
NAMES = list(TYPES)
ROWS = {*zip(cycle(NAMES), OPERATIONS), *zip(NAMES, cycle(OPERATIONS))}
ROWS |= {
    (name, operation)
    for name in ("low_rank", "inverse_low_rank")
    for operation in ("solve", "log_prob", "variance", "unwhiten", "marginal")
}
ROWS |= {
    (name, f"condition on few rows: {part}")
    for name in ("diagonal", "dense")
    for part in ("mean", "covariance")
}
ROWS |= {("wide_factor", "condition on coordinates: covariance"), ("blocks", "product: log_z")}
UNLIKE = list(zip(NAMES[::2], NAMES[5::2] + NAMES[1:5:2], strict=False))
UNLIKE += [("dense", "rank_above_n"), ("scaled", "thin_sum")]
LIKE = [name for name in NAMES if not name.startswith("inverse_")] + [
    "inverse_banded",
    "inverse_chain",
]


@pytest.mark.covering(
    "dense-*",
    "cholesky-*",
    "diagonal-*",
    "low_rank-solve",
    "low_rank-log_prob",
    "kronecker-*",
    "banded-*",
    "user*",
)
@pytest.mark.parametrize(("name", "operation"), sorted(ROWS))
def test_operation_is_within_the_bound(name, operation):
    worst = operation_errors(name, operation, DRAWS)
    assert worst.passes, worst


@pytest.mark.covering(*(f"{name}-{name}" for name in STRUCTURES), "user*", "*-user*")
@pytest.mark.parametrize(("first", "second"), UNLIKE + [(name, name) for name in LIKE])
def test_kl_is_within_the_bound(first, second):
    worst = kl_errors(first, second, DRAWS)
    assert worst.passes, worst


@pytest.mark.covering("dense-dense", "cholesky-cholesky")
@pytest.mark.parametrize(("first", "second"), [(name, name) for name in LIKE])
def test_portable_kl_is_within_the_bound(first, second, portable):
    worst = kl_errors(first, second, DRAWS)
    assert worst.passes, worst


@pytest.mark.covering("dense-log_prob", "low_rank-log_prob")
@pytest.mark.parametrize(
    ("name", "operation"), [x for x in sorted(ROWS) if x[1] in ("log_prob", "solve")]
)
def test_portable_operation_is_within_the_bound(name, operation, portable):
    worst = operation_errors(name, operation, DRAWS)
    assert worst.passes, worst


def test_sweep_catches_woodburys_formula(monkeypatch):
    def woodbury(A, x, units):
        weighted = A.factor / A.diag[:, None]
        capacitance = tg.add(A.factor.T @ weighted, tg.ScaledIdentity(1, 2))
        b = x * units
        return (b / A.diag - weighted @ tg.solve(capacitance, weighted.T @ b)) * units

    monkeypatch.setitem(
        measure.OPERATIONS, "woodbury", Operation(woodbury, OPERATIONS["solve"].dense)
    )
    assert not operation_errors("low_rank", "woodbury", DRAWS).passes


def test_sweep_catches_a_call_that_refuses_everything():
    assert measure.worst_of([(1, 1), (1, 1), (1, 1), measure.REFUSED]).passes
    assert not measure.worst_of([measure.REFUSED] * 4).passes


def test_a_nearly_exact_observation_keeps_its_small_correlations():
    """Only about one draw in a hundred has a correlation that could pass for rounding."""
    worst = operation_errors("semidefinite", "condition on coordinates: covariance", 400)
    assert worst.passes, worst
