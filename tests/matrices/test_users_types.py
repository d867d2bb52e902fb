"""Users' types are served in full: every override is used, and every declaration is checked."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tangents as tg
from tangents.optim import retract
from tangents.testing import check_matrix, check_rule
from tests.zoo import Maker, S, Toeplitz, assert_close, largest_array

N = tg.MvNormal


class Entrywise(tg.AbstractMatrix):
    """A diagonal matrix that overrides the fast methods, and declares nothing."""

    d: jax.Array

    def to_dense(self):
        return jnp.diag(self.d)

    def matmul_columns(self, x):
        return self.d[:, None] * x

    def solve_columns(self, x):
        return x / self.d[:, None]

    def logdet(self):
        return jnp.sum(jnp.log(jnp.abs(self.d)))

    def diagonal(self):
        return self.d

    def inverse_diagonal(self):
        return 1 / self.d


class EntrywiseWithFactor(Entrywise):
    def cholesky(self):
        return tg.Diagonal(jnp.sqrt(self.d))


@pytest.mark.covering("EntrywiseWithFactor")
@pytest.mark.parametrize("kind", [Entrywise, EntrywiseWithFactor])
def test_type_that_is_not_declared_definite_is_a_fast_covariance(kind):
    n = 40_000
    d, x = Maker().positive(n), Maker().normal(n)

    def losses(build, d):
        p, q = N(0, build(d)), N(x, tg.ScaledIdentity(2.0, n))
        return p.log_prob(x) + p.variance() @ x + tg.kl_divergence(p, q) + tg.kl_divergence(q, p)

    ours, expected = (jax.value_and_grad(lambda d, b=b: losses(b, d)) for b in (kind, tg.Diagonal))
    assert largest_array(ours, d) <= 4 * n
    assert_close(jax.jit(ours)(d), jax.jit(expected)(d))
    d[7] = -1e-3
    assert np.isnan(jax.jit(ours)(d)[0])
    with pytest.raises(tg.NotPositiveDefiniteError):
        N(0, kind(jnp.asarray(d)))


class Shifted(tg.AbstractMatrix):
    """I + c u vᵀ, whose diagonal and |determinant| cannot show whether it is a covariance."""

    c: jax.Array
    u: jax.Array
    v: jax.Array

    def to_dense(self):
        return jnp.eye(len(self.u)) + self.c * jnp.outer(self.u, self.v)

    def matmul_columns(self, x):
        return x + self.c * jnp.outer(self.u, self.v @ x)

    def solve_columns(self, x):
        return x - self.c * jnp.outer(self.u, self.v @ x) / (1 + self.c * self.u @ self.v)

    def logdet(self):
        return jnp.log(jnp.abs(1 + self.c * self.u @ self.v))


def test_large_type_with_no_factor_is_still_checked():
    n = 2000
    u, other = (x / np.linalg.norm(x) for x in Maker().normal(2, n))
    entropy = jax.jit(lambda c, v: N(0, Shifted(c, u, v)).entropy() - n * np.log(2 * np.pi) / 2)
    assert_close(entropy(-0.999, u), (n + np.log(0.001)) / 2)
    assert np.isnan(entropy(-1.001, u))
    assert np.isnan(entropy(0.5, other))  # not symmetric


class DenseFactor(Toeplitz):
    def cholesky(self):
        return tg.Triangular(jnp.linalg.cholesky(self.to_dense()))

    def diagonal(self):
        return jnp.full_like(self.column, self.column[0])


class DenseInside(Entrywise, tg.AbstractPDMatrix):
    def logdet(self):
        return jnp.linalg.slogdet(self.to_dense())[1]


@pytest.mark.parametrize("kind", [DenseFactor, DenseInside])
def test_explain_kl_sees_the_dense_arrays_of_an_override(kind):
    n = 48
    p, q = N(0, kind(Maker().toeplitz(n).column), validate=False), Maker().gaussian("scaled", n)
    for pair in ((p, q), (q, p)):
        assert largest_array(tg.kl_divergence, *pair) >= n * n
        assert tg.explain_kl(*pair).forms_dense


class Iterative(tg.AbstractPDMatrix):
    """diag(d) + 1 1ᵀ / 20, solved by Jacobi's iteration."""

    d: jax.Array

    def to_dense(self):
        return jnp.diag(self.d) + 0.05

    def matmul_columns(self, x):
        return self.d[:, None] * x + 0.05 * x.sum(axis=0, keepdims=True)

    def solve_columns(self, x):
        def unfinished(y):
            return jnp.max(jnp.abs(self.matmul_columns(y) - x)) > 1e-14 * jnp.max(jnp.abs(x))

        def improve(y):
            return y + (x - self.matmul_columns(y)) / self.d[:, None]

        return lax.while_loop(unfinished, improve, x / self.d[:, None])

    def logdet(self):
        return jnp.sum(jnp.log(self.d)) + jnp.log1p(0.05 * jnp.sum(1 / self.d))


def test_solve_by_while_loop_has_both_modes():
    d, p = Maker().positive(4), Maker().gaussian("diagonal", 4)

    def kl(build):
        return lambda d: tg.kl_divergence(p, N(0, build(d)))

    ours, dense = kl(Iterative), kl(lambda d: jnp.diag(d) + 0.05)
    assert_close(jax.jit(jax.value_and_grad(ours))(d), jax.jit(jax.value_and_grad(dense))(d))
    check_rule(ours, d, forward_mode=True)


class OnlyFactor(tg.AbstractPDMatrix):
    d: jax.Array

    def to_dense(self):
        return jnp.diag(self.d)

    def cholesky(self):
        return tg.Diagonal(jnp.sqrt(self.d))


class OnlyEntries(tg.AbstractMatrix):
    d: jax.Array

    def to_dense(self):
        return jnp.diag(self.d)

    def entries(self, rows, columns):
        return jnp.where(rows == columns, self.d[rows], 0)


class OnlyInverse(OnlyEntries):
    def inverse_form(self):
        return tg.Diagonal(1 / self.d)


@pytest.mark.parametrize(
    ("kind", "operation"),
    [
        (OnlyFactor, lambda A: N(0, A).log_prob(jnp.ones(A.shape[-1]))),
        (OnlyEntries, lambda A: tg.diag(A) @ tg.diag(A)),
        (OnlyInverse, lambda A: tg.diag(tg.Inverse(A)).sum()),
    ],
)
def test_one_override_serves_every_default_that_it_can(kind, operation):
    d = Maker().positive(40_000)
    ours, expected = (
        jax.value_and_grad(lambda d, b=b: operation(b(d))) for b in (kind, tg.Diagonal)
    )
    assert_close(jax.jit(ours)(d), jax.jit(expected)(d))


def test_override_may_call_a_default_that_would_call_it_back():
    class Circular(OnlyFactor):
        def cholesky(self):
            return tg.Diagonal(jnp.sqrt(self.diagonal()))

        def lower_bands(self, width):
            return jnp.pad(self.diagonal()[None], [(0, width), (0, 0)])

    A = Circular(jnp.array([1.0, 4, 9]))
    assert_close([tg.diag(A), tg.cholesky(A).diag, A @ A.d], (A.d, jnp.sqrt(A.d), A.d**2))


def test_root_may_be_of_the_types_own_class():
    class OwnRoot(OnlyFactor):
        def root(self):
            return OwnRoot(jnp.sqrt(self.d))

    A = OwnRoot(jnp.array([1.0, 4, 9]))
    assert_close([A @ A.d, tg.diag(A)], (A.d**2, A.d))


def test_fields_may_have_everyday_names():
    names = ["size", "inverse", "scale", "cost", "traits", "parts", "bandwidth", "is_hermitian"]
    body = {"__annotations__": dict.fromkeys(names, jax.Array), "to_dense": lambda A: A.size * S}
    A = type("Named", (tg.AbstractPDMatrix,), body)(*[jnp.array(2.0)] * len(names))
    assert_close(N(0, A).entropy(), N(0, 2 * S).entropy())


class LogDiagonal(tg.AbstractPDMatrix):
    """A first-class type, which keeps its class in each result that it can hold."""

    logs: jax.Array

    leaf_ranks = {"logs": 1}
    matrix_traits = tg.Traits(definite=True, diagonal=True)
    method_costs = {"*": tg.Cost.LINEAR}

    def to_dense(self):
        return jnp.diag(self.diagonal())

    def diagonal(self):
        return jnp.exp(self.logs)

    def cholesky(self):
        return tg.Diagonal(jnp.exp(self.logs / 2))

    def inverse_form(self):
        return LogDiagonal(-self.logs)

    def positive_multiple(self, factor, root):
        return LogDiagonal(self.logs + jnp.log(factor))

    def marginal_form(self, indices):
        return LogDiagonal(self.logs[jnp.asarray(indices)])

    def positive_step(self, tangent):
        return LogDiagonal(self.logs + jnp.tanh(tangent.logs))


def test_protocol_keeps_a_users_class():
    logs = Maker().normal(3, 3)
    A = LogDiagonal(jnp.asarray(logs))
    check_matrix(A)
    results = [
        (tg.inv(A), -logs),
        (tg.scale(A, np.exp([1, 2, 3])), logs + np.array([[1], [2], [3]])),
        (N(0, A).marginal([2, 0]).cov, logs[:, [2, 0]]),
        (retract(A, A), logs + np.tanh(logs)),
    ]
    for result, expected in results:
        assert type(result) is LogDiagonal
        assert_close(result.logs, expected)


def test_step_keeps_a_shared_field_shared():
    class Product(tg.AbstractPDMatrix):
        shared: jax.Array
        own: jax.Array
        leaf_ranks = {"shared": 0, "own": 1}

        def to_dense(self):
            return self.shared * jnp.diag(self.own)

        def positive_step(self, tangent):
            return jax.tree.map(lambda x, t: x * jnp.exp(t / x), self, tangent)

    A = Product(jnp.ones(1), jnp.ones((3, 2)))
    assert_close(retract(A, A), jax.tree.map(jnp.exp, A))


def test_traits_bring_the_built_in_rules():
    make = Maker()
    A = LogDiagonal(jnp.asarray(make.normal(4)))
    same = tg.Diagonal(tg.diag(A))
    operations = [
        lambda A: tg.add(A, make.within().diagonal(4)),
        lambda A: tg.add(make.within().low_rank(4), A),
        lambda A: tg.add(A, make.within().banded(4)),
        lambda A: tg.congruence(make.within().blocks(4), A),
        lambda A: N(0, A).condition(A, np.ones(4), A).cov,
    ]
    for operation in operations:
        make = Maker()
        ours = operation(A)
        make = Maker()
        expected = operation(same)
        assert type(ours) is type(expected)
        assert_close(ours, expected)
    assert tg.explain_kl(N(0, A), N(0, same)).rule == "diagonal closed form"


def by_columns(A):
    @jax.checkpoint
    def entry(i):
        return A.matmul_columns(jax.nn.one_hot(i, len(A.d))[:, None])[i, 0]

    return lax.map(entry, jnp.arange(len(A.d)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"solve_columns": lambda A, x: jnp.linalg.solve(A.to_dense(), x)}, "solve_columns.*n × n"),
        ({"diagonal": by_columns}, "diagonal.*loops over"),
        ({"method_costs": {"entries": tg.Cost.LINEAR}}, "does not override"),
        ({"method_costs": {"solve": tg.Cost.LINEAR}}, "names {'solve'}"),
    ],
)
def test_check_costs_catches_a_false_declaration(body, words):
    kind = type("Boastful", (Entrywise,), {"method_costs": {"*": tg.Cost.LINEAR}} | body)
    with pytest.raises(AssertionError, match=words):
        check_matrix(kind(jnp.asarray(Maker().positive(20))))


@pytest.mark.parametrize(
    "traits",
    [
        {"hermitian": True},
        {"symmetric": True},
        {"half_bandwidth": 0},
        {"triangle": "lower"},
        {"unit_diagonal": True},
        {"linear": True},
    ],
    ids=str,
)
def test_check_matrix_catches_a_false_trait(traits):
    class Claimant(tg.AbstractMatrix):
        a: jax.Array
        matrix_traits = tg.Traits(**traits)

        def to_dense(self):
            return jnp.exp(self.a)

    with pytest.raises(AssertionError, match=f"declares {next(iter(traits))}"):
        check_matrix(Claimant(jnp.array([[1.0, 0.5], [0, 1]])))


def test_registering_a_built_in_type_again_keeps_its_views_and_mask():
    A, raw = tg.PDMat(S), tg.Structural(matrix=np.triu(S), chol=np.eye(2))
    before = tg.project(A, raw)
    try:
        tg.register(
            tg.PDMat,
            constrain=lambda _, g: jax.tree.map(lambda x: x.at[0, 0].set(0), g),
            views={"total": lambda A: tg.to_dense(A).sum()},
        )
        assert_close(tg.project(A, raw).matrix, before.matrix.at[0, 0].set(0))
        assert_close(tg.project(A, tg.Structural(total=1.0)).matrix, [[0, 1], [1, 1]])
    finally:
        tg.register(tg.PDMat)
    assert_close(tg.project(A, raw), before, 0)


def test_shortcuts_merge_with_those_that_a_type_has():
    kind = type("Merged", (Entrywise,), {})
    tg.register(kind, shortcuts=tg.Shortcuts(pushforward=lambda _, t: tg.Diagonal(t.d)))
    tg.register(kind, shortcuts=tg.Shortcuts(project=lambda *_: NotImplemented))
    u = Maker().normal(40_000)
    A = kind(jnp.asarray(u))
    assert_close(eqx.filter_jit(tg.project)(A, tg.Outer(u, u)).d, u * u)
    assert_close(tg.pushforward(A, A).value.diag, u)
