"""The example scripts reach the known answers for their real data."""

import pytest

from examples import diabetes, iris, nile, wine

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_diabetes():
    evidence, full, diagonal = diabetes.main()
    assert evidence == pytest.approx(-487.5726709, abs=1e-6)
    assert (full, diagonal) == pytest.approx((evidence, evidence - 3.3857239), abs=1e-3)


def test_iris():
    loss, cov = iris.main()
    assert cov.dtype == "float32"
    assert (loss, cov.diag[2]) == pytest.approx((3.551488, 0), abs=1e-4)


@pytest.mark.whole
def test_wine():
    assert wine.main() == pytest.approx(-2747.191052, abs=1e-5)


def test_nile():
    reference, *variances = nile.main()
    assert reference == pytest.approx(-632.5456251, abs=1e-7)
    assert variances == pytest.approx([15099, 1469.1], rel=1e-3)
