"""A site whose values are matrices, against its twin whose values are arrays; and whole series."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro import infer
from numpyro.infer import autoguide
from numpyro.infer.util import initialize_model, log_density

import tangents as tg
from tangents.interop._numpyro_support import structured
from tangents.interop.numpyro import to_numpyro
from tests.zoo import Maker, S, assert_close

pytestmark = pytest.mark.usefixtures("standard_promotion")
key, LIKE, DATA = jax.random.key(0), tg.Cholesky(np.eye(2)), Maker().normal(200, 2) @ S
POSTERIOR_MEAN = (S + DATA.T @ DATA) / 203


def model(like=LIKE):
    cov = numpyro.sample("cov", to_numpyro(tg.InverseWishart(6, S), like=like))
    numpyro.deterministic("trace", tg.trace(cov))
    with numpyro.plate("rows", len(DATA)):
        numpyro.sample("x", to_numpyro(tg.MvNormal(0, cov)), obs=DATA)


GUIDES = [
    "Delta",
    "Normal",
    "DiagonalNormal",
    "MultivariateNormal",
    "LaplaceApproximation",
    "LowRankMultivariateNormal",
]


@pytest.mark.covering("Delta")
@pytest.mark.parametrize("name", GUIDES)
def test_automatic_guides(name):
    start = infer.init_to_value(values={"cov": tg.Cholesky(1.5 * np.eye(2))})
    guide = getattr(autoguide, f"Auto{name}")(model, init_loc_fn=start)
    with numpyro.validation_enabled():
        svi = infer.SVI(
            model, guide, numpyro.optim.Adam(lambda i: 0.1 / (1 + i / 300)), infer.Trace_ELBO(4)
        )
        params = svi.run(key, 1000, progress_bar=False).params
        draws = guide.sample_posterior(key, params, sample_shape=(10, 3))
    assert isinstance(draws["cov"], tg.Cholesky) and draws["cov"].shape == (10, 3, 2, 2)
    assert_close(draws["trace"], tg.trace(draws["cov"]))
    assert_close(tg.to_dense(draws["cov"]).mean((0, 1)), POSTERIOR_MEAN, 0.1)
    assert_close(tg.to_dense(guide.median(params)["cov"]), POSTERIOR_MEAN, 0.1)


@pytest.mark.covering("mean-cholesky")
@pytest.mark.parametrize(
    "like", [LIKE, tg.PDMat(S), tg.inv(LIKE)], ids=["cholesky", "dense", "inverse"]
)
@pytest.mark.parametrize("name", ["mean", "median", "sample", "feasible", "uniform", "value"])
def test_every_start(name, like):
    start = getattr(infer, f"init_to_{name}")
    start = start(values={"cov": S / 3}) if name == "value" else start
    found = initialize_model(
        key, model, model_args=(like,), init_strategy=start, validate_grad=False
    )
    cov = found.postprocess_fn(found.param_info.z)["cov"]
    assert type(cov) is type(like) and np.isfinite(found.param_info.potential_energy)
    if name in ("mean", "value"):
        assert_close(tg.to_dense(cov), S / 3)


def test_batch_under_nested_plates():
    prior = tg.Wishart(np.array([[5.0], [500], [50_000]]), S)

    def nested():
        with numpyro.plate("inner", 4), numpyro.plate("outer", 3):
            return numpyro.sample("cov", to_numpyro(prior, like=LIKE))

    draws = numpyro.handlers.seed(nested, 0)()
    assert draws.shape == (3, 4, 2, 2) and len(np.unique(draws.factor[..., 0, 0])) == 12
    assert_close(tg.to_dense(draws)[2] / 50_000, np.tile(S, (4, 1, 1)), 0.03)
    assert_close(log_density(nested, (), {}, {"cov": draws})[0], prior.log_prob(draws).sum())


@pytest.mark.whole
def test_predictions_and_likelihoods_from_draws():
    draws = infer.Predictive(model, num_samples=3)(key)
    found = infer.log_likelihood(model, {"cov": draws["cov"]})["x"]
    assert_close(
        found[1], scipy.stats.multivariate_normal(cov=tg.to_dense(draws["cov"])[1]).logpdf(DATA)
    )
    assert_close(infer.Predictive(model, {"cov": draws["cov"]})(key)["trace"], draws["trace"])


def test_constraint_answers_and_never_raises():
    is_valid = structured(tg.PDMat(S))
    assert is_valid(tg.PDMat(np.stack([S, -S, S * np.nan]))).tolist() == [True, False, False]
    assert is_valid(np.stack([S, np.triu(S), 0 * S])).tolist() == [True, False, False]
    assert not is_valid(tg.Diagonal([1.0, 1])) and not is_valid(tg.PDMat(np.eye(3)))
    assert not structured(tg.Diagonal([1.0, 1]))(tg.Diagonal([1.0, 0]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(tg.Wishart, scipy.stats.wishart), (tg.InverseWishart, scipy.stats.invwishart)],
)
def test_variance_of_the_wisharts(ours, theirs):
    scale = np.array([[2.0, 1], [1, 3]])
    found = to_numpyro(ours([5.5, 9], tg.inv(np.linalg.inv(scale)))).variance
    assert_close(found, np.stack([theirs(df, scale).var() for df in (5.5, 9)]))
    slope = jax.grad(lambda df: ours(df, scale).variance().sum())
    assert_close(
        slope(9.0),
        (theirs(9 + 1e-6, scale).var() - theirs(9 - 1e-6, scale).var()).sum() / 2e-6,
        1e-7,
    )
    assert np.isnan(slope(0.5))
    with pytest.raises(tg.TangentError, match=r"variance only if df > n \+ 3"):
        tg.InverseWishart(5, S).variance()


def level(variance, start=tg.MvNormal(0, tg.Flat(1))):  # noqa: B008
    return tg.StateSpace(start, [[1]], variance[..., None, None], [[1]], [[1]])


def test_series_as_a_site():
    ys, series = np.array([1, np.nan, 2, 4]), level(jnp.array([1.0, 2]), tg.MvNormal(0, [[1]]))
    site = to_numpyro(series, steps=4, observed=~np.isnan(ys))
    assert (site.batch_shape, site.event_shape) == ((2,), (4, 1))
    cov = 1 + 2 * np.minimum.outer(*[np.array([0, 2, 3])] * 2) + np.eye(3)
    found = jax.jit(lambda site: site.log_prob(ys))(site)[1]
    assert_close(found, scipy.stats.multivariate_normal(cov=cov).logpdf([1, 2, 4]))
    assert_close(site.sample(key, (4000,)).var(0)[:, 3, 0], [5, 8], 0.1)
    for options, words in [({}, "needs `steps`"), ({"steps": 5}, "steps=5")]:
        with pytest.raises(tg.TangentError, match=words):
            to_numpyro(series, **options).log_prob(ys)


@pytest.mark.whole
def test_nuts_on_a_series_matches_quadrature():
    ys = Maker().normal(60).cumsum() + Maker(1).normal(60)
    ys[7] = np.nan

    def walk():
        variance = jnp.exp(numpyro.sample("log", dist.Normal()))
        numpyro.sample("ys", to_numpyro(level(variance), steps=60, observed=~np.isnan(ys)), obs=ys)

    mcmc = infer.MCMC(infer.NUTS(walk), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(key)
    grid = jnp.linspace(-4, 4, 200)
    weights = jax.nn.softmax(
        level(jnp.exp(grid)).log_prob(ys, observed=~np.isnan(ys)) - grid**2 / 2
    )
    assert_close(mcmc.get_samples()["log"].mean(), weights @ grid, 0.05, floor=1)
