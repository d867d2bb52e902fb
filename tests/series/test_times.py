"""Times with a large origin are never rounded in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.processes import Matern
from tests.zoo import assert_close

pytestmark = pytest.mark.usefixtures("single_precision")
STEPS = np.arange(40)
STAMPS, Y = 1_700_000_000 + 60 * STEPS, np.sin(STEPS / 3)


def log_prob(times):
    cov = tg.add(Matern(1.5, 1, 300).covariance(times), tg.ScaledIdentity(0.01, 40))
    return tg.MvNormal(0, cov).log_prob(Y)


@pytest.mark.parametrize("kind", [int, float])
def test_times_as_objects(kind):
    assert_close(log_prob(STAMPS.astype(kind).astype(object)), 6.848, 1e-3)


def test_times_that_jit_has_rounded_give_no_number():
    traced = jax.jit(log_prob)
    assert np.isnan(traced(STAMPS.astype(float)))
    with pytest.raises(tg.TangentError, match="origin"):
        log_prob(jnp.asarray(STAMPS.astype(float)))
    for exact in (STAMPS, 60.0 * STEPS, 1e6 - 60.0 * STEPS[::-1]):
        assert_close(traced(exact), 6.848, 1e-3)


def test_prediction_at_traced_integers():
    @jax.jit
    def means(new):
        return Matern(1.5, 1, 300).predict(STAMPS, Y, tg.ScaledIdentity(0.01, 40), new)[0]

    assert_close(means(np.array([1_700_000_330, 1_700_001_230])), [0.962, 0.521], 1e-3)
