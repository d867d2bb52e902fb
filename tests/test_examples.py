"""The example scripts reach the known answers for their real data."""

import numpy as np
import pytest

from examples import diabetes, iris, mixed_models, nile, wine

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.whole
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


def test_penicillin():
    value, found = mixed_models.penicillin()
    assert (-2 * value, *found["beta"]) == pytest.approx((330.860589, 22.972222), abs=1e-6)
    assert found["errors"][0] == pytest.approx(0.8086, abs=1e-4)


@pytest.mark.whole
def test_dyestuff():
    value, found = mixed_models.dyestuff()
    assert -2 * value == pytest.approx(161.828278, abs=1e-5)
    assert np.exp(found["log_deviations"][0]) < 0.01


@pytest.mark.whole
def test_sleepstudy():
    value, found = mixed_models.sleepstudy()
    assert (-2 * value, *found["beta"]) == pytest.approx(
        (1743.628272, 251.4051, 10.467286), abs=1e-5
    )
    assert np.array(found["errors"]) == pytest.approx([6.8246, 1.5458], abs=1e-4)


@pytest.mark.whole
def test_cbpp():
    value, found = mixed_models.cbpp()
    assert (value, np.exp(found["log_deviation"])) == pytest.approx((-92.026282, 0.64226), abs=1e-5)
    assert np.array(found["beta"]) == pytest.approx(
        [-1.39853, -0.99233, -1.12867, -1.58031], abs=1e-5
    )
