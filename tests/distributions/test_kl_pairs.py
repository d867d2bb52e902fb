"""Every ordered pair of covariance types: its value, its gradient and its memory."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tangents as tg
from tangents.testing import check_rule
from tests.zoo import COVARIANCES, Maker, assert_close, dense_kl, equations, largest_array, twin

value_and_gradient = jax.value_and_grad(tg.kl_divergence, (0, 1))


@jax.jit
def dense_reference(p_mean, P, q_mean, Q):
    def kl(p_mean, P, q_mean, Q):
        return dense_kl(SimpleNamespace(mean=p_mean, cov=P), SimpleNamespace(mean=q_mean, cov=Q))

    return jax.value_and_grad(kl, (0, 1, 2, 3))(p_mean, P, q_mean, Q)


embed = jax.jit(twin)
through_embedding = jax.jit(lambda A, G: jax.vjp(twin, A)[1](G)[0])


TYPES = [*COVARIANCES, "noisy_grid", "inverse_noisy_grid", "wide_factor", "semidefinite"]
TYPES += ["sparse", "inverse_sparse", "inverse_chain"]
TYPES += ["stationary", "inverse_sparse_factor", "thin_sum"]


# Each type once as p and once as q. The sweep's own covering set has each against its like.
@pytest.mark.covering(*map("{}-{}".format, TYPES, TYPES[5:] + TYPES[:5]))
@pytest.mark.parametrize("second", TYPES)
@pytest.mark.parametrize("first", TYPES)
def test_pair_matches_dense_autodiff(first, second):
    p, q = Maker(0).gaussian(first, 6), Maker(1).gaussian(second, 6)
    value, (p_mean, P, q_mean, Q) = dense_reference(p.mean, embed(p.cov), q.mean, embed(q.cov))
    expected = value, p_mean, through_embedding(p.cov, P), q_mean, through_embedding(q.cov, Q)
    assert_close(jax.jit(value_and_gradient)(p, q), expected)


def stores_dense(name):
    return name.removeprefix("inverse_") in ("dense", "cholesky")


@pytest.mark.covering("banded")
@pytest.mark.parametrize("first", COVARIANCES)
def test_explain_kl_is_true_to_the_traced_program(first):
    n = 144
    p = Maker().gaussian(first, n)
    for second in COVARIANCES:
        q = Maker().gaussian(second, n)
        claim = tg.explain_kl(p, q)
        assert claim.forms_dense == (stores_dense(first) or stores_dense(second)), second
        if not claim.forms_dense:
            bound = n * n // 4 if "chunks" in claim.memory else 12 * n
            assert largest_array(value_and_gradient, p, q) <= bound, second


def test_promised_pairs_are_near_linear():
    def structure(name):
        return name.removeprefix("inverse_")

    gaussians = {name: Maker().gaussian(name, 36) for name in COVARIANCES if not stores_dense(name)}
    for first, p in gaussians.items():
        for second, q in gaussians.items():
            pair = {structure(first), structure(second)}
            thin = pair & {"scaled", "diagonal", "low_rank"}
            if thin or (len(pair) == 1 and (first, second) != ("inverse_banded", "banded")):
                allowed = ["O(n)"] + ["O(n m + m³) for factors of size m"] * ("kronecker" in pair)
                assert tg.explain_kl(p, q).time in allowed, (first, second)
    assert "chunks" in tg.explain_kl(gaussians["inverse_banded"], gaussians["banded"]).rule


@pytest.mark.covering("dense-cholesky", "cholesky-cholesky", "scaled-diagonal")
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dense", "dense"),
        ("cholesky", "cholesky"),
        ("dense", "cholesky"),
        ("scaled", "diagonal"),
        ("low_rank", "low_rank"),
        ("banded", "inverse_banded"),
        ("kronecker", "blocks"),
        ("inverse_banded", "banded"),
        ("toeplitz", "low_rank"),
    ],
)
def test_pair_passes_check_rule(first, second):
    p, q = Maker(0).gaussian(first, 6), Maker(1).gaussian(second, 6)
    check_rule(tg.kl_divergence, p, q, forward_mode=True)


@pytest.mark.parametrize("name", [name for name in COVARIANCES if not stores_dense(name)])
def test_methods_form_no_dense_matrix(name):
    n = 144

    def everything(p):
        x = p.sample(jax.random.key(0), (2,))
        return p.log_prob(x).sum() + p.entropy() + p.variance().sum()

    assert largest_array(jax.value_and_grad(everything), Maker().gaussian(name, n)) <= 12 * n


@pytest.mark.whole
def test_blocks_that_are_laid_out_differently():
    make = Maker()
    stacked = make.gaussian("blocks", 4)
    listed = tg.MvNormal(0, tg.BlockDiagonal([make.spd(2), make.low_rank(2, 1)]))
    assert tg.explain_kl(stacked, listed).rule == "block by block"
    for q in (listed, make.gaussian("ragged", 4)):
        expected = jax.jit(jax.value_and_grad(dense_kl, (0, 1)))(stacked, q)
        assert_close(jax.jit(value_and_gradient)(stacked, q), expected)


def test_rank_one_update_at_a_million_dimensions():
    n = 10**6
    q = tg.MvNormal(0, tg.LowRankPlusDiagonal(np.full((n, 1), n**-0.5), np.ones(n)))
    assert_close(tg.kl_divergence(tg.MvNormal(0, tg.ScaledIdentity(1, n)), q), 0.0965735903, 1e-9)


def test_program_size_does_not_depend_on_a_bands_length():
    def size(n):
        return len(equations(value_and_gradient, *[Maker().gaussian("banded", n)] * 2))

    assert size(10) == size(1000)


def test_alike_ragged_blocks_are_factorised_together():
    make = Maker()
    A = tg.BlockDiagonal([make.dense(m) for m in (2, 3, 2, 3, 2)])
    factorisations = [e for e in equations(tg.logdet, A) if "cholesky" in e.primitive.name]
    assert sorted(e.outvars[0].aval.shape for e in factorisations) == [(2, 3, 3), (3, 2, 2)]


class Rank1Identity(tg.AbstractPDMatrix):
    """I + u uᵀ, as a user would write it to be fast: by answering the questions."""

    u: jax.Array

    def to_dense(self):
        return jnp.eye(len(self.u)) + jnp.outer(self.u, self.u)

    def matmul_columns(self, x):
        return x + jnp.outer(self.u, self.u @ x)

    def solve_columns(self, x):
        return x - jnp.outer(self.u, self.u @ x) / (1 + self.u @ self.u)

    def logdet(self):
        return jnp.log1p(self.u @ self.u)

    def diagonal(self):
        return 1 + self.u**2

    def inverse_diagonal(self):
        return 1 - self.u**2 / (1 + self.u @ self.u)


@pytest.mark.covering("low_rank*")
@pytest.mark.parametrize(("other", "time"), [("low_rank", "O(n)"), ("banded", "O(n²)")])
def test_users_type_that_answers_the_questions_is_fast(other, time):
    n = 64
    u, q = Maker().normal(n), Maker().gaussian(other, n)

    def both_ways(build, u):
        p = tg.MvNormal(0, build(u))
        return tg.kl_divergence(p, q) + tg.kl_divergence(q, p)

    fast = jax.value_and_grad(lambda u: both_ways(Rank1Identity, u))
    slow = jax.value_and_grad(lambda u: both_ways(lambda u: jnp.eye(n) + jnp.outer(u, u), u))
    assert_close(jax.jit(fast)(u), jax.jit(slow)(u))
    assert largest_array(fast, u) <= n * n // 4
    assert time in tg.explain_kl(q, tg.MvNormal(0, Rank1Identity(jnp.asarray(u)))).time


@pytest.mark.whole
def test_many_listed_blocks_are_worked_on_in_groups():
    def density(count):
        blocks = [Maker(i).spd(2 + i % 3) for i in range(count)]
        x = Maker().normal(sum(map(len, blocks)))
        return lambda blocks: tg.MvNormal(0, tg.BlockDiagonal(blocks)).log_prob(x), blocks, x

    ours, blocks, x = density(7)

    def dense(blocks):
        cov = twin(tg.BlockDiagonal(list(map(tg.PDMat, blocks))))
        return jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, cov)

    assert_close(*(jax.jit(jax.value_and_grad(f))(blocks) for f in (ours, dense)))
    few, many = (len(equations(*density(count)[:2])) for count in (6, 60))
    assert many - few <= 4 * 54  # each further block is only stacked, to be checked and used

    def branches(count):
        f, blocks, _ = density(count)
        return jax.jit(jax.grad(f)).lower(blocks).as_text().count("stablehlo.case")

    assert branches(6) == branches(90)  # no loop over rows is unrolled for a few dozen blocks


@pytest.mark.parametrize("run", [slice(1, 799), slice(4, 701), slice(5, 7), slice(3, 18)])
def test_slice_of_many_stacked_blocks_lists_few(run):
    p = Maker().gaussian("blocks", 800)
    part = p.marginal(run).cov
    assert isinstance(part, tg.BlockDiagonal) and len(part.blocks) < 9
    assert_close(tg.to_dense(part), tg.to_dense(p.cov)[run, run])


def dense_kronecker_pair(stored_as, sizes):
    """`stored_as` has a letter for each factor of p and then of q: a matrix, or its factor."""
    names = [{"m": "dense", "f": "cholesky"}[letter] for letter in stored_as]
    parts = [Maker(i).gaussian(name, sizes[i % 2]).cov for i, name in enumerate(names)]
    means = np.random.default_rng(0).normal(size=(2, sizes[0] * sizes[1]))
    return [tg.MvNormal(means[i], tg.Kronecker(*parts[2 * i : 2 * i + 2])) for i in range(2)]


@pytest.mark.covering("mffm-3-2", "fmfm-2-5")
@pytest.mark.parametrize(("rows", "columns"), [(3, 2), (2, 5), (18, 1)])
@pytest.mark.parametrize("stored_as", ["mffm", "fmfm", "mmmm", "ffff"])
def test_kronecker_products_of_dense_factors_have_two_derivatives(stored_as, rows, columns):
    pair = dense_kronecker_pair(stored_as, (rows, columns))

    def derivatives(kl):
        along = jax.tree.map(jnp.cos, pair)
        return jax.jit(lambda: jax.jvp(jax.value_and_grad(lambda x: kl(*x)), (pair,), (along,)))()

    assert_close(derivatives(tg.kl_divergence), derivatives(dense_kl))


def test_many_means_share_the_gradients_of_kronecker_factors():
    p, q = dense_kronecker_pair("mmmf", (40, 2))
    means = np.random.default_rng(1).normal(size=(100, 80))

    def total(P, Q):
        return tg.kl_divergence(tg.MvNormal(means, P), tg.MvNormal(q.mean, Q)).sum()

    assert largest_array(jax.grad(total, (0, 1)), p.cov, q.cov) <= means.size
