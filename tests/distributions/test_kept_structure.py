"""Structure survives each call, for users' types too, and each matrix is factorised once."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import tangents as tg
from tangents.protocol import definite
from tests.zoo import Maker, assert_close, dense_kl, graph, largest_array, twin


class Wrapper(tg.AbstractPDMatrix):
    inner: tg.AbstractMatrix

    def to_dense(self):
        return self.inner.to_dense()

    @property
    def matrix_shape(self):
        return self.inner.matrix_shape

    def matmul_columns(self, x):
        return self.inner.matmul_columns(x)


class Sparse(Wrapper):
    def sparse_form(self):
        return self.inner


class Banded(Wrapper):
    matrix_traits = tg.Traits(definite=True, half_bandwidth=2)

    def lower_bands(self, width):
        return self.inner.lower_bands(width)


class Thin(Wrapper):
    def covariance_form(self):
        return definite(self.inner)


WRAPPED = {
    "sparse": lambda n: Sparse(graph("grid", n)),
    "banded": lambda n: Banded(Maker().banded(n)),
    "low_rank": lambda n: Thin(Maker().low_rank(n)),
}


def calls(precision):
    n = precision.matrix_shape[0]
    p, x = tg.MvNormal.from_precision(0, precision), jnp.cos(jnp.arange(float(n)))
    other = tg.MvNormal.from_precision(1, jax.tree.map(lambda x: 2 * x, precision))
    found = [
        p,
        p.condition(None, x, tg.ScaledIdentity(1, n)),
        p.condition(tg.Diagonal(x), x, tg.ScaledIdentity(1, n)),
        p.laplace(None, lambda eta: eta - jnp.exp(eta))[0],
        p.given([0, 2], x[:2]),
    ]
    numbers = tg.kl_divergence(p, other), p.log_prob(x), p.log_prob(x, observed=x > 0), p.entropy()
    return numbers, [(q.mean, q.variance()) for q in found], p.sample(jax.random.key(0))


@pytest.mark.covering("sparse")
@pytest.mark.parametrize("name", WRAPPED)
def test_wrapper_has_the_cost_of_what_it_wraps(name):
    A = WRAPPED[name](900)
    assert largest_array(calls, A) == largest_array(calls, A.inner) < 900**2 // 4


@pytest.mark.whole
@pytest.mark.parametrize("name", WRAPPED)
def test_wrapper_has_the_results_of_what_it_wraps(name):
    A = WRAPPED[name](9)
    assert_close(jax.jit(calls)(A), jax.jit(calls)(A.inner))


def test_laplace_keeps_a_chain():
    def posterior(count):
        p = tg.MvNormal.from_precision(0, Maker().chain(2 * count), validate=False)
        H = tg.BlockDiagonal(Maker().normal(count, 1, 2))
        return p, H, lambda p: p.laplace(H, lambda eta: 2 * eta - jnp.exp(eta))[0]

    p, _, fit = posterior(20_000)
    assert isinstance(jax.eval_shape(fit, p).cov.operand, tg.BlockTridiagonal)
    p, H, fit = posterior(3)
    q, h, prior = jax.jit(fit)(p), twin(H), twin(p.cov.operand)
    rates = np.exp(h @ q.mean)
    assert_close(prior @ q.mean, h.T @ (2 - rates))
    assert_close(twin(q.cov.operand), prior + h.T @ np.diag(rates) @ h)


def test_online_regression_warns_once_the_factor_is_wide():
    p = tg.MvNormal.from_precision(0, tg.LowRankPlusDiagonal(np.eye(3), np.ones(3)))
    with pytest.warns(UserWarning, match="start from a Cholesky") as caught:
        p.condition([[1, 2, 3]], [1], [[1]])
    assert caught[0].filename == __file__


def test_filter_with_no_process_noise_keeps_its_class():
    F, start = np.array([[1.0, 1], [0, 1]]), tg.MvNormal(0, tg.Cholesky(np.eye(2)))
    end = jax.lax.fori_loop(0, 3, lambda _, p: p.affine(F, noise=tg.ScaledIdentity(0, 2)), start)
    assert_close(twin(end.cov), [[10, 3], [3, 1]])


def factorisations(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return len(re.findall('"sparse_factorise"|"band_cholesky"', text))


@pytest.mark.parametrize("name", ["sparse", "banded"])
def test_each_matrix_is_factorised_once(name):
    A, x = Maker()(name, 8), np.ones(8)
    H = sp.eye_array(8) + sp.eye_array(8, k=1) if name == "sparse" else None

    def field(A):
        return tg.MvNormal.from_precision(0, A)

    assert factorisations(lambda A: field(A).log_prob(x), A) == 1
    assert factorisations(lambda A: tg.MvNormal(0, A).log_prob(x), A) == 1
    assert factorisations(lambda A: field(A).sample(jax.random.key(0)), A) == 1
    assert factorisations(lambda A: field(A).update(H, x, tg.Diagonal(x))[1], A) == 2
    assert factorisations(lambda A: tg.kl_divergence(field(A), field(2 * A)), A) == 2


def test_update_reads_its_noise_once(monkeypatch):
    reads, read = [], tg.SymmetricBanded.covariance_form
    monkeypatch.setattr(tg.SymmetricBanded, "covariance_form", lambda A: reads.append(A) or read(A))
    noise = tg.SymmetricBanded([[2.0, 2, 2], [1, 1, 0]])
    p = tg.MvNormal(0, tg.Cholesky(np.eye(3)))
    jax.make_jaxpr(lambda noise: p.update(np.ones((3, 3)), np.ones(3), noise))(noise)
    assert len(reads) == 1


class Markov(tg.AbstractPDMatrix):
    """A covariance whose author knows its precision."""

    precision: tg.AbstractMatrix

    def to_dense(self):
        return jnp.linalg.inv(self.precision.to_dense())

    @property
    def matrix_shape(self):
        return self.precision.matrix_shape

    def inverse_form(self):
        return self.precision

    def matmul_columns(self, x):
        return self.precision.solve_columns(x)

    def logdet(self):
        return -definite(self.precision).logdet()


def numbers_from_precision(cov):
    n = cov.matrix_shape[0]
    p, x = tg.MvNormal(0, cov), jnp.cos(jnp.arange(float(n)))
    other = tg.MvNormal(1, jax.tree.map(lambda x: 2 * x, cov))
    posterior, evidence = p.update(None, x, tg.ScaledIdentity(1, n))
    masked = p.log_prob(x, observed=x > 0)
    return tg.kl_divergence(p, other), masked, evidence, posterior.mean, p.variance()


@pytest.mark.covering("banded")
@pytest.mark.parametrize("name", WRAPPED)
def test_type_that_gives_its_precision_has_that_cost(name):
    A = WRAPPED[name](900).inner
    ours, built_in = (largest_array(numbers_from_precision, f(A)) for f in (Markov, tg.Inverse))
    assert ours == built_in < 900**2 // 4


@pytest.mark.covering("banded")
@pytest.mark.parametrize("name", WRAPPED)
def test_type_that_gives_its_precision_matches_dense_algebra(name):
    def dense(A):
        cov, x = jnp.linalg.inv(twin(A)), jnp.cos(jnp.arange(9.0))
        logpdf, seen = jax.scipy.stats.multivariate_normal.logpdf, np.cos(np.arange(9)) > 0
        p, q = SimpleNamespace(mean=0 * x, cov=cov), jax.tree.map(lambda x: 2 * x, A)
        kl = dense_kl(p, SimpleNamespace(mean=0 * x + 1, cov=jnp.linalg.inv(twin(q))))
        masked, total = logpdf(x[seen], 0 * x[seen], cov[seen][:, seen]), cov + jnp.eye(9)
        return kl, masked, logpdf(x, 0 * x, total), cov @ jnp.linalg.solve(total, x), jnp.diag(cov)

    def with_gradient(numbers):
        def total(A):
            found = numbers(A)
            return sum(map(jnp.sum, found)), found

        return jax.jit(jax.grad(total, has_aux=True))(WRAPPED[name](9).inner)

    assert_close(with_gradient(lambda A: numbers_from_precision(Markov(A))), with_gradient(dense))
