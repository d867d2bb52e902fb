"""A Kronecker product plus noise, at the repeated and zero eigenvalues that kernels have."""

import ast
import importlib
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from statsmodels.datasets import elnino

import tangents as tg
from tangents import protocol
from tangents.optim import retract
from tests.zoo import Maker, assert_close, dense_kl, largest_array, twin

FOLDER = Path(tg.__file__).parent / "sum_of_kroneckers"
N = tg.MvNormal
x = Maker().normal(6)


def noisy(a, b, noise, kind=tg.SumOfKroneckers):
    return kind(tg.Kronecker(a, b), tg.ScaledIdentity(noise, len(a) * len(b)))


def test_el_nino():
    data = elnino.load_pandas().data.drop(columns="YEAR").to_numpy()
    years, months = (np.abs(np.subtract.outer(*[np.arange(n)] * 2)) for n in data.shape)
    p = N(0, noisy(np.exp(-years / 2), np.exp(-months / 4), 0.1))
    assert_close(p.log_prob(((data - data.mean()) / data.std()).ravel()), -483.7891816, 1e-9)


def root_of(a):
    """The symmetric root by Denman and Beavers' iteration, which needs no eigenvectors."""
    inv = jnp.linalg.inv
    step = lambda _, s: ((s[0] + inv(s[1])) / 2, (s[1] + inv(s[0])) / 2)  # noqa: E731
    return jax.lax.fori_loop(0, 12, step, (a, jnp.eye(len(a))))[0]


OTHER = N(x, Maker(1).kronecker(6))
FUNCTIONS = {
    "log_prob": (
        lambda A: N(0, A).log_prob(x),
        lambda a: jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, a),
    ),
    "inverse diagonal": (
        lambda A: tg.diag(tg.Inverse(A)) @ x,
        lambda a: jnp.diag(jnp.linalg.inv(a)) @ x,
    ),
    "unwhiten": (lambda A: tg.unwhiten(A, x) @ x[::-1], lambda a: root_of(a) @ x @ x[::-1]),
    "kl": (
        lambda A: tg.kl_divergence(OTHER, N(0, A)) + 2 * tg.kl_divergence(N(0, A), OTHER),
        lambda a: dense_kl(OTHER, N(0, a)) + 2 * dense_kl(N(0, a), OTHER),
    ),
}
POINTS = {
    "repeated and zero": (np.eye(2), np.ones((3, 3)), 0.3),
    "nearly repeated": (np.diag([1, 1 + 1e-9]), np.diag([1e-12, 0.004, 1]), 0.3),
    "all zero": (np.zeros((2, 2)), np.zeros((3, 3)), 2.0),
    "no noise": (np.eye(2), Maker().spd(3), 0.0),
}


@pytest.mark.covering("log_prob")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_orders_match_dense_autodiff(name):
    _, unravel = ravel_pytree(noisy(*POINTS["all zero"]))

    def orders(function):
        def at(fields):
            return function(unravel(fields))

        return jax.jit(lambda fields: (*jax.value_and_grad(at)(fields), jax.hessian(at)(fields)))

    ours, dense = FUNCTIONS[name]
    actual, expected = orders(ours), orders(lambda A: dense(twin(A)))
    for point in POINTS.values():
        fields = ravel_pytree(noisy(*point))[0]
        assert_close(actual(fields), expected(fields), 1e-11)


@pytest.mark.whole
def test_third_derivative_of_logdet():
    a, b, noise = POINTS["repeated and zero"]
    da, db = Maker().spd(2), Maker().spd(3)

    def third(logdet):
        f = lambda t: logdet(noisy(a + t * da, b + t * db, noise + t))  # noqa: E731
        return jax.jit(jax.grad(jax.jacfwd(jax.grad(f))))(0.0)

    assert_close(third(tg.logdet), third(lambda A: jnp.linalg.slogdet(twin(A))[1]))


def nested(make):
    first = tg.Kronecker(tg.Kronecker(make.spd(2), make.diagonal(3)), make.cholesky(6))
    return tg.SumOfKroneckers(
        first, tg.Kronecker(make.spd(2), tg.Kronecker(make.spd(3), make.spd(6)))
    )


@pytest.mark.whole
@pytest.mark.parametrize(
    "build", [lambda make: make.noisy_grid(36), nested], ids=["noise", "nested"]
)
def test_pair_above_the_size_that_is_formed(build):
    p, q = (N(make.normal(36), build(make)) for make in (Maker(0), Maker(1)))
    ours = jax.jit(jax.value_and_grad(tg.kl_divergence, (0, 1)))
    assert_close(ours(p, q), jax.jit(jax.value_and_grad(dense_kl, (0, 1)))(p, q))
    assert ours(p, p)[0] == 0
    assert not tg.explain_kl(p, q).forms_dense


@pytest.mark.whole
@pytest.mark.parametrize("copied", [False, True], ids=["ours", "a user's copy"])
def test_million_points_need_no_large_array(copied, tmp_path, monkeypatch):
    m, kind = 1000, tg.SumOfKroneckers
    if copied:
        shutil.copytree(FOLDER, tmp_path / "users_grid")
        monkeypatch.syspath_prepend(tmp_path)
        kind = importlib.import_module("users_grid.matrix").SumOfKroneckers

    def everything(a, noise, v):
        p, grid = N(v, noisy(a, a, noise, kind)), tg.Kronecker(a, a)
        others = [tg.Diagonal(v), grid, tg.Inverse(grid), noisy(a, a, 2 * noise, kind)]
        for other in others:
            assert "factors" in tg.explain_kl(N(0, other), p).time
            assert "factors" in tg.explain_kl(p, N(0, other)).time
        rows = p.marginal(slice(m, 5 * m)).affine(tg.Kronecker(a[:2, :4], a))
        noisier = tg.add(tg.scale(p.cov, 2), tg.ScaledIdentity(1, m * m))
        assert type(rows.cov) is type(noisier) is kind
        return p.log_prob(p.sample(jax.random.key(0))) + tg.kl_divergence(N(0, grid), p)

    shapes = [jax.ShapeDtypeStruct(shape, "float64") for shape in [(m, m), (), (m * m,)]]
    assert largest_array(jax.value_and_grad(everything), *shapes) <= 8 * m * m


def test_folder_uses_public_names_alone():
    source = "".join(path.read_text() for path in FOLDER.glob("*.py"))
    assert set(re.findall(r"\btg\.(\w+)", source)) <= set(tg.__all__)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tangents"):
            assert node.module == "tangents.protocol"
            assert {alias.name for alias in node.names} <= set(protocol.__all__)


@pytest.mark.usefixtures("optimised")
def test_log_prob_and_its_gradient_decompose_each_factor_once():
    gradient = jax.value_and_grad(lambda A: N(0, A).log_prob(x))
    program = jax.jit(gradient).lower(Maker().noisy_grid(6)).compile().as_text()
    assert len(re.findall(r"custom_call_target=\"lapack_dsyevd", program)) == 2


def test_results_that_keep_the_class():
    make = Maker()
    B = tg.Kronecker(make.normal(1, 2), make.array(3))
    for A in (make.noisy_grid(6), make.two_grids(6)):
        results = jax.jit(lambda A: (tg.congruence(A, B), N(0, A).marginal(slice(3, 6)).cov))(A)
        assert {type(result) for result in results} == {tg.SumOfKroneckers}
        assert_close([*map(twin, results)], (twin(B) @ twin(A) @ twin(B).T, twin(A)[3:, 3:]))


def test_two_kroneckers_add_to_a_dense_matrix_or_name_this_type():
    assert type(tg.add(*[Maker().kronecker(6)] * 2)) is tg.PDMat
    grid = tg.Kronecker(np.eye(200), np.eye(200))
    for pair in ((grid, grid), (tg.ScaledIdentity(1, 200**2), grid)):
        with pytest.raises(tg.TangentError, match="SumOfKroneckers"):
            tg.add(*pair)


def test_invalid_sum_is_no_number():
    gradient = jax.jit(jax.value_and_grad(lambda A: N(0, A).log_prob(x)))
    for point in [(np.eye(2), -np.ones((3, 3)), 1.0), (np.eye(2), np.ones((3, 3)), 0.0)]:
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(gradient(noisy(*point))))
        with pytest.raises(tg.NotPositiveDefiniteError):
            N(0, noisy(*point))
    A = noisy(*POINTS["repeated and zero"])
    assert retract(A, jax.tree.map(lambda x: -5 * x, A)).second.scale > 0


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (np.eye(4), tg.ScaledIdentity(1, 4), "takes a Kronecker"),
        (tg.Kronecker(np.eye(2), np.eye(3)), 0.1, "ScaledIdentity"),
        (tg.Kronecker(np.eye(2), np.eye(3)), tg.ScaledIdentity(1, 3), "whole grid"),
        (tg.Kronecker(np.eye(2), np.eye(3)), tg.Kronecker(np.eye(3), np.eye(2)), "same sizes"),
        (tg.Kronecker(np.ones((2, 3)), np.ones((3, 2))), tg.ScaledIdentity(1, 6), "square"),
    ],
)
def test_bad_terms_are_refused(first, second, words):
    with pytest.raises(tg.TangentError, match=words):
        tg.SumOfKroneckers(first, second)
