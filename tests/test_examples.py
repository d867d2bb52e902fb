"""The example scripts reach the known answers for their real data."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tangents as tg
from benchmarks.peers.seatbelts import X as REGRESSORS
from benchmarks.peers.seatbelts import model as in_statsmodels
from examples import diabetes, iris, mixed_models, nile, seatbelts, wine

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


def test_penicillin(single_precision):
    found, beta, errors = mixed_models.penicillin()
    assert -2 * found.value == pytest.approx(330.860589, abs=1e-6)
    assert_allclose([*beta, *errors], [22.972222, 0.8086], atol=1e-4)


def test_dyestuff(single_precision):
    found = mixed_models.dyestuff()[0]
    assert -2 * found.value == pytest.approx(161.828278, abs=1e-6)
    assert found.at_boundary == ("effects.Batch.scale",)


@pytest.mark.whole
def test_sleepstudy(single_precision):
    found, beta, errors = mixed_models.sleepstudy()
    assert -2 * found.value == pytest.approx(1743.628272, abs=1e-5)
    assert_allclose([*beta, *errors], [251.4051, 10.467286, 6.8246, 1.5458], atol=1e-4)


@pytest.mark.whole
def test_cbpp(single_precision):
    (found,) = mixed_models.cbpp()
    deviation = found.parameters["herd"].scale ** 0.5
    assert (found.value, deviation) == pytest.approx((-92.026282, 0.64226), abs=1e-5)
    assert_allclose(found.parameters["beta"], [-0.99233, -1.12867, -1.58031, -1.39853], atol=1e-5)


@pytest.mark.whole
def test_insteval(single_precision):
    assert -2 * mixed_models.insteval()[0].value == pytest.approx(237721.7688, abs=1e-3)


def test_grouseticks(single_precision):
    """The answers are glmmTMB's. Its predictions are for the rows 1, 100, 200 and 400."""
    laplace, X, Z, start = mixed_models.ticks()
    found, rows = tg.fit(lambda p: laplace(p)[1], start), [0, 99, 199, 399]
    assert (found.value, found.aic) == pytest.approx((-888.9084259, 1791.81685), abs=1e-5)
    estimates, errors = (np.r_[x["beta"], x["log_k"]] for x in (found.parameters, found.errors))
    assert_allclose(estimates, [1.167172, -0.988247, 0.523717, -2.367842, 1.191802], atol=2e-5)
    assert_allclose(errors, [0.232894, 0.257105, 0.194750, 0.350844, 0.173285], atol=2e-5)
    assert_allclose(
        found.errors_of(lambda p: X[rows] @ p["beta"]),
        [0.195101, 0.270223, 0.171035, 0.231978],
        1e-4,
    )
    Z = Z.tocsr()[rows]
    of_parameters = found.errors_of(
        lambda p: X[rows] @ p["beta"] + tg.matmul(Z, laplace(p)[0].mean)
    )
    given_parameters = jax.jit(lambda p: laplace(p)[0].stddev(Z))(found.parameters)
    assert_allclose(
        np.hypot(of_parameters, given_parameters), [0.712988, 0.734310, 0.404447, 0.661648], 2e-4
    )


def test_seatbelts(single_precision):
    """The law begins only in month 170, but no earlier error depends on its effect."""
    found, residuals, mean, variance = seatbelts.main()
    theirs = in_statsmodels.filter(
        np.r_[found.parameters["irregular"].scale, found.parameters["level_and_season"].diag]
    )
    is_finite = theirs.filter_results.forecasts_error_diffuse_cov[0, 0] < 1e-9
    assert len(residuals) == is_finite.sum() == 166
    errors = theirs.forecasts_error[0] / np.sqrt(theirs.forecasts_error_cov[0, 0])
    assert_allclose(residuals, errors[is_finite], atol=2e-3)
    forecast = theirs.get_forecast(12, exog=REGRESSORS[180:])
    assert_allclose([mean, variance], [forecast.predicted_mean, forecast.var_pred_mean], 1e-3)
    assert found.at_boundary == ("level_and_season.diag[1]",)
