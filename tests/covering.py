"""`make test` runs a covering set of each cross product, and `make test-all` runs it whole."""

import pytest


def whole_only(test):
    """Leave a test to `make test-all`. Its kind of check must also run in `make test`."""
    return pytest.mark.whole(test)


def rare(*values):
    """One case of a parametrised test that is left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.whole)


def covering(cases, is_chosen):
    """All the cases, of which those that are not chosen are left to `make test-all`."""
    rows = [case if type(case) is tuple else (case,) for case in cases]
    assert any(is_chosen(*row) for row in rows), "The covering set is empty."
    return [pytest.param(*row) if is_chosen(*row) else rare(*row) for row in rows]
