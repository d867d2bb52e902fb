"""What each host calls on an adapter, beyond the happy path."""

import distrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoDelta
from numpyro.infer.util import initialize_model, log_density

import tangents as tg
from tangents.interop._numpyro_support import structured
from tangents.interop.distrax import to_distrax
from tangents.interop.lineax import StructuredSolver, from_lineax, to_lineax
from tangents.interop.numpyro import from_numpyro, to_numpyro
from tangents.testing import check_matrix
from tests.zoo import Maker, S, assert_close, largest_array, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")
key = jax.random.key(0)


def test_numpyro_gaussian_has_its_hosts_attributes():
    p = tg.MvNormal(np.ones((3, 2)), tg.Inverse(S))
    ours, theirs = to_numpyro(p), dist.MultivariateNormal(p.mean, precision_matrix=S)
    for name in ("loc", "covariance_matrix", "precision_matrix", "scale_tril"):
        found = getattr(ours, name)
        assert_close(found, jnp.broadcast_to(getattr(theirs, name), found.shape))
        assert found.shape[0] == 3


@pytest.mark.covering("student")
@pytest.mark.parametrize(
    ("theirs", "x"),
    [
        (dist.MultivariateStudentT(4.0, jnp.ones(2), np.linalg.cholesky(S)), S[0]),
        (dist.Wishart(5.0, S), 3 * S),
        (dist.InverseWishart(5.0, S), S),
    ],
    ids=["student", "wishart", "inverse_wishart"],
)
def test_new_distributions_in_numpyro(theirs, x):
    p = from_numpyro(theirs.expand([3]))
    ours = to_numpyro(p)
    assert from_numpyro(ours) is p
    assert (ours.batch_shape, ours.event_shape) == ((3,), theirs.event_shape)
    assert_close(jax.jit(lambda d: d.log_prob(x))(ours), jnp.full(3, theirs.log_prob(x)))
    assert_close(ours.mean[0], theirs.mean)
    assert ours.support(ours.expand([2, 3]).sample(key)).tolist() == [[True] * 3] * 2
    if x.ndim == 2:
        assert_close(dist.kl_divergence(ours, theirs), np.zeros(3))


def test_structured_covariance_as_a_param():
    data, start = Maker().normal(200, 2) @ S, tg.Cholesky(np.eye(2))

    def model():
        cov = numpyro.param("cov", start, constraint=structured(start))
        numpyro.sample("x", to_numpyro(tg.MvNormal(0, cov)), obs=data)

    svi = SVI(model, lambda: None, numpyro.optim.Adam(0.05), Trace_ELBO())
    fitted = svi.run(key, 500, progress_bar=False).params["cov"]
    assert_close(twin(fitted), data.T @ data / 200, 1e-3)


@pytest.mark.covering("cholesky")
@pytest.mark.parametrize("like", [None, tg.Cholesky(np.eye(2))], ids=["dense", "cholesky"])
def test_covariance_as_a_latent_site(like):
    data = Maker().normal(6, 2)

    def model():
        cov = numpyro.sample("cov", to_numpyro(tg.InverseWishart(5, S), like=like))
        numpyro.sample("x", to_numpyro(tg.MvNormal(0, cov)), obs=data)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(key)
    assert_close(tg.to_dense(mcmc.get_samples()["cov"]).mean(0), (S + data.T @ data) / 8, 0.06)


def test_any_type_as_a_latent_site_under_a_plate():
    like = Maker().low_rank(3, 1)

    def model(of):
        with numpyro.plate("groups", 2):
            cov = numpyro.sample("cov", dist.ImproperUniform(structured(like, of=of), (), (3, 3)))
        numpyro.factor("prior", -jnp.sum(cov.diag))

    found = initialize_model(key, model, model_args=("fields",), validate_grad=False)
    free = found.param_info.z["cov"]
    assert free.shape == (2, 6)
    assert_close(found.param_info.potential_energy, jnp.sum(jnp.exp(free[:, 3:]) - free[:, 3:]))
    with pytest.raises(tg.TangentError, match='of="fields"'):
        initialize_model(key, model, model_args=(None,))


def test_distrax_falls_back_to_sampling():
    p = to_distrax(tg.MvNormal(np.zeros((3, 2)), tg.Diagonal([1, 1])))
    laplace = distrax.Independent(distrax.Laplace(jnp.zeros(2), 1.0), 1)
    expected = 2 * (np.log(2) + (2 / np.pi) ** 0.5) - np.log(2 * np.pi * np.e)
    assert_close(distrax.estimate_kl_best_effort(p[0], laplace, key, 20_000), expected, 0.05)
    with pytest.raises(NotImplementedError):
        laplace.kl_divergence(p)
    assert_close(p.covariance(), np.tile(np.eye(2), (3, 1, 1)))


def test_lineax_solver_takes_pytrees():
    diagonal = {"a": jnp.array([2.0, 4]), "b": jnp.full((1, 2), 5.0)}

    def total(diagonal, solver):
        x = lx.linear_solve(
            lx.DiagonalLinearOperator(diagonal), jax.tree.map(jnp.sin, diagonal), solver
        )
        return x.value["a"][1] * x.value["b"][0, 1]

    assert_close(
        *(jax.value_and_grad(total)(diagonal, s) for s in (StructuredSolver(), lx.Diagonal()))
    )


@pytest.mark.covering("all")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda op, s: -(lx.TaggedLinearOperator(s * op, lx.symmetric_tag) @ op) / s**2,
        lambda op, s: op + s**2 * lx.IdentityLinearOperator(op.in_structure()),
    ],
    ids=["all", "sum"],
)
def test_lineax_solver_sees_through_operators(wrap):
    def total(A, s, solver=StructuredSolver()):  # noqa: B008
        return lx.linear_solve(wrap(to_lineax(A), s), jnp.ones(len(A.diag)), solver).value.sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)), static_argnums=2)
    assert_close(*(both(Maker().low_rank(4), -2.0, x) for x in (StructuredSolver(), lx.LU())))
    assert largest_array(jax.grad(total), Maker().low_rank(40_000), 2.0) < 10**6


def test_lineax_tags_are_true_in_both_directions():
    band = to_lineax(tg.TriangularBanded(np.ones((3, 4))))
    assert lx.is_lower_triangular(band) and lx.is_upper_triangular(band.T)
    assert lx.is_positive_semidefinite(to_lineax(tg.LowRank(S[:, :1])))
    for A in (-tg.PDMat(S), tg.Kronecker(-tg.PDMat(S), tg.PDMat(S))):
        operator = to_lineax(A)
        assert not lx.is_positive_semidefinite(operator)
        b = jnp.ones(A.shape[0])
        assert_close(
            lx.linear_solve(operator, b, StructuredSolver()).value, np.linalg.solve(twin(A), b)
        )
    tagged = lx.MatrixLinearOperator(jnp.asarray(S), lx.positive_semidefinite_tag)
    solve = jax.jit(lambda operator: tg.solve(from_lineax(operator), jnp.ones(2)))
    assert_close(solve(tagged + lx.DiagonalLinearOperator(jnp.array([-3.0, 0]))), [-1 / 3, 2 / 3])
    assert isinstance(from_lineax(tagged + tagged), tg.PDMat)


@pytest.mark.covering("cholesky", "low_rank")
@pytest.mark.parametrize(
    "name", ["cholesky", "low_rank", "factor_only", "blocks", "ragged", "noisy_grid"]
)
def test_lineax_sum_with_a_negative_diagonal(name):
    A, b = Maker()(name, 4), jnp.arange(4.0)
    shift = -jnp.array([3, 0.1, 0, 7]) - (
        A.diag * np.array([0, 0, 1, 0]) if name == "low_rank" else 0
    )

    def total(A, shift):
        B = from_lineax(to_lineax(A) + lx.DiagonalLinearOperator(shift))
        return tg.solve(B, b).sum() + tg.logdet(B)

    def dense(A, shift):
        B = twin(A) + jnp.diag(shift)
        return jnp.linalg.solve(B, b).sum() + jnp.linalg.slogdet(B)[1]

    assert_close(total(A, shift), dense(A, shift))
    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(A, shift) for f in (total, dense)))


@pytest.mark.whole
def test_signed_low_rank_passes_the_checker():
    check_matrix(
        from_lineax(to_lineax(Maker().low_rank(5)) + lx.DiagonalLinearOperator(-jnp.arange(5.0)))
    )


def test_nuts_samples_a_restricted_site():
    prior = tg.MvNormal(0, tg.Diagonal([1.0, 2, 3])).restrict([[1, 1, 1]])
    chain = MCMC(
        NUTS(lambda: numpyro.sample("x", to_numpyro(prior))),
        num_warmup=200,
        num_samples=2000,
        progress_bar=False,
    )
    chain.run(key)
    draws = chain.get_samples()["x"]
    assert np.abs(draws.sum(axis=1)).max() < 1e-12
    assert_close(draws.var(axis=0), [5 / 6, 4 / 3, 3 / 2], 0.15)


def test_mean_field_elbo_with_a_flat_prior():
    def model():
        x = numpyro.sample("x", to_numpyro(tg.MvNormal(0, tg.Flat(2))))
        numpyro.sample("y", dist.Normal(x).to_event(1), obs=jnp.ones(2))

    def guide():
        numpyro.sample("x", to_numpyro(tg.MvNormal(1, np.eye(2))))

    assert abs(TraceMeanField_ELBO().loss(key, {}, model, guide)) < 1e-12  # the guide is exact


def test_series_under_a_mask():
    series = tg.StateSpace(tg.MvNormal(0, [[1.0]]), [[0.5]], [[1.0]], [[1.0]], [[1.0]])
    ys = np.sin(np.arange(10.0)).reshape(2, 5, 1)

    def model():
        with numpyro.plate("units", 2), numpyro.handlers.mask(mask=jnp.array([True, False])):
            numpyro.sample("y", to_numpyro(series, steps=5), obs=ys)

    assert_close(log_density(model, (), {}, {})[0], series.log_prob(ys[0]))


def test_point_estimates_in_a_subsampled_plate():
    def model():
        with numpyro.plate("units", 6, subsample_size=3) as rows:
            numpyro.sample("x", to_numpyro(tg.MvNormal(jnp.arange(12.0).reshape(6, 2)[rows], S)))

    svi = SVI(model, AutoDelta(model), numpyro.optim.SGD(0.5), Trace_ELBO())
    found = svi.run(key, 400, progress_bar=False).params["x_auto_loc"]
    assert_close(found, np.arange(12.0).reshape(6, 2), 1e-6)
