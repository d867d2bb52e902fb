"""`MvStudentT`, `Wishart` and `InverseWishart`, against SciPy, mpmath and dense autodiff."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.scipy.special import digamma, gammaln, multigammaln
from scipy import stats
from sklearn.datasets import load_iris

import tangents as tg
from tests.zoo import COVARIANCES, Maker, S, assert_close, largest_array, twin

TYPES = [*COVARIANCES, "noisy_grid", "semidefinite", "inverse_sparse", "toeplitz"]
FAMILIES = {tg.Wishart: stats.wishart, tg.InverseWishart: stats.invwishart}
key = jax.random.key(0)


def logdet(a):
    return jnp.linalg.slogdet(a)[1]


def dense_t(df, offset, a):
    n, squares = len(a), offset @ jnp.linalg.solve(a, offset)
    constant = gammaln((df + n) / 2) - gammaln(df / 2) - n / 2 * jnp.log(df * np.pi)
    return constant - logdet(a) / 2 - (df + n) / 2 * jnp.log1p(squares / df)


def dense_wishart(df, scale, x):
    n, trace = len(x), jnp.trace(jnp.linalg.solve(scale, x))
    powers = (df - n - 1) * logdet(x) - df * logdet(2 * scale)
    return (powers - trace) / 2 - multigammaln(df / 2, n)


@pytest.mark.covering("dense")
@pytest.mark.parametrize("name", TYPES)
def test_student_matches_scipy(name):
    make = Maker()
    p, x = tg.MvStudentT(3.5, make.normal(4), make(name, 4), validate=False), make.normal(4)
    a = np.asarray(twin(p.scale))

    @jax.jit
    def ours(p):
        rest, part = p.given([2, 0], x[[2, 0]]), p.marginal(np.array([2, 0]))
        halves = rest.log_prob(x[[1, 3]]), part.log_prob(x[[2, 0]])
        image = p.affine(a[:2], 1).log_prob(x[:2])
        return (
            jax.value_and_grad(lambda p: p.log_prob(x))(p),
            p.entropy(),
            p.variance(),
            halves,
            image,
        )

    (value, gradient), entropy, variance, (rest, part), image = ours(p)
    theirs, loc = stats.multivariate_t(p.loc, a, 3.5), np.asarray(p.loc)
    assert_close((value, rest + part), (theirs.logpdf(x),) * 2)
    assert_close(
        part, stats.multivariate_t(loc[[2, 0]], a[[2, 0]][:, [2, 0]], 3.5).logpdf(x[[2, 0]])
    )
    assert_close(
        image, stats.multivariate_t(a[:2] @ loc + 1, a[:2] @ a @ a[:2].T, 3.5).logpdf(x[:2])
    )
    assert_close((entropy, variance), (theirs.entropy(), a.diagonal() * 3.5 / 1.5))
    assert_close(gradient, jax.jit(jax.grad(lambda p: dense_t(p.df, x - p.loc, twin(p.scale))))(p))


@pytest.mark.covering("dense-cholesky")
@pytest.mark.parametrize(
    ("name", "of_x"), [*zip(TYPES, TYPES[1:] + TYPES[:1], strict=True), ("diagonal", "banded")]
)
def test_wisharts_match_scipy(name, of_x):
    scale, x = Maker()(name, 4), Maker(1)(of_x, 4)
    a, b = np.asarray(twin(scale)), np.asarray(twin(x))

    def densities(df, scale, x):
        return [family(df, scale).log_prob(x) for family in FAMILIES]

    def dense(df, scale, x):
        s, x = twin(scale), twin(x)
        of_inverse = dense_wishart(df, jnp.linalg.inv(s), jnp.linalg.inv(x)) - 5 * logdet(x)
        return [dense_wishart(df, s, x), of_inverse]

    def both(f):
        return jax.jit(lambda *args: (f(*args), jax.jacrev(f, (0, 1, 2))(*args)))(6.5, scale, x)

    values, gradients = both(densities)
    assert_close(tuple(values), tuple(theirs(6.5, a).logpdf(b) for theirs in FAMILIES.values()))
    assert_close(gradients, both(dense)[1])

    @jax.jit
    def moments(scale):
        p, q = (family(6.5, scale) for family in FAMILIES)
        return (
            p.entropy(),
            q.entropy() - p.entropy(),
            *map(tg.to_dense, (p.expectation(), q.expectation())),
        )

    # Inverting X moves the entropy by −(n + 1) E log det X, and inverts the scale.
    of_inverse = (
        np.sum(digamma((6.5 - np.arange(4)) / 2)) + np.linalg.slogdet(2 * np.linalg.inv(a))[1]
    )
    entropies = [stats.wishart(6.5, s).entropy() for s in (a, np.linalg.inv(a))]
    expected = entropies[0], entropies[1] - 5 * of_inverse - entropies[0], 6.5 * a, a / 1.5
    assert_close(moments(scale), expected)


def test_known_wishart_density():
    assert_close(tg.Wishart(5, [[2, 1], [1, 2]]).log_prob([[4, 2], [2, 5]]), -6.6300590, 1e-8)


@pytest.mark.whole
@pytest.mark.parametrize("family", FAMILIES)
def test_wishart_samples_have_the_closed_forms_for_their_means(family):
    p, q = family(9.5, tg.Cholesky([[1, 0], [2, 1]])), family(8, S)

    @jax.jit
    def estimates(p):
        draws = p.sample(key, 100_000)
        factor = draws if family is tg.Wishart else draws.operand
        assert isinstance(factor, tg.Cholesky)
        own = p.log_prob(draws)
        found = tg.to_dense(draws), tg.logdet(draws), -own, own - q.log_prob(draws)
        return [x.mean(0) for x in found]

    def exact(p):
        return [
            tg.to_dense(p.expectation()),
            p.expected_logdet(),
            p.entropy(),
            tg.kl_divergence(p, q),
        ]

    direction = jax.tree.map(jnp.ones_like, p)
    found, expected = (jax.jvp(f, (p,), (direction,)) for f in (estimates, jax.jit(exact)))
    assert_close(found[0], expected[0], 0.02)
    assert_close(found[1], expected[1], 0.06)  # derivatives are the noisier
    assert p.kl_divergence(p) == 0


@pytest.mark.whole
def test_student_samples():
    p = tg.MvStudentT([3, 30], [1, 2], S)
    draws = np.asarray(p.sample(key, 4000))
    assert (
        draws.shape == (4000, 2, 2) and abs(np.corrcoef(np.sign(draws[..., 0] - 1).T)[0, 1]) < 0.05
    )
    for member, df in enumerate((3, 30)):
        offsets = draws[:, member] - [1, 2]
        squares = np.sum(offsets @ np.linalg.inv(S) * offsets, axis=1)
        assert stats.kstest(squares / 2, stats.f(2, df).cdf).pvalue > 0.01
    slope = jax.grad(lambda df: jnp.mean(tg.MvStudentT(df, 0, [[1]]).sample(key, 200_000) ** 2))
    assert_close(jax.jit(slope)(10.0), -2 / 64, 0.05)  # that of df / (df − 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_degrees_of_freedom_and_far_tails(dtype):
    dfs, xs = np.array([1e-3, 4, 7, 25, 1e4, 1e10], dtype), np.array([0.5, 1e25, 3, 2, 1, 1], dtype)

    @jax.jit
    @jax.vmap
    def ours(df, x):
        one = jnp.ones((1, 1), dtype)
        student = tg.MvStudentT(df, 0, one)
        return student.log_prob(x[None]), student.entropy(), tg.Wishart(df, one).log_prob(df * one)

    with mpmath.workdps(50):
        for df, x, *found in zip(dfs.tolist(), xs.tolist(), *ours(dfs, xs), strict=True):
            a, log, gamma = mpmath.mpf(df) / 2, mpmath.log, mpmath.loggamma
            peak = gamma(a + 0.5) - gamma(a) - log(2 * a * mpmath.pi) / 2
            entropy = (a + 0.5) * (mpmath.digamma(a + 0.5) - mpmath.digamma(a)) - peak
            wishart = (a - 1) * log(2 * a) - a - a * log(2) - gamma(a)
            expected = peak - (a + 0.5) * log(1 + x * x / (2 * a)), entropy, wishart
            assert_close(
                tuple(map(float, found)), tuple(map(float, expected)), 50 * np.finfo(dtype).eps
            )


def test_edges_of_the_student():
    gaussian, x = tg.MvNormal(0, S), np.array([1.0, -2])
    assert_close(tg.MvStudentT(np.inf, 0, S).log_prob(x), gaussian.log_prob(x))
    assert tg.MvStudentT(3, 0, S).log_prob([np.inf, np.inf]) == -np.inf
    np.testing.assert_equal(
        np.array(tg.MvStudentT([1, 2, 4], 0, [[1]]).variance()), [[np.nan], [np.inf], [2]]
    )
    line = tg.MvStudentT(3, 0, tg.LowRank([[1], [2]]))
    assert_close(line.given([0], [3]).loc, [6.0])
    with pytest.raises(tg.NotPositiveDefiniteError, match="no density"):
        line.log_prob(x)


@pytest.mark.parametrize(
    ("build", "df"),
    [(lambda df: tg.MvStudentT(df, 0, S), 0.0), (lambda df: tg.InverseWishart(df, S), 1.0)],
)
def test_invalid_degrees_of_freedom(build, df):
    for bad in (df, np.nan):
        with pytest.raises(tg.TangentError, match=f"df must be greater than {df:g}"):
            build(bad)

    def results(df):
        p = build(df)
        found = p.log_prob(S), p.entropy(), *jax.tree.leaves(p.sample(key))
        return jnp.stack([jnp.sum(x) for x in found])

    assert np.isnan(jax.jit(lambda df: jax.jvp(results, (df,), (1.0,)))(df - 0.5)).all()


def test_bad_arguments_of_the_wisharts():
    for call, words in [
        (lambda: tg.InverseWishart(3, S).expectation(), "df > n"),
        (lambda: tg.Wishart(3, S).log_prob(-S), "positive definite"),
        (lambda: tg.Wishart(3, S).log_prob(np.eye(3)), "2 × 2"),
        (lambda: tg.kl_divergence(tg.Wishart(3, S), tg.InverseWishart(3, S)), "closed form"),
        (lambda: tg.kl_divergence(*[tg.MvStudentT(3, 0, S)] * 2), "closed form"),
    ]:
        with pytest.raises(tg.TangentError, match=words):
            call()


@pytest.mark.whole
@pytest.mark.parametrize("name", ["low_rank", "inverse_banded", "blocks"])
def test_no_dense_matrix_is_formed(name):
    n = 400

    def work(A):
        t, x = tg.MvStudentT(3, 0, A), jnp.ones(n)
        found = [t.log_prob(t.sample(key)), t.entropy(), t.variance(), t.given(slice(4), x[:4]).df]
        for p in (family(n + 2, A) for family in FAMILIES):
            found += [p.log_prob(A), p.entropy(), p.kl_divergence(p), tg.trace(p.expectation())]
        return sum(map(jnp.sum, found))

    assert largest_array(jax.grad(work), Maker()(name, n)) < n * n // 4


def test_iris_by_maximum_likelihood():
    data = load_iris().data
    point, unravel = ravel_pytree(tg.unconstrained((data.mean(0), tg.Cholesky(np.eye(4)))))
    loss = jax.value_and_grad(
        lambda x: -tg.MvStudentT(4, *tg.constrained(unravel(x))).log_prob(data).sum()
    )
    found = scipy.optimize.minimize(jax.jit(loss), point, jac=True, method="BFGS")
    assert found.fun == pytest.approx(398.8843828, abs=1e-6)
