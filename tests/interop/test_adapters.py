import importlib
import sys
from contextlib import nullcontext

import distrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, TraceMeanField_ELBO
from numpyro.infer.util import log_density

import tangents as tg
from tangents.interop.distrax import from_distrax, to_distrax
from tangents.interop.lineax import StructuredSolver, from_lineax, to_lineax
from tangents.interop.numpyro import from_numpyro, to_numpyro
from tangents.testing import check_matrix
from tests.zoo import Maker, assert_close, largest_array, twin

pytestmark = pytest.mark.usefixtures("standard_promotion")
key, x = jax.random.key(0), jnp.array([0.3, -1, 2])
A = jnp.asarray(Maker().array(3))


@pytest.mark.parametrize(
    ("convert", "build", "result"),
    [
        (from_numpyro, lambda A: dist.MultivariateNormal(A[0], A @ A.T).expand([2]), tg.Cholesky),
        (
            from_numpyro,
            lambda A: dist.LowRankMultivariateNormal(A[0], A[:, :2], A[1] ** 2),
            tg.LowRankPlusDiagonal,
        ),
        (
            from_numpyro,
            lambda A: dist.Normal(A[0, 1], A[0, 0]).expand([3]).to_event(1),
            tg.Diagonal,
        ),
        (from_distrax, lambda A: distrax.MultivariateNormalDiag(A[0], A[1]), tg.Diagonal),
        (from_distrax, lambda A: distrax.MultivariateNormalTri(A[0], A), tg.Cholesky),
        (from_distrax, lambda A: distrax.MultivariateNormalTri(A[0], A, is_lower=False), tg.PDMat),
        (from_distrax, lambda A: distrax.MultivariateNormalFullCovariance(A[0], A @ A.T), tg.PDMat),
        (
            from_distrax,
            lambda A: distrax.MultivariateNormalDiagPlusLowRank(
                A[0], jnp.diag(A), A[:, :1], A[:, 2:]
            ),
            tg.AbstractPDMatrix,
        ),
        (
            from_distrax,
            lambda A: distrax.Independent(distrax.Normal(A[0], A[0, 0]), 1),
            tg.Diagonal,
        ),
    ],
)
def test_their_gaussians_keep_structure_and_gradients(convert, build, result):
    assert isinstance(jax.eval_shape(lambda A: convert(build(A)), A).cov, result)
    ours = jax.jit(jax.value_and_grad(lambda A: convert(build(A)).log_prob(x).sum()))
    assert_close(ours(A), jax.jit(jax.value_and_grad(lambda A: build(A).log_prob(x).sum()))(A))


@pytest.mark.whole
def test_distrax_low_rank_stays_thin():
    def build(n):
        make = Maker()
        return from_distrax(
            distrax.MultivariateNormalDiagPlusLowRank(
                make.normal(n), make.positive(n), make.normal(n, 2)
            )
        )

    check_matrix(build(3).cov)
    assert largest_array(jax.grad(tg.kl_divergence), build(100), build(100)) < 100**2 // 4


@pytest.mark.parametrize(
    ("to", "back", "theirs", "kl"),
    [
        (to_numpyro, from_numpyro, dist.Normal(x, 2.0).to_event(1), dist.kl_divergence),
        (
            to_distrax,
            from_distrax,
            distrax.MultivariateNormalDiag(x, 2 * jnp.ones(3)),
            lambda p, q: p.kl_divergence(q),
        ),
    ],
    ids=["numpyro", "distrax"],
)
def test_ours_in_their_library(to, back, theirs, kl):
    p, q = Maker(batch=(2,)).gaussian("inverse_banded", 3), tg.MvNormal(x, tg.Diagonal([4, 4, 4]))
    assert back(to(p)) is p
    assert (to(p).batch_shape, to(p).event_shape) == ((2,), (3,))

    def through(d):
        return jnp.sum(kl(d, theirs) + 2 * kl(theirs, d) + d.log_prob(x) + d.entropy())

    def direct(p):
        return jnp.sum(
            tg.kl_divergence(p, q) + 2 * tg.kl_divergence(q, p) + p.log_prob(x) + p.entropy()
        )

    assert_close(
        jax.jit(jax.value_and_grad(lambda p: jax.jit(through)(to(p))))(p),
        jax.jit(jax.value_and_grad(direct))(p),
    )
    with pytest.raises(tg.TangentError, match="Gaussian over vectors"):
        back(dist.Normal())


@pytest.mark.whole
def test_prior_and_guide_in_svi_and_nuts():
    prior = Maker().gaussian("low_rank", 3)
    posterior = prior.condition(np.eye(3), x, tg.ScaledIdentity(1, 3))

    def latent():
        return numpyro.sample("z", to_numpyro(prior))

    def model():
        numpyro.sample("y", dist.Normal(latent(), 1).to_event(1), obs=x)

    def guide():
        mean, factor = numpyro.param("mean", jnp.zeros(3)), numpyro.param("factor", jnp.eye(3))
        numpyro.sample("z", to_numpyro(tg.MvNormal(mean, tg.Cholesky(factor))))

    # With no data, the loss is the KL itself: exact, so it was not sampled.
    loss = TraceMeanField_ELBO().loss(key, {}, latent, guide)
    assert_close(loss, tg.kl_divergence(tg.MvNormal(0, np.eye(3)), prior))
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), TraceMeanField_ELBO(64))
    assert_close(svi.run(key, 500, progress_bar=False).params["mean"], posterior.mean, 0.1)
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(key)
    draws = mcmc.get_samples()["z"]
    assert_close((draws.mean(0), draws.var(0)), (posterior.mean, posterior.variance()), 0.1)


@pytest.mark.parametrize(
    ("build", "solver"),
    [
        (lambda make: make.low_rank(4), lx.CG(1e-13, 1e-13)),
        (lambda make: make.kronecker(4), StructuredSolver()),
        (lambda make: make.dense(4), lx.AutoLinearSolver(True)),
        (lambda make: make.diagonal(4), lx.AutoLinearSolver(True)),
        (lambda make: make.banded(4, 1), lx.AutoLinearSolver(True)),
        (lambda make: tg.Triangular(make.array(4), lower=False), lx.AutoLinearSolver(True)),
    ],
)
def test_our_matrices_as_lineax_operators(build, solver):
    A, b = build(Maker()), jnp.arange(4.0)
    assert from_lineax(to_lineax(A)) is A
    ours = jax.value_and_grad(lambda A: lx.linear_solve(to_lineax(A), b, solver).value @ b)
    assert_close(
        jax.jit(ours)(A), jax.jit(jax.value_and_grad(lambda A: jnp.linalg.solve(twin(A), b) @ b))(A)
    )


def test_structured_solver_forms_no_matrix():
    def f(A):
        return lx.linear_solve(to_lineax(A), jnp.ones(100), StructuredSolver()).value.sum()

    assert largest_array(jax.grad(f), Maker().low_rank(100)) <= 400


@pytest.mark.parametrize(
    ("operator", "result"),
    [
        (
            lx.DiagonalLinearOperator(x) + lx.IdentityLinearOperator(jax.eval_shape(lambda: x)),
            tg.Diagonal,
        ),
        (
            lx.TaggedLinearOperator(
                lx.TridiagonalLinearOperator(x, x[1:], x[1:]), lx.symmetric_tag
            ),
            tg.SymmetricBanded,
        ),
        (lx.MatrixLinearOperator(A @ A.T, lx.positive_semidefinite_tag), tg.PDMat),
        (lx.MatrixLinearOperator(jnp.triu(A), lx.upper_triangular_tag), tg.Triangular),
        (lx.MatrixLinearOperator(A), jax.Array),
    ],
)
def test_from_lineax(operator, result):
    assert isinstance(from_lineax(operator), result)
    assert_close(tg.to_dense(from_lineax(operator)), operator.as_matrix())


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [("optim", "optax", "optim")]
    + [(f"interop.{x}", x, x) for x in ("numpyro", "distrax", "lineax")],
)
def test_missing_extra_is_named(module, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"tangents.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"`{extra}` extra"):
        importlib.import_module(f"tangents.{module}")


@pytest.mark.parametrize("plate", [True, False])
@pytest.mark.parametrize("steps", [3, 5])
def test_numpyro_scan_gives_the_joint_density(steps, plate):
    cov, data = Maker().spd(2), jnp.array(Maker(1).normal(steps, *[3] * plate, 2))

    def model(normal):
        def body(c, y):
            with numpyro.plate("members", 3) if plate else nullcontext():
                numpyro.sample("y", normal(c * jnp.ones(2), cov), obs=y)
            return c + 1, None

        scan(body, 0.0, data)

    ours, theirs = (
        log_density(model, (normal,), {}, {})[0]
        for normal in (lambda *args: to_numpyro(tg.MvNormal(*args)), dist.MultivariateNormal)
    )
    assert_close(ours, theirs)
