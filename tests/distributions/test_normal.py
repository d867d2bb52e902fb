import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import STRUCTURES, Maker, S, Toeplitz, assert_close, equations, twin

N, kl, I2 = tg.MvNormal, tg.kl_divergence, np.eye(2)


def K(a, b):
    return jnp.array([[a, b], [b, a]])


def test_known_divergences():
    assert_close(kl(N([1, 0], tg.Diagonal([1, 4])), N(0, S)), 0.8561589638)
    assert_close(kl(N(0, tg.Kronecker(S, tg.Diagonal([1, 2, 3]))), N(0, np.eye(6))), 5.5603220978)
    assert_close(kl(N(0, tg.Cholesky([[-2, 0], [1, 3]])), N(0, I2)), 4.2082405308)
    value, gradient = jax.value_and_grad(lambda ab: kl(N(0, K(1, 0.1)), N(0, K(*ab))))((1.0, 0.1))
    assert (value, *gradient) == (0, 0, 0)
    assert_close(jax.hessian(lambda m: kl(N(m, S), N(0, S)))(np.zeros(2)), np.linalg.inv(S))


@pytest.mark.parametrize("wrap", [tg.PDMat, tg.Cholesky.from_matrix])
@pytest.mark.parametrize("prior", [tg.PDMat(I2), tg.Diagonal([1, 1])], ids=["dense", "diagonal"])
def test_kl_summed_by_hand_has_the_fused_gradient(wrap, prior):
    def by_hand(p, q):
        terms = tg.trace(tg.solve(q.cov, p.cov)) + tg.invquad(q.cov, p.mean - q.mean)
        return (terms + tg.logdet(q.cov) - tg.logdet(p.cov) - 2) / 2

    for f in (kl, by_hand):
        result = jax.jit(jax.value_and_grad(lambda x, f=f: f(N(0, wrap(K(1, x))), N(0, prior))))(
            0.1
        )
        assert_close(result, (-np.log1p(-0.01) / 2, 0.1 / 0.99))


@pytest.mark.covering("jacrev-jacfwd", "jacfwd-jacrev")
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_all_four_nestings(outer, inner):
    for build in (lambda s: tg.ScaledIdentity(s, 3), lambda s: s * jnp.eye(3)):
        first = inner(lambda s, build=build: kl(N(0, build(s)), N(0, build(1.0))))
        assert_close(
            jax.jit(lambda s, first=first: (first(s), outer(first)(s)))(2.0), (0.75, 0.375)
        )


@pytest.mark.parametrize("a", [1, 3, 7])
def test_float32_does_not_cancel(a):
    p, q = np.float32(a * (1 + 2**-12)), np.float32(a)
    for build in (lambda s: tg.ScaledIdentity(s, 4), lambda s: s * np.eye(4, dtype="float32")):
        value = kl(N(0, build(p)), N(0, build(q)))
        assert value.dtype == np.float32
        np.testing.assert_allclose(value, 5.959494527e-8, rtol=1e-6)


def test_batches_broadcast():
    p, q = N([[[0, 0]], [[2, 0]]], I2), N(0, np.multiply.outer([1, 2, 4], I2))
    assert_close(kl(p, q), [[0, 0.1931471806, 0.6362943611], [2, 1.1931471806, 1.1362943611]])


def test_what_vmap_returns_is_a_batch():
    means = np.arange(6.0).reshape(3, 2)
    p = jax.vmap(lambda m: N(m, I2))(means)
    assert (p.batch_shape, p.sample(jax.random.key(0)).shape) == ((3,), (3, 2))
    scales = np.array([1.0, 2, 4])
    nested = jax.vmap(lambda s: N(means, tg.ScaledIdentity(s, 2)))(scales)
    expected = [scipy.stats.multivariate_normal(cov=s * I2).logpdf(means) for s in scales]
    assert_close(nested.log_prob([0, 0]), np.array(expected))


def test_known_densities_and_no_stale_factor():
    p = N(0, S)
    assert_close(p.log_prob([1, 0]), -2.7205165441)
    assert_close(jax.tree.map(lambda x: 4 * x, p).log_prob([1, 0]), -3.8568109052)
    assert_close(N([1, 0], 0.5 * I2).log_prob([0, 0]), -2.1447298858)


def test_construction_gives_the_caller_a_canonical_gradient():
    assert_close(jax.grad(lambda A: N(0, A).cov.matrix[0, 1])(S), [[0, 0.5], [0.5, 0]])


@pytest.mark.covering(
    "dense", "cholesky", "diagonal", "scaled", "banded", "blocks", "inverse_dense", "low_rank"
)
@pytest.mark.parametrize(
    "name",
    [
        *STRUCTURES,
        "inverse_dense",
        "inverse_low_rank",
        "inverse_banded",
        "ragged",
        "toeplitz",
        "noisy_grid",
    ],
)
def test_methods_match_scipy(name):
    p, x = Maker().gaussian(name, 6), Maker(1).normal(3, 6)
    dense = np.asarray(jax.jit(twin)(p.cov))
    theirs = scipy.stats.multivariate_normal(p.mean, dense)

    @jax.jit
    def ours(p):
        draws = p.sample(jax.random.key(0), 20000)
        return p.log_prob(x), p.entropy(), p.variance(), tg.cross_entropy(p, p), draws

    *results, draws = ours(p)
    assert_close(
        tuple(results), (theirs.logpdf(x), theirs.entropy(), np.diag(dense), theirs.entropy())
    )
    assert_close((draws.mean(0), np.cov(draws.T)), (p.mean, dense), 0.05, floor=1)


@pytest.mark.covering("dense")
@pytest.mark.parametrize("name", ["dense", "inverse_low_rank"])
def test_methods_pass_check_rule(name):
    def methods(p, x):
        return p.log_prob(x), p.entropy(), p.variance(), p.sample(jax.random.key(0), 2)

    check_rule(methods, Maker().gaussian(name, 5), Maker(1).normal(2, 5), forward_mode=True)


def test_kl_inside_scan():
    def total(covs):
        return jax.lax.scan(lambda c, A: (c + kl(N(1, A), N(0, S)), None), 0.0, covs)[0]

    covs = Maker(batch=(3,)).spd(2)
    assert_close(jax.grad(total)(covs), (np.linalg.inv(S) - np.linalg.inv(covs)) / 2)


def test_work_that_is_not_asked_for_is_not_done():
    n, members = 40, 50
    P, Q = Maker(batch=(members,)).spd(n), Maker().spd(n)

    def loss(P, Q, mean):
        return kl(N(mean, P), N(0, Q)).sum()

    def matrices_found(function):
        text = jax.jit(function).lower(P[0], Q, np.ones(n)).as_text()
        (results,) = re.findall(r"@tangents_kernel.* -> (.*)", text)
        return results.count(f"{n}x{n}x")

    assert list(map(matrices_found, (loss, jax.grad(loss), jax.grad(loss, (0, 1))))) == [0, 1, 2]
    # Many means and one covariance: no matrix for each member, in either pass.
    for f in (loss, lambda P, Q, x: N(0, P).log_prob(x).sum()):
        found = equations(jax.grad(f, (0, 1, 2)), P[0], Q, np.ones((members, n)))
        assert max(v.aval.size for e in found for v in e.outvars) <= members * n


def test_register_kl():
    class Special(Toeplitz):
        pass

    def constant(value):
        return lambda p, q: value + p.mean[0] + q.mean[0]

    special, diagonal = (
        N([[1, 0], [2, 0]], Special(jnp.array([2.0, 1]))),
        N(10, tg.Diagonal([1, 1])),
    )
    assert "closed form" in tg.explain_kl(special, diagonal).rule
    kl(special, diagonal)  # compiled before the rules change
    tg.register_kl(Special, tg.AbstractMatrix)(constant(100))
    tg.register_kl(Special, tg.Diagonal)(constant(200))
    tg.register_kl(Special, tg.Diagonal)(constant(300))
    assert_close(kl(special, diagonal), [311, 312])
    assert "registered" in tg.explain_kl(special, diagonal).rule
    tg.register_kl(tg.AbstractMatrix, Special)(constant(400))
    with pytest.raises(tg.TangentError, match=r"register_kl\(Special, Special\)"):
        kl(special, special)


@pytest.mark.covering("low_rank-scaled", "banded-dense", "blocks-blocks")
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *zip(STRUCTURES, STRUCTURES[::-1], strict=True),
        ("scaled", "diagonal"),
        ("blocks", "blocks"),
        ("inverse_low_rank", "inverse_banded"),
    ],
)
def test_wasserstein_matches_scipy(first, second):
    p, q = Maker(0).gaussian(first, 4), Maker(1).gaussian(second, 4)
    P, Q = jax.jit(lambda p, q: (twin(p.cov), twin(q.cov)))(p, q)
    root = scipy.linalg.sqrtm(P)
    middle = scipy.linalg.sqrtm(root @ Q @ root)
    value = np.sum((p.mean - q.mean) ** 2) + np.trace(P + Q - 2 * middle)
    transport = np.linalg.solve(root, np.linalg.solve(root, middle).T)
    in_cov = jax.jit(lambda A: jax.vjp(twin, A)[1](np.eye(4) - transport)[0])(p.cov)
    assert_close(
        jax.jit(jax.value_and_grad(tg.wasserstein2))(p, q), (value, 2 * (p.mean - q.mean), in_cov)
    )


@pytest.mark.whole
def test_wasserstein_is_smooth_at_the_identity_and_at_equality():
    p = N(0, np.eye(3))
    check_rule(tg.wasserstein2, p, N(1, 4 * np.eye(3)), forward_mode=True)
    for q in (p, Maker().gaussian("dense", 3)):
        assert_close(jax.value_and_grad(tg.wasserstein2)(q, q), (0, tg.zero_tangent(q)))
    large = N(0, tg.Diagonal(np.ones(10**5))), N(0, tg.ScaledIdentity(4, 10**5))
    assert_close(tg.wasserstein2(*large), 10**5)
