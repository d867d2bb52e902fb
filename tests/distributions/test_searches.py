"""`laplace` ends at the mode, whatever the origin, the units, the start and the other groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp

import tangents as tg
from tests.zoo import assert_close


def test_large_group_does_not_end_a_small_ones_search():
    hits, trials = np.float32([6693, 10]), np.float32([1e6, 10])
    p = tg.MvNormal(np.float32(-5), tg.Diagonal(np.ones(2, "float32")))
    q, _ = p.laplace(None, lambda eta: hits * eta - trials * jax.nn.softplus(eta))
    assert_close((q.mean[1], q.variance()[1]), (0, 1 / 3.5), 1e-5)


def test_origin_does_not_matter():
    @jax.jit
    def fit(origin):
        p = tg.MvNormal(origin, tg.Diagonal([4]))
        q, evidence = p.laplace(np.ones((2, 1)), lambda eta: -jnp.sqrt(1 + (origin + 6 - eta) ** 2))
        return q.mean[0] - origin, evidence

    mode = scipy.optimize.brentq(lambda x: 2 * (6 - x) / np.hypot(1, 6 - x) - x / 4, 0, 6)
    distance = np.hypot(1, 6 - mode)
    evidence = -2 * distance - mode**2 / 8 - np.log(1 + 8 / distance**3) / 2
    for origin in (0.0, 1e5):
        assert_close(fit(origin), (mode, evidence), 1e-9)


def test_saturated_terms_are_not_called_coupled():
    p = tg.MvNormal(np.float32(4), tg.Diagonal(np.float32([1e4])))
    q, _ = p.laplace(np.ones((2, 1), "float32"), lambda eta: eta - jax.nn.softplus(eta))
    assert_close(q.mean, [8.4177], 1e-3)  # the slope 1 − σ(η) has only three digits there


@pytest.mark.covering("sparse")
@pytest.mark.parametrize("H", [None, sp.eye_array(1)], ids=["direct", "sparse"])
def test_far_start_converges(H):
    @jax.jit
    def mode(start):
        p = tg.MvNormal(start, tg.Diagonal([1e4]))
        return p.laplace(H, lambda eta: 3 * eta - jnp.exp(eta))[0].mean[0]

    for start in (121.0, 600.0, -600.0):
        exact = scipy.optimize.brentq(lambda x, at=start: 3 - np.exp(x) - (x - at) / 1e4, -5, 5)
        assert_close(mode(start), exact, 1e-9)


def test_weak_coupling_is_not_hidden_by_a_large_term():
    def terms(eta):
        return -jnp.array([1e12, 1, 1]) * (eta - jnp.array([0, 0.1, 0]) * eta[2]) ** 2

    with pytest.raises(tg.TangentError, match="entry by entry"):
        tg.MvNormal(1, tg.ScaledIdentity(1, 3)).laplace(None, terms)


@pytest.mark.parametrize("H", [np.zeros((0, 2)), sp.csr_array((0, 2))], ids=["dense", "sparse"])
def test_no_observations_leave_the_prior(H):
    p = tg.MvNormal([1, 2], [[2, 1], [1, 2]])
    noises = tg.ScaledIdentity(1, 0), tg.Diagonal(np.ones(0)), np.eye(0), None
    for found in [p.laplace(H, jnp.negative), *(p.update(H, [], noise) for noise in noises)]:
        assert_close(found, (p, 0), 0)
